"""These classes hold the result of an inspection. `--json` prints their fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Neighbour:
    """This is a token whose input embedding is close to that of an inspected token."""

    id: int
    piece: str
    # This is the cosine similarity of the two tokens' input embeddings.
    cosine: float


@dataclass(frozen=True)
class Token:
    """This is one token of an inspected text."""

    id: int
    # This is the vocabulary's entry. In a byte-level vocabulary, its bytes are decoded to text.
    piece: str
    neighbours: list[Neighbour]
    # This tells whether it is the unknown token, or only a part of a character.
    flagged: bool = False


@dataclass(frozen=True)
class InspectedText:
    """This is how the model reads one word or text."""

    text: str
    # These include the start and end tokens. The pieces are spelled as the vocabulary spells them.
    token_ids: list[int]
    pieces: list[str]
    # These are the tokens of the text itself, without the start and end tokens.
    tokens: list[Token]
    embedding: list[float]
    distance_from_unknown: float
    cosine_to_unknown: float
    # These are keys of `FLAGS`.
    flags: list[str]


# These say what can be wrong with a text. Each description completes "This text …".
FLAGS = {
    "unknown": "maps to the unknown token",
    "partly_unknown": "has a part that maps to the unknown token",
    "bytes": "falls apart into bytes or single letters",
    "dropped": "has no token of its own: the tokenizer drops it",
    "truncated": "is longer than the encoder's window, and was cut",
    "plain_text": "is read as plain text by this tokenizer, not as one token",
}


@dataclass(frozen=True)
class Inspection:
    """This is all that one run of `inspect` found."""

    source: str
    architecture: str
    window: int
    notes: list[str]
    unknown: InspectedText
    special_tokens: list[InspectedText]
    words: list[InspectedText]
    # These compare the words' embeddings. Each is `[words, words]`, in the order of `words`.
    distances: list[list[float]]
    cosines: list[list[float]]

    @property
    def sections(self) -> dict[str, list[InspectedText]]:
        """Returns the inspected texts under their titles, leaving out a title that has none."""
        sections = {
            "Unknown token": [self.unknown],
            "Special tokens": self.special_tokens,
            "Words": self.words,
        }
        return {title: entries for title, entries in sections.items() if entries}
