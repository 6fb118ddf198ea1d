"""Classifies by entailment, as Transformers' zero-shot-classification pipeline does."""

from collections.abc import Sequence
from string import Formatter
from typing import Any

import numpy as np

from tfexport.client import arguments
from tfexport.client.results import Classification, ZeroShot, token_ids_of
from tfexport.client.sender import Failure, Sender
from tfexport.errors import InputError, RowError
from tfexport.format.manifest import Manifest

DEFAULT_HYPOTHESIS = "This example is {}."


def entailment_id(labels: Sequence[str]) -> int | None:
    """Returns the class that means entailment, if the classifier has one."""
    return next((i for i, label in enumerate(labels) if label.lower().startswith("entail")), None)


def split_labels(labels: str) -> list[str]:
    """Returns the labels that one string lists with commas."""
    return [label.strip() for label in labels.split(",") if label.strip()]


def zero_shot(
    sender: Sender[Failure],
    manifest: Manifest,
    texts: Any,
    labels: str | Sequence[str],
    hypothesis_template: str,
    multi_label: bool,
) -> list[ZeroShot | Failure]:
    """Scores each label by how far each text entails the hypothesis that is made of it."""
    assert manifest.classifier and manifest.encoder
    entailment = entailment_id(manifest.classifier.labels)
    if entailment is None:
        raise InputError(
            f"zero_shot needs a model with the label entailment, and {sender.target} has none.",
            "Use a model trained on NLI. If it is one, export it with --labels.",
        )
    if isinstance(labels, str):
        labels = split_labels(labels)
    if not labels or not all(isinstance(label, str) for label in labels):
        raise InputError(f"labels is {labels!r}. Give a list with at least one name.")
    hypotheses = [_hypothesis(hypothesis_template, label) for label in labels]
    # The pipeline cuts only the text. `classify_pair` cuts the longer of the two, which is the same
    # for as long as a hypothesis fills under half the window.
    encoder = manifest.encoder
    room = (encoder.window - 2 * len(encoder.prefix + encoder.suffix)) // 2
    is_long = [len(ids) > room for ids in sender.strict.each(token_ids_of, "tokenize", hypotheses)]

    rows = arguments.texts(texts)
    premises = [text for text in rows for _ in hypotheses]
    pairs = sender.lenient.each(
        Classification.of, "classify_pair", premises, text_pair=hypotheses * len(rows)
    )
    results: list[Any] = []
    for index in range(len(rows)):
        own = pairs[index * len(labels) : (index + 1) * len(labels)]
        scored = [pair for pair in own if isinstance(pair, Classification)]
        message = next((pair.message for pair in own if isinstance(pair, RowError)), None)
        if not message and any(
            x.truncated and long for x, long in zip(scored, is_long, strict=True)
        ):
            message = f"text_too_long: a hypothesis has more than {room} tokens; shorten its label"
        if message:
            results.append(sender.failed(index, message))
            continue
        scores = _scores(np.array([pair.logits for pair in scored]), entailment, multi_label)
        order = np.argsort(scores, kind="stable")[::-1]
        is_cut = any(pair.truncated for pair in scored)
        results.append(ZeroShot([labels[i] for i in order], scores[order].tolist(), is_cut))
    return results


def _hypothesis(template: str, label: str) -> str:
    """Puts the label into the template. Any field but a bare `{}` could read a label's insides."""
    try:
        fields = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except (ValueError, TypeError):
        fields = []
    if fields != [("", "", None)]:
        raise InputError(
            f"hypothesis_template is {template!r}. It must have {{}} once, for the label."
        )
    return template.format(label)


def _scores(logits: np.ndarray, entailment: int, multi_label: bool) -> np.ndarray:
    """Returns a score `[labels]` from the logits `[labels, classes]` of one text."""
    entailed = logits[:, entailment]
    if multi_label or len(logits) == 1:
        contradicted = logits[:, -1 if entailment == 0 else 0]
        return np.exp(entailed - np.logaddexp(entailed, contradicted))
    return np.exp(entailed - np.logaddexp.reduce(entailed))
