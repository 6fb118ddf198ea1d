"""Builds `embed` and `inspect`, which give a text's hidden states, pooled or for each token."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.encode import embed_gives_sentence
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors, widest
from tfexport.exporting.signatures.shared.text_encoder import (
    LONGEST_CHECKED,
    TextEncoder,
    json_ready,
)
from tfexport.format.manifest_sections import EncoderInfo
from tfexport.format.payloads import Tensors
from tfexport.models.hidden_states import HiddenStates
from tfexport.models.tuned.heads import sentence_embedding
from tfexport.ops.batching.columns import place_column
from tfexport.ops.ragged import spans
from tfexport.sources.references import heads
from tfexport.sources.references.expected import Answers, Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import require

# How many features of each token's hidden state are stored. The embedding covers them all.
_STORED_FEATURES = 8


class EmbedBuilder(SignatureBuilder):
    """Builds `embed` and `inspect`, and stores the cases that other encoder signatures build on."""

    signatures = ("embed", "inspect")
    default_rank = DefaultRank.EMBED
    runs_model = True

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        if self.bundle.model:
            self._encoder = plan.shared(TextEncoder)

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.bundle.model else ()

    @property
    def _has_sentence(self) -> bool:
        return embed_gives_sentence(self.plan)

    def embed(self, text: tf.Tensor) -> Outputs:
        """Returns the mean hidden state of each of `text` `[rows]`, as `embedding` `[rows, width]`.

        `distance_from_unknown` and `truncated` are `[rows]`. If `embed_gives_sentence`, there is
        also `sentence_embedding` `[rows, dimensions]`.
        """
        errors = RowErrors(text, self.limits, padded_outputs=2)
        states, truncated = self._encoder.encode(errors, [errors.checked_text(text)])
        return self._embeddings(errors, states, truncated)

    def inspect(self, text: tf.Tensor) -> Outputs:
        """Returns the outputs of `embed` for `text` `[rows]`, and each token's hidden state.

        It adds `token_ids` `[rows, tokens]`, with any start and end tokens, `length` `[rows]` and
        `token_embeddings` `[rows, tokens, width]`.
        """
        errors = RowErrors(text, self.limits)
        width = self._encoder.width
        text = errors.checked_text(text)
        framed = self._encoder.framed(errors, text)
        # The cap keeps `length * width` from overflowing.
        length = tf.minimum(framed.length, tf.int32.max // (2 * width))
        errors.check_width(length * width, beside=length + 2 * width)
        states, truncated = self._encoder.encode(errors, [text], keep_tokens=True)
        rows = framed.rows(errors.ok)
        length = errors.clear(framed.length)
        max_length = widest(length)

        # The states come end to end, longest row first. This moves them to their padded rows.
        starts = states.order * max_length
        positions = spans(starts, starts + tf.gather(length, states.order))
        tokens = place_column(states.tokens, positions, errors.rows * max_length)
        return self._embeddings(errors, states, truncated) | {
            "token_ids": errors.dense(rows.ids, rows.splits),
            "length": length,
            "token_embeddings": tf.reshape(tokens, [errors.rows, max_length, width]),
        }

    def _embeddings(self, errors: RowErrors, states: HiddenStates, truncated: tf.Tensor) -> Outputs:
        """Returns the outputs of `embed`, in the request's order. `truncated` is `[rows]`."""
        vectors = {"embedding": states.pools["mean"]}
        if self._has_sentence and (head := self.plan.network.loaded_weights().sentence):
            vectors["sentence_embedding"] = sentence_embedding(head, states.pools)
        return errors.reply(
            **{name: self._encoder.in_row_order(errors, states, v) for name, v in vectors.items()},
            distance_from_unknown=self._encoder.distance_from_unknown(errors, states),
            truncated=truncated,
        )

    def manifest_fields(self) -> dict[str, Any]:
        template = self._encoder.template
        sentence = self.plan.network.sentence
        assert self.bundle.model
        encoder = EncoderInfo(
            architecture=self.bundle.model.architecture,
            parameters=self.plan.network.parameters,
            width=self._encoder.width,
            window=template.length,
            is_decoder=not self.plan.network.has_encoder,
            prefix=template.prefix,
            suffix=template.suffix,
            sentence_pooling=list(sentence.poolings) if sentence and self._has_sentence else None,
            **asdict(self._encoder.special),
        )
        return {"encoder": encoder}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        answers = self._encoder.reference_answers(forward)
        # The last answer is the unknown token's, which is no case of its own.
        cases = answers[:-1]
        *means, unknown_mean = (
            states["hidden"][row["padding_mask"] > 0].mean(0, "float64")
            for _, row, states in answers
        )
        for (answer, row, states), mean in zip(cases, means, strict=True):
            values = {
                "token_ids": row["token_ids"],
                "embedding": mean,
                "distance_from_unknown": np.linalg.norm(mean - unknown_mean),
            }
            # The states of a longer row may be more than one reply can hold.
            if len(row["token_ids"]) <= LONGEST_CHECKED:
                values["token_embeddings"] = states["hidden"][:, :_STORED_FEATURES]
            if self._has_sentence and (head := self.plan.network.sentence):
                values["sentence_embedding"] = heads.sentence_embedding(head, row, states)
            answer |= json_ready(values)
        expected.encoder["texts"] = [answer for answer, _, _ in cases]

    @staticmethod
    def check_embed(run: CheckRun, signature: str = "embed") -> None:
        for case, row in run.answers(signature, "texts"):
            _check_embeddings(run, signature, case, row)

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        cls.check_embed(run, "serving_default")

    @staticmethod
    def check_inspect(run: CheckRun) -> None:
        cases = [case for case in run.expected.encoder["texts"] if "token_embeddings" in case]
        for case, row in run.replies_to("inspect", cases):
            length = row["length"]
            num_features = len(case["token_embeddings"][0])
            require("inspect", case["text"], row["token_ids"][:length].tolist(), case["token_ids"])
            _check_embeddings(run, "inspect", case, row)
            states = row["token_embeddings"][:length]
            run.require_close("inspect", "token_embeddings", case, states[:, :num_features], states)


def _check_embeddings(run: CheckRun, signature: str, case: Answers, row: Tensors) -> None:
    """Compares the outputs of `embed`, in one row of a reply, with a stored case."""
    run.require_close(signature, "embedding", case, row["embedding"])
    norm = np.linalg.norm(row["embedding"])
    run.require_close(signature, "distance_from_unknown", case, row["distance_from_unknown"], norm)
    if "sentence_embedding" in case:
        run.require_close(signature, "sentence_embedding", case, row["sentence_embedding"])
