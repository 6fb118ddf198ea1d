"""Sets up the threads behind `BatchFunction`, and limits how many requests may wait for them."""

import uuid
from collections.abc import Sequence

import tensorflow as tf

from tfexport.ops.noinline import ConcreteFunction
from tfexport.ops.resources import cpu_variable

# New requests are refused once this many wait.
MAX_WAITING = 128
# `BatchFunction`'s own limit is set out of reach, since it would also refuse requests in flight.
_MAX_ENQUEUED_BATCHES = 2**12


class BatchThread:
    """Runs the batches of all its queues, one at a time. Long rows have a second thread."""

    def __init__(
        self,
        slice_rows: int = 64,
        batch_requests: int = 32,
        max_waiting: int = MAX_WAITING,
    ) -> None:
        """Sets the size of a batch.

        Each request is padded to `slice_rows` rows, so that a batch holds at most `batch_requests`
        requests.
        """
        self.slice_rows = slice_rows
        self.batch_requests = batch_requests
        self._max_waiting = max_waiting
        # Two exports in one process must not share a batch.
        self.name = f"tfexport_{uuid.uuid4().hex}"
        with tf.init_scope():
            # This counts the requests that have joined a queue and whose batch has not started.
            self.waiting = cpu_variable(tf.constant(0))

    def join(
        self,
        queue: str,
        function: ConcreteFunction,
        inputs: Sequence[tf.Tensor],
        captured: Sequence[tf.Tensor],
        is_long: bool,
    ) -> list[tf.Tensor]:
        """Adds `inputs` to the next batch of `queue`, and returns their rows of its outputs.

        Each input and output is `[rows, ...]`. A batch runs as soon as the thread is free, so a
        lone request does not wait for others.
        """
        return tf.raw_ops.BatchFunction(
            in_tensors=inputs,
            captured_tensors=captured,
            f=function,
            Tout=[output.dtype for output in function.outputs],
            num_batch_threads=1,
            max_batch_size=self.slice_rows * self.batch_requests,
            batch_timeout_micros=0,
            max_enqueued_batches=_MAX_ENQUEUED_BATCHES,
            shared_name=f"{self.name}_long" if is_long else self.name,
            batching_queue=queue,
        )

    def admit(self, is_first: tf.Tensor, in_flight: tf.Tensor | int) -> tf.Tensor:
        """Fails a new request with UNAVAILABLE when too many wait or are `in_flight`.

        Both arguments are scalars, and a request is new if `is_first`. The result, `[2]`, serves
        only as a control dependency. Only a batch can find out that requests in flight have gone,
        so an empty queue admits every request.
        """
        waiting = self.waiting.read_value()
        is_full = (waiting > 0) & (tf.maximum(waiting, in_flight) >= self._max_waiting)
        # With constant rows, a server would run the op as it loads, and log its error.
        rows = tf.stack([waiting, waiting])
        return tf.cond(is_first & is_full, lambda: _unavailable(rows), lambda: rows)


def _unavailable(rows: tf.Tensor) -> tf.Tensor:
    """Raises UNAVAILABLE by offering two `rows`, `[2]`, to a queue that has room for one.

    No op raises an error of the caller's choice.
    """
    identity = tf.function(lambda rows: rows, autograph=False)
    return tf.raw_ops.BatchFunction(
        in_tensors=[rows],
        captured_tensors=[],
        f=identity.get_concrete_function(tf.TensorSpec([None], rows.dtype)),
        Tout=[rows.dtype],
        num_batch_threads=1,
        max_batch_size=2,
        batch_timeout_micros=0,
        max_enqueued_batches=1,
        allowed_batch_sizes=[1],
        enable_large_batch_splitting=True,
        shared_name="tfexport_overloaded",
        name="overloaded",
    )[0]
