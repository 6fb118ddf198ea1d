"""This says what one request may ask of an export. docs/reference/limits.md gives the reasons."""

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
_MAX_WIDTH_FLOOR = 2**22
# The default of `max_output_elements` is at least this, however short the texts must be.
_OUTPUT_ELEMENTS_FLOOR = 2**25


@dataclass(frozen=True)
class Limits:
    """These are the limits that an export's graph puts on each request."""

    max_text_bytes: int
    # The most rows times width of each padded output.
    max_output_elements: int
    max_rows: int = DEFAULT_MAX_ROWS
    # The most bytes of each text input, over all rows together.
    max_request_bytes: int = BATCH_ROWS * DEFAULT_MAX_TEXT_BYTES
    # The most new tokens that a row may ask for.
    new_token_limit: int = DEFAULT_NEW_TOKEN_LIMIT
    # The most tokens through the model, and the most values in the reply. Both hold only for a
    # request of several rows.
    max_model_tokens: int = DEFAULT_MAX_MODEL_TOKENS
    max_reply_values: int = DEFAULT_MAX_REPLY_VALUES

    @property
    def max_width(self) -> int:
        """This bounds every axis of an input but the first. No row of valid ids is wider."""
        return max(2 * self.max_text_bytes, _MAX_WIDTH_FLOOR)

    @classmethod
    def least_for(cls, max_text_bytes: int) -> Self:
        """Returns the lowest limits that fit a full batch of the longest texts.

        `Client` and `verify` may send such a batch.
        """
        batch_bytes = BATCH_ROWS * max_text_bytes
        return cls(
            max_text_bytes,
            # A tokenizer may put a space before each text.
            max_output_elements=batch_bytes + BATCH_ROWS,
            max_rows=BATCH_ROWS,
            max_request_bytes=batch_bytes,
            new_token_limit=1,
        )

    @classmethod
    def for_text(cls, max_text_bytes: int) -> Self:
        """Returns the default limits for texts of at most `max_text_bytes`."""
        least = cls.least_for(max_text_bytes)
        return cls(
            max_text_bytes,
            max_output_elements=max(least.max_output_elements, _OUTPUT_ELEMENTS_FLOOR),
            max_request_bytes=max(least.max_request_bytes, cls.max_request_bytes),
        )
