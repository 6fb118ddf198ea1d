"""How a source's language model is prompted, and where it stops."""

from typing import Any

import numpy as np

from tfexport.models.weights import Prompting
from tfexport.options import Match
from tfexport.sources.kerashub import decoders
from tfexport.sources.packing import frame_of
from tfexport.sources.source import Source
from tfexport.tokenizer.pipeline import Pipeline

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def read_prompting(source: Source, backbone: Any, match: Match, pipeline: Pipeline) -> Prompting:
    publisher, tokenizer = source.publisher, source.tokenizer
    is_transformers = match == "original" and pipeline.is_standard
    prefix = frame_of(pipeline)[0] if is_transformers else _keras_prefix(source)
    end_ids = [getattr(tokenizer, name, None) for name in ("end_token_id", "end_token2_id")]
    start_id = getattr(tokenizer, "start_token_id", None)
    window = decoders.context_window(backbone)
    if publisher:
        window = publisher.context_window or window
        if match == "original":
            end_ids = [*(publisher.end_ids or end_ids)]
            start_id = publisher.config.get("bos_token_id", start_id)
            if (adds_start := publisher.adds_start_token) is not None and start_id is not None:
                prefix = (start_id,) if adds_start else ()
        if publisher.chat_template:
            end_ids += [
                *publisher.end_ids,
                pipeline.ids.get(publisher.named_token("eos_token") or ""),
            ]
    # Rotary models have no limit of their own, and KerasHub generates up to this length.
    window = window or (source.preprocessor.sequence_length if source.preprocessor else 1024)
    ends = tuple(sorted({id_ for id_ in end_ids if id_ is not None}))
    return Prompting(prefix, start_id, ends, window)


def _keras_prefix(source: Source) -> tuple[int, ...]:
    if not source.preprocessor:
        return ()
    prompt = source.preprocessor.generate_preprocess(["a"], sequence_length=16)
    ids = np.asarray(prompt["token_ids"])[np.asarray(prompt["padding_mask"], bool)]
    return tuple(ids[: len(ids) - len(source.tokenizer("a"))].tolist())


def read_chat(source: Source, match: Match) -> dict[str, Any] | None:
    """The chat template and what it needs, for the manifest."""
    publisher = source.publisher
    if not publisher or not publisher.chat_template:
        return None
    variables = {role: token for role in _ROLES if (token := publisher.named_token(role))}
    # KerasHub makes every added token special, so `tokenize_plain` would spell those out too.
    pipeline = source.pipeline(match)
    special = source.pipeline("original").control_tokens | pipeline.control_tokens
    return {
        "template": publisher.chat_template,
        "variables": variables,
        "special_tokens": special,
        "opens_with_space": pipeline.after_special_token() != pipeline,
    }
