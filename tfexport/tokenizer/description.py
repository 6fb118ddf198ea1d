"""What a tokenizer does, as plain data. `pipeline.py` writes it and `graph.py` compiles it."""

from dataclasses import dataclass
from typing import Literal

# Inclusive ranges of code points.
Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class AddedToken:
    """Text that becomes one id wherever it stands, before any splitting or merging."""

    text: str
    id: int
    special: bool


@dataclass(frozen=True)
class Split:
    """One rule that cuts text into words, with the character classes of its reference."""

    rule: Literal["gpt2", "keras", "each-number", "number-runs"]
    letters: Ranges = ()
    numbers: Ranges = ()
    spaces: Ranges = ()


@dataclass(frozen=True)
class Vocabulary:
    """Byte-level BPE entries as the vocabulary spells them, and merges from first to last."""

    entries: tuple[tuple[str, int], ...]
    merges: tuple[tuple[str, str], ...]
    added: tuple[AddedToken, ...]
    # For a byte with no entry, `tokenizers` drops it before merging; KerasHub's graph gives -1.
    drops_missing_bytes: bool


@dataclass(frozen=True)
class Description:
    """The stages, in the order in which they run."""

    vocabulary: Vocabulary
    # Each pass takes the leftmost, then longest, match in what earlier passes left.
    added_passes: tuple[tuple[AddedToken, ...], ...]
    # Literal strings that become segments of their own.
    isolated: tuple[str, ...]
    # "row": before each text. "segment": before each segment that does not start with a space.
    prefix_space: Literal["none", "row", "segment"]
    splits: tuple[Split, ...]
