"""Runs a head that reads each token's hidden state, both in a queue and as a reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs
from tfexport.exporting.signatures.shared.text_encoder import TextEncoder
from tfexport.format.signature_record import Input
from tfexport.format.signatures import SIGNATURES
from tfexport.models.tuned.weights import TokenHead
from tfexport.ops.batching.columns import packed, place_rows, take_rows, unpacked
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.ragged import lengths_of
from tfexport.sources.references import heads
from tfexport.sources.references.models import Features, Forward
from tfexport.tokenizer.framing import TokenRows

# Applies a head. It takes the hidden states `[tokens, width]`, the rows of those tokens, and a nest
# of further columns `[rows, ...]`. It returns a nest of columns `[rows, ...]`.
HeadFunction = Callable[[tf.Tensor, TokenRows, Any], Any]


class TokenHeadBuilder(SignatureBuilder):
    """This builder serves a token head. Its first signature is the `kind` of that head."""

    default_rank = DefaultRank.HEAD
    builds_on = "embed"
    runs_model = True

    def supported_signatures(self) -> Sequence[str]:
        head = self.plan.network.token_head if self.bundle.model else None
        return self.signatures if head and head.kind in self.signatures else ()

    def inputs(self, signature: str) -> Mapping[str, Input]:
        return SIGNATURES[self.head.kind if signature == "serving_default" else signature].inputs

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        """Runs the check of the first signature through `serving_default`."""
        getattr(cls, f"check_{cls.signatures[0]}")(run.through_serving_default())

    @property
    def head(self) -> TokenHead:
        """This is the head, with its weights not yet read."""
        assert self.plan.network.token_head
        return self.plan.network.token_head

    @property
    def encoder(self) -> TextEncoder:
        return self.plan.shared(TextEncoder)

    @staticmethod
    def shared_by_signatures(
        function: Callable[..., Outputs], *dtypes: tf.DType
    ) -> Callable[..., Outputs]:
        """Returns `function` traced once, so that the archive holds one copy for all signatures.

        It takes a column `[rows]` of each of `dtypes`.
        """
        specs = [tf.TensorSpec([None], dtype) for dtype in dtypes]
        traced = tf.function(function, input_signature=specs, autograph=False)
        return lambda *columns: (function if tf.executing_eagerly() else traced)(*columns)

    def in_batches(self, rows: TokenRows, read: HeadFunction, columns: Any = ()) -> Any:
        """Runs the model and then `read` on `rows`, in batches shared with other requests.

        `columns` is a nest of `[rows, ...]` that is passed on to `read`. Returns the columns
        `[rows, ...]` that `read` gives, with zeros for a row that has no token.
        """

        def batch(inputs: Any) -> Any:
            packed_ids, packed_segments, batch_columns = inputs
            ids, splits = unpacked(packed_ids, tf.int32)
            segments, _ = unpacked(packed_segments, tf.int32)
            batch_rows = TokenRows(ids, segments, splits)
            states = self.encoder.states(batch_rows, tf.constant(True))
            order = states.order
            outputs = read(states.tokens, batch_rows.take(order), take_rows(batch_columns, order))
            return place_rows(outputs, order, tf.size(splits) - 1)

        queue = BatchQueue(self.plan.batch_thread, self.signatures[0], batch)
        inputs = packed(rows.ids, rows.splits), packed(rows.segments, rows.splits), columns
        order, outputs = queue.in_slices(inputs, lengths_of(rows.splits))
        return place_rows(outputs, order, tf.size(rows.splits) - 1)

    def reference_logits(self, forward: Forward, rows: Sequence[Features]) -> list[np.ndarray]:
        """Returns the reference's logits `[tokens, classes]` for each row."""
        if token_logits := getattr(forward, "token_logits", None):
            return token_logits(rows)
        return [heads.apply_dense(self.head.layers, row["hidden"]) for row in forward.encode(rows)]
