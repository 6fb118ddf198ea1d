"""Translates an Oniguruma pattern into one for RE2 over symbols (`steps/matching.py`).

Both engines prefer the first alternative and greedy repeats, so only the atoms need translating.
Characters that the same atoms match share a symbol.
"""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfexport.tokenizer.description import Pattern, Ranges
from tfexport.tokenizer.re2 import any_of, escaped
from tfexport.tokenizer.reading.classes import oniguruma_class
from tfexport.tokenizer.reading.refusal import refuse


@dataclass(frozen=True)
class Atom:
    """One character of a class."""

    members: Ranges


# RE2 has no lookahead, but it has `\B`. So where a pattern has `\s+(?!\S)`, the symbols of `\S`
# are word characters, and those of `\s` are not.
_LOOKAHEAD = r"\s+(?!\S)"
_WORD_SYMBOLS = (string.ascii_letters + string.digits + "_").encode()
# Symbol 0 is an added token, which nothing matches.
_OTHER_SYMBOLS = bytes(byte for byte in range(1, 128) if byte not in _WORD_SYMBOLS)

_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[sSdDwWhHrntfv]|[^0-9a-zA-Z])"
# `{2}?`, and `+` after a repeat, do not mean in Oniguruma what they mean in RE2.
_REPEAT = re.compile(r"(?:[?*+]\??|\{\d{1,3},\d{0,3}\}\??|\{\d{1,3}\})(?![?*+{])")
# A group repeats only as `?`: the engines disagree on a loop that can match nothing.
_SYNTAX = re.compile(r"\(\?:|\((?!\?)|\)(?![*+{])|\||\\[Az]")
_ATOM = re.compile(rf"{_ESCAPE}|[^\\^$()\[\]{{}}?*+|]")
_ANY_CASE = re.compile(r"\(\?i:((?:[a-zA-Z'|]|\[[a-zA-Z]+\])+)\)(?![*+{])")
# With case ignored, each of these also matches one character, such as ß.
_LIGATURE = re.compile("ss|st|ff|fi|fl", re.IGNORECASE)


def read_pattern(config: dict[str, str], on_bytes: bool = False) -> Pattern:
    """The `pattern` of a `Split` or a `Replace`."""
    if "String" in config:
        return literal(config["String"], on_bytes)
    return _translate(config["Regex"], on_bytes)


def literal(text: str, on_bytes: bool = False) -> Pattern:
    if not text:
        refuse("an empty pattern")
    if on_bytes:
        return build([Atom(((ord(c), ord(c)),)) for c in text], on_bytes)
    return Pattern(escaped(text), is_literal=True)


def _translate(pattern: str, on_bytes: bool) -> Pattern:
    white = Atom(oniguruma_class(r"\s")) if _LOOKAHEAD in pattern else None
    result = build(list(_parts(pattern)), on_bytes, white)
    shape = re.sub(r"\[[^]]*\]", "x", result.expression).replace(r"\z", r"\Z")
    if re.fullmatch(shape, ""):
        refuse(f"the pattern {pattern!r}, which can match nothing")
    return result


def _parts(pattern: str) -> Iterator[str | Atom]:
    at = 0
    while at < len(pattern):
        if pattern.startswith(_LOOKAHEAD, at):
            yield from (Atom(oniguruma_class(r"\s")), r"+\B")
            at += len(_LOOKAHEAD)
        elif (found := _ANY_CASE.match(pattern, at)) and not _LIGATURE.search(
            re.sub(r"\[.*?\]", "[]", found[1])
        ):
            yield "(?:"
            for part in re.findall(r"\[.*?\]|.", found[1]):
                yield part if part == "|" else Atom(oniguruma_class(f"(?i:{part})"))
            yield ")"
            at = found.end()
        elif found := _SYNTAX.match(pattern, at) or _REPEAT.match(pattern, at):
            yield "(?:" if found[0] == "(" else found[0]
            at = found.end()
        elif end := _atom_end(pattern, at):
            yield _atom(pattern[at:end])
            at = end
        else:
            refuse(f"the pattern {pattern!r}, with {pattern[at : at + 4]!r} at {at}")


def _atom_end(pattern: str, start: int) -> int | None:
    if found := _ATOM.match(pattern, start):
        return found.end()
    if not re.match(r"\[(?!\^?\])", pattern[start:]):
        return None
    depth = 0
    for found in re.finditer(r"\\.|[\[\]]", pattern[start:], re.DOTALL):
        if not (depth := depth + (found[0] == "[") - (found[0] == "]")):
            return start + found.end()
    return None


def _atom(text: str) -> Atom:
    if re.fullmatch(r"[^.]|\\[^0-9a-zA-Z]", text):
        return Atom(((ord(text[-1]), ord(text[-1])),))
    return Atom(oniguruma_class(text))


def build(
    parts: Sequence[str | Atom], on_bytes: bool = False, white: Atom | None = None
) -> Pattern:
    """A pattern from RE2 syntax and atoms. The characters of `white` get no word symbol."""
    atoms = list(dict.fromkeys(part for part in parts if isinstance(part, Atom)))
    # Crossing the edge of a range flips that atom's bit.
    flips = {0: 0}
    for bit, atom in enumerate(atoms):
        for edge in (edge for low, high in atom.members for edge in (low, high + 1)):
            flips[edge] = flips.get(edge, 0) ^ 1 << bit
    white_bit = 1 << atoms.index(white) if white in atoms else 0
    spare = iter(_WORD_SYMBOLS), iter(_OTHER_SYMBOLS)
    symbol_of: dict[int, int] = {}
    symbols, bits = [], 0
    for edge in sorted(flips.keys() - {0x110000}):
        if (bits := bits ^ flips[edge]) not in symbol_of:
            if not (symbol := next(spare[bool(bits & white_bit)], 0)):
                refuse("a pattern that tells too many kinds of character apart")
            symbol_of[bits] = symbol
        symbols.append((edge, symbol_of[bits]))
    classes = {
        atom: any_of(tuple((s, s) for bits, s in symbol_of.items() if bits >> bit & 1))
        for bit, atom in enumerate(atoms)
    }
    expression = "".join(classes[part] if isinstance(part, Atom) else part for part in parts)
    return Pattern(expression, tuple(symbols), on_bytes)
