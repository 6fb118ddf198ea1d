"""KerasHub's kinds of tokenizer, and how each is written as a pipeline in each mode."""

import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

import regex
from keras_hub.src.tokenizers import word_piece_tokenizer
from keras_hub.src.utils import tensor_utils
from sentencepiece import SentencePieceProcessor

from tfexport.errors import UnsupportedError
from tfexport.format.options import Match
from tfexport.models.kerashub import original_tokenizers
from tfexport.models.kerashub.copies import twin
from tfexport.tokenizer.description import Ranges
from tfexport.tokenizer.pipeline import KERAS_PATTERNS, KERAS_WORD_PIECE, Pipeline
from tfexport.tokenizer.reading.classes import every_character, ranges_of, re2_class

_PYTHON_PATHS = ("_tokenize_tokenizers", "_tokenize_python", "_tokenize_spm")
_GPT2_RULES = ("GPT2", "Roberta", "Bart", "OPT", "BLIP2OPT", "Whisper")
# Other models borrow these classes, so an id tells the publisher's own vocabulary.
_LLAMA3, _QWEN = ("<|begin_of_text|>", 128000), ("<|endoftext|>", 151643)


def has_python_path(tokenizer: Any) -> bool:
    """Whether a direct call runs in Python rather than in KerasHub's graph."""
    has_one = any(hasattr(tokenizer, name) for name in _PYTHON_PATHS)
    return has_one and tokenizer._allow_python_workflow


def special_tokens(tokenizer: Any) -> list[str]:
    """The tokens that it looks for in a text."""
    if getattr(tokenizer, "special_tokens_in_strings", False):
        given = getattr(tokenizer, "_init_special_tokens", None) or ()
        return sorted({*tokenizer.special_tokens, *given})
    return list(getattr(tokenizer, "unsplittable_tokens", None) or ())


def is_a(tokenizer: Any, *names: str) -> bool:
    """By name, since not every version of KerasHub has every class."""
    wanted = {f"{name}Tokenizer" for name in names}
    ancestors = (cls for cls in type(tokenizer).__mro__ if cls.__module__.startswith("keras_hub."))
    return any(cls.__name__ in wanted for cls in ancestors)


def _runs_graph(tokenizer: Any, match: Match) -> bool:
    return match == "tf-data" or (match == "preset" and not has_python_path(tokenizer))


def _no_original(tokenizer: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The publisher's rules for this {type(tokenizer).__name__} are not known. Export from its "
        "Hugging Face name, which brings a tokenizer.json, or use --match preset or tf-data."
    )


def _held_pipeline(tokenizer: Any, match: Match = "preset") -> Pipeline:
    """The Hugging Face tokenizer that runs KerasHub's Python path."""
    if (held := tokenizer._tokenizer) is None:
        (rebuilt := twin(tokenizer))._maybe_initialized_tokenizers()
        held = rebuilt._tokenizer
    return Pipeline.from_json(held.to_str(), type(tokenizer).__name__)


def _byte_pair(tokenizer: Any, match: Match) -> Pipeline:
    if match == "preset" and has_python_path(tokenizer):
        return _held_pipeline(tokenizer)
    model = original_tokenizers.bpe_model(tokenizer.vocabulary, tokenizer.merges)
    special, is_clip = special_tokens(tokenizer), is_a(tokenizer, "CLIP")
    if match != "original":
        step = {
            "type": KERAS_PATTERNS,
            "add_prefix_space": tokenizer.add_prefix_space,
            "letters": re2_class(r"\p{L}"),
            "numbers": re2_class(r"\p{N}"),
            "strips_words": is_clip,
        }
        model |= {"end_of_word_suffix": "</w>"} if is_clip else {}
        return Pipeline.from_parts(model, special, pre_tokenizer=step)
    if is_clip:
        return original_tokenizers.clip(model)
    if is_a(tokenizer, *_GPT2_RULES):
        return original_tokenizers.gpt2(model, special, tokenizer.add_prefix_space)
    if is_a(tokenizer, "Llama3") and _LLAMA3 in model["vocab"].items():
        return original_tokenizers.llama3(model, special)
    if is_a(tokenizer, "Qwen", "QwenMoe", "Qwen3", "Qwen3Moe") and _QWEN in model["vocab"].items():
        return original_tokenizers.qwen(model, special)
    raise _no_original(tokenizer)


def _word_piece(tokenizer: Any, match: Match) -> Pipeline:
    if not tokenizer.split:
        raise UnsupportedError(
            f"This {type(tokenizer).__name__} has split=False, so it takes words and not text. "
            "Export one with split=True."
        )
    prefix = tokenizer.suffix_indicator
    model = original_tokenizers.word_piece_model(tokenizer.vocabulary, tokenizer.oov_token, prefix)
    if match == "original":
        if not is_a(tokenizer, "Bert", "DistilBert", "Electra"):
            raise _no_original(tokenizer)
        return original_tokenizers.bert(model, tokenizer.lowercase, tokenizer.strip_accents or None)
    engine = "graph" if _runs_graph(tokenizer, match) else "python"
    options = {k: getattr(tokenizer, k) for k in ("lowercase", "strip_accents", "split_on_cjk")}
    step = {"type": KERAS_WORD_PIECE, "engine": engine, **options}
    step |= _word_piece_classes(engine, tokenizer.split_on_cjk)
    decoder = {"type": "WordPiece", "prefix": prefix, "cleanup": False}
    return Pipeline.from_parts(
        model, special_tokens(tokenizer), pre_tokenizer=step, decoder=decoder
    )


@cache
def _word_piece_classes(engine: str, split_on_cjk: bool) -> dict[str, Ranges]:
    def pattern(*names: str) -> str:
        prefix = "PY_" if engine == "python" else ""
        return "|".join(getattr(word_piece_tokenizer, f"{prefix}{name}_REGEX") for name in names)

    patterns = {
        "dropped": pattern("WHITESPACE"),
        "isolated": pattern("PUNCTUATION", *(["CJK"] if split_on_cjk else [])),
    }
    if engine == "graph":
        return {name: re2_class(p) for name, p in (patterns | {"accents": r"\p{Mn}"}).items()}
    everything = every_character()
    return {name: ranges_of(regex.findall(p, everything)) for name, p in patterns.items()} | {
        "accents": ranges_of(c for c in everything if unicodedata.category(c) == "Mn"),
        "ignorable": tensor_utils._DEFAULT_IGNORABLE_RANGES,
    }


def _sentence_piece(tokenizer: Any, match: Match) -> Pipeline:
    proto, name = bytes(tokenizer.proto), type(tokenizer).__name__
    settings: dict[str, Any] = {"vocab": {p: i for i, p in enumerate(tokenizer.get_vocabulary())}}
    if match != "original":
        settings |= {flag: getattr(tokenizer, flag, False) for flag in ("add_bos", "add_eos")}
    if is_a(tokenizer, "XLMRoberta", "MetaCLIP2"):
        # As in fairseq: ids move up by one, and the unknown token from 0 to 3.
        count = len(SentencePieceProcessor(model_proto=proto))
        settings["ids"] = [tokenizer.unk_token_id, *range(2, count + 1)]
    engine = "graph" if _runs_graph(tokenizer, match) else "python"
    return original_tokenizers.sentence_piece(proto, name, engine, **settings)


# The classes whose behaviour is known, most specific first. A subclass may add only names.
FAMILIES: dict[str, Callable[[Any, Match], Pipeline]] = {
    # Its graph calls its Python path, with the publisher's pattern.
    "MistralTekken": _held_pipeline,
    "CLIP": _byte_pair,
    "BytePair": _byte_pair,
    "WordPiece": _word_piece,
    "XLMRoberta": _sentence_piece,
    "MetaCLIP2": _sentence_piece,
    "DebertaV3": _sentence_piece,
    "SentencePiece": _sentence_piece,
}

NOT_REBUILT = {
    "Byte": "has no vocabulary, and its own graph is stateless and exports as it is",
    "UnicodeCodepoint": "has no subwords, and its own graph is stateless and exports as it is",
    "PARSeq": "encodes the labels of an image model, and takes no served text",
    "RWKV": "matches with a trie in Python, and has no graph to compare with",
}
