"""Finds the bytes that single tokens add to a text, through an export's `detokenize`."""

from collections.abc import Sequence
from dataclasses import replace

from tfexport.client.results import token_ids_of
from tfexport.client.sender import Sender, is_error
from tfexport.format.manifest import Manifest

# No tokenizer drops spaces from more tokens than this at the start of a text.
_LEADING_TOKENS = 8


class TokenDecoder:
    """This decodes tokens one by one, for one version of a model. Threads may share it."""

    def __init__(self, sender: Sender, manifest: Manifest) -> None:
        self._sender = replace(sender, returns_errors=True, batch_size=manifest.limits.max_rows)
        self._skipped_ids = frozenset(manifest.model.skipped_ids if manifest.model else ())
        self._token_bytes: dict[int, bytes] = {}
        # An ordinary token that is decoded before each other one, so that none starts a text.
        self._anchor_ids: list[int] = []

    def bytes_of(self, ids: Sequence[int]) -> list[bytes]:
        """Returns what each id adds in the middle of a text, with special tokens spelled out."""
        if new_ids := list(set(ids) - self._token_bytes.keys()):
            if not self._anchor_ids:
                (letter_ids,) = self._sender.strict.each(token_ids_of, "tokenize", ["a"])
                self._anchor_ids = letter_ids[-1:]
            anchored = [[*self._anchor_ids, id_] for id_ in new_ids]
            anchor, *decoded = self._decode([self._anchor_ids, *anchored])
            self._token_bytes |= {
                id_: data[len(anchor) :] for id_, data in zip(new_ids, decoded, strict=True)
            }
        return [self._token_bytes[id_] for id_ in ids]

    def bytes_from_start(self, ids: Sequence[int]) -> list[bytes]:
        """Returns what each id adds to a text that starts with them, and may lose a first space."""
        parts = self.bytes_of(ids)
        to_drop = self._dropped_spaces(ids)
        for index, part in enumerate(parts[:_LEADING_TOKENS]):
            parts[index] = part[to_drop:]
            to_drop = max(to_drop - len(part), 0)
        return parts

    def visible(self, ids: Sequence[int], start: int) -> list[bytes]:
        """Returns what each of `ids[start:]` adds to the text, which skips special tokens."""
        positions = [index for index, id_ in enumerate(ids) if id_ not in self._skipped_ids]
        leading = positions[:_LEADING_TOKENS]
        later = [index for index in positions if index >= start]
        parts = dict(zip(later, self.bytes_of([ids[index] for index in later]), strict=True))
        if leading and leading[-1] >= start:
            parts |= zip(
                leading, self.bytes_from_start([ids[index] for index in leading]), strict=True
            )
        return [parts.get(index, b"") for index in range(start, len(ids))]

    def as_reply(self, completion: str, ids: Sequence[int]) -> str:
        """Returns a completion as a text of its own, which is how a chat's reply is decoded."""
        spaces = len(completion) - len(completion.lstrip(" "))
        if not spaces:
            return completion
        dropped = self._dropped_spaces([id_ for id_ in ids if id_ not in self._skipped_ids])
        return completion[min(dropped, spaces) :]

    def _dropped_spaces(self, ids: Sequence[int]) -> int:
        """Returns how many leading spaces these ids lose when they start a text.

        SentencePiece marks the start of a word with a space, and drops that of the first.
        """
        ids = list(ids[:_LEADING_TOKENS])
        mid_text = b"".join(self.bytes_of(ids))
        spaces = len(mid_text) - len(mid_text.lstrip(b" "))
        if not spaces:
            return 0
        (at_start,) = self._decode([[id_ for id_ in ids if self._token_bytes[id_]]])
        return max(spaces - (len(at_start) - len(at_start.lstrip(b" "))), 0)

    def _decode(self, rows: list[list[int]]) -> list[bytes]:
        decoded = self._sender.each(lambda row: bytes(row["text_bytes"]), "detokenize", rows)
        # A model may have more embeddings than its vocabulary has entries.
        return [b"" if is_error(data) else data for data in decoded]
