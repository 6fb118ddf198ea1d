"""Has PyTorch capture a model, lowers that, and keeps it only as far as it agrees with PyTorch."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf

from tfexport.errors import UnsupportedError, VerificationError, brief
from tfexport.models.pytorch.aten import LOWERINGS
from tfexport.models.pytorch.checking import Ask, Checker, GeneratorChecker, Limit, RowMaker
from tfexport.models.pytorch.lowered_model import LoweredModel
from tfexport.models.pytorch.lowering import missing_ops
from tfexport.models.pytorch.program import (
    GROUP_TOKENS,
    Capture,
    ModelFacts,
    Stepping,
    Task,
    TensorType,
)
from tfexport.models.pytorch.stepper import Batching, max_batch_tokens
from tfexport.ops.buffers import aligned_array, shared_tensor
from tfexport.progress import step

# A model that agrees with PyTorch only on shorter rows than this is refused.
_MIN_WINDOW = 32
# These lengths are always checked. The last is more than one chunk of a prompt.
_USUAL_LENGTHS = (9, 67, 300)
# So is a row that fills the window, or passes a sliding window, if it is no longer than this.
_LONGEST_USUAL = 1030
# The scheduler runs at most this many rows together.
_MAX_ROWS = 128
# A weight comes from PyTorch's process in parts of about this many values.
_PART_VALUES = 2**22
# Each way to capture a model is a stepping, and whether it takes batches. The fastest is first.
_ENCODER_WAYS: tuple[tuple[Stepping, bool], ...] = (("chunks", True), ("chunks", False))
_GENERATOR_WAYS: tuple[tuple[Stepping, bool], ...] = (
    ("chunks", True),
    ("tokens", True),
    ("no_cache", True),
)
_NO_FIX = "Use --tokenizer-only to export the tokenizer alone."


class Traced(NamedTuple):
    """Holds a lowered model, with the rows that it has been shown to take."""

    model: LoweredModel
    limit: Limit
    batching: Batching


class _Unusable(Exception):
    """One way to capture the model has failed. The message is a clause that says why."""


@dataclass
class Tracer:
    """Traces the model that a `Worker` has opened."""

    ask: Ask
    task: Task
    facts: ModelFacts
    maker: RowMaker
    window: int
    # The config says that a row is run in another way past each of these lengths.
    thresholds: Sequence[int]
    decoder_start_id: int | None = None

    def __post_init__(self) -> None:
        self._weights: dict[str, tf.Variable] = {}
        self._generates = self.task in ("causal_lm", "seq2seq_lm")

    def trace(self, name: str) -> Traced:
        """Returns the fastest capture that has the whole window, or else the longest window."""
        partial_results, failures = [], []
        for stepping, takes_batches in _GENERATOR_WAYS if self._generates else _ENCODER_WAYS:
            try:
                traced = self._trace(stepping, takes_batches)
            except _Unusable as error:
                failures.append(str(error).rstrip("."))
                continue
            if not traced.limit.cause or traced.limit.is_models_own or not self._generates:
                return traced
            partial_results.append(traced)
        if partial_results:
            return max(partial_results, key=lambda traced: traced.limit.window)
        # The last way asks least of a model, and a missing op is the easiest cause to act on.
        cause = next((text for text in failures if text.startswith("it needs")), failures[-1])
        raise UnsupportedError(f"This {name} cannot be traced, since {cause}.", _NO_FIX)

    def _trace(self, stepping: Stepping, takes_batches: bool) -> Traced:
        step("Capturing the model's graph in PyTorch")
        try:
            capture: Capture = self.ask("capture", stepping, takes_batches, set(LOWERINGS))
        except VerificationError as error:
            raise _Unusable(str(error)) from error
        if missing := sorted(op for program in capture.programs for op in missing_ops(program)):
            raise _Unusable(f"it needs PyTorch's op {missing[0]}, which tfexport lacks")
        names = {self.facts.embeddings}.union(*(x.weight_names() for x in capture.programs))
        model = LoweredModel(capture, self._variables(names), self.window)
        step("Comparing that graph with PyTorch")
        try:
            return self._checked(model)
        except (ValueError, TypeError, NotImplementedError) as error:
            # A lowering, or TensorFlow's own check of its ops, has refused an op's arguments.
            raise _Unusable(f"TensorFlow cannot follow it: {brief(error)}") from error

    def _checked(self, model: LoweredModel) -> Traced:
        is_seq2seq = self.task == "seq2seq_lm"
        shortest = 1 if is_seq2seq else self.maker.shortest
        max_rows = _MAX_ROWS if self._generates else GROUP_TOKENS
        batches, window = self.ask(
            "batches_to_check",
            shortest,
            self.window,
            max_rows if model.capture.takes_batches else 1,
        )
        usual = [*_USUAL_LENGTHS, *(x + x // 4 + 8 for x in self.thresholds), window]
        longest = _USUAL_LENGTHS[1] if model.chunk_tokens == 1 else _LONGEST_USUAL
        batches += [(length, 1) for length in usual if length <= min(window, longest)]
        checker = Checker(model, self.ask, self.maker)
        if self._generates:
            checker = GeneratorChecker(model, self.ask, self.maker, window, self.decoder_start_id)
        limit = checker.limit({length for length, _ in batches}, window)
        if limit.window < min(_MIN_WINDOW, self.window):
            raise _Unusable(limit.cause or "its code takes other branches at almost every length")
        if not limit.cause and window < self.window:
            limit = Limit(window, "its code takes other branches for longer rows")

        several = {(length, max(rows, 2)) for length, rows in batches if length <= limit.window}
        several = {(length, rows) for length, rows in several if length * rows <= GROUP_TOKENS}
        # A row is padded only to a neighbour's length, and two rows share the cache's budget.
        longest_padded = max_batch_tokens(model.capture, self.facts.parameters) // 2
        batching = checker.batching(sorted(several), min(longest_padded, limit.window - 1))
        return Traced(model, limit, batching)

    def _variables(self, names: Collection[str]) -> dict[str, tf.Variable]:
        """Returns a variable for each weight. Those of an earlier capture are used again."""
        types: dict[str, TensorType] = self.ask("weight_types", set(names) - self._weights.keys())
        for name, type_ in sorted(types.items()):
            self._weights[name] = _variable(type_, partial(self.ask, "weight", name))
        return {name: self._weights[name] for name in sorted(names)}


def _variable(type_: TensorType, read: Ask) -> tf.Variable:
    """Reads a weight part by part, so that it is never held twice."""
    dtype = tf.as_dtype(type_.dtype)
    shape = cast(tuple[int, ...], type_.shape)
    array = aligned_array(shape or (1,), dtype.as_numpy_dtype)
    part_rows = max(_PART_VALUES // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, len(array), part_rows):
        array[start : start + part_rows] = read(start, start + part_rows)
    array = array.reshape(shape)
    is_shared = array.dtype == np.float32 and array.size > 1
    return tf.Variable(shared_tensor(array) if is_shared else array, trainable=False)
