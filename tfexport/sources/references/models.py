"""What an export's model is compared with. Imports no TensorFlow."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

import numpy as np

from tfexport.tokenizer.input_template import InputTemplate

# One unpadded row: `token_ids`, `segment_ids` and `padding_mask`, and for a decoder that has an
# encoder, `decoder_ids`.
Features = dict[str, np.ndarray]


class Forward(Protocol):
    """One that has the model's own token head also has `token_logits(rows)`, and one that can
    run sentence-transformers has a `SentenceReference` as its `sentence_transformers`.
    """

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Each row's `hidden` states `[T, width]`, and `decoder_hidden` for its `decoder_ids`.

        A reference with the model's own heads adds `logits`, `probabilities` or
        `sentence_embedding`.
        """

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """The log-probabilities `[count, vocabulary]` after each of a row's last tokens."""


class SentenceReference(Protocol):
    """This is sentence-transformers itself. `window` replaces the folder's `max_seq_length`."""

    def embed(self, cases: Sequence[tuple[str, str]], window: int | None) -> list[np.ndarray]:
        """Returns `SentenceTransformer.encode`'s `[dimensions]` for each text and prompt's name."""

    def rerank(self, pairs: Sequence[tuple[str, str]], window: int | None) -> list[float]:
        """Returns `CrossEncoder.predict`'s score for each pair."""


class ModelReference(NamedTuple):
    library: Literal["transformers", "keras-hub", "keras", "tfexport"]
    # For the last lines of an export, and its manifest.
    description: str
    # It is given the template that frames the model's texts.
    open: Callable[[InputTemplate], AbstractContextManager[Forward]]
    # Texts with this id are left out, since the reference treats it in a way of its own.
    avoided_id: int | None = None


def features(ids: Sequence[int] | np.ndarray, **others: Sequence[int] | np.ndarray) -> Features:
    row = {"token_ids": ids, "segment_ids": [0] * len(ids), "padding_mask": [1] * len(ids)}
    return {name: np.array(values, np.int32) for name, values in (row | others).items()}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
