"""Builds `preprocess`, which adds special tokens, truncates and pads as the source does."""

from collections.abc import Sequence

import tensorflow as tf

from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.ops.ragged import Ragged, lengths_of
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import FramedTexts
from tfexport.tokenizer.input_template import InputTemplate

# The stored features hold at most about this many values each.
_MAX_STORED_VALUES = 2**18


class PreprocessBuilder(SignatureBuilder):
    """Builds `preprocess`, which gives the features of the source's own preprocessor."""

    signatures = ("preprocess",)

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.bundle.source.frames_text else ()

    def preprocess(self, text: tf.Tensor) -> Outputs:
        """Returns the model's inputs for `text` `[rows]`, as `padded_features` describes them."""
        template = self.bundle.template
        # Each prefix has ids and a mask.
        num_outputs = 2 * len(template.feature_prefixes) + len(template.constants)
        if template.pad_segment is not None:
            num_outputs += 1
        errors = RowErrors(text, self.limits, padded_outputs=num_outputs)
        ids = self.plan.tokenizer.ids(template.prepare(errors.checked_text(text)))
        return padded_features(errors, ids, template)

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        ids = self.plan.reference_ids
        template = self.bundle.template
        by_size = sorted(ids, key=lambda text: len(ids[text]))
        # Two texts that get truncated come first. The longest is left out, since a preprocessor
        # that runs KerasHub's graph takes minutes on it.
        texts = [text for text in by_size[:-1] if len(ids[text]) > template.length][:2]
        # Then comes every twentieth of all but the ten longest, and then the special tokens.
        texts += by_size[:-10:20]
        texts += [token for token in self.bundle.tokenizer.control_tokens if token in ids]
        max_texts = max(_MAX_STORED_VALUES // template.length, 2)
        cases = [(text,) for text in texts[:max_texts]]
        expected.features = {}
        for (text,), features in self.bundle.preprocessor.features(cases, template).items():
            expected.features[text] = {name: values.tolist() for name, values in features.items()}

    @staticmethod
    def check_preprocess(run: CheckRun) -> None:
        for text, row in run.replies("preprocess", list(run.expected.features)):
            for name, wanted in run.expected.features[text].items():
                require(f"preprocess ({name})", text, row[name].tolist(), wanted)


def padded_features(errors: RowErrors, ids: Ragged, template: InputTemplate) -> Outputs:
    """Adds the template's special tokens to ragged `ids`, and truncates and pads them.

    Returns `token_ids` and `padding_mask` under each of the template's prefixes, and `segment_ids`
    if it has them, each `[rows, template.length]`. Each of its constants is `[rows, its length]`,
    and `truncated` is `[rows]`.
    """
    width = errors.checked_width(template.length)
    framed = FramedTexts(template, [ids])
    rows = framed.rows(errors.ok)
    length = lengths_of(rows.splits)[:, None]
    left_padding = width - length if template.padding_side == "left" else 0 * length
    # `[rows, width]`: the position of each column's token within its row.
    position = tf.range(width) - left_padding
    mask = (position >= 0) & (position < length)
    # Padding points just past the last token, where the pad value is appended.
    indices = tf.where(mask, rows.splits[:-1, None] + position, tf.size(rows.ids))
    token_ids = tf.gather(tf.concat([rows.ids, [template.pad_id]], 0), indices)
    if template.masks_pad_id:
        mask &= tf.not_equal(token_ids, template.pad_id)
    features: Outputs = {}
    for prefix in template.feature_prefixes:
        features |= {f"{prefix}token_ids": token_ids, f"{prefix}padding_mask": mask}
    if template.pad_segment is not None:
        features["segment_ids"] = tf.gather(
            tf.concat([rows.segments, [template.pad_segment]], 0), indices
        )
    for name, row in template.constants.items():
        constant = tf.constant(row)[None, : errors.checked_width(len(row))]
        features[name] = tf.tile(constant, [errors.rows, 1])
    return errors.reply(**features, truncated=errors.ok & framed.truncated)
