"""A way round most of the graph, for a request whose time would go to starting ops.

It takes a few hundred bytes in which no added token stands and nothing needs normalizing.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import Runs, cut
from tfexport.tokenizer.models.bpe import BpeModel
from tfexport.tokenizer.steps.rules import RuleSplitter
from tfexport.tokenizer.text import Text

MOST_BYTES = 1000


class FastPath:
    def __init__(self, steps: Sequence[Any], model: BpeModel) -> None:
        self._model = model
        self._steps: list[Any] = []
        self._triggers: list[str] = []
        for step in steps:
            # A step's trigger can be looked for in the request only while no step has edited it.
            is_unedited = all(isinstance(taken, RuleSplitter) for taken in self._steps)
            if is_unedited and (trigger := getattr(step, "trigger", None)):
                self._triggers.append(trigger)
            else:
                self._steps.append(step)

    def takes(self, rows: tf.Tensor, most_bytes: int) -> tf.Tensor:
        """Whether it `allows` all the rows, and they are short together."""
        most_bytes = min(most_bytes, MOST_BYTES)
        sizes = tf.cast(tf.strings.length(rows), tf.int64)
        is_short = tf.reduce_sum(sizes + 1) <= most_bytes + 1
        few = rows[: tf.where(is_short, tf.size(rows), 0)]
        return is_short & self.allows(tf.strings.reduce_join(few, 0, separator="\n"))

    def allows(self, texts: tf.Tensor) -> tf.Tensor:
        """Which texts are valid UTF-8, and need none of the steps that are left out."""
        if self._triggers:
            texts = tf.strings.regex_replace(texts, "|".join(self._triggers), b"\xff", False)
        return utf8.is_valid(texts)

    def ids(self, rows: tf.Tensor) -> Runs:
        text = Text.of(rows)
        for step in self._steps:
            text = step(text)
        if text.edits or not self._model.only_merges:
            return self._model(text)[:2]
        joined = text.content.joined
        cuts = text.bounds if self._steps else self._model.safe_cuts(joined, text.rows)
        ids, splits = self._model.ids_of_few(cut(joined, cuts))
        return ids, tf.gather(splits, tf.searchsorted(cuts, text.rows))
