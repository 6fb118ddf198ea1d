"""Texts to pooled hidden states, for the tasks that embed and classify them."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.row_errors import Errors
from tfexport.models.hidden_states import HiddenStates
from tfexport.models.tuned.heads import pool
from tfexport.models.tuned.weights import Pooling
from tfexport.ops.batching.columns import packed, place_rows, placed, take_rows, unpacked
from tfexport.ops.batching.queue import TOKEN_BYTES, BatchQueue
from tfexport.ops.ragged import positions, row_of, splits_of
from tfexport.sources.preprocessors import Case, prepared
from tfexport.sources.references.expected import Answers
from tfexport.sources.references.hard_texts import DISPUTED, PROMPTS
from tfexport.sources.references.models import Features, Forward, features
from tfexport.sources.special_tokens import read_special_tokens
from tfexport.tokenizer.framing import Templated, TokenRows

# A text that fills a longer window would take most of an export's time.
LONGEST_CHECKED = 512


class TextEncoder:
    def __init__(self, plan: ExportPlan, tokenizer: Any = None) -> None:
        """`tokenizer` stands in for the plan's."""
        self._plan, self.template, network = plan, plan.bundle.model_template, plan.network
        self._own_tokenizer = tokenizer
        self._skips_prompts = bool(network.sentence and not network.sentence.settings.pools_prompt)
        self.entries, self.width = network.entries, network.width
        self.special = read_special_tokens(
            plan.bundle.tokenizer, not network.has_encoder, lambda x: self._fits(self._ids_of(x))
        )
        self._poolings: set[Pooling] = {
            "mean",
            *(network.sentence.poolings if network.sentence else ()),
        }
        self._poolings.update([network.classifier.pooling] if network.classifier else ())
        widths = [self.width, network.own_width]
        if network.sentence:
            widths += self.width * len(network.sentence.poolings), *network.sentence.dense_widths
        if network.classifier:
            widths += (layer.linear.kernel.shape[0] for layer in network.classifier.layers)
        self._widest_output = max(widths)
        self._traced, self._shared_model = cache(self._trace), cache(self._share_model)
        self._answers: dict[bool, list[tuple[Answers, Features, Features]]] = {}

    def framed(self, errors: Errors, *texts: tf.Tensor) -> Templated:
        """The texts must be checked already."""
        template, ids = self.template, (self._own_tokenizer or self._plan.tokenizer).ids
        framed = Templated(template, [ids(template.prepare(text)) for text in texts])
        errors.add(
            tf.equal(framed.length, 0), "no_tokens", "the text has no token, so it has no embedding"
        )
        rows = framed.rows(errors.ok)
        self.check_ids(errors, rows.ids, rows.splits)
        return framed

    def check_ids(self, errors: Errors, ids: tf.Tensor, splits: tf.Tensor) -> None:
        strange = tf.cast((ids < 0) | (ids >= self.entries), tf.int32)
        errors.add(
            tf.math.unsorted_segment_sum(strange, row_of(splits), errors.rows) > 0,
            "invalid_id",
            "the model has no embedding for a token of this text; resize its embeddings to fit "
            "the tokenizer",
        )

    def encode(
        self,
        errors: Errors,
        texts: Sequence[tf.Tensor],
        keep_tokens: bool = False,
        decoder_start_id: int | None = None,
        skipped: tf.Tensor | None = None,
    ) -> tuple[HiddenStates, tf.Tensor]:
        """The states of checked texts, and which were cut. It adds the errors that remain.

        The first `skipped` tokens of each row are not pooled, if the model leaves prompts out.
        Tokenizing a sentence costs half as much as encoding it, so that too is done in the batch.
        """
        errors.checked_width(self._widest_output)
        # Outside an export, tracing would take longer than a few calls do.
        traced = self._traced(len(texts), decoder_start_id)
        run = traced.python_function if tf.executing_eagerly() else traced
        skipped = tf.zeros([errors.rows], tf.int32) if skipped is None else skipped
        given = errors.messages, tf.constant(keep_tokens), skipped
        errors.messages, states, truncated = run(*given, *texts)
        return states, truncated

    def _trace(self, count: int, decoder_start_id: int | None) -> Any:
        limits, window = self._plan.limits, self.template.length
        batch = partial(self._batch, decoder_start_id)
        name = f"encode_{count}_{decoder_start_id}{'_own' * bool(self._own_tokenizer)}"
        queue = BatchQueue(self._plan.batch_thread, name, batch)

        def run(messages: tf.Tensor, keep: tf.Tensor, skipped: tf.Tensor, *texts: tf.Tensor) -> Any:
            errors = Errors(messages, limits)
            errors.messages = messages
            # Only a request of many rows can pass the limit, and so has its tokens counted first.
            tokens = tf.cond(
                errors.rows > max(limits.max_model_tokens // window, 1),
                lambda: self.framed(Errors(messages, limits), *texts).length,
                lambda: tf.zeros([errors.rows], tf.int32),
            )
            errors.check_model_tokens(tokens)
            size = tf.add_n([tf.strings.length(text) for text in texts])
            # A text that is cut still has to be tokenized.
            cost = tf.minimum(size // TOKEN_BYTES + 1, window + size // 256)
            columns = texts, tf.fill([errors.rows], keep), skipped
            order, (found, cut, pools, hidden) = queue.in_slices(columns, errors.clear(cost))
            messages = tf.where(errors.ok, placed(found, order, errors.rows), errors.messages)
            good, hidden = positions(tf.equal(found, "")), unpacked(hidden, tf.float32, self.width)
            states = HiddenStates(*take_rows((order, pools), good), hidden[0])
            return messages, states, placed(cut, order, errors.rows)

        strings, ints = tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int32)
        signature = [strings, tf.TensorSpec([], tf.bool), ints, *[strings] * count]
        return tf.function(run, input_signature=signature, autograph=False)

    def _batch(self, decoder_start_id: int | None, columns: Any) -> Any:
        texts, keep, skipped = columns
        errors = Errors(keep, self._plan.limits)
        framed = self.framed(errors, *texts)
        keeps = tf.reduce_any(keep) | self._skips_prompts
        if self._skips_prompts:
            errors.add(framed.length <= skipped, "no_tokens", "only the prompt has any token")
        states = self.states(framed.rows(errors.ok), keeps, decoder_start_id)
        kept = tf.where(keeps, tf.gather(framed.length, states.order), 0)
        if self._skips_prompts:
            states = _pooled_after(states, splits_of(kept), tf.gather(skipped, states.order))
        found = states.pools, packed(states.tokens, splits_of(kept))
        pools, hidden = place_rows(found, states.order, errors.rows)
        return errors.messages, errors.ok & framed.truncated, pools, tf.where(keep, hidden, "")

    def states(
        self, rows: TokenRows, keep_tokens: tf.Tensor, decoder_start_id: int | None = None
    ) -> HiddenStates:
        settings = self._poolings, self.template, decoder_start_id
        network = self._plan.network
        is_shared = network.token_head or (network.classifier and self.template.pair)
        if tf.executing_eagerly() or not is_shared:
            return network.hidden_states(rows, keep_tokens, *settings)
        return self._shared_model(decoder_start_id)(rows, keep_tokens)

    def _share_model(self, decoder_start_id: int | None) -> Any:
        """One copy of the model for all the queues that run it."""
        ints = tf.TensorSpec([None], tf.int32)
        settings = self._poolings, self.template, decoder_start_id
        return tf.function(
            lambda rows, keep: self._plan.network.hidden_states(rows, keep, *settings),
            input_signature=[TokenRows(ints, ints, ints), tf.TensorSpec([], tf.bool)],
            autograph=False,
        )

    def by_row(self, errors: Errors, states: HiddenStates, values: tf.Tensor) -> tf.Tensor:
        """One vector for each row, or none at all if the rows are too many."""
        return placed(
            values[:, : errors.checked_width(self._widest_output)], states.order, errors.rows
        )

    def distance_from_unknown(self, errors: Errors, states: HiddenStates) -> tf.Tensor:
        """Returns how far each row's mean state is from the unknown token's, `[rows]`."""
        distance = tf.norm(states.pools["mean"] - self._unknown_mean, axis=1)
        return placed(distance, states.order, errors.rows)

    @cached_property
    def _unknown_mean(self) -> np.ndarray:
        """This is worked out at once, even while a signature is being traced."""
        with tf.init_scope():
            ids = tf.constant(self.unknown_row()["token_ids"])
            rows = TokenRows.from_padded(ids[None], tf.size(ids)[None])
            return self.states(rows, tf.constant(False)).pools["mean"].numpy()

    def _ids_of(self, text: str) -> list[int]:
        return self._plan.bundle.tokenizer.reference(prepared(self.template, [text]))[0]

    def _fits(self, ids: Any) -> bool:
        return len(ids) > 0 and min(ids) >= 0 and max(ids) < self.entries

    def unknown_row(self) -> Features:
        """The framed text that `distance_from_unknown` is measured from."""
        template, ids = self.template, self._ids_of(self.special.unknown_token)
        ids = [*template.prefix, *ids[: template.room()], *template.suffix][: template.length]
        return features(ids, padding_mask=[id_ != template.masked_id for id_ in ids])

    def reference_answers(
        self, forward: Forward, pairs: bool = False
    ) -> list[tuple[Answers, Features, Features]]:
        """For each text or pair to check: its start of an answer, its row, and what `forward` gave.

        The last of the texts is the unknown token's.
        """
        if pairs not in self._answers:
            rows = self._reference_rows(pairs)
            given = [*rows.values(), *([] if pairs else [self.unknown_row()])]
            head = self._plan.network.classifier
            if head and head.decoder_start_id is not None:
                for row in given:
                    row["decoder_ids"] = np.insert(row["token_ids"][:-1], 0, head.decoder_start_id)
            found = forward.encode(given)
            cases = [self.case(case) for case in rows] + [{}] * (not pairs)
            self._answers[pairs] = list(zip(cases, given, found, strict=True))
        return self._answers[pairs]

    def case(self, case: Case) -> Answers:
        is_cut = sum(len(self._ids_of(text)) for text in case) > self.template.room(len(case))
        return dict(zip(("text", "text_pair"), case, strict=False)) | {"truncated": is_cut}

    def overflowing(self) -> list[str]:
        """A text that is too long for the window, unless checking one would be slow."""
        text = "One, two. " * ((window := self.template.length) // 4 + 1)
        return [text] * (
            window <= LONGEST_CHECKED and len(text) <= self._plan.limits.max_text_bytes
        )

    def long_texts(self) -> list[str]:
        return self._plan.long_texts(self.template.room())

    def _reference_rows(self, pairs: bool) -> dict[Case, Features]:
        long = self.overflowing()
        special = f"a {''.join(self.special.special_tokens[:3])} b"
        texts = [*PROMPTS, "", self.special.unknown_token, special, DISPUTED, *long]
        sample = self._plan.sample
        cases: list[Case] = [(text,) for text in (*texts, *self.long_texts(), *sample)]
        if pairs:
            cases = [PROMPTS[:2], (PROMPTS[2], ""), *((text, f"Three {text}") for text in long)]
            cases += zip(sample[::2], sample[1::2], strict=False)
        cases = [
            c for c in cases if max(len(t.encode()) for t in c) <= self._plan.limits.max_text_bytes
        ]
        rows = self.rows_of(cases)
        if not pairs and not any(case[0] for case in rows):
            raise InputError(
                f"The model has {self.entries:,} embeddings, and takes none of this tokenizer's "
                "texts. Attach the tokenizer that the model was trained with."
            )
        return rows

    def rows_of(self, cases: Sequence[Case]) -> dict[Case, Features]:
        """As the source's own preprocessor frames them, less the padding and those it cannot."""
        template, bundle = self.template, self._plan.bundle
        rows, prefix = {}, template.feature_prefixes[0]
        assert bundle.model
        for case, found in bundle.preprocessor.features(cases, template).items():
            ids = found[f"{prefix}token_ids"]
            # With no mask, only the padding at the end is known to be padding.
            unpadded = np.cumsum((ids != template.pad_id)[::-1])[::-1] > 0
            mask = found.get(f"{prefix}padding_mask", unpadded)
            seen = np.flatnonzero(mask)
            own = slice(
                seen.min(initial=0 if template.padding_side == "right" else len(ids)),
                seen.max(initial=-1) + 1,
            )
            if self._fits(ids[own]) and bundle.model.reference.avoided_id not in ids[own].tolist():
                segments = found.get("segment_ids", 0 * ids)[own]
                rows[case] = features(ids[own], segment_ids=segments, padding_mask=mask[own])
        return rows


def _pooled_after(states: HiddenStates, splits: tf.Tensor, skipped: tf.Tensor) -> HiddenStates:
    row = row_of(splits)
    visible = tf.range(tf.size(row)) - tf.gather(splits, row) >= tf.gather(skipped, row)
    pools = {kind: pool(kind, states.tokens, splits, visible, skipped) for kind in states.pools}
    return states._replace(pools=pools)


def plain(values: dict[str, Any]) -> Answers:
    """As JSON holds it, with no more digits than the checks need."""

    def listed(value: np.ndarray) -> Any:
        return (value.astype(float).round(7) if value.dtype.kind == "f" else value).tolist()

    return {name: v if isinstance(v, str) else listed(np.asarray(v)) for name, v in values.items()}
