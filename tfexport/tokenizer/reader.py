"""Reads a pipeline into a description, and refuses what the graph could only approximate."""

from collections.abc import Iterator
from functools import lru_cache

import sentencepiece
from tokenizers import Tokenizer

from tfexport.tokenizer import description as parts
from tfexport.tokenizer.description import Description, Model, Step
from tfexport.tokenizer.input_template import FIRST, InputTemplate, slots
from tfexport.tokenizer.pipeline import KERAS_WORD_PIECE, SENTENCE_PIECE, Pipeline, check_ids
from tfexport.tokenizer.reading import added_tokens, keras_steps
from tfexport.tokenizer.reading.models import read_model
from tfexport.tokenizer.reading.normal_forms import normal_form
from tfexport.tokenizer.reading.normalizers import read_normalizer
from tfexport.tokenizer.reading.patterns import literal, read_pattern
from tfexport.tokenizer.reading.pre_tokenizers import read_pre_tokenizer
from tfexport.tokenizer.reading.refusal import refuse
from tfexport.tokenizer.sentencepiece_proto import ModelProto
from tfexport.tokenizer.vocabulary import read_entries


@lru_cache(maxsize=2)
def describe(pipeline: Pipeline) -> Description:
    check_ids(pipeline.ids)
    last_steps, model = read_model(pipeline)
    steps = (*_steps(pipeline), *last_steps)
    found = read_entries(pipeline)
    entries = tuple(map(found.get, range(max(found, default=-1) + 1)))
    if pipeline.config["model"]["type"] != SENTENCE_PIECE:
        adds_space = any(isinstance(step, parts.Prefix) for step in steps)
        spells_text = _spells_text(pipeline, steps, model)
        return Description(steps, model, entries, InputTemplate(), spells_text, adds_space)
    rules = ModelProto.FromString(pipeline.proto).normalizer_spec
    spells_text = not (rules.precompiled_charsmap or rules.remove_extra_whitespaces)
    return Description(
        steps, model, entries, _template(pipeline), spells_text, rules.add_dummy_prefix
    )


def _steps(pipeline: Pipeline) -> Iterator[Step]:
    config = pipeline.config
    added, splitting = config["added_tokens"], config["pre_tokenizer"]
    if pipeline.has_keras_patterns:
        yield from keras_steps.keras_patterns(splitting, added)
        return
    if pipeline.pre_tokenizer_type == KERAS_WORD_PIECE:
        yield from keras_steps.keras_word_piece(splitting, added)
        return
    yield from added_tokens.find([token for token in added if not token["normalized"]])
    yield from (earlier := list(read_normalizer(config["normalizer"])))
    if late := [token for token in added if token["normalized"]]:
        normalize = Tokenizer.from_str(pipeline.text).normalizer.normalize_str if earlier else str
        yield from added_tokens.find(late, normalize)
    is_whole = not earlier
    for step in read_pre_tokenizer(splitting):
        # `tokenizers` asks whether the segment came from the caller's very first byte.
        if isinstance(step, parts.Prefix) and step.where == "opening" and not is_whole:
            refuse("the prepend_scheme 'first' after a step that can remove text")
        is_whole &= not _removes(step)
        yield step


def _removes(step: Step) -> bool:
    return isinstance(step, parts.ClassSplit) or (
        isinstance(step, parts.Split) and step.behavior in ("removed", "kept")
    )


def _spells_text(pipeline: Pipeline, steps: tuple[Step, ...], model: Model) -> bool:
    if isinstance(model, parts.WordPiece) or getattr(model, "marks_word_end", False):
        return False
    # Transformers puts this before Metaspace, which adds no space to a text that starts with one.
    adds_space = parts.Replace(read_pattern({"Regex": r"\A▁"}), "▁▁")
    for step in steps:
        if isinstance(step, parts.Replace) and step.pattern != literal(" ") and step != adds_space:
            return False
        if isinstance(step, parts.Normalize) and step != normal_form("rust", "NFC"):
            return False
        if isinstance(step, parts.MapCharacters | parts.Charsmap) or _removes(step):
            return False
    return pipeline.is_byte_level or pipeline.config["decoder"] is not None


def _template(pipeline: Pipeline) -> InputTemplate:
    config, ids = pipeline.config["model"], pipeline.sentence_piece_ids
    model = sentencepiece.SentencePieceProcessor(model_proto=pipeline.proto)
    before, after = (
        (ids[id_],) if config[option] and id_ >= 0 else ()
        for option, id_ in (("add_bos", model.bos_id()), ("add_eos", model.eos_id()))
    )
    return InputTemplate(slots([*before, FIRST, *after]))
