"""Finds out which of KerasHub's tokenizations a model is given in `fit()` and `predict()`."""

from typing import Any

import numpy as np
import tensorflow as tf
from keras_hub.src.utils.pipeline_model import PipelineModel

from tfexport.format.options import Match


class _Traced(Exception):
    """The probe was asked to preprocess inside a graph."""


class _Probe(PipelineModel):
    """This stands in for a task, and notes how KerasHub preprocesses its texts."""

    def __init__(self, task: Any | None) -> None:
        super().__init__()
        self._preprocess = task.preprocess_samples if task else lambda _: np.zeros((1, 1))
        self.was_traced = False

    def preprocess_samples(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Returns the task's features for the texts `x`, or raises `_Traced` inside a graph."""
        if not tf.executing_eagerly():
            self.was_traced = True
            raise _Traced
        return self._preprocess(x)

    def call(self, features: Any) -> tf.Tensor:
        """Returns zeros `[1, 1]`, since only the preprocessing matters."""
        return tf.zeros((1, 1))


def training_match(task: Any | None = None) -> Match:
    """Asks the installed KerasHub which ids it feeds `task`, or any task, for a list of texts.

    It maps the preprocessor under `tf.data`, unless `grain` is installed and can carry what the
    preprocessor gives. Then it calls the layer from Python.
    """
    # Making a `PipelineModel` takes `Functional` out of that class's bases, and so of every task's.
    bases = PipelineModel.__bases__
    probe = _Probe(task)
    try:
        probe.predict(["a"], verbose=0)
    except Exception:
        # AutoGraph gives `_Traced` another type. Where KerasHub cannot run a preprocessor in
        # Python, it falls back to `tf.data`, which ends here too.
        if not probe.was_traced:
            raise
    finally:
        PipelineModel.__bases__ = bases
    return "tf-data" if probe.was_traced else "preset"
