"""Reads a KerasHub backbone's settings and weights into our decoder's description."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfexport.errors import UnsupportedError
from tfexport.models.weights import (
    Blocks,
    DecoderConfig,
    DecoderWeights,
    Linear,
    Norm,
    loaded,
    stacked,
    variable,
)

Reader = Callable[[Any], tuple[DecoderConfig, DecoderWeights]]


def _array(value: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(value), np.float32)


def _linear(*layers: Any, input_axes: int = 1) -> Linear:
    """Layers that read the same input, as one. `kernel` includes a LoRA update."""
    inputs = int(np.prod(layers[0].kernel.shape[:input_axes]))

    def kernel() -> np.ndarray:
        return np.concatenate([_array(layer.kernel).reshape(inputs, -1).T for layer in layers])

    def bias() -> np.ndarray:
        return np.concatenate([_array(layer.bias).ravel() for layer in layers])

    return Linear(kernel, None if layers[0].bias is None else bias)


def _norm(layer: Any) -> Norm:
    if isinstance(layer, keras.layers.LayerNormalization):
        return Norm(lambda: _array(layer.gamma), lambda: _array(layer.beta), layer.epsilon)
    return Norm(lambda: _array(layer.scale), None, layer.epsilon)


def _weights(backbone: Any, layers: list[Blocks], norm: Any, positions: Any) -> DecoderWeights:
    table = backbone.token_embedding
    return DecoderWeights(
        tokens=variable(_array(table.embeddings)),
        positions=None if positions is None else variable(_array(positions)),
        blocks=stacked(layers),
        final_norm=loaded(_norm(norm)),
        head=None if table.tie_weights else variable(_array(table.reverse_embeddings).T),
    )


def _block(layer: Any, attention_norm: Any, up: Linear, mlp_norm: Any) -> Blocks:
    attention = layer._self_attention_layer
    norms = [getattr(attention, f"_{name}_dense_layer_norm", None) for name in ("query", "key")]
    query_norm, key_norm = (None if norm is None else _norm(norm) for norm in norms)
    return Blocks(
        attention_norm=_norm(attention_norm),
        qkv=_linear(attention._query_dense, attention._key_dense, attention._value_dense),
        query_norm=query_norm,
        key_norm=key_norm,
        output=_linear(attention._output_dense, input_axes=2),
        mlp_norm=_norm(mlp_norm),
        up=up,
        down=_linear(layer._feedforward_output_dense),
    )


def _stock_block(layer: Any) -> Blocks:
    """Of KerasHub's `TransformerEncoder` or `TransformerDecoder`."""
    up = _linear(layer._feedforward_intermediate_dense)
    return _block(layer, layer._self_attention_layer_norm, up, layer._feedforward_layer_norm)


def _gpt2(backbone: Any) -> tuple[DecoderConfig, DecoderWeights]:
    blocks = list(map(_stock_block, backbone.transformer_layers))
    heads = backbone.num_heads
    positions = backbone.position_embedding.position_embeddings
    config = DecoderConfig(heads, heads, backbone.hidden_dim // heads, "gelu")
    return config, _weights(backbone, blocks, backbone.layer_norm, positions)


def _llama(backbone: Any) -> tuple[DecoderConfig, DecoderWeights]:
    blocks = [
        _block(
            layer,
            layer._self_attention_layernorm,
            _linear(layer._feedforward_gate_dense, layer._feedforward_intermediate_dense),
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
            attention_norm=_norm(layer.input_layernorm),
            qkv=_linear(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            query_norm=None,
            key_norm=None,
            output=_linear(layer.self_attn.o_proj, input_axes=2),
            mlp_norm=_norm(layer.post_attention_layernorm),
            up=_linear(layer.mlp.gate_proj, layer.mlp.up_proj),
            down=_linear(layer.mlp.down_proj),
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
