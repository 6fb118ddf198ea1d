"""A Hugging Face source as a side for a few known texts, without loading TensorFlow.

`tokenizers` gives the graph's ids, but not always its offsets: the two share out differently what a
normalizer drops, merges or expands. A text with any of that is left to the graph.
"""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from tokenizers import Tokenizer
from tokenizers.models import BPE

from tfexport.errors import InputError
from tfexport.format.options import Match
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.locate import Location
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.vocabulary import read_entries
from tfexport.tools.diff.side import Side
from tfexport.tools.diff.uncompiled import library_side

# The texts are tokenized twice, and the graph is the faster on a large corpus.
_MOST_CHARACTERS = 1_000_000


def side_of(
    name: str, location: Location, match: Match | None, texts: Sequence[str]
) -> Side | None:
    """None where only the graph can answer."""
    if not location.is_hugging_face or sum(map(len, texts)) > _MOST_CHARACTERS:
        return None
    repo = HFRepo(location)
    if repo.is_empty or (match or repo.default_match) != "original":
        return None
    whole, finds_special = repo.original_pipeline()
    pipeline = whole if finds_special else whole.without_special_tokens()
    # Transformers' own object saves parsing the vocabulary once more.
    is_loaded = finds_special and not repo.is_lone_file
    tokenizer = repo.tokenizer.backend_tokenizer if is_loaded else pipeline.tokenizer()
    return side_for(name, pipeline, tokenizer, texts)


def side_for(
    name: str, pipeline: Pipeline, tokenizer: Tokenizer, texts: Sequence[str]
) -> Side | None:
    """`tokenizer` runs `pipeline`."""
    # With no decoder, what an entry stands for depends on whether the graph takes the pipeline.
    if not (pipeline.is_byte_level or pipeline.config["decoder"]):
        return None
    if not all(
        _keeps_characters(tokenizer, text) and _has_every_symbol(tokenizer, text) for text in texts
    ):
        return None
    try:
        entries = {id_: entry[:2] for id_, entry in read_entries(pipeline).items()}
        side = library_side(name, "original", tokenizer, entries)
        return side if all(map(_are_apart, side.encode(texts))) else None
    except InputError:
        return None


def _keeps_characters(tokenizer: Tokenizer, text: str) -> bool:
    """Whether the normalizer turns each character into one, whatever stands beside it."""
    if tokenizer.normalizer is None or not text:
        return True
    normalize = tokenizer.normalizer.normalize_str
    start = normalize("a")
    becomes = {c: normalize(f"a{c}a")[len(start) : -1] for c in set(text)}
    # BERT puts spaces around a Chinese character.
    if any(len(new) != 1 and new != f" {old} " for old, new in becomes.items()):
        return False
    for before, after in set(pairwise(text)):
        is_changed = becomes[before] != before or becomes[after] != after
        # The graph normalizes a character and its marks as one.
        if is_changed and any(map(_joins, after + becomes[after])):
            return False
    return normalize(text) == start[:-1] + "".join(becomes[c] for c in text)


def _joins(character: str) -> bool:
    """Whether it is a mark, a later part of a Hangul syllable, or too new for Python to tell."""
    is_jamo = "\u1160" <= character <= "\u11ff"
    return is_jamo or unicodedata.category(character).startswith(("M", "Cf", "Cn"))


def _has_every_symbol(tokenizer: Tokenizer, text: str) -> bool:
    """A BPE with no unknown token drops what it lacks, and the library's later offsets slip."""
    model, splitter = tokenizer.model, tokenizer.pre_tokenizer
    if not isinstance(model, BPE) or model.unk_token is not None:
        return True
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    words = {word for word, _ in splitter.pre_tokenize_str(text)} if splitter else {text}
    return all(
        max((token.offsets[1] for token in model.tokenize(word)), default=0) == len(word.encode())
        for word in words
    )


def _are_apart(tokens: TokenSpans) -> bool:
    return bool((tokens.start[1:] >= tokens.end[:-1]).all())
