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
    """The vectors take the ids after the last that the model or its tokenizer has."""

    def __init__(self, name: str, plan: ExportPlan, files: Sequence[TextualInversion]) -> None:
        self._plan, network = plan, plan.network
        if network.is_traced:
            raise UnsupportedError(
                f"{name} runs only its own code, which takes no new vectors. Give --embedding a "
                "Stable Diffusion folder, or another model that has a tuned graph."
            )
        first = max(network.entries, max(plan.bundle.tokenizer.whole.ids.values()) + 1)
        self._ids: dict[str, range] = {}
        self.pieces: dict[int, str] = {}
        added = []
        for file in files:
            if file.token in self._ids:
                raise InputError(
                    f"Two embeddings are called {quoted(file.token)}. Inspect one at a time."
                )
            added.append(vectors := file.vectors(network.table.shape[1], name))
            start = first + len(self.pieces)
            self._ids[file.token] = ids = range(start, start + len(vectors))
            # Diffusers numbers the further vectors of a token in this way.
            self.pieces |= {id_: file.token + f"_{i}" * bool(i) for i, id_ in enumerate(ids)}
        self.tokens = list(self._ids)
        self._pattern = re.compile(
            f"({'|'.join(map(_whole, sorted(self.tokens, key=len, reverse=True)))})"
        )
        unused = tf.zeros([first - network.entries, network.table.shape[1]])
        self._table = tf.concat([network.embeddings(), unused, *added], 0)

    def are_in(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    def encode(self, text: str) -> dict[str, Any]:
        """A row as the `inspect` signature would give it, had the model these tokens."""
        template, model = self._plan.bundle.model_template, self._plan.network.heads()
        ids = self._ids_of(text)
        if any(not 0 <= i < self._plan.network.entries and i not in self.pieces for i in ids):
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
        """For each id, the nearest of the model's own entries, and their cosines."""
        every = tf.range(self._table.shape[0])
        is_entry = self._plan.tokenizer.detokenizer.is_id(every)
        is_entry &= every < self._plan.network.entries
        found = nearest(self._table, inverse_norms(self._table), is_entry, tf.constant(ids))
        return found[0].numpy().tolist(), found[1].numpy().tolist()

    def _ids_of(self, text: str) -> list[int]:
        """As around any added token, the text on each side is tokenized on its own."""
        bundle = self._plan.bundle
        ids: list[int] = []
        for part in filter(None, self._pattern.split(text)):
            ids += (
                self._ids.get(part)
                or bundle.tokenizer.reference(prepared(bundle.model_template, [part]))[0]
            )
        return ids


def _whole(token: str) -> str:
    """A pattern that does not find `cat` in `category`."""
    before, after = (r"\b" * bool(re.match(r"\w", end)) for end in (token[0], token[-1]))
    return before + re.escape(token) + after
