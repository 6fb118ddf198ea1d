"""Runs a source's signatures in this process, with no export written."""

import tensorflow as tf

from tfexport.archive.contract import Tensors
from tfexport.archive.encoder_signatures import EncoderSignatures
from tfexport.archive.token_signatures import TokenSignatures
from tfexport.errors import InputError, UnsupportedError
from tfexport.inspection.inspector import LOCAL_BATCH_ROWS, Call, Inspector
from tfexport.limits import DEFAULT_MAX_TEXT_BYTES, Limits
from tfexport.options import Match
from tfexport.progress import step
from tfexport.sources.encoding import Encoding, read_encoding
from tfexport.sources.packing import Packing
from tfexport.sources.side import Side
from tfexport.sources.source import Source
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe


def inspector_of(name: str, source: Source, match: Match | None) -> Inspector:
    if not source.has_model:
        raise InputError(f"{name} is a tokenizer alone. Give a model, with its weights.")
    try:
        step("Reading the tokenizer")
        side = Side.of(source, match, parse_special=True)
        tokenizer = GraphTokenizer(describe(side.pipeline))
        step("Loading the model")
        encoding = read_encoding(source, side.match, None)
    except UnsupportedError as error:
        # That advice is for an export.
        raise UnsupportedError(str(error).partition(" Use --tokenizer-only")[0]) from error
    call = in_this_process(tokenizer, encoding, Limits.for_text(DEFAULT_MAX_TEXT_BYTES))
    return Inspector(name, encoding.encoder_facts(), call, LOCAL_BATCH_ROWS)


def in_this_process(tokenizer: GraphTokenizer, encoding: Encoding, limits: Limits) -> Call:
    unknown = encoding.landmarks.unknown_token
    signatures = EncoderSignatures(tokenizer, encoding.embedder, unknown, limits).all()
    signatures["pieces"] = TokenSignatures(tokenizer, Packing(1), limits).pieces

    def call(signature: str, tensors: Tensors) -> Tensors:
        inputs = {
            key: tf.constant(value, tf.string if value.dtype == object else None)
            for key, value in tensors.items()
        }
        return {key: value.numpy() for key, value in signatures[signature](**inputs).items()}

    return call
