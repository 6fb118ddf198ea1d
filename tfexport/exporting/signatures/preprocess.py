"""`preprocess`: a text framed, cut and padded as the source's own preprocessor does."""

from collections.abc import Sequence

import tensorflow as tf

from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.ops.ragged import Runs, lengths_of
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import Templated
from tfexport.tokenizer.input_template import InputTemplate

# The stored features hold at most about this many values each.
_MOST_STORED = 2**18


class Preprocessing(Task):
    signatures = ("preprocess",)

    def available(self) -> Sequence[str]:
        return self.signatures if self.bundle.source.frames_text else ()

    def preprocess(self, text: tf.Tensor) -> Outputs:
        template = self.bundle.template
        outputs = 2 * len(template.feature_prefixes) + len(template.constants)
        errors = Errors(text, self.limits, outputs + (template.pad_segment is not None))
        ids = self.plan.tokenizer.ids(template.prepare(errors.checked_text(text)))
        return padded_features(errors, ids, template)

    def record(self, expected: Expected, forward: Forward) -> None:
        ids, template = self.plan.reference_ids, self.bundle.template
        by_size = sorted(ids, key=lambda text: len(ids[text]))
        # Not the longest text, on which a preprocessor that runs KerasHub's graph takes minutes.
        texts = [text for text in by_size[:-1] if len(ids[text]) > template.length][:2]
        texts += by_size[:-10:20] + [t for t in self.bundle.tokenizer.control_tokens if t in ids]
        cases = [(text,) for text in texts[: max(_MOST_STORED // template.length, 2)]]
        expected.features = {
            text: {name: values.tolist() for name, values in found.items()}
            for (text,), found in self.bundle.preprocessor.features(cases, template).items()
        }

    @staticmethod
    def check_preprocess(run: CheckRun) -> None:
        for text, row in run.replies("preprocess", list(run.expected.features)):
            for name, wanted in run.expected.features[text].items():
                require(f"preprocess ({name})", text, row[name].tolist(), wanted)


def padded_features(errors: Errors, ids: Runs, template: InputTemplate) -> Outputs:
    """Each `[B, template.length]`, and `truncated`."""
    width, framed = errors.checked_width(template.length), Templated(template, [ids])
    rows = framed.rows(errors.ok)
    length = lengths_of(rows.splits)[:, None]
    columns = tf.range(width) - (width - length if template.padding_side == "left" else 0 * length)
    mask = (columns >= 0) & (columns < length)
    at = tf.where(mask, rows.splits[:-1, None] + columns, tf.size(rows.ids))
    token_ids = tf.gather(tf.concat([rows.ids, [template.pad_id]], 0), at)
    if template.masks_pad_id:
        mask &= tf.not_equal(token_ids, template.pad_id)
    found: Outputs = {}
    for prefix in template.feature_prefixes:
        found |= {f"{prefix}token_ids": token_ids, f"{prefix}padding_mask": mask}
    if template.pad_segment is not None:
        found["segment_ids"] = tf.gather(tf.concat([rows.segments, [template.pad_segment]], 0), at)
    for name, row in template.constants.items():
        kept = tf.constant(row)[None, : errors.checked_width(len(row))]
        found[name] = tf.tile(kept, [errors.rows, 1])
    return errors.reply(**found, truncated=errors.ok & framed.truncated)
