"""A tokenizer in the `tokenizer.json` format, the one form that every source is brought to.

KerasHub's graph has no such file, so it is written as one with a pre-tokenizer of our own,
`KerasPatterns`. Exports store a pipeline as their reference, so that name is part of the format.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tokenizers import Tokenizer

from tfexport.errors import InputError, UnsupportedError, brief
from tfexport.tokenizer.classes import re2_class

KERAS_PATTERNS = "KerasPatterns"


@dataclass(frozen=True)
class Pipeline:
    text: str

    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads(self.text)

    @property
    def has_keras_patterns(self) -> bool:
        return (self.config["pre_tokenizer"] or {}).get("type") == KERAS_PATTERNS

    @property
    def special_tokens(self) -> dict[str, int]:
        return {t["content"]: t["id"] for t in self.config["added_tokens"] if t["special"]}

    @cached_property
    def ids(self) -> dict[str, int]:
        added = {token["content"]: token["id"] for token in self.config["added_tokens"]}
        vocabulary = self.config["model"]["vocab"]
        if not isinstance(vocabulary, dict):
            kind = self.config["model"]["type"]
            raise UnsupportedError(
                f"This is a {kind} tokenizer. tfexport rebuilds byte-level BPE only."
            )
        return vocabulary | added

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(json.dumps(config, ensure_ascii=False))

    @classmethod
    def from_json(cls, text: str, origin: str) -> Self:
        """Read a file as `tokenizers` does, which fills defaults and numbers the added tokens."""
        try:
            tokenizer = Tokenizer.from_str(text)
        except BaseException as error:
            # The Rust library raises plain `Exception`, or a panic that is not even one.
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            raise InputError(
                f"{origin} is not a tokenizer that Hugging Face `tokenizers` can load: "
                f"{brief(error)}. Save or download it again."
            ) from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return cls(tokenizer.to_str())

    @classmethod
    def byte_level(
        cls,
        vocabulary: Mapping[str, int],
        merges: Iterable[Sequence[str]],
        special_tokens: Iterable[str],
        pre_tokenizer: Mapping[str, Any],
    ) -> Self:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = []
        for token in dict.fromkeys(special_tokens):
            if token not in vocabulary:
                raise UnsupportedError(
                    f"The special token {token!r} has no id. Add it to the vocabulary."
                )
            added.append({"id": vocabulary[token], "content": token, "special": True, **flags})
        return cls.from_config(
            {
                "version": "1.0",
                "added_tokens": added,
                "normalizer": None,
                "pre_tokenizer": pre_tokenizer,
                "post_processor": None,
                "decoder": byte_level_step(add_prefix_space=False),
                "model": {"type": "BPE", "vocab": dict(vocabulary), "merges": list(merges)},
            }
        )

    def without_special_tokens(self) -> Self:
        """The same tokenizer with its special tokens unregistered. Their ids still decode."""
        config = dict(self.config)
        config["model"] = config["model"] | {"vocab": self.ids}
        config["added_tokens"] = [t for t in config["added_tokens"] if not t["special"]]
        return self.from_config(config)


def byte_level_step(add_prefix_space: bool) -> dict[str, Any]:
    """GPT-2's own pre-tokenizer."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": True,
    }


def keras_patterns_step(add_prefix_space: bool) -> dict[str, Any]:
    """The splitting of KerasHub's graph, with the classes that the installed RE2 gives it."""
    return {
        "type": KERAS_PATTERNS,
        "add_prefix_space": add_prefix_space,
        "letters": re2_class(r"\p{L}"),
        "numbers": re2_class(r"\p{N}"),
    }
