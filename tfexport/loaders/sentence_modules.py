"""Reads what a sentence-transformers folder does with its model's hidden states."""

import json
from pathlib import Path
from typing import Any

from tfexport.checkpoints.checkpoint import Checkpoint
from tfexport.errors import InputError, UnsupportedError
from tfexport.files import read_json, read_text
from tfexport.modeling.spec import Activation
from tfexport.modeling.weights import Dense, Pooling, SentenceHead, SentenceSettings
from tfexport.options import check_count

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
_SCORES = {"Identity": "linear", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_MODEL_CONFIG = "config_sentence_transformers.json"
_UNFOLLOWED = (
    *("processing_kwargs", "query_expansion", "tokenizer_args", "processor_kwargs"),
    *("config_args", "config_kwargs"),
)
_HARMLESS = {"padding_side", "trust_remote_code"}


def _transformer_config(folder: Path) -> dict[str, Any]:
    """Early versions named this file after the model's family."""
    files = folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))
    return next(filter(None, map(read_json, files)), {})


def sentence_window(folder: Path) -> int | None:
    return _transformer_config(folder).get("max_seq_length")


def _changed_setting(folder: Path) -> str | None:
    """The name of one that makes the first module read a text in a way of its own."""
    config = _transformer_config(folder)
    if "message" in (config.get("modality_config") or ()):
        return "modality_config"
    return next((name for name in _UNFOLLOWED if set(config.get(name) or ()) - _HARMLESS), None)


def rerank_activation(folder: Path, config: dict[str, Any]) -> str | None:
    """From the places where `CrossEncoder` has kept it, or None if `rerank` would differ."""
    saved = read_json(folder / _MODEL_CONFIG)
    named = (
        saved.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    changes_text = _changed_setting(folder) or _transformer_config(folder).get("do_lower_case")
    if changes_text or saved.get("default_prompt_name") or len(_modules(folder)) > 1:
        return None
    return _SCORES.get(str(named or "Sigmoid").rpartition(".")[2])


def _settings(folder: Path, pooling: Path) -> SentenceSettings:
    saved = read_json(file := folder / _MODEL_CONFIG)
    given, default = saved.get("prompts") or {}, saved.get("default_prompt_name")
    if not isinstance(given, dict) or not all(isinstance(x or "", str) for x in given.values()):
        raise InputError(f"The prompts in {file} are not names with texts. Correct them.")
    # sentence-transformers has these two for every model.
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in given.items()}
    if default is not None and default not in prompts:
        raise InputError(f"{file} has no prompt {default!r} for its default_prompt_name. Add it.")
    if (dimensions := saved.get("truncate_dim")) is not None:
        check_count(f"truncate_dim in {file}", dimensions)
    lower_case = bool(_transformer_config(folder).get("do_lower_case"))
    pools_prompt = bool(_config(pooling).get("include_prompt", True))
    return SentenceSettings(prompts, default, pools_prompt, lower_case, dimensions)


def read_sentence_head(folder: Path, width: int) -> SentenceHead | None:
    """Raises `UnsupportedError`, with the reason alone, for a folder that does more than we can."""
    kinds = [kind for kind, _ in _modules(folder)]
    model_type = read_json(folder / _MODEL_CONFIG).get("model_type", "SentenceTransformer")
    if not kinds or (kinds, model_type) == (["Transformer"], "CrossEncoder"):
        return None
    if model_type != "SentenceTransformer":
        raise UnsupportedError(f"it is a {model_type} with the modules {', '.join(kinds)}")
    modules, normalize = _modules(folder), kinds[-1] == "Normalize"
    dense = modules[2 : -1 if normalize else None]
    if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind, _ in dense):
        raise UnsupportedError(f"its modules are {', '.join(kinds)}")
    if setting := _changed_setting(folder):
        raise UnsupportedError(f"it sets {setting}")

    for _, path in modules[2:]:
        ports = map(
            read_json(path / "config.json").get, ("module_input_name", "module_output_name")
        )
        if others := set(ports) - {None, "sentence_embedding"}:
            raise UnsupportedError(f"{path.name} works on {others.pop()}")
    poolings = _poolings(modules[1][1])
    layers, width = [], width * len(poolings)
    for _, path in dense:
        layers.append(_dense(path, width))
        width = layers[-1].linear.kernel.shape[0]
    return SentenceHead(poolings, tuple(layers), normalize, _settings(folder, modules[1][1]))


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
