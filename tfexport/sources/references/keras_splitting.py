"""Splits text as KerasHub's graph does, in plain Python and with a marker that cannot collide.

This follows KerasHub step by step, and shares no logic with `tokenizer/steps/rules.py`.
"""

import re
from collections.abc import Iterator, Sequence

# A lone surrogate, which no valid text holds. KerasHub's marker is a digit, so this counts as one.
_MARKER = "\ud800"
# The characters that KerasHub takes for white space, outside ASCII and inside it.
_WIDE_SPACES = "\xa0\u2009\u202f\u3000"
_ASCII_SPACES = "\t\n\f\r "


def _character_class(ranges: Sequence[Sequence[int]]) -> str:
    """Returns ranges of code points as they are written between a pattern's brackets."""
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


class KerasSplitter:
    """Splits a text into words. `letters` and `numbers` are ranges of code points."""

    def __init__(
        self,
        letters: Sequence[Sequence[int]],
        numbers: Sequence[Sequence[int]],
        special_tokens: Sequence[str],
    ) -> None:
        letter = _character_class(letters)
        number = _character_class(numbers) + _MARKER
        white = _ASCII_SPACES + _WIDE_SPACES
        self._special_tokens = special_tokens
        self._word = re.compile(
            f"('(?:s|t|re|ve|m|ll|d)|[{white}]+[\n\r\t\f{_MARKER}{_WIDE_SPACES}]"
            f"| ?[{letter}]+| ?[{number}]+| ?[^{white}{letter}{number}]+)"
        )

    def __call__(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yields each word, and whether it is a special token."""
        text = re.sub(f"(?= [^{_ASCII_SPACES}{_WIDE_SPACES}])", _MARKER, text)
        if re.search(f"[{_ASCII_SPACES}]{_WIDE_SPACES}\\Z", text):
            text += _MARKER
        yield from self._split(text, self._special_tokens)

    def _split(self, text: str, special_tokens: Sequence[str]) -> Iterator[tuple[str, bool]]:
        present = [token for token in special_tokens if token in text]
        if present:
            for index, part in enumerate(text.split(present[0])):
                if index:
                    yield present[0], True
                yield from self._split(part, present[1:])
            return
        for word in filter(None, self._word.split(text)):
            # KerasHub's second pattern splits off a last space or marker.
            ends_in_space = word[-1] in f" \t\r\f\v{_MARKER}{_WIDE_SPACES}"
            parts = (word[:-1], word[-1]) if ends_in_space else (word,)
            yield from ((part, False) for part in parts if part not in ("", _MARKER))
