"""A head that reads each token's hidden state: its queue, and its reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.pooled_states import TextEncoder
from tfexport.exporting.signatures.shared.row_errors import Outputs
from tfexport.format.signatures import SIGNATURES, Input
from tfexport.models.tuned.weights import Dense, TokenHead
from tfexport.ops.batching.columns import packed, place_rows, take_rows, unpacked
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.ragged import lengths_of
from tfexport.sources.references import heads
from tfexport.sources.references.models import Features, Forward
from tfexport.tokenizer.framing import TokenRows

# From the hidden states, their rows and further columns, to columns with one entry a row.
Reader = Callable[[tf.Tensor, TokenRows, Any], Any]


class TokenTask(Task):
    """Its first signature is the `kind` of the head that it serves."""

    default_rank, builds_on, runs_model = 3, "embed", True

    def available(self) -> Sequence[str]:
        head = self.bundle.model and self.plan.network.token_head
        return self.signatures if head and head.kind in self.signatures else ()

    def inputs(self, signature: str) -> Mapping[str, Input]:
        return SIGNATURES[self.head.kind if signature == "serving_default" else signature].inputs

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        getattr(cls, f"check_{cls.signatures[0]}")(run.through_serving_default())

    @property
    def head(self) -> TokenHead:
        """With its weights unread."""
        assert self.plan.network.token_head
        return self.plan.network.token_head

    @property
    def encoder(self) -> TextEncoder:
        return self.plan.shared(TextEncoder)

    def layers(self) -> Sequence[Dense]:
        head = self.plan.network.heads().token_head
        assert head
        return head.layers

    @staticmethod
    def shared_by_signatures(function: Callable[..., Outputs], *dtypes: Any) -> Any:
        """Traced once, on columns of these types, so that the archive holds one copy."""
        specs = [tf.TensorSpec([None], dtype) for dtype in dtypes]
        traced = tf.function(function, input_signature=specs, autograph=False)
        return lambda *columns: (function if tf.executing_eagerly() else traced)(*columns)

    def in_batches(self, rows: TokenRows, read: Reader, columns: Any = ()) -> Any:
        """What `read` gives for each row, and zeros for a row with no token."""

        def batch(given: Any) -> Any:
            (ids, splits), (segments, _) = (unpacked(x, tf.int32) for x in given[:2])
            own = TokenRows(ids, segments, splits)
            states = self.encoder.states(own, tf.constant(True))
            found = read(states.tokens, own.take(states.order), take_rows(given[2], states.order))
            return place_rows(found, states.order, tf.size(splits) - 1)

        queue = BatchQueue(self.plan.batch_thread, self.head.kind, batch)
        given = packed(rows.ids, rows.splits), packed(rows.segments, rows.splits), columns
        order, found = queue.in_slices(given, lengths_of(rows.splits))
        return place_rows(found, order, tf.size(rows.splits) - 1)

    def reference_logits(self, forward: Forward, rows: Sequence[Features]) -> list[np.ndarray]:
        """`[tokens, classes]` for each row."""
        if own := getattr(forward, "token_logits", None):
            return own(rows)
        return [heads.through(self.head.layers, row["hidden"]) for row in forward.encode(rows)]
