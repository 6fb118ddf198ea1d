"""Reads what a sentence-transformers folder does with its model's hidden states."""

import json
from pathlib import Path
from typing import Any

from tfexport.checkpoints.checkpoint import Checkpoint
from tfexport.errors import InputError, UnsupportedError
from tfexport.files import read_json, read_text
from tfexport.modeling.spec import Activation
from tfexport.modeling.weights import Dense, Pooling, SentenceHead

# In the order in which sentence-transformers joins them.
_POOLINGS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "linear",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
}


def sentence_window(folder: Path) -> int | None:
    return read_json(folder / "sentence_bert_config.json").get("max_seq_length")


def read_sentence_head(folder: Path, width: int) -> SentenceHead | None:
    """Raises `UnsupportedError`, with the reason alone, for a folder that does more than we can."""
    if not (modules := _modules(folder)):
        return None
    kinds = [kind for kind, _ in modules]
    normalize = kinds[-1] == "Normalize"
    dense = modules[2 : -1 if normalize else None]
    if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind, _ in dense):
        raise UnsupportedError(f"its modules are {', '.join(kinds)}")
    if read_json(folder / "sentence_bert_config.json").get("do_lower_case"):
        raise UnsupportedError("it lower-cases text before its tokenizer")
    prompts = read_json(folder / "config_sentence_transformers.json")
    if (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")):
        raise UnsupportedError("it puts a default prompt before each text")

    poolings = _poolings(modules[1][1])
    layers, width = [], width * len(poolings)
    for _, path in dense:
        layers.append(_dense(path, width))
        width = layers[-1].linear.kernel.shape[0]
    return SentenceHead(poolings, tuple(layers), normalize)


def _modules(folder: Path) -> list[tuple[str, Path]]:
    if not (file := folder / "modules.json").is_file():
        return []
    text = read_text(file)
    try:
        return [(m["type"].rpartition(".")[2], folder / m["path"]) for m in json.loads(text)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is not a list of modules. Save or download it again.") from error


def _config(path: Path) -> dict[str, Any]:
    if not (config := read_json(path / "config.json")):
        raise UnsupportedError(f"{path.name}/config.json is missing")
    return config


def _poolings(path: Path) -> tuple[Pooling, ...]:
    config = _config(path)
    # Newer versions write names where older ones wrote flags.
    flagged = [kind for flag, kind in _POOLINGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    poolings: Any = (named,) if isinstance(named, str) else tuple(named)
    if any(kind not in _POOLINGS.values() for kind in poolings):
        raise UnsupportedError(f"its pooling is {named!r}")
    return poolings


def _dense(path: Path, width: int) -> Dense:
    config, checkpoint = _config(path), Checkpoint(lambda: path)
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise UnsupportedError(f"{path.name} is more than a dense layer that tfexport covers")
    linear = checkpoint.linear("linear", None, width, bias=bool(checkpoint.get("linear.bias")))
    return Dense(linear, _ACTIVATIONS[activation])
