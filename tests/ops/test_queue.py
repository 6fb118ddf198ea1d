"""The queue in a `Session`, before a function that waits for the test's word."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tensorflow as tf

from tests.support.commands import until
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.batching.shared_function import SharedFunction
from tfexport.ops.batching.thread import BatchThread
from tfexport.ops.resources import ARRAY_NAME_PREFIX


@pytest.fixture(params=["inline", "shared"])
def line(request):
    """Two requests make a batch, and four may wait. Each row learns its batch's size."""
    with tf.Graph().as_default() as graph:
        started, allowed = (tf.queue.FIFOQueue(99, tf.int32, []) for _ in range(2))
        # As weights on a GPU are, beside a tokenizer's arrays.
        with tf.device("CPU:1"):
            weight = tf.Variable(10)
        with tf.device("CPU:0"):
            array = tf.Variable(1, name=ARRAY_NAME_PREFIX)

        def work(values):
            with tf.control_dependencies([started.enqueue(tf.size(values))]):
                go = allowed.dequeue()
            return values * weight * array, tf.fill(tf.shape(values), tf.size(values) + go)

        thread = BatchThread(slice_rows=4, batch_requests=2, max_waiting=4)
        shared = SharedFunction() if request.param == "shared" else None
        queue = BatchQueue(thread, "work", work, shared)
        inputs = tf.compat.v1.placeholder(tf.int32, [None])
        is_first = tf.compat.v1.placeholder(tf.bool, [])
        in_flight = tf.compat.v1.placeholder_with_default(0, [])
        single_slice = tf.function(lambda *x: queue(*x), autograph=False)(
            inputs, is_first, 1, in_flight
        )
        slicing = BatchQueue(thread, "work", work)
        sliced = tf.function(lambda x: slicing.in_slices(x, x, 10), autograph=False)(inputs)
        wait, allow = started.dequeue(), allowed.enqueue_many([[0] * 20])
        config = tf.compat.v1.ConfigProto(device_count={"CPU": 2}, operation_timeout_in_ms=60_000)
        session = tf.compat.v1.Session(graph=graph, config=config)
        session.run([weight.initializer, array.initializer, thread.waiting.initializer])

    def ask(values, first=True, milliseconds=0, others=0):
        options = tf.compat.v1.RunOptions(timeout_in_ms=milliseconds)
        feeds = {inputs: values, is_first: first, in_flight: others}
        return [x.tolist() for x in session.run(single_slice, feeds, options)]

    with session, ThreadPoolExecutor(12) as pool:
        running = pool.submit(ask, [1])
        session.run(wait)

        def send(*args, **kwargs):
            """Returns once the request waits, or has failed."""
            before, sent = session.run(thread.waiting), pool.submit(ask, *args, **kwargs)
            until(lambda: sent.done() or session.run(thread.waiting) > before)
            return sent

        yield SimpleNamespace(
            send=send,
            allow=lambda: session.run(allow),
            in_slices=lambda values: session.run(sliced, {inputs: values}),
            has_started=lambda: session.run(wait),
            submit=pool.submit,
        )
        session.run(allow)
        assert running.result() == [[10], [1]]


def test_waiting_requests_share_batches_and_only_newcomers_are_refused(line):
    waiting = [line.send([number] * 2) for number in range(4)]
    with pytest.raises(tf.errors.UnavailableError, match="batch scheduling queue"):
        line.send([9]).result()
    waiting += [line.send([number] * 2, first=False) for number in (4, 5)]
    line.allow()
    assert [sent.result() for sent in waiting] == [[[10 * n] * 2, [4, 4]] for n in range(6)]
    assert line.send([9]).result() == [[90], [1]]


def test_requests_in_flight_count_unless_the_queue_is_empty(line):
    first = line.send([2], others=99)
    with pytest.raises(tf.errors.UnavailableError):
        line.send([3], others=99).result()
    line.allow()
    assert first.result() == [[20], [1]]


def test_a_deadline_fails_only_its_own_request(line):
    """TensorFlow's op alone would fail the whole batch for the request that joined it last."""
    patient = line.send([2])
    hasty = line.send([3], milliseconds=300)
    time.sleep(0.6)
    line.allow()
    assert patient.result()[0] == [20]
    with pytest.raises(tf.errors.DeadlineExceededError):
        hasty.result()


def test_a_request_goes_in_slices_with_its_largest_rows_first(line):
    line.allow()
    order, (values, batch_sizes) = line.in_slices([1, 0, 30, 6, 1, 4, 1, 1, 1])
    assert order.tolist() == [2, 3, 5, 0, 4, 6, 7, 8]
    assert values.tolist() == [300, 60, 40, 10, 10, 10, 10, 10]
    assert batch_sizes.tolist() == [1, 2, 2, 4, 4, 4, 4, 1]
    assert line.in_slices([0])[1][0].shape == (0,)


def test_a_long_row_runs_beside_the_others(line):
    long = line.submit(line.in_slices, [30])
    # The fixture's own request still holds the first thread.
    assert line.has_started() == 1
    line.allow()
    assert long.result()[1][0].tolist() == [300]
