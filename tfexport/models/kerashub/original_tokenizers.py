"""Publishers' tokenizers as pipelines, for sources that bring a vocabulary and no rules."""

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
CLIP_TOKENS = ("<|startoftext|>", "<|endoftext|>")


def bpe_model(vocabulary: Mapping[str, int], merges: Iterable[str]) -> dict[str, Any]:
    """`merges` are the lines of a merges.txt."""
    pairs = []
    for number, rule in enumerate(map(str, merges), 1):
        if not rule or "#version:" in rule:
            continue
        if len(pair := rule.split(" ")) != 2:
            raise InputError(
                f"Line {number} of the merges, {rule!r}, is not two tokens with one space between "
                "them. Correct it, or download the file again."
            )
        pairs.append(pair)
    return {"type": "BPE", "vocab": dict(vocabulary), "merges": pairs}


def byte_level(add_prefix_space: bool = False, use_regex: bool = True) -> dict[str, Any]:
    options = {"add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel"} | options


def _split_then_bytes(pattern: str, behavior: str, bytes_step: dict[str, Any]) -> dict[str, Any]:
    split = {"pattern": {"Regex": pattern}, "behavior": behavior, "invert": behavior == "Removed"}
    return {"type": "Sequence", "pretokenizers": [{"type": "Split"} | split, bytes_step]}


def gpt2(model: dict[str, Any], special: Iterable[str], add_prefix_space: bool) -> Pipeline:
    step = byte_level(add_prefix_space)
    return Pipeline.from_parts(model, special, pre_tokenizer=step, decoder=step)


def llama3(model: dict[str, Any], special: Iterable[str]) -> Pipeline:
    steps = _split_then_bytes(LLAMA3_PATTERN, "Isolated", byte_level(use_regex=False))
    start = "<|begin_of_text|>"
    template = processors.TemplateProcessing(
        f"{start} $A", f"{start} $A {start}:1 $B:1", [(start, model["vocab"][start])]
    )
    sections = {"pre_tokenizer": steps, "post_processor": json.loads(template.__getstate__())}
    model = model | {"ignore_merges": True}
    return Pipeline.from_parts(model, special, decoder=byte_level(), **sections)


def qwen(model: dict[str, Any], special: Iterable[str]) -> Pipeline:
    steps = _split_then_bytes(QWEN_PATTERN, "Isolated", byte_level(use_regex=False))
    sections = {"normalizer": {"type": "NFC"}, "pre_tokenizer": steps, "decoder": byte_level()}
    return Pipeline.from_parts(model, special, **sections)


def clip(model: dict[str, Any]) -> Pipeline:
    """As Transformers builds it, which is without the `ftfy` clean-up of OpenAI's own code."""
    spaces = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}
    normalizers = [{"type": "NFC"}, spaces, {"type": "Lowercase"}]
    return Pipeline.from_parts(
        model | {"end_of_word_suffix": "</w>", "unk_token": CLIP_TOKENS[1]},
        CLIP_TOKENS,
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer=_split_then_bytes(_CLIP_PATTERN, "Removed", byte_level()),
        post_processor=_frame("RobertaProcessing", model["vocab"], *CLIP_TOKENS),
        decoder=byte_level(),
    )


def word_piece_model(vocabulary: Sequence[str], unknown: str, prefix: str = "##") -> dict[str, Any]:
    return {
        "type": "WordPiece",
        "vocab": {piece: id_ for id_, piece in enumerate(vocabulary)},
        "unk_token": unknown,
        "continuing_subword_prefix": prefix,
        "max_input_chars_per_word": 100,
    }


def bert(
    model: dict[str, Any], lowercase: bool, strip_accents: bool | None = None, chinese: bool = True
) -> Pipeline:
    vocabulary, prefix = model["vocab"], model["continuing_subword_prefix"]
    options = {"lowercase": lowercase, "strip_accents": strip_accents}
    options |= {"clean_text": True, "handle_chinese_chars": chinese}
    return Pipeline.from_parts(
        model,
        [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in vocabulary],
        normalizer={"type": "BertNormalizer"} | options,
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor=_frame("BertProcessing", vocabulary, "[CLS]", "[SEP]"),
        decoder={"type": "WordPiece", "prefix": prefix, "cleanup": True},
    )


def _frame(kind: str, ids: Mapping[str, int], start: str, end: str) -> dict[str, Any] | None:
    if start not in ids or end not in ids:
        return None
    offsets = {"trim_offsets": False, "add_prefix_space": False} if kind[0] == "R" else {}
    return {"type": kind, "sep": [end, ids[end]], "cls": [start, ids[start]]} | offsets


def sentence_piece(proto: bytes, origin: str, engine: str = "python", **changes: Any) -> Pipeline:
    """`engine` is `python` for the `sentencepiece` package, or `graph` for tensorflow-text."""
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=proto)
        pieces = model.id_to_piece(list(range(len(model))))
    except Exception as error:
        raise InputError(
            f"{origin} is not a SentencePiece model: {brief(error)}. Save or download it again."
        ) from error
    config = {
        "type": SENTENCE_PIECE,
        "engine": engine,
        "proto": base64.b64encode(proto).decode(),
        "vocab": {piece: id_ for id_, piece in enumerate(pieces)},
        "ids": list(range(len(pieces))),
        "control_tokens": [piece for id_, piece in enumerate(pieces) if model.is_control(id_)],
        "add_bos": False,
        "add_eos": False,
    }
    return Pipeline.from_parts(config | changes)
