"""What one request may ask of an export. docs/limits.md gives the reasons."""

from dataclasses import dataclass
from typing import Self

# The most rows that our own callers send at once.
BATCH_ROWS = 32

DEFAULT_MAX_TEXT_BYTES = 2 * 2**20
DEFAULT_MAX_ROWS = 2**15
DEFAULT_NEW_TOKEN_LIMIT = 2**13
DEFAULT_MAX_MODEL_TOKENS = 2**19
# Room for `inspect` on 32 rows that fill BERT's window. As JSON, that takes under 1 GB to write.
DEFAULT_MAX_REPLY_VALUES = 13_000_000
# This is past any context window, so that a long prompt still fails only its own row.
_LEAST_MAX_WIDTH = 2**22


@dataclass(frozen=True)
class Limits:
    max_text_bytes: int
    # Rows times width, for each padded output.
    max_output_elements: int
    max_rows: int = DEFAULT_MAX_ROWS
    # The text of all rows together, for each input.
    max_request_bytes: int = BATCH_ROWS * DEFAULT_MAX_TEXT_BYTES
    new_token_limit: int = DEFAULT_NEW_TOKEN_LIMIT
    # These two hold for a request of several rows.
    max_model_tokens: int = DEFAULT_MAX_MODEL_TOKENS
    max_reply_values: int = DEFAULT_MAX_REPLY_VALUES

    @property
    def max_width(self) -> int:
        """This bounds every axis of an input but the first. No row of valid ids is wider."""
        return max(2 * self.max_text_bytes, _LEAST_MAX_WIDTH)

    @classmethod
    def least_for(cls, max_text_bytes: int) -> Self:
        """Room for a full batch of the longest texts, as `Client` and `verify` may send."""
        text = BATCH_ROWS * max_text_bytes
        # A tokenizer may put a space before each text.
        return cls(max_text_bytes, text + BATCH_ROWS, BATCH_ROWS, text, 1)

    @classmethod
    def for_text(cls, max_text_bytes: int) -> Self:
        """The defaults."""
        least = cls.least_for(max_text_bytes)
        request = max(least.max_request_bytes, cls.max_request_bytes)
        return cls(max_text_bytes, max(least.max_output_elements, 2**25), max_request_bytes=request)
