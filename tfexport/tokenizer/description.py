"""Describes a tokenizer as plain data. `reader.py` writes it and `graph.py` compiles it.

Steps work on segments, which are what `tokenizers` calls splits. Each row starts as one segment,
steps split it further, and the model takes each final segment as a word.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tfexport.tokenizer.input_template import InputTemplate

# Inclusive ranges of code points.
Ranges = tuple[tuple[int, int], ...]
# Code points, each with the text that it becomes.
Changes = tuple[tuple[int, str], ...]

# A model gives this id to text that its vocabulary lacks, until its `Unknown` rule is applied.
UNKNOWN = -3
# This byte ends a word of a BPE model that has a suffix such as `</w>`. No valid UTF-8 holds it.
WORD_END = b"\xff"
# `tokenizers` looks a grapheme up whole only if it has at most this many bytes.
SHORT_GRAPHEME = 5

# Llama 3 and Qwen split text alike but for digits, whose pattern goes in place of `%s`.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = _WORDS % r"\p{N}{1,3}"
QWEN_PATTERN = _WORDS % r"\p{N}"


@dataclass(frozen=True)
class Pattern:
    """Holds an RE2 expression over the text itself, or over one ASCII symbol a character."""

    expression: str
    # Pairs of a code point and the symbol of all characters from it up to the next pair's.
    symbols: tuple[tuple[int, int], ...] = ()
    # Whether each byte counts as the character that byte-level BPE spells it with.
    on_bytes: bool = False
    # Whether the expression matches just one fixed text, which is not empty.
    is_literal: bool = False


@dataclass(frozen=True)
class AddedToken:
    """Describes a token that is matched whole, with the flags of `tokenizers.AddedToken`."""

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
    # The white space that `lstrip` and `rstrip` take into a token.
    white: Ranges = ()
    # The characters that a `single_word` token may not touch.
    word: Ranges = ()


# What a split does with a match. "kept" removes all else; "contiguous" joins matches that touch.
Behavior = Literal["isolated", "removed", "kept", "with-previous", "with-next", "contiguous"]


@dataclass(frozen=True)
class FindLanguageCode:
    """This finds Marian's `>>code<<` at the start of a segment. Each of `codes` has its id."""

    codes: tuple[tuple[str, int], ...]
    unknown_id: int


@dataclass(frozen=True)
class Split:
    """Splits each segment at the matches of `pattern`."""

    pattern: Pattern
    behavior: Behavior = "isolated"


@dataclass(frozen=True)
class RuleSplit:
    """Splits by a well-known pattern that is written as comparisons, in `steps/rules.py`.

    The character classes are those of the reference tokenizer's own regex engine.
    """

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
    """Replaces each match of `pattern` with `content`."""

    pattern: Pattern
    content: str


@dataclass(frozen=True)
class Prefix:
    """Puts text before each row, each segment, or each segment that starts a row ("opening")."""

    text: str
    where: Literal["row", "segment", "opening"]
    unless_present: bool = False


@dataclass(frozen=True)
class MapCharacters:
    """Replaces single characters with texts, as lower-casing does."""

    changes: Changes


@dataclass(frozen=True)
class Normalize:
    """Applies a Unicode normal form, in the reference tokenizer's version of Unicode."""

    decompositions: Changes
    # Each combining mark, with its place in the canonical order, from 1.
    ranks: tuple[tuple[int, int], ...]
    # The code points that decompose but stay as they are when alone. None for NFD and NFKD.
    composites: tuple[int, ...] | None


@dataclass(frozen=True)
class Charsmap:
    """Applies SentencePiece's replacements as `tokenizers` does, grapheme by grapheme."""

    replacements: tuple[tuple[str, str], ...]
    graphemes: Pattern


@dataclass(frozen=True)
class SentencePieceNormalize:
    """Runs the normalizer of this serialized SentencePiece model."""

    proto: bytes
    # Whether earlier steps may have found added tokens. Each text between those is then on its own.
    follows_added_tokens: bool = False


@dataclass(frozen=True)
class DropBytes:
    """Removes every occurrence of each byte in `dropped`."""

    dropped: bytes


Step = (
    FindAdded
    | FindLanguageCode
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
    """Says what unknown text becomes: one of `byte_ids` a byte if they are set, or else `id`."""

    id: int
    # Whether a run of unknown characters is one token.
    fuses: bool
    byte_ids: tuple[int, ...] | None = None
    # The text of the unknown token itself, which becomes `id` and does not fall back to bytes.
    text: str = ""
    # An unknown run that spells one of these texts gets its id after all, as in Marian.
    spelled: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Bpe:
    """Describes a BPE model: pieces with their ids, and merges from first to last.

    Pieces are bytes, and every single byte is among them.
    """

    pieces: tuple[tuple[bytes, int], ...]
    merges: tuple[tuple[bytes, bytes], ...]
    # Whether `WORD_END` is put after each word.
    marks_word_end: bool = False
    # Whether a word that is a piece is taken whole, whatever the merges would make of it.
    ignores_merges: bool = False
    unknown: Unknown | None = None


@dataclass(frozen=True)
class WordPiece:
    """Describes a WordPiece model, whose pieces are listed with their ids."""

    pieces: tuple[tuple[str, int], ...]
    # The prefix of pieces that do not start a word, such as `##`.
    continuation: str
    # The unknown token, such as `[UNK]`.
    unknown: str
    # A word that is longer than this, counted in `unit`, is unknown.
    limit: int
    unit: Literal["BYTE", "UTF8_CHAR"]


@dataclass(frozen=True)
class Unigram:
    """Describes a Unigram model, whose pieces are listed with their ids and scores.

    Rounding decides between paths of equal score, so the arithmetic is part of the model.
    """

    pieces: tuple[tuple[str, int, float], ...]
    unknown_score: float
    unknown: Unknown
    dtype: Literal["float32", "float64"]
    # A running score past this size is set back to 0.
    reset_at: float | None = None


@dataclass(frozen=True)
class SentencePiece:
    """Holds a whole model for tensorflow-text's kernel, and the id that each of its ids becomes."""

    proto: bytes
    ids: tuple[int, ...]


Model = Bpe | WordPiece | Unigram | SentencePiece


class Entry(NamedTuple):
    """Holds an id's piece as the vocabulary writes it, and the bytes that it decodes to."""

    piece: str
    data: bytes
    # The bytes that it decodes to at the start of a text, where a decoder may drop a space.
    opening: bytes
    # Whether, at the start of a text, the token after this one counts as the start too.
    stays_open: bool = False


@dataclass(frozen=True)
class Description:
    """Describes a whole tokenizer: the steps that prepare text, the model and the vocabulary."""

    steps: tuple[Step, ...]
    model: Model
    # The vocabulary by id, with None for an id that is not used.
    entries: tuple[Entry | None, ...]
    # Ids that the tokenizer itself puts before and after every text.
    template: InputTemplate = field(default_factory=InputTemplate)
    # Whether ids spell the text that they came from: nothing is lower-cased, no space is dropped.
    spells_text: bool = True
    # Whether a space is put before the text.
    adds_space: bool = False
