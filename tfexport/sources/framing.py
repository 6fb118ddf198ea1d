"""Learns how a reference frames one text and a pair."""

from dataclasses import replace
from typing import Any

import keras_hub

from tfexport.models.framing import FIRST, SECOND, Framing, Slot
from tfexport.sources.packing import framing_probe, read_packing
from tfexport.tokenizer.pipeline import Pipeline


def _slots(ids: Any, segment: int = 0) -> tuple[Slot, ...]:
    return tuple(Slot(int(id_), segment) for id_ in ids)


def keras_framing(preprocessor: Any, window: int) -> Framing:
    packing = read_packing(preprocessor, window)
    framing = Framing(
        window,
        _slots([*packing.prefix, FIRST, *packing.suffix]),
        keeps_suffix=packing.keeps_suffix,
        masked_id=packing.pad_id if packing.masks_pad_id else None,
        prepare=packing.prepare,
    )
    packer: Any = getattr(preprocessor, "packer", None)
    if not isinstance(packer, keras_hub.layers.MultiSegmentPacker):
        return framing
    pair = _slots([*packing.prefix, FIRST, *packer.sep_value])
    pair += _slots([SECOND, *packing.suffix], 1)
    return replace(framing, pair=pair, sharing=packer.truncate)


def start_token_framing(start_id: int | None, window: int) -> Framing:
    return Framing(window, _slots([FIRST] if start_id is None else [start_id, FIRST]))


def transformers_framing(pipeline: Pipeline, window: int, cuts_start: bool) -> Framing:
    """Runs the pipeline's post-processor on texts of one token each."""
    probe = framing_probe(pipeline)

    def template(pair: str | None) -> tuple[Slot, ...]:
        framed, places = probe.encode("a", pair), iter((FIRST, SECOND))
        marked = zip(framed.ids, framed.type_ids, framed.special_tokens_mask, strict=True)
        return tuple(Slot(id_ if added else next(places), kind) for id_, kind, added in marked)

    return Framing(window, template(None), template("a"), cuts_start=cuts_start)
