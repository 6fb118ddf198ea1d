"""What an inspection found. `--json` prints these fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Neighbour:
    id: int
    piece: str
    # Of the two input embeddings.
    cosine: float


@dataclass(frozen=True)
class Token:
    id: int
    # The vocabulary's entry, with a byte-level one's bytes as text.
    piece: str
    neighbours: list[Neighbour]
    # Whether it is the unknown token, or only a part of a character.
    flagged: bool = False


@dataclass(frozen=True)
class InspectedText:
    text: str
    # With the start and end tokens. The pieces are spelled as the vocabulary spells them.
    token_ids: list[int]
    pieces: list[str]
    # The text's own.
    tokens: list[Token]
    embedding: list[float]
    distance_from_unknown: float
    cosine_to_unknown: float
    # Of `FLAGS`.
    flags: list[str]


FLAGS = {
    "unknown": "maps to the unknown token",
    "partly_unknown": "has a part that maps to the unknown token",
    "bytes": "falls apart into bytes",
    "dropped": "has no token of its own: the tokenizer drops it",
    "truncated": "is longer than the encoder's window, and was cut",
    "plain_text": "is read as plain text by this tokenizer, not as one token",
}


@dataclass(frozen=True)
class Inspection:
    source: str
    architecture: str
    window: int
    notes: list[str]
    unknown: InspectedText
    special_tokens: list[InspectedText]
    words: list[InspectedText]
    # Between the words, in their order.
    distances: list[list[float]]
    cosines: list[list[float]]

    @property
    def sections(self) -> dict[str, list[InspectedText]]:
        found = {
            "Unknown token": [self.unknown],
            "Special tokens": self.special_tokens,
            "Words": self.words,
        }
        return {title: entries for title, entries in found.items() if entries}
