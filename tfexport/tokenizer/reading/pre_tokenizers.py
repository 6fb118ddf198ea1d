"""Reads the `pre_tokenizer` of a `tokenizer.json` into steps."""

from collections.abc import Iterator
from typing import Any, Literal

from tfexport.tokenizer.description import (
    LLAMA3_PATTERN,
    QWEN_PATTERN,
    Behavior,
    ClassSplit,
    Prefix,
    Ranges,
    Replace,
    RuleSplit,
    Split,
    Step,
)
from tfexport.tokenizer.pipeline import flatten_sequence
from tfexport.tokenizer.reading import character_classes
from tfexport.tokenizer.reading.patterns import Atom, build_pattern, literal, read_pattern
from tfexport.tokenizer.reading.refusal import refuse

# For each `behavior` of `tokenizers`, this holds ours, and then ours when the pattern is inverted.
_BEHAVIORS: dict[str, tuple[Behavior, Behavior]] = {
    "Isolated": ("isolated", "isolated"),
    "Contiguous": ("contiguous", "contiguous"),
    "Removed": ("removed", "kept"),
    "MergedWithPrevious": ("with-previous", "with-next"),
    "MergedWithNext": ("with-next", "with-previous"),
}
_RuleName = Literal["gpt2", "llama3", "qwen"]
# The graph has these patterns written as comparisons.
_RULES: dict[str, _RuleName] = {LLAMA3_PATTERN: "llama3", QWEN_PATTERN: "qwen"}


def read_pre_tokenizer(config: dict[str, Any] | None) -> Iterator[Step]:
    """Yields the steps that do what the pre-tokenizer does, in order."""
    # From ByteLevel on, `tokenizers` sees each byte as a character of its own.
    on_bytes = False
    for part in flatten_sequence(config, "pretokenizers"):
        for step in _read_part(part, on_bytes):
            if on_bytes and not isinstance(step, Split):
                refuse(f"the {part['type']} pre-tokenizer after ByteLevel")
            yield step
        if part["type"] == "ByteLevel":
            if on_bytes:
                refuse("ByteLevel twice")
            on_bytes = True


def _read_part(config: dict[str, Any], on_bytes: bool) -> Iterator[Step]:
    def split(behavior: Behavior, *parts: str | Atom) -> Split:
        return Split(build_pattern(parts, on_bytes), behavior)

    def at_white_space(isolated: Ranges = ()) -> Iterator[Step]:
        if not on_bytes:
            yield ClassSplit(character_classes.WHITE_SPACE, isolated)
            return
        if isolated:
            yield split("isolated", Atom(isolated))
        yield split("removed", Atom(character_classes.WHITE_SPACE), "+")

    match config["type"]:
        case "ByteLevel":
            if config["add_prefix_space"]:
                yield Prefix(" ", "segment", unless_present=True)
            if config["use_regex"]:
                yield _rule("gpt2")
        case "Split":
            plain, inverted = _BEHAVIORS[config["behavior"]]
            behavior = inverted if config["invert"] else plain
            rule = _RULES.get(config["pattern"].get("Regex"))
            if rule and behavior == "isolated" and not on_bytes:
                yield _rule(rule)
            else:
                yield Split(read_pattern(config["pattern"], on_bytes), behavior)
        case "Digits":
            repeat = "" if config["individual_digits"] else "+"
            yield split("isolated", Atom(character_classes.rust_numbers()), repeat)
        case "Punctuation":
            behavior, _ = _BEHAVIORS[config["behavior"]]
            yield split(behavior, Atom(character_classes.rust_punctuation()))
        case "WhitespaceSplit":
            yield from at_white_space()
        case "BertPreTokenizer":
            yield from at_white_space(character_classes.rust_punctuation())
        case "Whitespace":
            yield split("isolated", Atom(character_classes.rust_word()), "+")
            yield from at_white_space()
        case "CharDelimiterSplit":
            yield Split(literal(config["delimiter"], on_bytes), "removed")
        case "Metaspace":
            yield from _metaspace(config)
        case kind:
            refuse(f"the {kind} pre-tokenizer")


def _rule(name: _RuleName) -> RuleSplit:
    letters = character_classes.oniguruma_class(r"\p{L}")
    numbers = character_classes.oniguruma_class(r"\p{N}")
    spaces = character_classes.oniguruma_class(r"\s")
    return RuleSplit(name, letters, numbers, spaces)


def _metaspace(config: dict[str, Any]) -> Iterator[Step]:
    space = config["replacement"]
    scheme = config["prepend_scheme"]
    yield Replace(literal(" "), space)
    # `tokenizers` splits last. The words are the same this way, and often there is no match.
    if config["split"]:
        yield Split(literal(space), "with-next")
    if scheme != "never":
        yield Prefix(space, "opening" if scheme == "first" else "segment", unless_present=True)
