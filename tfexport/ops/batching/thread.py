"""The threads behind `BatchFunction`, and how many requests may wait for them."""

import uuid
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfexport.ops.resources import cpu_variable

MOST_WAITING = 128
# Out of reach, since it would also refuse the requests that are under way.
_WAITING_BATCHES = 2**12


class BatchThread:
    """Runs the batches of all its queues, one at a time, in turns. Long rows have a second one."""

    def __init__(self, optimize: bool, slice_rows: int = 64, batch_requests: int = 32) -> None:
        """The graph optimizer speeds up Keras's graphs, and only makes ours slower to load.

        Each request takes `slice_rows` places in a batch, so that a batch is bounded in requests.
        """
        self.optimize, self.slice_rows, self.batch_requests = optimize, slice_rows, batch_requests
        # Two exports in one process must not share a batch.
        self.name = f"tfexport_{uuid.uuid4().hex}"
        with tf.init_scope():
            self.waiting = cpu_variable(tf.constant(0))

    def join(
        self,
        queue: str,
        function: Any,
        inputs: Sequence[tf.Tensor],
        captured: Sequence[tf.Tensor],
        is_long: bool,
    ) -> list[tf.Tensor]:
        """A batch runs as soon as the thread is free, so a lone request waits for no company."""
        return tf.raw_ops.BatchFunction(
            in_tensors=inputs,
            captured_tensors=captured,
            f=function,
            Tout=[output.dtype for output in function.outputs],
            num_batch_threads=1,
            max_batch_size=self.slice_rows * self.batch_requests,
            batch_timeout_micros=0,
            max_enqueued_batches=_WAITING_BATCHES,
            shared_name=f"{self.name}_long" if is_long else self.name,
            batching_queue=queue,
        )

    def admit(self, is_first: tf.Tensor, under_way: tf.Tensor | int) -> tf.Tensor:
        """Fails a new request with UNAVAILABLE when too many wait, or are `under_way`.

        Only a batch can find out that those under way have gone, so an empty queue admits anyone.
        """
        waiting = self.waiting.read_value()
        is_full = (waiting > 0) & (tf.maximum(waiting, under_way) >= MOST_WAITING)
        # With constant rows, a server would run the op as it loads, and log its error.
        rows = tf.stack([waiting, waiting])
        return tf.cond(is_first & is_full, lambda: _unavailable(rows), lambda: rows)


def _unavailable(rows: tf.Tensor) -> tf.Tensor:
    """No op raises a chosen error. This one offers two rows to a queue that has room for one."""
    same = tf.function(lambda rows: rows, autograph=False)
    return tf.raw_ops.BatchFunction(
        in_tensors=[rows],
        captured_tensors=[],
        f=same.get_concrete_function(tf.TensorSpec([None], rows.dtype)),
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
