"""Records what Transformers and sentence-transformers give, so that the tests need no PyTorch.

Needs `pip install torch transformers sentence-transformers`, and open_clip_torch for its
vocabulary. Run it from the project's folder: python -m scripts.record_encoders
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests.support import seeded

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REAL = {
    "minilm": MINILM,
    "bert": "google-bert/bert-base-uncased",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
TEXTS = [
    *("my", "astronaut", "", "A dull, lifeless film.", "What a wonderful CAFÉ! 東京 🤦"),
    "a <pad> [PAD] b",
    "One, two, three. " * 90,
]
PAIRS = [("Is it raining?", "The street is wet."), ("", "a")]
# Each of these is too long for a window of 24, in another way.
PAIRS += [(" a" * first, " b" * second) for first, second in ((30, 3), (3, 30), (25, 25))]
PAIRS += [(" a" * first, " b" * second) for first, second in ((15, 12), (12, 15), (41, 40))]

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4}
CLIP = SMALL | {"vocab_size": 49408, "max_position_embeddings": 77}
BERT = SMALL | {"vocab_size": 30522, "max_position_embeddings": 24}
ROBERTA = SMALL | {"max_position_embeddings": 26, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense")]
POOLINGS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"]
POOLINGS += ["weightedmean_tokens", "lasttoken"]
SENTENCE_FILES = {
    "modules.json": [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(MODULES)
    ],
    "sentence_bert_config.json": {"max_seq_length": 16, "do_lower_case": False},
    "1_Pooling/config.json": {"word_embedding_dimension": 32}
    | {f"pooling_mode_{name}": True for name in POOLINGS},
    "2_Dense/config.json": {
        "in_features": 192,
        "out_features": 8,
        "bias": True,
        "activation_function": "torch.nn.modules.activation.Tanh",
    },
}


def recipe(name: str, tokenizer: str, file: str = "model", **settings: Any) -> dict[str, Any]:
    """Transformers itself says which tensors the model has."""
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**settings))
    # Stable Diffusion's checkpoints have a prefix that Transformers no longer writes.
    prefix = "text_model." if tokenizer == "clip" else ""
    shapes = {prefix + k.removeprefix(prefix): [*v.shape] for k, v in model.state_dict().items()}
    config = settings | {"model_type": model.config.model_type, "architectures": [name]}
    return {"tokenizer": tokenizer, "config": config, "weights": {f"{file}.safetensors": shapes}}


def recipes() -> dict[str, dict[str, Any]]:
    sentence = recipe("BertModel", MINILM, hidden_act="gelu_new", **BERT)
    dense = {"linear.weight": [8, 192], "linear.bias": [8]}
    sentence["weights"]["2_Dense/model.safetensors"] = dense
    return {
        "clip_quick_gelu": recipe("CLIPTextModel", "clip", hidden_act="quick_gelu", **CLIP),
        "clip_gelu": recipe("CLIPTextModel", "clip", "model.fp16", hidden_act="gelu", **CLIP)
        | {"padding": "!"},
        "bert_pairs": recipe("BertForSequenceClassification", MINILM, **BERT, **LABELS),
        "sentence": sentence | {"files": SENTENCE_FILES},
        "roberta": recipe(
            "RobertaForSequenceClassification",
            "FacebookAI/roberta-base",
            vocab_size=50265,
            problem_type="multi_label_classification",
            **ROBERTA,
            **LABELS,
        ),
        "xlm_roberta": recipe(
            "XLMRobertaForSequenceClassification",
            # Its own vocabulary is slow to compile, and has the same special tokens.
            "FacebookAI/roberta-base",
            vocab_size=50265,
            num_labels=1,
            **ROBERTA,
        ),
    }


def rounded(values: Any) -> Any:
    return torch.as_tensor(values).double().round(decimals=6).tolist()


def answers(place: str, vocabulary: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabulary)
    home = f"{place}/text_encoder" if Path(place, "text_encoder").is_dir() else place
    variant = "fp16" if Path(home, "model.fp16.safetensors").exists() else None
    config = transformers.AutoConfig.from_pretrained(home)
    model, loading = getattr(transformers, config.architectures[0]).from_pretrained(
        home, dtype=torch.float32, variant=variant, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    is_classifier = "Classification" in config.architectures[0]
    window = config.max_position_embeddings - 2 * ("roberta" in config.model_type)
    sentence = None
    if place == MINILM or Path(place, "modules.json").exists():
        sentence = SentenceTransformer(place, device="cpu")
        window = sentence.max_seq_length

    def run(*texts: str) -> tuple[dict[str, Any], torch.Tensor]:
        batch = [[text] for text in texts]
        inputs = tokenizer(*batch, truncation=True, max_length=window, return_tensors="pt")
        ids = inputs["input_ids"][0].tolist()
        found = {"token_ids": ids, "truncated": len(tokenizer(*batch)["input_ids"][0]) > len(ids)}
        if is_classifier:
            logits = model(**inputs).logits[0]
            apart = len(logits) == 1 or config.problem_type == "multi_label_classification"
            found["probabilities"] = rounded(logits.sigmoid() if apart else logits.softmax(0))
            found |= {"logits": rounded(logits), "label": config.id2label[int(logits.argmax())]}
        return found, model.base_model(**inputs).last_hidden_state[0]

    unknown, rows = run(tokenizer.unk_token)[1].mean(0), []
    for text in (*TEXTS, tokenizer.unk_token):
        found, hidden = run(text)
        # Of the last 12 tokens, at most 32 features each.
        found["token_embeddings"] = rounded(hidden[-12:, :: max(hidden.shape[1] // 32, 1)])
        found["embedding"] = rounded(hidden.mean(0))
        found["distance_from_unknown"] = rounded(torch.dist(hidden.mean(0), unknown))
        if sentence:
            found["sentence_embedding"] = rounded(sentence.encode(text))
        rows.append({"text": text} | found)
    pairs = [{"text": a, "text_pair": b} | run(a, b)[0] for a, b in PAIRS if is_classifier]
    return {"window": window, "texts": rows, "pairs": pairs}


@torch.inference_mode()
def main() -> None:
    recording = {"made_with": {n: version(n) for n in ("transformers", "sentence-transformers")}}
    for name, model in recipes().items():
        with tempfile.TemporaryDirectory() as folder:
            seeded.write_folder(Path(folder), model)
            is_clip = model["tokenizer"] == "clip"
            vocabulary = f"{folder}/tokenizer" if is_clip else model["tokenizer"]
            recording[name] = model | answers(folder, vocabulary)
    recording |= {name: {"source": repo} | answers(repo, repo) for name, repo in REAL.items()}
    lines = (f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in recording.items())
    seeded.RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
