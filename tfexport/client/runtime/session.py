"""Runs a SavedModel in a graph-mode `Session`, as TF-Serving does."""

import copy
import ctypes
import importlib
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.lib.core import error_codes_pb2
from tensorflow.python.framework import c_api_util
from tensorflow.python.util import deprecation
from tensorflow_serving.apis import prediction_log_pb2

from tfexport.client.runtime.protos import to_array
from tfexport.errors import ServerError, TfexportError, brief
from tfexport.format.manifest import CONFIG_FILE, NO_OPTIMIZER, WARMUP_FILE
from tfexport.format.payloads import Tensors

# The C++ symbol of `tensorflow::DisableXlaCompilation()`.
_DISABLE_XLA = "_ZN10tensorflow21DisableXlaCompilationEv"
_WARM_UP_THREADS = 2


def disable_xla() -> None:
    """Turns XLA off for the rest of the process, with the call that a stock TF-Serving makes."""
    for library in sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_*.*")):
        if switch := getattr(ctypes.CDLL(str(library)), _DISABLE_XLA, None):
            switch()
            return
    raise TfexportError(
        "This TensorFlow build has no switch to turn XLA off, so it cannot stand in for "
        "TF-Serving. Install TensorFlow's own wheel."
    )


def _session_config(
    config: tf.compat.v1.ConfigProto | None, folder: Path
) -> tf.compat.v1.ConfigProto:
    """Returns a copy of `config`, in which a model may turn Grappler off as in TF-Serving."""
    config = copy.deepcopy(config) or tf.compat.v1.ConfigProto()
    if (file := folder / CONFIG_FILE).is_file() and file.read_bytes() == NO_OPTIMIZER:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


class ModelSession:
    """This is a loaded SavedModel. Any number of threads may call it."""

    def __init__(self, folder: Path, config: tf.compat.v1.ConfigProto | None = None) -> None:
        # Registers the text ops, which TF-Serving links.
        importlib.import_module("tensorflow_text")
        self._folder = folder
        self._graph_tensors: dict[str, Any] = {}
        self._session = tf.compat.v1.Session(
            graph=tf.Graph(), config=_session_config(config, folder)
        )
        # Closed when the last caller lets go, so a version can retire with requests in flight.
        weakref.finalize(self, self._session.close)
        try:
            with self._session.graph.as_default(), deprecation.silence():
                meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
        except Exception as error:
            # A damaged folder fails in the parser, the importer or the restore op.
            raise TfexportError(f"TensorFlow cannot load {folder}: {brief(error)}") from error
        # They are copied, so that the large message that they are part of can be freed.
        self.signatures = {name: copy.deepcopy(s) for name, s in meta_graph.signature_def.items()}

    def call(
        self,
        signature: str,
        tensors: Tensors,
        outputs: Sequence[str] = (),
        timeout: float | None = None,
    ) -> Tensors:
        """Runs a signature on `tensors`, and returns the named `outputs`, or by default all.

        An export's inputs and outputs are `[rows, ...]`. A failure raises `ServerError`, with the
        code that TF-Serving would give.
        """
        definition = self.signatures[signature]
        names = list(outputs or definition.outputs)
        feeds = {
            self._graph_tensor(definition.inputs[name]): array for name, array in tensors.items()
        }
        fetches = [self._graph_tensor(definition.outputs[name]) for name in names]
        timeout_ms = 0 if timeout is None else max(int(timeout * 1000), 1)
        options = tf.compat.v1.RunOptions(timeout_in_ms=timeout_ms).SerializeToString()
        # `Session.run` would cast the feeds and check their shapes. TF-Serving does neither.
        try:
            with c_api_util.tf_buffer(options) as buffer:
                results = self._session._call_tf_sessionrun(buffer, feeds, fetches, [], None)
        except tf.errors.OpError as error:
            raise ServerError(error_codes_pb2.Code.Name(error.error_code), error.message) from error
        except UnicodeDecodeError as error:
            # An op's message may quote any bytes, and TensorFlow then loses its code.
            raise ServerError("UNKNOWN", error.object.decode(errors="backslashreplace")) from error
        return {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in zip(names, results, strict=True)
        }

    def _graph_tensor(self, info: Any) -> Any:
        """Returns the C API's handle of the tensor that a `TensorInfo` names."""
        if ":" not in info.name:
            message = "This signature has a tensor that is ragged, sparse or only an op."
            raise ServerError("INVALID_ARGUMENT", message)
        name = info.name
        if name not in self._graph_tensors:
            self._graph_tensors[name] = self._session.graph.get_tensor_by_name(name)._as_tf_output()
        return self._graph_tensors[name]

    def warm_up(self) -> None:
        """Replays the model's warm-up requests, if it has any."""
        path = self._folder / WARMUP_FILE
        if not path.exists():
            return
        try:
            with deprecation.silence():
                records = tf.compat.v1.io.tf_record_iterator(str(path))
            # Preparing a signature takes one core.
            with ThreadPoolExecutor(_WARM_UP_THREADS) as pool:
                list(pool.map(self._replay, records))
        except Exception as error:
            raise TfexportError(f"Warming up {self._folder} failed: {brief(error)}") from error

    def _replay(self, record: bytes) -> None:
        request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
        tensors = {name: to_array(proto) for name, proto in request.inputs.items()}
        self.call(request.model_spec.signature_name or "serving_default", tensors)
