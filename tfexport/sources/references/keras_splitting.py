"""The splitting rules of KerasHub's graph in plain Python, with a marker that cannot collide.

This follows KerasHub step by step, and shares no logic with `tokenizer/steps/rules.py`.
"""

import re
from collections.abc import Iterator, Sequence

# A lone surrogate, which no valid text holds. KerasHub's marker is a digit, so this counts as one.
_MARK = "\ud800"
_WIDE = "\xa0\u2009\u202f\u3000"
_ASCII = "\t\n\f\r "


def _members(ranges: Sequence[Sequence[int]]) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


class KerasSplitter:
    def __init__(
        self,
        letters: Sequence[Sequence[int]],
        numbers: Sequence[Sequence[int]],
        special_tokens: Sequence[str],
    ) -> None:
        letter, number, white = _members(letters), _members(numbers) + _MARK, _ASCII + _WIDE
        self._special_tokens = special_tokens
        self._word = re.compile(
            f"('(?:s|t|re|ve|m|ll|d)|[{white}]+[\n\r\t\f{_MARK}{_WIDE}]"
            f"| ?[{letter}]+| ?[{number}]+| ?[^{white}{letter}{number}]+)"
        )

    def __call__(self, text: str) -> Iterator[tuple[str, bool]]:
        """Each word, and whether it is a special token."""
        text = re.sub(f"(?= [^{_ASCII}{_WIDE}])", _MARK, text)
        if re.search(f"[{_ASCII}]{_WIDE}\\Z", text):
            text += _MARK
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
            parts = (word[:-1], word[-1]) if word[-1] in f" \t\r\f\v{_MARK}{_WIDE}" else (word,)
            yield from ((part, False) for part in parts if part not in ("", _MARK))
