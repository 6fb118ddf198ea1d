"""Builds the tokenizers that an export is compared with. None runs any of our graph code."""

import re
from collections.abc import Callable, Sequence

import sentencepiece
from tokenizers import models, pre_tokenizers

from tfexport.sources.references.keras_splitting import KerasSplitter
from tfexport.tokenizer.alphabet import ALPHABET, spell
from tfexport.tokenizer.pipeline import KERAS_WORD_PIECE, SENTENCE_PIECE, Pipeline
from tfexport.tokenizer.vocabulary import decoder_of

# Returns the ids of each text.
Encode = Callable[[Sequence[str]], list[list[int]]]


def pipeline_reference(pipeline: Pipeline) -> Encode:
    """Returns a function that runs a pipeline in the library that it stands for."""
    if pipeline.has_keras_patterns:
        return _keras_patterns(pipeline)
    if pipeline.pre_tokenizer_type == KERAS_WORD_PIECE:
        return _keras_word_piece(pipeline)
    if pipeline.is_marian:
        return _marian(pipeline)
    if pipeline.config["model"]["type"] == SENTENCE_PIECE:
        return _sentence_piece(pipeline)
    tokenizer = pipeline.tokenizer()
    return lambda texts: [
        row.ids for row in tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
    ]


def decoding_reference(pipeline: Pipeline) -> Callable[[list[int]], str] | None:
    """Returns the library's own decoder, or None for byte-level BPE, whose entries are bytes."""
    if pipeline.is_byte_level:
        return None
    pieces = {id_: piece for piece, id_ in pipeline.ids.items()}
    if pipeline.is_marian:
        return lambda ids: "".join(pieces[id_] for id_ in ids).replace("▁", " ").lstrip()
    if pipeline.config["model"]["type"] != SENTENCE_PIECE:
        decode = decoder_of(pipeline)
        return lambda ids: decode([pieces[id_] for id_ in ids])
    model = sentencepiece.SentencePieceProcessor(model_proto=pipeline.proto)
    return lambda ids: model.decode([model.piece_to_id(pieces[id_]) for id_ in ids])


def _marian(pipeline: Pipeline) -> Encode:
    """Follows `MarianTokenizer`, which needs its files. At export, that is the reference itself."""
    model = sentencepiece.SentencePieceProcessor(model_proto=pipeline.proto)
    unknown_id = pipeline.config["model"]["unk_id"]
    added = sorted((x["content"] for x in pipeline.config["added_tokens"]), key=len, reverse=True)
    splitter = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})")

    def pieces(segment: str) -> list[str]:
        if segment in added:
            return [segment]
        code = re.match(">>.*?<<", segment, re.DOTALL)
        rest = model.encode(segment[code.end() if code else 0 :], out_type=str)
        return [code[0], *rest] if code else rest

    return lambda texts: [
        [pipeline.ids.get(x, unknown_id) for part in splitter.split(text) for x in pieces(part)]
        for text in texts
    ]


def _sentence_piece(pipeline: Pipeline) -> Encode:
    config = pipeline.config["model"]
    ids = pipeline.sentence_piece_ids
    options = {option: config[option] for option in ("add_bos", "add_eos")}
    if config["engine"] == "python":
        model = sentencepiece.SentencePieceProcessor(model_proto=pipeline.proto, **options)
        return lambda texts: [[ids[i] for i in row] for row in model.encode(list(texts))]

    import tensorflow_text as tf_text

    kernel = tf_text.SentencepieceTokenizer(pipeline.proto, **options)
    return lambda texts: [[ids[i] for i in row] for row in kernel.tokenize(list(texts)).to_list()]


def _keras_word_piece(pipeline: Pipeline) -> Encode:
    import keras_hub

    from tfexport.sources.references.keras_tokenizers import (
        python_reference,
        word_piece_graph_reference,
    )

    pre_tokenizer, model = pipeline.config["pre_tokenizer"], pipeline.config["model"]
    ids = list(model["vocab"].values())
    tokenizer = keras_hub.tokenizers.WordPieceTokenizer(
        list(model["vocab"]),
        suffix_indicator=model["continuing_subword_prefix"],
        oov_token=model["unk_token"],
        special_tokens=list(pipeline.special_tokens),
        special_tokens_in_strings=bool(pipeline.special_tokens),
        **{
            option: pre_tokenizer[option]
            for option in ("lowercase", "strip_accents", "split_on_cjk")
        },
    )
    reference_of = word_piece_graph_reference if pipeline.is_keras_graph else python_reference
    encode = reference_of(tokenizer)
    return lambda texts: [[ids[i] for i in row] for row in encode(texts)]


def _keras_patterns(pipeline: Pipeline) -> Encode:
    pre_tokenizer = pipeline.config["pre_tokenizer"]
    ids = pipeline.ids
    split = KerasSplitter(
        pre_tokenizer["letters"], pre_tokenizer["numbers"], list(pipeline.special_tokens)
    )
    # KerasHub's graph keeps a byte that has no entry, as -1; `tokenizers` would drop it.
    first_spare_id = max(ids.values()) + 1
    suffix = pipeline.config["model"].get("end_of_word_suffix", "")
    symbols = [*ALPHABET, *(byte + suffix for byte in ALPHABET)]
    missing = {symbol: first_spare_id + i for i, symbol in enumerate(symbols) if symbol not in ids}
    merges = [(left, right) for left, right in pipeline.config["model"]["merges"]]
    bpe = models.BPE(ids | missing, merges, end_of_word_suffix=suffix)
    prefix = " " if pre_tokenizer["add_prefix_space"] else ""

    def encode(text: str) -> list[int]:
        row = []
        for word, is_special in split(prefix + text):
            if is_special:
                row.append(ids[word])
            else:
                data = word.encode().strip() if pre_tokenizer.get("strips_words") else word.encode()
                tokens = bpe.tokenize(spell(data))
                row += [token.id if token.id < first_spare_id else -1 for token in tokens]
        return row

    return lambda texts: [encode(text) for text in texts]


def entries_of(pipeline: Pipeline) -> dict[int, tuple[str, bytes]]:
    """Returns each id's piece and, in byte-level BPE, the bytes that it stands for."""
    if not pipeline.is_byte_level:
        return {id_: (piece, b"") for piece, id_ in pipeline.ids.items()}
    byte_of = _byte_alphabet()
    added = {token["content"] for token in pipeline.config["added_tokens"]}
    suffix = pipeline.config["model"].get("end_of_word_suffix")

    def spelled(piece: str) -> bytes:
        if piece in added:
            return piece.encode()
        if suffix and piece.endswith(suffix):
            return spelled(piece[: -len(suffix)]) + b" "
        return bytes(byte_of[c] for c in piece) if set(piece) <= byte_of.keys() else piece.encode()

    return {id_: (piece, spelled(piece)) for piece, id_ in pipeline.ids.items()}


def _byte_alphabet() -> dict[str, int]:
    """Returns the byte that each character of the byte-level alphabet of `tokenizers` stands for.

    A character below 256 is its own byte, and the others stand for the remaining bytes in order.
    """
    characters = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(character) for character in characters if ord(character) < 256]
    remaining = sorted(set(range(256)) - set(printable))
    return dict(zip(characters, printable + remaining, strict=True))
