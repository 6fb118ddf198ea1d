"""Reads the `Precompiled` normalizer: SentencePiece's table, applied to graphemes."""

from collections.abc import Callable
from functools import cache

import sentencepiece
from tokenizers import normalizers

from tfexport.tokenizer.description import SHORT_GRAPHEME, Charsmap, Pattern, Ranges
from tfexport.tokenizer.reading.character_classes import complement_of, every_character, ranges_of
from tfexport.tokenizer.reading.patterns import Atom, build_pattern
from tfexport.tokenizer.reading.refusal import refuse
from tfexport.tokenizer.sentencepiece_proto import ModelProto

_HANGUL = ((0x1100, 0x11FF), (0xA960, 0xA97F), (0xAC00, 0xD7FF))
_JOINER = "\u200d"
_VIRAMA = "\u094d"
# The probe's table has the second of these combining marks as a key, and not the first.
_MARK = "\u0301"
_KEY_MARK = "\u0340"
# The probe replaces a letter, a pictograph, an Indic consonant and a combining mark.
_PROBE_KEYS = "a©क" + _KEY_MARK
# The other planes hold only ideographs, private use and unassigned code points.
_PROBED_PLANES = (0, 1, 14)
_LOG_ONLY_ERRORS = 2


@cache
def read_charsmap(blob: bytes) -> Charsmap:
    """Returns the step that applies a `precompiled_charsmap` as `tokenizers` does."""
    sentencepiece.set_min_log_level(_LOG_ONLY_ERRORS)
    model = ModelProto()
    model.normalizer_spec.precompiled_charsmap = blob
    table = sentencepiece.SentencePieceNormalizer(model_proto=model.SerializeToString())
    replacements = tuple(
        (old, new) for old, new in table.decompile() if len(old.encode()) <= SHORT_GRAPHEME
    )
    graphemes, prepended = _grapheme_pattern()
    for old, _ in replacements:
        # The pattern leaves out rules that matter only to such an entry.
        if any(low <= ord(old[0]) <= high for low, high in (*_HANGUL, *prepended)):
            refuse(f"a Precompiled normalizer that replaces {old!r}")
    return Charsmap(replacements, graphemes)


def _probe() -> Callable[[str], str]:
    """Returns a normalizer that turns a short grapheme into `!` if it starts with a probe key.

    Its output so shows where `tokenizers` takes graphemes to start and end.
    """
    table = sentencepiece.SentencePieceNormalizer(norm_map=[(key, "!") for key in _PROBE_KEYS])
    model = ModelProto.FromString(table.serialized_model_proto())
    return normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap).normalize_str


@cache
def _grapheme_pattern() -> tuple[Pattern, Ranges]:
    """Returns a pattern for graphemes of two or more characters, and Unicode's Prepend class.

    The classes are those of Unicode's rules for grapheme clusters, as `tokenizers` knows them.
    """
    normalize = _probe()
    characters = [c for c in every_character() if ord(c) >> 16 in _PROBED_PLANES and c != "\n"]

    def probe_each(template: str, candidates: list[str]) -> list[tuple[str, str]]:
        """Returns each candidate, with what the template becomes when it holds that candidate."""
        lines = normalize("\n".join(map(template.format, candidates))).split("\n")
        return list(zip(candidates, lines, strict=True))

    def joining(template: str, candidates: list[str]) -> Atom:
        """Returns the candidates with which the template's last key does not start a grapheme."""
        results = probe_each(template + _MARK, candidates)
        return Atom(ranges_of(c for c, result in results if result.endswith(_MARK)))

    marks = [c for c, result in probe_each("a{}", characters) if result == "!"]
    before_key_mark = probe_each("{}" + _KEY_MARK + _MARK, characters)
    controls = [c for c, result in before_key_mark if result == c + "!"]
    mark = Atom(ranges_of(marks))
    base = Atom(complement_of([*controls, "\n"]))
    prepended = joining("{}a", characters)
    pictograph = joining("{}" + _JOINER + "©", characters)
    emoji_extend = joining("©{}" + _JOINER + "©", marks)
    consonant = joining("{}" + _VIRAMA + "क", characters)
    linker = joining("क{}क", marks)
    extend = joining("क{}" + _VIRAMA + "क", marks)
    cr, lf, joiner = (Atom(ranges_of(character)) for character in "\r\n" + _JOINER)

    emoji: list[str | Atom] = [pictograph, "(?:", emoji_extend, "*", joiner, pictograph, ")+"]
    conjunct: list[str | Atom] = [consonant]
    conjunct += ["(?:", extend, "*", linker, extend, "*", consonant, ")+"]
    parts: list[str | Atom] = [cr, lf]
    parts += ["|", prepended, "*(?:", *emoji, "|", *conjunct, ")", mark, "*"]
    parts += ["|", prepended, "+", base, "?", mark, "*"]
    parts += ["|", base, mark, "+"]
    return build_pattern(parts), prepended.members
