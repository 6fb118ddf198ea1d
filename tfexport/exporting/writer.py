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
from tfexport.exporting.signatures.base import Task, tensor_spec
from tfexport.exporting.signatures.shared.row_errors import Outputs
from tfexport.format import signatures as contract
from tfexport.format.limits import Limits
from tfexport.format.manifest import EXTRA, WARMUP_FILE
from tfexport.format.signature_record import Signature
from tfexport.format.signatures import SIGNATURES
from tfexport.ops.noinline import noinline_function
from tfexport.progress import step


def write_saved_model(folder: Path, plan: ExportPlan, tasks: Sequence[Task]) -> None:
    """The first task gives `serving_default`."""
    owners = {name: task for task in tasks for name in task.offered()} | {
        "serving_default": tasks[0]
    }
    resources = [
        *plan.tokenizer.resources,
        *(plan.network.variables() if plan.bundle.model else ()),
    ]
    step("Compiling the graph")
    resources += [resource for task in tasks for resource in task.resources()]
    archive = keras.export.ExportArchive()
    archive.track(ResourceCarrier({id(x): x for x in resources}.values()))
    # For each function, its first name and its trace.
    seen: dict[object, tuple[str, Callable[..., Outputs]]] = {}
    aliases = {}
    for name, task in owners.items():
        inputs, function = task.inputs(name), task.function(name)
        specs = [tensor_spec(spec, key) for key, spec in inputs.items()]
        if function in seen:
            aliases[name] = seen[function][0]
        else:
            is_noinline = plan.is_rebuilt and not task.runs_model and name != "info"
            body = noinline_function(function) if is_noinline else function
            endpoint = _with_shape_checks(body, inputs, plan.limits)
            seen[function] = name, _traced(endpoint, specs, SIGNATURES[name])
        archive.add_endpoint(name, seen[function][1], specs)
    step("Writing the SavedModel")
    # Keras 3.7 prints the endpoints whatever `verbose` says.
    with contextlib.redirect_stdout(io.StringIO()):
        archive.write_out(str(folder), verbose=False)
    (folder / EXTRA).mkdir()
    load_time.shorten(folder, aliases, optimize=plan.has_keras_graph)
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as records:
        for name in dict.fromkeys(["serving_default", *owners]):
            record = prediction_log_pb2.PredictionLog()
            record.predict_log.request.CopyFrom(predict_request(name, owners[name].warm_up(name)))
            records.write(record.SerializeToString())


def _traced(
    function: Callable[..., Outputs], specs: list[tf.TensorSpec], record: Signature
) -> Callable[..., Outputs]:
    """Keras and then TensorFlow each trace an endpoint. This leaves them one call to trace."""
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    unlisted = concrete.structured_outputs.keys() - {"error", *record.outputs}
    assert record.has_named_outputs or not unlisted, (
        f"{record.name} gives {sorted(unlisted)}, which its record in format/signatures.py lacks."
    )
    return lambda *tensors: concrete(*tensors)


def _is_padded(spec: contract.Input) -> bool:
    return spec.rank > 1 and not spec.shape


def _with_shape_checks(
    function: Callable[..., Outputs], inputs: Mapping[str, contract.Input], limits: Limits
) -> Callable[..., Outputs]:
    """TF-Serving never compares shapes with the signature, and ops would broadcast."""
    sizes = {name: ["B", *(x.shape or "T" * (x.rank - 1))] for name, x in inputs.items()}
    shapes = ", ".join(f"{name} [{', '.join(map(str, own))}]" for name, own in sizes.items())
    wrong_shape = f"invalid_shape: send {shapes}"
    too_many = f"too_many_rows: send at most {limits.max_rows} rows in one request"
    too_wide = f"invalid_shape: send at most {limits.max_width} values in a row of an input"

    def endpoint(*tensors: tf.Tensor) -> Outputs:
        # The raw op, because `tf.shape` and `tf.rank` trust the declared rank.
        found = [tf.raw_ops.Shape(input=tensor, out_type=tf.int64) for tensor in tensors]
        right = [
            tf.equal(tf.raw_ops.Size(input=shape), spec.rank)
            for shape, spec in zip(found, inputs.values(), strict=True)
        ]
        right += [
            tf.equal(tf.reduce_prod(shape[axis : axis + 1]), size)
            for shape, spec in zip(found, inputs.values(), strict=True)
            for axis, size in enumerate(spec.shape, 1)
        ]
        # A product, since a scalar's shape has no first element.
        first, *others = (tf.reduce_prod(shape[:1]) for shape in found)
        right += [tf.equal(first, rows) for rows in others]
        checks = [
            tf.raw_ops.Assert(condition=reduce(tf.logical_and, right), data=[wrong_shape]),
            tf.raw_ops.Assert(condition=first <= limits.max_rows, data=[too_many]),
        ]
        # A tensor with no rows, or with one value repeated, is huge in a message of a few bytes.
        widest = tf.reduce_max(tf.concat([shape[1:] for shape in found], 0))
        checks.append(tf.raw_ops.Assert(condition=widest <= limits.max_width, data=[too_wide]))
        with tf.control_dependencies(checks):
            checked = [tf.identity(tensor) for tensor in tensors]
        # Some ops allocate by the width even when there are no rows.
        checked = [
            tensor[:, : tf.where(first > 0, limits.max_width, 0)] if _is_padded(spec) else tensor
            for tensor, spec in zip(checked, inputs.values(), strict=True)
        ]
        return function(**dict(zip(inputs, checked, strict=True)))

    return endpoint
