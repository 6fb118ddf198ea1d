"""Holds a whole export of a KerasHub task to what that task gives in Python."""

import numpy as np
import tensorflow as tf
from keras_hub import models

import tfexport

TEXTS = ["The list is long, and the string is short.", "a", "Hello, world"]
NEW_TOKENS = 6
SIGNATURES = {
    "Seq2SeqLM": {"generate", "generate_ids", "embed"},
    "CausalLM": {"generate", "generate_ids", "score", "score_ids", "embed"},
    "MaskedLM": {"embed", "inspect", "fill_mask"},
    "TextClassifier": {"classify", "embed"},
    "TextEmbedder": {"embed", "encode"},
}


def kind_of(cls):
    return next(kind for kind in SIGNATURES if issubclass(cls, getattr(models, kind)))


def as_in_training(preprocess, texts):
    """`fit()` and `predict()` call a preprocessor under tf.data."""
    return tf.data.Dataset.from_tensors(list(texts)).map(preprocess).get_single_element()


def greedy_in_python(task, text, count):
    """From the task's own `generate_step`, which never stops early here."""
    preprocess = task.preprocessor.generate_preprocess
    # T5Gemma 2's preprocessor makes its dummy images in NumPy, which fails under tf.data.
    is_eager_only = getattr(task.preprocessor, "_vision_image_size", None) is not None
    given = preprocess([text]) if is_eager_only else as_in_training(preprocess, [text])
    side = "decoder_" * ("decoder_token_ids" in given)
    start = int(np.sum(given[f"{side}padding_mask"]))
    # The step runs to the end of what it is given.
    width = given[f"{side}token_ids"].shape[1]
    for name, values in given.items():
        if name.startswith(side) and getattr(values, "shape", ())[1:] == (width,):
            given[name] = values[:, : start + count]
    task.compile(sampler="greedy", run_eagerly=True)
    return np.array(task.generate_step(given)[f"{side}token_ids"])[0, start:].tolist()


def greedy_by_forward_passes(task, text, count):
    given = as_in_training(task.preprocessor.generate_preprocess, [text])
    ids = np.array(given["token_ids"])[0, : np.sum(given["padding_mask"])].tolist()
    for _ in range(count):
        given = {"token_ids": tf.constant([ids]), "padding_mask": tf.ones((1, len(ids)), "int32")}
        # Only the backbone of a multimodal task takes text alone.
        logits = task.backbone.token_embedding(task.backbone(given), reverse=True)
        ids.append(int(np.argmax(logits[0, -1])))
    return ids[-count:]


def check_export(task, out, **options):
    """The export is loaded and verified as TF-Serving loads it, and then asked for more."""
    report = tfexport.export(task, out, max_new_tokens=4, max_text_bytes=2000, **options)
    client, kind = tfexport.Client(report.path), kind_of(type(task))
    assert SIGNATURES[kind] <= set(report.manifest.signatures)
    if kind in ("CausalLM", "Seq2SeqLM"):
        is_faulty = any("KerasHub's generate()" in warning for warning in report.warnings)
        greedy = greedy_by_forward_passes if is_faulty else greedy_in_python
        # KerasHub has a forced first token in its prompt.
        forced = report.manifest.model.forced_first_id is not None
        rows = client.generate(TEXTS, max_new_tokens=NEW_TOKENS + forced)
        for text, row in zip(TEXTS, rows, strict=True):
            wanted, got = greedy(task, text, NEW_TOKENS), row.token_ids[forced:]
            assert got == wanted[: len(got)], (got, wanted)
            assert got == wanted or wanted[len(got)] in report.manifest.model.end_ids
    elif kind == "TextClassifier":
        got = [row.logits for row in client.classify(TEXTS)]
        np.testing.assert_allclose(got, task(as_in_training(task.preprocessor, TEXTS)), atol=1e-4)
    elif kind == "TextEmbedder":
        got = [row.sentence_embedding for row in client.embed(TEXTS)]
        np.testing.assert_allclose(got, task(as_in_training(task.preprocessor, TEXTS)), atol=1e-4)
    return report.manifest
