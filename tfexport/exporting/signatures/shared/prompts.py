"""Prompts as the tasks that run a language model take them: framed, and never cut."""

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.row_errors import Errors
from tfexport.tokenizer.framing import Templated
from tfexport.tokenizer.input_template import InputTemplate


class Prompts:
    def __init__(self, plan: ExportPlan) -> None:
        assert plan.bundle.generation
        self._plan, self.settings = plan, plan.bundle.generation
        self.window = self.settings.prompt.length

    def of_text(
        self, errors: Errors, text: tf.Tensor, template: InputTemplate
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Ids `[B, T]` and their lengths."""
        framed = Templated(template, [self._plan.tokenizer.ids(errors.checked_text(text))])
        self._check_window(errors, framed.truncated)
        errors.check_width(framed.length)
        rows = framed.rows(errors.ok)
        return errors.dense(rows.ids, rows.splits), errors.clear(framed.length)

    def checked(
        self, errors: Errors, ids: tf.Tensor, length: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        size = self._plan.network.entries
        ids, length = errors.checked_ids(ids, length, lambda ids: (ids >= 0) & (ids < size))
        self._check_window(errors, length > self.window)
        return ids, errors.clear(length)

    def _check_window(self, errors: Errors, is_long: tf.Tensor) -> None:
        message = f"the prompt has more than the model's {self.window} tokens; shorten it"
        errors.add(is_long, "prompt_too_long", message)
