"""Builds `encode_sparse`, which gives SPLADE's vector as `SparseEncoder.encode` does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.base import DefaultRank
from tfexport.exporting.signatures.encode import prompted, sentence_transformers_of
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.text_encoder import json_ready
from tfexport.exporting.signatures.shared.token_heads import TokenHeadBuilder
from tfexport.format.manifest_sections import SparseInfo
from tfexport.format.signature_record import Input
from tfexport.format.signatures import SIGNATURES
from tfexport.models.tuned.layers import loop
from tfexport.models.tuned.weights import SparseHead
from tfexport.ops.batching.columns import packed, unpacked
from tfexport.ops.ragged import positions
from tfexport.sources.preprocessors import Case
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.hard_texts import PROMPTS
from tfexport.sources.references.models import Forward
from tfexport.tokenizer.framing import TokenRows

# Logits for the whole vocabulary are held for this many tokens at a time.
_TOKENS_AT_ONCE = 128
# A check stores this many of a vector's largest values, and the mean of all.
_STORED_VALUES = 256


class EncodeSparseBuilder(TokenHeadBuilder):
    """Builds `encode_sparse` for a `SparseEncoder`, or on request for a masked language model."""

    signatures = ("encode_sparse",)
    default_rank = DefaultRank.ENCODE

    def supported_signatures(self) -> Sequence[str]:
        head = self.plan.network.token_head if self.bundle.model else None
        return self.signatures if head and head.kind == "fill_mask" else ()

    def exported_signatures(self) -> list[str]:
        # Only sentence-transformers' files tell SPLADE from any other masked language model.
        is_meant = self.bundle.model and (self.plan.network.sparse or self.plan.options.signatures)
        return super().exported_signatures() if is_meant else []

    def inputs(self, signature: str) -> Mapping[str, Input]:
        return SIGNATURES[signature].inputs

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self, signature)

    @property
    def _sparse(self) -> SparseHead:
        return self.plan.network.sparse or SparseHead()

    def serving_default(self, text: tf.Tensor) -> Outputs:
        """Runs `encode_sparse` on `text` `[rows]`, with the default prompt."""
        return self.encode_sparse(text, tf.zeros_like(text))

    def encode_sparse(self, text: tf.Tensor, prompt_name: tf.Tensor) -> Outputs:
        """Embeds each of `text` after the prompt that `prompt_name` names. Both are `[rows]`.

        Returns the vector's entries that are not 0, as ascending `indices` and their `values`
        `[rows, entries]`. `length` and `truncated` are `[rows]`.
        """
        errors = RowErrors(text, self.limits, padded_outputs=2)
        text, _ = prompted(errors, text, prompt_name, self._sparse.settings.by_name)
        framed = self.encoder.framed(errors, text)
        errors.check_model_tokens(framed.length)
        # A row that the reply has no room for only counts its entries.
        room = tf.fill([errors.rows], errors.max_width())
        length, indices, values = self.in_batches(framed.rows(errors.ok), self._entries, room)
        errors.check_width(length)
        return errors.reply(
            indices=errors.dense(*unpacked(indices, tf.int32)),
            values=errors.dense(*unpacked(values, tf.float32)),
            length=errors.clear(length),
            truncated=errors.ok & framed.truncated,
        )

    def _entries(self, hidden: tf.Tensor, rows: TokenRows, room: tf.Tensor) -> Any:
        """Returns each row's number of entries, and its packed indices and values, all `[rows]`.

        `hidden` is `[tokens, width]`.
        """

        def next_row(lengths: tf.Tensor, indices: tf.Tensor, values: tf.Tensor) -> Any:
            row = tf.size(lengths)
            vector = self._vector(hidden[rows.splits[row] : rows.splits[row + 1]])
            found = positions(vector > 0)
            kept = found[: tf.where(tf.size(found) <= room[row], tf.size(found), 0)]
            splits = tf.stack([0, tf.size(kept)])
            return (
                tf.concat([lengths, [tf.size(found)]], 0),
                tf.concat([indices, packed(kept, splits)], 0),
                tf.concat([values, packed(tf.gather(vector, kept), splits)], 0),
            )

        start = tf.zeros([0], tf.int32), tf.zeros([0], tf.string), tf.zeros([0], tf.string)
        return tuple(loop(lambda lengths, *_: tf.size(lengths) < tf.size(room), next_row, *start))

    def _vector(self, hidden: tf.Tensor) -> tf.Tensor:
        """Pools one row's `hidden` `[tokens, width]` to `[vocab_size]`."""
        head = self._sparse
        pool = tf.reduce_max if head.pooling == "max" else tf.reduce_sum

        def next_chunk(start: tf.Tensor, vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            end = start + _TOKENS_AT_ONCE
            weights = tf.nn.relu(self.plan.network.token_logits(hidden[start:end]))
            if head.pooling == "max":
                # The logarithm keeps the order, so only the largest needs it.
                weights = tf.reduce_max(weights, 0, keepdims=True)
            for _ in range(head.num_logs):
                weights = tf.math.log1p(weights)
            weights = pool(weights, 0)
            return end, tf.maximum(vector, weights) if head.pooling == "max" else vector + weights

        return loop(lambda start, _: start < tf.shape(hidden)[0], next_chunk, 0, tf.zeros([1]))[1]

    def manifest_fields(self) -> dict[str, Any]:
        head = self._sparse
        settings = head.settings
        vocab_size = self.plan.network.vocab_size
        sparse = SparseInfo(
            vocab_size, head.pooling, settings.prompts, settings.default_prompt_name
        )
        return {"sparse": sparse}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        head = self._sparse
        prompts = head.settings.by_name
        texts = [*PROMPTS, *self.encoder.overflowing(), *self.plan.sample]
        requests = [(text, "") for text in texts]
        requests += [(PROMPTS[0], name) for name, prompt in prompts.items() if name and prompt]
        cases: dict[Case, tuple[str, str]] = {
            (prompts[name] + text,): (text, name) for text, name in requests
        }
        rows = self.encoder.rows_of(list(cases))
        if library := sentence_transformers_of(self.plan, forward):
            window = self.encoder.template.length
            vectors = library.embed_sparse([cases[case] for case in rows], window)
        else:
            vectors = []
            for logits in self.reference_logits(forward, list(rows.values())):
                weights = np.maximum(logits, 0)
                for _ in range(head.num_logs):
                    weights = np.log1p(weights)
                vectors.append(weights.max(0) if head.pooling == "max" else weights.sum(0))
        expected.encoder["encode_sparse"] = []
        for case, vector in zip(rows, vectors, strict=True):
            text, name = cases[case]
            largest = np.argsort(-vector, kind="stable")[:_STORED_VALUES]
            answer = {"indices": largest, "values": vector[largest], "mean": vector.mean()}
            answer = json_ready(answer | {"text": text, "prompt_name": name})
            expected.encoder["encode_sparse"].append(self.encoder.case(case) | answer)

    @staticmethod
    def check_encode_sparse(run: CheckRun, signature: str = "encode_sparse") -> None:
        assert run.manifest.sparse
        cases = run.expected.encoder["encode_sparse"]
        if signature == "serving_default":
            cases = [case for case in cases if not case["prompt_name"]]
        for case, row in run.replies_to(signature, cases):
            vector = np.zeros(run.manifest.sparse.dimensions)
            vector[row["indices"][: row["length"]]] = row["values"][: row["length"]]
            run.require_close(signature, "values", case, vector[case["indices"]])
            run.require_close(signature, "mean", case, np.array(vector.mean()))

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        cls.check_encode_sparse(run, "serving_default")
