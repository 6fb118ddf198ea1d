"""Small vocabularies and models, for tests that real weights would only slow down."""

import io
import json
from functools import cache

import keras
import keras_hub
import numpy as np
import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support import texts, vocabularies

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


@cache
def corpus():
    return (*texts.prose()[:20_000].splitlines(), *texts.tricky(500), *texts.unicode_soup(500))


@cache
def word_pieces(*special):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.WordPieceTrainer(vocab_size=700, show_progress=False)
    tokenizer.train_from_iterator([line.replace("\0", "") for line in corpus()], trainer)
    special = special or ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    return list(dict.fromkeys([*special, *sorted(tokenizer.get_vocab())]))


@cache
def proto(user_defined_symbols=(), **options):
    """A SentencePiece model."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.replace("\0", "") for line in corpus()),
        model_writer=file,
        user_defined_symbols=list(user_defined_symbols),
        **{"vocab_size": 600, "minloglevel": 2, "num_threads": 1} | options,
    )
    return file.getvalue()


def clip_vocabulary(merges=400):
    """The start of the real one."""
    vocabulary, rules = vocabularies.clip()
    pieces = [*list(vocabulary)[: 512 + merges], "<|startoftext|>", END]
    return {piece: id_ for id_, piece in enumerate(pieces)}, rules[:merges]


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
