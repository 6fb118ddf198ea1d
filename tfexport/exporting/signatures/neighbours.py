"""`neighbours`: the entries of the vocabulary whose input embeddings are nearest to a token's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.pooled_states import plain
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.models.tuned.neighbours import COUNT, inverse_norms, nearest
from tfexport.models.tuned.weights import variable
from tfexport.ops.batching.columns import placed, take_rows
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.ragged import positions
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import ask, require


class NeighbourSearch(Task):
    signatures = ("neighbours",)
    builds_on, runs_model = "embed", True

    def available(self) -> Sequence[str]:
        return self.signatures if self.bundle.model else ()

    @cached_property
    def _scales(self) -> tf.Variable:
        return variable(inverse_norms(self.plan.network.embeddings()))

    def resources(self) -> Sequence[Any]:
        return [self._scales]

    def neighbours(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors, entries = Errors(length, self.limits, padded_outputs=2), self.plan.network.entries
        is_id = self.plan.tokenizer.detokenizer.is_id
        ids, length = errors.checked_ids(
            token_ids, length, lambda ids: is_id(ids) & (ids < entries)
        )
        errors.check_width(length * COUNT)
        errors.check_model_tokens(length)
        inside = tf.sequence_mask(errors.clear(length))
        places, asked = positions(tf.reshape(inside, [-1])), tf.gather_nd(ids, tf.where(inside))
        distinct, back = tf.unique(asked)
        queue = BatchQueue(self.plan.batch_thread, "neighbours", self._nearest)
        found = take_rows(queue.in_slices(distinct, tf.ones_like(distinct))[1], back)
        shape = [errors.rows, tf.shape(inside)[1], COUNT]
        others, similarity = (tf.reshape(placed(x, places, tf.size(inside)), shape) for x in found)
        return errors.reply(neighbour_ids=others, similarity=similarity)

    def _nearest(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        network, is_id = self.plan.network, self.plan.tokenizer.detokenizer.is_id
        scales = self._scales.read_value()
        return nearest(network.embeddings(), scales, is_id(tf.range(network.entries)), ids)

    def record(self, expected: Expected, forward: Forward) -> None:
        table = self.plan.network.table.numpy()
        norms = np.maximum(np.sqrt(np.einsum("vd,vd->v", table, table)), 1e-30)
        entries = np.array(
            [i for i in self.bundle.tokenizer.pipeline.ids.values() if i < len(table)]
        )
        tokens, found, similarity = expected.encoder["texts"][0]["token_ids"][:4], [], []
        for token in tokens:
            cosines, others = (
                table @ (table[token] / norms[token]) / norms,
                entries[entries != token],
            )
            # One more than is served, to show where the last place is a tie.
            found.append(others[np.argsort(-cosines[others], kind="stable")[: COUNT + 1]])
            similarity.append(cosines[found[-1]])
        answer = {"token_ids": tokens, "neighbour_ids": found, "similarity": similarity}
        expected.encoder["neighbours"] = [plain(answer)]

    @staticmethod
    def check_neighbours(run: CheckRun) -> None:
        (case,) = run.expected.encoder["neighbours"]
        reply = ask(run.served, "neighbours", [case["token_ids"]])
        count = reply["similarity"].shape[2]
        wanted = np.array(case["similarity"])
        case = case | {"text": case["token_ids"], "similarity": wanted[:, :count]}
        run.require_close("neighbours", "similarity", case, reply["similarity"][0])
        settled = np.cumprod(-np.diff(wanted) > run.rounding.values, 1, bool)
        ids = reply["neighbour_ids"][0], np.array(case["neighbour_ids"])[:, :count]
        require("neighbours", case["token_ids"], *(one[settled].tolist() for one in ids))
