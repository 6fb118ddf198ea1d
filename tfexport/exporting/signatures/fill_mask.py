"""`fill_mask`: the likeliest tokens for each mask in a text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.pooled_states import plain
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs, widest
from tfexport.exporting.signatures.shared.token_heads import TokenTask
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.format.signatures import Tensors, request
from tfexport.models.tuned.heads import through
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import packed, placed, unpacked
from tfexport.ops.ragged import Runs, from_either, positions, spans, splits_of
from tfexport.sources.preprocessors import prepared
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward, features, log_softmax
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import Templated, TokenRows

CANDIDATES = 5
# Logits for the whole vocabulary are held for this many masks at a time.
_MASKS_AT_ONCE = 64
_TEXTS = ("Paris is the {0} of France.", "{0} met Zoë in 東京 {0} {0}.", "{0}")


class MaskFilling(TokenTask):
    signatures = ("fill_mask",)

    @property
    def _mask(self) -> tuple[str, int]:
        found = self.bundle.tokenizer.mask
        assert found
        return found

    @cached_property
    def _is_parsed(self) -> bool:
        """KerasHub's tokenizers mostly read their own mask token as ordinary text."""
        token, id_ = self._mask
        return id_ in self._reference_ids([token])[0]

    def _reference_ids(self, texts: Sequence[str]) -> list[list[int]]:
        with tf.init_scope():
            return self.bundle.tokenizer.reference(prepared(self.encoder.template, texts))

    def _ids(self, text: tf.Tensor) -> Runs:
        prepare, (token, id_) = self.encoder.template.prepare, self._mask
        if self._is_parsed:
            return self.plan.tokenizer.ids(prepare(text))
        places, parts, _ = tf.raw_ops.StringSplitV2(input=text, sep=token)
        ids, splits = self.plan.tokenizer.ids(prepare(parts))
        # Run 0 is the mask and run 1 is empty. One of them goes before each part.
        which = tf.stack([tf.cast(places[:, 1] == 0, tf.int32), 2 + tf.range(tf.size(parts))], 1)
        marks = tf.constant([id_]), tf.constant([0, 1])
        ids, splits = from_either(marks, (ids, splits), tf.reshape(which, [-1]))
        counts = tf.math.unsorted_segment_sum(
            tf.ones_like(which[:, 0]), places[:, 0], tf.size(text)
        )
        return ids, tf.gather(splits, 2 * splits_of(counts))

    def _count(self, ids: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        """The splits of the rows' masks."""
        return tf.gather(splits_of(tf.cast(ids == self._mask[1], tf.int32)), splits)

    def fill_mask(self, text: tf.Tensor) -> Outputs:
        # A string takes about four times the memory of a number.
        errors = Errors(text, self.limits, padded_outputs=6)
        whole = self._ids(errors.checked_text(text))
        framed = Templated(self.encoder.template, [whole])
        rows = framed.rows(errors.ok)
        self.encoder.check_ids(errors, rows.ids, rows.splits)
        given, kept = (x[1:] - x[:-1] for x in (self._count(*whole), self._count(*rows[::2])))
        errors.add(given == 0, "no_mask", f"the text has no {self._mask[0]}")
        errors.add(kept < given, "mask_past_window", "a mask would be cut off; shorten the text")
        errors.check_width(kept * CANDIDATES)
        errors.check_model_tokens(framed.length)

        found = self.in_batches(framed.rows(errors.ok), self._read)
        count = errors.clear(kept)
        starts, shape = tf.range(errors.rows) * widest(count), [errors.rows, widest(count)]
        ids = unpacked(found[0], tf.int32, CANDIDATES)[0]
        flat = {
            "top_ids": ids,
            "pieces": self.plan.tokenizer.detokenizer.pieces(ids),
            "probabilities": unpacked(found[1], tf.float32, CANDIDATES)[0],
        }
        places, size = spans(starts, starts + count), shape[0] * shape[1]
        return errors.reply(
            **{
                k: tf.reshape(placed(x, places, size), [*shape, CANDIDATES])
                for k, x in flat.items()
            },
            mask_count=count,
            truncated=errors.ok & framed.truncated,
        )

    def _read(self, hidden: tf.Tensor, rows: TokenRows, _: Any) -> tuple[tf.Tensor, ...]:
        masks = tf.gather(hidden, positions(rows.ids == self._mask[1]))

        def more(ids: tf.Tensor, chances: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            part = masks[tf.shape(ids)[0] :][:_MASKS_AT_ONCE]
            best = tf.math.top_k(tf.nn.softmax(through(self.layers(), part)), CANDIDATES)
            return tf.concat([ids, best.indices], 0), tf.concat([chances, best.values], 0)

        nothing = tf.zeros([0, CANDIDATES], tf.int32), tf.zeros([0, CANDIDATES])
        found = loop(lambda ids, _: tf.shape(ids)[0] < tf.shape(masks)[0], more, *nothing)
        splits = self._count(rows.ids, rows.splits)
        return tuple(packed(tf.reshape(x, [-1, CANDIDATES]), splits) for x in found)

    def warm_up(self, signature: str) -> Tensors:
        return request(signature, [self._mask[0]])

    def facts(self) -> dict[str, Any]:
        token, id_ = self._mask
        return {"token_head": TokenHeadInfo("fill_mask", mask_token=token, mask_id=id_)}

    def record(self, expected: Expected, forward: Forward) -> None:
        (token, id_), template, rows = self._mask, self.encoder.template, {}
        sample = [f"{text} {token}" for text in self.plan.sample if token not in text]
        self.plan.private_texts.update(sample)
        for text in (*(text.format(token) for text in _TEXTS), *sample):
            first, *others = self._reference_ids([text] if self._is_parsed else text.split(token))
            own = first + [x for part in others for x in (id_, *part)]
            if len(own) <= template.room() and 0 <= min(own) <= max(own) < self.encoder.entries:
                ids = [*template.prefix, *own, *template.suffix]
                rows[text] = features(ids, padding_mask=[x != template.masked_id for x in ids])
        expected.encoder["fill_mask"] = []
        logits = self.reference_logits(forward, list(rows.values()))
        for (text, row), table in zip(rows.items(), logits, strict=True):
            chances = np.exp(log_softmax(table[row["token_ids"] == id_]))
            # One more than is served, to show where the last place is a tie.
            best = np.argsort(-chances, kind="stable")[:, : CANDIDATES + 1]
            found = {"top_ids": best, "probabilities": np.take_along_axis(chances, best, 1)}
            expected.encoder["fill_mask"].append(plain(found | {"text": text, "truncated": False}))

    @staticmethod
    def check_fill_mask(run: CheckRun) -> None:
        for case, row in run.answers("fill_mask", "fill_mask"):
            ids, pieces, chances = (
                row[name][: row["mask_count"]] for name in ("top_ids", "pieces", "probabilities")
            )
            wanted = np.array(case["probabilities"])
            served = case | {"probabilities": wanted[:, :CANDIDATES]}
            run.require_close("fill_mask", "probabilities", served, chances)
            gaps = -np.diff(np.log(np.maximum(wanted, 1e-7)))
            settled = np.cumprod(
                (gaps > 10 * run.rounding.values) & (wanted[:, 1:] > 1e-3), 1, bool
            )
            both = ids, np.array(case["top_ids"])[:, :CANDIDATES]
            require("fill_mask", case["text"], *(one[settled].tolist() for one in both))
            spelled = [run.entries.get(id_, ("",))[0].encode() for id_ in ids.flat]
            require("fill_mask (pieces)", case["text"], list(pieces.flat), spelled)
