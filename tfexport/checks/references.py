"""Tokenizers to compare an export with. None of them runs any of our graph code."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer, models

from tfexport.checks.naive import KerasSplitter
from tfexport.tokenizer.alphabet import ALPHABET, spell, unspell
from tfexport.tokenizer.pipeline import Pipeline

Encode = Callable[[Sequence[str]], list[list[int]]]


def pipeline_reference(pipeline: Pipeline) -> Encode:
    """Runs a pipeline without KerasHub or TensorFlow."""
    if pipeline.has_keras_patterns:
        return _keras_patterns(pipeline)
    tokenizer = Tokenizer.from_str(pipeline.text)
    return lambda texts: [
        row.ids for row in tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
    ]


def _keras_patterns(pipeline: Pipeline) -> Encode:
    step, ids = pipeline.config["pre_tokenizer"], pipeline.ids
    split = KerasSplitter(step["letters"], step["numbers"], list(pipeline.special_tokens))
    # KerasHub's graph keeps a byte that has no entry, as -1; `tokenizers` would drop it.
    spare = max(ids.values()) + 1
    missing = {byte: spare + i for i, byte in enumerate(ALPHABET) if byte not in ids}
    merges = [(left, right) for left, right in pipeline.config["model"]["merges"]]
    bpe = models.BPE(ids | missing, merges)
    prefix = " " if step["add_prefix_space"] else ""

    def encode(text: str) -> list[int]:
        row = []
        for word, is_special in split(prefix + text):
            if is_special:
                row.append(ids[word])
            else:
                row += [t.id if t.id < spare else -1 for t in bpe.tokenize(spell(word.encode()))]
        return row

    return lambda texts: [encode(text) for text in texts]


def entries_of(pipeline: Pipeline) -> dict[int, tuple[str, bytes]]:
    """For each id, its entry in the vocabulary and the bytes that it stands for."""
    added = {token["content"] for token in pipeline.config["added_tokens"]}
    return {
        id_: (piece, (piece not in added and unspell(piece)) or piece.encode())
        for piece, id_ in pipeline.ids.items()
    }
