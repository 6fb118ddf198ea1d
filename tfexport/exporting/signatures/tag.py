"""`tag` and `tag_document`: a label for each token, in the first window or in all of them."""

from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.pooled_states import plain
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.exporting.signatures.shared.token_heads import TokenTask
from tfexport.exporting.signatures.shared.tolerances import FLOAT32
from tfexport.exporting.signatures.shared.windows import (
    CUT,
    checked_overlap,
    reference_cases,
    windows_of,
)
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.models.tuned.heads import through
from tfexport.ops.batching.columns import packed, unpacked
from tfexport.ops.ragged import lengths_of, row_of, spans, splits_of
from tfexport.sources.references.expected import Answers, Expected
from tfexport.sources.references.models import Forward, log_softmax
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import TokenRows


class Tagging(TokenTask):
    signatures = ("tag", "tag_document")

    def tag(self, text: tf.Tensor) -> Outputs:
        found = self._run(text, tf.fill(tf.shape(text), CUT), tf.fill(tf.shape(text), ""))
        return {name: values for name, values in found.items() if name != "window"}

    def tag_document(self, text: tf.Tensor, overlap: tf.Tensor) -> Outputs:
        errors = Errors(text, self.limits)
        found = self._run(text, checked_overlap(errors, overlap), errors.messages)
        return {name: values for name, values in found.items() if name != "truncated"}

    @cached_property
    def _run(self) -> Any:
        return self.shared_by_signatures(self._tag, tf.string, tf.int32, tf.string)

    def _tag(self, text: tf.Tensor, overlap: tf.Tensor, messages: tf.Tensor) -> Outputs:
        errors = Errors(text, self.limits, padded_outputs=6)
        errors.messages = messages
        windows = windows_of(self.plan, errors, text, overlap, has_token_outputs=True)
        labels, chances = self.in_batches(windows.framed, self._read)
        start = windows.framed.splits[:-1] + windows.offset
        own, tokens = (spans(first, first + windows.size) for first in (start, windows.first))
        window_splits = splits_of(windows.size)
        number = tf.range(tf.size(start)) - tf.gather(windows.splits, row_of(windows.splits))
        opens = tokens == tf.gather(windows.first, row_of(window_splits))
        flat = dict(zip(("start", "end"), windows.edges(tokens, tokens, opens), strict=True)) | {
            "token_ids": tf.gather(windows.tokens.ids, tokens),
            "label_id": tf.gather(unpacked(labels, tf.int32)[0], own),
            "probability": tf.gather(unpacked(chances, tf.float32)[0], own),
            "window": tf.gather(number, row_of(window_splits)),
        }
        splits = tf.gather(window_splits, windows.splits)
        return errors.reply(
            **{name: errors.dense(values, splits) for name, values in flat.items()},
            length=lengths_of(splits),
            truncated=windows.truncated,
        )

    def _read(self, hidden: tf.Tensor, rows: TokenRows, _: Any) -> tuple[tf.Tensor, tf.Tensor]:
        chances = tf.nn.softmax(through(self.layers(), hidden))
        best = tf.argmax(chances, 1, tf.int32), tf.reduce_max(chances, 1)
        return packed(best[0], rows.splits), packed(best[1], rows.splits)

    def facts(self) -> dict[str, Any]:
        own = self.bundle.tokenizer
        head = TokenHeadInfo(
            kind="tag",
            labels=list(self.head.labels),
            marks_subwords=bool(own.whole.config["model"].get("continuing_subword_prefix")),
            unknown_id=own.transformers.unk_token_id,
        )
        return {"token_head": head}

    def record(self, expected: Expected, forward: Forward) -> None:
        expected.encoder |= {name: [] for name in self.signatures}
        for signature, case, windows in reference_cases(self.plan, "tag"):
            logits = self.reference_logits(forward, [window.row for window in windows])
            own = zip(windows, logits, strict=True)
            chances = np.exp(log_softmax(np.concatenate([x[w.places] for w, x in own])))
            ranked = np.sort(np.pad(chances, [[0, 0], [1, 0]]))
            answer = {
                "token_ids": np.concatenate([w.row["token_ids"][w.places] for w in windows]),
                "spans": [span for window in windows for span in window.spans],
                "label_id": chances.argmax(1),
                "probability": ranked[:, -1],
                "is_settled": ranked[:, -1] - ranked[:, -2] > 2 * FLOAT32.values,
            }
            expected.encoder[signature].append(case | plain(answer))

    @staticmethod
    def check_tag(run: CheckRun, signature: str = "tag") -> None:
        for case, row in run.answers(signature, signature):
            own = {name: x[: row["length"]] for name, x in row.items() if np.ndim(x)}
            require(signature, case["text"], own["token_ids"].tolist(), case["token_ids"])
            edges = np.stack([own["start"], own["end"]], 1).tolist()
            require(f"{signature} (offsets)", case["text"], edges, case["spans"])
            run.require_close(signature, "probability", case, own["probability"])
            _check_labels(run, signature, case, own["label_id"])

    @classmethod
    def check_tag_document(cls, run: CheckRun) -> None:
        cls.check_tag(run, "tag_document")


def _check_labels(run: CheckRun, signature: str, case: Answers, labels: np.ndarray) -> None:
    is_clear = np.array(case["probability"]) > 0.5 + run.rounding.values
    settled = np.array(case["is_settled"], bool) & (is_clear | (run.rounding == FLOAT32))
    got, wanted = (np.array(x)[settled].tolist() for x in (labels, case["label_id"]))
    require(f"{signature} (label_id)", case["text"], got, wanted)
