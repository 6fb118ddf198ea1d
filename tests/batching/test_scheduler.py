"""Whose rows get each turn. The model counts its turns, and adds 20 tokens in each."""

import pytest
import tensorflow as tf

from tfexport.generation.rows import GenerationState
from tfexport.generation.sampling import Sampling
from tfexport.generation.scheduler import Scheduler

KINDS = "float32", "int32", "float32", "float32", "int32"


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
    assert not any(tf.size(variable) for variable in scheduler.variables[:-1])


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


def test_the_queue_is_told_how_many_requests_are_under_way():
    scheduler, told = Scheduler(Counter(), False), []
    hang_up(scheduler, request(9999, 9999))
    queue = scheduler._queue
    scheduler._queue = lambda *given: (told.append((bool(given[1]), int(given[3]))), queue(*given))[
        1
    ]
    scheduler.generate(request(30), None)
    assert told == [(True, 1), (False, 2)]
