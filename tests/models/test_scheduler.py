"""Whose rows get each turn. The model counts its turns, and adds 20 tokens in each."""

import pytest
import tensorflow as tf

from tfexport.models.decoding.rows import GenerationState
from tfexport.models.decoding.sampling import Sampling
from tfexport.models.decoding.scheduler import Scheduler

KINDS = "float32", "int32", "float32", "float32", "int32"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still, unless a test moves it."""
    now = tf.Variable(0, dtype=tf.float64)
    monkeypatch.setattr(tf, "timestamp", now.read_value)
    return now


class Counter:
    runs_ahead, request_tokens = True, 10**6

    def __init__(self, tokens=10**6):
        self.tokens, self.turns, self.fails = tokens, [], False

    def empty_cache(self):
        return (tf.zeros([0]),)

    def is_worth_keeping(self, cache):
        return False

    def __call__(self, rows, source, tickets, cache):
        if self.fails:
            raise MemoryError
        self.turns.append(rows.limit.numpy().tolist())
        return rows._replace(length=tf.minimum(rows.length + 20, rows.limit)), (tf.zeros([9]),)


def request(*limits):
    ones, text = tf.ones(len(limits), tf.int32), tf.fill([len(limits)], "")
    sampling = Sampling(*(tf.cast(ones, kind) for kind in KINDS))
    index, ids = tf.range(len(limits)), ones[:, None]
    return GenerationState(index, ids, ones, tf.constant(limits), text, text, ones < 0, sampling)


def hang_up(scheduler, rows, turns=1):
    """A caller whose deadline passes after so many turns."""
    queue, left = scheduler._queue, iter(range(turns))
    scheduler._queue = lambda *given: (next(left), queue(*given))[1]
    with pytest.raises(StopIteration):
        scheduler.generate(rows, None)
    scheduler._queue = queue


def test_the_rows_of_a_caller_who_has_gone_run_for_three_more_turns():
    scheduler = Scheduler(model := Counter(), False)
    hang_up(scheduler, request(9999))
    assert scheduler.generate(request(101), None).length.numpy().tolist() == [101]
    assert model.turns == [[9999], *[[9999, 101]] * 3, [101], [101]]
    assert not any(tf.size(variable) for variable in scheduler.variables[:-2])


def test_a_long_row_gives_way_when_the_cache_is_full():
    scheduler = Scheduler(model := Counter(tokens=60), False)
    hang_up(scheduler, request(9999), turns=3)
    scheduler.generate(request(5), None)
    # Its stay of 64 tokens ends in its fourth turn.
    assert model.turns == [[9999]] * 4 + [[5]]


def test_rows_that_do_not_fit_together_all_finish():
    scheduler = Scheduler(Counter(tokens=300), False)
    limits = [150, 30, 200, 2, 90]
    assert scheduler.generate(request(*limits), None).length.numpy().tolist() == limits


def test_a_turn_that_fails_leaves_nothing_behind():
    scheduler = Scheduler(model := Counter(), False)
    hang_up(scheduler, request(9999))
    model.fails = True
    with pytest.raises(MemoryError):
        scheduler.generate(request(7), None)
    model.fails = False
    scheduler.generate(request(8), None)
    assert model.turns == [[9999], [8]]


@pytest.mark.parametrize(
    ("idle_seconds", "counts", "rows"), [(0, [1, 2], [9999, 9999, 30]), (1, [0, 1], [30])]
)
def test_requests_count_as_under_way_until_the_queue_has_stood_idle(
    clock, idle_seconds, counts, rows
):
    scheduler, told = Scheduler(model := Counter(), False), []
    hang_up(scheduler, request(9999, 9999))
    clock.assign_add(idle_seconds)
    queue = scheduler._queue

    def telling(asked, is_first, weight, under_way):
        told.append(int(under_way))
        return queue(asked, is_first, weight, under_way)

    scheduler._queue = telling
    scheduler.generate(request(30), None)
    assert (told, model.turns[1]) == (counts, rows)
