"""What a tokenizer does, as plain data. `reader.py` writes it and `graph.py` compiles it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tfexport.tokenizer.input_template import InputTemplate

# Inclusive ranges of code points.
Ranges = tuple[tuple[int, int], ...]
# Code points, each with the text that it becomes.
Changes = tuple[tuple[int, str], ...]

# What a model gives for text that its vocabulary lacks, until `Unknown` has dealt with it.
UNKNOWN = -3
# Ends a word of a BPE model that has a suffix such as `</w>`. No valid UTF-8 holds this byte.
WORD_END = b"\xff"
# `tokenizers` looks a grapheme up whole only if it has at most this many bytes.
SHORT_GRAPHEME = 5

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = _WORDS % r"\p{N}{1,3}"
QWEN_PATTERN = _WORDS % r"\p{N}"


@dataclass(frozen=True)
class Pattern:
    """An RE2 expression over the text itself, or over one ASCII symbol for each character."""

    expression: str
    # From each of these code points up to the next, characters have this symbol.
    symbols: tuple[tuple[int, int], ...] = ()
    # Whether each byte counts as the character that byte-level BPE spells it with.
    on_bytes: bool = False
    # Whether it is a fixed text, and not an empty one.
    is_literal: bool = False


@dataclass(frozen=True)
class AddedToken:
    text: str
    id: int
    special: bool
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class FindAdded:
    """Takes the leftmost, then longest, of these tokens, and hides it from all later steps."""

    tokens: tuple[AddedToken, ...]
    white: Ranges = ()
    word: Ranges = ()


# What becomes of a match. "kept" removes all else; "contiguous" joins matches that touch.
Behavior = Literal["isolated", "removed", "kept", "with-previous", "with-next", "contiguous"]


@dataclass(frozen=True)
class Split:
    pattern: Pattern
    behavior: Behavior = "isolated"


@dataclass(frozen=True)
class RuleSplit:
    """A split that is written as comparisons, with the character classes of its reference."""

    rule: Literal["gpt2", "keras", "llama3", "qwen"]
    letters: Ranges
    numbers: Ranges
    spaces: Ranges


@dataclass(frozen=True)
class ClassSplit:
    """Removes the characters of one class, and makes each of another a word. Removal wins."""

    removed: Ranges
    isolated: Ranges = ()


@dataclass(frozen=True)
class Replace:
    pattern: Pattern
    content: str


@dataclass(frozen=True)
class Prefix:
    """Puts text before each row, each segment, or each segment that opens a row."""

    text: str
    where: Literal["row", "segment", "opening"]
    unless_present: bool = False


@dataclass(frozen=True)
class MapCharacters:
    changes: Changes


@dataclass(frozen=True)
class Normalize:
    """A Unicode normal form, in the reference's version of Unicode."""

    decompositions: Changes
    # Each combining mark, with its place in the canonical order, from 1.
    ranks: tuple[tuple[int, int], ...]
    # For the composed forms: what stays as it is when alone, though it decomposes.
    composites: tuple[int, ...] | None


@dataclass(frozen=True)
class Charsmap:
    """SentencePiece's replacements as `tokenizers` applies them, grapheme by grapheme."""

    replacements: tuple[tuple[str, str], ...]
    graphemes: Pattern


@dataclass(frozen=True)
class SentencePieceNormalize:
    """The normalizer of this SentencePiece model."""

    proto: bytes


@dataclass(frozen=True)
class DropBytes:
    dropped: bytes


Step = (
    FindAdded
    | Split
    | RuleSplit
    | ClassSplit
    | Replace
    | Prefix
    | MapCharacters
    | Normalize
    | Charsmap
    | SentencePieceNormalize
    | DropBytes
)


@dataclass(frozen=True)
class Unknown:
    """What unknown text becomes: an id for each of its bytes if there are `byte_ids`, else `id`."""

    id: int
    # Whether a run of unknown characters is one token.
    fuses: bool
    byte_ids: tuple[int, ...] | None = None
    # Text that is `id` itself, and so does not fall back to bytes.
    text: str = ""


@dataclass(frozen=True)
class Bpe:
    """Pieces as bytes, every single byte among them, and merges from first to last."""

    pieces: tuple[tuple[bytes, int], ...]
    merges: tuple[tuple[bytes, bytes], ...]
    marks_word_end: bool = False
    # Whether a word that is a piece is taken whole, whatever the merges would make of it.
    ignores_merges: bool = False
    unknown: Unknown | None = None


@dataclass(frozen=True)
class WordPiece:
    pieces: tuple[tuple[str, int], ...]
    continuation: str
    unknown: str
    # A longer word is unknown.
    limit: int
    unit: Literal["BYTE", "UTF8_CHAR"]


@dataclass(frozen=True)
class Unigram:
    """Rounding decides between paths of equal score, so the arithmetic is part of the model."""

    pieces: tuple[tuple[str, int, float], ...]
    unknown_score: float
    unknown: Unknown
    dtype: Literal["float32", "float64"]
    # A running score past this size is set back to 0.
    reset_at: float | None = None


@dataclass(frozen=True)
class SentencePiece:
    """A whole model for tensorflow-text's kernel, and the id that each of its ids becomes."""

    proto: bytes
    ids: tuple[int, ...]


Model = Bpe | WordPiece | Unigram | SentencePiece


class Entry(NamedTuple):
    """An id's entry as the vocabulary spells it, and the bytes that it decodes to."""

    piece: str
    data: bytes
    # Its bytes at the start of a text, and whether the next token then counts as the start too.
    opening: bytes
    stays_open: bool = False


@dataclass(frozen=True)
class Description:
    steps: tuple[Step, ...]
    model: Model
    entries: tuple[Entry | None, ...]
    # Ids that the tokenizer itself puts before and after every text.
    template: InputTemplate = field(default_factory=InputTemplate)
    # Whether ids spell the text that they came from: nothing is lower-cased, no space is dropped.
    spells_text: bool = True
    # Whether a space is put before the text.
    adds_space: bool = False
