"""Builds `neighbours`, which finds the tokens whose input embeddings are nearest to a token's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.text_encoder import json_ready
from tfexport.models.tuned.neighbours import NUM_NEIGHBOURS, inverse_norms, nearest
from tfexport.models.tuned.weights import variable
from tfexport.ops.batching.columns import place_column, take_rows
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.ragged import positions
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.parity import ask, require

# The check searches for this many tokens of the first stored text.
_CHECKED_TOKENS = 4


class NeighboursBuilder(SignatureBuilder):
    """Builds `neighbours`, which searches the whole vocabulary by cosine similarity."""

    signatures = ("neighbours",)
    builds_on = "embed"
    runs_model = True

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.bundle.model else ()

    @cached_property
    def _inverse_norms(self) -> tf.Variable:
        """This holds one over the norm of each input embedding, `[vocabulary]`."""
        return variable(inverse_norms(self.plan.network.embeddings()))

    def resources(self) -> Sequence[Any]:
        return [self._inverse_norms]

    def neighbours(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        """Finds the nearest tokens to each of `token_ids` `[rows, tokens]`, of `length` `[rows]`.

        Returns `neighbour_ids` and `similarity`, each `[rows, longest length, COUNT]`.
        """
        errors = RowErrors(length, self.limits, padded_outputs=2)
        vocab_size = self.plan.network.vocab_size
        is_id = self.plan.tokenizer.detokenizer.is_id
        ids, length = errors.checked_ids(
            token_ids, length, lambda ids: is_id(ids) & (ids < vocab_size)
        )
        errors.check_width(length * NUM_NEIGHBOURS)
        errors.check_model_tokens(length)
        mask = tf.sequence_mask(errors.clear(length))
        flat_positions = positions(tf.reshape(mask, [-1]))
        # Each id is searched for once, however often the request has it.
        unique_ids, unique_index = tf.unique(tf.gather_nd(ids, tf.where(mask)))
        queue = BatchQueue(self.plan.batch_thread, "neighbours", self._nearest)
        # Equal sizes keep the ids in their order.
        _, per_unique_id = queue.in_slices(unique_ids, tf.ones_like(unique_ids))
        per_token = take_rows(per_unique_id, unique_index)
        shape = [errors.rows, tf.shape(mask)[1], NUM_NEIGHBOURS]
        neighbour_ids, similarity = (
            tf.reshape(place_column(values, flat_positions, tf.size(mask)), shape)
            for values in per_token
        )
        return errors.reply(neighbour_ids=neighbour_ids, similarity=similarity)

    def _nearest(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the nearest ids to `ids` `[n]` and their similarities, each `[n, COUNT]`."""
        network = self.plan.network
        is_id = self.plan.tokenizer.detokenizer.is_id
        scales = self._inverse_norms.read_value()
        return nearest(network.embeddings(), scales, is_id(tf.range(network.vocab_size)), ids)

    def record_without_model(self, expected: Expected) -> None:
        embeddings = self.plan.network.table.numpy()
        norms = np.maximum(np.sqrt(np.einsum("vd,vd->v", embeddings, embeddings)), 1e-30)
        tokenizer_ids = self.bundle.tokenizer.pipeline.ids.values()
        vocabulary = np.array([id_ for id_ in tokenizer_ids if id_ < len(embeddings)])
        tokens = expected.encoder["texts"][0]["token_ids"][:_CHECKED_TOKENS]
        neighbour_ids, similarity = [], []
        for token in tokens:
            cosines = embeddings @ (embeddings[token] / norms[token]) / norms
            others = vocabulary[vocabulary != token]
            # One more than is served is stored, to show where the last place is a tie.
            closest = others[np.argsort(-cosines[others], kind="stable")[: NUM_NEIGHBOURS + 1]]
            neighbour_ids.append(closest)
            similarity.append(cosines[closest])
        answer = {"token_ids": tokens, "neighbour_ids": neighbour_ids, "similarity": similarity}
        expected.encoder["neighbours"] = [json_ready(answer)]

    @staticmethod
    def check_neighbours(run: CheckRun) -> None:
        (case,) = run.expected.encoder["neighbours"]
        reply = ask(run.served, "neighbours", [case["token_ids"]])
        count = reply["similarity"].shape[2]
        wanted = np.array(case["similarity"])
        case = case | {"text": case["token_ids"], "similarity": wanted[:, :count]}
        run.require_close("neighbours", "similarity", case, reply["similarity"][0])
        # Ids are compared up to the first near tie, after which the order is open.
        settled = np.cumprod(-np.diff(wanted) > run.rounding.values, 1, bool)
        got_ids = reply["neighbour_ids"][0][settled]
        wanted_ids = np.array(case["neighbour_ids"])[:, :count][settled]
        require("neighbours", case["token_ids"], got_ids.tolist(), wanted_ids.tolist())
