"""Answers the routes for classifiers, token heads and Keras models.

`/classify` has vLLM's shape, and `/predict` that of Text Embeddings Inference. The others have
those of Transformers' pipelines, as Hugging Face's inference API does.
"""

import math
import time
import uuid
from dataclasses import asdict
from itertools import chain
from typing import Any

from tfexport.client.results import Classification
from tfexport.client.zero_shot import split_labels
from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import ModelVersion
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.rows import (
    FLOAT_BYTES,
    ReplyBudget,
    as_texts,
    count_tokens,
    in_batches,
    require_not_truncated,
)

# One label with its score, or one entity or token, takes about this many bytes of JSON.
_ENTRY_BYTES = 96


def _classify_rows(
    version: ModelVersion, rows: list[list[str]], may_truncate: bool, budget: ReplyBudget
) -> list[Classification]:
    """Classifies each row, which is a list of one text or of a pair, and keeps their order."""
    version.require_task("classify", "classify")
    budget.spend(len(rows) * len(version.classifier.labels) * _ENTRY_BYTES)
    results: list[Classification] = []
    for batch in in_batches(rows, lambda row: sum(map(len, row))):
        texts = [row[0] for row in batch if len(row) == 1]
        firsts = [row[0] for row in batch if len(row) == 2]
        seconds = [row[1] for row in batch if len(row) == 2]
        text_results = iter(version.client.classify(texts))
        pair_results = iter(version.client.classify_pair(firsts, seconds))
        for row in batch:
            results.append(next(text_results if len(row) == 1 else pair_results))
        require_not_truncated(version, [row.truncated for row in results], may_truncate)
    return results


def classify(version: ModelVersion, body: bodies.Classify, budget: ReplyBudget) -> dict[str, Any]:
    """Returns each text's label and probabilities, as vLLM does."""
    texts = as_texts(body.input)
    rows = _classify_rows(version, [[text] for text in texts], body.truncate, budget)
    # A regression has no probabilities, and vLLM then gives the logits too.
    scores = [row.probabilities or row.logits for row in rows]
    num_tokens = count_tokens(version, texts)
    return {
        "id": f"classify-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "data": [
            {"index": index, "label": row.label, "probs": probs, "num_classes": len(probs)}
            for index, (row, probs) in enumerate(zip(rows, scores, strict=True))
        ],
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens, "completion_tokens": 0},
    }


def zero_shot(version: ModelVersion, body: bodies.ZeroShot, budget: ReplyBudget) -> Any:
    """Ranks the caller's labels for each text, as the zero-shot classification pipeline does."""
    version.require_task("classify", "classify")
    version.require_signature("classify_pair", "compare a text with a label")
    options = body.parameters
    texts = as_texts(body.inputs)
    labels = options.candidate_labels
    if isinstance(labels, str):
        labels = split_labels(labels)
    # Each text is sent with each hypothesis, so the work is not linear in the body.
    hypothesis_size = len(options.hypothesis_template) + max(map(len, labels), default=0)
    pair_bytes = sum(len(text) + hypothesis_size + _ENTRY_BYTES for text in texts) * len(labels)
    budget.spend(pair_bytes)
    results: list[dict[str, Any]] = []
    truncated: list[bool] = []
    for batch in in_batches(texts, lambda text: (len(text) + hypothesis_size) * len(labels)):
        rows = version.client.zero_shot(
            batch, labels, options.hypothesis_template, options.multi_label
        )
        for text, row in zip(batch, rows, strict=True):
            results.append({"sequence": text, "labels": row.labels, "scores": row.scores})
            truncated.append(row.truncated)
        require_not_truncated(version, truncated, body.truncate)
    return results[0] if isinstance(body.inputs, str) else results


def predict(version: ModelVersion, body: bodies.Predict, budget: ReplyBudget) -> Any:
    """Returns a Keras model's own outputs, or a classifier's labels from best to worst."""
    if "predict" in version.tasks:
        return _predict_keras_outputs(version, body, budget)
    inputs: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = isinstance(inputs, list) and not isinstance(inputs[0], str)
    rows = inputs if is_batch else [inputs]
    if not all(isinstance(row, list) and len(row) in (1, 2) for row in rows):
        message = 'inputs must be a text, a pair, or a batch such as [["one"], ["a", "pair"]].'
        raise ApiError(message, "inputs", "invalid_value")

    def ranked(row: Classification) -> list[dict[str, Any]]:
        scores = row.probabilities if row.probabilities and not body.raw_scores else row.logits
        pairs = zip(scores, version.classifier.labels, strict=True)
        best_first = sorted(pairs, key=lambda pair: -pair[0])
        return [{"score": score, "label": label} for score, label in best_first]

    results = list(map(ranked, _classify_rows(version, rows, body.truncate, budget)))
    return results if is_batch else results[0]


def _predict_keras_outputs(
    version: ModelVersion, body: bodies.Predict, budget: ReplyBudget
) -> dict[str, Any]:
    """Runs rows that are each a text, or an object with all the model's inputs as in TF-Serving."""
    predictor = version.predictor
    inputs = body.inputs if isinstance(body.inputs, list) else [body.inputs]
    rows: list[Any] = [{"text": row} if isinstance(row, str) else row for row in inputs]
    input_names = predictor.inputs.keys()

    def is_valid(row: Any) -> bool:
        return isinstance(row, dict) and row.keys() == input_names and isinstance(row["text"], str)

    if not all(map(is_valid, rows)):
        message = f"Each of inputs must be an object with the keys {', '.join(input_names)}."
        raise ApiError(message, "inputs", "invalid_value")
    values_per_row = sum(math.prod(output.shape) for output in predictor.outputs.values())
    budget.spend(len(rows) * values_per_row * FLOAT_BYTES)
    predictions: list[dict[str, Any]] = []
    for batch in in_batches(rows, lambda row: len(row["text"])):
        columns = {name: [row[name] for row in batch] for name in input_names}
        predictions += version.client.predict(columns.pop("text"), **columns)
        require_not_truncated(version, [row["truncated"] for row in predictions], body.truncate)
    return {"predictions": predictions}


def entities(version: ModelVersion, body: bodies.Entities, budget: ReplyBudget) -> list[Any]:
    """Returns the entities of each text, as the token classification pipeline does."""
    version.require_task("tag", "find entities")
    options = body.parameters
    results: list[Any] = []
    for batch in in_batches(as_texts(body.inputs)):
        for row in version.client.entities(batch, options.aggregation_strategy, options.stride):
            budget.spend(len(row) * _ENTRY_BYTES)
            results.append(
                [
                    {
                        "entity_group": entity.label,
                        "score": entity.score,
                        "word": entity.text,
                        "start": entity.start,
                        "end": entity.end,
                    }
                    for entity in row
                ]
            )
    return results[0] if isinstance(body.inputs, str) else results


def answer(version: ModelVersion, body: bodies.Answer, budget: ReplyBudget) -> Any:
    """Returns the answer to each question, as the question answering pipeline does."""
    version.require_task("answer", "answer questions")
    rows = body.inputs if isinstance(body.inputs, list) else [body.inputs]
    stride = body.parameters.doc_stride
    answers: list[dict[str, Any]] = []
    for batch in in_batches(rows, lambda row: len(row.question) + len(row.context)):
        questions = [row.question for row in batch]
        contexts = [row.context for row in batch]
        answers += map(asdict, version.client.answer(questions, contexts, stride))
    return answers if isinstance(body.inputs, list) else answers[0]


def fill_mask(version: ModelVersion, body: bodies.FillMask, budget: ReplyBudget) -> list[Any]:
    """Returns the likeliest tokens for each mask of each text, as the fill-mask pipeline does."""
    version.require_task("fill_mask", "fill masks")
    version.require_signature("detokenize", "spell its tokens")
    results: list[Any] = []
    truncated: list[bool] = []
    for batch in in_batches(as_texts(body.inputs)):
        for row in version.client.fill_mask(batch):
            budget.spend(sum(map(len, row.top_ids)) * _ENTRY_BYTES)
            ids = list(set(chain.from_iterable(row.top_ids)))
            texts = dict(zip(ids, version.client.detokenize([[id_] for id_ in ids]), strict=True))
            masks = []
            for scores, top_ids in zip(row.probabilities, row.top_ids, strict=True):
                candidates = [
                    {"score": score, "token": id_, "token_str": texts[id_]}
                    for score, id_ in zip(scores, top_ids, strict=True)
                ]
                masks.append(candidates)
            results.append(masks[0] if len(masks) == 1 else masks)
            truncated.append(row.truncated)
        require_not_truncated(version, truncated, body.truncate)
    return results[0] if isinstance(body.inputs, str) else results
