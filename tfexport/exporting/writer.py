"""Writes signatures as a SavedModel, with a warm-up request for each."""

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tfexport.client.runtime.protos import predict_request
from tfexport.exporting import load_time
from tfexport.exporting.keras_archive.tracking import ResourceCarrier
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import SignatureBuilder, tensor_spec
from tfexport.exporting.signatures.shared.row_errors import Outputs
from tfexport.format.limits import Limits
from tfexport.format.manifest import EXTRA, WARMUP_FILE
from tfexport.format.signature_record import Input, Signature
from tfexport.format.signatures import SIGNATURES
from tfexport.ops.noinline import noinline_function
from tfexport.progress import step


def write_saved_model(folder: Path, plan: ExportPlan, builders: Sequence[SignatureBuilder]) -> None:
    """Traces and saves the signatures of `builders`. The first one gives `serving_default`."""
    owners = {name: builder for builder in builders for name in builder.exported_signatures()}
    owners["serving_default"] = builders[0]
    resources = list(plan.tokenizer.resources)
    if plan.bundle.model:
        resources += plan.network.variables()
    step("Compiling the graph")
    resources += [resource for builder in builders for resource in builder.resources()]
    archive = keras.export.ExportArchive()
    distinct_resources = {id(resource): resource for resource in resources}.values()
    archive.track(ResourceCarrier(distinct_resources))
    # A function is traced once, for the first signature that has it. The others are aliases.
    first_names: dict[Callable[..., Outputs], str] = {}
    traces: dict[Callable[..., Outputs], Callable[..., Outputs]] = {}
    aliases = {}
    for name, builder in owners.items():
        inputs, function = builder.inputs(name), builder.function(name)
        specs = [tensor_spec(spec, key) for key, spec in inputs.items()]
        if function in traces:
            aliases[name] = first_names[function]
        else:
            is_noinline = plan.is_rebuilt and not builder.runs_model and name != "info"
            body = noinline_function(function) if is_noinline else function
            endpoint = _with_shape_checks(body, inputs, plan.limits)
            first_names[function] = name
            traces[function] = _traced(endpoint, specs, SIGNATURES[name])
        archive.add_endpoint(name, traces[function], specs)
    step("Writing the SavedModel")
    # Keras 3.7 prints the endpoints whatever `verbose` says.
    with contextlib.redirect_stdout(io.StringIO()):
        archive.write_out(str(folder), verbose=False)
    (folder / EXTRA).mkdir()
    load_time.shorten(folder, aliases, optimize=plan.has_keras_graph)
    _write_warm_up_requests(folder, owners)


def _write_warm_up_requests(folder: Path, owners: Mapping[str, SignatureBuilder]) -> None:
    """Writes a request for each signature, with that of `serving_default` first."""
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as records:
        for name in dict.fromkeys(["serving_default", *owners]):
            record = prediction_log_pb2.PredictionLog()
            record.predict_log.request.CopyFrom(
                predict_request(name, owners[name].warm_up_request(name))
            )
            records.write(record.SerializeToString())


def _traced(
    function: Callable[..., Outputs], specs: list[tf.TensorSpec], record: Signature
) -> Callable[..., Outputs]:
    """Traces `function`, and returns a function that only calls the trace.

    Keras and then TensorFlow each trace an endpoint. This leaves them one call to trace.
    """
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    unlisted = concrete.structured_outputs.keys() - {"error", *record.outputs}
    assert record.has_named_outputs or not unlisted, (
        f"{record.name} gives {sorted(unlisted)}, which its record in format/signatures.py lacks."
    )
    return lambda *tensors: concrete(*tensors)


def _is_padded(spec: Input) -> bool:
    return spec.rank > 1 and not spec.shape


def _describe_input(name: str, spec: Input) -> str:
    """Returns an input as an error message shows it, such as `token_ids [B, T]`."""
    sizes = spec.shape or ["T"] * (spec.rank - 1)
    return f"{name} [{', '.join(map(str, ['B', *sizes]))}]"


def _with_shape_checks(
    function: Callable[..., Outputs], inputs: Mapping[str, Input], limits: Limits
) -> Callable[..., Outputs]:
    """Wraps `function` so that a request fails if its inputs have wrong or too large shapes.

    TF-Serving never compares shapes with the signature, and ops would broadcast. The wrapper takes
    the tensors `[rows, ...]` in the order of `inputs`.
    """
    wanted = ", ".join(_describe_input(name, spec) for name, spec in inputs.items())
    wrong_shape = f"invalid_shape: send {wanted}"
    too_many = f"too_many_rows: send at most {limits.max_rows} rows in one request"
    too_wide = f"invalid_shape: send at most {limits.max_width} values in a row of an input"

    def endpoint(*tensors: tf.Tensor) -> Outputs:
        # This is the raw op, because `tf.shape` and `tf.rank` trust the declared rank.
        shapes = [tf.raw_ops.Shape(input=tensor, out_type=tf.int64) for tensor in tensors]
        conditions = [
            tf.equal(tf.raw_ops.Size(input=shape), spec.rank)
            for shape, spec in zip(shapes, inputs.values(), strict=True)
        ]
        conditions += [
            tf.equal(tf.reduce_prod(shape[axis : axis + 1]), size)
            for shape, spec in zip(shapes, inputs.values(), strict=True)
            for axis, size in enumerate(spec.shape, 1)
        ]
        # This is a product, since a scalar's shape has no first element.
        rows, *other_row_counts = (tf.reduce_prod(shape[:1]) for shape in shapes)
        conditions += [tf.equal(rows, count) for count in other_row_counts]
        checks = [
            tf.raw_ops.Assert(condition=reduce(tf.logical_and, conditions), data=[wrong_shape]),
            tf.raw_ops.Assert(condition=rows <= limits.max_rows, data=[too_many]),
        ]
        # A tensor with no rows, or with one value repeated, is huge in a message of a few bytes.
        widest = tf.reduce_max(tf.concat([shape[1:] for shape in shapes], 0))
        checks.append(tf.raw_ops.Assert(condition=widest <= limits.max_width, data=[too_wide]))
        with tf.control_dependencies(checks):
            checked = [tf.identity(tensor) for tensor in tensors]
        # Some ops allocate by the width even when there are no rows.
        checked = [
            tensor[:, : tf.where(rows > 0, limits.max_width, 0)] if _is_padded(spec) else tensor
            for tensor, spec in zip(checked, inputs.values(), strict=True)
        ]
        return function(**dict(zip(inputs, checked, strict=True)))

    return endpoint
