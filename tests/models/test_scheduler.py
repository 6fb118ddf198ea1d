"""Tests which rows the scheduler runs in each round."""

import pytest
import tensorflow as tf

from tfexport.models.decoding import rules
from tfexport.models.decoding.output_processor import GenerationState
from tfexport.models.decoding.prefill import rows_that_fit
from tfexport.models.decoding.sampling import SamplingParams
from tfexport.models.decoding.scheduler import Scheduler

SAMPLING_DTYPES = "float32", "int32", "float32", "float32", "int32"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Returns the scheduler's clock, which stands still unless a test moves it."""
    now = tf.Variable(0, dtype=tf.float64)
    monkeypatch.setattr(tf, "timestamp", now.read_value)
    return now


class FakeStepper:
    """Adds 20 tokens to each row in a round. `rounds` lists each round's rows by `max_length`."""

    runs_ahead = True
    rows_that_fit = staticmethod(rows_that_fit)
    max_request_tokens = 10**6

    def __init__(self, max_batch_tokens=10**6):
        self.max_batch_tokens = max_batch_tokens
        self.rounds = []
        self.fails = False

    def empty_cache(self):
        return (tf.zeros([0]),)

    def is_worth_keeping(self, cache):
        return False

    def __call__(self, rows, encoder_rows, seq_ids, cache):
        if self.fails:
            raise MemoryError
        self.rounds.append(rows.max_length.numpy().tolist())
        length = tf.minimum(rows.length + 20, rows.max_length)
        return rows._replace(length=length), (tf.zeros([9]),)


def request(*max_lengths):
    """Returns a row with a prompt of one token for each of `max_lengths`."""
    rows = len(max_lengths)
    ones = tf.ones(rows, tf.int32)
    return GenerationState(
        index=tf.range(rows),
        ids=ones[:, None],
        length=ones,
        max_length=tf.constant(max_lengths),
        output_bytes=tf.fill([rows], ""),
        stop=tf.fill([rows], ""),
        stopped=tf.zeros(rows, tf.bool),
        sampling=SamplingParams(
            *(tf.cast(ones, dtype) for dtype in SAMPLING_DTYPES), rules.pack(tf.size(ones), {}, {})
        ),
    )


def hang_up(scheduler, rows, rounds=1):
    """Plays a caller whose deadline passes after so many rounds."""
    queue = scheduler._queue

    def expiring_queue(*arguments):
        nonlocal rounds
        if rounds == 0:
            raise TimeoutError
        rounds -= 1
        return queue(*arguments)

    scheduler._queue = expiring_queue
    with pytest.raises(TimeoutError):
        scheduler.generate(rows, None)
    scheduler._queue = queue


def test_the_rows_of_a_caller_who_has_gone_run_for_three_more_rounds():
    stepper = FakeStepper()
    scheduler = Scheduler(stepper)
    hang_up(scheduler, request(9999))
    assert scheduler.generate(request(101), None).length.numpy().tolist() == [101]
    assert stepper.rounds == [[9999], *[[9999, 101]] * 3, [101], [101]]
    assert not any(tf.size(variable) for variable in scheduler.variables[:-2])


def test_a_long_row_is_preempted_when_the_cache_is_full():
    stepper = FakeStepper(max_batch_tokens=60)
    scheduler = Scheduler(stepper)
    hang_up(scheduler, request(9999), rounds=3)
    scheduler.generate(request(5), None)
    # Its time slice of 64 tokens ends in its fourth round.
    assert stepper.rounds == [[9999]] * 4 + [[5]]


def test_rows_that_do_not_fit_together_all_finish():
    scheduler = Scheduler(FakeStepper(max_batch_tokens=300))
    max_lengths = [150, 30, 200, 2, 90]
    assert scheduler.generate(request(*max_lengths), None).length.numpy().tolist() == max_lengths


def test_a_round_that_fails_leaves_nothing_behind():
    stepper = FakeStepper()
    scheduler = Scheduler(stepper)
    hang_up(scheduler, request(9999))
    stepper.fails = True
    with pytest.raises(MemoryError):
        scheduler.generate(request(7), None)
    stepper.fails = False
    scheduler.generate(request(8), None)
    assert stepper.rounds == [[9999], [8]]


@pytest.mark.parametrize(
    ("idle_seconds", "counts", "rows"), [(0, [1, 2], [9999, 9999, 30]), (1, [0, 1], [30])]
)
def test_requests_count_as_under_way_until_the_queue_has_stood_idle(
    clock, idle_seconds, counts, rows
):
    stepper = FakeStepper()
    scheduler = Scheduler(stepper)
    reported = []
    hang_up(scheduler, request(9999, 9999))
    clock.assign_add(idle_seconds)
    queue = scheduler._queue

    def recording_queue(requested, is_first, weight, under_way):
        reported.append(int(under_way))
        return queue(requested, is_first, weight, under_way)

    scheduler._queue = recording_queue
    scheduler.generate(request(30), None)
    assert (reported, stepper.rounds[1]) == (counts, rows)
