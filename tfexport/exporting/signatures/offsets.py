"""`offsets` and `pieces`: where each token lies in its text, and its entry in the vocabulary."""

from itertools import chain

import tensorflow as tf

from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun, ends_of
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.sources.references.parity import require


class PiecesTask(Task):
    signatures = ("offsets", "pieces")

    def offsets(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self.limits, padded_outputs=3)
        tokens = self.plan.tokenizer.encode(errors.checked_text(text))
        return errors.ids_reply(tokens.ids, tokens.splits) | {
            "start": errors.dense(tokens.start, tokens.splits),
            "end": errors.dense(tokens.end, tokens.splits),
        }

    def pieces(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        # A string takes about four times the memory of a number.
        errors, detokenizer = (
            Errors(length, self.limits, padded_outputs=4),
            self.plan.tokenizer.detokenizer,
        )
        ids, length = errors.spellable_ids(token_ids, length, detokenizer, is_joined=False)
        inside = tf.sequence_mask(length, tf.shape(ids)[1])
        return errors.reply(pieces=detokenizer.pieces(tf.where(inside, ids, -1)))

    @staticmethod
    def check_offsets(run: CheckRun) -> None:
        for text, row in run.replies("offsets", run.texts):
            ids, start, end = (
                row[n][: row["length"]].tolist() for n in ("token_ids", "start", "end")
            )
            require("offsets", text, ids, run.ids[text])
            edges = [0, *chain(*zip(start, end, strict=True)), len(text.encode())]
            require("offsets (in order)", text, edges, sorted(edges))
            if (ends := ends_of(text, ids, run.spelling)) is not None:
                require("offsets", text, (start, end), ([0, *ends][:-1], ends))

    @staticmethod
    def check_pieces(run: CheckRun) -> None:
        for text, row in run.replies("pieces", run.decodable):
            wanted = [run.entries[id_][0].encode() for id_ in run.ids[text]]
            require("pieces", text, row["pieces"][: len(wanted)].tolist(), wanted)
