"""Asks the live references for the embeddings and probabilities that an export must give."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from tfexport.checks import live, live_encoder
from tfexport.checks.expected import Answers
from tfexport.checks.live_encoder import Features
from tfexport.checks.references import Encode
from tfexport.checks.texts import PROMPTS
from tfexport.errors import InputError
from tfexport.models import neighbours
from tfexport.sources.encoding import Encoding
from tfexport.sources.kerashub.copies import plain_twin
from tfexport.sources.packing import features
from tfexport.tokenizer.pipeline import Pipeline

# A text that fills a longer window would take most of an export's time.
_LONGEST_CHECKED = 512
# How many features of each token's hidden state are kept. The embedding covers them all.
_FEATURES = 8

# One text, or a pair.
Texts = tuple[Any, ...]


def record(
    encoding: Encoding, pipeline: Pipeline, reference: Encode, max_text_bytes: int
) -> dict[str, list[Answers]]:
    """Answers for `texts`, for `pairs` and for `neighbours`."""
    embedder = encoding.embedder
    cases = [c for c in _cases(encoding) if max(len(t.encode()) for t in c) <= max_text_bytes]
    if encoding.preprocessor:
        framed = _by_preprocessor(encoding, cases, reference)
    elif encoding.is_decoder or not pipeline.is_standard:
        framed = {case: _by_rule(encoding, case[0], reference) for case in cases}
    else:
        framed = _by_pipeline(encoding, cases, pipeline)
    size = embedder.table.shape[0]
    framed = {
        case: row
        for case, row in framed.items()
        if len(ids := row["token_ids"]) and ids.min() >= 0 and ids.max() < size
    }
    if not any(len(case) == 1 and case[0] for case in framed):
        raise InputError(
            f"The model has {size:,} embeddings, and takes none of this tokenizer's texts. Attach "
            "the tokenizer that the model was trained with."
        )
    origin = _by_rule(encoding, encoding.landmarks.unknown_token, reference)
    unknown, *states = _hidden_states(encoding, [origin, *framed.values()])
    answers: dict[str, list[Answers]] = {"texts": [], "pairs": []}
    for (case, row), hidden in zip(framed.items(), states, strict=True):
        found: Answers = dict(zip(("text", "text_pair"), case, strict=False))
        found |= _heads(encoding, row, hidden) | {"truncated": row["truncated"]}
        if len(case) == 1:
            mean = hidden[row["padding_mask"]].mean(0, "float64")
            found |= {
                "token_ids": row["token_ids"],
                "token_embeddings": hidden[:, :_FEATURES],
                "embedding": mean,
                "distance_from_unknown": np.linalg.norm(mean - unknown.mean(0, "float64")),
            }
        answers["texts" if len(case) == 1 else "pairs"].append(_plain(found))
    tokens = answers["texts"][0]["token_ids"][:4]
    return answers | {"neighbours": [_neighbours(encoding, pipeline, tokens)]}


def _cases(encoding: Encoding) -> list[Texts]:
    window, landmarks = encoding.embedder.framing.window, encoding.landmarks
    long = ["One, two. " * (window // 4 + 1)] if window <= _LONGEST_CHECKED else []
    special = f"a {''.join(landmarks.special_tokens[:3])} b"
    cases: list[Texts] = [(t,) for t in (*PROMPTS, "", landmarks.unknown_token, special, *long)]
    if encoding.embedder.classifier:
        cases += [PROMPTS[:2], (PROMPTS[2], ""), *((text, f"Three {text}") for text in long)]
    return cases


def _row(ids: Sequence[int], segments: Any = 0, mask: Any = True, cut: bool = False) -> Features:
    return {
        "token_ids": np.array(ids, "int32"),
        "segment_ids": np.broadcast_to(np.array(segments, "int32"), len(ids)),
        "padding_mask": np.broadcast_to(np.array(mask, bool), len(ids)),
        "truncated": np.array(cut),
    }


def _by_pipeline(
    encoding: Encoding, cases: list[Texts], pipeline: Pipeline
) -> dict[Texts, Features]:
    framing, tokenizer = encoding.embedder.framing, Tokenizer.from_str(pipeline.text)
    whole = [len(tokenizer.encode(*case)) for case in cases]
    tokenizer.enable_truncation(framing.window, direction="left" if framing.cuts_start else "right")
    rows = [tokenizer.encode(*case) for case in cases]
    return {
        case: _row(row.ids, row.type_ids, cut=len(row) < size)
        for case, row, size in zip(cases, rows, whole, strict=True)
    }


def _by_preprocessor(
    encoding: Encoding, cases: list[Texts], reference: Encode
) -> dict[Texts, Features]:
    framing, framed = encoding.embedder.framing, {}
    own = live.python_reference(plain_twin(encoding.preprocessor.tokenizer))
    for case in cases:
        # The preprocessor tokenizes in its own mode, so it is a reference only where the ids agree.
        prepared = _prepared(encoding, case)
        if (ids := reference(prepared)) != own(prepared):
            continue
        given: Any = list(case) if len(case) == 1 else tuple([text] for text in case)
        found = features(encoding.preprocessor, given, framing.window)
        size = np.flatnonzero(found["padding_mask"][0]).max(initial=-1) + 1
        row = {name: values[0, :size] for name, values in found.items()}
        cut = sum(map(len, ids)) > framing.room(len(case))
        framed[case] = _row(
            row["token_ids"].tolist(), row.get("segment_ids", 0), row["padding_mask"], cut
        )
    return framed


def _by_rule(encoding: Encoding, text: str, reference: Encode) -> Features:
    framing = encoding.embedder.framing
    (ids,), room = reference(_prepared(encoding, [text])), framing.room(1)
    kept = ids[-room:] if framing.cuts_start else ids[:room]
    return _row([*framing.prefix, *kept, *framing.suffix][: framing.window], cut=kept != ids)


def _prepared(encoding: Encoding, texts: Sequence[str]) -> list[str]:
    return [text.decode() for text in encoding.embedder.framing.prepare(tf.constant(texts)).numpy()]


def _hidden_states(encoding: Encoding, rows: list[Features]) -> list[np.ndarray]:
    if encoding.backbone is None:
        model: Any = encoding.embedder.model
        return live_encoder.run_weights(model[0], model[1], rows)
    return [live_encoder.run_keras(encoding.backbone, row) for row in rows]


def _heads(encoding: Encoding, row: Features, hidden: np.ndarray) -> dict[str, Any]:
    """A KerasHub task is its own reference."""
    sentence, classifier = encoding.embedder.sentence, encoding.embedder.classifier
    task, found = encoding.task, {}
    if sentence and task:
        found["sentence_embedding"] = live_encoder.run_keras(task, row)
    elif sentence:
        mask = row["padding_mask"]
        found["sentence_embedding"] = live_encoder.sentence_embedding(sentence, hidden, mask)
    if classifier:
        activation = keras.activations.sigmoid if classifier.independent else keras.ops.softmax
        if task:
            output = live_encoder.run_keras(task, row)
            is_done = task.output_dense.activation.__name__ in ("softmax", "sigmoid")
        else:
            output, is_done = live_encoder.through(classifier.layers, hidden[0]), False
        found["probabilities"] = output if is_done else activation(output)
    return found


def _neighbours(encoding: Encoding, pipeline: Pipeline, tokens: list[int]) -> Answers:
    table = np.asarray(encoding.embedder.table)
    norms = np.maximum(np.sqrt(np.einsum("vd,vd->v", table, table)), 1e-30)
    entries = np.array([id_ for id_ in pipeline.ids.values() if id_ < len(table)])
    found, similarity = [], []
    for token in tokens:
        cosines, others = table @ (table[token] / norms[token]) / norms, entries[entries != token]
        found.append(others[np.argsort(-cosines[others], kind="stable")[: neighbours.COUNT + 1]])
        similarity.append(cosines[found[-1]])
    return _plain({"token_ids": tokens, "neighbour_ids": found, "similarity": similarity})


def _plain(values: dict[str, Any]) -> Answers:
    """As JSON holds it, with no more digits than the checks need."""

    def plain(value: np.ndarray) -> Any:
        return (value.astype(float).round(7) if value.dtype.kind == "f" else value).tolist()

    return {name: v if isinstance(v, str) else plain(np.asarray(v)) for name, v in values.items()}
