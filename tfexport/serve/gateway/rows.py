"""Holds what the routes that answer row by row share: batching, token counts and limits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tfexport.format.limits import BATCH_ROWS
from tfexport.serve.gateway.backend import ModelVersion
from tfexport.serve.gateway.errors import ApiError

Row = TypeVar("Row")

# This is about a second of work for an encoder on a CPU, and so about how long a hang-up takes.
_BATCH_CHARACTERS = 8192
# One float takes about this many bytes of JSON.
FLOAT_BYTES = 22


class ReplyBudget:
    """Counts the bytes of a reply before they are made, and refuses a reply that is too large."""

    def __init__(self, max_bytes: int) -> None:
        self.remaining = max_bytes
        self._max_bytes = max_bytes

    def spend(self, num_bytes: int) -> None:
        self.remaining -= num_bytes
        if self.remaining < 0:
            raise ApiError(
                f"The reply could pass {self._max_bytes:,} bytes. Ask for less in one request.",
                code="reply_too_large",
            )


def as_texts(inputs: str | list[str]) -> list[str]:
    """Returns a field that may be one text or several as a list."""
    return [inputs] if isinstance(inputs, str) else inputs


def in_batches(rows: Sequence[Row], length_of: Callable[[Any], int] = len) -> Iterator[list[Row]]:
    """Yields the rows in order, in batches that are short enough to stop soon after a hang-up."""
    batch: list[Row] = []
    characters = 0
    for row in rows:
        is_full = len(batch) == BATCH_ROWS or characters + length_of(row) > _BATCH_CHARACTERS
        if batch and is_full:
            yield batch
            batch, characters = [], 0
        batch.append(row)
        characters += length_of(row)
    yield batch


def count_tokens(version: ModelVersion, texts: list[str], extra_per_row: int = 0) -> int:
    """Returns how many tokens the model saw, with its special tokens and `extra_per_row` more."""
    encoder = version.encoder
    extra_per_row += len(encoder.prefix) + len(encoder.suffix)
    return sum(
        min(len(ids) + extra_per_row, encoder.window) for ids in version.client.tokenize(texts)
    )


def require_not_truncated(
    version: ModelVersion, truncated: Sequence[bool], may_truncate: bool
) -> None:
    """Raises for the first row that the model truncated, unless the request allows that."""
    if any(truncated) and not may_truncate:
        encoder = version.manifest.encoder
        of_window = f" of {encoder.window} tokens" if encoder and encoder.window else ""
        raise ApiError(
            f"Input {truncated.index(True)} is past this model's maximum context length"
            f"{of_window}. Split it, or set truncate.",
            "input",
            "context_length_exceeded",
        )
