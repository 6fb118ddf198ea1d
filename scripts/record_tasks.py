"""Records entities, answers, masks, rankings and embeddings, so that the tests need no PyTorch.

Needs `pip install torch sentence-transformers`. Run it from the project's folder:
python -m scripts.record_tasks
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from scripts.record_encoders import MINILM, SENTENCE_FILES, SMALL, rounded
from tests.support import seeded
from tests.support import task_cases as cases

ROBERTA = "FacebookAI/roberta-base"
TAGS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "I-LOC", "NOUN"]))}
BERT = SMALL | {"vocab_size": 30522}
BYTES = SMALL | {"vocab_size": 50265, "pad_token_id": 1}
FAMILIES = {
    "Bert": (MINILM, BERT),
    "DistilBert": (MINILM, {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}),
    "Roberta": (ROBERTA, BYTES | {"type_vocab_size": 1, "hidden_act": "relu"}),
    "XLMRoberta": (ROBERTA, BYTES | {"type_vocab_size": 1, "tie_word_embeddings": False}),
    "MPNet": (ROBERTA, BYTES),
    "ModernBert": (ROBERTA, BYTES | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}),
}
# The tiny models' window, and how much of it two windows share.
WINDOW, OVERLAP = 32, 5


def recipe(name: str, tokenizer: str, settings: dict[str, Any], **files: Any) -> dict[str, Any]:
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**settings))
    shapes = {key: [*value.shape] for key, value in model.named_parameters()}
    config = settings | {"model_type": model.config.model_type, "architectures": [name]}
    own = {"tokenizer_class": "RobertaTokenizer" if tokenizer == ROBERTA else "BertTokenizer"}
    if name.startswith("ModernBert"):
        own |= {"pad_token": "<pad>", "mask_token": "<mask>"}
    own |= {"model_max_length": WINDOW, "add_prefix_space": name.startswith("Roberta")}
    return {
        "tokenizer": tokenizer,
        "config": config,
        "weights": {"model.safetensors": shapes},
        "files": {"tokenizer_config.json": own} | files,
    }


def entities(place: str, texts: list[str], overlap: int) -> dict[str, Any]:
    pipeline, found = transformers.pipeline("token-classification", place), {}
    for how in ("simple", "first"):
        rows = (pipeline(text, aggregation_strategy=how, stride=overlap) for text in texts)
        found[how] = [
            [[x["entity_group"], x["start"], x["end"], rounded(x["score"])] for x in row]
            for row in rows
        ]
    return {"texts": texts, "overlap": overlap} | found


def answers(place: str, pairs: list[tuple[str, str]], overlap: int) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    model, found = transformers.AutoModelForQuestionAnswering.from_pretrained(place), []
    for question, context in pairs:
        windows = tokenizer(
            question, context, truncation="only_second", stride=overlap,
            return_overflowing_tokens=True, return_offsets_mapping=True,
        )  # fmt: skip
        spans, nulls = [], []
        for number, offsets in enumerate(windows["offset_mapping"]):
            names = set(tokenizer.model_input_names) & {"input_ids", "token_type_ids"}
            output = model(**{name: torch.tensor([windows[name][number]]) for name in names})
            own = [0, *(i for i, part in enumerate(windows.sequence_ids(number)) if part == 1)]
            start, end = output.start_logits[0, own], output.end_logits[0, own]
            logits, chances = start[:, None] + end, start.softmax(0)[:, None] * end.softmax(0)
            nulls.append((float(logits[0, 0]), [0, 0, rounded(chances[0, 0])]))
            # A span starts in the context, and has from 1 to 30 tokens.
            is_valid = torch.ones_like(logits).triu().tril(29).bool()
            is_valid[0] = False
            i, j = divmod(int(logits.masked_fill(~is_valid, -torch.inf).argmax()), len(own))
            span = [offsets[own[i]][0], offsets[own[j]][1], rounded(chances[i, j])]
            spans.append((float(logits[i, j]), span))
        best = {"never": max(spans)[1], "allow": max(*spans, min(nulls))[1]}
        found.append({"question": question, "context": context, "first_window": spans[0][1]} | best)
    return {"answers": found, "overlap": overlap}


def masks(place: str, texts: list[str]) -> dict[str, Any]:
    pipeline, found = transformers.pipeline("fill-mask", place), []
    for text in (text.format(pipeline.tokenizer.mask_token) for text in texts):
        rows = pipeline(text, tokenizer_kwargs={"truncation": True})
        rows = rows if isinstance(rows[0], list) else [rows]
        ids = [[x["token"] for x in row] for row in rows]
        found.append(
            {
                "text": text,
                "top_ids": ids,
                "pieces": [pipeline.tokenizer.convert_ids_to_tokens(row) for row in ids],
                "probabilities": rounded([[x["score"] for x in row] for row in rows]),
            }
        )
    return {"masks": found}


def ranking(place: str) -> dict[str, Any]:
    ranked = CrossEncoder(place).rank(cases.QUERY, [*cases.SENTENCES[:-1], cases.DOCUMENT])
    return {"ranking": [[row["corpus_id"], rounded(row["score"])] for row in ranked]}


def embeddings(place: str) -> dict[str, Any]:
    model = SentenceTransformer(place, device="cpu")
    texts = [*cases.SENTENCES, "ΟΔΟΣ İ A <mask> [SEP] B", cases.DOCUMENT]
    names = [None, *(name for name, prompt in model.prompts.items() if prompt)]
    # One at a time, since left padding moves a row's positions.
    found = [[name, rounded(model.encode(texts, name, batch_size=1))] for name in names]
    short = rounded(model.encode(texts[0], truncate_dim=4))
    return {"texts": texts, "embeddings": found, "truncated_to_4": short}


def sentence_recipes() -> dict[str, dict[str, Any]]:
    def files(modules: int, pooling: dict[str, Any], lower: bool, **own: Any) -> dict[str, Any]:
        normalize = {
            "idx": 2,
            "name": "2",
            "path": "",
            "type": "sentence_transformers.models.Normalize",
        }
        return {
            "modules.json": [*SENTENCE_FILES["modules.json"][:2], normalize][:modules],
            "sentence_bert_config.json": {"max_seq_length": WINDOW, "do_lower_case": lower},
            "1_Pooling/config.json": {"word_embedding_dimension": 32} | pooling,
            "config_sentence_transformers.json": own,
        }

    prompts = {"prompts": {"query": "Find THIS: ", "passage": "passage"}}
    unpooled = SENTENCE_FILES["1_Pooling/config.json"] | {"include_prompt": False}
    qwen = BYTES | {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True}
    first, last = {"pooling_mode": "cls"}, {"pooling_mode": "lasttoken"}
    default = prompts | {"default_prompt_name": "query"}
    settings = {
        "like_bge": ("BertModel", MINILM, BERT, files(3, first, True, **prompts)),
        "unpooled_prompt": ("BertModel", MINILM, BERT, files(2, unpooled, False, **default)),
        "lower_case": (
            "MPNetModel",
            ROBERTA,
            BYTES,
            files(3, unpooled, True, truncate_dim=20, **prompts),
        ),
        "like_qwen3": ("Qwen3ForCausalLM", ROBERTA, qwen, files(3, last, False, **prompts)),
    }
    return {name: recipe(*given[:3], **given[3]) for name, given in settings.items()}


@torch.no_grad()
def main() -> None:
    recording: dict[str, Any] = {
        "made_with": {name: version(name) for name in ("transformers", "sentence-transformers")}
    }

    def record(name: str, made: dict[str, Any], recorder: Any, *arguments: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            recording[name] = made | recorder(
                str(seeded.write_folder(Path(folder), made)), *arguments
            )

    long = "{0} " + cases.DOCUMENT
    for family, (tokenizer, settings) in FAMILIES.items():
        pairs = [*cases.QUESTIONS, ("Who?", cases.DOCUMENT[:300])]
        # With one token to choose from, no answer is often the best.
        pairs += [(word, word) for word in ["a", "is", "the", "of", "and", "to", "in", "it"]]
        for head, more, *how in (
            (
                "TokenClassification",
                TAGS,
                entities,
                [*cases.SENTENCES, cases.DOCUMENT[:400]],
                OVERLAP,
            ),
            ("QuestionAnswering", {}, answers, pairs, OVERLAP),
            ("MaskedLM", {}, masks, [*cases.MASKED, long[:300]]),
        ):
            record(name := f"{family}For{head}", recipe(name, tokenizer, settings | more), *how)
    for name, made in sentence_recipes().items():
        record(name, made, embeddings)
    reranker = recipe("BertForSequenceClassification", MINILM, BERT | {"num_labels": 1})
    record("reranker", reranker, ranking)

    recording[cases.NER] = entities(cases.NER, [*cases.SENTENCES, cases.DOCUMENT], 128)
    recording[cases.SQUAD] = answers(cases.SQUAD, cases.QUESTIONS + cases.LONG_QUESTIONS, 128)
    recording[cases.MASKED_LM] = masks(cases.MASKED_LM, [*cases.MASKED, long])
    recording[cases.RERANKER] = ranking(cases.RERANKER)
    recording |= {repo: embeddings(repo) for repo in cases.EMBEDDERS}
    lines = (f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in recording.items())
    cases.RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
