"""Writes signatures as a SavedModel, with a warm-up request for each."""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from tfexport.client.runtime.protos import predict_request
from tfexport.errors import InputError
from tfexport.exporting import load_time
from tfexport.exporting.narrow_weights import NarrowWeights, allow_empty_variables
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import SignatureBuilder, tensor_spec
from tfexport.exporting.signatures.shared.row_errors import Outputs
from tfexport.format.limits import Limits
from tfexport.format.manifest import CONFIG_FILE, EXTRA, NO_OPTIMIZER, WARMUP_FILE
from tfexport.format.signature_record import Input
from tfexport.format.signatures import SIGNATURES
from tfexport.ops.noinline import ConcreteFunction, noinline_function
from tfexport.progress import step

# Nothing differentiates an export, and looking for gradients to save means reading every op.
_SAVE_OPTIONS = tf.saved_model.SaveOptions(experimental_custom_gradients=False)


def write_saved_model(folder: Path, plan: ExportPlan, builders: Sequence[SignatureBuilder]) -> int:
    """Traces and saves the signatures of `builders`. The first one gives `serving_default`.

    Returns how many bytes the weights gain as a server widens them.
    """
    owners = {name: builder for builder in builders for name in builder.exported_signatures()}
    owners["serving_default"] = builders[0]
    # Until the weights have been read, it is not known whether they fit 16 bits.
    _require_disk_space(folder, tf.bfloat16.size * plan.bundle.parameters)
    resources = list(plan.tokenizer.resources)
    if plan.bundle.model:
        resources += plan.network.variables()
    step("Compiling the graph")
    resources += [resource for builder in builders for resource in builder.resources()]
    # A function is traced once, for the first signature that has it. The others are aliases.
    first_names: dict[Callable[..., Outputs], str] = {}
    traces: dict[str, ConcreteFunction] = {}
    aliases = {}
    for name, builder in owners.items():
        function = builder.function(name)
        if first_names.setdefault(function, name) == name:
            traces[name] = _traced(plan, builder, name)
        else:
            aliases[name] = first_names[function]
            traces[name] = traces[aliases[name]]

    step("Writing the SavedModel")
    variables = {id(x): x for trace in traces.values() for x in trace.variables}
    owns_weights = plan.bundle.model and plan.network.owns_variables
    weights = plan.network.variables() if owns_weights else ()
    narrow = NarrowWeights(weight for weight in weights if id(weight) in variables)
    _require_disk_space(folder, plan.weight_bytes - narrow.saved_bytes)
    root = tf.__internal__.tracking.AutoTrackable()
    root.variables = list(variables.values())
    root.resources = [*_tables_in(resources), *([narrow] if narrow.saved_bytes else [])]
    with narrow.narrowed():
        tf.saved_model.save(root, str(folder), traces, _SAVE_OPTIONS)
    (folder / EXTRA).mkdir()
    with _editing_meta_graph(folder) as meta_graph:
        allow_empty_variables(meta_graph)
        load_time.shorten(meta_graph, aliases)
    # The optimizer reads even the functions that it passes over, which is most of a load.
    (folder / CONFIG_FILE).write_bytes(NO_OPTIMIZER)
    _write_warm_up_requests(folder, owners)
    return narrow.saved_bytes


def _require_disk_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise InputError(
            f"The weights take at least {size / 1e6:,.0f} MB, and the disk that holds "
            f"{folder.parents[1]} has {free / 1e6:,.0f} MB free.",
            "Make room, or choose another folder.",
        )


def _tables_in(resources: Iterable[Any]) -> list[Any]:
    """Returns the tables and other resources that need loading, among or inside `resources`."""
    found = (x for resource in resources for x in tf.train.TrackableView(resource).descendants())
    kind = tf.saved_model.experimental.TrackableResource
    return list({id(x): x for x in found if isinstance(x, kind)}.values())


@contextlib.contextmanager
def _editing_meta_graph(folder: Path) -> Iterator[Any]:
    """Yields the `MetaGraphDef` of the SavedModel in `folder`, and then writes it back."""
    file = folder / "saved_model.pb"
    model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = model.meta_graphs
    yield meta_graph
    file.write_bytes(model.SerializeToString())


def _write_warm_up_requests(folder: Path, owners: Mapping[str, SignatureBuilder]) -> None:
    """Writes a request for each signature, with that of `serving_default` first."""
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as records:
        for name in dict.fromkeys(["serving_default", *owners]):
            record = prediction_log_pb2.PredictionLog()
            record.predict_log.request.CopyFrom(
                predict_request(name, owners[name].warm_up_request(name))
            )
            records.write(record.SerializeToString())


def _traced(plan: ExportPlan, builder: SignatureBuilder, name: str) -> ConcreteFunction:
    """Traces the signature `name`, behind the checks of its inputs' shapes."""
    inputs, function, record = builder.inputs(name), builder.function(name), SIGNATURES[name]
    if plan.is_rebuilt and not builder.runs_model and name != "info":
        function = noinline_function(function)
    endpoint = tf.function(_with_shape_checks(function, inputs, plan.limits), autograph=False)
    concrete = endpoint.get_concrete_function(*(tensor_spec(x, key) for key, x in inputs.items()))
    unlisted = concrete.structured_outputs.keys() - {"error", *record.outputs}
    assert record.has_named_outputs or not unlisted, (
        f"{record.name} gives {sorted(unlisted)}, which its record in format/signatures.py lacks."
    )
    return concrete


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
