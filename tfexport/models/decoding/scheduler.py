"""Continuous batching: the rows of all requests step together, and join or leave between turns.

A request asks for turn after turn, each time sending its rows as it last saw them. Between turns
the graph holds every caller's rows and the KV cache. That only saves work: whatever is lost is
computed again from what its request sends.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfexport.models.decoding.prefill import rows_that_fit
from tfexport.models.decoding.rows import GenerationState
from tfexport.models.decoding.sampling import Sampling
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import (
    concat_rows,
    descending,
    index_in,
    packed,
    slice_rows,
    take_rows,
    unpacked,
)
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.batching.thread import MOST_WAITING, BatchThread
from tfexport.ops.ragged import assign, positions, to_dense
from tfexport.ops.resources import cpu_variable
from tfexport.tokenizer.framing import TokenRows

_MOST_ROWS = 128
# A caller that still waits asks again within two turns.
_MOST_UNASKED_TURNS = 3
# Callers that still wait ask again at once. After this long with no turn, all of them have gone.
_IDLE_SECONDS = 0.25
# A row gives way to waiting ones after this many tokens. A longer row gets more, since it costs
# more to prefill again.
_SHORTEST_STAY, _LONGEST_STAY = 64, 256
# The room that a row is given beyond its present length.
CACHE_GROWTH = 48


class Tickets(NamedTuple):
    """Random names, for each row and for its request."""

    row: tf.Tensor
    request: tf.Tensor


class Stepper(Protocol):
    """A model that takes rows some way further."""

    # Rows times the longest of them: for all requests together, and for one.
    tokens: int
    request_tokens: int
    # Whether turns are short enough to spend on rows that no one in the batch has asked for.
    runs_ahead: bool

    def empty_cache(self) -> Any:
        """What it keeps between turns, as a nest of tensors."""

    def is_worth_keeping(self, cache: Any, /) -> tf.Tensor:
        """Whether the cache stays when no row runs, for later rows that start alike."""

    def __call__(
        self, rows: GenerationState, source: TokenRows, tickets: Tickets, cache: Any, /
    ) -> tuple[GenerationState, Any]:
        """All `rows` are running, and their `index` counts from 0."""


class _Rows(NamedTuple):
    tickets: Tickets
    # The encoder's ids and `state.ids` are packed.
    source: tf.Tensor
    state: GenerationState
    unasked_turns: tf.Tensor
    # The length up to which it keeps its place in the cache, or 0 if it has none.
    stay: tf.Tensor

    @property
    def ticket(self) -> tf.Tensor:
        return self.tickets.row

    @property
    def tokens(self) -> tf.Tensor:
        return self.state.length + CACHE_GROWTH + tf.strings.length(self.source) // tf.int32.size


def _no_rows() -> _Rows:
    dtypes = tf.int32, tf.int64, tf.float32, tf.string, tf.bool
    ints, tickets, floats, strings, flags = (tf.zeros([0], dtype) for dtype in dtypes)
    sampling = Sampling(floats, ints, floats, floats, ints)
    state = GenerationState(ints, strings, ints, ints, strings, strings, flags, sampling)
    return _Rows(Tickets(tickets, tickets), strings, state, ints, ints)


def _requests_of(rows: _Rows) -> tf.Tensor:
    return tf.unique(rows.tickets.request).y


def _packed(rows: GenerationState) -> GenerationState:
    tokens = TokenRows.from_padded(rows.ids, rows.length)
    return rows._replace(ids=packed(tokens.ids, tokens.splits))


def _padded(rows: GenerationState) -> GenerationState:
    width = tf.maximum(tf.reduce_max(rows.limit), 0)
    return rows._replace(ids=to_dense(*unpacked(rows.ids, tf.int32), width))


def _variable(value: tf.Tensor) -> tf.Variable:
    shape = [None] * value.shape.rank
    if value.shape.rank > 2:
        return tf.Variable(value, trainable=False, shape=shape, name="kv_cache")
    return cpu_variable(value, shape)


class Scheduler:
    def __init__(self, stepper: Stepper, optimize: bool) -> None:
        self._stepper = stepper
        thread = BatchThread(optimize, batch_requests=4 * MOST_WAITING)
        self._queue, self._thread = BatchQueue(thread, "generate", self._turn), thread
        with tf.init_scope():
            self._held = tf.nest.map_structure(_variable, self._nothing())
            self._requests = _variable(tf.constant(0))
            # When the last turn ended, or infinity while one runs.
            self._idle_since = _variable(tf.constant(0, tf.float64))
        self.variables = [*tf.nest.flatten(self._held), self._requests, self._idle_since]

    def _is_idle(self) -> tf.Tensor:
        return tf.timestamp() - self._idle_since.read_value() > _IDLE_SECONDS

    def _nothing(self) -> tuple[_Rows, Any]:
        return _no_rows(), self._stepper.empty_cache()

    def generate(self, rows: GenerationState, source: TokenRows | None) -> GenerationState:
        """Runs one request's rows until each stops or reaches its limit."""
        # The raw op, because `tf.random` would bake in the exporting process's global seed.
        tickets = tf.raw_ops.RandomUniformInt(
            shape=[tf.size(rows.length) + 1],
            minval=tf.constant(0, tf.int64),
            maxval=tf.constant(tf.int64.max, tf.int64),
        )
        zeros = tf.zeros_like(rows.length)
        sources = packed(source.ids, source.splits) if source else tf.zeros_like(rows.stop)
        tickets = Tickets(tickets[1:], tf.fill(tf.shape(zeros), tickets[0]))
        own = _Rows(tickets, sources, _packed(rows), zeros, zeros)
        order = descending(own.tokens)

        def next_turn(is_first: tf.Tensor, state: GenerationState) -> tuple[Any, GenerationState]:
            running = tf.gather(order, positions(tf.gather(state.running, order)))
            asked = take_rows(own._replace(state=state), running[: self._thread.slice_rows])
            count = rows_that_fit(asked.tokens, self._stepper.request_tokens)
            asked = slice_rows(asked, 0, count)
            under_way = tf.where(self._is_idle(), 0, self._requests.read_value())
            return False, state.put(self._queue(asked, is_first, 1, under_way))

        more = lambda is_first, state: is_first | tf.reduce_any(state.running)  # noqa: E731
        return _padded(loop(more, next_turn, True, own.state)[1])

    def _turn(self, asked: _Rows) -> GenerationState:
        table, cache = tf.nest.map_structure(lambda held: held.read_value(), self._held)
        # If this turn fails, the next must not find the rows that made it fail.
        self._hold(self._nothing())
        # A caller that was only slow loses no more than work.
        is_present = ~self._is_idle() | (index_in(table.tickets.request, _requests_of(asked)) >= 0)
        table = take_rows(table, positions(is_present))
        is_new = index_in(asked.ticket, table.ticket) < 0
        table = concat_rows(table, take_rows(asked, positions(is_new)))
        at = index_in(asked.ticket, table.ticket)
        table = table._replace(unasked_turns=assign(table.unasked_turns, at, 0))
        self._count_requests(table, idle_since=lambda: tf.constant(math.inf, tf.float64))
        # A row that ended in another batch's turn goes back at once.
        table, cache = tf.cond(
            tf.reduce_all(tf.gather(table.state.running, at)),
            lambda: self._advance(table, cache),
            lambda: (table, cache),
        )
        at = index_in(asked.ticket, table.ticket)
        running = table.state.running
        left = take_rows(table, positions(running | (index_in(table.ticket, asked.ticket) < 0)))
        stays = tf.reduce_any(running) | self._stepper.is_worth_keeping(cache)
        cache = tf.cond(stays, lambda: cache, self._stepper.empty_cache)
        self._hold((left, cache))
        self._count_requests(left, idle_since=tf.timestamp)
        return table.state.take(at)

    def _count_requests(self, table: _Rows, idle_since: Callable[[], tf.Tensor]) -> None:
        count = tf.size(_requests_of(table))
        self._requests.assign(count, read_value=False)
        with tf.control_dependencies([count]):
            self._idle_since.assign(idle_since(), read_value=False)

    def _hold(self, values: tuple[_Rows, Any]) -> None:
        flat = tf.nest.flatten(values)
        with tf.control_dependencies(flat):
            for variable, value in zip(tf.nest.flatten(self._held), flat, strict=True):
                variable.assign(value, read_value=False)

    def _advance(self, table: _Rows, cache: Any) -> tuple[_Rows, Any]:
        """Those within their stay go first, then those that wait, then those past their stay."""
        stepper, is_present = self._stepper, table.unasked_turns <= _MOST_UNASKED_TURNS
        is_due = is_present if stepper.runs_ahead else tf.equal(table.unasked_turns, 0)
        is_due &= table.state.running
        claim = tf.where(table.stay > 0, tf.where(table.state.length < table.stay, 4, 2), 3)
        claim = tf.where(is_due, claim, tf.cast(is_present, tf.int32))
        present, due = (tf.reduce_sum(tf.cast(mask, tf.int32)) for mask in (is_present, is_due))
        table = take_rows(table, descending(claim)[:present])
        count = rows_that_fit(table.tokens[: tf.minimum(due, _MOST_ROWS)], stepper.tokens)
        chosen, others = slice_rows(table, 0, count), slice_rows(table, count, None)

        def step() -> tuple[GenerationState, Any]:
            ids, splits = unpacked(chosen.source, tf.int32)
            rows = _padded(chosen.state)._replace(index=tf.range(count))
            source = TokenRows(ids, tf.zeros_like(ids), splits)
            rows, after = stepper(rows, source, chosen.tickets, cache)
            return _packed(rows)._replace(index=chosen.state.index), after

        state, cache = tf.cond(count > 0, step, lambda: (chosen.state, cache))
        length = chosen.state.length
        stay = length + tf.clip_by_value(length // 8, _SHORTEST_STAY, _LONGEST_STAY)
        table = concat_rows(
            chosen._replace(state=state, stay=tf.where(chosen.stay > 0, chosen.stay, stay)),
            others._replace(stay=tf.zeros_like(others.stay)),
        )
        return table._replace(unasked_turns=table.unasked_turns + 1), cache
