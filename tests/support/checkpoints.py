"""Tiny Hugging Face folders of each family, with seeded weights and a tokenizer of bytes.

scripts/record_models.py writes these same folders, and records what Transformers makes of them.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.seeded import write_json, write_weights

RECORDING = Path(__file__).parents[1] / "fixtures/transformers_models.json"
REAL_RECORDING = RECORDING.with_name("transformers_real_models.json")
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
SIZE = len(SPECIAL) + 256
# The last passes one chunk of a prefill, and every sliding window.
PROMPTS = [np.random.RandomState(n).randint(3, SIZE, n).tolist() for n in (3, 20, 1, 9, 530)]
# Tiny models fall into loops, which a penalty breaks.
PENALTIES = [1.0, 3.0, 3.0, 1.0, 3.0]
# More than the cache has room for at first.
NEW_TOKENS = 52
TEXTS = ["A very good film, and then some more.", "", "a <pad> b", "long " * 220]


@cache
def recorded():
    return json.loads(RECORDING.read_text("utf-8"))


def write_tokenizer(folder, frame="$A", **settings):
    pieces = [*SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    pair = f"{frame} {frame.replace('$A', '$B')}"
    tokenizer.post_processor = processors.TemplateProcessing(frame, pair, [("<s>", 0), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    own = {"tokenizer_class": "TokenizersBackend", "model_max_length": 1200} | SPECIAL | settings
    write_json(folder / "tokenizer_config.json", own)


def write_folder(folder, recipe, **changes):
    """`recipe` is a recorded one or its name. An adapter's base model goes in a folder inside."""
    recipe = recorded()[recipe] if isinstance(recipe, str) else recipe
    home = folder / "base" if "adapter" in recipe else folder
    write_json(home / "config.json", recipe["config"] | changes)
    write_weights(home / "model.safetensors", recipe["weights"])
    write_tokenizer(home, recipe["frame"])
    if "generation" in recipe:
        write_json(home / "generation_config.json", recipe["generation"])
    if "adapter" in recipe:
        config = recipe["adapter"] | {"base_model_name_or_path": str(home)}
        write_json(folder / "adapter_config.json", config)
        write_weights(folder / "adapter_model.safetensors", recipe["adapter_weights"])
    return folder
