"""Says which part of a dataset to read, and finds the columns that this means."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfexport.errors import InputError

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# A message lists at most this many names, and cuts each to this many characters.
_MAX_NAMES_SHOWN = 50
_MAX_NAME_LENGTH = 80
# A message about a missing column names at most this many of the sets that would have done.
_MAX_CHOICES_SHOWN = 3


class Unreadable(str):
    """This stands in for a record's value, and goes on from its place: "is not valid JSON"."""


# A reader yields each record's place, as in "Line 3 of a.jsonl", and its value.
Records = Iterator[tuple[str, Any]]
# This callback takes what the user must be told, such as that a row was left out.
Notify = Callable[[str], None]


def normalized_name(name: str) -> str:
    """Returns a name in the form in which it is compared: case-folded, with single spaces."""
    return " ".join(name.split()).casefold()


def matching_columns(columns: Iterable[str], name: str) -> list[str]:
    """Returns the columns called `name`. Case and white space count only to break a tie."""
    similar = [column for column in columns if normalized_name(column) == normalized_name(name)]
    exact = [column for column in similar if column == name]
    return exact or similar


def format_names(names: Iterable[str]) -> str:
    """Returns names as a quoted list for a message, cut short if there are many."""
    names = list(names)
    shown = ", ".join(repr(name[:_MAX_NAME_LENGTH]) for name in names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        return f"{shown} and {len(names) - _MAX_NAMES_SHOWN:,} more"
    return shown or "none"


@dataclass(frozen=True)
class Selection:
    """A selection holds the options that say what to read from a dataset, and how."""

    # The config and the split of a Hugging Face dataset.
    config: str | None = None
    split: str | None = None
    # The column that holds the text.
    column: str | None = None
    # The most rows to read.
    limit: int | None = None
    encoding: str | None = None
    has_header: bool = True
    # The one character between cells. With it, any text file but JSON is a table.
    delimiter: str | None = None
    # With no `column`, the text columns are the first of these sets that a table has.
    default_columns: tuple[tuple[str, ...], ...] = (("text",), *((name,) for name in CHAT_COLUMNS))
    # Further columns that a table must have.
    others: tuple[str, ...] = ()
    # Further columns that are read if a table has them.
    optional: tuple[str, ...] = ()
    # Whether to read all the text there is, to check a tokenizer on it. Plain text then comes in
    # passages with its own line ends, and a table with no default column gives all its columns.
    reads_all_text: bool = False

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
    def _choices(self) -> tuple[tuple[str, ...], ...]:
        """Returns the sets of names that the text columns may have, the preferred one first."""
        return self.default_columns if self.column is None else ((self.column,),)

    def has_text_columns(self, columns: Sequence[str]) -> bool:
        """Tells whether `columns` include the chosen column, or else a set of default ones."""
        return any(_has_all(columns, names) for names in self._choices)

    def text_columns(self, columns: Iterable[str], source: str) -> list[str]:
        """Returns the columns that hold the text. `source` is what messages call the table.

        Where no name matches, a table's only remaining column is taken for the text.
        """
        named = [column for column in columns if column.strip()]
        for names in self._choices:
            if _has_all(named, names):
                return [find_column(named, name, source) for name in names]
        taken = {column for name in self.others for column in matching_columns(named, name)}
        remaining = [column for column in named if column not in taken] or named
        if self.column is None and remaining and (len(remaining) == 1 or self.reads_all_text):
            return remaining
        choices = [" with ".join(map(repr, names)) for names in self._choices[:_MAX_CHOICES_SHOWN]]
        raise InputError(
            f"{source} has no column {' or '.join(choices)}. Its columns are "
            f"{format_names(named)}. Choose one with --column."
        )

    def columns_to_read(self, columns: Sequence[str], source: str) -> list[str]:
        """Returns the columns that the selection uses, or raises if a required one is missing.

        The rest may be images or sound, which take long to fetch and decode.
        """
        used = self.text_columns(columns, source)
        used += [find_column(columns, name, source) for name in self.others]
        used += [name for name in self.optional if name in columns]
        return list(dict.fromkeys(used))


def _has_all(columns: Sequence[str], names: Iterable[str]) -> bool:
    return all(matching_columns(columns, name) for name in names)


def find_column(columns: Sequence[str], name: str, source: str) -> str:
    """Returns the one column called `name`, or raises if there are none or several."""
    matches = matching_columns(columns, name)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{source} has more than one column {matches[0]!r}. Rename all but one.")
    raise InputError(f"{source} has no column {name!r}. Its columns are {format_names(columns)}.")
