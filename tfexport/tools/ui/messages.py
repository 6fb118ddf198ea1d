"""Rewords messages for the page, which has fields where the command line has flags."""

import re

# A cell or a column of the user's, as `repr` quotes it. It may hold anything, and stays as it is.
_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
# Text that stays within one clause, though a name such as `a.json` may stand there.
_CLAUSE = r"(?:(?!\. |, or )[^'\"])*?"
# A flag, and the rest of its sentence.
_FLAG_TO_THE_END = r" --[a-z].*?(?=\.(?: |$)|$)"

# Each pattern, with the words that replace it. They are applied in this order.
_REWRITES = {
    r"Leave out --column(?: and other column options)?": "Clear the Column field",
    **{
        f"with --{name}": f"with the {name.title()} field"
        for name in ("column", "config", "split", "encoding", "delimiter")
    },
    r"use --no-header": "tick No header",
    r"Use --match": "Choose the match",
    r"use --match": "choose the match",
    r"another --match": "another match",
    r"Leave the match out": "Choose the match default",
    r"(?<=configs or splits\. )Leave those out": "Clear the Config and Split fields",
    r"Raise the timeout, or send less at once": "Check that the server is not stuck or overloaded",
    # Any other flag has no field. Its advice goes, whether it is an alternative or a sentence.
    rf", or(?= ){_CLAUSE}{_FLAG_TO_THE_END}": "",
    rf"(?<=\. )(?:Use|Export|Raise|If)\b{_CLAUSE}{_FLAG_TO_THE_END}": "Choose another model",
}


def for_page(message: str) -> str:
    """Returns `message` with its advice about flags turned into advice about fields."""
    for pattern, words in _REWRITES.items():
        message = _outside_quotes(pattern, words, message)
    return message


def _outside_quotes(pattern: str, words: str, message: str) -> str:
    """Replaces `pattern` with `words`, except inside a quoted value."""
    return re.sub(f"({_QUOTED})|{pattern}", lambda match: match[1] or words, message)
