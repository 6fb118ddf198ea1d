"""Compares a lowered model with PyTorch, to find its window and the rows that may share a pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.errors import VerificationError, brief
from tfexport.models.pytorch import cache_store
from tfexport.models.pytorch.cache_store import Extents
from tfexport.models.pytorch.lowered_model import Cache, LoweredModel
from tfexport.models.pytorch.program import GROUP_TOKENS
from tfexport.models.pytorch.stepper import Batching

# This calls a method of the `Worker`, and raises `VerificationError` if that fails.
Ask = Callable[..., Any]
# Values of up to 1 may differ from PyTorch's by this much, and larger ones in proportion.
_TOLERANCE = 1e-4
# What padding holds may move other values by no more than the order of a sum does.
_PADDING_TOLERANCE = 5e-6
# A batch is filled up with rows of this length.
_SHORT = 5


@dataclass(frozen=True)
class RowMaker:
    """Makes seeded rows of any length, with the tokenizer's special tokens round them."""

    prefix: Sequence[int]
    suffix: Sequence[int]
    ordinary_ids: Sequence[int]
    pad_id: int
    # The segment id of the second text of a pair.
    second_segment: int

    @property
    def shortest(self) -> int:
        return max(len(self.prefix) + len(self.suffix), 1)

    def ids(self, length: int, variant: int = 0) -> list[int]:
        random = np.random.default_rng([length, variant])
        text = random.choice(self.ordinary_ids, length - len(self.prefix) - len(self.suffix))
        return [*self.prefix, *text.tolist(), *self.suffix]

    def segments(self, length: int) -> list[int]:
        return [self.second_segment * (index > length // 2) for index in range(length)]


class Limit(NamedTuple):
    """Says up to which length a model agrees with PyTorch, and what happens just past that."""

    window: int
    cause: str | None = None
    # Whether PyTorch itself fails there.
    is_models_own: bool = False


class _Difference(Exception):
    """The lowered model fails, or gives other values than PyTorch."""


def _require_close(got: Any, wanted: np.ndarray, tolerance: float = _TOLERANCE) -> None:
    got = np.asarray(got)
    if got.shape != wanted.shape:
        raise _Difference(f"its graph gives the shape {got.shape}, and PyTorch {wanted.shape}")
    # A head may rule a token out with the lowest float, or with minus infinity.
    got, wanted = (np.maximum(values, -1e9) for values in (got, wanted))
    gap = np.abs(got - wanted).max()
    # Unlike `gap > limit`, this also holds for NaN.
    if not gap <= tolerance * np.abs(wanted[wanted > -1e9]).max(initial=1):
        raise _Difference(f"its graph differs from PyTorch by {gap:.2g}")


def _padded(rows: Sequence[Sequence[int]], fill: int = 0) -> tf.Tensor:
    """Returns `[rows, longest]`, with the padding on the right."""
    width = max(map(len, rows))
    return tf.constant([[*row, *[fill] * (width - len(row))] for row in rows], tf.int32)


def _holds(check: Callable[..., None], arguments: Iterable[Any]) -> bool:
    try:
        for argument in arguments:
            check(argument)
    except (_Difference, tf.errors.OpError):
        return False
    return True


class Checker:
    """Compares a model that reads whole rows."""

    def __init__(self, model: LoweredModel, ask: Ask, maker: RowMaker) -> None:
        self._model = model
        self._maker = maker
        self._whole_row = cache(
            lambda length: ask("whole_row", maker.ids(length), maker.segments(length))
        )
        self._short = max(_SHORT, maker.shortest)

    def limit(self, lengths: Iterable[int], window: int) -> Limit:
        """Checks a row of each length alone, and finds the last length before a difference."""
        good = 0
        for length in sorted(lengths):
            if failure := self._failure(length):
                while good and length - good > 1:
                    middle = (good + length) // 2
                    if earlier := self._failure(middle):
                        length, failure = middle, earlier
                    else:
                        good = middle
                return Limit(good, f"at {length:,} tokens {failure[0]}", failure[1])
            good = length
        return Limit(window)

    def _failure(self, length: int) -> tuple[str, bool] | None:
        """Returns what goes wrong with a row of this length, and whether it is in PyTorch."""
        try:
            self._check([length])
        except VerificationError as error:
            return str(error), True
        except _Difference as error:
            return str(error), False
        except tf.errors.OpError as error:
            return f"its graph fails: {brief(error.message.strip().splitlines()[-2:][0])}", False
        return None

    def batching(self, batches: Sequence[tuple[int, int]], longest_padded: int) -> Batching:
        """Checks padded batches, each of which is given by its length and its rows."""
        capture = self._model.capture
        assert capture.encoder
        # A size that depends on values, such as a count of end tokens, may mix rows up.
        if not capture.takes_batches or capture.encoder.has_data_dependent_shapes:
            return Batching()
        mixed = ([length] + [min(self._short, length)] * (rows - 1) for length, rows in batches)
        pads = _holds(self._check, mixed) and _holds(self._check_padding, [4 * self._short])
        return Batching(same_length=pads, padded_rows=pads)

    def _run(self, lengths: Sequence[int], pad_id: int) -> dict[str, tf.Tensor]:
        ids = _padded([self._maker.ids(length) for length in lengths], pad_id)
        segments = _padded([self._maker.segments(length) for length in lengths])
        return self._model.encode(ids, tf.sequence_mask(lengths), segments)

    def _check(self, lengths: Sequence[int]) -> None:
        answers = [self._whole_row(length) for length in lengths]
        outputs = self._run(lengths, self._maker.pad_id)
        for row, (length, wanted) in enumerate(zip(lengths, answers, strict=True)):
            hidden = outputs["hidden"][row, :length]
            _require_close(hidden, wanted["hidden"])
            if self._model.capture.head:
                # The head is served on its own, for any choice of tokens.
                _require_close(
                    self._model.logits(hidden[:: int(wanted["stride"])]), wanted["logits"]
                )
            elif "logits" in wanted:
                _require_close(outputs["logits"][row], wanted["logits"])

    def _check_padding(self, length: int) -> None:
        """Checks that padding reaches no token, however faintly."""
        first, second = (
            self._run([length, self._short], pad_id)["hidden"][1, : self._short].numpy()
            for pad_id in (self._maker.pad_id, self._maker.ordinary_ids[0])
        )
        _require_close(first, second, _PADDING_TOLERANCE)


class _Row(NamedTuple):
    """Names a row for a decoder by the lengths of its prompt and of its source."""

    length: int
    source_length: int
    variant: int = 0


class GeneratorChecker(Checker):
    """Compares a decoder with `generate`: a prompt's logits, and those of the step after it."""

    def __init__(
        self, model: LoweredModel, ask: Ask, maker: RowMaker, window: int, start_id: int | None
    ) -> None:
        """Takes `start_id` only for a decoder that has an encoder."""
        super().__init__(model, ask, maker)
        self._start_id = start_id
        self._generated = cache(
            lambda row: ask("generated", *self._ids(row), 2 if row.length < window else 1)
        )

    def _row(self, length: int, variant: int = 0) -> _Row:
        return _Row(length, length, variant)

    def _ids(self, row: _Row) -> tuple[list[int], list[int]]:
        """Returns the decoder's prompt, and the encoder's tokens if there is an encoder."""
        if self._start_id is None:
            return self._maker.ids(row.length, row.variant), []
        random = np.random.default_rng(row)
        prompt = [self._start_id, *random.choice(self._maker.ordinary_ids, row.length - 1).tolist()]
        return prompt, self._maker.ids(max(row.source_length, self._maker.shortest), row.variant)

    def _check(self, lengths: Sequence[int]) -> None:
        (length,) = lengths
        self._check_groups([[self._row(length)]])
        if self._start_id is not None and length <= GROUP_TOKENS:
            self._check_groups([[_Row(1, length)]])

    def batching(self, batches: Sequence[tuple[int, int]], longest_padded: int) -> Batching:
        """Checks batches of one length, with padded sources, and with padded caches."""
        short = self._short
        alike = ([[self._row(n, n < 16 and i % 2) for i in range(rows)]] for n, rows in batches)
        if not _holds(self._check_groups, alike):
            return Batching()
        sources = ([[_Row(1, n)] + [_Row(1, short)] * (rows - 1)] for n, rows in batches)
        pads_source = self._start_id is None or _holds(self._check_groups, sources)

        def apart(length: int, rows: int) -> list[list[_Row]]:
            other = _Row(min(short, length), min(short, length) if pads_source else length)
            return [[self._row(length)], [other] * (rows - 1)]

        pads_past = _holds(self._check_groups, (apart(*batch) for batch in batches))
        # A model may scale attention by the size of its cache, though only once that is large.
        pads_past = pads_past and _holds(
            lambda width: self._check_groups([[self._row(short)]], width), [longest_padded]
        )
        return Batching(True, pads_source, pads_past)

    def _prefilled(self, rows: Sequence[_Row]) -> tuple[tf.Tensor, Cache, Extents]:
        """Returns the last hidden states `[rows, width]`, the cache, and its masks."""
        model = self._model
        prompts, sources = zip(*map(self._ids, rows), strict=True)
        source_mask = tf.sequence_mask(list(map(len, sources)))
        cache = model.empty_cache(len(rows))
        if self._start_id is not None:
            cache = model.with_source(cache, _padded(sources), source_mask)
        ids = _padded(prompts)
        hidden, cache = model.prefill(ids, source_mask, cache)
        masks = Extents(tf.ones_like(ids, tf.bool), source_mask, tf.ones([len(rows), 1], tf.bool))
        return hidden[:, -1], cache, masks

    def _check_groups(self, groups: Sequence[Sequence[_Row]], past_width: int = 0) -> None:
        """Prefills each group of rows, and then decodes all in one batch, as the stepper does."""
        model, layout = self._model, self._model.capture.cache
        rows = [row for group in groups for row in group]
        answers = [self._generated(row) for row in rows]
        store = cache_store.empty_store(layout)
        logits = []
        for group in groups:
            hidden, cache, masks = self._prefilled(group)
            logits += list(model.logits(hidden))
            store = cache_store.joined(store, cache_store.stored(layout, cache, masks))
        for got, (_, wanted) in zip(logits, answers, strict=True):
            _require_close(got, wanted[0])
        if any(len(wanted) < 2 for _, wanted in answers):
            return

        columns = [
            [len(ids) for ids in column] for column in zip(*map(self._ids, rows), strict=True)
        ]
        sizes = Extents(*map(tf.constant, (*columns, [1] * len(rows))))
        past_mask = cache_store.past_mask(sizes.past, max(past_width, *columns[0]))
        masks = Extents(past_mask, tf.sequence_mask(sizes.source), sizes.rows[:, None] > 0)
        cache = cache_store.read_cache(layout, store, cache_store.starts_of(sizes), masks)
        ids = _padded([new_ids[:1] for new_ids, _ in answers])
        hidden, _ = model.step(ids, past_mask, masks.source, cache)
        for got, (_, wanted) in zip(model.logits(hidden[:, 0]), answers, strict=True):
            _require_close(got, wanted[1])
