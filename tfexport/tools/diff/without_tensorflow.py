"""Opens a Hugging Face source as a side for a few known texts, without loading TensorFlow.

`tokenizers` gives the same ids as the graph, but the two place differently the characters that a
tokenizer drops, merges or expands. So the rule is: `tokenizers` answers if each of its tokens
spells the text at its offsets. Otherwise the graph does.
"""

from collections.abc import Sequence

from tokenizers import Tokenizer

from tfexport.errors import InputError
from tfexport.format.options import Match
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.locate import Location
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.vocabulary import read_entries
from tfexport.tools.diff.hf_tokenizers import library_side
from tfexport.tools.diff.side import Entries, Side

# The check tokenizes the texts a second time, so the graph is faster on a large corpus.
_MOST_CHARACTERS = 1_000_000


def side_of(
    name: str, location: Location, match: Match | None, texts: Sequence[str]
) -> Side | None:
    """Returns a side that is good for `texts` alone, or None if the graph must answer."""
    if not location.is_hugging_face or sum(map(len, texts)) > _MOST_CHARACTERS:
        return None
    repo = HFRepo(location)
    if repo.is_empty or (match or repo.default_match) != "original":
        return None
    pipeline, parses_special_tokens = repo.original_pipeline()
    if not parses_special_tokens:
        pipeline = pipeline.without_special_tokens()
    # Transformers' own object saves parsing the vocabulary once more.
    is_loaded = parses_special_tokens and not repo.is_lone_file
    tokenizer = repo.tokenizer.backend_tokenizer if is_loaded else pipeline.tokenizer()
    return checked_side(name, pipeline, tokenizer, texts)


def checked_side(
    name: str, pipeline: Pipeline, tokenizer: Tokenizer, texts: Sequence[str]
) -> Side | None:
    """Returns `tokenizer`, which runs `pipeline`, as a side if its tokens spell all the texts."""
    if not (pipeline.is_byte_level or pipeline.config["decoder"]):
        # Nothing says what its tokens spell.
        return None
    try:
        entries = {id_: (entry.piece, entry.data) for id_, entry in read_entries(pipeline).items()}
        side = library_side(name, "original", tokenizer, entries)
        rows = zip(texts, side.encode(texts), strict=True)
    except InputError:
        return None
    return side if all(_spells(text, tokens, side.entries) for text, tokens in rows) else None


def _spells(text: str, tokens: TokenSpans, entries: Entries) -> bool:
    """Tells whether each token is the text at its offsets, but for ASCII case and outer spaces."""
    data = text.encode()
    return all(
        entries[id_][1].strip().lower() == data[start:end].strip().lower()
        for id_, start, end in zip(tokens.ids, tokens.start, tokens.end, strict=True)
    )
