"""Builds an inspection from a model's signatures, wherever they run."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from tfexport.errors import InputError, TfexportError
from tfexport.format import signatures as contract
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.manifest_sections import EncoderInfo
from tfexport.format.signatures import Tensors
from tfexport.progress import count, step
from tfexport.tokenizer.alphabet import unspell
from tfexport.tools.inspection.report import InspectedText, Inspection, Neighbour, Token
from tfexport.tools.inspection.wording import quoted

if TYPE_CHECKING:
    from tfexport.tools.inspection.learned import LearnedTokens

_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_IDS_A_ROW = 256
# Where no server sets a limit.
LOCAL_BATCH_ROWS = 1024

# Runs the signature of that name.
Call = Callable[[str, Tensors], Tensors]


@dataclass(frozen=True)
class Inspector:
    name: str
    # The manifest's `encoder`.
    facts: EncoderInfo
    call: Call
    batch_rows: int = BATCH_ROWS
    # Textual inversions. Each is inspected before the words, and a word may hold its token.
    learned: "LearnedTokens | None" = None
    match: str = "default"

    def inspect(self, words: Iterable[str]) -> Inspection:
        words = list(dict.fromkeys([*(self.learned.tokens if self.learned else ()), *words]))
        unknown, special = self.facts.unknown_token, self.facts.special_tokens
        step(f"Encoding {count(len(words), 'word')}")
        rows = self._encode(list(dict.fromkeys([unknown, *special, *words])))
        for text in (unknown, *words):
            if error := bytes(rows[text]["error"]).decode():
                raise InputError(f"Cannot encode {quoted(text)}: {error.partition(': ')[2]}.")
        lacking = [text for text in special if rows[text]["error"]]
        rows = {text: row for text, row in rows.items() if not row["error"]}
        tokens, stored = self._look_up(rows.values())

        def entry(text: str, is_token: bool = False) -> InspectedText:
            row = rows[text]
            own = self._own_ids(row)
            flags = self._flags(text, own, [stored[id_] for id_ in own])
            if is_token:
                flags = [] if text in (stored[id_] for id_ in own) else ["plain_text"]
            pair = np.stack([row["embedding"], rows[unknown]["embedding"]])
            distances, cosines = _compared(pair)
            return InspectedText(
                text=text,
                token_ids=row["token_ids"].tolist(),
                pieces=[stored[id_] for id_ in row["token_ids"]],
                tokens=[tokens[id_] for id_ in own],
                embedding=row["embedding"].tolist(),
                distance_from_unknown=distances[0][1],
                cosine_to_unknown=cosines[0][1],
                flags=flags + ["truncated"] * bool(row["truncated"]),
            )

        origin = entry(unknown, is_token=True)
        return Inspection(
            self.name,
            self.facts.architecture,
            self.facts.window,
            self._notes(origin, lacking, sum(bool(rows[word]["truncated"]) for word in words)),
            origin,
            [entry(text, is_token=True) for text in special if text in rows],
            [entry(word) for word in words],
            *_compared(np.array([rows[word]["embedding"] for word in words])),
        )

    def _encode(self, texts: list[str]) -> dict[str, Tensors]:
        # No text has more tokens than bytes, and the reply holds a vector for each.
        sizes = [min(len(data) + 8, self.facts.window) for data in contract.strings(texts)]
        rows = {}
        for part in contract.batches(sizes, self.batch_rows, 2**25 // self.facts.width):
            reply = self.call("inspect", contract.request("inspect", texts[part]))
            for i, text in enumerate(texts[part]):
                rows[text] = {name: reply[name][i] for name in ("embedding", "truncated", "error")}
                rows[text]["token_ids"] = reply["token_ids"][i, : reply["length"][i]]
        for text in texts:
            # The tokenizer may know a learned token that the model does not. Other errors stand.
            code = bytes(rows[text]["error"]).partition(b":")[0]
            if self.learned and self.learned.are_in(text) and code in (b"", b"invalid_id"):
                rows[text] = self.learned.encode(text)
        return rows

    def _own_ids(self, row: Tensors) -> list[int]:
        ids, suffix = row["token_ids"][len(self.facts.prefix) :].tolist(), self.facts.suffix
        return ids[: -len(suffix)] if suffix and ids[-len(suffix) :] == suffix else ids

    def _look_up(self, rows: Iterable[Tensors]) -> tuple[dict[int, Token], dict[int, str]]:
        """Each id of the rows as a token, and its entry in the vocabulary."""
        new = self._new_pieces
        ids = sorted({id_ for row in rows for id_ in row["token_ids"].tolist()} - new.keys())
        nearest, cosines = self._for_each("neighbours", ids, "neighbour_ids", "similarity")
        if self.learned:
            more, similarity = self.learned.neighbours(list(new))
            ids, nearest, cosines = [*ids, *new], nearest + more, cosines + similarity
        every = sorted({*ids, *(other for found in nearest for other in found)} - new.keys())
        (pieces,) = self._for_each("pieces", every, "pieces")
        stored = {id_: piece.decode() for id_, piece in zip(every, pieces, strict=True)} | new
        shown = {i: self._bytes(i, p).decode(errors="backslashreplace") for i, p in stored.items()}
        tokens = {}
        for id_, others, values in zip(ids, nearest, cosines, strict=True):
            near = [Neighbour(i, shown[i], value) for i, value in zip(others, values, strict=True)]
            is_unknown = self.facts.has_unknown and id_ == self.facts.unknown_id
            flagged = is_unknown or self._is_byte(id_, stored[id_])
            tokens[id_] = Token(id_, shown[id_], near, flagged)
        return tokens, stored

    def _for_each(self, signature: str, ids: list[int], *outputs: str) -> list[list[Any]]:
        rows = [ids[start : start + _IDS_A_ROW] for start in range(0, len(ids), _IDS_A_ROW)]
        found: list[list[Any]] = [[] for _ in outputs]
        for part in contract.batches([len(row) for row in rows]):
            request = contract.request(signature, rows[part])
            reply = self.call(signature, request)
            if error := next(filter(None, reply["error"]), None):
                raise TfexportError(f"{self.name} refused its own ids: {error.decode()}.")
            for values, name in zip(found, outputs, strict=True):
                values += chain.from_iterable(contract.trimmed(reply[name], request["length"]))
        return found

    @property
    def _new_pieces(self) -> dict[int, str]:
        return self.learned.pieces if self.learned else {}

    def _bytes(self, id_: int, piece: str) -> bytes:
        is_added = id_ in self.facts.added_ids or id_ in self._new_pieces
        return (self.facts.byte_level and not is_added and unspell(piece)) or piece.encode()

    def _is_byte(self, id_: int, piece: str) -> bool:
        """Whether it splits a character, or is SentencePiece's fallback."""
        data = self._bytes(id_, piece)
        return data.decode(errors="ignore").encode() != data or bool(_BYTE_PIECE.fullmatch(piece))

    def _flags(self, text: str, ids: list[int], pieces: list[str]) -> list[str]:
        if not ids:
            return ["dropped"] if text else []
        if self.facts.has_unknown and self.facts.unknown_id in ids:
            # SentencePiece puts a lone word marker before an unknown word.
            known = {p for i, p in zip(ids, pieces, strict=True) if i != self.facts.unknown_id}
            return ["partly_unknown" if known - {"▁"} else "unknown"]
        parts = [self._bytes(*token) for token in zip(ids, pieces, strict=True)]
        sizes = [len(part.removesuffix(b"</w>").removeprefix(b" ")) for part in parts]
        # Most tokenizers cut around digits and marks, so short pieces say nothing of `3.5`.
        is_word = len(text.split()) == 1 and _TWO_LETTERS.search(text)
        is_spelled_out = self.facts.byte_level and is_word and max(sizes) == 1
        apart = is_spelled_out or any(map(self._is_byte, ids, pieces))
        return ["bytes"] if apart else []

    def _notes(self, unknown: InspectedText, lacking: list[str], cut: int) -> list[str]:
        notes, token = [], quoted(unknown.text)
        if not self.facts.has_unknown:
            kind = "end-of-text token" if self.facts.has_end else "first entry"
            notes.append(f"This model has no unknown token, so its {kind} {token} stands in.")
        if "plain_text" in unknown.flags:
            notes.append(
                f"This tokenizer reads {token} as plain text, so distances from the unknown token "
                "are from that text. A Hugging Face source reads it as one token."
            )
        if self.facts.is_decoder:
            notes.append(
                "This is a causal language model, whose first token has an outsized hidden state. "
                "So distances mostly reflect how many tokens a text has. Compare texts of equal "
                "token count, or go by the neighbours."
            )
        if lacking:
            notes.append(f"The model has no embedding for {', '.join(map(quoted, lacking))}.")
        if cut:
            notes.append(
                f"{count(cut, 'text')} did not fit the window of {self.facts.window:,} tokens, "
                "and got cut as the model's own tokenizer cuts."
            )
        return notes


def _compared(vectors: np.ndarray) -> tuple[list[list[float]], list[list[float]]]:
    """The distance and the cosine between every two vectors."""
    if not len(vectors):
        return [], []
    wide = vectors.astype(float)
    unit = wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30)
    distances = [np.linalg.norm(wide - one, axis=1).tolist() for one in wide]
    return distances, np.clip(unit @ unit.T, -1, 1).tolist()
