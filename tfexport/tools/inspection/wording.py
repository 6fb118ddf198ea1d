"""Words an inspection for both the terminal and the page. No result holds a control character."""

import math

from tfexport.progress import count
from tfexport.tools.inspection.report import InspectedText, Inspection, Token

MAX_QUOTED_LENGTH = 60
_SHOWN_DIMENSIONS = 4
# Of a long text, the first tokens are shown, and after them only a few that are flagged.
_MAX_FIRST_TOKENS = 24
_MAX_LATER_FLAGGED = 8


def escaped(text: str) -> str:
    """Writes each unprintable character as Python would escape it."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(text: str, max_length: int = MAX_QUOTED_LENGTH) -> str:
    """Returns the text escaped, shortened and in quotes, so that a space at either end shows."""
    shown = escaped(text[: max_length + 1])
    return f"'{shown}'" if len(shown) <= max_length else f"'{shown[: max_length - 1]}…'"


def heading(report: Inspection) -> str:
    width = len(report.unknown.embedding)
    return f"{report.architecture}, {width:,} dimensions, a window of {report.window:,} tokens"


def embedding(entry: InspectedText) -> str:
    """Returns the first values of a text's embedding, and its norm."""
    first = ", ".join(f"{value:.4f}" for value in entry.embedding[:_SHOWN_DIMENSIONS])
    return f"[{first}, …], norm {math.hypot(*entry.embedding):.4f}"


def ids(entry: InspectedText) -> str:
    """Returns a text's first ids, and how many more it has."""
    shown = " ".join(map(str, entry.token_ids[:_MAX_FIRST_TOKENS]))
    more = len(entry.token_ids) - _MAX_FIRST_TOKENS
    return f"{shown} and {more:,} more" if more > 0 else shown


def pieces(entry: InspectedText) -> str:
    """Returns the quoted pieces of the tokens that `shown_tokens` chooses."""
    shown = [gap(x) if isinstance(x, int) else quoted(x.piece) for x in shown_tokens(entry)]
    return " ".join(shown) or "none"


def shown_tokens(entry: InspectedText) -> list[Token | int]:
    """Returns the first tokens, and later ones that are flagged.

    A number in the list stands for that many tokens that are left out there.
    """
    tokens = entry.tokens
    later_flagged = [i for i in range(_MAX_FIRST_TOKENS, len(tokens)) if tokens[i].flagged]
    shown: list[Token | int] = [*tokens[:_MAX_FIRST_TOKENS]]
    position = len(shown)
    for index in later_flagged[:_MAX_LATER_FLAGGED]:
        if index > position:
            shown.append(index - position)
        shown.append(tokens[index])
        position = index + 1
    if len(tokens) > position:
        shown.append(len(tokens) - position)
    return shown


def gap(tokens: int) -> str:
    """Returns what is shown in place of that many tokens."""
    return f"… {count(tokens, 'more piece')} …"
