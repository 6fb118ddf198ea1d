"""Writes each of KerasHub's kinds of tokenizer as a pipeline, in each mode of `--match`."""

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
from tfexport.models.kerashub.copies import tokenizer_copy
from tfexport.tokenizer.description import Ranges
from tfexport.tokenizer.pipeline import KERAS_PATTERNS, KERAS_WORD_PIECE, Pipeline
from tfexport.tokenizer.reading.character_classes import every_character, ranges_of, re2_class

# A tokenizer that has one of these methods can run in Python, outside KerasHub's graph.
_PYTHON_PATH_METHODS = ("_tokenize_tokenizers", "_tokenize_python", "_tokenize_spm")
# The publishers of these tokenizers use GPT-2's rules.
_GPT2_KINDS = ("GPT2", "Roberta", "Bart", "OPT", "BLIP2OPT", "Whisper")
_QWEN_KINDS = ("Qwen", "QwenMoe", "Qwen3", "Qwen3Moe")
# Other models borrow Llama 3's and Qwen's classes, so a token's id tells the publisher's own
# vocabulary from theirs.
_LLAMA3_VOCABULARY_ENTRY = ("<|begin_of_text|>", 128000)
_QWEN_VOCABULARY_ENTRY = ("<|endoftext|>", 151643)


def has_python_path(tokenizer: Any) -> bool:
    """Tells whether a direct call runs in Python rather than in KerasHub's graph."""
    has_method = any(hasattr(tokenizer, name) for name in _PYTHON_PATH_METHODS)
    return has_method and tokenizer._allow_python_workflow


def special_tokens(tokenizer: Any) -> list[str]:
    """Returns the special tokens that a tokenizer looks for in a text."""
    if getattr(tokenizer, "special_tokens_in_strings", False):
        from_constructor = getattr(tokenizer, "_init_special_tokens", None) or ()
        return sorted({*tokenizer.special_tokens, *from_constructor})
    return list(getattr(tokenizer, "unsplittable_tokens", None) or ())


def is_tokenizer_kind(tokenizer: Any, *kinds: str) -> bool:
    """Tells whether a tokenizer is an instance of KerasHub's `{kind}Tokenizer`, for any kind.

    It goes by name, since not every version of KerasHub has every class.
    """
    class_names = {f"{kind}Tokenizer" for kind in kinds}
    ancestors = (cls for cls in type(tokenizer).__mro__ if cls.__module__.startswith("keras_hub."))
    return any(cls.__name__ in class_names for cls in ancestors)


def _engine(tokenizer: Any, match: Match) -> str:
    """Returns "graph" if `match` follows KerasHub's TensorFlow ops, and "python" if not."""
    if match == "tf-data" or (match == "preset" and not has_python_path(tokenizer)):
        return "graph"
    return "python"


def _unknown_original(tokenizer: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The publisher's rules for this {type(tokenizer).__name__} are not known.",
        "Export from its Hugging Face name, which brings a tokenizer.json, or use --match preset "
        "or tf-data.",
    )


def _python_path_pipeline(tokenizer: Any, match: Match) -> Pipeline:
    """Returns the Hugging Face tokenizer that runs KerasHub's Python path, whatever `match` is."""
    hf_tokenizer = tokenizer._tokenizer
    if hf_tokenizer is None:
        # KerasHub builds it on first use. A copy does that here, to leave the original alone.
        copy = tokenizer_copy(tokenizer)
        copy._maybe_initialized_tokenizers()
        hf_tokenizer = copy._tokenizer
    return Pipeline.from_json(hf_tokenizer.to_str(), type(tokenizer).__name__)


def _byte_pair(tokenizer: Any, match: Match) -> Pipeline:
    if match == "preset" and has_python_path(tokenizer):
        return _python_path_pipeline(tokenizer, match)
    model = original_tokenizers.bpe_model(tokenizer.vocabulary, tokenizer.merges)
    if match == "original":
        return _original_byte_pair(tokenizer, model)
    is_clip = is_tokenizer_kind(tokenizer, "CLIP")
    pre_tokenizer = {
        "type": KERAS_PATTERNS,
        "add_prefix_space": tokenizer.add_prefix_space,
        "letters": re2_class(r"\p{L}"),
        "numbers": re2_class(r"\p{N}"),
        "strips_words": is_clip,
    }
    if is_clip:
        model["end_of_word_suffix"] = "</w>"
    return Pipeline.from_parts(model, special_tokens(tokenizer), pre_tokenizer=pre_tokenizer)


def _original_byte_pair(tokenizer: Any, model: dict[str, Any]) -> Pipeline:
    """Returns the publisher's own pipeline around the tokenizer's BPE `model`."""
    special = special_tokens(tokenizer)
    entries = model["vocab"].items()
    if is_tokenizer_kind(tokenizer, "CLIP"):
        return original_tokenizers.clip(model)
    if is_tokenizer_kind(tokenizer, *_GPT2_KINDS):
        return original_tokenizers.gpt2(model, special, tokenizer.add_prefix_space)
    if is_tokenizer_kind(tokenizer, "Llama3") and _LLAMA3_VOCABULARY_ENTRY in entries:
        return original_tokenizers.llama3(model, special)
    if is_tokenizer_kind(tokenizer, *_QWEN_KINDS) and _QWEN_VOCABULARY_ENTRY in entries:
        return original_tokenizers.qwen(model, special)
    raise _unknown_original(tokenizer)


def _word_piece(tokenizer: Any, match: Match) -> Pipeline:
    if not tokenizer.split:
        raise UnsupportedError(
            f"This {type(tokenizer).__name__} has split=False, so it takes words and not text.",
            "Export one with split=True.",
        )
    prefix = tokenizer.suffix_indicator
    model = original_tokenizers.word_piece_model(tokenizer.vocabulary, tokenizer.oov_token, prefix)
    if match == "original":
        if not is_tokenizer_kind(tokenizer, "Bert", "DistilBert", "Electra"):
            raise _unknown_original(tokenizer)
        return original_tokenizers.bert(model, tokenizer.lowercase, tokenizer.strip_accents or None)
    engine = _engine(tokenizer, match)
    pre_tokenizer = {
        "type": KERAS_WORD_PIECE,
        "engine": engine,
        "lowercase": tokenizer.lowercase,
        "strip_accents": tokenizer.strip_accents,
        "split_on_cjk": tokenizer.split_on_cjk,
        **_word_piece_classes(engine, tokenizer.split_on_cjk),
    }
    decoder = {"type": "WordPiece", "prefix": prefix, "cleanup": False}
    return Pipeline.from_parts(
        model, special_tokens(tokenizer), pre_tokenizer=pre_tokenizer, decoder=decoder
    )


@cache
def _word_piece_classes(engine: str, split_on_cjk: bool) -> dict[str, Ranges]:
    """Returns the classes of characters by which KerasHub's WordPiece splits and cleans a text.

    Each is worked out with the library that `engine` uses, since their Unicode tables differ.
    """

    def keras_pattern(name: str) -> str:
        prefix = "PY_" if engine == "python" else ""
        return getattr(word_piece_tokenizer, f"{prefix}{name}_REGEX")

    dropped = keras_pattern("WHITESPACE")
    isolated = keras_pattern("PUNCTUATION")
    if split_on_cjk:
        isolated += "|" + keras_pattern("CJK")
    if engine == "graph":
        return {
            "dropped": re2_class(dropped),
            "isolated": re2_class(isolated),
            "accents": re2_class(r"\p{Mn}"),
        }
    characters = every_character()
    return {
        "dropped": ranges_of(regex.findall(dropped, characters)),
        "isolated": ranges_of(regex.findall(isolated, characters)),
        "accents": ranges_of(char for char in characters if unicodedata.category(char) == "Mn"),
        "ignorable": tensor_utils._DEFAULT_IGNORABLE_RANGES,
    }


def _sentence_piece(tokenizer: Any, match: Match) -> Pipeline:
    proto = bytes(tokenizer.proto)
    vocabulary = {piece: id_ for id_, piece in enumerate(tokenizer.get_vocabulary())}
    changes: dict[str, Any] = {"vocab": vocabulary}
    if match != "original":
        changes["add_bos"] = getattr(tokenizer, "add_bos", False)
        changes["add_eos"] = getattr(tokenizer, "add_eos", False)
    if is_tokenizer_kind(tokenizer, "XLMRoberta", "MetaCLIP2"):
        # As in fairseq, the ids move up by one, and the unknown token moves from 0 to 3.
        num_pieces = len(SentencePieceProcessor(model_proto=proto))
        changes["ids"] = [tokenizer.unk_token_id, *range(2, num_pieces + 1)]
    origin = type(tokenizer).__name__
    return original_tokenizers.sentence_piece(proto, origin, _engine(tokenizer, match), **changes)


# Each key is a class whose behaviour is known, less "Tokenizer", and the most specific come first.
# Its value writes the pipeline. A subclass is rebuilt too, if it overrides none of that behaviour.
FAMILIES: dict[str, Callable[[Any, Match], Pipeline]] = {
    # Its graph calls its Python path, with the publisher's pattern.
    "MistralTekken": _python_path_pipeline,
    "CLIP": _byte_pair,
    "BytePair": _byte_pair,
    "WordPiece": _word_piece,
    "XLMRoberta": _sentence_piece,
    "MetaCLIP2": _sentence_piece,
    "DebertaV3": _sentence_piece,
    "SentencePiece": _sentence_piece,
}

# These classes are not rebuilt. Each value says why, in words that follow the class's name.
NOT_REBUILT = {
    "Byte": "has no vocabulary, and its own graph is stateless and exports as it is",
    "UnicodeCodepoint": "has no subwords, and its own graph is stateless and exports as it is",
    "PARSeq": "encodes the labels of an image model, and takes no served text",
    "RWKV": "matches with a trie in Python, and has no graph to compare with",
}
