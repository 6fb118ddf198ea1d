"""Builds `offsets` and `pieces`, which give a token's place in its text and its spelling."""

from itertools import chain

import tensorflow as tf

from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun, token_ends
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.sources.references.parity import require


class OffsetsBuilder(SignatureBuilder):
    """Builds `offsets` and `pieces`, which need only the tokenizer."""

    signatures = ("offsets", "pieces")

    def offsets(self, text: tf.Tensor) -> Outputs:
        """Tokenizes `text` `[rows]`, and says where each token starts and ends, in bytes.

        Returns `token_ids`, `start` and `end` `[rows, tokens]`, and `length` `[rows]`.
        """
        errors = RowErrors(text, self.limits, padded_outputs=3)
        tokens = self.plan.tokenizer.encode(errors.checked_text(text))
        return errors.ids_reply(tokens.ids, tokens.splits) | {
            "start": errors.dense(tokens.start, tokens.splits),
            "end": errors.dense(tokens.end, tokens.splits),
        }

    def pieces(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        """Returns each id as the vocabulary spells it, as `pieces` `[rows, tokens]`.

        `token_ids` is `[rows, tokens]`, and `length` is `[rows]`.
        """
        # A string takes about four times the memory of a number.
        errors = RowErrors(length, self.limits, padded_outputs=4)
        detokenizer = self.plan.tokenizer.detokenizer
        ids, length = errors.spellable_ids(token_ids, length, detokenizer, is_joined=False)
        mask = tf.sequence_mask(length, tf.shape(ids)[1])
        return errors.reply(pieces=detokenizer.pieces(tf.where(mask, ids, -1)))

    @staticmethod
    def check_offsets(run: CheckRun) -> None:
        """Checks the ids, the order of the offsets, and their values if the bytes are known."""
        for text, row in run.replies("offsets", run.texts):
            ids, start, end = (
                row[name][: row["length"]].tolist() for name in ("token_ids", "start", "end")
            )
            require("offsets", text, ids, run.ids[text])
            edges = [0, *chain(*zip(start, end, strict=True)), len(text.encode())]
            require("offsets (in order)", text, edges, sorted(edges))
            if (ends := token_ends(text, ids, run.spelling)) is not None:
                require("offsets", text, (start, end), ([0, *ends][:-1], ends))

    @staticmethod
    def check_pieces(run: CheckRun) -> None:
        for text, row in run.replies("pieces", run.decodable):
            wanted = [run.entries[id_][0].encode() for id_ in run.ids[text]]
            require("pieces", text, row["pieces"][: len(wanted)].tolist(), wanted)
