"""Every way to cut one text or two, beside KerasHub's packers and `tokenizers`."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import tensorflow as tf
from keras_hub.layers import MultiSegmentPacker
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support import encoders, tiny
from tfexport.models.kerashub.preprocessors import features, read_template
from tfexport.sources.preprocessors import pipeline_template
from tfexport.tokenizer.framing import FramedTexts
from tfexport.tokenizer.pipeline import Pipeline

PAIRS = [([*range(10, 10 + a)], [*range(30, 30 + b)]) for a, b in product(range(12), repeat=2)]


def framed(template, *columns):
    """Each row's ids and segments, and whether it was cut."""
    ragged = [tf.ragged.constant(rows, tf.int32, row_splits_dtype=tf.int32) for rows in columns]
    result = FramedTexts(template, [(text.values, text.row_splits) for text in ragged])
    rows = result.rows(tf.ones(len(columns[0]), bool))
    ids, segments = (tf.RaggedTensor.from_row_splits(x, rows.splits).to_list() for x in rows[:2])
    return ids, segments, result.truncated.numpy().tolist()


@pytest.mark.parametrize(("rule", "window"), product(["round_robin", "waterfall"], [10, 11]))
def test_pairs_as_keras_hub(rule, window):
    preprocessor = encoders.classifier().preprocessor
    preprocessor.truncate = rule
    template = read_template(preprocessor, window)
    packer = MultiSegmentPacker(window, 2, 3, pad_value=0, truncate=rule)
    columns = list(zip(*PAIRS, strict=True))
    wanted = map(np.asarray, packer(tuple(tf.ragged.constant(c, tf.int32) for c in columns)))
    *got, cut = framed(template, *columns)
    for ours, theirs in zip(got, wanted, strict=True):
        assert [row + [0] * (window - len(row)) for row in ours] == theirs.tolist()
    assert cut == [len(a + b) + 3 > window for a, b in PAIRS]


def test_a_language_model_loses_its_end_token_first():
    preprocessor = tiny.gpt2().preprocessor
    template = read_template(preprocessor, 6)
    texts = ["\x01" * size for size in range(8)]
    wanted = features(preprocessor, texts, 6)
    ids, _, cut = framed(template, [list(row) for row in preprocessor.tokenizer(texts)])
    assert ids == [
        r[m].tolist() for r, m in zip(*map(wanted.get, ["token_ids", "padding_mask"]), strict=True)
    ]
    assert cut == [size > 5 for size in range(8)]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("window", [10, 11])
@pytest.mark.parametrize("processor", [processors.BertProcessing, processors.RobertaProcessing])
def test_as_transformers(processor, window, side):
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(50)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processor(("3", 3), ("2", 2))
    template = replace(
        pipeline_template(Pipeline(tokenizer.to_str())), length=window, truncation_side=side
    )
    tokenizer.enable_truncation(window, direction=side)
    for rows in (PAIRS, [pair[:1] for pair in PAIRS]):
        wanted = [tokenizer.encode(*(" ".join(map(str, ids)) for ids in row)) for row in rows]
        ids, segments, _ = framed(template, *zip(*rows, strict=True))
        assert ids == [row.ids for row in wanted]
        assert segments == [row.type_ids for row in wanted]
