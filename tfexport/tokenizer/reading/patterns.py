"""Translates an Oniguruma pattern into one for RE2 over symbols (`steps/matching.py`).

Both engines prefer the first alternative and greedy repeats, so only the atoms need translating.
Characters that the same atoms match share a symbol.
"""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfexport.tokenizer.description import Pattern, Ranges
from tfexport.tokenizer.re2_syntax import any_of, escaped
from tfexport.tokenizer.reading.character_classes import oniguruma_class
from tfexport.tokenizer.reading.refusal import refuse


@dataclass(frozen=True)
class Atom:
    """An atom matches one character of a class."""

    members: Ranges


# RE2 has no lookahead, but it has `\B`. So where a pattern has `\s+(?!\S)`, the symbols of `\S`
# are word characters, and those of `\s` are not.
_LOOKAHEAD = r"\s+(?!\S)"
_WORD_SYMBOLS = (string.ascii_letters + string.digits + "_").encode()
# Symbol 0 is an added token, which nothing matches.
_OTHER_SYMBOLS = bytes(byte for byte in range(1, 128) if byte not in _WORD_SYMBOLS)
_NUM_CODE_POINTS = 0x110000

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
    """Reads the `pattern` of a `Split` or a `Replace`.

    With `on_bytes`, each byte counts as the character that byte-level BPE spells it with.
    """
    if "String" in config:
        return literal(config["String"], on_bytes)
    return _translate(config["Regex"], on_bytes)


def literal(text: str, on_bytes: bool = False) -> Pattern:
    """Returns a pattern that matches just `text`."""
    if not text:
        refuse("an empty pattern")
    if on_bytes:
        return build_pattern([_single(character) for character in text], on_bytes)
    return Pattern(escaped(text), is_literal=True)


def _translate(regex: str, on_bytes: bool) -> Pattern:
    white_space = Atom(oniguruma_class(r"\s")) if _LOOKAHEAD in regex else None
    pattern = build_pattern(list(_parse(regex)), on_bytes, white_space)
    # With a letter in place of each class, Python's `re` can tell whether it matches nothing.
    outline = re.sub(r"\[[^]]*\]", "x", pattern.expression).replace(r"\z", r"\Z")
    if re.fullmatch(outline, ""):
        refuse(f"the pattern {regex!r}, which can match nothing")
    return pattern


def _parse(regex: str) -> Iterator[str | Atom]:
    """Yields an Oniguruma pattern as atoms, with RE2 syntax between them."""
    start = 0
    while start < len(regex):
        if regex.startswith(_LOOKAHEAD, start):
            yield Atom(oniguruma_class(r"\s"))
            yield r"+\B"
            start += len(_LOOKAHEAD)
        elif (group := _ANY_CASE.match(regex, start)) and not _has_ligature(group[1]):
            yield "(?:"
            for part in re.findall(r"\[.*?\]|.", group[1]):
                yield part if part == "|" else Atom(oniguruma_class(f"(?i:{part})"))
            yield ")"
            start = group.end()
        elif syntax := _SYNTAX.match(regex, start) or _REPEAT.match(regex, start):
            yield "(?:" if syntax[0] == "(" else syntax[0]
            start = syntax.end()
        elif end := _atom_end(regex, start):
            yield _atom(regex[start:end])
            start = end
        else:
            refuse(f"the pattern {regex!r}, with {regex[start : start + 4]!r} at {start}")


def _has_ligature(regex: str) -> bool:
    """Tells whether two letters outside brackets could match one character if case is ignored."""
    return bool(_LIGATURE.search(re.sub(r"\[.*?\]", "[]", regex)))


def _atom_end(regex: str, start: int) -> int | None:
    """Returns where the atom at `start` ends, or None if no atom that we support starts there."""
    if simple := _ATOM.match(regex, start):
        return simple.end()
    if not re.match(r"\[(?!\^?\])", regex[start:]):
        return None
    # Oniguruma's classes nest, and may hold escaped brackets.
    depth = 0
    for match in re.finditer(r"\\.|[\[\]]", regex[start:], re.DOTALL):
        if match[0] == "[":
            depth += 1
        elif match[0] == "]":
            depth -= 1
        if depth == 0:
            return start + match.end()
    return None


def _atom(regex: str) -> Atom:
    is_literal = re.fullmatch(r"[^.]|\\[^0-9a-zA-Z]", regex)
    return _single(regex[-1]) if is_literal else Atom(oniguruma_class(regex))


def _single(character: str) -> Atom:
    return Atom(((ord(character), ord(character)),))


def build_pattern(
    parts: Sequence[str | Atom], on_bytes: bool = False, white_space: Atom | None = None
) -> Pattern:
    """Returns a pattern over symbols, made from RE2 syntax and atoms.

    The characters of `white_space` get symbols that are no word characters to RE2.
    """
    atoms = list(dict.fromkeys(part for part in parts if isinstance(part, Atom)))
    # A mask has a bit for each atom that matches a character. Going up through the code points,
    # crossing the edge of a range flips that atom's bit.
    flips_at = {0: 0}
    for bit, atom in enumerate(atoms):
        for low, high in atom.members:
            for edge in (low, high + 1):
                flips_at[edge] = flips_at.get(edge, 0) ^ (1 << bit)
    white_space_mask = 1 << atoms.index(white_space) if white_space in atoms else 0

    word_symbols = iter(_WORD_SYMBOLS)
    other_symbols = iter(_OTHER_SYMBOLS)
    symbol_of_mask: dict[int, int] = {}
    symbols = []
    mask = 0
    for edge in sorted(flips_at.keys() - {_NUM_CODE_POINTS}):
        mask ^= flips_at[edge]
        if mask not in symbol_of_mask:
            symbol = next(other_symbols if mask & white_space_mask else word_symbols, None)
            if symbol is None:
                refuse("a pattern that tells too many kinds of character apart")
            symbol_of_mask[mask] = symbol
        symbols.append((edge, symbol_of_mask[mask]))

    class_of_atom = {}
    for bit, atom in enumerate(atoms):
        matching = [symbol for mask, symbol in symbol_of_mask.items() if mask & (1 << bit)]
        class_of_atom[atom] = any_of(tuple((symbol, symbol) for symbol in matching))
    expression = "".join(class_of_atom[part] if isinstance(part, Atom) else part for part in parts)
    return Pattern(expression, tuple(symbols), on_bytes)
