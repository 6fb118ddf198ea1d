"""Checks on a request's rows. A bad row gets an error of its own and is run as an empty one."""

from collections.abc import Callable
from functools import reduce

import tensorflow as tf

from tfexport.format.limits import Limits
from tfexport.ops import utf8
from tfexport.ops.ragged import choose, lengths_of, to_dense
from tfexport.tokenizer.detokenizer import Detokenizer

Outputs = dict[str, tf.Tensor]


class Errors:
    """The first error of each row. Messages never echo a caller's bytes."""

    def __init__(self, like: tf.Tensor, limits: Limits, padded_outputs: int = 1) -> None:
        """The reply's `padded_outputs` share `max_reply_values` equally."""
        self.limits, self._outputs = limits, padded_outputs
        self.rows = tf.shape(like)[0]
        self.messages = tf.fill([self.rows], "")

    @property
    def ok(self) -> tf.Tensor:
        return tf.equal(self.messages, "")

    def add(self, where: tf.Tensor, code: str, message: str | tf.Tensor) -> None:
        text = f"{code}: {message}" if isinstance(message, str) else f"{code}: " + message
        self.messages = tf.where(where & self.ok, text, self.messages)

    def clear(self, values: tf.Tensor) -> tf.Tensor:
        """Zero or empty the bad rows of a vector."""
        return choose(self.ok, values, tf.zeros_like(values))

    def checked_text(self, text: tf.Tensor) -> tf.Tensor:
        most = self.limits.max_text_bytes
        self.add(
            tf.strings.length(text) > most,
            "text_too_long",
            f"the text has more than {most} bytes; split it, or export with a higher "
            "--max-text-bytes",
        )
        self._check_total(tf.strings.length(text), self.limits.max_request_bytes)
        text = self.clear(text)
        self.add(~utf8.is_valid(text), "invalid_utf8", "the text is not valid UTF-8")
        return self.clear(text)

    def check_model_tokens(self, tokens: tf.Tensor) -> None:
        most = self.limits.max_model_tokens
        self._check_total(tf.where(self.rows > 1, tokens, 0), most, "tokens")

    def _check_total(self, sizes: tf.Tensor, most: int, unit: str = "bytes") -> None:
        """If the rows that have no error pass `most` together, fail those past their share."""
        sizes = tf.cast(self.clear(sizes), tf.int64)
        share = most // tf.cast(tf.maximum(self.rows, 1), tf.int64)
        message = f"the rows come to more than {most} {unit} together; send them in smaller batches"
        self.add((tf.reduce_sum(sizes) > most) & (sizes > share), "request_too_large", message)

    def checked_ids(
        self, ids: tf.Tensor, length: tf.Tensor, is_id: Callable[[tf.Tensor], tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids with 0 past each length, no wider than an output may be, and the lengths."""
        self.add(
            (length < 0) | (length > tf.shape(ids)[1]),
            "invalid_length",
            "the length is negative or more than the width of the ids",
        )
        self.check_width(length)
        ids = ids[:, : self._most_width()]
        inside = tf.sequence_mask(length, tf.shape(ids)[1])
        unknown = tf.reduce_any(inside & ~is_id(ids), 1)
        self.add(unknown, "invalid_id", "an id is not in the vocabulary")
        return tf.where(inside & self.ok[:, None], ids, 0), self.clear(length)

    def spellable_ids(
        self, ids: tf.Tensor, length: tf.Tensor, detokenizer: Detokenizer, is_joined: bool = True
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As `checked_ids`, for ids that are about to become one text a row, or else pieces."""
        ids, length = self.checked_ids(ids, length, detokenizer.is_id)
        sizes = tf.where(tf.sequence_mask(length, tf.shape(ids)[1]), detokenizer.lengths(ids), 0)
        size = tf.reduce_sum(tf.cast(sizes, tf.int64), 1)
        # Normalization and added spaces can make ids spell more than the text that gave them.
        if is_joined:
            most = 2 * self.limits.max_text_bytes
            message = f"the ids spell more than {most} bytes; split them"
            self.add(size > most, "text_too_long", message)
        self._check_total(size, min(2 * self.limits.max_request_bytes, tf.int32.max))
        return ids, self.clear(length)

    def check_width(self, *lengths: tf.Tensor, beside: tf.Tensor | int = 0) -> None:
        """Fail the rows that would make the padded outputs too large.

        `beside` counts a row's values in outputs that are not among `padded_outputs`.
        """
        each, whole = self.limits.max_output_elements, self.limits.max_reply_values
        self.add(
            reduce(tf.logical_or, (self._too_wide(length, beside) for length in lengths)),
            "output_too_large",
            f"padding every row to this one would pass {each} values in an output, or {whole} in "
            "the reply; send it in a smaller batch",
        )

    def checked_width(self, width: tf.Tensor | int) -> tf.Tensor:
        """A width that every row has, or 0 if that is too much for so many rows."""
        self.check_width(tf.fill([self.rows], width))
        return tf.where(self._too_wide(width), 0, width)

    def _too_wide(self, width: tf.Tensor | int, beside: tf.Tensor | int = 0) -> tf.Tensor:
        return width > self._most_width(beside)

    def _most_width(self, beside: tf.Tensor | int = 0) -> tf.Tensor:
        each, rows = self.limits.max_output_elements, tf.maximum(self.rows, 1)
        share = self.limits.max_reply_values // self._outputs // rows - beside
        # A row that comes alone cannot be sent in a smaller batch.
        return tf.where(rows > 1, tf.minimum(each // rows, share), each)

    def dense(self, values: tf.Tensor, splits: tf.Tensor, fill: int = 0) -> tf.Tensor:
        """Pad flat values to the longest good row."""
        width = widest(self.clear(lengths_of(splits)))
        dense = to_dense(values, splits, width, fill)
        return tf.where(self.ok[:, None], dense, tf.constant(fill, dense.dtype))

    def ids_reply(self, ids: tf.Tensor, splits: tf.Tensor) -> Outputs:
        self.check_width(length := lengths_of(splits))
        return self.reply(token_ids=self.dense(ids, splits), length=self.clear(length))

    def reply(self, **outputs: tf.Tensor) -> Outputs:
        return outputs | {"error": self.messages}


def widest(lengths: tf.Tensor) -> tf.Tensor:
    # The maximum of nothing is the lowest int32.
    return tf.maximum(tf.reduce_max(lengths), 0)
