"""The `Precompiled` normalizer: SentencePiece's table, applied by `tokenizers` to graphemes."""

from collections.abc import Callable
from functools import cache

import sentencepiece
from tokenizers import normalizers

from tfexport.tokenizer.description import SHORT_GRAPHEME, Charsmap, Pattern, Ranges
from tfexport.tokenizer.reading.classes import every_character, others, ranges_of
from tfexport.tokenizer.reading.patterns import Atom, build
from tfexport.tokenizer.reading.refusal import refuse
from tfexport.tokenizer.sentencepiece_proto import ModelProto

_HANGUL = ((0x1100, 0x11FF), (0xA960, 0xA97F), (0xAC00, 0xD7FF))
_MARK, _KEY_MARK, _JOINER, _VIRAMA = "\u0301", "\u0340", "\u200d", "\u094d"


@cache
def read_charsmap(blob: bytes) -> Charsmap:
    sentencepiece.set_min_log_level(2)
    model = ModelProto()
    model.normalizer_spec.precompiled_charsmap = blob
    entries = sentencepiece.SentencePieceNormalizer(model_proto=model.SerializeToString())
    short = tuple((a, b) for a, b in entries.decompile() if len(a.encode()) <= SHORT_GRAPHEME)
    graphemes, prepended = _graphemes()
    for old, _ in short:
        # The pattern leaves out rules that matter only to such an entry.
        if any(low <= ord(old[0]) <= high for low, high in (*_HANGUL, *prepended)):
            refuse(f"a Precompiled normalizer that replaces {old!r}")
    return Charsmap(short, graphemes)


def _probe() -> Callable[[str], str]:
    """Turns a short grapheme that starts with one of four keys into `!`."""
    table = sentencepiece.SentencePieceNormalizer(norm_map=[(k, "!") for k in "a©क" + _KEY_MARK])
    model = ModelProto.FromString(table.serialized_model_proto())
    return normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap).normalize_str


@cache
def _graphemes() -> tuple[Pattern, Ranges]:
    """The graphemes of two or more characters, by the classes that `tokenizers` has."""
    normalize = _probe()
    # The other planes hold only ideographs, private use and unassigned code points.
    known = [c for c in every_character() if ord(c) >> 16 in (0, 1, 14) and c != "\n"]

    def results(template: str, among: list[str]) -> list[tuple[str, str]]:
        lines = normalize("\n".join(map(template.format, among))).split("\n")
        return list(zip(among, lines, strict=True))

    def joining(template: str, among: list[str]) -> Atom:
        """Those after which the template's last key does not start a grapheme."""
        found = results(template + _MARK, among)
        return Atom(ranges_of(c for c, result in found if result.endswith(_MARK)))

    marks = [c for c, result in results("a{}", known) if result == "!"]
    controls = [c for c, result in results("{}" + _KEY_MARK + _MARK, known) if result == c + "!"]
    attached, base = Atom(ranges_of(marks)), Atom(others([*controls, "\n"]))
    prepended = joining("{}a", known)
    picture, extender = joining("{}" + _JOINER + "©", known), joining("©{}" + _JOINER + "©", marks)
    consonant, linker = joining("{}" + _VIRAMA + "क", known), joining("क{}क", marks)
    inner = joining("क{}" + _VIRAMA + "क", marks)
    cr, lf, joiner = (Atom(ranges_of(character)) for character in "\r\n" + _JOINER)

    emoji = [picture, "(?:", extender, "*", joiner, picture, ")+"]
    conjunct = [consonant, "(?:", inner, "*", linker, inner, "*", consonant, ")+"]
    parts = [
        *(cr, lf, "|"),
        *(prepended, "*(?:", *emoji, "|", *conjunct, ")", attached, "*|"),
        *(prepended, "+", base, "?", attached, "*|"),
        *(base, attached, "+"),
    ]
    return build(parts), prepended.members  # type: ignore[arg-type]
