"""Builds `fill_mask`, which gives the likeliest tokens for each mask in a text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors, widest
from tfexport.exporting.signatures.shared.text_encoder import json_ready
from tfexport.exporting.signatures.shared.token_heads import TokenHeadBuilder
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.format.payloads import Tensors, request
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import packed, place_column, unpacked
from tfexport.ops.ragged import Ragged, gather_from_two, positions, spans, splits_of
from tfexport.sources.preprocessors import prepared
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward, features, log_softmax
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import FramedTexts, TokenRows

# Each mask gets this many tokens.
CANDIDATES = 5
# Logits for the whole vocabulary are held for this many masks at a time.
_MASKS_AT_ONCE = 64
# The order of tokens that are no likelier than this is not checked.
_MIN_RANKED_PROBABILITY = 1e-3
# The checks run on these texts, with the mask token for `{0}`.
_CHECKED_TEXTS = ("Paris is the {0} of France.", "{0} met Zoë in 東京 {0} {0}.", "{0}")


class FillMaskBuilder(TokenHeadBuilder):
    """Builds `fill_mask`, for a model with a masked-language-model head."""

    signatures = ("fill_mask",)

    @property
    def _mask(self) -> tuple[str, int]:
        """This is the mask token and its id."""
        mask = self.bundle.tokenizer.mask
        assert mask
        return mask

    @cached_property
    def _tokenizer_parses_mask(self) -> bool:
        """Tells whether the mask's text gives its id. Most of KerasHub's tokenizers split it up."""
        mask_token, mask_id = self._mask
        return mask_id in self._reference_ids([mask_token])[0]

    def _reference_ids(self, texts: Sequence[str]) -> list[list[int]]:
        with tf.init_scope():
            return self.bundle.tokenizer.reference(prepared(self.encoder.template, texts))

    def _ids(self, text: tf.Tensor) -> Ragged:
        """Tokenizes `text` `[rows]`, with the mask's id wherever the mask token is written.

        Returns the ids `[tokens]` and their row splits `[rows + 1]`.
        """
        prepare = self.encoder.template.prepare
        mask_token, mask_id = self._mask
        if self._tokenizer_parses_mask:
            return self.plan.tokenizer.ids(prepare(text))
        # `indices` is `[parts, 2]`: each part's row, and its number within that row.
        indices, parts, _ = tf.raw_ops.StringSplitV2(input=text, sep=mask_token)
        part_ids = self.plan.tokenizer.ids(prepare(parts))
        # A separator goes before each part: 1, which is empty, before a row's first, and otherwise
        # 0, which is the mask. The parts are numbered from 2.
        separator = tf.cast(indices[:, 1] == 0, tf.int32)
        order = tf.stack([separator, 2 + tf.range(tf.size(parts))], 1)
        separators = tf.constant([mask_id]), tf.constant([0, 1])
        ids, splits = gather_from_two(separators, part_ids, tf.reshape(order, [-1]))
        parts_per_row = tf.math.unsorted_segment_sum(
            tf.ones_like(order[:, 0]), indices[:, 0], tf.size(text)
        )
        return ids, tf.gather(splits, 2 * splits_of(parts_per_row))

    def _mask_splits(self, ids: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        """Returns the row splits `[rows + 1]` of the masks among `ids` `[tokens]`."""
        return tf.gather(splits_of(tf.cast(ids == self._mask[1], tf.int32)), splits)

    def fill_mask(self, text: tf.Tensor) -> Outputs:
        """Returns the likeliest tokens for each mask in `text` `[rows]`.

        `top_ids`, `pieces` and `probabilities` are `[rows, masks, CANDIDATES]`. `mask_count` and
        `truncated` are `[rows]`.
        """
        # `pieces` counts as four outputs, since a string takes about four times a number's memory.
        errors = RowErrors(text, self.limits, padded_outputs=6)
        uncut = self._ids(errors.checked_text(text))
        framed = FramedTexts(self.encoder.template, [uncut])
        rows = framed.rows(errors.ok)
        self.encoder.check_ids(errors, rows.ids, rows.splits)
        text_splits = self._mask_splits(*uncut)
        window_splits = self._mask_splits(rows.ids, rows.splits)
        in_text = text_splits[1:] - text_splits[:-1]
        in_window = window_splits[1:] - window_splits[:-1]
        errors.add(in_text == 0, "no_mask", f"the text has no {self._mask[0]}")
        errors.add(
            in_window < in_text, "mask_past_window", "a mask would be cut off; shorten the text"
        )
        errors.check_width(in_window * CANDIDATES)
        errors.check_model_tokens(framed.length)

        packed_ids, packed_probabilities = self.in_batches(framed.rows(errors.ok), self._top_tokens)
        mask_count = errors.clear(in_window)
        max_masks = widest(mask_count)
        starts = tf.range(errors.rows) * max_masks
        ids = unpacked(packed_ids, tf.int32, CANDIDATES)[0]
        per_mask = {
            "top_ids": ids,
            "pieces": self.plan.tokenizer.detokenizer.pieces(ids),
            "probabilities": unpacked(packed_probabilities, tf.float32, CANDIDATES)[0],
        }
        slots = spans(starts, starts + mask_count)
        num_slots = errors.rows * max_masks
        padded = {
            name: tf.reshape(
                place_column(values, slots, num_slots), [errors.rows, max_masks, CANDIDATES]
            )
            for name, values in per_mask.items()
        }
        return errors.reply(**padded, mask_count=mask_count, truncated=errors.ok & framed.truncated)

    def _top_tokens(self, hidden: tf.Tensor, rows: TokenRows, _: object) -> tuple[tf.Tensor, ...]:
        """Returns the likeliest ids and their probabilities, from `hidden` `[tokens, width]`.

        Both are strings `[rows]`, each of which packs a row's `[masks, CANDIDATES]` values.
        """
        mask_states = tf.gather(hidden, positions(rows.ids == self._mask[1]))

        def has_more(ids: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            return tf.shape(ids)[0] < tf.shape(mask_states)[0]

        def next_chunk(ids: tf.Tensor, probabilities: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """Appends the next masks' results. Both tensors are `[masks done, CANDIDATES]`."""
            chunk = mask_states[tf.shape(ids)[0] :][:_MASKS_AT_ONCE]
            best = tf.math.top_k(tf.nn.softmax(self.plan.network.token_logits(chunk)), CANDIDATES)
            return tf.concat([ids, best.indices], 0), tf.concat([probabilities, best.values], 0)

        empty = tf.zeros([0, CANDIDATES], tf.int32), tf.zeros([0, CANDIDATES])
        results = loop(has_more, next_chunk, *empty)
        splits = self._mask_splits(rows.ids, rows.splits)
        return tuple(packed(tf.reshape(values, [-1, CANDIDATES]), splits) for values in results)

    def warm_up_request(self, signature: str) -> Tensors:
        return request(signature, [self._mask[0]])

    def manifest_fields(self) -> dict[str, Any]:
        mask_token, mask_id = self._mask
        return {"token_head": TokenHeadInfo("fill_mask", mask_token=mask_token, mask_id=mask_id)}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        mask_token, mask_id = self._mask
        template = self.encoder.template
        sample = [f"{text} {mask_token}" for text in self.plan.sample if mask_token not in text]
        self.plan.private_texts.update(sample)
        rows = {}
        for text in (*(text.format(mask_token) for text in _CHECKED_TEXTS), *sample):
            parts = [text] if self._tokenizer_parses_mask else text.split(mask_token)
            text_ids, *later_parts = self._reference_ids(parts)
            for part_ids in later_parts:
                text_ids = [*text_ids, mask_id, *part_ids]
            fits = len(text_ids) <= template.room()
            if fits and min(text_ids) >= 0 and max(text_ids) < self.encoder.vocab_size:
                ids = [*template.prefix, *text_ids, *template.suffix]
                rows[text] = features(ids, padding_mask=[id_ != template.masked_id for id_ in ids])
        expected.encoder["fill_mask"] = []
        logits = self.reference_logits(forward, list(rows.values()))
        for (text, row), row_logits in zip(rows.items(), logits, strict=True):
            probabilities = np.exp(log_softmax(row_logits[row["token_ids"] == mask_id]))
            # One more than is served is stored, to show where the last place is a tie.
            top_ids = np.argsort(-probabilities, kind="stable")[:, : CANDIDATES + 1]
            case = {
                "top_ids": top_ids,
                "probabilities": np.take_along_axis(probabilities, top_ids, 1),
                "text": text,
                "truncated": False,
            }
            expected.encoder["fill_mask"].append(json_ready(case))

    @staticmethod
    def check_fill_mask(run: CheckRun) -> None:
        for case, row in run.answers("fill_mask", "fill_mask"):
            ids, pieces, probabilities = (
                row[name][: row["mask_count"]] for name in ("top_ids", "pieces", "probabilities")
            )
            wanted = np.array(case["probabilities"])
            top_case = case | {"probabilities": wanted[:, :CANDIDATES]}
            run.require_close("fill_mask", "probabilities", top_case, probabilities)
            gaps = -np.diff(np.log(np.maximum(wanted, 1e-7)))
            # Ids are compared up to the first near tie, or probability too small to rank by.
            is_clear = (gaps > 10 * run.rounding.values) & (wanted[:, 1:] > _MIN_RANKED_PROBABILITY)
            settled = np.cumprod(is_clear, 1, bool)
            wanted_ids = np.array(case["top_ids"])[:, :CANDIDATES]
            require("fill_mask", case["text"], ids[settled].tolist(), wanted_ids[settled].tolist())
            wanted_pieces = [run.entries.get(id_, ("",))[0].encode() for id_ in ids.flat]
            require("fill_mask (pieces)", case["text"], list(pieces.flat), wanted_pieces)
