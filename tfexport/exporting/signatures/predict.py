"""Builds `predict`, which gives the outputs of a user's own Keras model under their names."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfexport.errors import InputError, VerificationError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.predictor import Predictor
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.format.manifest_sections import GraphInfo, PredictorInfo, TensorInfo
from tfexport.format.payloads import Tensors
from tfexport.format.signature_record import Input
from tfexport.ops.batching.columns import argsort_descending, place_column, take_rows
from tfexport.ops.batching.queue import SLICE_TOKENS, TOKEN_BYTES, BatchQueue
from tfexport.ops.batching.thread import BatchThread
from tfexport.sources.references import predictions
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import comparison, require

# The model runs on groups of rows of like length, so that memory does not grow with a request.
# Where rows are padded to the longest, a group has about this much text, within these many rows.
_GROUP_BYTES = 8192
_MIN_GROUP_ROWS = 8
_MAX_GROUP_ROWS = 32
# Where rows are padded to the model's full length, a group has this many.
_FULL_LENGTH_GROUP_ROWS = 16
# A request is queued in slices that are padded to a fixed number of rows. Wide rows make that
# number smaller, so that no tensor of a slice has many more values than this.
_SLICE_VALUES = 2**16
_MAX_SLICE_ROWS = 64
# The manifest lists this many of an input's categories, for tools that must make up a row.
_EXAMPLES = 8

# For each output, the values of the groups that have run so far.
_Arrays = dict[str, tf.TensorArray]


class PredictBuilder(SignatureBuilder):
    """Builds `predict`, which traces a user's own Keras model with the tokenizer in it."""

    signatures = ("predict",)
    default_rank = DefaultRank.PREDICT
    runs_model = True

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        if not (self.bundle.user_model and plan.wants("predict")):
            return
        self._predictor = Predictor(plan)
        sample_outputs = self._predictor.cases[0]["outputs"]
        # This is the shape of one row of each output.
        self._shapes = {name: output["shape"] for name, output in sample_outputs.items()}
        name = max(self._shapes, key=lambda name: math.prod(self._shapes[name]))
        self._widest = math.prod(self._shapes[name])
        if self._widest > self.limits.max_output_elements:
            raise InputError(
                f"The output {name!r} has {self._widest:,} values a row, and a reply may have "
                f"{self.limits.max_output_elements:,}. Raise --max-output-elements, or reduce it "
                "inside the model."
            )
        input_sizes = [math.prod(spec.shape) for spec in self.inputs("predict").values()]
        row_values = max(self._widest, *input_sizes)
        slice_rows = min(max(_SLICE_VALUES // row_values, 1), _MAX_SLICE_ROWS)
        if self._predictor.takes_any_row:
            self._thread = BatchThread(slice_rows=slice_rows)
        else:
            # A row that makes the model's own ops fail would fail the other requests in its batch.
            self._thread = BatchThread(slice_rows=slice_rows, batch_requests=1)

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.bundle.user_model else ()

    def inputs(self, signature: str) -> Mapping[str, Input]:
        return self._predictor.model.inputs

    def resources(self) -> Sequence[Any]:
        return [*self._predictor.resources(), *self._categories.values()]

    @cached_property
    def _categories(self) -> dict[str, tf.lookup.StaticHashTable]:
        """For each input that takes only certain values, this has a table of them."""
        tables = {}
        for name, (values, is_complete) in self._predictor.categories.items():
            if is_complete:
                keys = tf.constant(values, tf.string if isinstance(values[0], str) else tf.int64)
                pairs = tf.lookup.KeyValueTensorInitializer(keys, tf.ones_like(keys, tf.int64))
                tables[name] = tf.lookup.StaticHashTable(pairs, 0)
        return tables

    def predict(self, /, **tensors: tf.Tensor) -> Outputs:
        """Runs the model on `text` `[rows]` and its other inputs, each `[rows, ...]`.

        Returns the model's outputs by name, each `[rows, ...]`, and `truncated` `[rows]`.
        """
        # The outputs together take as much room as this many of the widest.
        row_values = sum(math.prod(shape) for shape in self._shapes.values())
        padded_outputs = math.ceil(row_values / max(self._widest, 1))
        errors = RowErrors(tensors["text"], self.limits, padded_outputs)
        inputs = [tensors[name] for name in self.inputs("predict")]
        texts = [errors.checked_text(tensor) for tensor in inputs if tensor.dtype == tf.string]
        for name, table in self._categories.items():
            is_known = table.lookup(tf.cast(tensors[name], table.key_dtype)) > 0
            is_known = tf.reduce_all(is_known, list(range(1, tensors[name].shape.rank)))
            errors.add(
                ~is_known, "invalid_option", f"{name} is not in the model's vocabulary for it"
            )
        width = errors.checked_width(self._widest)
        # The queue skips a row of size 0, and an empty text must still be run.
        sizes = tf.add_n([tf.strings.length(text) for text in texts]) + 1
        # The model's own code cuts a text, so its tokens are estimated.
        errors.check_model_tokens(tf.minimum(sizes // TOKEN_BYTES + 1, self.bundle.template.length))
        queue = BatchQueue(self._thread, "predict", self._batch)
        order, outputs = queue.in_slices(
            (inputs, sizes), errors.clear(sizes), SLICE_TOKENS * TOKEN_BYTES
        )
        reply = {}
        for name, values in outputs.items():
            # A reply that would be too large has a width of 0: only errors, and no values.
            kept = values[:, :width] if values.shape.rank > 1 else values
            reply[name] = place_column(kept, order, errors.rows)
        return errors.reply(**reply)

    def _batch(self, columns: tuple[list[tf.Tensor], tf.Tensor]) -> Outputs:
        """Returns the outputs `[batch, ...]` for inputs `[batch, ...]` and text sizes `[batch]`."""
        _, sizes = columns
        order = argsort_descending(sizes)
        outputs = self._in_groups(*take_rows(columns, order))
        return take_rows(outputs, tf.math.invert_permutation(order))

    def _in_groups(self, tensors: list[tf.Tensor], sizes: tf.Tensor) -> Outputs:
        """Runs the model on a few rows at a time, and returns all outputs, each `[batch, ...]`.

        `tensors` are the inputs `[batch, ...]`, sorted so that their `sizes` `[batch]` descend.
        """
        function, padding = self._predictor.traced
        dtypes = self._predictor.dtypes | {"truncated": "bool"}
        shapes: dict[str, list[int]] = self._shapes | {"truncated": []}

        def group_rows(start: tf.Tensor) -> tf.Tensor | int:
            """Returns how many rows the group that begins at row `start` has, as a scalar."""
            if padding == "none":
                return 1
            if padding == "full":
                return _FULL_LENGTH_GROUP_ROWS
            return tf.clip_by_value(_GROUP_BYTES // sizes[start], _MIN_GROUP_ROWS, _MAX_GROUP_ROWS)

        def has_more(start: tf.Tensor, *_: object) -> tf.Tensor:
            return start < tf.size(sizes)

        def next_group(
            start: tf.Tensor, index: tf.Tensor, arrays: _Arrays
        ) -> tuple[tf.Tensor, tf.Tensor, _Arrays]:
            """Runs the group that begins at row `start`, and writes its outputs at `index`."""
            end = start + group_rows(start)
            outputs = function(*(tensor[start:end] for tensor in tensors))
            written = {name: array.write(index, outputs[name]) for name, array in arrays.items()}
            return end, index + 1, written

        def new_array(name: str) -> tf.TensorArray:
            """Returns an array that starts with `[0, ...]`, so that an empty batch works too."""
            shape = shapes[name]
            array = tf.TensorArray(
                dtypes[name],
                size=1,
                dynamic_size=True,
                infer_shape=False,
                element_shape=[None, *shape],
            )
            return array.write(0, tf.zeros([0, *shape], dtypes[name]))

        arrays = {name: new_array(name) for name in dtypes}
        _, _, arrays = tf.while_loop(has_more, next_group, (0, 1, arrays), parallel_iterations=1)
        return {
            name: tf.ensure_shape(array.concat(), [None, *shapes[name]])
            for name, array in arrays.items()
        }

    def warm_up_request(self, signature: str) -> Tensors:
        return predictions.batch_of(self.inputs(signature), [self._predictor.cases[0]["inputs"]])

    def manifest_fields(self) -> dict[str, Any]:
        assert self.bundle.user_model
        model = self.bundle.user_model.model
        dtypes = self._predictor.dtypes
        inputs = self.inputs("predict").items()
        predictor = PredictorInfo(
            architecture=type(model).__name__,
            parameters=self.bundle.user_model.parameters,
            inputs={name: TensorInfo(spec.dtype, list(spec.shape)) for name, spec in inputs},
            outputs={name: TensorInfo(dtypes[name], shape) for name, shape in self._shapes.items()},
            examples={
                name: category.values[-_EXAMPLES:]
                for name, category in self._predictor.categories.items()
            },
            tolerance=self._predictor.tolerance,
        )
        _, padding = self._predictor.traced
        graph = GraphInfo("traced", reason="the model is your own", padding=padding)
        return {"predictor": predictor, "graph": graph}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        expected.encoder["predictions"] = self._predictor.cases

    @staticmethod
    def check_predict(run: CheckRun, signature: str = "predict") -> None:
        """Checks the first stored case alone, and then all of them in batches."""
        predictor = run.manifest.predictor
        assert predictor
        inputs = predictor.signature_inputs
        cases = run.expected.encoder["predictions"]
        tolerance = max(predictor.tolerance, run.rounding.values)
        limits = run.manifest.limits
        max_values = min(limits.max_output_elements, limits.max_reply_values // 2)
        batch_size = max(predictions.max_batch_rows(cases[0]["outputs"], max_values), 1)
        batches = [cases[i : i + batch_size] for i in range(0, len(cases), batch_size)]
        for batch in (cases[:1], *batches):
            tensors = predictions.batch_of(inputs, [case["inputs"] for case in batch])
            reply = run.served.call(signature, tensors)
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
