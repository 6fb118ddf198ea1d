"""Reads a KerasHub backbone's settings and weights into our decoder's description."""

from collections.abc import Callable
from typing import Any

import keras

from tfexport.errors import UnsupportedError
from tfexport.models.weights import (
    Blocks,
    DecoderConfig,
    DecoderWeights,
    loaded,
    stacked,
    variable,
)
from tfexport.sources.kerashub.layers import array_of, block_of, linear_of, norm_of, stock_block

Reader = Callable[[Any], tuple[DecoderConfig, DecoderWeights]]


def _weights(backbone: Any, layers: list[Blocks], norm: Any, positions: Any) -> DecoderWeights:
    table = backbone.token_embedding
    return DecoderWeights(
        tokens=variable(array_of(table.embeddings)),
        positions=None if positions is None else variable(array_of(positions)),
        blocks=stacked(layers),
        final_norm=loaded(norm_of(norm)),
        head=None if table.tie_weights else variable(array_of(table.reverse_embeddings).T),
    )


def _gpt2(backbone: Any) -> tuple[DecoderConfig, DecoderWeights]:
    blocks = list(map(stock_block, backbone.transformer_layers))
    heads = backbone.num_heads
    positions = backbone.position_embedding.position_embeddings
    config = DecoderConfig(heads, heads, backbone.hidden_dim // heads, "gelu")
    return config, _weights(backbone, blocks, backbone.layer_norm, positions)


def _llama(backbone: Any) -> tuple[DecoderConfig, DecoderWeights]:
    blocks = [
        block_of(
            layer,
            layer._self_attention_layernorm,
            linear_of(layer._feedforward_gate_dense, layer._feedforward_intermediate_dense),
            layer._feedforward_layernorm,
        )
        for layer in backbone.transformer_layers
    ]
    attention = backbone.transformer_layers[0]._self_attention_layer
    _, key_heads, head_dim = attention._key_dense.kernel.shape
    frequencies = attention.rotary_embedding_layer._get_inverse_freq(head_dim)
    sliding = getattr(backbone, "sliding_window", None)
    if getattr(backbone, "use_sliding_window_attention", True):
        sliding = getattr(backbone, "sliding_window_size", sliding)
    config = DecoderConfig(
        backbone.num_query_heads, key_heads, head_dim, "gated-silu", _floats(frequencies), sliding
    )
    return config, _weights(backbone, blocks, backbone.layer_norm, None)


def _smollm3(backbone: Any) -> tuple[DecoderConfig, DecoderWeights]:
    blocks = [
        Blocks(
            attention_norm=norm_of(layer.input_layernorm),
            qkv=linear_of(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            query_norm=None,
            key_norm=None,
            output=linear_of(layer.self_attn.o_proj, input_axes=2),
            mlp_norm=norm_of(layer.post_attention_layernorm),
            up=linear_of(layer.mlp.gate_proj, layer.mlp.up_proj),
            down=linear_of(layer.mlp.down_proj),
        )
        for layer in backbone.transformer_layers
    ]
    attention = backbone.transformer_layers[0].self_attn
    config = DecoderConfig(
        backbone.num_attention_heads,
        backbone.num_key_value_heads,
        attention.head_dim,
        "gated-silu",
        _floats(attention.rotary_embedding.inv_freq),
        unrotated_layers=tuple(
            i for i, layer in enumerate(backbone.transformer_layers) if not layer.self_attn.use_rope
        ),
    )
    return config, _weights(backbone, blocks, backbone.norm, None)


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(keras.ops.convert_to_numpy(values).tolist())


READERS: dict[str, Reader] = {
    "GPT2Backbone": _gpt2,
    "LlamaBackbone": _llama,
    "MistralBackbone": _llama,
    "QwenBackbone": _llama,
    "Qwen3Backbone": _llama,
    "SmolLM3Backbone": _smollm3,
}


def reader_for(backbone_class: type) -> Reader:
    for cls in backbone_class.__mro__:
        if cls.__name__ in READERS:
            return READERS[cls.__name__]
    raise UnsupportedError(
        f"tfexport does not cover {backbone_class.__name__}; it covers BERT, DistilBERT, RoBERTa, "
        "XLM-R, CLIP, GPT-2, Llama, Mistral, Qwen 2 and 3, and SmolLM. Use --tokenizer-only to "
        "export the tokenizer alone."
    )


def context_window(backbone: Any) -> int | None:
    """The longest sequence that the backbone itself knows of."""
    names = ("max_sequence_length", "max_position_embeddings", "rope_pretraining_sequence_length")
    return next(filter(None, (getattr(backbone, name, None) for name in names)), None)


def in_float32(backbone: Any) -> Any:
    """The backbone, or a float32 copy if it computes in less: exports run in float32."""
    layers = backbone._flatten_layers()
    if any(getattr(layer, "quantization_mode", None) for layer in layers):
        raise UnsupportedError(
            "This model is quantized, and tfexport's models run in float32. Export the model "
            "from before `quantize()`, or use --tokenizer-only."
        )
    if all(layer.compute_dtype == "float32" for layer in layers if layer.weights):
        return backbone
    config = backbone.get_config() | {"dtype": "float32"}
    if hasattr(backbone, "tie_word_embeddings"):
        # Llama's config leaves this out.
        config["tie_word_embeddings"] = backbone.tie_word_embeddings
    wide = type(backbone).from_config(config)
    for old, new in zip(layers, wide._flatten_layers(), strict=True):
        if getattr(old, "lora_rank", None) and not new.lora_enabled:
            new.enable_lora(old.lora_rank, getattr(old, "lora_alpha", None))
        held = {v.name: v for v in old._trainable_variables + old._non_trainable_variables}
        for weight in new._trainable_variables + new._non_trainable_variables:
            weight.assign(keras.ops.cast(held[weight.name].value, weight.dtype))
    return wide
