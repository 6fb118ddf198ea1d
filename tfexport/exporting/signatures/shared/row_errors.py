"""Checks a request's rows. A bad row gets an error of its own and is run as an empty one."""

from collections.abc import Callable
from functools import reduce

import tensorflow as tf

from tfexport.format.limits import Limits
from tfexport.ops import utf8
from tfexport.ops.ragged import choose, lengths_of, to_dense
from tfexport.tokenizer.detokenizer import Detokenizer

# A signature's outputs by name, each `[rows, ...]`.
Outputs = dict[str, tf.Tensor]


class RowErrors:
    """Collects the first error of each row of a request, in the graph.

    `messages` is `[rows]`, and empty for a good row. Messages never echo a caller's bytes.
    """

    def __init__(self, like: tf.Tensor, limits: Limits, padded_outputs: int = 1) -> None:
        """Starts with no errors, for as many rows as `like` `[rows, ...]` has.

        The reply has `padded_outputs` padded outputs, which share `max_reply_values` equally.
        """
        self.limits = limits
        self._padded_outputs = padded_outputs
        self.rows = tf.shape(like)[0]
        self.messages = tf.fill([self.rows], "")

    @property
    def ok(self) -> tf.Tensor:
        """Tells for each row whether it has no error so far, `[rows]`."""
        return tf.equal(self.messages, "")

    def add(self, where: tf.Tensor, code: str, message: str | tf.Tensor) -> None:
        """Gives the error `code: message` to the good rows at which `where` `[rows]` holds.

        A tensor `message` is a scalar or `[rows]`.
        """
        text = f"{code}: {message}" if isinstance(message, str) else f"{code}: " + message
        self.messages = tf.where(where & self.ok, text, self.messages)

    def clear(self, values: tf.Tensor) -> tf.Tensor:
        """Returns `values` `[rows]` with a zero or an empty string in each bad row."""
        return choose(self.ok, values, tf.zeros_like(values))

    def checked_text(self, text: tf.Tensor) -> tf.Tensor:
        """Returns `text` `[rows]`, after failing and emptying rows too long or not UTF-8."""
        max_bytes = self.limits.max_text_bytes
        self.add(
            tf.strings.length(text) > max_bytes,
            "text_too_long",
            f"the text has more than {max_bytes} bytes; split it, or export with a higher "
            "--max-text-bytes",
        )
        self.check_total(tf.strings.length(text), self.limits.max_request_bytes)
        text = self.clear(text)
        self.add(~utf8.is_valid(text), "invalid_utf8", "the text is not valid UTF-8")
        return self.clear(text)

    def check_model_tokens(self, tokens: tf.Tensor) -> None:
        """Holds the sum of `tokens` `[rows]` to `max_model_tokens`. A single row always passes."""
        limit = self.limits.max_model_tokens
        self.check_total(tf.where(self.rows > 1, tokens, 0), limit, "tokens")

    def check_total(self, sizes: tf.Tensor, limit: int, unit: str = "bytes") -> None:
        """Fails rows past their share of `limit`, if the good rows' `sizes` `[rows]` pass it."""
        sizes = tf.cast(self.clear(sizes), tf.int64)
        share = limit // tf.cast(tf.maximum(self.rows, 1), tf.int64)
        message = (
            f"the rows come to more than {limit} {unit} together; send them in smaller batches"
        )
        self.add((tf.reduce_sum(sizes) > limit) & (sizes > share), "request_too_large", message)

    def checked_ids(
        self, ids: tf.Tensor, length: tf.Tensor, is_id: Callable[[tf.Tensor], tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Checks a caller's `ids` `[rows, tokens]` and `length` `[rows]`, and returns both.

        The ids come back with 0 past each length, and no wider than an output may be. A bad row is
        all 0, and so is its length. `is_id` tells for each id whether it is in the vocabulary.
        """
        self.add(
            (length < 0) | (length > tf.shape(ids)[1]),
            "invalid_length",
            "the length is negative or more than the width of the ids",
        )
        self.check_width(length)
        ids = ids[:, : self.max_width()]
        inside = tf.sequence_mask(length, tf.shape(ids)[1])
        unknown = tf.reduce_any(inside & ~is_id(ids), 1)
        self.add(unknown, "invalid_id", "an id is not in the vocabulary")
        return tf.where(inside & self.ok[:, None], ids, 0), self.clear(length)

    def spellable_ids(
        self, ids: tf.Tensor, length: tf.Tensor, detokenizer: Detokenizer, is_joined: bool = True
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Does as `checked_ids`, and also limits the bytes that the ids will be decoded to.

        `ids` is `[rows, tokens]` and `length` is `[rows]`. With `is_joined`, each row is about to
        become one text, and otherwise a piece for each token.
        """
        ids, length = self.checked_ids(ids, length, detokenizer.is_id)
        token_bytes = tf.where(
            tf.sequence_mask(length, tf.shape(ids)[1]), detokenizer.lengths(ids), 0
        )
        row_bytes = tf.reduce_sum(tf.cast(token_bytes, tf.int64), 1)
        # Normalization and added spaces can make ids spell more than the text that gave them.
        if is_joined:
            max_bytes = 2 * self.limits.max_text_bytes
            message = f"the ids spell more than {max_bytes} bytes; split them"
            self.add(row_bytes > max_bytes, "text_too_long", message)
        self.check_total(row_bytes, min(2 * self.limits.max_request_bytes, tf.int32.max))
        return ids, self.clear(length)

    def check_width(self, *lengths: tf.Tensor, beside: tf.Tensor | int = 0) -> None:
        """Fails the rows that would make the padded outputs too large.

        Each of `lengths` is `[rows]`, and counts each row's values in one padded output. `beside`,
        a scalar or `[rows]`, counts a row's values in outputs that are not among `padded_outputs`.
        """
        per_output = self.limits.max_output_elements
        per_reply = self.limits.max_reply_values
        self.add(
            reduce(tf.logical_or, (self._too_wide(length, beside) for length in lengths)),
            "output_too_large",
            f"padding every row to this one would pass {per_output} values in an output, or "
            f"{per_reply} in the reply; send it in a smaller batch",
        )

    def checked_width(self, width: tf.Tensor | int) -> tf.Tensor:
        """Returns `width`, the scalar width of an output in every row, if the reply can hold it.

        If it is too much for so many rows, they all fail, and the result is 0.
        """
        self.check_width(tf.fill([self.rows], width))
        return tf.where(self._too_wide(width), 0, width)

    def _too_wide(self, width: tf.Tensor | int, beside: tf.Tensor | int = 0) -> tf.Tensor:
        """Tells whether `width`, a scalar or `[rows]`, is more than a padded output may have."""
        return width > self.max_width(beside)

    def max_width(self, beside: tf.Tensor | int = 0) -> tf.Tensor:
        """Returns how wide a padded output may be, in the shape of `beside`."""
        per_output = self.limits.max_output_elements
        rows = tf.maximum(self.rows, 1)
        share = self.limits.max_reply_values // self._padded_outputs // rows - beside
        # A row that comes alone cannot be sent in a smaller batch.
        return tf.where(rows > 1, tf.minimum(per_output // rows, share), per_output)

    def dense(self, values: tf.Tensor, splits: tf.Tensor, fill: int = 0) -> tf.Tensor:
        """Pads `values` `[tokens]` with row `splits` `[rows + 1]` to `[rows, longest good row]`.

        A bad row holds nothing but `fill`.
        """
        width = widest(self.clear(lengths_of(splits)))
        dense = to_dense(values, splits, width, fill)
        return tf.where(self.ok[:, None], dense, tf.constant(fill, dense.dtype))

    def ids_reply(self, ids: tf.Tensor, splits: tf.Tensor) -> Outputs:
        """Returns the reply for `ids` `[tokens]` with row `splits` `[rows + 1]`.

        It has `token_ids` `[rows, longest good row]`, `length` `[rows]` and `error` `[rows]`.
        """
        length = lengths_of(splits)
        self.check_width(length)
        return self.reply(token_ids=self.dense(ids, splits), length=self.clear(length))

    def reply(self, **outputs: tf.Tensor) -> Outputs:
        """Returns `outputs`, each `[rows, ...]`, with the messages as `error` `[rows]`."""
        return outputs | {"error": self.messages}


def widest(lengths: tf.Tensor) -> tf.Tensor:
    """Returns the largest of `lengths` `[rows]` as a scalar, or 0 if there are no rows."""
    # The maximum of nothing is the lowest int32.
    return tf.maximum(tf.reduce_max(lengths), 0)
