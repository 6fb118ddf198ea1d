"""Holds a tokenizer in the `tokenizer.json` format, to which every source is converted.

A tokenizer that has no such file is written as one with parts of our own: the pre-tokenizers
`KerasPatterns`, `KerasWordPiece` and `Marian`, and the model `SentencePiece`. Exports store a
pipeline as their reference, so these names are part of the format.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tokenizers import Tokenizer
from tokenizers.models import Unigram

from tfexport.errors import InputError, UnsupportedError, brief

KERAS_PATTERNS = "KerasPatterns"
KERAS_WORD_PIECE = "KerasWordPiece"
SENTENCE_PIECE = "SentencePiece"
MARIAN = "Marian"
# This key marks Unigram scores from a live tokenizer, which parsing must not change by one bit.
_EXACT_SCORES = "exact_scores"
# Tables are as long as the highest id, and `models/rounds.py` packs three ranks in 64 bits.
_MAX_VOCAB_SIZE = 2**20


@dataclass(frozen=True)
class Pipeline:
    """Wraps the `text` of a `tokenizer.json`."""

    text: str

    @cached_property
    def config(self) -> dict[str, Any]:
        """Returns the parsed JSON, which is shared and must not be changed."""
        return json.loads(self.text)

    @property
    def pre_tokenizer_type(self) -> str | None:
        return (self.config["pre_tokenizer"] or {}).get("type")

    @property
    def has_keras_patterns(self) -> bool:
        return self.pre_tokenizer_type == KERAS_PATTERNS

    @property
    def is_marian(self) -> bool:
        return self.pre_tokenizer_type == MARIAN

    @property
    def is_keras_graph(self) -> bool:
        """Tells whether this is what KerasHub runs under `tf.function`, and so in `fit()`."""
        parts = (self.config["pre_tokenizer"] or {}, self.config["model"])
        return self.has_keras_patterns or any(part.get("engine") == "graph" for part in parts)

    @property
    def is_standard(self) -> bool:
        """Tells whether Hugging Face `tokenizers` can load this pipeline."""
        kinds = {self.pre_tokenizer_type, self.config["model"]["type"]}
        return not kinds & {KERAS_PATTERNS, KERAS_WORD_PIECE, SENTENCE_PIECE}

    @property
    def is_byte_level(self) -> bool:
        parts = flatten_sequence(self.config["pre_tokenizer"], "pretokenizers")
        return any(part["type"] in ("ByteLevel", KERAS_PATTERNS) for part in parts)

    @cached_property
    def proto(self) -> bytes:
        """Returns the serialized model of a `SentencePiece` pipeline."""
        return base64.b64decode(self.config["model"]["proto"])

    @property
    def sentence_piece_ids(self) -> list[int]:
        """Returns the id that each id of the model in `proto` becomes."""
        return self.config["model"]["ids"]

    @property
    def special_tokens(self) -> dict[str, int]:
        """Returns the id of each added token that is marked as special."""
        return {t["content"]: t["id"] for t in self.config["added_tokens"] if t["special"]}

    @property
    def control_tokens(self) -> dict[str, int]:
        """Returns the ids of the special tokens, and of SentencePiece's, which no text spells."""
        names = self.config["model"].get("control_tokens", ())
        return self.special_tokens | {name: self.ids[name] for name in names}

    @cached_property
    def ids(self) -> dict[str, int]:
        """Returns the id of each piece of the vocabulary, and of each added token."""
        added = {token["content"]: token["id"] for token in self.config["added_tokens"]}
        vocabulary = self.config["model"]["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {piece: id_ for id_, (piece, _) in enumerate(vocabulary)}
        return vocabulary | added

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(json.dumps(config, ensure_ascii=False))

    @classmethod
    def from_json(cls, text: str, origin: str) -> Self:
        """Reads a file as `tokenizers` does, which fills defaults and numbers the added tokens.

        `origin` names the file in an error message.
        """
        try:
            tokenizer = Tokenizer.from_str(text)
        except BaseException as error:
            # The Rust library raises plain `Exception`, or a panic that is not even one.
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            raise InputError(
                f"{origin} is not a tokenizer that Hugging Face `tokenizers` can load: "
                f"{brief(error)}.",
                "Save or download it again.",
            ) from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        model = json.loads(text)["model"]
        # Of two entries with one id, `tokenizers` would write only one.
        if isinstance(model["vocab"], dict):
            check_ids(model["vocab"])
            return cls(tokenizer.to_str())
        # `tokenizers` can move a score by its last bit each time that it parses one.
        config = json.loads(tokenizer.to_str())
        config["model"]["vocab"] = model["vocab"]
        return cls.from_config(config)

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> Self:
        """Returns the pipeline of a live tokenizer, without its padding and truncation."""
        config = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
        if isinstance(config["model"]["vocab"], list):
            config["model"][_EXACT_SCORES] = True
        else:
            check_ids(tokenizer.get_vocab(with_added_tokens=False))
        return cls.from_config(config)

    def tokenizer(self) -> Tokenizer:
        """Loads a pipeline that `is_standard` in Hugging Face `tokenizers`."""
        tokenizer = Tokenizer.from_str(self.text)
        model = self.config["model"]
        if model.get(_EXACT_SCORES):
            pieces = [(piece, score) for piece, score in model["vocab"]]
            tokenizer.model = Unigram(pieces, model["unk_id"], model["byte_fallback"])
        return tokenizer

    @classmethod
    def from_parts(
        cls, model: Mapping[str, Any], special_tokens: Iterable[str] = (), **sections: Any
    ) -> Self:
        """Returns a pipeline with these sections, whose special tokens are entries of `model`."""
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = []
        for token in dict.fromkeys(special_tokens):
            if token not in model["vocab"]:
                raise UnsupportedError(
                    f"The special token {token!r} has no id.", "Add it to the vocabulary."
                )
            added.append({"id": model["vocab"][token], "content": token, "special": True, **flags})
        empty = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
        return cls.from_config(
            {"version": "1.0", "added_tokens": added, **empty, **sections, "model": model}
        )

    def without_special_tokens(self, *others: str) -> Self:
        """Returns a pipeline that reads its special tokens, and these `others`, as plain text.

        Their ids still decode.
        """
        config = dict(self.config)
        model = config["model"]
        removed = {*self.special_tokens, *others}
        if isinstance(model["vocab"], dict):
            config["model"] = model | {"vocab": self.ids}
        elif outside := sorted(t for t in removed if self.ids[t] >= len(model["vocab"])):
            raise UnsupportedError(
                f"The special token {outside[0]!r} is not an entry of this Unigram model, so it "
                "would lose its id.",
                "Use --special-tokens parse.",
            )
        config["added_tokens"] = [t for t in config["added_tokens"] if t["content"] not in removed]
        return self.from_config(config)

    def after_special_token(self) -> Self:
        """Returns the pipeline for text after a special token, where no first space is added."""
        parts = flatten_sequence(self.config["pre_tokenizer"], "pretokenizers")
        if not any(part.get("prepend_scheme") == "first" for part in parts):
            return self
        config = json.loads(self.text)
        for part in flatten_sequence(config["pre_tokenizer"], "pretokenizers"):
            if part.get("prepend_scheme") == "first":
                part["prepend_scheme"] = "never"
        return self.from_config(config)


def check_ids(vocabulary: Mapping[str, int]) -> None:
    """Raises `InputError` if the vocabulary is empty, or an id is repeated or out of range."""
    owners: dict[int, str] = {}
    for piece, id_ in vocabulary.items():
        if not 0 <= id_ < _MAX_VOCAB_SIZE or owners.setdefault(id_, piece) != piece:
            raise InputError(
                f"The vocabulary entry {piece!r} has the id {id_}, which is already taken or "
                f"not from 0 to {_MAX_VOCAB_SIZE - 1:,}.",
                "Give each entry an id of its own.",
            )
    if not owners:
        raise InputError("The vocabulary is empty.", "Train or load one first.")


def flatten_sequence(section: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    """Yields the parts of a section, going into each `Sequence`, which lists them under `key`."""
    if section and section["type"] == "Sequence":
        for inner in section[key]:
            yield from flatten_sequence(inner, key)
    elif section:
        yield section
