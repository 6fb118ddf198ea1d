"""Reads a pipeline into a description, and refuses what the graph could only approximate."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from tfexport.errors import InputError, UnsupportedError
from tfexport.tokenizer.classes import oniguruma_class, rust_numbers
from tfexport.tokenizer.description import AddedToken, Description, Split, Vocabulary
from tfexport.tokenizer.pipeline import KERAS_PATTERNS, Pipeline

# RE2's \s, and the four spaces that KerasHub adds to it.
KERAS_SPACES = "\t\n\f\r \xa0\u2009\u202f\u3000"

_MODEL_OPTIONS = (
    "dropout",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "byte_fallback",
    "ignore_merges",
    "unk_token",
)


def describe(pipeline: Pipeline) -> Description:
    config = pipeline.config
    vocabulary = _vocabulary(pipeline)
    if config["normalizer"] not in (None, {"type": "Sequence", "normalizers": []}):
        _refuse(f"the {config['normalizer']['type']} normalizer")
    steps = list(_flatten(config["pre_tokenizer"]))
    if not steps or steps[-1]["type"] not in ("ByteLevel", KERAS_PATTERNS):
        _refuse("a pre-tokenizer that does not end in ByteLevel")
    if pipeline.has_keras_patterns:
        return _keras_patterns(vocabulary, steps[0])
    return _byte_level(vocabulary, steps, config["added_tokens"])


def _refuse(component: str) -> NoReturn:
    raise UnsupportedError(
        f"This tokenizer has {component}, which tfexport cannot rebuild exactly. If KerasHub "
        "loads the model, try another --match, or --cache track to keep KerasHub's own graph."
    )


def _flatten(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step["pretokenizers"]:
            yield from _flatten(inner)
    elif step:
        yield step


def _vocabulary(pipeline: Pipeline) -> Vocabulary:
    model = pipeline.config["model"]
    if model["type"] != "BPE":
        raise UnsupportedError(
            f"This is a {model['type']} tokenizer. tfexport rebuilds byte-level BPE only."
        )
    for option in _MODEL_OPTIONS:
        if model.get(option):
            _refuse(f"the BPE option {option}={model[option]!r}")
    owners: dict[int, str] = {}
    for piece, number in pipeline.ids.items():
        if number < 0 or owners.setdefault(number, piece) != piece:
            raise InputError(
                f"The vocabulary entry {piece!r} has the id {number}, which is negative or "
                "already taken. Give each entry an id of its own."
            )
    merges = tuple((left, right) for left, right in model["merges"])
    for left, right in merges:
        for piece in (left, right, left + right):
            if piece not in model["vocab"]:
                raise InputError(
                    f"The merge {left!r} + {right!r} needs {piece!r}, which is not in the "
                    "vocabulary. Use the vocabulary and the merges of one and the same model."
                )
    added = tuple(
        AddedToken(token["content"], token["id"], token["special"])
        for token in pipeline.config["added_tokens"]
    )
    return Vocabulary(tuple(model["vocab"].items()), merges, added, not pipeline.has_keras_patterns)


def _byte_level(
    vocabulary: Vocabulary, steps: list[dict[str, Any]], added: list[dict[str, Any]]
) -> Description:
    for token in added:
        for flag in ("single_word", "lstrip", "rstrip"):
            if token[flag]:
                _refuse(f"the added token {token['content']!r} with {flag}")
    # `tokenizers` looks for the tokens that skip normalization first.
    late = {token["content"] for token in added if token["normalized"]}
    passes = [tuple(t for t in vocabulary.added if (t.text in late) == p) for p in (False, True)]

    isolated: list[str] = []
    splits: list[Split] = []
    *earlier, last = steps
    for step in earlier:
        if step["type"] == "Digits":
            rule: Literal["each-number", "number-runs"]
            rule = "each-number" if step["individual_digits"] else "number-runs"
            splits.append(Split(rule, numbers=rust_numbers()))
        elif _isolates_literal(step) and not splits:
            isolated.append(step["pattern"]["String"])
        else:
            _refuse(f"the {step['type']} pre-tokenizer {step.get('pattern', '')}".rstrip())
    if last["add_prefix_space"] and splits:
        _refuse("a prefix space after a Digits pre-tokenizer")
    if last["use_regex"]:
        splits.append(Split("gpt2", *map(oniguruma_class, (r"\p{L}", r"\p{N}", r"\s"))))
    return Description(
        vocabulary,
        tuple(filter(None, passes)),
        tuple(isolated),
        "segment" if last["add_prefix_space"] else "none",
        tuple(splits),
    )


def _isolates_literal(step: dict[str, Any]) -> bool:
    return (
        step["type"] == "Split"
        and bool(step["pattern"].get("String"))
        and step["behavior"] == "Isolated"
    )


def _keras_patterns(vocabulary: Vocabulary, step: dict[str, Any]) -> Description:
    for token in vocabulary.added:
        if set(token.text) & set(KERAS_SPACES):
            _refuse(f"white space in the special token {token.text!r}")
    split = Split(
        "keras",
        letters=tuple((low, high) for low, high in step["letters"]),
        numbers=tuple((low, high) for low, high in step["numbers"]),
        spaces=tuple((ord(space), ord(space)) for space in KERAS_SPACES),
    )
    prefix: Literal["row", "none"] = "row" if step["add_prefix_space"] else "none"
    return Description(vocabulary, _in_turn(vocabulary.added), (), prefix, (split,))


def _in_turn(tokens: Sequence[AddedToken]) -> tuple[tuple[AddedToken, ...], ...]:
    """KerasHub looks for one token after another. Those that cannot overlap can share a pass."""
    passes: list[list[AddedToken]] = []
    for token in tokens:
        if not passes or any(_can_overlap(token.text, other.text) for other in passes[-1]):
            passes.append([])
        passes[-1].append(token)
    return tuple(map(tuple, passes))


def _can_overlap(a: str, b: str) -> bool:
    sizes = range(1, min(len(a), len(b)))
    return a in b or b in a or any(a.endswith(b[:n]) or b.endswith(a[:n]) for n in sizes)
