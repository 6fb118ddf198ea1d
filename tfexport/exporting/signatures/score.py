"""Builds `score`, `score_ids` and `top_logprobs`, which give each token's log-probability."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.prompts import Prompts
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors, widest
from tfexport.exporting.signatures.shared.text_encoder import json_ready
from tfexport.format.signatures import MAX_TOP_K
from tfexport.models.decoding.scoring import ScoreTable
from tfexport.ops.batching.columns import packed, place_column, unpacked
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.batching.shared_function import SharedFunction
from tfexport.ops.ragged import row_of, select, splits_of, to_dense
from tfexport.sources.references.expected import Continuation, Expected
from tfexport.sources.references.hard_texts import PASSAGE
from tfexport.sources.references.models import Forward, features
from tfexport.sources.references.parity import ask, require
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import FIRST, InputTemplate, slots

# `top_logprobs` is checked on this many of the likeliest tokens at each position.
_CHECKED_TOP_K = 3
# This many are stored for each position of the passage that `measure_distance` reads.
_STORED_TOP_K = 32
_TOP_OUTPUTS = ("logprobs", "top_ids", "top_logprobs")


class ScoreBuilder(SignatureBuilder):
    """Builds the signatures that score given tokens, for a decoder-only model.

    They are checked on the continuations that `GenerateBuilder` stores.
    """

    signatures = ("score", "score_ids", "top_logprobs")
    builds_on = "generate"
    runs_model = True

    def supported_signatures(self) -> Sequence[str]:
        if self.bundle.generation and not self.plan.network.has_encoder:
            return self.signatures
        return ()

    @cached_property
    def _shared_function(self) -> SharedFunction:
        return SharedFunction()

    def resources(self) -> Sequence[Any]:
        return [self._shared_function]

    @cached_property
    def _run(self) -> Any:
        """This is the scoring graph, traced once for all three signatures.

        It takes `ids` `[rows, tokens]`, `length` `[rows]` and a scalar `k`, and returns
        `[rows, tokens, 1 + 2k]`: each token's log-probability, and then the id and the
        log-probability of each of the `k` likeliest tokens in its position.
        """

        def batch(columns: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            """Maps packed ids and `k`, each `[batch]`, to packed scores `[batch]`."""
            packed_ids, k = columns
            ids, splits = unpacked(packed_ids, tf.int32)
            scores = ScoreTable(TokenRows(ids, tf.zeros_like(ids), splits), widest(k))
            table = self.plan.network.log_probabilities(scores)
            # A batch mixes requests, so each row keeps only the columns of its own `k`.
            is_requested = tf.sequence_mask(
                tf.gather(1 + 2 * k, row_of(splits)), tf.shape(table)[1]
            )
            return packed(select(table, is_requested), splits_of(scores.length * (1 + 2 * k)))

        def run(ids: tf.Tensor, length: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
            rows = TokenRows.from_padded(ids, length)
            queue = BatchQueue(self.plan.batch_thread, "score", batch, self._shared_function)
            columns = packed(rows.ids, rows.splits), tf.fill(tf.shape(length), k)
            order, packed_scores = queue.in_slices(columns, length)
            flat = unpacked(place_column(packed_scores, order, tf.size(length)), tf.float32)
            shape = [tf.size(length), tf.shape(ids)[1], 1 + 2 * k]
            return tf.reshape(to_dense(*flat, shape[1] * shape[2]), shape)

        return tf.function(
            run,
            input_signature=[tf.TensorSpec([None] * rank, tf.int32) for rank in (2, 1, 0)],
            autograph=False,
        )

    def score(self, text: tf.Tensor) -> Outputs:
        """Tokenizes and scores `text` `[rows]`, after the model's start tokens, if it has any.

        Returns `token_ids` and `logprobs` `[rows, tokens]`, without the start tokens, and `length`
        and `scored_from` `[rows]`. `scored_from` is 1 where nothing precedes the first token.
        """
        errors = RowErrors(text, self.limits, padded_outputs=2)
        prompts = Prompts(self.plan)
        prefix = prompts.settings.prompt.prefix
        prefix_length = len(prefix)
        template = InputTemplate(slots([*prefix, FIRST]), length=prompts.window)
        ids, length = self._checked(errors, *prompts.from_text(errors, text, template))
        return errors.reply(
            token_ids=ids[:, prefix_length:],
            length=tf.maximum(length - prefix_length, 0),
            logprobs=self._run(ids, length, 0)[:, prefix_length:, 0],
            scored_from=errors.clear(tf.fill([errors.rows], 0 if prefix_length else 1)),
        )

    def score_ids(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        """Scores `token_ids` `[rows, tokens]` of `length` `[rows]`, adding no start token.

        Returns `logprobs` `[rows, tokens]` and `scored_from` `[rows]`.
        """
        errors = RowErrors(length, self.limits)
        ids, checked_length = self._checked(errors, token_ids, length)
        return errors.reply(
            logprobs=self._run(ids, checked_length, 0)[:, :, 0],
            scored_from=errors.clear(tf.ones_like(length)),
        )

    def top_logprobs(self, token_ids: tf.Tensor, length: tf.Tensor, k: tf.Tensor) -> Outputs:
        """Returns the outputs of `score_ids`, and the `k` likeliest tokens in each position.

        `token_ids` is `[rows, tokens]`, and `length` and `k` are `[rows]`. `top_ids` and
        `top_logprobs` are `[rows, longest length, largest k]`, with zeros past a row's own `k`.
        """
        errors = RowErrors(length, self.limits, padded_outputs=3)
        max_k = min(MAX_TOP_K, self.plan.network.vocab_size)
        errors.add((k < 1) | (k > max_k), "invalid_option", f"k must be from 1 to {max_k}")
        ids, length = Prompts(self.plan).checked(errors, token_ids, length)
        errors.check_width(length * widest(errors.clear(k)))
        ids, length = self._checked(errors, ids, errors.clear(length))
        k = errors.clear(k)
        table = self._run(ids[:, : widest(length)], length, widest(k))
        is_requested = tf.sequence_mask(k, widest(k))[:, None]
        return errors.reply(
            top_ids=tf.cast(tf.where(is_requested, table[:, :, 1::2], 0.0), tf.int32),
            top_logprobs=tf.where(is_requested, table[:, :, 2::2], 0.0),
            logprobs=table[:, :, 0],
            scored_from=errors.clear(tf.ones_like(length)),
        )

    def _checked(
        self, errors: RowErrors, ids: tf.Tensor, length: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Checks `ids` `[rows, tokens]` and `length` `[rows]`, and zeroes the bad rows of both."""
        ids, length = Prompts(self.plan).checked(errors, ids, length)
        errors.check_model_tokens(length)
        return tf.where(errors.ok[:, None], ids, 0), errors.clear(length)

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        """Stores the reference's likeliest tokens all through a passage, for `measure_distance`."""
        if self.plan.network.dtype == "float32":
            return
        prompts = Prompts(self.plan)
        vocab_size = self.plan.network.vocab_size
        (passage_ids,) = self.bundle.tokenizer.reference([PASSAGE])
        ids = [
            *prompts.settings.prompt.prefix,
            *(id_ for id_ in passage_ids if 0 <= id_ < vocab_size),
        ]
        ids = ids[: prompts.window]
        (logprobs,) = forward.next_tokens([features(ids[:-1])], [len(ids) - 1])
        top_ids = np.argsort(-logprobs, kind="stable")[:, :_STORED_TOP_K]
        case = {"top_ids": top_ids, "top_logprobs": np.take_along_axis(logprobs, top_ids, 1)}
        expected.encoder["distance"] = [json_ready(case | {"token_ids": ids})]

    @staticmethod
    def check_score_ids(run: CheckRun) -> None:
        for cases in run.continuations():
            reply = ask(run.served, "score_ids", [x.prompt + x.ids for x in cases.values()])
            for (text, case), row in zip(cases.items(), reply["logprobs"], strict=True):
                got = row[len(case.prompt) :][: len(case.ids)]
                _require_close(run, "score_ids", text, got, case.logprobs)

    @staticmethod
    def check_top_logprobs(run: CheckRun) -> None:
        for cases in run.continuations():
            rows = [case.prompt + case.ids for case in cases.values()]
            reply = ask(run.served, "top_logprobs", rows, k=_CHECKED_TOP_K)
            for row, (text, case) in enumerate(cases.items()):
                continuation = slice(len(case.prompt), len(rows[row]))
                outputs = (reply[name][row, continuation] for name in _TOP_OUTPUTS)
                _check_likeliest(run, text, case, *outputs)

    @staticmethod
    def check_score(run: CheckRun) -> None:
        """Checks, on one request's worth of prompts, that a text is scored as its ids are."""
        assert run.manifest.model
        cases = next(run.continuations())
        prefix = run.manifest.model.prompt_prefix
        suffix = run.manifest.model.prompt_suffix
        rows = [case.prompt[: len(case.prompt) - len(suffix)] for case in cases.values()]
        reply = ask(run.served, "score", list(cases))
        by_ids = ask(run.served, "score_ids", rows)["logprobs"]
        for row, text in enumerate(cases):
            size = reply["length"][row]
            wanted = rows[row][len(prefix) :]
            require("score", text, reply["token_ids"][row, :size].tolist(), wanted)
            _require_close(
                run, "score", text, reply["logprobs"][row, :size], by_ids[row, len(prefix) :][:size]
            )


def _check_likeliest(
    run: CheckRun,
    text: str,
    case: Continuation,
    logprobs: np.ndarray,
    top_ids: np.ndarray,
    top_logprobs: np.ndarray,
) -> None:
    """Compares a row of `top_logprobs` with a stored continuation.

    `logprobs` is `[steps]`, and the other two arrays are `[steps, k]`.
    """
    _require_close(run, "top_logprobs", text, logprobs, case.logprobs)
    wanted = np.array(case.top_logprobs)
    _require_close(run, "top_logprobs", text, top_logprobs, wanted[:, :_CHECKED_TOP_K])
    # From the first near tie on, the order is open.
    settled = np.cumprod(-np.diff(wanted) > 2 * run.rounding.logits, 1, bool)[:, :_CHECKED_TOP_K]
    wanted_ids = np.array(case.top_ids)[:, :_CHECKED_TOP_K]
    require("top_logprobs (ids)", text, top_ids[settled].tolist(), wanted_ids[settled].tolist())


def _require_close(
    run: CheckRun, signature: str, text: str, got: np.ndarray, wanted: Sequence[float] | np.ndarray
) -> None:
    """Raises if two arrays of log-probabilities, of one shape, differ by more than rounding."""
    if not np.allclose(got, wanted, rtol=0, atol=run.rounding.logits):
        require(signature, text, got.tolist(), list(wanted))
