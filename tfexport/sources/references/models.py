"""Defines the references that an export's model is compared with. It imports no TensorFlow."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

import numpy as np

from tfexport.tokenizer.input_template import InputTemplate

# The arrays of one unpadded row. Its inputs, each `[tokens]`, are `token_ids`, `segment_ids` and
# `padding_mask`, and for a decoder that has an encoder, `decoder_ids`. `Forward.encode` lists its
# outputs.
Features = dict[str, np.ndarray]


class Forward(Protocol):
    """Runs a model's forward pass in Python.

    A reference that has the model's own token head also has `token_logits(rows)`, and Transformers
    has `generate`. One that can run
    sentence-transformers has a `SentenceReference` as its `sentence_transformers`.
    """

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Returns each row's `hidden` states, and `decoder_hidden` for its `decoder_ids`.

        Both are `[tokens, width]`. A reference with the model's own heads adds `logits` or
        `probabilities`, `[classes]`, or `sentence_embedding`, `[dimensions]`.
        """

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """Returns the log-probabilities `[count, vocabulary]` after each row's last tokens."""


class SentenceReference(Protocol):
    """Runs sentence-transformers itself. `window` replaces the folder's `max_seq_length`."""

    def embed(self, cases: Sequence[tuple[str, str]], window: int | None) -> list[np.ndarray]:
        """Returns `SentenceTransformer.encode`'s `[dimensions]` for each text and prompt's name."""

    def embed_sparse(
        self, cases: Sequence[tuple[str, str]], window: int | None
    ) -> list[np.ndarray]:
        """Returns `SparseEncoder.encode`'s `[vocab_size]` for each text and prompt's name."""

    def rerank(self, pairs: Sequence[tuple[str, str]], window: int | None) -> list[float]:
        """Returns `CrossEncoder.predict`'s score for each pair."""


class ModelReference(NamedTuple):
    """Describes a model's reference, and opens it on demand."""

    library: Literal["transformers", "keras-hub", "keras", "tfexport"]
    # What the manifest and the last lines of `tfexport export` call the reference.
    description: str
    # Loads the reference, given the template that frames the model's texts.
    open: Callable[[InputTemplate], AbstractContextManager[Forward]]


def features(ids: Sequence[int] | np.ndarray, **others: Sequence[int] | np.ndarray) -> Features:
    """Returns one row's inputs, each `[tokens]`. `others` add to the defaults or replace them."""
    row = {"token_ids": ids, "segment_ids": [0] * len(ids), "padding_mask": [1] * len(ids)}
    return {name: np.array(values, np.int32) for name, values in (row | others).items()}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the log-probabilities of `logits`, `[..., classes]`, in float64."""
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
