"""A small seeded instance of each of KerasHub's tokenizers and text tasks."""

import inspect
import re

import keras_hub
from keras_hub import models
from keras_hub.src.models.mobilenetv5.mobilenetv5_builder import convert_arch_def_to_stackwise
from keras_hub.src.models.qwen3_5.qwen3_5_vision_encoder import Qwen3_5VisionEncoder

from tests.support import tiny
from tfexport.models.kerashub import original_tokenizers

bases = keras_hub.tokenizers


def subclasses(cls):
    found = (each for sub in cls.__subclasses__() for each in (sub, *subclasses(sub)))
    return [cls for cls in dict.fromkeys(found) if cls.__module__.startswith("keras_hub.")]


WHISPER = ("startoftranscript", "endoftext", "notimestamps", "translate", "transcribe")


def named_tokens(classes):
    """Whatever looks like a special token in their source."""
    source = "".join(inspect.getsource(inspect.getmodule(cls)) for cls in classes)
    return tuple(sorted(set(re.findall(r'"([<\[][^"\s{,]+[>\]])"', source))))


def tokenizer_of(cls):
    if issubclass(cls, bases.SentencePieceTokenizer):
        special = named_tokens(subclasses(bases.SentencePieceTokenizer))
        symbols = tuple(token for token in special if token not in ("<s>", "</s>", "<unk>"))
        return cls(tiny.proto(user_defined_symbols=symbols))
    special = named_tokens(cls.__mro__[: cls.__mro__.index(bases.Tokenizer)])
    if issubclass(cls, bases.WordPieceTokenizer):
        return cls(tiny.word_pieces("[PAD]", "[UNK]", *special))
    is_clip = issubclass(cls, bases.CLIPTokenizer)
    pieces, merges = tiny.clip_vocabulary() if is_clip else tiny.trained()
    ids = {piece: id_ for id_, piece in enumerate(dict.fromkeys([*pieces, *special, "Ċ"]))}
    extra = {
        "WhisperTokenizer": {
            "special_tokens": {t: ids.get(t) for t in map("<|{}|>".format, WHISPER)}
        },
        "MistralTekkenTokenizer": {"split_pattern": original_tokenizers.QWEN_PATTERN},
    }
    return cls(ids, merges, **extra.get(cls.__name__, {}))


KINDS = ("Seq2SeqLM", "CausalLM", "MaskedLM", "TextClassifier", "TextEmbedder")
TASKS = {
    cls.__name__: cls
    for kind in KINDS
    for cls in subclasses(getattr(models, kind))
    if cls.backbone_cls
}
NEEDS_MEDIA = {
    "BLIP2CausalLM": "needs an image",
    "BLIP2Seq2SeqLM": "needs an image",
    "PaliGemmaCausalLM": "needs an image",
    "PARSeqCausalLM": "needs an image",
    "MoonshineAudioToText": "needs sound",
}
NOT_EXPORTED = NEEDS_MEDIA | {
    "EdRecSeq2SeqLM": "reads item ids, and has no tokenizer",
    "Gemma4AssistantCausalLM": "drafts from another model's cache, and has no tokenizer",
    "RWKV7CausalLM": "has a tokenizer that runs only in Python",
}

_ATTENTION = ["sliding_attention", "full_attention"]
# Each backbone gets those that it takes. The windows are short, so that they really slide.
_SETTINGS = {
    **dict.fromkeys(("num_layers", "num_hidden_layers", "num_key_value_heads", "top_k"), 2),
    **dict.fromkeys(("num_heads", "num_query_heads", "num_attention_heads", "num_experts"), 4),
    **dict.fromkeys(("hidden_dim", "text_hidden_size", "intermediate_dim"), 32),
    **dict.fromkeys(("head_dim", "head_size", "embedding_dim", "image_size", "laurel_rank"), 8),
    **dict.fromkeys(("moe_intermediate_dim", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("shared_expert_intermediate_dim", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("sliding_window", "sliding_window_size"), 6),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "altup_num_inputs": 2},
    **{"max_sequence_length": 256, "max_position_embeddings": 256, "layer_types": _ATTENTION},
    **{"rope_theta": 1e4, "intermediate_size": [32, 32], "hidden_activation": "gelu_approximate"},
    **{"rope_layer_enabled_list": [True, False], "attention_bias": False, "mlp_bias": False},
    **{"attention_dropout": 0.0, "layer_norm_epsilon": 1e-5, "partial_rotary_factor": 1.0},
}
_OWN_SETTINGS = {
    "Qwen3_5Backbone": {"layer_types": ["linear_attention", "full_attention"]},
    "Qwen3_5MoeBackbone": {"layer_types": ["linear_attention", "full_attention"]},
    "Gemma3Backbone": {"use_sliding_window_attention": True},
    "SmolLM3Backbone": {"layer_types": ["full_attention"] * 2},
}


def backbone_of(cls, tokenizer, **changes):
    sizes = ("vocabulary_size", "text_vocab_size", "vocab_size_per_layer_input")
    known = _SETTINGS | dict.fromkeys(sizes, tokenizer.vocabulary_size())
    known |= {"pad_token_id": tokenizer.pad_token_id} | _OWN_SETTINGS.get(cls.__name__, {})
    names = {name: re.sub("^(en|de)coder_", "", name) for name in inspect.signature(cls).parameters}
    settings = {name: known[plain] for name, plain in names.items() if plain in known}
    return cls(**settings | changes)


def task_of(name):
    """One that can take images or sound gets the encoders for them."""
    cls, (changes, settings) = TASKS[name], WITH_MEDIA.get(name, lambda: ({}, {}))()
    tokenizer = tokenizer_of(cls.preprocessor_cls.tokenizer_cls)
    lengths = {"sequence_length": 48}
    if issubclass(cls, models.Seq2SeqLM):
        lengths = {"encoder_sequence_length": 48, "decoder_sequence_length": 48}
    return tiny.randomized(
        cls(
            backbone=backbone_of(cls.backbone_cls, tokenizer, **changes),
            preprocessor=cls.preprocessor_cls(tokenizer, **lengths | settings),
            **{"num_classes": 3} if issubclass(cls, models.TextClassifier) else {},
        )
    )


def _gemma3_eye():
    sizes = {"num_heads": 2, "hidden_dim": 8, "num_layers": 1, "intermediate_dim": 8}
    return models.Gemma3VisionEncoder(8, patch_size=2, pool_size=2, output_dim=32, **sizes)


def _gemma3():
    converter = keras_hub.layers.Gemma3ImageConverter(image_size=(8, 8))
    return {"vision_encoder": _gemma3_eye()}, {"image_converter": converter} | _FOUR_TOKENS


def _t5gemma2():
    return {"vision_encoder": _gemma3_eye(), "eoi_token_index": 5}, {"image_size": 8} | _FOUR_TOKENS


def _gemma3n():
    stacks = convert_arch_def_to_stackwise([["er_r1_k3_s1_e1_c16"]])
    eye = models.MobileNetV5Backbone(
        **stacks, num_features=4, image_shape=(8, 8, 3), use_msfa=False
    )
    backbone = {"vision_encoder_config": eye.get_config(), "vision_hidden_size": 16}
    backbone |= {"vision_soft_tokens_per_image": 16}
    converter = keras_hub.layers.Gemma3nImageConverter(image_size=(8, 8))
    return backbone, {
        "image_converter": converter,
        "num_vision_tokens_per_image": 16,
        "max_audios_per_prompt": 0,
    }


def _gemma4():
    eye = models.Gemma4VisionEncoder(8, 2, 2, 8, 1, 8, 4, output_dim=32, pool_size=2)
    ear = models.Gemma4AudioEncoder(8, 8, 2, 1, sscp_conv_channels=(4, 2), output_dim=32)
    converters = {
        "image_converter": keras_hub.layers.Gemma4ImageConverter(2, 4, 2, image_size=(8, 8)),
        "audio_converter": keras_hub.layers.Gemma4AudioConverter(8, max_audio_length=1),
        "audio_input_feat_size": 8,
    }
    backbone = {"vision_encoder": eye, "audio_encoder": ear, "num_audio_tokens_per_clip": 4}
    return backbone, converters | _FOUR_TOKENS


def _qwen3_5():
    eye = Qwen3_5VisionEncoder(1, 8, 2, 8, patch_size=2, out_hidden_size=32)
    converter = keras_hub.layers.Qwen3_5ImageConverter(2)
    return {"vision_encoder": eye, "mrope_section": [2, 1, 1]}, {"image_converter": converter}


_FOUR_TOKENS = {"num_vision_tokens_per_image": 4}
# The settings of a backbone and of a preprocessor, as a task's published presets have them.
WITH_MEDIA = {
    "Gemma3CausalLM": _gemma3,
    "Gemma3nCausalLM": _gemma3n,
    "Gemma4CausalLM": _gemma4,
    "Qwen3_5CausalLM": _qwen3_5,
    "T5Gemma2Seq2SeqLM": _t5gemma2,
}
