"""Searches with beams as Transformers does, as a `Stepper` under a scheduler of its own.

One group of rows is searched at a time, and the others wait their turn. A row shows no token until
its search has ended. So a search that is lost just starts again.
"""

import math
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfexport.format.generation_options import MAX_BEAMS, MAX_BEAMS_AT_ONCE
from tfexport.models.decoding.logits_processors import process
from tfexport.models.decoding.output_processor import GenerationState, OutputProcessor
from tfexport.models.decoding.prefill import rows_that_fit
from tfexport.models.decoding.rules import NEVER_STOPS_EARLY, STOPS_EARLY, Rules, numbers_of
from tfexport.models.decoding.scheduler import SequenceIds
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import argsort_descending, index_in
from tfexport.ops.ragged import lengths_of, positions, select
from tfexport.tokenizer.framing import TokenRows

# A round takes this many steps. A pass counts as one more for each of so many tokens of a prompt.
_ROUND_STEPS = 12
_TOKENS_PER_STEP = 16
# The prompts of a group have at most this many tokens, with their padding.
_GROUP_SOURCE_TOKENS = 2048


class BeamModel(Protocol):
    """Runs a decoder on beams that all have one length. Its cache is any nest of tensors."""

    # These are as in `Stepper`.
    max_batch_tokens: int
    max_request_tokens: int
    # Whether rows with sources of unequal lengths may share a pass.
    pads_sources: bool
    # Whether the beams of a row share one copy of what its encoder gave.
    shares_sources: bool

    def empty_cache(self) -> Any:
        """Returns the cache of no row."""

    def start(self, sources: TokenRows, capacity: tf.Tensor) -> Any:
        """Returns a cache with one beam a row, for up to `capacity` tokens. Longest comes first."""

    def forward(
        self, cache: Any, ids: tf.Tensor, num_cached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """Runs some of `ids` `[beams, tokens]`, past the first `num_cached`.

        Returns the logits `[beams, vocab_size]` of the last that it ran, the new `num_cached`, and
        the new cache.
        """

    def take(self, cache: Any, rows: tf.Tensor, beams: tf.Tensor) -> Any:
        """Returns a cache of the rows at the indices `rows`, with the beams at `beams`."""

    def reorder(self, cache: Any, beams: tf.Tensor, start: tf.Tensor, end: tf.Tensor) -> Any:
        """Does as `take` for all rows, whose beams differ only in the tokens `start` to `end`."""


class _Search(NamedTuple):
    """Holds a group's search. A row has one beam until its prompt has been read."""

    # Each row's id in the scheduler, `[rows]`.
    seq_id: tf.Tensor
    # The running beams' ids, `[rows * beams, tokens]`, and their scores, `[rows, beams]`.
    ids: tf.Tensor
    scores: tf.Tensor
    # The scores of the best finished hypotheses, `[rows, num_beams]`, highest first.
    finished_scores: tf.Tensor
    # The best finished hypothesis, `[rows, longest max_length]`.
    best_ids: tf.Tensor
    is_done: tf.Tensor
    num_cached: tf.Tensor
    cache: Any


def max_beams(vocab_size: int, end_ids: tuple[int, ...]) -> int:
    """Returns the most beams for which one step gives enough candidates."""
    return max(min(MAX_BEAMS, vocab_size // (1 + len(end_ids))), 1)


def cache_tokens(
    model: BeamModel, num_beams: tf.Tensor, max_length: tf.Tensor, source_length: tf.Tensor
) -> tf.Tensor:
    """Returns how many tokens of cache each row's search takes. All tensors are `[rows]`."""
    return num_beams * max_length + source_length * (1 if model.shares_sources else num_beams)


class BeamStepper:
    """Implements `Stepper` for rows that all have more than one beam."""

    runs_ahead = True
    rows_that_fit = staticmethod(rows_that_fit)

    def __init__(self, model: BeamModel, output_processor: OutputProcessor) -> None:
        self._model = model
        self._output_processor = output_processor
        self._end_ids = output_processor.end_ids
        self.max_batch_tokens = model.max_batch_tokens
        self.max_request_tokens = model.max_request_tokens

    def empty_cache(self) -> _Search:
        ids, scores = tf.zeros([0, 0], tf.int32), tf.zeros([0, 0])
        no_rows = tf.zeros([0], tf.int64)
        cache = self._model.empty_cache()
        return _Search(no_rows, ids, scores, scores, ids, no_rows > 0, tf.constant(0), cache)

    def is_worth_keeping(self, search: _Search) -> tf.Tensor:
        """Returns false, since no later request can use a search."""
        return tf.constant(False)

    def __call__(
        self, batch: GenerationState, sources: TokenRows, seq_ids: SequenceIds, old: _Search
    ) -> tuple[GenerationState, _Search]:
        """Goes on with the last round's group, or else starts the next. See `Stepper`."""
        kept = positions(index_in(old.seq_id, seq_ids.row) >= 0)
        search = tf.cond(
            tf.size(kept) > 0,
            lambda: self._with_rows(old, kept),
            lambda: self._start(batch, sources, seq_ids),
        )
        rows = batch.take(index_in(search.seq_id, seq_ids.row))

        def can_step(spent: tf.Tensor, search: _Search) -> tf.Tensor:
            return (spent < _ROUND_STEPS) & ~tf.reduce_any(search.is_done)

        def step(spent: tf.Tensor, search: _Search) -> tuple[tf.Tensor, _Search]:
            logits, cached, cache = self._model.forward(search.cache, search.ids, search.num_cached)
            spent += 1 + (cached - search.num_cached) // _TOKENS_PER_STEP
            search = search._replace(num_cached=cached, cache=cache)
            is_prefilling = cached < tf.shape(search.ids)[1]
            return spent, tf.cond(
                is_prefilling, lambda: search, lambda: self._advance(search, rows, logits)
            )

        _, search = loop(can_step, step, 0, search)
        done = positions(search.is_done)
        return batch.put(self._finish(rows.take(done), tf.gather(search.best_ids, done))), search

    def _start(self, batch: GenerationState, sources: TokenRows, seq_ids: SequenceIds) -> _Search:
        """Starts a search for the first row, and for those that can run in step with it."""
        num_beams = tf.cast(numbers_of(batch.sampling.rules).num_beams, tf.int32)
        source_length = lengths_of(sources.splits)
        is_alike = tf.equal(num_beams, num_beams[0]) & tf.equal(batch.length, batch.length[0])
        if not self._model.pads_sources:
            is_alike &= tf.equal(source_length, source_length[0])
        group = positions(is_alike)[: MAX_BEAMS_AT_ONCE // num_beams[0]]
        tokens = cache_tokens(self._model, num_beams, batch.max_length, source_length)
        group = group[: rows_that_fit(tf.gather(tokens, group), self.max_request_tokens)]
        group = group[
            : rows_that_fit(tf.gather(source_length + batch.length, group), _GROUP_SOURCE_TOKENS)
        ]
        group = tf.gather(group, argsort_descending(tf.gather(source_length, group)))

        rows, size = batch.take(group), tf.size(group)
        capacity = tf.reduce_max(rows.max_length)
        return _Search(
            seq_id=tf.gather(seq_ids.row, group),
            ids=rows.ids[:, : rows.length[0]],
            scores=tf.zeros([size, 1]),
            finished_scores=tf.fill([size, num_beams[0]], -math.inf),
            # A row whose every token is banned ends at once.
            best_ids=tf.fill([size, capacity], next(iter(self._end_ids), 0)),
            is_done=tf.zeros([size], tf.bool),
            num_cached=tf.constant(0),
            cache=self._model.start(sources.take(group), capacity),
        )

    def _with_rows(self, search: _Search, kept: tf.Tensor) -> _Search:
        """Returns the search of just the rows at the indices `kept`."""

        def smaller() -> _Search:
            width = tf.shape(search.scores)[1]
            beams = tf.reshape(kept[:, None] * width + tf.range(width), [-1])
            names = ("seq_id", "scores", "finished_scores", "best_ids", "is_done")
            return search._replace(
                ids=tf.gather(search.ids, beams),
                cache=self._model.take(search.cache, kept, beams),
                **{name: tf.gather(getattr(search, name), kept) for name in names},
            )

        return tf.cond(tf.size(kept) < tf.size(search.seq_id), smaller, lambda: search)

    def _candidates(
        self, search: _Search, rows: GenerationState, logits: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the score, the beam and the token of each row's best continuations, best first.

        Each is `[rows, candidates]`. Enough of them go on even if every beam may end.
        """
        width, vocab_size = tf.shape(search.scores)[1], tf.shape(logits)[1]
        count = tf.shape(search.finished_scores)[1] * (1 + len(self._end_ids))
        logprobs = tf.nn.log_softmax(logits)

        def next_row(scores: tf.Tensor, cells: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            row = tf.shape(scores)[0]
            beams = slice(row * width, (row + 1) * width)
            rules = Rules.unpack(rows.sampling.rules[row], self._end_ids)
            totals = (
                process(search.ids[beams], logprobs[beams], rules) + search.scores[row, :, None]
            )
            values, indices = tf.math.top_k(tf.reshape(totals, [1, -1]), count)
            indices += beams.start * vocab_size
            return tf.concat([scores, values], 0), tf.concat([cells, indices], 0)

        scores, cells = loop(
            lambda scores, _: tf.shape(scores)[0] < tf.size(search.seq_id),
            next_row,
            tf.zeros([0, count]),
            tf.zeros([0, count], tf.int32),
        )
        return scores, cells // vocab_size, cells % vocab_size

    def _advance(self, search: _Search, rows: GenerationState, logits: tf.Tensor) -> _Search:
        """Extends the beams by one token, given their `logits` `[rows * beams, vocab_size]`."""
        options = numbers_of(rows.sampling.rules)
        num_beams = tf.shape(search.finished_scores)[1]
        scores, origins, tokens = self._candidates(search, rows, logits)

        def extended(chosen: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            beam, token = (tf.gather(x, chosen, batch_dims=1) for x in (origins, tokens))
            beam = tf.reshape(beam, [-1])
            return tf.concat([tf.gather(search.ids, beam), tf.reshape(token, [-1, 1])], 1), beam

        length = tf.shape(search.ids)[1] + 1
        is_full_length = length >= rows.max_length
        is_end = tf.equal(tokens[:, :, None], tf.constant(self._end_ids, tf.int32))
        ends = tf.reduce_any(is_end, 2) | is_full_length[:, None]
        running_scores, chosen = tf.math.top_k(tf.where(ends, -math.inf, scores), num_beams)
        ids, beams = extended(chosen)

        # Only a candidate that ranks among the first `num_beams` may finish.
        num_new = tf.cast(length, tf.float32) - options.prompt_length
        final = scores / (num_new**options.length_penalty)[:, None]
        final = tf.where(ends, final, -math.inf)[:, :num_beams]
        best, _ = extended(tf.argmax(final, 1, tf.int32)[:, None])
        best = tf.pad(best, [[0, 0], [0, tf.shape(search.best_ids)[1] - length]])
        is_better = tf.reduce_max(final, 1) > search.finished_scores[:, 0]
        finished = tf.math.top_k(tf.concat([search.finished_scores, final], 1), num_beams).values

        # This is Transformers' guess of whether a running beam can still beat a finished one.
        may_grow = tf.equal(options.early_stopping, NEVER_STOPS_EARLY) & (
            options.length_penalty > 0
        )
        best_length = tf.where(may_grow, options.max_length - options.prompt_length, num_new)
        may_improve = running_scores[:, 0] / best_length**options.length_penalty > finished[:, -1]
        has_enough = tf.equal(options.early_stopping, STOPS_EARLY) & (finished[:, -1] > -math.inf)

        cache = tf.cond(
            tf.shape(search.scores)[1] < num_beams,
            lambda: self._model.take(search.cache, tf.range(tf.size(rows.length)), beams),
            lambda: self._model.reorder(search.cache, beams, rows.length[0], search.num_cached),
        )
        return search._replace(
            ids=ids,
            scores=running_scores,
            finished_scores=finished,
            best_ids=tf.where(is_better[:, None], best, search.best_ids),
            is_done=is_full_length | has_enough | ~may_improve,
            cache=cache,
        )

    def _finish(self, rows: GenerationState, best_ids: tf.Tensor) -> GenerationState:
        """Gives the rows the tokens of `best_ids` `[rows, tokens]`, as if they were generated."""

        def append(active: tf.Tensor, rows: GenerationState) -> tuple[tf.Tensor, GenerationState]:
            part = rows.take(active)
            token = tf.gather_nd(best_ids, tf.stack([active, part.length], 1))
            part = self._output_processor.append(part, token)
            return select(active, part.is_unfinished), rows.put(part, active)

        all_rows = tf.range(tf.size(rows.length))
        return loop(lambda active, _: tf.size(active) > 0, append, all_rows, rows)[1]
