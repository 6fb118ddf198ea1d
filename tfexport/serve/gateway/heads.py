"""The routes for classifiers, token heads and Keras models.

`/classify` has vLLM's shape, and `/predict` that of Text Embeddings Inference. The others have
those of Transformers' pipelines, as Hugging Face's inference API does.
"""

import math
import time
import uuid
from dataclasses import asdict
from typing import Any

from tfexport.client.results import Classification
from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import Version
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.rows import (
    FLOAT_BYTES,
    ReplyBudget,
    in_parts,
    require_uncut,
    token_count,
)

# JSON takes about this much for one label with its score, or for one entity or token.
_ENTRY_BYTES = 96


def _classified(
    version: Version, rows: list[list[str]], may_truncate: bool, budget: ReplyBudget
) -> list[Classification]:
    """Each row is a text or a pair."""
    version.require_task("classify", "classify")
    budget.spend(len(rows) * len(version.classifier.labels) * _ENTRY_BYTES)
    found: list[Classification] = []
    for part in in_parts(rows, lambda row: sum(map(len, row))):
        alone, pairs = ([row for row in part if len(row) == size] for size in (1, 2))
        answers = {
            1: iter(version.client.classify([text for (text,) in alone])),
            2: iter(version.client.classify_pair([x[0] for x in pairs], [x[1] for x in pairs])),
        }
        found += (next(answers[len(row)]) for row in part)
        require_uncut(version, [row.truncated for row in found], may_truncate)
    return found


def classify(version: Version, body: bodies.Classify, budget: ReplyBudget) -> dict[str, Any]:
    texts = [body.input] if isinstance(body.input, str) else body.input
    rows = _classified(version, [[text] for text in texts], body.truncate, budget)
    # A regression has no probabilities, and vLLM then gives the logits too.
    scores = [row.probabilities or row.logits for row in rows]
    tokens = token_count(version, texts)
    return {
        "id": f"classify-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "data": [
            {"index": index, "label": row.label, "probs": own, "num_classes": len(own)}
            for index, (row, own) in enumerate(zip(rows, scores, strict=True))
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
    }


def predict(version: Version, body: bodies.Predict, budget: ReplyBudget) -> Any:
    if "predict" in version.tasks:
        return _own_outputs(version, body, budget)
    given: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = isinstance(given, list) and not isinstance(given[0], str)
    rows = given if is_batch else [given]
    if not all(isinstance(row, list) and len(row) in (1, 2) for row in rows):
        message = 'inputs must be a text, a pair, or a batch such as [["one"], ["a", "pair"]].'
        raise ApiError(message, "inputs", "invalid_value")

    def ranked(row: Classification) -> list[dict[str, Any]]:
        scores = row.logits if body.raw_scores else row.probabilities or row.logits
        pairs = zip(scores, version.classifier.labels, strict=True)
        return [{"score": x, "label": label} for x, label in sorted(pairs, key=lambda x: -x[0])]

    found = list(map(ranked, _classified(version, rows, body.truncate, budget)))
    return found if is_batch else found[0]


def _own_outputs(version: Version, body: bodies.Predict, budget: ReplyBudget) -> dict[str, Any]:
    """A row is a text, or an object with each of the model's inputs, as in TF-Serving."""
    predictor = version.predictor
    given = body.inputs if isinstance(body.inputs, list) else [body.inputs]
    rows: list[Any] = [{"text": row} if isinstance(row, str) else row for row in given]
    names = predictor.inputs.keys()
    if not all(
        isinstance(x, dict) and x.keys() == names and isinstance(x["text"], str) for x in rows
    ):
        message = f"Each of inputs must be an object with the keys {', '.join(names)}."
        raise ApiError(message, "inputs", "invalid_value")
    values = sum(math.prod(output.shape) for output in predictor.outputs.values())
    budget.spend(len(rows) * values * FLOAT_BYTES)
    found: list[dict[str, Any]] = []
    for part in in_parts(rows, lambda row: len(row["text"])):
        columns = {name: [row[name] for row in part] for name in names}
        found += version.client.predict(columns.pop("text"), **columns)
        require_uncut(version, [row["truncated"] for row in found], body.truncate)
    return {"predictions": found}


def entities(version: Version, body: bodies.Entities, budget: ReplyBudget) -> list[Any]:
    version.require_task("tag", "find entities")
    found, options = list[Any](), body.parameters
    for part in in_parts([body.inputs] if isinstance(body.inputs, str) else body.inputs):
        for row in version.client.entities(part, options.aggregation_strategy, options.stride):
            budget.spend(len(row) * _ENTRY_BYTES)
            found.append(
                [
                    {"entity_group": x.label, "score": x.score, "word": x.text}
                    | {"start": x.start, "end": x.end}
                    for x in row
                ]
            )
    return found[0] if isinstance(body.inputs, str) else found


def answer(version: Version, body: bodies.Answer, budget: ReplyBudget) -> Any:
    version.require_task("answer", "answer questions")
    rows, found = body.inputs if isinstance(body.inputs, list) else [body.inputs], list[Any]()
    for part in in_parts(rows, lambda row: len(row.question) + len(row.context)):
        questions, contexts = [x.question for x in part], [x.context for x in part]
        found += map(asdict, version.client.answer(questions, contexts, body.parameters.doc_stride))
    return found if isinstance(body.inputs, list) else found[0]


def fill_mask(version: Version, body: bodies.FillMask, budget: ReplyBudget) -> list[Any]:
    version.require_task("fill_mask", "fill masks")
    version.require("detokenize", "spell its tokens")
    found, truncated = list[Any](), list[bool]()
    for part in in_parts([body.inputs] if isinstance(body.inputs, str) else body.inputs):
        for row in version.client.fill_mask(part):
            budget.spend(sum(map(len, row.top_ids)) * _ENTRY_BYTES)
            ids = list({id_ for own in row.top_ids for id_ in own})
            texts = dict(zip(ids, version.client.detokenize([[x] for x in ids]), strict=True))
            masks = [
                [
                    {"score": score, "token": id_, "token_str": texts[id_]}
                    for score, id_ in zip(*mask, strict=True)
                ]
                for mask in zip(row.probabilities, row.top_ids, strict=True)
            ]
            found.append(masks[0] if len(masks) == 1 else masks)
            truncated.append(row.truncated)
        require_uncut(version, truncated, body.truncate)
    return found[0] if isinstance(body.inputs, str) else found
