"""Writes signatures as a SavedModel, with a warm-up request for each."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tfexport.archive import contract, load_time
from tfexport.archive.manifest import EXTRA, FILE_NAME, WARMUP_FILE
from tfexport.archive.protos import predict_request
from tfexport.archive.rows import Errors, Outputs
from tfexport.archive.token_signatures import Signatures
from tfexport.limits import Limits
from tfexport.wrapper.tracking import ResourceCarrier


def write_saved_model(
    folder: Path, signatures: Signatures, resources: Sequence[Any], limits: Limits, with_info: bool
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if with_info:
            info, table = _info_signature(Path(scratch), limits)
            signatures, resources = signatures | {"info": info}, [*resources, table]
        archive = keras.export.ExportArchive()
        archive.track(ResourceCarrier(resources))
        # For each function, its first name and its trace.
        seen: dict[object, tuple[str, Callable[..., Outputs]]] = {}
        for name, function in signatures.items():
            inputs = contract.INPUTS[name]
            specs = [tf.TensorSpec([None] * i.rank, i.dtype, key) for key, i in inputs.items()]
            if function not in seen:
                seen[function] = name, _traced(_with_shape_checks(function, inputs, limits), specs)
            archive.add_endpoint(name, seen[function][1], specs)
        # Keras 3.7 prints the endpoints whatever `verbose` says.
        with contextlib.redirect_stdout(io.StringIO()):
            archive.write_out(str(folder), verbose=False)
    aliases = {name: seen[f][0] for name, f in signatures.items() if seen[f][0] != name}
    load_time.shorten(folder / "saved_model.pb", aliases)
    (folder / EXTRA).mkdir()
    _write_warmup(folder / WARMUP_FILE, list(signatures))


def _traced(function: Callable[..., Outputs], specs: list[tf.TensorSpec]) -> Callable[..., Outputs]:
    """Keras and then TensorFlow each trace an endpoint. This leaves them one call to trace."""
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    return lambda *tensors: concrete(*tensors)


class _Lines(tf.lookup.TextFileInitializer):
    # Or the table would be named for the file's path on this machine.
    _shared_name = ""


def _info_signature(scratch: Path, limits: Limits) -> tuple[Callable[..., Outputs], Any]:
    """The manifest is read at load, not built in, since it holds the result of verification."""
    (file := scratch / FILE_NAME).write_text("{}\n")
    index = tf.lookup.TextFileIndex
    lines = _Lines(str(file), tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE)
    table = tf.lookup.StaticHashTable(lines, "")

    def info(text: tf.Tensor) -> Outputs:
        errors, manifest = Errors(text, limits), table.lookup(tf.constant(0, tf.int64))
        size = errors.checked_width(tf.strings.length(manifest))
        return errors.reply(manifest=tf.fill([errors.rows], tf.strings.substr(manifest, 0, size)))

    return info, table


def _with_shape_checks(
    function: Callable[..., Outputs], inputs: dict[str, contract.Input], limits: Limits
) -> Callable[..., Outputs]:
    """TF-Serving never compares shapes with the signature, and ops would broadcast."""
    shapes = ", ".join(f"{name} [B{', T' * (spec.rank - 1)}]" for name, spec in inputs.items())
    wrong_shape = f"invalid_shape: send {shapes}"
    too_many = f"too_many_rows: send at most {limits.max_rows} rows in one request"

    def endpoint(*tensors: tf.Tensor) -> Outputs:
        # The raw op, because `tf.shape` and `tf.rank` trust the declared rank.
        found = [tf.raw_ops.Shape(input=tensor) for tensor in tensors]
        right = [
            tf.equal(tf.raw_ops.Size(input=shape), spec.rank)
            for shape, spec in zip(found, inputs.values(), strict=True)
        ]
        # A product, since a scalar's shape has no first element.
        first, *others = (tf.reduce_prod(shape[:1]) for shape in found)
        right += [tf.equal(first, rows) for rows in others]
        checks = [
            tf.raw_ops.Assert(condition=reduce(tf.logical_and, right), data=[wrong_shape]),
            tf.raw_ops.Assert(condition=first <= limits.max_rows, data=[too_many]),
        ]
        with tf.control_dependencies(checks):
            checked = [tf.identity(tensor) for tensor in tensors]
        return function(**dict(zip(inputs, checked, strict=True)))

    return endpoint


def _write_warmup(path: Path, signatures: list[str]) -> None:
    with tf.io.TFRecordWriter(str(path)) as records:
        for name in dict.fromkeys(["serving_default", *signatures]):
            takes_text = "text" in contract.INPUTS[name]
            ids = ([0, 1, 2], [0, 1, 2]) if name == "align_ids" else [0, 1, 2]
            rows = ["Warm up tfexport, s'il vous plaît." if takes_text else ids]
            options = {"max_new_tokens": 2, "temperature": 1.0, "top_p": 0.9, "text_pair": "Hi"}
            tensors = contract.request(name, rows, **options)
            record = prediction_log_pb2.PredictionLog()
            record.predict_log.request.CopyFrom(predict_request(name, tensors))
            records.write(record.SerializeToString())
