"""`embed` and `inspect`: the hidden states of a text, pooled or for each token."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.encode import embed_gives_sentence
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.pooled_states import LONGEST_CHECKED, TextEncoder, plain
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs, widest
from tfexport.format.manifest_sections import EncoderInfo
from tfexport.format.signatures import Tensors
from tfexport.models.hidden_states import HiddenStates
from tfexport.models.tuned.heads import sentence_embedding
from tfexport.ops.batching.columns import placed
from tfexport.ops.ragged import spans
from tfexport.sources.references import heads
from tfexport.sources.references.expected import Answers, Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import require

# How many features of each token's hidden state are stored. The embedding covers them all.
_FEATURES = 8


class EmbeddingTask(Task):
    signatures = ("embed", "inspect")
    default_rank, runs_model = 2, True

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        if self.bundle.model:
            self._encoder = plan.shared(TextEncoder)

    def available(self) -> Sequence[str]:
        return self.signatures if self.bundle.model else ()

    @property
    def _has_sentence(self) -> bool:
        return embed_gives_sentence(self.plan)

    def embed(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self.limits, padded_outputs=2)
        return self._embeddings(errors, *self._encoder.encode(errors, [errors.checked_text(text)]))

    def inspect(self, text: tf.Tensor) -> Outputs:
        errors, width = Errors(text, self.limits), self._encoder.width
        framed = self._encoder.framed(errors, text := errors.checked_text(text))
        length = tf.minimum(framed.length, tf.int32.max // (2 * width))
        errors.check_width(length * width, beside=length + 2 * width)
        states, truncated = self._encoder.encode(errors, [text], keep_tokens=True)
        rows, length = framed.rows(errors.ok), errors.clear(framed.length)
        columns = widest(length)

        starts = states.order * columns
        places = spans(starts, starts + tf.gather(length, states.order))
        tokens = placed(states.tokens, places, errors.rows * columns)
        return self._embeddings(errors, states, truncated) | {
            "token_ids": errors.dense(rows.ids, rows.splits),
            "length": length,
            "token_embeddings": tf.reshape(tokens, [errors.rows, columns, width]),
        }

    def _embeddings(self, errors: Errors, states: HiddenStates, truncated: tf.Tensor) -> Outputs:
        vectors = {"embedding": states.pools["mean"]}
        if self._has_sentence and (head := self.plan.network.heads().sentence):
            vectors["sentence_embedding"] = sentence_embedding(head, states.pools)
        return errors.reply(
            **{name: self._encoder.by_row(errors, states, v) for name, v in vectors.items()},
            distance_from_unknown=self._encoder.distance_from_unknown(errors, states),
            truncated=truncated,
        )

    def facts(self) -> dict[str, Any]:
        template, sentence = self._encoder.template, self.plan.network.sentence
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

    def record(self, expected: Expected, forward: Forward) -> None:
        *cases, _ = answers = self._encoder.reference_answers(forward)
        *means, unknown = (
            found["hidden"][row["padding_mask"] > 0].mean(0, "float64") for _, row, found in answers
        )
        for (answer, row, found), mean in zip(cases, means, strict=True):
            values = {
                "token_ids": row["token_ids"],
                "embedding": mean,
                "distance_from_unknown": np.linalg.norm(mean - unknown),
            }
            # The states of a longer row may be more than one reply can hold.
            if len(row["token_ids"]) <= LONGEST_CHECKED:
                values["token_embeddings"] = found["hidden"][:, :_FEATURES]
            if self._has_sentence and (head := self.plan.network.sentence):
                values["sentence_embedding"] = heads.sentence_embedding(head, row, found)
            answer |= plain(values)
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
            length, stored = row["length"], len(case["token_embeddings"][0])
            require("inspect", case["text"], row["token_ids"][:length].tolist(), case["token_ids"])
            _check_embeddings(run, "inspect", case, row)
            states = row["token_embeddings"][:length]
            run.require_close("inspect", "token_embeddings", case, states[:, :stored], states)


def _check_embeddings(run: CheckRun, signature: str, case: Answers, row: Tensors) -> None:
    run.require_close(signature, "embedding", case, row["embedding"])
    size = np.linalg.norm(row["embedding"])
    run.require_close(signature, "distance_from_unknown", case, row["distance_from_unknown"], size)
    if "sentence_embedding" in case:
        run.require_close(signature, "sentence_embedding", case, row["sentence_embedding"])
