"""Builds an inspection from a model's signatures, wherever they run."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import regex

from tfexport.errors import InputError, TfexportError
from tfexport.format import payloads
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.manifest_sections import EncoderInfo
from tfexport.format.payloads import Tensors
from tfexport.progress import count, step
from tfexport.tokenizer.alphabet import unspell
from tfexport.tools.inspection.report import InspectedText, Inspection, Neighbour, Token
from tfexport.tools.inspection.wording import quoted

if TYPE_CHECKING:
    from tfexport.tools.inspection.learned import LearnedTokens

# In these scripts a character is a word or a syllable, and so is rightly a token.
_SYLLABIC = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}"
# Two letters are often two tokens, as in `pH`, and most tokenizers cut around digits and marks.
_THREE_LETTERS = regex.compile(rf"(?:[^\P{{L}}{_SYLLABIC}]\p{{M}}*){{3}}")
# These mark where a word starts, goes on or ends, and are no letters of it.
_WORD_MARKS = re.compile(r"^(?: |▁|##)|</w>$")
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_IDS_PER_ROW = 256
# This is the batch size in this process, where no server sets a limit.
LOCAL_BATCH_ROWS = 1024
# A batch is sized so that the hidden states in its reply have at most this many values.
_MAX_REPLY_VALUES = 2**25
# A text's size is estimated with room for this many special tokens around it.
_SPECIAL_TOKEN_ALLOWANCE = 8
# This keeps a vector of zeros from being divided by zero.
_MIN_NORM = 1e-30

# This takes a signature's name and its inputs, and returns its outputs.
Call = Callable[[str, Tensors], Tensors]


@dataclass(frozen=True)
class Inspector:
    """This inspects words by calling a model's `inspect`, `neighbours` and `pieces` signatures."""

    name: str
    # This is the `encoder` section of the model's manifest.
    encoder_info: EncoderInfo
    call: Call
    batch_rows: int = BATCH_ROWS
    # These textual inversions are inspected before the words, and a word may hold their tokens.
    learned: "LearnedTokens | None" = None
    match: str = "default"

    def inspect(self, words: Iterable[str]) -> Inspection:
        """Inspects each distinct word, and also the model's unknown and special tokens."""
        words = list(dict.fromkeys([*(self.learned.tokens if self.learned else ()), *words]))
        unknown, special = self.encoder_info.unknown_token, self.encoder_info.special_tokens
        step(f"Encoding {count(len(words), 'word')}")
        rows = self._encode(list(dict.fromkeys([unknown, *special, *words])))
        for text in (unknown, *words):
            if error := bytes(rows[text]["error"]).decode():
                raise InputError(f"Cannot encode {quoted(text)}: {error.partition(': ')[2]}.")
        unencodable = [text for text in special if rows[text]["error"]]
        rows = {text: row for text, row in rows.items() if not row["error"]}
        tokens, raw_pieces = self._look_up(rows.values())

        def entry(text: str, is_token: bool = False) -> InspectedText:
            row = rows[text]
            text_ids = self._text_ids(row)
            text_pieces = [raw_pieces[id_] for id_ in text_ids]
            if is_token:
                flags = [] if text in text_pieces else ["plain_text"]
            else:
                flags = self._flags(text, text_ids, text_pieces)
            if row["truncated"]:
                flags.append("truncated")
            pair = np.stack([row["embedding"], rows[unknown]["embedding"]])
            distances, cosines = _distances_and_cosines(pair)
            return InspectedText(
                text=text,
                token_ids=row["token_ids"].tolist(),
                pieces=[raw_pieces[id_] for id_ in row["token_ids"]],
                tokens=[tokens[id_] for id_ in text_ids],
                embedding=row["embedding"].tolist(),
                distance_from_unknown=distances[0][1],
                cosine_to_unknown=cosines[0][1],
                flags=flags,
            )

        unknown_entry = entry(unknown, is_token=True)
        num_truncated = sum(bool(rows[word]["truncated"]) for word in words)
        embeddings = np.array([rows[word]["embedding"] for word in words])
        distances, cosines = _distances_and_cosines(embeddings)
        return Inspection(
            source=self.name,
            architecture=self.encoder_info.architecture,
            window=self.encoder_info.window,
            notes=self._notes(unknown_entry, unencodable, num_truncated),
            unknown=unknown_entry,
            special_tokens=[entry(text, is_token=True) for text in special if text in rows],
            words=[entry(word) for word in words],
            distances=distances,
            cosines=cosines,
        )

    def _encode(self, texts: list[str]) -> dict[str, Tensors]:
        """Returns each text's row of the `inspect` signature.

        A row has `token_ids` `[tokens]`, `embedding` `[width]`, `truncated` and `error`.
        """
        # No text has more tokens than bytes, and the reply holds a vector for each.
        sizes = [
            min(len(data) + _SPECIAL_TOKEN_ALLOWANCE, self.encoder_info.window)
            for data in payloads.strings(texts)
        ]
        rows = {}
        for part in payloads.batches(
            sizes, self.batch_rows, _MAX_REPLY_VALUES // self.encoder_info.width
        ):
            reply = self.call("inspect", payloads.request("inspect", texts[part]))
            for i, text in enumerate(texts[part]):
                rows[text] = {name: reply[name][i] for name in ("embedding", "truncated", "error")}
                rows[text]["token_ids"] = reply["token_ids"][i, : reply["length"][i]]
        for text in texts:
            # The tokenizer may know a learned token that the model does not. Other errors stand.
            code = bytes(rows[text]["error"]).partition(b":")[0]
            if self.learned and self.learned.are_in(text) and code in (b"", b"invalid_id"):
                rows[text] = self.learned.encode(text)
        return rows

    def _text_ids(self, row: Tensors) -> list[int]:
        """Returns a row's ids without the special tokens that are put around every text."""
        ids = row["token_ids"][len(self.encoder_info.prefix) :].tolist()
        suffix = self.encoder_info.suffix
        return ids[: -len(suffix)] if suffix and ids[-len(suffix) :] == suffix else ids

    def _look_up(self, rows: Iterable[Tensors]) -> tuple[dict[int, Token], dict[int, str]]:
        """Returns for each id in the rows its `Token`, and its piece as the vocabulary has it."""
        learned_pieces = self._learned_pieces
        used_ids = {id_ for row in rows for id_ in row["token_ids"].tolist()}
        ids = sorted(used_ids - learned_pieces.keys())
        nearest, cosines = self._for_each("neighbours", ids, "neighbour_ids", "similarity")
        if self.learned:
            learned_nearest, learned_cosines = self.learned.neighbours(list(learned_pieces))
            ids += learned_pieces
            nearest += learned_nearest
            cosines += learned_cosines
        vocabulary_ids = sorted({*ids, *chain.from_iterable(nearest)} - learned_pieces.keys())
        (pieces,) = self._for_each("pieces", vocabulary_ids, "pieces")
        raw_pieces = {
            id_: piece.decode() for id_, piece in zip(vocabulary_ids, pieces, strict=True)
        }
        raw_pieces |= learned_pieces
        readable = {
            id_: self._bytes(id_, piece).decode(errors="backslashreplace")
            for id_, piece in raw_pieces.items()
        }
        tokens = {}
        for id_, neighbour_ids, similarities in zip(ids, nearest, cosines, strict=True):
            neighbours = [
                Neighbour(other, readable[other], cosine)
                for other, cosine in zip(neighbour_ids, similarities, strict=True)
            ]
            is_unknown = self.encoder_info.has_unknown and id_ == self.encoder_info.unknown_id
            flagged = is_unknown or self._is_byte(id_, raw_pieces[id_])
            tokens[id_] = Token(id_, readable[id_], neighbours, flagged)
        return tokens, raw_pieces

    def _for_each(self, signature: str, ids: list[int], *outputs: str) -> list[list[Any]]:
        """Calls a signature that takes ids. Returns for each output a list with a value per id."""
        rows = [ids[start : start + _IDS_PER_ROW] for start in range(0, len(ids), _IDS_PER_ROW)]
        columns: list[list[Any]] = [[] for _ in outputs]
        for part in payloads.batches([len(row) for row in rows]):
            request = payloads.request(signature, rows[part])
            reply = self.call(signature, request)
            if error := next(filter(None, reply["error"]), None):
                raise TfexportError(f"{self.name} refused its own ids: {error.decode()}.")
            for values, name in zip(columns, outputs, strict=True):
                values += chain.from_iterable(payloads.trimmed(reply[name], request["length"]))
        return columns

    @property
    def _learned_pieces(self) -> dict[int, str]:
        return self.learned.pieces if self.learned else {}

    def _bytes(self, id_: int, piece: str) -> bytes:
        """Returns the bytes that a piece stands for, undoing a byte-level vocabulary's alphabet."""
        is_added = id_ in self.encoder_info.added_ids or id_ in self._learned_pieces
        if self.encoder_info.byte_level and not is_added:
            return unspell(piece) or piece.encode()
        return piece.encode()

    def _is_byte(self, id_: int, piece: str) -> bool:
        """Tells whether the piece splits a character, or is SentencePiece's byte fallback."""
        data = self._bytes(id_, piece)
        return data.decode(errors="ignore").encode() != data or bool(_BYTE_PIECE.fullmatch(piece))

    def _flags(self, text: str, ids: list[int], pieces: list[str]) -> list[str]:
        """Returns the keys of `FLAGS` that say how the tokenizer failed on this text."""
        if not ids:
            return ["dropped"] if text else []
        if self.encoder_info.has_unknown and self.encoder_info.unknown_id in ids:
            # SentencePiece puts a lone word marker before an unknown word.
            known = {
                p for i, p in zip(ids, pieces, strict=True) if i != self.encoder_info.unknown_id
            }
            return ["partly_unknown" if known - {"▁"} else "unknown"]
        if any(map(self._is_byte, ids, pieces)):
            return ["bytes"]
        parts = (self._bytes(*token).decode() for token in zip(ids, pieces, strict=True))
        longest = max(len(_WORD_MARKS.sub("", part)) for part in parts)
        is_word = len(text.split()) == 1 and _THREE_LETTERS.search(text)
        return ["bytes"] if is_word and longest == 1 else []

    def _notes(
        self, unknown: InspectedText, unencodable: list[str], num_truncated: int
    ) -> list[str]:
        """Returns sentences that warn of what may mislead the reader of this inspection."""
        notes = []
        token = quoted(unknown.text)
        if not self.encoder_info.has_unknown:
            kind = "end-of-text token" if self.encoder_info.has_end else "first entry"
            notes.append(f"This model has no unknown token, so its {kind} {token} stands in.")
        if "plain_text" in unknown.flags:
            notes.append(
                f"This tokenizer reads {token} as plain text, so distances from the unknown token "
                "are from that text. A Hugging Face source reads it as one token."
            )
        if self.encoder_info.is_decoder:
            notes.append(
                "This is a causal language model, whose first token has an outsized hidden state. "
                "So distances mostly reflect how many tokens a text has. Compare texts of equal "
                "token count, or go by the neighbours."
            )
        if unencodable:
            notes.append(f"The model has no embedding for {', '.join(map(quoted, unencodable))}.")
        if num_truncated:
            notes.append(
                f"{count(num_truncated, 'text')} did not fit the window of "
                f"{self.encoder_info.window:,} tokens, and got cut as the model's own "
                "tokenizer cuts."
            )
        return notes


def _distances_and_cosines(vectors: np.ndarray) -> tuple[list[list[float]], list[list[float]]]:
    """Returns the Euclidean distances and the cosines between all `vectors` `[texts, width]`.

    Each result is `[texts, texts]`.
    """
    if not len(vectors):
        return [], []
    vectors = vectors.astype(np.float64)
    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
    distances = [np.linalg.norm(vectors - vector, axis=1).tolist() for vector in vectors]
    return distances, np.clip(unit @ unit.T, -1, 1).tolist()
