"""Which part of a dataset to read, and which of its columns that means."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfexport.errors import InputError

CHAT_COLUMNS = ("messages", "conversations", "conversation")


class Unreadable(str):
    """Stands in for a row's value, and goes on from its place: "is not valid JSON"."""


# Where each row stands, as in "Line 3 of a.jsonl", and its value.
Records = Iterator[tuple[str, Any]]
# Takes what the user must be told, such as a row that was left out.
Notify = Callable[[str], None]


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def matches(columns: Iterable[str], name: str) -> list[str]:
    """Case and white space count only to break a tie."""
    found = [column for column in columns if folded(column) == folded(name)]
    return [column for column in found if column == name] or found


def listed(columns: Iterable[str]) -> str:
    names = list(columns)
    shown = ", ".join(repr(name[:80]) for name in names[:50]) or "none"
    return shown + (f" and {len(names) - 50:,} more" if len(names) > 50 else "")


@dataclass(frozen=True)
class Selection:
    config: str | None = None
    split: str | None = None
    column: str | None = None
    limit: int | None = None
    encoding: str | None = None
    has_header: bool = True
    # One character. With it, any text file but JSON is a table.
    delimiter: str | None = None
    # With no `column`, the first of these sets that a table has.
    usual: tuple[tuple[str, ...], ...] = (("text",), *((name,) for name in CHAT_COLUMNS))
    # Further columns: those that a table must have, and those that it may.
    others: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    # For checking a tokenizer: plain text comes in passages with its own line ends, and a table
    # with no usual column gives all of them.
    takes_all: bool = False

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"There is no encoding {self.encoding!r}. Give one such as cp1252."
            ) from None
        # A tab is hard to type in a shell or a form.
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(
                f"The delimiter is {self.delimiter!r}. Give one character other than a quote, or "
                "the word tab."
            )

    @property
    def names(self) -> tuple[tuple[str, ...], ...]:
        return self.usual if self.column is None else ((self.column,),)

    def is_among(self, columns: Sequence[str]) -> bool:
        return any(all(matches(columns, name) for name in names) for names in self.names)

    def main(self, columns: Iterable[str], source: str) -> list[str]:
        """The columns that hold the text."""
        named = [column for column in columns if column.strip()]
        for names in self.names:
            if all(matches(named, name) for name in names):
                return [find(named, name, source) for name in names]
        taken = {column for name in self.others for column in matches(named, name)}
        rest = [column for column in named if column not in taken] or named
        if self.column is None and rest and (len(rest) == 1 or self.takes_all):
            return rest
        wanted = " or ".join(" with ".join(map(repr, names)) for names in self.names[:3])
        raise InputError(
            f"{source} has no column {wanted}. Its columns are {listed(named)}. "
            "Choose one with --column."
        )

    def needed(self, columns: Sequence[str], source: str) -> list[str]:
        """Other columns may be images or sound, which take long to fetch and decode."""
        found = [*self.main(columns, source), *(find(columns, x, source) for x in self.others)]
        return list(dict.fromkeys(found + [x for x in self.optional if x in columns]))


def find(columns: Sequence[str], name: str, source: str) -> str:
    if len(found := matches(columns, name)) == 1:
        return found[0]
    if found:
        raise InputError(f"{source} has more than one column {found[0]!r}. Rename all but one.")
    raise InputError(f"{source} has no column {name!r}. Its columns are {listed(columns)}.")
