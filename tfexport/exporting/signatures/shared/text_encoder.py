"""Turns texts into pooled hidden states, for the signatures that embed and classify them."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.row_errors import RowErrors
from tfexport.models.hidden_states import HiddenStates
from tfexport.models.tuned.heads import pool
from tfexport.models.tuned.weights import PairPrompt, Pooling
from tfexport.ops.batching.columns import packed, place_column, place_rows, take_rows, unpacked
from tfexport.ops.batching.queue import TOKEN_BYTES, BatchQueue
from tfexport.ops.ragged import lengths_of, positions, row_of, splits_of
from tfexport.sources.preprocessors import Case, prepared
from tfexport.sources.references.expected import Answers
from tfexport.sources.references.hard_texts import DISPUTED, PROMPTS
from tfexport.sources.references.models import Features, Forward, features
from tfexport.sources.special_tokens import read_special_tokens
from tfexport.tokenizer.framing import FramedTexts, TokenRows
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.input_template import InputTemplate

# The longest window that a check fills. A longer one would take most of an export's time.
LONGEST_CHECKED = 512
# Tokenizing this many bytes weighs as much in a queue as running the model on one token.
_TOKENIZED_BYTES_PER_MODEL_TOKEN = 256
# Stored answers are rounded to this many decimals.
_STORED_DECIMALS = 7

# The inputs and `truncated` of a case to store, its framed row, and the reference's outputs for it.
_ReferenceAnswer = tuple[Answers, Features, Features]


class TextEncoder:
    """Tokenizes, frames and encodes texts in the graph, and runs the reference on test texts."""

    def __init__(self, plan: ExportPlan, tokenizer: GraphTokenizer | None = None) -> None:
        """Uses `tokenizer`, if there is one, in the place of the plan's."""
        self._plan = plan
        self._tokenizer_override = tokenizer
        self.template = plan.bundle.model_template
        network = plan.network
        self._skips_prompts = bool(network.sentence and not network.sentence.settings.pools_prompt)
        # The number of ids that the model has an embedding for.
        self.vocab_size = network.vocab_size
        self.width = network.width
        self.special = read_special_tokens(
            plan.bundle.tokenizer,
            not network.has_encoder,
            lambda token: self._model_accepts(self._ids_of(token)),
        )
        self._poolings: set[Pooling] = {"mean"}
        widths = [self.width, network.head_output_width]
        if network.sentence:
            self._poolings.update(network.sentence.poolings)
            widths += [self.width * len(network.sentence.poolings), *network.sentence.dense_widths]
        if network.classifier:
            self._poolings.add(network.classifier.pooling)
            widths += [layer.linear.kernel.shape[0] for layer in network.classifier.layers]
        self._widest_output = max(widths)
        self._traced = cache(self._trace)
        self._shared_model = cache(self._share_model)
        # The results of `reference_answers`, by its argument `pairs`.
        self._answers: dict[bool, list[_ReferenceAnswer]] = {}

    def framed(self, errors: RowErrors, *texts: tf.Tensor) -> FramedTexts:
        """Tokenizes and frames one or two checked `texts`, each `[rows]`.

        A row fails if it has no token, or one that the model has no embedding for.
        """
        template = self.template
        tokenizer = self._tokenizer_override or self._plan.tokenizer
        head = self._plan.network.classifier
        if head and head.pair_prompt and len(texts) == 2:
            framed = _prompted_pairs(tokenizer, head.pair_prompt, template.length, *texts)
        else:
            framed = FramedTexts(template, [tokenizer.ids(template.prepare(x)) for x in texts])
        errors.add(
            tf.equal(framed.length, 0), "no_tokens", "the text has no token, so it has no embedding"
        )
        rows = framed.rows(errors.ok)
        self.check_ids(errors, rows.ids, rows.splits)
        return framed

    def check_ids(self, errors: RowErrors, ids: tf.Tensor, splits: tf.Tensor) -> None:
        """Fails rows with an id that has no embedding, given `[tokens]` and `[rows + 1]`."""
        out_of_range = tf.cast((ids < 0) | (ids >= self.vocab_size), tf.int32)
        errors.add(
            tf.math.unsorted_segment_sum(out_of_range, row_of(splits), errors.rows) > 0,
            "invalid_id",
            "the model has no embedding for a token of this text; resize its embeddings to fit "
            "the tokenizer",
        )

    def encode(
        self,
        errors: RowErrors,
        texts: Sequence[tf.Tensor],
        keep_tokens: bool = False,
        decoder_start_id: int | None = None,
        skipped: tf.Tensor | None = None,
    ) -> tuple[HiddenStates, tf.Tensor]:
        """Returns the hidden states of the good rows, and which rows were cut, `[rows]`.

        `texts` is one or two checked columns `[rows]`, and the errors that remain are added to
        `errors`. The first `skipped` `[rows]` tokens of each row are not pooled, if the model
        leaves prompts out. Tokenizing a sentence costs half as much as encoding it, so that too is
        done in the batch.
        """
        errors.checked_width(self._widest_output)
        # Outside an export, tracing would take longer than a few calls do.
        traced = self._traced(len(texts), decoder_start_id)
        run = traced.python_function if tf.executing_eagerly() else traced
        skipped = tf.zeros([errors.rows], tf.int32) if skipped is None else skipped
        keep = tf.constant(keep_tokens)
        errors.messages, states, truncated = run(errors.messages, keep, skipped, *texts)
        return states, truncated

    def _trace(self, texts_per_row: int, decoder_start_id: int | None) -> Any:
        """Returns the `tf.function` behind `encode`, which has a queue of its own."""
        limits = self._plan.limits
        window = self.template.length
        name = f"encode_{texts_per_row}_{decoder_start_id}"
        if self._tokenizer_override:
            name += "_own"
        queue = BatchQueue(self._plan.batch_thread, name, partial(self._batch, decoder_start_id))

        def run(
            messages: tf.Tensor, keep: tf.Tensor, skipped: tf.Tensor, *texts: tf.Tensor
        ) -> tuple[tf.Tensor, HiddenStates, tf.Tensor]:
            """Returns the new messages `[rows]`, the states, and which rows were cut, `[rows]`."""
            errors = RowErrors(messages, limits)
            errors.messages = messages
            # Only a request of many rows can pass the limit, and so has its tokens counted first.
            tokens = tf.cond(
                errors.rows > max(limits.max_model_tokens // window, 1),
                lambda: self.framed(RowErrors(messages, limits), *texts).length,
                lambda: tf.zeros([errors.rows], tf.int32),
            )
            errors.check_model_tokens(tokens)
            row_bytes = tf.add_n([tf.strings.length(text) for text in texts])
            # A text that is cut still has to be tokenized.
            cost = tf.minimum(
                row_bytes // TOKEN_BYTES + 1,
                window + row_bytes // _TOKENIZED_BYTES_PER_MODEL_TOKEN,
            )
            columns = texts, tf.fill([errors.rows], keep), skipped
            order, outputs = queue.in_slices(columns, errors.clear(cost))
            new_messages, truncated, pools, packed_hidden = outputs
            messages = tf.where(
                errors.ok, place_column(new_messages, order, errors.rows), errors.messages
            )
            good = positions(tf.equal(new_messages, ""))
            hidden, _ = unpacked(packed_hidden, tf.float32, self.width)
            states = HiddenStates(*take_rows((order, pools), good), hidden)
            return messages, states, place_column(truncated, order, errors.rows)

        strings, ints = tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int32)
        signature = [strings, tf.TensorSpec([], tf.bool), ints] + [strings] * texts_per_row
        return tf.function(run, input_signature=signature, autograph=False)

    def _batch(
        self,
        decoder_start_id: int | None,
        columns: tuple[Sequence[tf.Tensor], tf.Tensor, tf.Tensor],
    ) -> tuple[tf.Tensor, tf.Tensor, dict[Pooling, tf.Tensor], tf.Tensor]:
        """Encodes one batch of the queue, whose rows may come from several requests.

        `columns` has the texts, whether to keep the tokens' states, and `skipped`, all `[rows]`.
        Returns the messages `[rows]`, which rows were cut `[rows]`, each pooling `[rows, width]`,
        and each row's token states packed into a string, `[rows]`.
        """
        texts, keep, skipped = columns
        errors = RowErrors(keep, self._plan.limits)
        framed = self.framed(errors, *texts)
        needs_tokens = tf.reduce_any(keep) | self._skips_prompts
        if self._skips_prompts:
            errors.add(framed.length <= skipped, "no_tokens", "only the prompt has any token")
        states = self.states(framed.rows(errors.ok), needs_tokens, decoder_start_id)
        kept_lengths = tf.where(needs_tokens, tf.gather(framed.length, states.order), 0)
        if self._skips_prompts:
            states = _pooled_after(
                states, splits_of(kept_lengths), tf.gather(skipped, states.order)
            )
        outputs = states.pools, packed(states.tokens, splits_of(kept_lengths))
        pools, hidden = place_rows(outputs, states.order, errors.rows)
        return errors.messages, errors.ok & framed.truncated, pools, tf.where(keep, hidden, "")

    def states(
        self, rows: TokenRows, keep_tokens: tf.Tensor, decoder_start_id: int | None = None
    ) -> HiddenStates:
        """Runs the model on framed `rows`. The scalar `keep_tokens` asks for each token's state."""
        settings = self._poolings, self.template, decoder_start_id
        network = self._plan.network
        is_shared = network.token_head or (network.classifier and self.template.pair)
        if tf.executing_eagerly() or not is_shared:
            return network.hidden_states(rows, keep_tokens, *settings)
        return self._shared_model(decoder_start_id)(rows, keep_tokens)

    def _share_model(
        self, decoder_start_id: int | None
    ) -> Callable[[TokenRows, tf.Tensor], HiddenStates]:
        """Returns the model as a `tf.function`, so that all the queues run one copy of it."""
        ints = tf.TensorSpec([None], tf.int32)
        settings = self._poolings, self.template, decoder_start_id
        return tf.function(
            lambda rows, keep: self._plan.network.hidden_states(rows, keep, *settings),
            input_signature=[TokenRows(ints, ints, ints), tf.TensorSpec([], tf.bool)],
            autograph=False,
        )

    def in_row_order(self, errors: RowErrors, states: HiddenStates, values: tf.Tensor) -> tf.Tensor:
        """Puts `values` `[good rows, width]`, in the order of `states`, back in the rows' order.

        Returns `[rows, width]` with zeros in the bad rows, or `[rows, 0]` if the rows are too many.
        """
        return place_column(
            values[:, : errors.checked_width(self._widest_output)], states.order, errors.rows
        )

    def distance_from_unknown(self, errors: RowErrors, states: HiddenStates) -> tf.Tensor:
        """Returns how far each row's mean state is from the unknown token's, `[rows]`."""
        distance = tf.norm(states.pools["mean"] - self._unknown_mean, axis=1)
        return place_column(distance, states.order, errors.rows)

    @cached_property
    def _unknown_mean(self) -> np.ndarray:
        """This is the mean state of the unknown token's text, `[1, width]`.

        It is worked out at once, even while a signature is being traced.
        """
        with tf.init_scope():
            ids = tf.constant(self.unknown_row()["token_ids"])
            rows = TokenRows.from_padded(ids[None], tf.size(ids)[None])
            return self.states(rows, tf.constant(False)).pools["mean"].numpy()

    def _ids_of(self, text: str) -> list[int]:
        return self._plan.bundle.tokenizer.reference(prepared(self.template, [text]))[0]

    def _model_accepts(self, ids: Sequence[int] | np.ndarray) -> bool:
        """Tells whether there are any `ids` `[tokens]`, and the model has an embedding for each."""
        return len(ids) > 0 and min(ids) >= 0 and max(ids) < self.vocab_size

    def unknown_row(self) -> Features:
        """Returns the framed text that `distance_from_unknown` is measured from."""
        template = self.template
        ids = self._ids_of(self.special.unknown_token)
        ids = [*template.prefix, *ids[: template.room()], *template.suffix][: template.length]
        return features(ids, padding_mask=[id_ != template.masked_id for id_ in ids])

    def reference_answers(self, forward: Forward, pairs: bool = False) -> list[_ReferenceAnswer]:
        """Returns each text or pair to check as its `case`, its row, and what `forward` gave.

        The last of the texts is the unknown token's, and its case is empty.
        """
        if pairs not in self._answers:
            rows_by_case = self._reference_rows(pairs)
            rows = list(rows_by_case.values())
            cases = [self.case(case) for case in rows_by_case]
            if not pairs:
                rows.append(self.unknown_row())
                cases.append({})
            head = self._plan.network.classifier
            if head and head.decoder_start_id is not None:
                for row in rows:
                    row["decoder_ids"] = np.insert(row["token_ids"][:-1], 0, head.decoder_start_id)
            self._answers[pairs] = list(zip(cases, rows, forward.encode(rows), strict=True))
        return self._answers[pairs]

    def case(self, case: Case) -> Answers:
        """Returns the start of a stored answer: `text`, any `text_pair`, and `truncated`."""
        is_cut = sum(len(self._ids_of(text)) for text in case) > self.template.room(len(case))
        return dict(zip(("text", "text_pair"), case, strict=False)) | {"truncated": is_cut}

    def overflowing(self) -> list[str]:
        """Returns one text that is too long for the window, or none if checking it is too slow."""
        window = self.template.length
        # Each repeat has at least four tokens.
        text = "One, two. " * (window // 4 + 1)
        if window <= LONGEST_CHECKED and len(text) <= self._plan.limits.max_text_bytes:
            return [text]
        return []

    def long_texts(self) -> list[str]:
        """Returns the plan's long texts for one text in this encoder's window."""
        return self._plan.long_texts(self.template.room())

    def checked_pairs(self) -> list[tuple[str, str]]:
        """Returns the pairs of texts to check."""
        sample = self._plan.sample
        pairs = [(PROMPTS[0], PROMPTS[1]), (PROMPTS[2], "")]
        pairs += [(text, f"Three {text}") for text in self.overflowing()]
        pairs += zip(sample[::2], sample[1::2], strict=False)
        return [pair for pair in pairs if all(map(self._fits, pair))]

    def _fits(self, text: str) -> bool:
        return len(text.encode()) <= self._plan.limits.max_text_bytes

    def _reference_rows(self, pairs: bool) -> dict[Case, Features]:
        """Chooses the texts or the pairs to check, and returns the framed row of each."""
        special = f"a {''.join(self.special.special_tokens[:3])} b"
        texts = [*PROMPTS, "", self.special.unknown_token, special, DISPUTED, *self.overflowing()]
        texts += [*self.long_texts(), *self._plan.sample]
        singles = [(text,) for text in texts if self._fits(text)]
        rows = self.rows_of(self.checked_pairs() if pairs else singles)
        if not pairs and not any(case[0] for case in rows):
            raise InputError(
                f"The model has {self.vocab_size:,} embeddings, and takes none of this tokenizer's "
                "texts. Attach the tokenizer that the model was trained with."
            )
        return rows

    def rows_of(self, cases: Sequence[Case]) -> dict[Case, Features]:
        """Returns each case as the source's own preprocessor frames it, without the padding.

        Each feature is `[tokens]`. A case is left out if the preprocessor cannot frame it, or if it
        has an id that the model does not take.
        """
        template, bundle = self.template, self._plan.bundle
        prefix = template.feature_prefixes[0]
        rows = {}
        for case, padded in bundle.preprocessor.features(cases, template).items():
            ids = padded[f"{prefix}token_ids"]
            # With no mask, only the padding at the end is known to be padding.
            before_end_padding = np.cumsum((ids != template.pad_id)[::-1])[::-1] > 0
            mask = padded.get(f"{prefix}padding_mask", before_end_padding)
            visible = np.flatnonzero(mask)
            start = visible.min(initial=0 if template.padding_side == "right" else len(ids))
            unpadded = slice(start, visible.max(initial=-1) + 1)
            row_ids = ids[unpadded]
            if self._model_accepts(row_ids):
                segments = padded.get("segment_ids", np.zeros_like(ids))[unpadded]
                rows[case] = features(row_ids, segment_ids=segments, padding_mask=mask[unpadded])
        return rows


def _prompted_pairs(
    tokenizer: GraphTokenizer,
    prompt: PairPrompt,
    window: int,
    query: tf.Tensor,
    document: tf.Tensor,
) -> FramedTexts:
    """Frames each `query` and `document`, both `[rows]`, as `CrossEncoder` frames a chat."""
    before, between, after = prompt.texts
    ids, splits = tokenizer.ids(tf.strings.join([before, query, between, document, after]))
    if prompt.closing_ids:
        row = row_of(splits)
        index = tf.range(tf.size(ids)) - tf.gather(splits, row) - (window - len(prompt.closing_ids))
        closes = (index >= 0) & (tf.gather(lengths_of(splits), row) >= window)
        closing = tf.gather(prompt.closing_ids, index % len(prompt.closing_ids))
        ids = tf.where(closes, closing, ids)
    return FramedTexts(InputTemplate(length=window), [(ids, splits)])


def _pooled_after(states: HiddenStates, splits: tf.Tensor, skipped: tf.Tensor) -> HiddenStates:
    """Pools `states` again, without the first `skipped` `[rows]` tokens of each row.

    `splits` `[rows + 1]` says where each row starts in `states.tokens`.
    """
    row = row_of(splits)
    visible = tf.range(tf.size(row)) - tf.gather(splits, row) >= tf.gather(skipped, row)
    pools = {kind: pool(kind, states.tokens, splits, visible, skipped) for kind in states.pools}
    return states._replace(pools=pools)


def json_ready(values: dict[str, Any]) -> Answers:
    """Returns `values` as JSON holds them, with no more digits than the checks need."""

    def listed(value: np.ndarray) -> Any:
        if value.dtype.kind == "f":
            value = value.astype(float).round(_STORED_DECIMALS)
        return value.tolist()

    return {
        name: value if isinstance(value, str) else listed(np.asarray(value))
        for name, value in values.items()
    }
