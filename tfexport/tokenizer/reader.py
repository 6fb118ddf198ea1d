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
    """Returns the description of `pipeline`, or raises `UnsupportedError` if none is exact."""
    check_ids(pipeline.ids)
    last_steps, model = read_model(pipeline)
    steps = (*_steps(pipeline), *last_steps)
    entry_of = read_entries(pipeline)
    entries = tuple(map(entry_of.get, range(max(entry_of, default=-1) + 1)))
    if pipeline.config["model"]["type"] != SENTENCE_PIECE:
        adds_space = any(isinstance(step, parts.Prefix) for step in steps)
        spells_text = _spells_text(pipeline, steps, model)
        return Description(steps, model, entries, InputTemplate(), spells_text, adds_space)
    normalizer = ModelProto.FromString(pipeline.proto).normalizer_spec
    spells_text = not (normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces)
    return Description(
        steps, model, entries, _template(pipeline), spells_text, normalizer.add_dummy_prefix
    )


def _steps(pipeline: Pipeline) -> Iterator[Step]:
    """Yields the steps for the added tokens, the normalizer and the pre-tokenizer, in order."""
    config = pipeline.config
    added = config["added_tokens"]
    pre_tokenizer = config["pre_tokenizer"]
    if pipeline.has_keras_patterns:
        yield from keras_steps.read_keras_patterns(pre_tokenizer, added)
        return
    if pipeline.pre_tokenizer_type == KERAS_WORD_PIECE:
        yield from keras_steps.read_keras_word_piece(pre_tokenizer, added)
        return
    yield from added_tokens.read_added_tokens([token for token in added if not token["normalized"]])
    if pipeline.is_marian:
        codes = tuple((text, id_) for text, id_ in pipeline.ids.items() if text.startswith(">>"))
        yield parts.FindLanguageCode(codes, config["model"]["unk_id"])
        return
    normalizers = list(read_normalizer(config["normalizer"]))
    yield from normalizers
    if normalized_tokens := [token for token in added if token["normalized"]]:
        normalize = (
            Tokenizer.from_str(pipeline.text).normalizer.normalize_str if normalizers else str
        )
        yield from added_tokens.read_added_tokens(normalized_tokens, normalize)
    keeps_all_text = not normalizers
    for step in read_pre_tokenizer(pre_tokenizer):
        # `tokenizers` asks whether the segment came from the caller's very first byte.
        if isinstance(step, parts.Prefix) and step.where == "opening" and not keeps_all_text:
            refuse("the prepend_scheme 'first' after a step that can remove text")
        if _removes_text(step):
            keeps_all_text = False
        yield step


def _removes_text(step: Step) -> bool:
    return isinstance(step, parts.ClassSplit) or (
        isinstance(step, parts.Split) and step.behavior in ("removed", "kept")
    )


def _spells_text(pipeline: Pipeline, steps: tuple[Step, ...], model: Model) -> bool:
    """Tells whether ids decode to the text that they came from. See `Description.spells_text`."""
    if isinstance(model, parts.WordPiece) or getattr(model, "marks_word_end", False):
        return False
    # Transformers puts this before Metaspace, which adds no space to a text that starts with one.
    adds_space = parts.Replace(read_pattern({"Regex": r"\A▁"}), "▁▁")
    for step in steps:
        if isinstance(step, parts.Replace) and step.pattern != literal(" ") and step != adds_space:
            return False
        if isinstance(step, parts.Normalize) and step != normal_form("rust", "NFC"):
            return False
        if isinstance(step, parts.MapCharacters | parts.Charsmap) or _removes_text(step):
            return False
    return pipeline.is_byte_level or pipeline.config["decoder"] is not None


def _template(pipeline: Pipeline) -> InputTemplate:
    """Returns the template that adds a SentencePiece model's BOS and EOS, where it has them."""
    config = pipeline.config["model"]
    ids = pipeline.sentence_piece_ids
    model = sentencepiece.SentencePieceProcessor(model_proto=pipeline.proto)
    before = [ids[model.bos_id()]] if config["add_bos"] and model.bos_id() >= 0 else []
    after = [ids[model.eos_id()]] if config["add_eos"] and model.eos_id() >= 0 else []
    return InputTemplate(slots([*before, FIRST, *after]))
