"""The files that hold a vocabulary in a Hugging Face folder with no `tokenizer.json`."""

import json
import re
from pathlib import Path
from typing import Any

from tfexport.errors import InputError
from tfexport.sources import recipes
from tfexport.sources.files import read_bytes, read_json, read_text
from tfexport.tokenizer.pipeline import Pipeline


def read_vocabulary_files(folder: Path, settings: dict[str, Any]) -> Pipeline | None:
    """The tokenizer, if the class in `tokenizer_config.json` says what to do with the files."""
    kind = str(settings.get("tokenizer_class", "")).removesuffix("Fast").removesuffix("Tokenizer")
    words, merges = folder / "vocab.txt", folder / "merges.txt"
    # With no merges, every byte would quietly become a token.
    if merges.is_file() and not read_bytes(merges).strip():
        raise InputError(f"{merges} is empty. Save or download it again.")
    if kind in ("Bert", "DistilBert", "Electra") and words.is_file():
        found = recipes.bert(recipes.word_piece_model(_lines(words), "[UNK]"), lowercase=True)
    elif kind == "CLIP" and merges.is_file():
        found = recipes.clip(recipes.bpe_model(read_json(folder / "vocab.json"), _lines(merges)))
    elif kind in ("Llama", "Gemma", "T5") and (protos := sorted(folder.glob("*.model"))):
        return recipes.sentence_piece(read_bytes(protos[0]), str(protos[0]))
    else:
        return None
    return Pipeline.from_json(found.text, str(folder))


def _lines(path: Path) -> list[str]:
    # Entries may hold the other characters that `splitlines` and `rstrip` take for white space.
    lines = re.split("\r\n|\n|\r", read_text(path).rstrip("\r\n \t"))
    return [line.rstrip(" \t") for line in lines]


def write_vocabulary_files(folder: Path, pipeline: Pipeline) -> None:
    model = pipeline.config["model"]
    if model["type"] == "BPE":
        (folder / "vocab.json").write_text(json.dumps(pipeline.ids))
        name, lines = "merges.txt", [f"{left} {right}" for left, right in model["merges"]]
    else:
        name, lines = "vocab.txt", sorted(model["vocab"], key=model["vocab"].get)
    (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
