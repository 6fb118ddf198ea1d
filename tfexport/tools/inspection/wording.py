"""The words that the terminal and the page share. None of it can hold a control character."""

import math

from tfexport.tools.inspection.report import InspectedText, Inspection, Token

_LONGEST = 60
_MOST_TOKENS = 24


def quoted(text: str, most: int = _LONGEST) -> str:
    """In quotes, so that a space at either end shows."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: most + 1])
    return f"'{shown}'" if len(shown) <= most else f"'{shown[: most - 1]}…'"


def heading(report: Inspection) -> str:
    width = len(report.unknown.embedding)
    return f"{report.architecture}, {width:,} dimensions, a window of {report.window:,} tokens"


def embedding(entry: InspectedText) -> str:
    first = ", ".join(f"{value:.4f}" for value in entry.embedding[:4])
    return f"[{first}, …], norm {math.hypot(*entry.embedding):.4f}"


def ids(entry: InspectedText) -> str:
    return _cut([str(id_) for id_ in entry.token_ids])


def pieces(entry: InspectedText) -> str:
    return _cut([quoted(token.piece) for token in entry.tokens]) or "none"


def shown_tokens(entry: InspectedText) -> list[Token]:
    return entry.tokens[:_MOST_TOKENS]


def _cut(words: list[str]) -> str:
    more = len(words) - _MOST_TOKENS
    return " ".join(words[:_MOST_TOKENS]) + (f" and {more:,} more" if more > 0 else "")
