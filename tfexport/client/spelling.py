"""The bytes that single tokens add to a text, found through an export's `detokenize`."""

from collections.abc import Sequence
from dataclasses import replace

from tfexport.client.results import trim
from tfexport.client.sender import Sender, is_error
from tfexport.format.manifest import Manifest

# No tokenizer drops spaces from more tokens than this at the start of a text.
_OPENING_TOKENS = 8


class Speller:
    """It serves one version of a model that generates. Threads may share it."""

    def __init__(self, sender: Sender, manifest: Manifest) -> None:
        self._sender = replace(sender, returns_errors=True, batch_size=manifest.limits.max_rows)
        self._skipped = frozenset(manifest.model.skipped_ids if manifest.model else ())
        self._spelled: dict[int, bytes] = {}
        self._anchor: list[int] = []

    def spell(self, ids: Sequence[int]) -> list[bytes]:
        """Returns what each id adds in the middle of a text, with special tokens spelled out."""
        if new := list(set(ids) - self._spelled.keys()):
            if not self._anchor:
                last = lambda row: trim(row, "token_ids")[-1:]  # noqa: E731
                (self._anchor,) = self._sender.strict.each(last, "tokenize", ["a"])
            # Another token goes first, so that none of them opens a text.
            alone, *found = self._decode([self._anchor, *([*self._anchor, id_] for id_ in new)])
            self._spelled |= {id_: x[len(alone) :] for id_, x in zip(new, found, strict=True)}
        return [self._spelled[id_] for id_ in ids]

    def spell_from_start(self, ids: Sequence[int]) -> list[bytes]:
        """Returns what each id adds to the text of just these, which may lose its first space."""
        parts, left = self.spell(ids), self._dropped_spaces(ids)
        for index, part in enumerate(parts[:_OPENING_TOKENS]):
            parts[index], left = part[left:], max(left - len(part), 0)
        return parts

    def visible(self, ids: Sequence[int], start: int) -> list[bytes]:
        """Returns what each of `ids[start:]` adds to the text, which skips special tokens."""
        places = [at for at, id_ in enumerate(ids) if id_ not in self._skipped]
        opening, later = places[:_OPENING_TOKENS], [at for at in places if at >= start]
        parts = dict(zip(later, self.spell([ids[at] for at in later]), strict=True))
        if opening and opening[-1] >= start:
            parts |= zip(opening, self.spell_from_start([ids[at] for at in opening]), strict=True)
        return [parts.get(at, b"") for at in range(start, len(ids))]

    def as_reply(self, completion: str, ids: Sequence[int]) -> str:
        """Returns a completion as a text of its own, which is how a chat's reply is decoded."""
        if not (spaces := len(completion) - len(completion.lstrip(" "))):
            return completion
        dropped = self._dropped_spaces([id_ for id_ in ids if id_ not in self._skipped])
        return completion[min(dropped, spaces) :]

    def _dropped_spaces(self, ids: Sequence[int]) -> int:
        """SentencePiece marks the start of a word with a space, and drops that of the first."""
        ids = list(ids[:_OPENING_TOKENS])
        middle = b"".join(self.spell(ids))
        if not (spaces := len(middle) - len(middle.lstrip(b" "))):
            return 0
        (opening,) = self._decode([[id_ for id_ in ids if self._spelled[id_]]])
        return max(spaces - (len(opening) - len(opening.lstrip(b" "))), 0)

    def _decode(self, rows: list[list[int]]) -> list[bytes]:
        found = self._sender.each(lambda row: bytes(row["text_bytes"]), "detokenize", rows)
        # A model may have more embeddings than its vocabulary has entries.
        return [b"" if is_error(data) else data for data in found]
