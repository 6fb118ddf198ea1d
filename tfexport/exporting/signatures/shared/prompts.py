"""Prepares the prompts of a language model. They are cut only where a request asks for that."""

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.row_errors import RowErrors
from tfexport.ops.ragged import Ragged, lengths_of, spans, splits_of
from tfexport.tokenizer.framing import FramedTexts
from tfexport.tokenizer.input_template import InputTemplate


class Prompts:
    """Turns a request's texts or ids into prompts, and fails the rows that pass the window."""

    def __init__(self, plan: ExportPlan) -> None:
        assert plan.bundle.generation
        self._plan = plan
        self.settings = plan.bundle.generation
        self.window = self.settings.prompt.length

    def from_text(
        self, errors: RowErrors, text: tf.Tensor, template: InputTemplate
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Tokenizes and frames `text` `[rows]`. Returns ids `[rows, tokens]` and lengths `[rows]`.

        A row that has an error gets the length 0.
        """
        return self._framed(errors, self._plan.tokenizer.ids(errors.checked_text(text)), template)

    def for_generation(
        self, errors: RowErrors, text: tf.Tensor, room: tf.Tensor | int
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Does as `from_text`, but cuts each prompt to `room`, a scalar or `[rows]`.

        It also returns whether each was cut, `[rows]`.
        """
        template = self.settings.prompt
        ids, splits = self._plan.tokenizer.ids(errors.checked_text(text))
        whole = lengths_of(splits)
        kept = tf.minimum(whole, tf.maximum(room - len(template.prefix + template.suffix), 0))
        starts = splits[1:] - kept if template.truncation_side == "left" else splits[:-1]
        texts = tf.gather(ids, spans(starts, starts + kept)), splits_of(kept)
        ids, length = self._framed(errors, texts, template)
        start_id = self.settings.start_id
        if start_id is not None and not self._plan.network.is_seq2seq:
            # As in Transformers, an empty prompt becomes the start token.
            ids = tf.where(length[:, None] > 0, tf.pad(ids, [[0, 0], [0, 1]]), start_id)
            length = tf.maximum(length, 1)
        return ids, length, kept < whole

    def _framed(
        self, errors: RowErrors, texts: Ragged, template: InputTemplate
    ) -> tuple[tf.Tensor, tf.Tensor]:
        framed = FramedTexts(template, [texts])
        self._check_window(errors, framed.truncated)
        errors.check_width(framed.length)
        rows = framed.rows(errors.ok)
        return errors.dense(rows.ids, rows.splits), errors.clear(framed.length)

    def checked(
        self, errors: RowErrors, ids: tf.Tensor, length: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Checks a caller's `ids` `[rows, tokens]` and `length` `[rows]`, and returns both.

        A row that has an error gets the length 0.
        """
        vocab_size = self._plan.network.vocab_size
        ids, length = errors.checked_ids(ids, length, lambda ids: (ids >= 0) & (ids < vocab_size))
        self._check_window(errors, length > self.window)
        return ids, errors.clear(length)

    def _check_window(self, errors: RowErrors, is_long: tf.Tensor) -> None:
        """Fails the rows where `is_long` `[rows]` holds."""
        message = f"the prompt has more than the model's {self.window} tokens; shorten it"
        errors.add(is_long, "prompt_too_long", message)
