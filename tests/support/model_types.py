"""Tiny seeded models of any type that Transformers has built in. This needs PyTorch."""

import re
import warnings
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.auto import modeling_auto as auto

from tfexport.errors import VerificationError, brief
from tfexport.sources.references.hard_texts import PASSAGE

KINDS = {
    "masked": (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "AutoModelForMaskedLM"),
    "causal": (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM"),
    "seq2seq": (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "AutoModelForSeq2SeqLM"),
}
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
VOCABULARY, WIDTH, HEADS, LAYERS, WINDOW = 384, 32, 4, 2, 96
SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    WIDTH: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim n_embed
        word_embed_proj_dim pooler_hidden_size true_hidden_size intra_bottleneck_size lru_width
        attention_hidden_size input_embedding_size output_embedding_size entity_emb_size
        cross_attention_hidden_size d_latents""",
    48: """intermediate_size d_ff n_inner ffn_dim d_inner hidden_dim encoder_ffn_dim dff dim_ff
        decoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size feed_forward_size
        dense_intermediate_size moe_shared_expert_intermediate_size block_ff_dim
        prefix_dense_intermediate_size share_expert_dim""",
    HEADS: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads
        linear_num_key_heads swa_num_attention_heads index_n_heads zero_expert_num
        mamba_dt_rank time_step_rank rotary_dim entity_vocab_size linear_num_heads""",
    8: """head_dim d_kv d_head dim_head kv_channels attention_head_size qk_rope_head_dim v_head_dim
        qk_nope_head_dim linear_key_head_dim linear_value_head_dim swa_head_dim global_head_dim
        hidden_size_per_layer_input mamba_d_state ssm_state_size state_size mamba_d_head
        mamba_head_dim mamba_n_heads mamba_num_heads adapter_rank laurel_rank linear_head_dim
        swa_v_head_dim""",
    16: """kv_lora_rank q_lora_rank o_lora_rank index_head_dim mamba_chunk_size chunk_size
        sliding_window attention_chunk_size window_size local_attention attention_window_size
        keep_window_size index_topk""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        pad_token_id pad_index""",
    0: "bos_token_id bos_index cls_token_id num_kv_shared_layers num_nextn_predict_layers",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers eos_token_id eos_index sep_token_id
        decoder_start_token_id num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k
        top_k_experts num_global_key_value_heads swa_num_key_value_heads moe_top_k""",
    WINDOW: """max_position_embeddings n_positions max_seq_len context_length
        max_encoder_position_embeddings max_decoder_position_embeddings""",
}
SETTINGS = {name: size for size, names in SIZES.items() for name in names.split()}
# These are set even where a config's default is None.
_NEEDED = re.compile("token_id|experts|^head_dim|^num_key_value_heads|^vocab_size")
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": WINDOW // 2}
_ZAMBA = {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 16}
_MAMBA_2 = {"num_heads": 8, "head_dim": 8}
# What the sizes above do not make consistent, or would leave a kind of layer out of.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"block_size": 8, "num_random_blocks": 1},
    "bigbird_pegasus": {"block_size": 8, "num_random_blocks": 1},
    "codegen": {"num_attention_heads": 4, "rotary_dim": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelForMaskedLM"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longformer": {"attention_window": 8},
    "led": {"attention_window": 8},
    "mamba": {"intermediate_size": 64},
    "falcon_mamba": {"intermediate_size": 64},
    "mamba2": _MAMBA_2,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_shape": [8, 12],
        "axial_pos_embds_dim": [16, 16],
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 8,
    },
    "t5": {"decoder_start_token_id": 1},
    "neomme": {"head_dim": 16},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "esmc": {"num_key_value_heads": HEADS},
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "zaya": {"num_experts_per_tok": 1},
    "cpmant": {"prompt_length": 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "ministral3": {"rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.1}},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]} | _ZAMBA,
    "zamba2": {"mamba_headdim": 8} | _ZAMBA,
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "longcat_flash": {"head_dim": 8},
    "xmod": {"default_language": "en_XX"},
}


def text_only_types(kind):
    """The types of one kind whose model has no part for images or sound."""
    return [name for name in KINDS[kind][0] if _is_text_only(name, kind)]


def _is_text_only(model_type, kind):
    config = transformers.CONFIG_MAPPING[model_type]
    parts = " ".join(config.sub_configs)
    has_media = any(
        x in parts for x in ("vision", "audio", "vq", "speech", "image", "visual", "acoustic")
    )
    has_media |= model_type in ("whisper", "wav2vec2", "musicgen", "musicgen_melody", "trocr")
    has_media |= model_type.startswith(("seamless", "granite_speech")) or model_type == "fuyu"
    # Transformers' generic pair of any two models has no config of its own to shrink.
    is_wrapper = model_type == "encoder-decoder" or model_type.endswith("_assistant")
    # BART lists its generator among the masked language models too.
    is_generator = kind == "masked" and model_type in KINDS["seq2seq"][0]
    return not (has_media or is_wrapper or is_generator)


@cache
def tokenizer(kind):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(SPECIAL.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    trained.train_from_iterator([PASSAGE], trainer)
    single = "<s> $A" if kind == "causal" else "<s> $A </s>"
    trained.post_processor = processors.TemplateProcessing(
        single, f"{single} $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    return transformers.TokenizersBackend(
        tokenizer_object=trained, model_max_length=WINDOW - 2, **SPECIAL
    )


def _shrunk(defaults):
    """Returns the settings to pass, so that what a config derives from them is derived again."""
    settings = {}
    for name, value in defaults.items():
        if isinstance(value, dict) and {"model_type", *SETTINGS} & value.keys():
            settings[name] = _shrunk(value)
        elif name in SETTINGS and (type(value) is int or (not value and _NEEDED.search(name))):
            settings[name] = SETTINGS[name]
        elif isinstance(value, list) and name in SETTINGS:
            settings[name] = [SETTINGS[name]] * LAYERS
        elif isinstance(value, list) and len(value) == defaults.get("num_hidden_layers"):
            # A list with an entry for each layer keeps its first two kinds.
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            settings[name] = (kinds * LAYERS)[:LAYERS]
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": HEADS}
        settings.pop("head_dim", None)
    return settings


def tiny_config(model_type, kind, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(config_class().to_dict())
    for derived in ("num_hidden_layers", "head_dim"):
        attribute = getattr(config_class, derived, None)
        if isinstance(attribute, property) and derived in settings:
            del settings[derived]
    if kind == "causal" and (model_type in KINDS["masked"][0] or model_type == "bert-generation"):
        settings |= {"causal": True} if model_type == "xlm" else {"is_decoder": True}
    return config_class(**settings | OVERRIDES.get(model_type, {}) | changes)


def tiny_model(model_type, kind, auto_class=None, **changes):
    """Its weights are large enough that a wrong mask or position changes the logits."""
    config = tiny_config(model_type, kind, **changes)
    model_class = getattr(transformers, auto_class or KINDS[kind][1])
    with torch.device("meta"):
        if (size := model_class.from_config(config).num_parameters()) > 5e7:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and "position" not in name:
                parameter.normal_(0, 0.2)
            elif parameter.is_floating_point():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def write_folder(folder, model_type, kind, auto_class=None, **changes):
    """Saves a tiny model with its tokenizer, and returns it as its user would load it."""
    with warnings.catch_warnings(action="ignore"):
        tiny_model(model_type, kind, auto_class, **changes).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return getattr(transformers, auto_class or KINDS[kind][1]).from_pretrained(folder).eval()


class _InThisProcess:
    """Stands in for a `Subprocess`, which takes seconds to import PyTorch."""

    def __init__(self, module):
        self._worker = import_module(module).Worker()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        del self._worker

    def ask(self, what, method, *arguments):
        try:
            return getattr(self._worker, method)(*arguments)
        except Exception as error:
            raise VerificationError(f"{what} failed: {brief(error)}") from error


@contextmanager
def pytorch_in_this_process():
    with (
        patch("tfexport.sources.hf.traced.Subprocess", _InThisProcess),
        patch("tfexport.sources.hf.reference.Subprocess", _InThisProcess),
    ):
        yield
