"""Builds an inspection from a model's signatures, wherever they run."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tfexport.contract import signatures as contract
from tfexport.contract.limits import BATCH_ROWS
from tfexport.contract.signatures import Tensors
from tfexport.errors import InputError, TfexportError
from tfexport.progress import count, step
from tfexport.tokenizer.alphabet import unspell
from tfexport.tools.inspection.report import InspectedText, Inspection, Neighbour, Token
from tfexport.tools.inspection.wording import quoted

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
    facts: dict[str, Any]
    call: Call
    batch_rows: int = BATCH_ROWS

    def inspect(self, words: Iterable[str]) -> Inspection:
        words, unknown = list(dict.fromkeys(words)), self.facts["unknown_token"]
        special = self.facts["special_tokens"]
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
            self.facts["architecture"],
            self.facts["window"],
            self._notes(origin, lacking, sum(bool(rows[word]["truncated"]) for word in words)),
            origin,
            [entry(text, is_token=True) for text in special if text in rows],
            [entry(word) for word in words],
            *_compared(np.array([rows[word]["embedding"] for word in words])),
        )

    def _encode(self, texts: list[str]) -> dict[str, Tensors]:
        # No text has more tokens than bytes, and the reply holds a vector for each.
        sizes = [min(len(data) + 8, self.facts["window"]) for data in contract.strings(texts)]
        rows = {}
        for part in contract.batches(sizes, self.batch_rows, 2**25 // self.facts["width"]):
            reply = self.call("inspect", contract.request("inspect", texts[part]))
            for i, text in enumerate(texts[part]):
                rows[text] = {name: reply[name][i] for name in ("embedding", "truncated", "error")}
                rows[text]["token_ids"] = reply["token_ids"][i, : reply["length"][i]]
        return rows

    def _own_ids(self, row: Tensors) -> list[int]:
        ids, suffix = row["token_ids"][len(self.facts["prefix"]) :].tolist(), self.facts["suffix"]
        return ids[: -len(suffix)] if suffix and ids[-len(suffix) :] == suffix else ids

    def _look_up(self, rows: Iterable[Tensors]) -> tuple[dict[int, Token], dict[int, str]]:
        """Each id of the rows as a token, and its entry in the vocabulary."""
        ids = sorted({id_ for row in rows for id_ in row["token_ids"].tolist()})
        nearest, cosines = self._for_each("neighbours", ids, "neighbour_ids", "similarity")
        every = sorted({*ids, *(other for found in nearest for other in found)})
        (pieces,) = self._for_each("pieces", every, "pieces")
        stored = {id_: piece.decode() for id_, piece in zip(every, pieces, strict=True)}
        shown = {i: self._bytes(i, p).decode(errors="backslashreplace") for i, p in stored.items()}
        tokens = {}
        for id_, others, values in zip(ids, nearest, cosines, strict=True):
            near = [Neighbour(i, shown[i], value) for i, value in zip(others, values, strict=True)]
            tokens[id_] = Token(id_, shown[id_], near)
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

    def _bytes(self, id_: int, piece: str) -> bytes:
        is_spelled = self.facts["byte_level"] and id_ not in self.facts["added_ids"]
        return (is_spelled and unspell(piece)) or piece.encode()

    def _flags(self, text: str, ids: list[int], pieces: list[str]) -> list[str]:
        if not ids:
            return ["dropped"] if text else []
        if self.facts["has_unknown"] and self.facts["unknown_id"] in ids:
            # SentencePiece puts a lone word marker before an unknown word.
            known = {p for i, p in zip(ids, pieces, strict=True) if i != self.facts["unknown_id"]}
            return ["partly_unknown" if known - {"▁"} else "unknown"]
        parts = [self._bytes(*token) for token in zip(ids, pieces, strict=True)]
        sizes = [len(part.removesuffix(b"</w>").removeprefix(b" ")) for part in parts]
        is_spelled_out = self.facts["byte_level"] and max(sizes) == 1 < len(text.strip())
        splits_a_character = any(part.decode(errors="ignore").encode() != part for part in parts)
        falls_back = any(map(_BYTE_PIECE.fullmatch, pieces))
        apart = splits_a_character or falls_back or (is_spelled_out and len(text.split()) == 1)
        return ["bytes"] if apart else []

    def _notes(self, unknown: InspectedText, lacking: list[str], cut: int) -> list[str]:
        notes, token = [], quoted(unknown.text)
        if not self.facts["has_unknown"]:
            kind = "end-of-text token" if self.facts.get("has_end", True) else "first entry"
            notes.append(f"This model has no unknown token, so its {kind} {token} stands in.")
        if "plain_text" in unknown.flags:
            notes.append(
                f"This tokenizer reads {token} as plain text, so distances from the unknown token "
                "are from that text. A Hugging Face source reads it as one token."
            )
        if lacking:
            notes.append(f"The model has no embedding for {', '.join(map(quoted, lacking))}.")
        if cut:
            notes.append(
                f"{count(cut, 'text')} did not fit the window of {self.facts['window']:,} tokens, "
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
