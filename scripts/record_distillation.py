"""Records TRL's GOLD groups and Transformers' log-probabilities for the tests.

Needs `pip install torch trl`. GPT-2's tokenizer is the student, and SmolLM2 the teacher.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.gold.gold_trainer import ULDLoss, build_teacher_inputs_from_texts

STUDENT, TEACHER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    ["When did the ferry first sail?", "In 1874, from Ålesund 🚢.", "And last?", "On 12/31/2019."],
    ["Write fibonacci.", "def fibonacci(n):\n    return n if n < 2 else 東京"],
]
TOP_K = 4


def groups(reply: str, tokenizers: list[Any]) -> list[list[list[int]]]:
    """Of the reply's tokens and the end token after them, on each side."""
    offsets = []
    for tokenizer in tokenizers:
        tokenizer.pad_token = tokenizer.eos_token
        _, labels, _, spans = build_teacher_inputs_from_texts(tokenizer, ["Q\n"], [reply])
        offsets.append(spans[0][labels[0] != -100].tolist())
    return list(ULDLoss._align_by_byte_offsets(*offsets))


def main() -> None:
    tokenizers = [AutoTokenizer.from_pretrained(name) for name in (STUDENT, TEACHER)]
    model = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32).eval()
    cases = []
    for turns in CHATS:
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)
        ]
        ids = tokenizers[1].apply_chat_template(messages, return_dict=False)
        with torch.inference_mode():
            table = model(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1)
        best = table.topk(TOP_K)
        cases.append(
            {
                "messages": messages,
                "teacher_ids": ids,
                "groups": [groups(reply, tokenizers) for reply in turns[1::2]],
                "logprobs": table[range(len(table)), ids[1:]].round(decimals=5).tolist(),
                "top_ids": best.indices.tolist(),
                "top_logprobs": best.values.round(decimals=5).tolist(),
            }
        )
    file = Path(__file__).resolve().parents[1] / "tests/fixtures/distillation.json"
    file.write_text(json.dumps(cases, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
