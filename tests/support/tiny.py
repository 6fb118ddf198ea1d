"""Small vocabularies and models, for tests that real weights would only slow down."""

import json
from functools import cache

import keras
import keras_hub
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support import texts

END = "<|endoftext|>"


@cache
def trained(size=600, use_regex=False):
    """A vocabulary and merges. Unsplit training makes tokens that cross every kind of boundary."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tricky = [text.replace(END, "") for text in texts.tricky(3000)]
    tokenizer.train_from_iterator(texts.prose()[:20_000].splitlines() + tricky, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"] | {END: len(model["vocab"])}, [" ".join(m) for m in model["merges"]]


def tokenizer(**kwargs):
    vocabulary, merges = trained()
    return keras_hub.models.GPT2Tokenizer(dict(vocabulary), list(merges), **kwargs)


def randomized(backbone, seed=0):
    """Fresh models have zero biases and unit scales, which would hide a mix-up between them."""
    random = np.random.default_rng(seed)
    for variable in backbone.trainable_weights:
        noise = random.normal(0, 0.2, variable.shape)
        is_scale = variable.name in ("gamma", "scale")
        variable.assign(keras.ops.cast(noise + is_scale, variable.dtype))
    return backbone


def gpt2(window=1100, **kwargs):
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer(), sequence_length=16)
    size = preprocessor.tokenizer.vocabulary_size()
    backbone = keras_hub.models.GPT2Backbone(size, 2, 2, 32, 64, 0.0, window, **kwargs)
    return keras_hub.models.GPT2CausalLM(randomized(backbone), preprocessor)
