"""`predict`: the outputs of a user's own Keras model, under their names."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfexport.errors import InputError, VerificationError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.exporting.signatures.shared.user_model import Predictor
from tfexport.format.manifest_sections import GraphInfo, PredictorInfo, TensorInfo
from tfexport.format.signatures import Input, Tensors
from tfexport.ops.batching.columns import descending, placed, take_rows
from tfexport.ops.batching.queue import SLICE_TOKENS, TOKEN_BYTES, BatchQueue
from tfexport.ops.batching.thread import BatchThread
from tfexport.sources.references import predictions
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import comparison, require

# The model runs on groups of rows of like length, so that memory does not grow with a request.
_GROUP_BYTES, _FEWEST_ROWS, _MOST_ROWS = 8192, 8, 32
# A slice is padded to a fixed number of rows, so a wide row makes that number smaller.
_SLICE_VALUES = 2**16
# The manifest lists this many of an input's categories, for tools that must make up a row.
_EXAMPLES = 8


class Prediction(Task):
    signatures = ("predict",)
    default_rank, runs_model = 6, True

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        if not (self.bundle.user_model and plan.wants("predict")):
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
        shapes = [spec.shape for spec in self.inputs("predict").values()]
        rows = min(max(_SLICE_VALUES // max(self._widest, *map(math.prod, shapes)), 1), 64)
        # A row that makes the model's own ops fail would fail its whole batch.
        shares = self._predictor.takes_any_row
        self._thread = BatchThread(True, rows) if shares else BatchThread(True, rows, 1)

    def available(self) -> Sequence[str]:
        return self.signatures if self.bundle.user_model else ()

    def inputs(self, signature: str) -> Mapping[str, Input]:
        return self._predictor.model.inputs

    def resources(self) -> Sequence[Any]:
        return [*self._predictor.resources(), *self._categories.values()]

    @cached_property
    def _categories(self) -> dict[str, Any]:
        """For each input that takes only certain values, this has a table of them."""
        tables = {}
        for name, (values, is_complete) in self._predictor.categories.items():
            if is_complete:
                keys = tf.constant(values, tf.string if isinstance(values[0], str) else tf.int64)
                pairs = tf.lookup.KeyValueTensorInitializer(keys, tf.ones_like(keys, tf.int64))
                tables[name] = tf.lookup.StaticHashTable(pairs, 0)
        return tables

    def predict(self, /, **tensors: tf.Tensor) -> Outputs:
        outputs = math.ceil(sum(map(math.prod, self._shapes.values())) / max(self._widest, 1))
        errors, names = (
            Errors(tensors["text"], self.limits, outputs),
            list(self.inputs("predict")),
        )
        texts = [errors.checked_text(tensors[k]) for k in names if tensors[k].dtype == tf.string]
        for name, table in self._categories.items():
            is_known = table.lookup(tf.cast(tensors[name], table.key_dtype)) > 0
            is_known = tf.reduce_all(is_known, list(range(1, tensors[name].shape.rank)))
            errors.add(
                ~is_known, "invalid_option", f"{name} is not in the model's vocabulary for it"
            )
        columns = errors.checked_width(self._widest)
        sizes = tf.add_n([tf.strings.length(text) for text in texts]) + 1
        # The model's own code cuts a text, so its tokens are estimated.
        errors.check_model_tokens(tf.minimum(sizes // TOKEN_BYTES + 1, self.bundle.template.length))
        queue = BatchQueue(self._thread, "predict", self._batch)
        given = [tensors[k] for k in names], sizes
        order, found = queue.in_slices(given, errors.clear(sizes), SLICE_TOKENS * TOKEN_BYTES)
        # A reply that would be too large has only errors, and no values.
        found = {k: x[:, :columns] if x.shape.rank > 1 else x for k, x in found.items()}
        return errors.reply(**{k: placed(x, order, errors.rows) for k, x in found.items()})

    def _batch(self, columns: tuple[list[tf.Tensor], tf.Tensor]) -> Outputs:
        order = descending(columns[1])
        found = self._in_groups(*take_rows(columns, order))
        return take_rows(found, tf.math.invert_permutation(order))

    def _in_groups(self, tensors: list[tf.Tensor], sizes: tf.Tensor) -> Outputs:
        function, padding = self._predictor.traced
        dtypes = self._predictor.dtypes | {"truncated": "bool"}
        shapes: dict[str, list[int]] = self._shapes | {"truncated": []}

        def next_group(done: tf.Tensor, turn: tf.Tensor, lists: Any) -> tuple[Any, ...]:
            rows = _GROUP_BYTES // sizes[done] if padding == "longest" else 2 * _FEWEST_ROWS
            end = done + (
                1 if padding == "none" else tf.clip_by_value(rows, _FEWEST_ROWS, _MOST_ROWS)
            )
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
        predictor = PredictorInfo(
            architecture=type(model).__name__,
            parameters=self.bundle.user_model.parameters,
            inputs={k: TensorInfo(x.dtype, list(x.shape)) for k, x in inputs},
            outputs={k: TensorInfo(dtypes[k], shape) for k, shape in self._shapes.items()},
            examples={
                name: category.values[-_EXAMPLES:]
                for name, category in self._predictor.categories.items()
            },
            tolerance=self._predictor.tolerance,
        )
        _, padding = self._predictor.traced
        graph = GraphInfo("traced", reason="the model is your own", padding=padding)
        return {"predictor": predictor, "graph": graph}

    def record(self, expected: Expected, forward: Forward) -> None:
        expected.encoder["predictions"] = self._predictor.cases

    @staticmethod
    def check_predict(run: CheckRun, signature: str = "predict") -> None:
        predictor = run.manifest.predictor
        assert predictor
        inputs, cases = predictor.signature_inputs, run.expected.encoder["predictions"]
        tolerance = max(predictor.tolerance, run.rounding.values)
        each = run.manifest.limits.max_output_elements
        most = min(each, run.manifest.limits.max_reply_values // 2)
        size = max(predictions.rows_at_once(cases[0]["outputs"], most), 1)
        for batch in (cases[:1], *(cases[i : i + size] for i in range(0, len(cases), size))):
            reply = run.served.call(
                signature, predictions.batch_of(inputs, [c["inputs"] for c in batch])
            )
            for row, case in enumerate(batch):
                require(f"{signature} (error)", case["inputs"], bytes(reply["error"][row]), b"")
                got, wanted = predictions.answer_of(reply, row), case["outputs"]
                if name := predictions.first_difference(got, wanted, tolerance):
                    shown = comparison(case["inputs"], export=got[name], reference=wanted[name])
                    raise VerificationError(
                        f"The output {name!r} of {signature} differs from Python's:\n{shown}"
                    )

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        cls.check_predict(run, "serving_default")
