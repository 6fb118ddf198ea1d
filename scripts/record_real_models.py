"""Records what Transformers gives with the real weights of T5, BART and SmolLM2.

Needs `pip install torch sentence-transformers`. Run it from the project's folder:
python -m scripts.record_real_models
"""

import json
from importlib.metadata import version
from typing import Any

import torch
import transformers

from scripts.record_encoders import rounded
from tests.support.checkpoints import REAL_RECORDING

NEW_TOKENS = 12
SENTENCES = [
    "The ferry leaves at seven, unless the fog is too thick.",
    "Où est la gare la plus proche ?",
    "Prices rose by 3.4% in 2019, and fell by 1,200 points the year after.",
    "def add(a, b):\n    return a + b",
    "She said: “Don't wait for me!” 🤦",
    "東京 is the capital of Japan.",
    "A",
    "Bees carry pollen from flower to flower, and so most orchards depend on them.",
    "THE COUNCIL HAS CLOSED THE OLD BRIDGE FOR REPAIRS",
    "The storm cut power to the valley. Crews worked all night, and schools stayed shut. " * 6,
]
TASKS = ["", "summarize: ", "translate English to German: ", "translate English to French: "]
PROMPTS = [task + sentence for task in (*TASKS, "cola sentence: ") for sentence in SENTENCES]
PAIRS = [(sentence, "This is about travel.") for sentence in SENTENCES]
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Copy this: {SENTENCES[5]}"},
        {"role": "assistant", "content": SENTENCES[5]},
        {"role": "user", "content": f"Copy this: {SENTENCES[4]} {SENTENCES[5]} {SENTENCES[7]}"},
    ],
]


def continuations(repo: str) -> list[dict[str, Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(repo, dtype=torch.float32)
    # Plain greedy search: these are the defaults that an export says it does not apply.
    model.generation_config.update(
        num_beams=1, no_repeat_ngram_size=0, min_length=0, forced_eos_token_id=None
    )
    found = []
    for prompt in PROMPTS:
        made = model.generate(
            **tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=NEW_TOKENS, output_scores=True, return_dict_in_generate=True,
        )  # fmt: skip
        best = torch.cat(made.scores).topk(2).values
        # The ids are kept up to the first step at which rounding could choose another.
        settled = int((best[:, 0] - best[:, 1] > 1e-3).cumprod(0).sum())
        ids = made.sequences[0, 1:].tolist()
        found.append({"prompt": prompt, "ids": ids[:settled], "tied": settled < len(ids)})
    return found


def replies(repo: str) -> list[dict[str, Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    found = []
    for messages in CHATS:
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        made = model.generate(
            **prompt, max_new_tokens=32, do_sample=False, output_logits=True,
            return_dict_in_generate=True,
        )  # fmt: skip
        size = prompt["input_ids"].shape[1]
        text = tokenizer.decode(made.sequences[0, size:], skip_special_tokens=True)
        best = rounded(torch.cat(made.logits).log_softmax(-1).max(-1).values)
        found.append({"messages": messages, "prompt_tokens": size, "text": text, "logprobs": best})
    return found


def classes(repo: str) -> list[dict[str, Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repo)
    found = []
    for text, pair in PAIRS:
        logits = model(**tokenizer(text, pair, return_tensors="pt")).logits[0]
        answer = {"logits": rounded(logits), "probabilities": rounded(logits.softmax(0))}
        found.append({"text": text, "text_pair": pair} | answer)
    return found


@torch.no_grad()
def main() -> None:
    recorders = {
        "google-t5/t5-small": continuations,
        "facebook/bart-large-cnn": continuations,
        "facebook/bart-large-mnli": classes,
        "HuggingFaceTB/SmolLM2-135M-Instruct": replies,
    }
    recording: dict[str, Any] = {"made_with": {"transformers": version("transformers")}}
    recording |= {repo: record(repo) for repo, record in recorders.items()}
    lines = (f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in recording.items())
    REAL_RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
