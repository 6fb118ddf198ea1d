"""The words that the terminal and the page share. None of it can hold a control character."""

import math

from tfexport.progress import count
from tfexport.tools.inspection.report import InspectedText, Inspection, Token

_LONGEST = 60
_MOST_TOKENS = 24
_MOST_LATER_FLAGGED = 8


def escaped(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(text: str, most: int = _LONGEST) -> str:
    """In quotes, so that a space at either end shows."""
    shown = escaped(text[: most + 1])
    return f"'{shown}'" if len(shown) <= most else f"'{shown[: most - 1]}…'"


def heading(report: Inspection) -> str:
    width = len(report.unknown.embedding)
    return f"{report.architecture}, {width:,} dimensions, a window of {report.window:,} tokens"


def embedding(entry: InspectedText) -> str:
    first = ", ".join(f"{value:.4f}" for value in entry.embedding[:4])
    return f"[{first}, …], norm {math.hypot(*entry.embedding):.4f}"


def ids(entry: InspectedText) -> str:
    more = len(entry.token_ids) - _MOST_TOKENS
    return " ".join(map(str, entry.token_ids[:_MOST_TOKENS])) + f" and {more:,} more" * (more > 0)


def pieces(entry: InspectedText) -> str:
    shown = [gap(one) if isinstance(one, int) else quoted(one.piece) for one in shown_tokens(entry)]
    return " ".join(shown) or "none"


def shown_tokens(entry: InspectedText) -> list[Token | int]:
    """The first tokens, and later ones that are flagged. A number counts those left out there."""
    tokens = entry.tokens
    later = [i for i in range(_MOST_TOKENS, len(tokens)) if tokens[i].flagged]
    shown: list[Token | int] = [*tokens[:_MOST_TOKENS]]
    done = len(shown)
    for index in (*later[:_MOST_LATER_FLAGGED], len(tokens)):
        shown += [index - done] * (index > done) + tokens[index : index + 1]
        done = index + 1
    return shown


def gap(tokens: int) -> str:
    return f"… {count(tokens, 'more piece')} …"
