"""Hugging Face folders with seeded weights and real vocabularies.

scripts/record_encoders.py writes these same folders, and records what Transformers makes of them.
"""

import json
import re
import shutil
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from tests.support import vocabularies

RECORDING = Path(__file__).parents[1] / "fixtures/transformers_encoders.json"
START, END = "<|startoftext|>", "<|endoftext|>"


@cache
def recorded():
    return json.loads(RECORDING.read_text("utf-8"))


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_weights(file, shapes, dtype="float32"):
    """Each tensor is seeded by its name. NumPy never changes the stream of `RandomState`."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, shape)
        is_scale = re.search("norm|ln_", name.lower()) is not None and name.endswith("weight")
        weights[name] = (noise + is_scale).astype(dtype)
    save_file(weights, file, {"format": "pt"})


def write_clip_tokenizer(folder, padding):
    """As Stable Diffusion ships it."""
    vocabulary, merges = vocabularies.clip()
    write_json(folder / "vocab.json", vocabulary)
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    roles = {"bos_token": START, "eos_token": END, "unk_token": END, "pad_token": END}
    settings = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "do_lower_case": True}
    write_json(folder / "special_tokens_map.json", roles | {"pad_token": padding})
    write_json(folder / "tokenizer_config.json", settings | roles)


def write_folder(folder, model):
    """`model` is a recipe from the recording."""
    folder.mkdir(parents=True, exist_ok=True)
    home = folder
    if model["tokenizer"] == "clip":
        write_clip_tokenizer(folder / "tokenizer", model.get("padding", END))
        write_json(folder / "model_index.json", {"_class_name": "StableDiffusionPipeline"})
        home = folder / "text_encoder"
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(model["tokenizer"], name), folder / name)
        # This one borrows RoBERTa's vocabulary, and so must name RoBERTa's class.
        if model["config"]["model_type"] == "xlm-roberta":
            write_json(folder / name, {"tokenizer_class": "RobertaTokenizer"})
    write_json(home / "config.json", model["config"])
    for name, content in model.get("files", {}).items():
        write_json(folder / name, content)
    for name, shapes in model["weights"].items():
        write_weights(home / name, shapes, "float16" if "fp16" in name else "float32")
    return folder
