"""Defines what a diff needs of a tokenizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tfexport.tokenizer.alignment.offsets import TokenSpans

# For each id, its entry in the vocabulary and the bytes that it stands for inside a text.
Entries = Mapping[int, tuple[str, bytes]]
# Returns each text's ids and byte offsets, with no start or end token.
Encode = Callable[[Sequence[str]], list[TokenSpans]]


@dataclass(frozen=True, eq=False)
class Side:
    """Holds one of the two tokenizers of a diff, the student or the teacher."""

    name: str
    match: str
    # What tokenizes: our compiled graph, Hugging Face's library, or an export.
    engine: Literal["graph", "tokenizers", "export"]
    encode: Encode
    entries: Entries

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns each id's piece. KerasHub's graph gives the id -1 for a byte with no entry."""
        return [self.entries.get(id_, ("<missing>", b""))[0] for id_ in ids]

    @cached_property
    def vocabulary(self) -> frozenset[bytes]:
        """Returns the distinct bytes that the entries stand for."""
        return frozenset(data for _, data in self.entries.values() if data)
