"""Skips most of the graph for a short request, whose time would go to starting ops.

It takes a few hundred bytes that hold no added token and need no normalizing.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import Ragged, cut
from tfexport.tokenizer.models.bpe import BpeModel
from tfexport.tokenizer.steps.rules import RuleSplitter
from tfexport.tokenizer.text import Text, TextStep

# The fast path takes a request of at most this many bytes.
MAX_BYTES = 1000


class FastPath:
    """Tokenizes with a BPE model, leaving out the steps that have a `trigger`.

    A step's trigger is an RE2 expression that a text must match for the step to change it.
    """

    def __init__(self, steps: Sequence[TextStep], model: BpeModel) -> None:
        self._model = model
        self._steps: list[TextStep] = []
        self._triggers: list[str] = []
        for step in steps:
            # A step's trigger can be looked for in the request only while no step has edited it.
            is_unedited = all(isinstance(kept, RuleSplitter) for kept in self._steps)
            if is_unedited and (trigger := getattr(step, "trigger", None)):
                self._triggers.append(trigger)
            else:
                self._steps.append(step)

    def accepts_batch(self, rows: tf.Tensor, max_bytes: int) -> tf.Tensor:
        """Tells, as a scalar, whether `rows`, `[rows]`, are short and pass `accepts_texts`."""
        max_bytes = min(max_bytes, MAX_BYTES)
        sizes = tf.cast(tf.strings.length(rows), tf.int64)
        # The size is that of the rows joined by newlines. A long request is not even joined.
        is_short = tf.reduce_sum(sizes + 1) <= max_bytes + 1
        short_rows = rows[: tf.where(is_short, tf.size(rows), 0)]
        return is_short & self.accepts_texts(tf.strings.reduce_join(short_rows, 0, separator="\n"))

    def accepts_texts(self, texts: tf.Tensor) -> tf.Tensor:
        """Tells whether each text is valid UTF-8 and needs none of the steps that are left out.

        The result has the shape of `texts`.
        """
        if self._triggers:
            # A match becomes a byte that is not UTF-8, so that one check answers both questions.
            texts = tf.strings.regex_replace(
                texts, "|".join(self._triggers), b"\xff", replace_global=False
            )
        return utf8.is_valid(texts)

    def ids(self, rows: tf.Tensor) -> Ragged:
        """Returns the ids, `[tokens]`, and splits, `[rows + 1]`, of texts that it accepts."""
        text = Text.of(rows)
        for step in self._steps:
            text = step(text)
        if text.edits or not self._model.only_merges:
            tokens = self._model(text)
            return tokens.ids, tokens.splits
        joined = text.content.joined
        cuts = text.bounds if self._steps else self._model.safe_cuts(joined, text.rows)
        ids, splits = self._model.fast_path_ids(cut(joined, cuts))
        return ids, tf.gather(splits, tf.searchsorted(cuts, text.rows))
