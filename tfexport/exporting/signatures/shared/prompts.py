"""Prepares prompts for the signatures that run a language model: framed, and never cut."""

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.row_errors import RowErrors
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
        framed = FramedTexts(template, [self._plan.tokenizer.ids(errors.checked_text(text))])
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
