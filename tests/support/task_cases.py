"""The texts on which scripts/record_tasks.py records the task models."""

import json
from functools import cache
from pathlib import Path

RECORDING = Path(__file__).parents[1] / "fixtures/transformers_tasks.json"
NER = "dslim/bert-base-NER"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
MASKED_LM = "distilbert/distilbert-base-uncased"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDERS = "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"
# These two are exported, and have these names on the tests' server and in the manual.
SERVED = {EMBEDDERS[0]: "embedder", RERANKER: "reranker"}

SENTENCES = [
    "Ada Lovelace met Charles Babbage in London.",
    "🤦 Zoë Müller left São Paulo for 東京, and joined Électricité de France.",
    " Nguyễn  Văn An wrote to 한국어 speakers at UNESCO\tin Kraków-Płaszów.\n",
    "nothing here",
    "",
]
_FILLER = "The harbour was quiet, and the boats lay still in the morning fog. "
# About 700 tokens, with things to find on both sides of BERT's window.
DOCUMENT = f"{SENTENCES[0]} {_FILLER * 33}{SENTENCES[1]} {_FILLER * 12}The ferry to Oslo is red."
QUESTIONS = [
    ("Whom did Ada meet?", SENTENCES[0]),
    ("Which city did Zoë leave?", SENTENCES[1]),
    ("Where did she go? 🤦", SENTENCES[1]),
    ("Who wrote?", SENTENCES[2]),
]
LONG_QUESTIONS = [("What colour is the ferry to Oslo?", DOCUMENT), ("Whom did Ada meet?", DOCUMENT)]
MASKED = ["Paris is the {0} of France.", "🤦 Zoë {0} to 東京 by {0}, and ate a {0}.", "{0}"]
QUERY = "Where did Zoë go?"


@cache
def recorded():
    return json.loads(RECORDING.read_text("utf-8"))
