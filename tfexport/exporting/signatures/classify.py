"""Builds `classify` and `classify_pair`, which label a text or a pair of texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.errors import UnservableHeadError
from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.encode import sentence_transformers_of
from tfexport.exporting.signatures.shared.checks import CheckRun, texts_of_case
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.text_encoder import TextEncoder, json_ready
from tfexport.format.manifest_sections import ClassifierInfo
from tfexport.format.payloads import Tensors, request
from tfexport.format.reranking import scorer
from tfexport.models.tuned.heads import apply_dense
from tfexport.models.tuned.weights import Classifier
from tfexport.ops.batching.columns import place_column
from tfexport.sources.hf.source import HFSource
from tfexport.sources.references import heads
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.hard_texts import PROMPTS
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import require

_UNTRAINED_HEAD = (
    "This classifier's head looks untrained: its biases are still all zero, so classify gives "
    "random labels. Train it first. KerasHub's from_preset leaves the head of a Hugging Face "
    "classifier random; to serve the trained one, export it by name, as org/model."
)


class ClassifyBuilder(SignatureBuilder):
    """Builds `classify` and `classify_pair`, for a model with a sequence-classification head."""

    signatures = ("classify", "classify_pair")
    default_rank = DefaultRank.HEAD
    builds_on = "embed"
    runs_model = True

    def supported_signatures(self) -> Sequence[str]:
        if not (self.bundle.model and self.plan.network.classifier):
            return ()
        takes_pairs = self.bundle.model_template.pair or self._head.pair_prompt
        return self.signatures if takes_pairs else ("classify",)

    @property
    def _head(self) -> Classifier:
        """This describes the head. Its weights are not read yet."""
        assert self.plan.network.classifier
        return self.plan.network.classifier

    def classify(self, text: tf.Tensor) -> Outputs:
        """Labels each of `text` `[rows]`.

        Returns `logits` and `probabilities` `[rows, labels]`, and `label`, `label_id` and
        `truncated` `[rows]`. A head with no activation gives no `probabilities`.
        """
        return self._classify(text)

    def classify_pair(self, text: tf.Tensor, text_pair: tf.Tensor) -> Outputs:
        """Labels each pair of `text` and `text_pair`, both `[rows]`, with `classify`'s outputs."""
        return self._classify(text, text_pair)

    def _classify(self, *texts: tf.Tensor) -> Outputs:
        """Returns the outputs of `classify` for one or two tensors of texts, each `[rows]`."""
        head = self.plan.network.loaded_weights().classifier
        encoder = self.plan.shared(TextEncoder)
        assert head
        errors = RowErrors(texts[0], self.limits, padded_outputs=2)
        checked = [errors.checked_text(text) for text in texts]
        states, truncated = encoder.encode(errors, checked, decoder_start_id=head.decoder_start_id)
        logits = apply_dense(head.layers, states.pools[head.pooling])
        if head.verdict_ids:
            verdicts = tf.gather(self.plan.network.token_logits(logits), head.verdict_ids, axis=1)
            logits = verdicts[:, :1] - tf.reduce_sum(verdicts[:, 1:], 1, keepdims=True)
        scores = {"logits": logits}
        if head.activation != "none":
            activation = tf.sigmoid if head.activation == "sigmoid" else tf.nn.softmax
            scores["probabilities"] = activation(logits)
        label_id = place_column(tf.argmax(logits, 1, tf.int32), states.order, errors.rows)
        return errors.reply(
            **{
                name: encoder.in_row_order(errors, states, values)
                for name, values in scores.items()
            },
            label=errors.clear(tf.gather(self._head.labels, label_id)),
            label_id=label_id,
            truncated=truncated,
        )

    def warm_up_request(self, signature: str) -> Tensors:
        return request(signature, PROMPTS[:1], text_pair="Hi")

    def manifest_fields(self) -> dict[str, Any]:
        classifier = ClassifierInfo(
            labels=list(self._head.labels),
            activation=self._head.activation,
            looks_trained=not self.user_warnings(),
            rerank_activation=self._head.rerank_activation,
        )
        return {"classifier": classifier}

    def user_warnings(self) -> list[str]:
        """Warns if the head looks untrained.

        Keras and Transformers start a bias at zero, and the first step of training moves it.
        """
        # A ranking loss, with which published rerankers are trained, leaves the bias at zero.
        may_rank = isinstance(self.bundle.source, HFSource) and len(self._head.labels) == 1
        bias = self.plan.network.classifier_bias()
        if may_rank or bias is None or bias.any():
            return []
        return [_UNTRAINED_HEAD]

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        encoder = self.plan.shared(TextEncoder)
        if self._head.verdict_ids:
            self._record_verdicts(expected, forward)
            return
        pairs = encoder.reference_answers(forward, pairs=True) if encoder.template.pair else []
        # The texts' cases are the ones that `embed` stores, so this adds to them in place.
        for answer, row, states in encoder.reference_answers(forward) + pairs:
            answer |= json_ready(heads.classification(self._head, row, states))
        cases = expected.encoder["pairs"] = [answer for answer, _, _ in pairs]
        library = sentence_transformers_of(self.plan, forward)
        if library and cases and len(self._head.labels) == 1:
            text_pairs = [(case["text"], case["text_pair"]) for case in cases]
            scores = library.rerank(text_pairs, self.plan.options.sequence_length)
            for case, score in zip(cases, scores, strict=True):
                case |= json_ready({"rerank_score": score})

    def _record_verdicts(self, expected: Expected, forward: Forward) -> None:
        """Stores the scores of a language model that reranks, which only `CrossEncoder` defines."""
        encoder = self.plan.shared(TextEncoder)
        library = sentence_transformers_of(self.plan, forward)
        assert self._head.pair_prompt
        if not library:
            raise UnservableHeadError(
                "CrossEncoder", "only sentence-transformers, with default options, can check it"
            )
        answers = encoder.reference_answers(forward)
        all_logits = forward.token_logits([row for _, row, _ in answers])  # type: ignore[attr-defined]
        for (answer, _, _), logits in zip(answers, all_logits, strict=True):
            true, *false = logits[-1, list(self._head.verdict_ids)]
            answer |= json_ready({"logits": [true - sum(false)]})
        pairs = encoder.checked_pairs()
        before, between, after = self._head.pair_prompt.texts
        prompts = [before + query + between + document + after for query, document in pairs]
        window = encoder.template.length
        scored = zip(
            pairs,
            self.bundle.tokenizer.reference(prompts),
            library.rerank(pairs, window),
            strict=True,
        )
        expected.encoder["pairs"] = [
            {"text": query, "text_pair": document, "truncated": len(ids) > window}
            | json_ready({"rerank_score": score})
            for (query, document), ids, score in scored
        ]

    @staticmethod
    def check_classify(run: CheckRun, signature: str = "classify", kind: str = "texts") -> None:
        """Checks the scores and the label on the stored cases of one `kind`."""
        assert run.manifest.classifier
        for case, row in run.answers(signature, kind):
            for name in case.keys() & {"logits", "probabilities"}:
                run.require_close(signature, name, case, row[name])
            if "rerank_score" in case:
                score = scorer(run.manifest.classifier)(float(row["logits"][0]))
                run.require_close(signature, "rerank_score", case, np.array(score))
            wanted = case.get("probabilities") or case.get("logits") or [case["rerank_score"]]
            label_id = int(row["label_id"])
            # Any label that ties for the best within rounding will do.
            if wanted[label_id] < max(wanted) - 2 * run.rounding.values:
                require(
                    f"{signature} (label_id)", texts_of_case(case), label_id, int(np.argmax(wanted))
                )
            label = run.manifest.classifier.labels[label_id]
            require(
                f"{signature} (label)", texts_of_case(case), bytes(row["label"]).decode(), label
            )

    @classmethod
    def check_classify_pair(cls, run: CheckRun) -> None:
        cls.check_classify(run, "classify_pair", "pairs")

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        cls.check_classify(run, "serving_default")
