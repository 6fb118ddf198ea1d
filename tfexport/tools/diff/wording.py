"""Holds the words that the terminal and the pages share."""

from tfexport.progress import count
from tfexport.tools.diff.comparison import Comparison
from tfexport.tools.diff.spans import SHOWN_BYTES
from tfexport.tools.diff.summary import FrequentSpan, Share, Summary

LABELS = {
    "one_to_one": "One to one",
    "student_split": "Student splits",
    "teacher_split": "Teacher splits",
    "both_split": "Both split",
    "one_sided": "One side has no token",
}


def counts(row: Comparison) -> str:
    """Returns a line with one text's numbers of tokens and groups."""
    return (
        f"Student {count(len(row.student.ids), 'token')} · "
        f"teacher {count(len(row.teacher.ids), 'token')} · "
        f"{row.disagreeing:,} of {count(len(row.end), 'group')} not one to one"
    )


def cut_short(row: Comparison) -> str:
    """Returns the note under a text that is too long to show whole, or else an empty string."""
    if len(row.data) <= SHOWN_BYTES:
        return ""
    return f"The first {SHOWN_BYTES:,} of {len(row.data):,} bytes are shown. The counts cover all."


def subjects(summary: Summary, source: str, remark: str = "") -> list[tuple[str, str, str]]:
    """Returns a label, a name and a remark for each side, and for the source of the texts."""
    sides = ("Student", summary.student), ("Teacher", summary.teacher)
    facts = [(role, side.name, f"match {side.match}") for role, side in sides]
    return [*facts, ("Texts", source, remark)] if source else facts


def size(summary: Summary) -> str:
    """Returns the size of the corpus in texts, bytes and groups."""
    sizes = (summary.texts, "text"), (summary.bytes, "byte"), (summary.groups, "group")
    return " · ".join(count(*pair) for pair in sizes)


def side_rows(summary: Summary) -> list[tuple[str, ...]]:
    """Returns a table whose rows are a label, the student's figure and the teacher's."""
    labels = "Tokenizer", "Match", "Tokens", "Bytes per token", "Vocabulary", "Shared by bytes"
    columns = [
        (
            side.name,
            side.match,
            f"{side.tokens:,}",
            f"{side.bytes_per_token:.2f}",
            f"{side.vocabulary:,}",
            f"{summary.shared_vocabulary:,} ({side.vocabulary_overlap:.1%})",
        )
        for side in (summary.student, summary.teacher)
    ]
    return list(zip(labels, *columns, strict=True))


def shares(summary: Summary) -> dict[str, Share]:
    """Returns the kinds to list. Most pairs have no one-sided group, and are spared that row."""
    return {
        kind: share for kind, share in summary.kinds.items() if share.groups or kind != "one_sided"
    }


def times(span: FrequentSpan) -> str:
    """Returns how often a span disagreed, with a `+` if the count may be too low."""
    return f"{span.count:,}{'+' if span.count_at_most > span.count else ''}"
