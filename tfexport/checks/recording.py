"""Asks the live references for the answers that an export must give."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import tensorflow as tf

from tfexport.archive.blueprint import Blueprint
from tfexport.checks import encoder_recording, live
from tfexport.checks.drift import keras_hub_recipe
from tfexport.checks.expected import Continuation, Expected
from tfexport.checks.parity import differing
from tfexport.checks.references import Encode, pipeline_reference
from tfexport.checks.texts import PROMPTS, hard_texts
from tfexport.errors import InputError
from tfexport.options import Match
from tfexport.sources.kerashub import tokenizers
from tfexport.sources.packing import Packing, features
from tfexport.sources.side import Side
from tfexport.tokenizer.pipeline import Pipeline

_GREEDY_STEPS = 12


def reference_of(side: Side, parse_special: bool) -> Encode:
    if side.match == "original":
        return pipeline_reference(side.pipeline)
    return live.live_reference(side.source.tokenizer, side.pipeline, parse_special)


def record(plan: Blueprint) -> tuple[Expected, Encode]:
    """The answers, and the live reference for ids."""
    source, student, teacher = plan.source, plan.student, plan.teacher
    recipe = None
    pipeline: Pipeline | None
    if student:
        reference = reference_of(student, plan.parse_special)
        pipeline = student.pipeline
        special = list(student.control_tokens)
    else:
        reference = live.graph_reference(tokenizers.plain_twin(source.tokenizer))
        pipeline = None if tokenizers.obstacle(source.tokenizer) else source.pipeline("tf-data")
        special = tokenizers.special_tokens(source.tokenizer)
    if pipeline and pipeline.is_byte_level and (not student or student.match != "original"):
        recipe = keras_hub_recipe(source.tokenizer, plan.parse_special)

    limit = plan.options.max_text_bytes
    texts = [text for text in hard_texts(special) if len(text.encode()) <= limit]
    ids = dict(zip(texts, reference(texts), strict=True))
    expected = Expected(
        texts=texts,
        ids=list(ids.values()),
        teacher_ids=reference_of(teacher, plan.parse_special)(texts) if teacher else None,
        features=_features(plan, ids, reference),
        continuations=_continuations(plan, ids),
        keras_hub=recipe,
        pipeline=pipeline,
        teacher_pipeline=teacher.pipeline if teacher else None,
    )
    if plan.encoding and pipeline:
        answers = encoder_recording.record(plan.encoding, pipeline, reference, limit)
        expected = replace(expected, encoder=answers)
    return expected, reference


def _features(
    plan: Blueprint, ids: dict[str, list[int]], reference: Encode
) -> dict[str, dict[str, Any]]:
    preprocessor, width = plan.preprocessor, plan.packing.length
    by_size = sorted(ids, key=lambda text: len(ids[text]))
    # Not the longest text, on which a preprocessor that runs KerasHub's graph takes minutes.
    texts = by_size[:-10:20] + [text for text in by_size[:-1] if len(ids[text]) > width][:2]
    if preprocessor is None:
        return {text: {"token_ids": _framed(ids[text], plan.packing)} for text in texts}
    special = plan.student.control_tokens if plan.student else ()
    texts += [token for token in special if token in ids]
    # The preprocessor tokenizes in its own mode, so it is a reference only where the ids agree.
    own = live.python_reference(tokenizers.plain_twin(preprocessor.tokenizer))
    prepared = [text.decode() for text in plan.packing.prepare(tf.constant(texts)).numpy()]
    agree = zip(texts, own(prepared), reference(prepared), strict=True)
    texts = [text for text, theirs, ours in agree if theirs == ours]
    found = features(preprocessor, texts, width) if texts else {}
    return {
        t: {name: rows[i].tolist() for name, rows in found.items()} for i, t in enumerate(texts)
    }


def _framed(ids: list[int], packing: Packing) -> list[int]:
    room = packing.length - len(packing.prefix + packing.suffix)
    row = [*packing.prefix, *ids[:room], *packing.suffix]
    return row + [packing.pad_id] * (packing.length - len(row))


def _continuations(plan: Blueprint, ids: dict[str, list[int]]) -> dict[str, Continuation]:
    if not (prompting := plan.prompting):
        return {}
    window, size = prompting.context_window, plan.backbone.token_embedding.input_dim
    steps = min(_GREEDY_STEPS, window // 4 + 1)
    framed = {text: [*prompting.prefix, *row] for text, row in ids.items() if row}
    fitting = [
        text
        for text, prompt in framed.items()
        if len(prompt) + steps <= window and all(0 <= id_ < size for id_ in prompt)
    ][: len(PROMPTS)]
    if not fitting:
        raise InputError(
            f"The model has {size:,} embeddings and a window of {window}, and takes none of this "
            "tokenizer's prompts. Attach the tokenizer that the model was trained with."
        )
    prompts = [framed[text] for text in fitting]
    results = live.greedy_continuations(plan.backbone, prompts, steps, prompting.end_ids)
    return dict(zip(fitting, results, strict=True))


def disagreements(plan: Blueprint, expected: Expected) -> dict[str, int]:
    """For each other mode that the source has, on how many of the texts it gives other ids."""
    counts = {}
    for match in get_args(Match):
        if not plan.student or match != plan.student.match:
            with suppress(InputError):
                side = Side.of(plan.source, match, plan.parse_special)
                ids = pipeline_reference(side.pipeline)(expected.texts)
                counts[match] = len(differing(expected.texts, ids, expected.ids))
    return counts
