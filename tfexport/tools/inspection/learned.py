"""Runs a model on the vectors of textual inversions, as if they were entries of its vocabulary."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.exporting.plan import ExportPlan
from tfexport.models.hidden_states import hidden_states, row_encoder
from tfexport.models.tuned.neighbours import inverse_norms, nearest
from tfexport.sources.preprocessors import prepared
from tfexport.tokenizer.framing import TokenRows
from tfexport.tools.inspection.textual_inversion import TextualInversion
from tfexport.tools.inspection.wording import quoted


class LearnedTokens:
    """This adds the tokens of textual inversions to a model.

    Their vectors take the ids after the last that the model or its tokenizer has.
    """

    def __init__(self, name: str, plan: ExportPlan, files: Sequence[TextualInversion]) -> None:
        self._plan = plan
        network = plan.network
        if network.is_traced:
            raise UnsupportedError(
                f"{name} runs only its own code, which takes no new vectors.",
                "Give --embedding a Stable Diffusion folder, or another model that has a tuned "
                "graph.",
            )
        first_id = max(
            network.vocab_size, max(plan.bundle.tokenizer.full_pipeline.ids.values()) + 1
        )
        self._ids: dict[str, range] = {}
        self.pieces: dict[int, str] = {}
        added = []
        for file in files:
            if file.token in self._ids:
                raise InputError(
                    f"Two embeddings are called {quoted(file.token)}. Inspect one at a time."
                )
            vectors = file.vectors(network.table.shape[1], name)
            added.append(vectors)
            start = first_id + len(self.pieces)
            ids = range(start, start + len(vectors))
            self._ids[file.token] = ids
            for index, id_ in enumerate(ids):
                # Diffusers numbers the further vectors of a token in this way.
                self.pieces[id_] = f"{file.token}_{index}" if index else file.token
        self.tokens = list(self._ids)
        longest_first = sorted(self.tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(_whole_word, longest_first))})")
        # These rows stand for the ids that the tokenizer has and the model lacks.
        unused = tf.zeros([first_id - network.vocab_size, network.table.shape[1]])
        self._table = tf.concat([network.embeddings(), unused, *added], 0)

    def are_in(self, text: str) -> bool:
        """Tells whether the text holds any of the learned tokens."""
        return bool(self._pattern.search(text))

    def encode(self, text: str) -> dict[str, Any]:
        """Returns the row that the `inspect` signature would give if the model had these tokens.

        Its `token_ids` are `[tokens]`, and its `embedding` is `[width]`.
        """
        template = self._plan.bundle.model_template
        model = self._plan.network.loaded_weights()
        ids = self._ids_of(text)
        if any(not 0 <= i < self._plan.network.vocab_size and i not in self.pieces for i in ids):
            raise InputError(
                f"Cannot encode {quoted(text)}: the model has no embedding for one of its tokens."
            )
        room = template.room()
        kept = ids[-room:] if template.truncation_side == "left" else ids[:room]
        framed = tf.constant([*template.prefix, *kept, *template.suffix][: template.length])
        body = model.body._replace(tokens=self._table)
        model = model._replace(encoder=body) if model.encoder else model._replace(decoder=body)
        rows = TokenRows.from_padded(framed[None], tf.size(framed)[None])
        states = hidden_states(row_encoder(model), rows, False, ["mean"], template.masked_id)
        return {
            "token_ids": framed.numpy(),
            "embedding": states.pools["mean"][0].numpy(),
            "truncated": len(ids) > room,
            "error": b"",
        }

    def neighbours(self, ids: list[int]) -> tuple[list[list[int]], list[list[float]]]:
        """Returns for each id the nearest ids of the model's own vocabulary, and their cosines."""
        all_ids = tf.range(self._table.shape[0])
        is_entry = self._plan.tokenizer.detokenizer.is_id(all_ids)
        is_entry &= all_ids < self._plan.network.vocab_size
        scales = inverse_norms(self._table)
        neighbour_ids, cosines = nearest(self._table, scales, is_entry, tf.constant(ids))
        return neighbour_ids.numpy().tolist(), cosines.numpy().tolist()

    def _ids_of(self, text: str) -> list[int]:
        """Tokenizes a text. As with any added token, each side of a learned one is done alone."""
        bundle = self._plan.bundle
        ids: list[int] = []
        for part in filter(None, self._pattern.split(text)):
            if part in self._ids:
                ids += self._ids[part]
            else:
                ids += bundle.tokenizer.reference(prepared(bundle.model_template, [part]))[0]
        return ids


def _whole_word(token: str) -> str:
    """Returns a pattern for the token that does not find `cat` in `category`."""
    before = r"\b" if re.match(r"\w", token[0]) else ""
    after = r"\b" if re.match(r"\w", token[-1]) else ""
    return before + re.escape(token) + after
