"""What the routes that answer row by row share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfexport.format.limits import BATCH_ROWS
from tfexport.serve.gateway.backend import Version
from tfexport.serve.gateway.errors import ApiError

# This is about a second of work for an encoder on a CPU, and so about how long a hang-up takes.
_PART_CHARACTERS = 8192
# JSON takes about this much for one float.
FLOAT_BYTES = 22


class ReplyBudget:
    """This counts the bytes of a reply before they are made."""

    def __init__(self, most: int) -> None:
        self.left, self._most = most, most

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            message = f"The reply could pass {self._most:,} bytes. Ask for less in one request."
            raise ApiError(message, code="reply_too_large")


def in_parts(rows: Sequence[Any], size_of: Callable[[Any], int] = len) -> Iterator[list[Any]]:
    part, size = list[Any](), 0
    for row in rows:
        if part and (len(part) == BATCH_ROWS or size + size_of(row) > _PART_CHARACTERS):
            yield part
            part, size = [], 0
        part.append(row)
        size += size_of(row)
    yield part


def token_count(version: Version, texts: list[str], beside: int = 0) -> int:
    """Returns how many tokens the model saw, with its special ones."""
    encoder = version.encoder
    beside += len(encoder.prefix) + len(encoder.suffix)
    return sum(min(len(ids) + beside, encoder.window) for ids in version.client.tokenize(texts))


def require_uncut(version: Version, truncated: Sequence[bool], may_truncate: bool) -> None:
    if any(truncated) and not may_truncate:
        window = version.manifest.encoder and version.manifest.encoder.window
        raise ApiError(
            f"Input {truncated.index(True)} is past this model's maximum context length"
            f"{f' of {window} tokens' if window else ''}. Split it, or set truncate.",
            "input",
            "context_length_exceeded",
        )
