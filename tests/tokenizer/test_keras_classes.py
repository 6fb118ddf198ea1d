"""Every tokenizer class of KerasHub, and the options of its three bases, on small vocabularies."""

import re

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import tfexport
from tests.support import families, texts, tiny
from tests.support.keras_classes import subclasses, tokenizer_of
from tfexport.errors import UnsupportedError
from tfexport.exporting.signatures.preprocess import padded_features
from tfexport.exporting.signatures.shared.row_errors import RowErrors
from tfexport.format.limits import Limits
from tfexport.models.kerashub.preprocessors import features, read_template
from tfexport.models.kerashub.tokenizer_kinds import NOT_REBUILT
from tfexport.models.kerashub.tokenizers import family_of, pipeline_of
from tfexport.sources.keras.objects import LayerSource
from tfexport.sources.references.pipelines import pipeline_reference
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe

bases = keras_hub.tokenizers
ROWS = texts.tricky(1000, seed=3) + texts.unicode_soup(3000, seed=3)
CLASSES = subclasses(bases.Tokenizer)


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_each_class_is_rebuilt_or_listed_with_a_reason(cls):
    if (name := cls.__name__.removesuffix("Tokenizer")) in NOT_REBUILT:
        with pytest.raises(UnsupportedError, match=re.escape(NOT_REBUILT[name])):
            pipeline_of(cls(), "preset")
        return
    tokenizer = tokenizer_of(cls)
    assert family_of(tokenizer)
    rows = [*ROWS[::20], *(f"a {token} b" for token in tokenizer.special_tokens)]
    pipeline = pipeline_of(tokenizer, "preset")
    assert pipeline_reference(pipeline)(rows) == families.in_python(tokenizer)(rows)
    assert describe(pipeline) and describe(pipeline_of(tokenizer, "tf-data"))

    preprocessor = LayerSource.from_layer(tokenizer).keras_preprocessor
    if name == "PaliGemma":
        with pytest.raises(UnsupportedError, match="does not take text alone"):
            read_template(preprocessor, 12)
    elif preprocessor:
        rows = ["", "Hello there!", "A b " * 9, tokenizer.id_to_token(0)]
        template = read_template(preprocessor, 12)
        prepared = [row.decode() for row in template.prepare(tf.constant(rows)).numpy()]
        ids = tf.ragged.constant(tokenizer(prepared), tf.int32, row_splits_dtype=tf.int32)
        got = padded_features(
            RowErrors(rows, Limits.for_text(99)), (ids.values, ids.row_splits), template
        )
        wanted = features(preprocessor, rows, 12)
        assert got.keys() - wanted.keys() <= {"padding_mask", "truncated", "error"}
        for name, values in wanted.items():
            np.testing.assert_array_equal(got[name], values, name)


OPTIONS = {
    "WordPiece, all on": lambda: bases.WordPieceTokenizer(
        tiny.word_pieces(),
        lowercase=True,
        strip_accents=True,
        special_tokens=["[MASK]"],
        special_tokens_in_strings=True,
    ),
    "WordPiece, all off": lambda: bases.WordPieceTokenizer(tiny.word_pieces(), split_on_cjk=False),
    "Unigram, framed": lambda: bases.SentencePieceTokenizer(
        tiny.proto(byte_fallback=True, user_defined_symbols=("---", "<mask>", "ﬁ", "\n")),
        add_bos=True,
        add_eos=True,
    ),
    "Gemma's kind of BPE": lambda: bases.SentencePieceTokenizer(
        tiny.proto(
            model_type="bpe",
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            user_defined_symbols=("<mask>", "\n", "\n\n", "▁▁"),
        )
    ),
    "CLIP, prefixed": lambda: bases.CLIPTokenizer(*tiny.clip_vocabulary(), add_prefix_space=True),
}


@pytest.mark.rotating(2)
@pytest.mark.slow
@pytest.mark.parametrize("match", ["preset", "tf-data"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, match):
    tokenizer = OPTIONS[name]()
    # Long enough for `sentencepiece` to set its running score back.
    rows = [*ROWS, " ".join(ROWS[:3000])] if "Unigram" in name else ROWS
    reference = (families.in_python if match == "preset" else families.in_graph)(tokenizer)
    pipeline = pipeline_of(tokenizer, match)
    ids, *_ = families.tokens_of(GraphTokenizer(describe(pipeline)), rows)
    for row, got, wanted in zip(rows, ids, reference(rows), strict=True):
        assert got == wanted, repr(row)
    assert pipeline_reference(pipeline)(rows[::10]) == ids[::10]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_token_that_stands_for_a_byte_covers_that_byte(kind):
    proto = tiny.proto(model_type=kind, byte_fallback=True, normalization_rule_name="identity")
    graph = GraphTokenizer(describe(pipeline_of(bases.SentencePieceTokenizer(proto), "preset")))
    _, (starts,), (ends,) = families.tokens_of(graph, ["a𠀂ᚠ"])
    assert (starts[-7:], ends[-7:]) == (list(range(1, 8)), list(range(2, 9)))


@pytest.mark.rotating(4)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bert", "XLMRoberta", "T5", "CLIP"])
def test_exportable(name, tmp_path):
    tokenizer = tokenizer_of(getattr(bases, f"{name}Tokenizer"))
    layer, rows = tfexport.exportable(tokenizer), ["The  quick brown fox, naïve.", "a"]
    ids = families.in_python(tokenizer)(rows)
    # KerasHub's CLIP loses the spaces between words.
    wanted = ["the quick brown fox , naïve .", "a"] if name == "CLIP" else tokenizer.detokenize(ids)
    # This clears TensorFlow's kernels, and with them any resource that has no name.
    tf.random.set_seed(None)
    assert layer(rows) == ids
    archive = keras.export.ExportArchive()
    archive.track(layer)
    archive.add_endpoint(
        "serve", lambda x: layer(x).to_tensor(-1), [tf.TensorSpec([None], "string")]
    )
    archive.write_out(str(tmp_path), verbose=False)
    served = tf.saved_model.load(str(tmp_path)).serve(tf.constant(rows))
    assert [[id_ for id_ in row if id_ >= 0] for row in served.numpy().tolist()] == ids
    assert list(layer.detokenize(ids)) == wanted
