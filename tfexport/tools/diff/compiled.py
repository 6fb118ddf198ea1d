"""Opens a source as a side, through the graph that its export would hold."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.format.options import Match
from tfexport.progress import log
from tfexport.sources.source import Source
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe
from tfexport.tokenizer.vocabulary import read_entries
from tfexport.tools.diff import hf_tokenizers
from tfexport.tools.diff.side import Side


def side_of(name: str, source: Source, match: Match | None) -> Side:
    """Compiles the source's tokenizer. One that cannot be exported runs in `tokenizers`."""
    tokenizer = source.tokenizer(match)
    try:
        graph = GraphTokenizer(describe(tokenizer.pipeline))
    except UnsupportedError:
        if not (side := hf_tokenizers.side_of(name, tokenizer.match, tokenizer.pipeline)):
            raise
        log.info("%s cannot be exported, so its offsets are Hugging Face's own", name)
        return side

    def encode(texts: Sequence[str]) -> list[TokenSpans]:
        tokens = graph.encode(tf.constant(texts, tf.string))
        bounds = tokens.splits.numpy()[1:-1]
        flat = (tokens.ids, tokens.start, tokens.end)
        rows = zip(*(np.split(values.numpy(), bounds) for values in flat), strict=True)
        return [TokenSpans(*row) for row in rows]

    entries = {
        id_: (entry.piece, entry.data) for id_, entry in read_entries(tokenizer.pipeline).items()
    }
    return Side(name, tokenizer.match, "graph", encode, entries)
