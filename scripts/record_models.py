"""Records what Transformers gives on a tiny seeded checkpoint of each family and task.

Needs `pip install torch peft`. Run it from the project's folder: python -m scripts.record_models
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from tests.support import checkpoints
from tests.support.checkpoints import NEW_TOKENS, PENALTIES, PROMPTS, SIZE, TEXTS

IDS = {"vocab_size": SIZE, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
SMALL = IDS | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "max_position_embeddings": 1200}
GQA = SMALL | {"num_key_value_heads": 2}
GEMMA = GQA | {"head_dim": 16}
GEMMA2 = GEMMA | {"sliding_window": 6, "query_pre_attn_scalar": 12}
GEMMA3 = GEMMA2 | {
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GPT2 = IDS | {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 600}
T5 = IDS | {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 1}
BART = IDS | {"d_model": 32, "max_position_embeddings": 600, "encoder_attention_heads": 4}
BART |= {"encoder_layers": 2, "encoder_ffn_dim": 48, "decoder_attention_heads": 4}
BART |= {"decoder_layers": 2, "decoder_ffn_dim": 48, "decoder_start_token_id": 2}
MODERN = SMALL | {"local_attention": 8, "global_attn_every_n_layers": 2, "num_hidden_layers": 3}
MODERN |= {"cls_token_id": 0, "sep_token_id": 2}
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
FRAMED = "<s> $A </s>"
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 300}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 9.0]}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def recipe(
    name: str, settings: dict[str, Any], frame: str = "$A", **changes: Any
) -> dict[str, Any]:
    """Transformers itself says which tensors the model has. The config is as a file has it."""
    cls = getattr(transformers, name)
    config = (
        settings | changes | {"model_type": cls.config_class.model_type, "architectures": [name]}
    )
    model = cls(cls.config_class.from_dict(json.loads(json.dumps(config))))
    shapes = {key: [*value.shape] for key, value in model.named_parameters()}
    return {"config": config, "weights": shapes, "frame": frame}


def with_adapter(
    base: dict[str, Any], auto: str, labels: int = 2, **settings: Any
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_folder(Path(folder), base)
        model = getattr(transformers, auto).from_pretrained(folder, num_labels=labels)
        peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).save_pretrained(folder)
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        tensors = peft.load_peft_weights(folder)
    config |= {"base_model_name_or_path": None, "target_modules": sorted(config["target_modules"])}
    shapes = {key: [*value.shape] for key, value in tensors.items()}
    return base | {"adapter": config, "adapter_weights": shapes, "auto": auto, "labels": labels}


def recipes() -> dict[str, dict[str, Any]]:
    llama, bart = "LlamaForCausalLM", recipe("BartForConditionalGeneration", BART, FRAMED)
    flan = recipe(
        "T5ForConditionalGeneration", T5, "$A </s>", num_decoder_layers=1,
        feed_forward_proj="gated-gelu", tie_word_embeddings=False,
    )  # fmt: skip
    flan["weights"]["lm_head.weight"] = [SIZE, 32]
    uneven = recipe(
        "BartForConditionalGeneration", BART, FRAMED, scale_embedding=True, decoder_layers=1,
        decoder_attention_heads=2, activation_function="relu",
    )  # fmt: skip
    uneven["weights"]["final_logits_bias"] = [1, SIZE]
    forcing = {"forced_bos_token_id": 0, "decoder_start_token_id": 2, "eos_token_id": 2}
    llama3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    slides = {"use_sliding_window": True, "sliding_window": 6}
    causal = {"auto": "AutoModelForCausalLM", "task_type": "CAUSAL_LM"}
    found = {
        "gpt2": recipe("GPT2LMHeadModel", GPT2),
        "gpt2_settings": recipe(
            "GPT2LMHeadModel", GPT2, activation_function="relu", n_inner=40,
            layer_norm_epsilon=0.01, scale_attn_weights=False, tie_word_embeddings=False,
        ),
        "llama": recipe(llama, GQA, "<s> $A", rms_norm_eps=1e-3),
        "llama3": recipe(llama, GQA, rope_scaling=llama3, rope_theta=5e4, tie_word_embeddings=True),
        "llama_linear": recipe(llama, GQA, rope_scaling={"type": "linear", "factor": 4.0}),
        "llama_dynamic": recipe(llama, GQA, rope_scaling={"type": "dynamic", "factor": 4.0}),
        "llama_biases": recipe(llama, GQA, attention_bias=True, mlp_bias=True, head_dim=16),
        "mistral": recipe("MistralForCausalLM", GQA, "<s> $A", sliding_window=6, head_dim=16),
        "qwen2": recipe("Qwen2ForCausalLM", GQA, tie_word_embeddings=True),
        "qwen2_sliding": recipe("Qwen2ForCausalLM", GQA | slides, max_window_layers=1),
        "qwen3": recipe("Qwen3ForCausalLM", GEMMA),
        "qwen3_yarn": recipe("Qwen3ForCausalLM", GEMMA, rope_scaling=STRETCHED | {"type": "yarn"}),
        "smollm3": recipe("SmolLM3ForCausalLM", GQA, no_rope_layer_interval=2),
        "gemma": recipe("GemmaForCausalLM", GEMMA, "<s> $A", hidden_act="gelu"),
        "gemma2": recipe(
            "Gemma2ForCausalLM", GEMMA2, "<s> $A", attn_logit_softcapping=2.0,
            final_logit_softcapping=5.0,
        ),
        "gemma3": recipe("Gemma3ForCausalLM", GEMMA3, "<s> $A"),
        "gemma3_with_vision": recipe(
            "Gemma3ForConditionalGeneration", {"text_config": GEMMA3, "vision_config": VISION},
            "<s> $A", mm_tokens_per_image=4, eos_token_id=2,
        ),
        "phi3": recipe("Phi3ForCausalLM", GQA, sliding_window=6),
        # Rows start on both sides of the original length, and two of them cross it.
        "phi3_longrope": recipe(
            "Phi3ForCausalLM", GQA, rope_scaling=LONG_ROPE, partial_rotary_factor=0.75,
            original_max_position_embeddings=19,
        ),
        "t5": recipe("T5ForConditionalGeneration", T5, "$A </s>"),
        "flan_t5": flan,
        "t5_encoder": recipe("T5EncoderModel", T5, "$A </s>"),
        "bart": bart | {"generation": forcing | {"num_beams": 4, "no_repeat_ngram_size": 3}},
        "bart_settings": uneven,
        "bart_classifier": recipe("BartForSequenceClassification", BART | LABELS, FRAMED),
        "mpnet": recipe("MPNetForSequenceClassification", SMALL | LABELS, FRAMED),
        "modernbert": recipe("ModernBertForSequenceClassification", MODERN | LABELS, FRAMED),
        "modernbert_settings": recipe(
            "ModernBertForSequenceClassification", MODERN, FRAMED, classifier_pooling="mean",
            norm_bias=True, mlp_bias=True, attention_bias=True, classifier_bias=True,
        ),
    }  # fmt: skip
    return found | {
        "lora_gpt2": with_adapter(found["gpt2"], **causal, target_modules=["c_attn", "c_proj"]),
        "lora_scaled": with_adapter(
            found["llama"], **causal, target_modules=["q_proj", "v_proj", "up_proj"],
            use_rslora=True, rank_pattern={"v_proj": 3}, alpha_pattern={"layers.1.mlp.up_proj": 1},
        ),
        "lora_dora": with_adapter(found["llama"], **causal, target_modules=["o_proj"],
                                  use_dora=True),
        "lora_tied_table": with_adapter(found["llama3"], **causal, target_modules=["embed_tokens"]),
        "lora_saved_head": with_adapter(
            found["llama3"], **causal, target_modules=["k_proj"], modules_to_save=["lm_head"]
        ),
        "lora_classifier": with_adapter(
            recipe("BertModel", SMALL, FRAMED), "AutoModelForSequenceClassification", 3,
            task_type="SEQ_CLS", target_modules=["query", "dense"], bias="all",
        ),
    }  # fmt: skip


def rounded(values: torch.Tensor) -> Any:
    return values.double().round(decimals=5).tolist()


def load(folder: str, made: dict[str, Any]) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if "adapter" in made:
        auto = getattr(transformers, made["auto"])
        base = auto.from_pretrained(f"{folder}/base", num_labels=made["labels"], **options)
        return peft.PeftModel.from_pretrained(base, folder).get_base_model().eval()
    cls = getattr(transformers, made["config"]["architectures"][0])
    model, loading = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not loading["missing_keys"] - {"final_logits_bias"}, loading
    return model


def continuation(model: Any, prompt: list[int], penalty: float) -> dict[str, Any]:
    ids = torch.tensor([prompt])
    made = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False,
        num_beams=1, no_repeat_ngram_size=0, forced_eos_token_id=None, repetition_penalty=penalty,
        output_scores=True, return_dict_in_generate=True,
    )  # fmt: skip
    best = torch.cat(made.scores).topk(2).values
    # The ids are kept up to the first step at which rounding could choose another.
    settled = int((best[:, 0] - best[:, 1] > 1e-3).cumprod(0).sum())
    found = {"ids": made.sequences[0, -len(best) :][:settled].tolist()}
    if not model.config.is_encoder_decoder:
        table = model(ids).logits[0, :-1].log_softmax(-1)
        found["last_logprobs"] = rounded(table.gather(1, ids[0, 1:, None])[-8:, 0])
    return found


def answers(folder: str, made: dict[str, Any]) -> dict[str, Any]:
    model = load(folder, made)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder + "/base" * ("adapter" in made))
    window = getattr(model.config.get_text_config(), "max_position_embeddings", 1200)
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model

    def framed(*texts: str) -> dict[str, torch.Tensor]:
        return tokenizer(
            *([t] for t in texts), truncation=True, max_length=window, return_tensors="pt"
        )

    rows = {text: framed(text) for text in TEXTS if framed(text)["input_ids"].numel()}
    found: dict[str, Any] = {
        "embeddings": [
            rounded(body(**rows[t]).last_hidden_state[0].mean(0)[:8]) if t in rows else None
            for t in TEXTS
        ]
    }
    if model.can_generate():
        found["continuations"] = [
            continuation(model, *row) for row in zip(PROMPTS, PENALTIES, strict=True)
        ]
    if "Classification" in type(model).__name__:
        found["logits"] = [rounded(model(**row).logits[0]) for row in rows.values()]
        found["pair_logits"] = rounded(model(**framed(*TEXTS[::2])).logits[0])
    return found


def main() -> None:
    recording: dict[str, Any] = {"made_with": {n: version(n) for n in ("transformers", "peft")}}
    for name, made in recipes().items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            checkpoints.write_folder(Path(folder), made)
            recording[name] = made | answers(folder, made)
    lines = (f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in recording.items())
    checkpoints.RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
