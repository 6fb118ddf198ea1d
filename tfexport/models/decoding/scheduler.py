"""Continuous batching: the rows of all requests step together, and join or leave between rounds.

A request asks for round after round, each time sending its rows as it last saw them. In each round
the scheduler picks the rows that run, and a `Stepper` takes them some tokens further. The other
rows wait. When the cache is full, a running row that has used up its time slice is preempted.

Between rounds the graph holds every request's rows and the KV cache. That only saves work: whatever
is lost is computed again from what its request sends.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import tensorflow as tf

from tfexport.models.decoding.output_processor import GenerationState
from tfexport.models.decoding.rules import NUM_COLUMNS
from tfexport.models.decoding.sampling import SamplingParams
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import (
    argsort_descending,
    concat_rows,
    index_in,
    packed,
    slice_rows,
    take_rows,
    unpacked,
)
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.batching.shared_function import SharedFunction
from tfexport.ops.batching.thread import MAX_WAITING, BatchThread
from tfexport.ops.ragged import assign, positions, to_dense
from tfexport.ops.resources import cpu_variable
from tfexport.tokenizer.framing import TokenRows

# What a stepper keeps between rounds, as a nest of tensors.
StepperCache = TypeVar("StepperCache")

# At most this many rows run in one round.
_MAX_NUM_SEQS = 128
# A caller that still waits asks again within two rounds. After more than this many, it has gone.
_MAX_UNREQUESTED_ROUNDS = 3
# Callers that still wait ask again at once. After this long with no round, all of them have gone.
_IDLE_SECONDS = 0.25
# A time slice is how many tokens a row may generate before a waiting row can preempt it. It is an
# eighth of the row's length, within these bounds, since a longer row costs more to prefill again.
_TIME_SLICE_DIVISOR = 8
_MIN_TIME_SLICE = 64
_MAX_TIME_SLICE = 256
# A row is given room in the cache for this many tokens beyond its present length.
CACHE_GROWTH = 48

# Rows get the cache in the order of these priorities, highest first. Below them come the rows that
# cannot run in this round (1), and those whose caller has gone (0).
_PRIORITY_RUNNING = 4
_PRIORITY_WAITING = 3
_PRIORITY_PREEMPTIBLE = 2


class SequenceIds(NamedTuple):
    """Identifies each row and its request from round to round, by random int64s `[rows]`."""

    row: tf.Tensor
    request: tf.Tensor


class Stepper(Protocol[StepperCache]):
    """Runs a model for one round."""

    # These bound the tokens in the cache: of all requests together, and of one.
    max_batch_tokens: int
    max_request_tokens: int
    # Whether rounds are short enough to spend on rows whose request has not asked for this round.
    runs_ahead: bool

    def empty_cache(self) -> StepperCache:
        """Returns what it keeps between rounds, before any row has run."""

    def rows_that_fit(self, tokens: tf.Tensor, budget: int, /) -> tf.Tensor:
        """Returns how many of the first rows, of `tokens` `[rows]`, fit a cache of `budget` tokens.

        The very first row is taken whatever its size.
        """

    def is_worth_keeping(self, cache: StepperCache, /) -> tf.Tensor:
        """Tells whether the cache should be kept for prefix reuse when no row is left to run."""

    def __call__(
        self,
        rows: GenerationState,
        encoder_rows: TokenRows,
        seq_ids: SequenceIds,
        cache: StepperCache,
        /,
    ) -> tuple[GenerationState, StepperCache]:
        """Returns the rows, in the same order and some tokens further, and the new cache.

        All `rows` are unfinished, and their `index` counts from 0. `encoder_rows` have no tokens
        if the model has no encoder.
        """


class _Sequences(NamedTuple):
    """Holds rows with what the scheduler knows of them. Each tensor is `[rows]`."""

    seq_ids: SequenceIds
    # A row's `encoder_ids` and its `state.ids` are each packed into one string.
    encoder_ids: tf.Tensor
    state: GenerationState
    # How many rounds have run since the row's request last asked for one.
    unrequested_rounds: tf.Tensor
    # The length at which a running row's time slice ends, or 0 for a waiting row.
    time_slice_end: tf.Tensor

    def num_reserved_tokens(self) -> tf.Tensor:
        """Returns how many tokens of the cache each row needs in order to run, `[rows]`."""
        num_encoder_tokens = tf.strings.length(self.encoder_ids) // tf.int32.size
        return self.state.length + CACHE_GROWTH + num_encoder_tokens

    def request_ids(self) -> tf.Tensor:
        """Returns the id of each request that has a row here, `[requests]`."""
        return tf.unique(self.seq_ids.request).y

    def index_in(self, others: "_Sequences") -> tf.Tensor:
        """Returns where each row is among `others`, or -1, `[rows]`."""
        return index_in(self.seq_ids.row, others.seq_ids.row)


def _no_sequences() -> _Sequences:
    ints = tf.zeros([0], tf.int32)
    ids = tf.zeros([0], tf.int64)
    floats = tf.zeros([0], tf.float32)
    strings = tf.zeros([0], tf.string)
    state = GenerationState(
        index=ints,
        ids=strings,
        length=ints,
        max_length=ints,
        output_bytes=strings,
        stop=strings,
        stopped=tf.zeros([0], tf.bool),
        sampling=SamplingParams(
            floats, ints, floats, floats, ints, tf.zeros([0, NUM_COLUMNS], tf.string)
        ),
    )
    return _Sequences(SequenceIds(ids, ids), strings, state, ints, ints)


def _new_sequences(rows: GenerationState, encoder_rows: TokenRows | None) -> _Sequences:
    """Returns one request's rows as waiting sequences, with new ids."""
    # The raw op, because `tf.random` would bake in the exporting process's global seed.
    random_ids = tf.raw_ops.RandomUniformInt(
        shape=[tf.size(rows.length) + 1],
        minval=tf.constant(0, tf.int64),
        maxval=tf.constant(tf.int64.max, tf.int64),
    )
    zeros = tf.zeros_like(rows.length)
    seq_ids = SequenceIds(row=random_ids[1:], request=tf.fill(tf.shape(zeros), random_ids[0]))
    if encoder_rows is None:
        encoder_ids = tf.zeros_like(rows.stop)
    else:
        encoder_ids = packed(encoder_rows.ids, encoder_rows.splits)
    return _Sequences(seq_ids, encoder_ids, _pack_ids(rows), zeros, zeros)


def _pack_ids(rows: GenerationState) -> GenerationState:
    """Turns `ids` `[rows, width]` into strings `[rows]`, so that any rows can share a batch."""
    tokens = TokenRows.from_padded(rows.ids, rows.length)
    return rows._replace(ids=packed(tokens.ids, tokens.splits))


def _unpack_ids(rows: GenerationState) -> GenerationState:
    """Turns packed `ids` back into `[rows, width]`, with room for the highest `max_length`."""
    width = tf.maximum(tf.reduce_max(rows.max_length), 0)
    return rows._replace(ids=to_dense(*unpacked(rows.ids, tf.int32), width))


def _resizable_variable(value: tf.Tensor) -> tf.Variable:
    """Returns a variable of any size. Only keys and values may lie on another device than a CPU."""
    shape = [None] * value.shape.rank
    if value.shape.rank > 2:
        return tf.Variable(value, trainable=False, shape=shape, name="kv_cache")
    return cpu_variable(value, shape)


class Scheduler(Generic[StepperCache]):
    """Shares one `Stepper` among all requests."""

    def __init__(self, stepper: Stepper[StepperCache]) -> None:
        self._stepper = stepper
        self._thread = BatchThread(batch_requests=4 * MAX_WAITING)
        self.shared_function = SharedFunction()
        self._queue = BatchQueue(self._thread, "generate", self._run_round, self.shared_function)
        with tf.init_scope():
            # Every request's sequences, and the stepper's cache.
            self._stored = tf.nest.map_structure(_resizable_variable, self._empty_store())
            self._num_requests = _resizable_variable(tf.constant(0))
            # When the last round ended, or infinity while one runs.
            self._idle_since = _resizable_variable(tf.constant(0, tf.float64))
        self.variables = [*tf.nest.flatten(self._stored), self._num_requests, self._idle_since]

    def generate(self, rows: GenerationState, encoder_rows: TokenRows | None) -> GenerationState:
        """Runs one request's rows until each stops or reaches its `max_length`."""
        seqs = _new_sequences(rows, encoder_rows)
        longest_first = argsort_descending(seqs.num_reserved_tokens())

        def needs_round(is_first: tf.Tensor, state: GenerationState) -> tf.Tensor:
            return is_first | tf.reduce_any(state.is_unfinished)

        def request_round(
            is_first: tf.Tensor, state: GenerationState
        ) -> tuple[bool, GenerationState]:
            is_unfinished = tf.gather(state.is_unfinished, longest_first)
            unfinished = tf.gather(longest_first, positions(is_unfinished))
            requested = take_rows(seqs._replace(state=state), unfinished[: self._thread.slice_rows])
            count = self._stepper.rows_that_fit(
                requested.num_reserved_tokens(), self._stepper.max_request_tokens
            )
            requested = slice_rows(requested, 0, count)
            under_way = tf.where(self._is_idle(), 0, self._num_requests.read_value())
            weight = 1
            return False, state.put(self._queue(requested, is_first, weight, under_way))

        _, state = loop(needs_round, request_round, True, seqs.state)
        return _unpack_ids(state)

    def _run_round(self, requested: _Sequences) -> GenerationState:
        """Runs one round for the rows that a batch of requests sent, and returns their state."""
        seqs, cache = tf.nest.map_structure(lambda variable: variable.read_value(), self._stored)
        # If this round fails, the next must not find the rows that made it fail.
        self._store(self._empty_store())
        seqs = self._add_requests(seqs, requested)
        indices = requested.index_in(seqs)
        seqs = seqs._replace(unrequested_rounds=assign(seqs.unrequested_rounds, indices, 0))
        self._record_load(seqs, idle_since=lambda: tf.constant(math.inf, tf.float64))

        # A row that finished in another batch's round goes back at once.
        seqs, cache = tf.cond(
            tf.reduce_all(tf.gather(seqs.state.is_unfinished, indices)),
            lambda: self._step(seqs, cache),
            lambda: (seqs, cache),
        )

        # A finished row is stored until its request comes for it.
        is_unfinished = seqs.state.is_unfinished
        remaining = take_rows(seqs, positions(is_unfinished | (seqs.index_in(requested) < 0)))
        keeps_cache = tf.reduce_any(is_unfinished) | self._stepper.is_worth_keeping(cache)
        cache = tf.cond(keeps_cache, lambda: cache, self._stepper.empty_cache)
        self._store((remaining, cache))
        self._record_load(remaining, idle_since=tf.timestamp)
        return seqs.state.take(requested.index_in(seqs))

    def _add_requests(self, seqs: _Sequences, requested: _Sequences) -> _Sequences:
        """Adds the new rows of `requested`. After an idle time, it drops all other requests."""
        # A caller that was only slow loses no more than work.
        is_requested = index_in(seqs.seq_ids.request, requested.request_ids()) >= 0
        seqs = take_rows(seqs, positions(~self._is_idle() | is_requested))
        is_new = requested.index_in(seqs) < 0
        return concat_rows(seqs, take_rows(requested, positions(is_new)))

    def _schedule(self, seqs: _Sequences) -> tuple[_Sequences, _Sequences, tf.Tensor]:
        """Returns the rows that run in this round, those that wait, and how many run.

        Running rows within their time slice go first, then waiting rows, and then running rows past
        their time slice. Rows whose caller has gone are dropped.
        """
        has_caller = seqs.unrequested_rounds <= _MAX_UNREQUESTED_ROUNDS
        can_run = has_caller if self._stepper.runs_ahead else tf.equal(seqs.unrequested_rounds, 0)
        can_run &= seqs.state.is_unfinished

        is_running = seqs.time_slice_end > 0
        has_time_left = seqs.state.length < seqs.time_slice_end
        priority = tf.where(has_time_left, _PRIORITY_RUNNING, _PRIORITY_PREEMPTIBLE)
        priority = tf.where(is_running, priority, _PRIORITY_WAITING)
        priority = tf.where(can_run, priority, tf.cast(has_caller, tf.int32))
        seqs = take_rows(seqs, argsort_descending(priority)[: _count(has_caller)])

        candidates = seqs.num_reserved_tokens()[: tf.minimum(_count(can_run), _MAX_NUM_SEQS)]
        num_running = self._stepper.rows_that_fit(candidates, self._stepper.max_batch_tokens)
        return slice_rows(seqs, 0, num_running), slice_rows(seqs, num_running, None), num_running

    def _step(self, seqs: _Sequences, cache: StepperCache) -> tuple[_Sequences, StepperCache]:
        """Schedules the rows, and has the stepper take the running ones further."""
        running, waiting, num_running = self._schedule(seqs)

        def run_model() -> tuple[GenerationState, StepperCache]:
            encoder_ids, splits = unpacked(running.encoder_ids, tf.int32)
            encoder_rows = TokenRows(encoder_ids, tf.zeros_like(encoder_ids), splits)
            rows = _unpack_ids(running.state)._replace(index=tf.range(num_running))
            rows, new_cache = self._stepper(rows, encoder_rows, running.seq_ids, cache)
            return _pack_ids(rows)._replace(index=running.state.index), new_cache

        state, new_cache = tf.cond(num_running > 0, run_model, lambda: (running.state, cache))
        seqs = concat_rows(_start_time_slices(running)._replace(state=state), _preempt(waiting))
        return seqs._replace(unrequested_rounds=seqs.unrequested_rounds + 1), new_cache

    def _is_idle(self) -> tf.Tensor:
        """Tells whether no round has run for so long that all callers have gone."""
        return tf.timestamp() - self._idle_since.read_value() > _IDLE_SECONDS

    def _record_load(self, seqs: _Sequences, idle_since: Callable[[], tf.Tensor]) -> None:
        """Records what decides whether new requests are admitted.

        `idle_since` is a function so that the clock is read only once `seqs` has been computed.
        """
        count = tf.size(seqs.request_ids())
        self._num_requests.assign(count, read_value=False)
        with tf.control_dependencies([count]):
            self._idle_since.assign(idle_since(), read_value=False)

    def _empty_store(self) -> tuple[_Sequences, StepperCache]:
        return _no_sequences(), self._stepper.empty_cache()

    def _store(self, values: tuple[_Sequences, StepperCache]) -> None:
        """Writes the variables, but none of them before all the values have been computed."""
        flat = tf.nest.flatten(values)
        with tf.control_dependencies(flat):
            for variable, value in zip(tf.nest.flatten(self._stored), flat, strict=True):
                variable.assign(value, read_value=False)


def _start_time_slices(running: _Sequences) -> _Sequences:
    """Gives a time slice to each row that was waiting until this round."""
    length = running.state.length
    time_slice = tf.clip_by_value(length // _TIME_SLICE_DIVISOR, _MIN_TIME_SLICE, _MAX_TIME_SLICE)
    end = tf.where(running.time_slice_end > 0, running.time_slice_end, length + time_slice)
    return running._replace(time_slice_end=end)


def _preempt(seqs: _Sequences) -> _Sequences:
    """Marks the rows as waiting. Whatever they lose of the cache is recomputed when they run."""
    return seqs._replace(time_slice_end=tf.zeros_like(seqs.time_slice_end))


def _count(mask: tf.Tensor) -> tf.Tensor:
    """Returns how many of `mask` `[rows]` are true."""
    return tf.reduce_sum(tf.cast(mask, tf.int32))
