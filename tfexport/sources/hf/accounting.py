"""Refuses a checkpoint that holds a setting or a tensor which the export would pass over."""

import re
from collections.abc import Mapping
from typing import Any

from tfexport.errors import UnservableHeadError, UnsupportedError
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture, refuse_setting

# The loader reads these settings for every family.
_FOLLOWED = (
    *("model_type", "architectures", "auto_map", "id2label", "label2id", "num_labels"),
    *("problem_type", "vocab_size", "max_position_embeddings", "tie_word_embeddings"),
    *("is_causal", "quantization_config", "text_config"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)
# Whatever their values, these settings change no answer in inference.
_HARMLESS = re.compile(
    # What wrote the file, and in which precision.
    r"_.*|.*_version|transformers\.js_config|unsloth_.*|(torch_)?dtype|use_bfloat16|tf_legacy_loss"
    # Training.
    r"|.*(dropout|pdrop|layerdrop).*|initializer_.*|init_std|gradient_checkpointing|finetuning_task"
    r"|loss_type|tie_weights_|is_llama_config|directionality|pooler_.*|summary_.*"
    # How Transformers runs the model, and what else it returns.
    r"|use_cache|cache_implementation|(attn|experts)_implementation|use_flash_attention_2"
    r"|pretraining_tp|chunk_size_feed_forward|torchscript|return_dict|output_.*"
    # The tokenizer and the generation config decide these.
    r"|.*_token_(id|ids|index)|tokenizer_class|task_specific_params|prefix"
    # What can be told from the rest, as `n_ctx` from `n_positions`.
    r"|is_encoder_decoder|n_ctx|max_length|model_max_length|max_sequence_length|max_seq_len"
)
# Stock classes ignore these settings. At these values, so does the custom code that defines them.
_NEUTRAL: dict[str, Any] = dict.fromkeys(
    [
        *("attention_bias", "mlp_bias", "lm_head_bias", "use_bidirectional_attention"),
        *("rope_interleaved", "use_mrope", "use_sliding_window", "is_decoder"),
        *("add_cross_attention", "tie_encoder_decoder", "is_matryoshka"),
    ],
    False,
) | {"position_embedding_type": "absolute", "pruned_heads": {}, "partial_rotary_factor": 1.0}
# The keys of `rope_parameters` that are followed.
_ROPE_PARAMETERS = (
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("attention_factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
    *("mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor", "finetuned"),
)
# Older checkpoints stored these buffers, which are worked out from the config.
_BUFFERS = r".*\b(position_ids|token_type_ids|inv_freq|masked_bias)"
# The tensors for images and sound are left out, since only text is served.
_OTHER_MEDIA = (
    r"(.*\.)?(vision_(tower|model)|audio_tower|multi_modal_projector|embed_(vision|audio))\..*"
)
# Only pretraining reads these. DeBERTa-v3 also stores a second copy of its embeddings.
_PRETRAINING_HEADS = (
    r"(.*\.)?(pooler|cls|lm_head|predictions|sop_classifier|generator_lm_head"
    r"|(lm|mask|generator|discriminator)_predictions)\..*|.*\._weight"
)
# Transformers has renamed these classes, and published configs still name them.
_FORMER_CLASSES = {"T5WithLMHeadModel", "LLaMAForCausalLM"}
# A message names at most this many tensors.
_MAX_LISTED = 3


def require_known_class(name: str) -> None:
    """Refuses a class in `architectures` that Transformers lacks, since it is someone's own."""
    import transformers

    # `dir(transformers)` has the same classes, but takes a third of a second to list them.
    known = {*vars(transformers)["__all__"], *_FORMER_CLASSES}
    # The classes for TensorFlow and Flax wrote their own names for the same models.
    if re.sub("^(TF|Flax)", "", name) not in known:
        raise UnsupportedError(
            f"The model's config names the class {name}, which is not in Transformers.",
            "If the stock class of its model_type is what you mean, export with "
            "--ignore-remote-code.",
        )


def require_known_settings(config: Any, architecture: Architecture) -> None:
    """Refuses a setting that is not at its default, unless it is followed or changes nothing."""
    from transformers import GenerationConfig

    known = {*_FOLLOWED, *architecture.settings, *architecture.harmless_settings}
    # The export reports those that it does not apply.
    known |= GenerationConfig().to_dict().keys()
    defaults = _NEUTRAL | type(config)().to_dict()
    for name, value in config.to_dict().items():
        is_default = value in (None, defaults.get(name))
        if not (is_default or name in known or _HARMLESS.fullmatch(name)):
            raise UnsupportedError(
                f"The model's config has {name}={value!r}, which tfexport does not know for "
                f"{config.model_type}. It may change what the model computes.",
                "If it does not, take it out of config.json. Use --tokenizer-only to export the "
                "tokenizer alone.",
            )
    _require_known_rope(getattr(config, "rope_parameters", None) or {}, architecture)


def _require_known_rope(parameters: Mapping[str, Any], architecture: Architecture) -> None:
    for name, value in parameters.items():
        if isinstance(value, dict):
            # Each type of layer has its own parameters.
            _require_known_rope(value, architecture)
        elif value not in (None, _NEUTRAL.get(name)) and not (
            name in _ROPE_PARAMETERS or name in architecture.settings
        ):
            refuse_setting(f"rope_parameters.{name}", value)


def require_all_used(
    checkpoint: Checkpoint, spare: str, backbone: set[str], backbone_only: bool
) -> None:
    """Refuses a tensor that nothing has asked for, unless the pattern `spare` matches its name.

    `backbone` has the names of the backbone's top modules. A tensor outside those is a head's.
    """
    pattern = re.compile("|".join((_BUFFERS, _OTHER_MEDIA, spare)))
    unused = [name for name in checkpoint.unused() if not pattern.fullmatch(name)]
    refuse_unused(unused, backbone, backbone_only)


def require_all_loaded(missing: list[str], unexpected: list[str], backbone_only: bool) -> None:
    """Refuses a checkpoint that PyTorch's class does not fit, by the keys that it reports."""
    if missing:
        raise UnsupportedError(
            f"The checkpoint lacks {_listed(missing)}, which would be random.",
            "Correct the class under architectures in config.json, or save the model again.",
        )
    pattern = re.compile("|".join((_BUFFERS, _OTHER_MEDIA, _PRETRAINING_HEADS)))
    unused = [name for name in unexpected if not pattern.fullmatch(name)]
    in_layers = {
        name.partition(".")[0] for name in unused if re.search(r"(layers?|h|blocks?)\.\d", name)
    }
    refuse_unused(unused, in_layers, backbone_only)


def refuse_unused(unused: list[str], backbone: set[str], backbone_only: bool) -> None:
    """Refuses the tensors `unused`, but for those of a head that the user has left out."""
    if in_backbone := [name for name in unused if name.partition(".")[0] in backbone]:
        raise UnsupportedError(
            f"The checkpoint has {_listed(in_backbone)}, for which its config.json has no place, "
            "so the export would be another model.",
            "Correct the config, or save the model again. Use --tokenizer-only to export the "
            "tokenizer alone.",
        )
    if unused and not backbone_only:
        reason = (
            f"no signature uses {_listed(unused)}. If config.json names the wrong class under "
            "architectures, correct it"
        )
        raise UnservableHeadError("checkpoint", reason)


def _listed(names: list[str]) -> str:
    noun = "tensors" if len(names) > 1 else "tensor"
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return f"the {noun} {', '.join(names[:_MAX_LISTED])}{more}"
