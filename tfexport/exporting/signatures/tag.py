"""Builds `tag` and `tag_document`, which label each token of one window or of a whole text."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.text_encoder import json_ready
from tfexport.exporting.signatures.shared.token_heads import TokenHeadBuilder
from tfexport.exporting.signatures.shared.tolerances import FLOAT32
from tfexport.exporting.signatures.shared.windows import (
    SINGLE_WINDOW,
    checked_overlap,
    reference_cases,
    windows_of,
)
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.ops.batching.columns import packed, unpacked
from tfexport.ops.ragged import lengths_of, row_of, spans, splits_of
from tfexport.sources.references.expected import Answers, Expected
from tfexport.sources.references.models import Forward, log_softmax
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import TokenRows


class TagBuilder(TokenHeadBuilder):
    """Builds `tag` and `tag_document`, for a model with a token-classification head."""

    signatures = ("tag", "tag_document")

    def tag(self, text: tf.Tensor) -> Outputs:
        """Labels each token of `text` `[rows]` that fits the model's window.

        Returns `token_ids`, `start`, `end`, `label_id` and `probability` `[rows, tokens]`, and
        `length` and `truncated` `[rows]`. `start` and `end` count bytes.
        """
        one_window = tf.fill(tf.shape(text), SINGLE_WINDOW)
        no_errors = tf.fill(tf.shape(text), "")
        outputs = self._run(text, one_window, no_errors)
        return {name: values for name, values in outputs.items() if name != "window"}

    def tag_document(self, text: tf.Tensor, overlap: tf.Tensor) -> Outputs:
        """Labels all of `text` `[rows]`, in windows that share `overlap` `[rows]` tokens.

        Returns the outputs of `tag` for all windows end to end, without `truncated`, and with each
        token's `window` `[rows, tokens]`.
        """
        errors = RowErrors(text, self.limits)
        outputs = self._run(text, checked_overlap(errors, overlap), errors.messages)
        return {name: values for name, values in outputs.items() if name != "truncated"}

    @cached_property
    def _run(self) -> Callable[..., Outputs]:
        """This is `_tag`, traced once for both signatures."""
        return self.shared_by_signatures(self._tag, tf.string, tf.int32, tf.string)

    def _tag(self, text: tf.Tensor, overlap: tf.Tensor, messages: tf.Tensor) -> Outputs:
        """Returns the outputs of both signatures. Each input is `[rows]`.

        `messages` are the errors that the rows have so far.
        """
        errors = RowErrors(text, self.limits, padded_outputs=6)
        errors.messages = messages
        windows = windows_of(self.plan, errors, text, overlap, has_token_outputs=True)
        labels, probabilities = self.in_batches(windows.framed, self._best_labels)
        # Each token to report has an index among the model's inputs, which have special tokens
        # too, and one among the texts' tokens.
        input_first = windows.framed.splits[:-1] + windows.offset
        input_index = spans(input_first, input_first + windows.size)
        text_index = spans(windows.first, windows.first + windows.size)
        window_splits = splits_of(windows.size)
        # `[windows]`: each window's number within its text.
        number = tf.range(tf.size(input_first)) - tf.gather(windows.splits, row_of(windows.splits))
        opens_window = text_index == tf.gather(windows.first, row_of(window_splits))
        start, end = windows.edges(text_index, text_index, opens_window)
        per_token = {
            "start": start,
            "end": end,
            "token_ids": tf.gather(windows.tokens.ids, text_index),
            "label_id": tf.gather(unpacked(labels, tf.int32)[0], input_index),
            "probability": tf.gather(unpacked(probabilities, tf.float32)[0], input_index),
            "window": tf.gather(number, row_of(window_splits)),
        }
        splits = tf.gather(window_splits, windows.splits)
        return errors.reply(
            **{name: errors.dense(values, splits) for name, values in per_token.items()},
            length=lengths_of(splits),
            truncated=windows.truncated,
        )

    def _best_labels(
        self, hidden: tf.Tensor, rows: TokenRows, _: object
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each token's best label and its probability, from `hidden` `[tokens, width]`.

        Both are strings `[windows]`, each of which packs the values of a window's tokens.
        """
        probabilities = tf.nn.softmax(self.plan.network.token_logits(hidden))
        label_id = tf.argmax(probabilities, 1, tf.int32)
        probability = tf.reduce_max(probabilities, 1)
        return packed(label_id, rows.splits), packed(probability, rows.splits)

    def manifest_fields(self) -> dict[str, Any]:
        tokenizer = self.bundle.tokenizer
        head = TokenHeadInfo(
            kind="tag",
            labels=list(self.head.labels),
            marks_subwords=bool(
                tokenizer.full_pipeline.config["model"].get("continuing_subword_prefix")
            ),
            unknown_id=tokenizer.transformers.unk_token_id,
        )
        return {"token_head": head}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        expected.encoder |= {name: [] for name in self.signatures}
        for signature, case, windows in reference_cases(self.plan, "tag"):
            logits = self.reference_logits(forward, [window.row for window in windows])
            text_logits = [
                window_logits[window.places]
                for window, window_logits in zip(windows, logits, strict=True)
            ]
            probabilities = np.exp(log_softmax(np.concatenate(text_logits)))
            # The column of zeros is the runner-up of a head that has only one label.
            ranked = np.sort(np.pad(probabilities, [[0, 0], [1, 0]]))
            answer = {
                "token_ids": np.concatenate([w.row["token_ids"][w.places] for w in windows]),
                "spans": [span for window in windows for span in window.spans],
                "label_id": probabilities.argmax(1),
                "probability": ranked[:, -1],
                "is_settled": ranked[:, -1] - ranked[:, -2] > 2 * FLOAT32.values,
            }
            expected.encoder[signature].append(case | json_ready(answer))

    @staticmethod
    def check_tag(run: CheckRun, signature: str = "tag") -> None:
        for case, row in run.answers(signature, signature):
            length = row["length"]
            per_token = {name: values[:length] for name, values in row.items() if np.ndim(values)}
            require(signature, case["text"], per_token["token_ids"].tolist(), case["token_ids"])
            edges = np.stack([per_token["start"], per_token["end"]], 1).tolist()
            require(f"{signature} (offsets)", case["text"], edges, case["spans"])
            run.require_close(signature, "probability", case, per_token["probability"])
            _check_labels(run, signature, case, per_token["label_id"])

    @classmethod
    def check_tag_document(cls, run: CheckRun) -> None:
        cls.check_tag(run, "tag_document")


def _check_labels(run: CheckRun, signature: str, case: Answers, labels: np.ndarray) -> None:
    """Compares `labels` `[tokens]` with a stored case, wherever rounding cannot change the best."""
    is_clear = np.array(case["probability"]) > 0.5 + run.rounding.values
    settled = np.array(case["is_settled"], bool) & (is_clear | (run.rounding == FLOAT32))
    got = labels[settled].tolist()
    wanted = np.array(case["label_id"])[settled].tolist()
    require(f"{signature} (label_id)", case["text"], got, wanted)
