"""Writes publishers' tokenizers as pipelines, for sources that bring a vocabulary and no rules.

Each dict here is a section of a `tokenizer.json`, and `model` is the section of that name.
"""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sentencepiece
from tokenizers import processors

from tfexport.errors import InputError, brief
from tfexport.tokenizer.description import LLAMA3_PATTERN, QWEN_PATTERN
from tfexport.tokenizer.pipeline import SENTENCE_PIECE, Pipeline

_CLIP_PATTERN = (
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
)
_CLIP_START = "<|startoftext|>"
_CLIP_END = "<|endoftext|>"
_BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def bpe_model(vocabulary: Mapping[str, int], merges: Iterable[str]) -> dict[str, Any]:
    """Returns a BPE model. `merges` are the lines of a merges.txt."""
    pairs = []
    for number, line in enumerate(map(str, merges), 1):
        if not line or "#version:" in line:
            continue
        pair = line.split(" ")
        if len(pair) != 2:
            raise InputError(
                f"Line {number} of the merges, {line!r}, is not two tokens with one space between "
                "them.",
                "Correct it, or download the file again.",
            )
        pairs.append(pair)
    return {"type": "BPE", "vocab": dict(vocabulary), "merges": pairs}


def _byte_level(add_prefix_space: bool = False, use_regex: bool = True) -> dict[str, Any]:
    """Returns a `ByteLevel` step, which serves as a pre-tokenizer or as a decoder."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _split_then_bytes(pattern: str, behavior: str, byte_level: dict[str, Any]) -> dict[str, Any]:
    """Returns a pre-tokenizer that makes a word of each match, and then runs `byte_level`.

    The text between the matches is kept if `behavior` is "Isolated", and dropped if "Removed".
    """
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": behavior,
        "invert": behavior == "Removed",
    }
    return {"type": "Sequence", "pretokenizers": [split, byte_level]}


def gpt2(model: dict[str, Any], special_tokens: Iterable[str], add_prefix_space: bool) -> Pipeline:
    """Returns GPT-2's pipeline around a BPE model."""
    step = _byte_level(add_prefix_space)
    return Pipeline.from_parts(model, special_tokens, pre_tokenizer=step, decoder=step)


def llama3(model: dict[str, Any], special_tokens: Iterable[str]) -> Pipeline:
    """Returns Llama 3's pipeline around a BPE model."""
    start = "<|begin_of_text|>"
    template = processors.TemplateProcessing(
        f"{start} $A", f"{start} $A {start}:1 $B:1", [(start, model["vocab"][start])]
    )
    return Pipeline.from_parts(
        model | {"ignore_merges": True},
        special_tokens,
        decoder=_byte_level(),
        pre_tokenizer=_split_then_bytes(LLAMA3_PATTERN, "Isolated", _byte_level(use_regex=False)),
        post_processor=json.loads(template.__getstate__()),
    )


def qwen(model: dict[str, Any], special_tokens: Iterable[str]) -> Pipeline:
    """Returns the pipeline of Qwen 2 and 3 around a BPE model."""
    return Pipeline.from_parts(
        model,
        special_tokens,
        normalizer={"type": "NFC"},
        pre_tokenizer=_split_then_bytes(QWEN_PATTERN, "Isolated", _byte_level(use_regex=False)),
        decoder=_byte_level(),
    )


def clip(model: dict[str, Any]) -> Pipeline:
    """Returns CLIP's pipeline around a BPE model.

    It is as Transformers builds it, which is without the `ftfy` clean-up of OpenAI's own code.
    """
    collapse_spaces = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}
    normalizers = [{"type": "NFC"}, collapse_spaces, {"type": "Lowercase"}]
    return Pipeline.from_parts(
        model | {"end_of_word_suffix": "</w>", "unk_token": _CLIP_END},
        (_CLIP_START, _CLIP_END),
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer=_split_then_bytes(_CLIP_PATTERN, "Removed", _byte_level()),
        post_processor=_post_processor("RobertaProcessing", model["vocab"], _CLIP_START, _CLIP_END),
        decoder=_byte_level(),
    )


def word_piece_model(
    vocabulary: Sequence[str], unknown_token: str, prefix: str = "##"
) -> dict[str, Any]:
    """Returns a WordPiece model. `prefix` marks the pieces that continue a word."""
    return {
        "type": "WordPiece",
        "vocab": {piece: id_ for id_, piece in enumerate(vocabulary)},
        "unk_token": unknown_token,
        "continuing_subword_prefix": prefix,
        "max_input_chars_per_word": 100,
    }


def bert(model: dict[str, Any], lowercase: bool, strip_accents: bool | None = None) -> Pipeline:
    """Returns BERT's pipeline around a WordPiece model.

    If `strip_accents` is None, it follows `lowercase`.
    """
    vocabulary = model["vocab"]
    normalizer = {
        "type": "BertNormalizer",
        "lowercase": lowercase,
        "strip_accents": strip_accents,
        "clean_text": True,
        "handle_chinese_chars": True,
    }
    return Pipeline.from_parts(
        model,
        [token for token in _BERT_SPECIAL_TOKENS if token in vocabulary],
        normalizer=normalizer,
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor=_post_processor("BertProcessing", vocabulary, "[CLS]", "[SEP]"),
        decoder={
            "type": "WordPiece",
            "prefix": model["continuing_subword_prefix"],
            "cleanup": True,
        },
    )


def _post_processor(
    kind: str, vocabulary: Mapping[str, int], start: str, end: str
) -> dict[str, Any] | None:
    """Returns a step that puts `start` and `end` around a text, or None if either has no id."""
    if start not in vocabulary or end not in vocabulary:
        return None
    step = {"type": kind, "sep": [end, vocabulary[end]], "cls": [start, vocabulary[start]]}
    if kind == "RobertaProcessing":
        return step | {"trim_offsets": False, "add_prefix_space": False}
    return step


def sentence_piece(proto: bytes, origin: str, engine: str = "python", **changes: Any) -> Pipeline:
    """Returns the pipeline of a serialized SentencePiece model, with `changes` to its `model`.

    `origin` names the model in an error. `engine` says whose behaviour is followed: `python` for
    the `sentencepiece` package, or `graph` for tensorflow-text.
    """
    try:
        processor = sentencepiece.SentencePieceProcessor(model_proto=proto)
        pieces = processor.id_to_piece(list(range(len(processor))))
    except Exception as error:
        raise InputError(
            f"{origin} is not a SentencePiece model: {brief(error)}.", "Save or download it again."
        ) from error
    model = {
        "type": SENTENCE_PIECE,
        "engine": engine,
        "proto": base64.b64encode(proto).decode(),
        "vocab": {piece: id_ for id_, piece in enumerate(pieces)},
        "ids": list(range(len(pieces))),
        "control_tokens": [piece for id_, piece in enumerate(pieces) if processor.is_control(id_)],
        "add_bos": False,
        "add_eos": False,
    }
    return Pipeline.from_parts(model | changes)
