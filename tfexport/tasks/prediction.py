"""`predict`: the outputs of a user's own Keras model, under their names."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfexport.contract.signatures import Input, Tensors, listed_inputs
from tfexport.errors import InputError, VerificationError
from tfexport.references import predictions
from tfexport.references.expected import Expected
from tfexport.references.models import Forward
from tfexport.references.parity import comparison, require
from tfexport.tasks.base import Task
from tfexport.tasks.checking import CheckRun
from tfexport.tasks.encoding import placed
from tfexport.tasks.errors import Errors, Outputs
from tfexport.tasks.plan import ExportPlan
from tfexport.tasks.predictor import Predictor
from tfexport.tokenizer.flat import positions

# The model runs on groups of rows of like length, so that memory does not grow with a request.
_GROUP_BYTES, _FEWEST_ROWS, _MOST_ROWS = 8192, 8, 32


class Prediction(Task):
    signatures = ("predict",)
    default_rank, runs_model = 5, True

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        if not self.bundle.user_model:
            return
        self._predictor = Predictor(plan)
        self._shapes = {k: x["shape"] for k, x in self._predictor.cases[0]["outputs"].items()}
        name = max(self._shapes, key=lambda name: math.prod(self._shapes[name]))
        self._widest = math.prod(self._shapes[name])
        if self._widest > self.limits.max_output_elements:
            raise InputError(
                f"The output {name!r} has {self._widest:,} values a row, and a reply may have "
                f"{self.limits.max_output_elements:,}. Raise --max-output-elements, or reduce it "
                "inside the model."
            )

    def offered(self) -> Sequence[str]:
        return self.signatures if self.bundle.user_model else ()

    def inputs(self, signature: str) -> dict[str, Input]:
        return self._predictor.model.inputs

    def resources(self) -> Sequence[Any]:
        return self._predictor.resources()

    def predict(self, /, **tensors: tf.Tensor) -> Outputs:
        errors, names = Errors(tensors["text"], self.limits), list(self.inputs("predict"))
        texts = [errors.checked_text(tensors[k]) for k in names if tensors[k].dtype == tf.string]
        columns = errors.checked_width(self._widest)
        good = positions(errors.ok)
        sizes = tf.gather(tf.add_n([tf.strings.length(text) for text in texts]), good)
        by_size = tf.argsort(sizes, direction="DESCENDING", stable=True)
        order = tf.gather(good, by_size)
        found = self._in_groups(
            [tf.gather(tensors[k], order) for k in names], tf.gather(sizes, by_size)
        )
        # A reply that would be too large has only errors, and no values.
        found = {k: x[:, :columns] if x.shape.rank > 1 else x for k, x in found.items()}
        return errors.reply(**{k: placed(x, order, errors.rows) for k, x in found.items()})

    def _in_groups(self, tensors: list[tf.Tensor], sizes: tf.Tensor) -> Outputs:
        function, trims = self._predictor.traced
        dtypes = self._predictor.dtypes | {"truncated": "bool"}
        shapes: dict[str, list[int]] = self._shapes | {"truncated": []}

        def next_group(done: tf.Tensor, turn: tf.Tensor, lists: Any) -> tuple[Any, ...]:
            rows = _GROUP_BYTES // (sizes[done] + 1) if trims else 2 * _FEWEST_ROWS
            end = done + tf.clip_by_value(rows, _FEWEST_ROWS, _MOST_ROWS)
            found = function(*(tensor[done:end] for tensor in tensors))
            return end, turn + 1, {k: one.write(turn, found[k]) for k, one in lists.items()}

        def new_list(name: str) -> tf.TensorArray:
            shape = shapes[name]
            made = tf.TensorArray(
                dtypes[name], 1, True, infer_shape=False, element_shape=[None, *shape]
            )
            return made.write(0, tf.zeros([0, *shape], dtypes[name]))

        lists = {name: new_list(name) for name in dtypes}
        more = lambda done, *_: done < tf.size(sizes)  # noqa: E731
        lists = tf.while_loop(more, next_group, (0, 1, lists), parallel_iterations=1)[2]
        return {k: tf.ensure_shape(one.concat(), [None, *shapes[k]]) for k, one in lists.items()}

    def warm_up(self, signature: str) -> Tensors:
        return predictions.batch_of(self.inputs(signature), [self._predictor.cases[0]["inputs"]])

    def facts(self) -> dict[str, Any]:
        assert self.bundle.user_model
        model, dtypes = self.bundle.user_model.model, self._predictor.dtypes
        inputs = self.inputs("predict").items()
        predictor = {
            "architecture": type(model).__name__,
            "parameters": self.bundle.user_model.parameters,
            "inputs": {k: {"dtype": x.dtype, "shape": list(x.shape)} for k, x in inputs},
            "outputs": {
                k: {"dtype": dtypes[k], "shape": shape} for k, shape in self._shapes.items()
            },
            "tolerance": self._predictor.tolerance,
        }
        padding = "longest" if self._predictor.traced[1] else "full"
        graph = {"kind": "traced", "reason": "the model is your own", "padding": padding}
        return {"predictor": predictor, "graph": graph}

    def record(self, expected: Expected, forward: Forward) -> None:
        expected.encoder["predictions"] = self._predictor.cases

    @staticmethod
    def check_predict(run: CheckRun, signature: str = "predict") -> None:
        predictor = run.manifest.predictor
        assert predictor
        inputs, cases = listed_inputs(predictor), run.expected.encoder["predictions"]
        size = predictions.rows_at_once(
            cases[0]["outputs"], run.manifest.limits["max_output_elements"]
        )
        for batch in (cases[:1], *(cases[i : i + size] for i in range(0, len(cases), size))):
            reply = run.served.call(
                signature, predictions.batch_of(inputs, [c["inputs"] for c in batch])
            )
            for row, case in enumerate(batch):
                require(f"{signature} (error)", case["inputs"], bytes(reply["error"][row]), b"")
                got, wanted = predictions.answer_of(reply, row), case["outputs"]
                if name := predictions.first_difference(got, wanted, predictor["tolerance"]):
                    shown = comparison(case["inputs"], export=got[name], reference=wanted[name])
                    raise VerificationError(
                        f"The output {name!r} of {signature} differs from Python's:\n{shown}"
                    )

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        cls.check_predict(run, "serving_default")
