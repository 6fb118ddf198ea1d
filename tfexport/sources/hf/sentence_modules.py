"""Reads what a sentence-transformers folder does with its model's hidden states.

Each function raises `UnsupportedError` for what it cannot follow. Its reason is a clause, and it
has no fix: `heads.py` names the head and adds one.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tfexport.errors import InputError, UnsupportedError
from tfexport.files import read_json
from tfexport.format.options import check_count
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.tuned.spec import Activation
from tfexport.models.tuned.weights import (
    Dense,
    Pooling,
    SentenceHead,
    SentenceLayer,
    SentenceSettings,
)
from tfexport.sources.hf.sentence_folder import (
    MODEL_CONFIG,
    TOKENIZER_ARGUMENTS,
    modules_of,
    tokenizer_arguments,
    transformer_config,
    transformer_folder,
)

Name = TypeVar("Name", bound=str)

# The flags of the poolings, in the order in which sentence-transformers concatenates them.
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
    "SiLU": "silu",
}
# The activations that a `CrossEncoder` may apply to its logit.
_RERANK_ACTIVATIONS = {"Identity": "linear", "Sigmoid": "sigmoid", "Tanh": "tanh"}
# These settings name the feature that a module reads, and the one that it writes.
_FEATURE_SETTINGS = ("module_input_name", "module_output_name")
# For each file, the settings that are followed or that change no answer. Any other must be off.
_MODEL_SETTINGS = (
    *("__version__", "model_type", "prompts", "default_prompt_name", "similarity_fn_name"),
    *("truncate_dim", "activation_fn", "keep_in_fp32_modules"),
)
_TRANSFORMER_SETTINGS = (
    *("max_seq_length", "do_lower_case", "tokenizer_args", "processor_kwargs", "unpad_inputs"),
    *("transformer_task", "modality_config", "module_output_name", "backend"),
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
)
# These arguments say how the model is loaded, and not what it computes.
_LOADING_ARGUMENTS = ("trust_remote_code", "torch_dtype", "dtype", "attn_implementation")
_MODULE_SETTINGS = {
    "Pooling": (
        *("word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt"),
        *_POOLINGS,
    ),
    "Dense": ("in_features", "out_features", "bias", "activation_function", *_FEATURE_SETTINGS),
    "LayerNorm": ("dimension",),
    "Dropout": ("dropout",),
    "Normalize": _FEATURE_SETTINGS,
}
# This is PyTorch's default, which the LayerNorm module gives no way to change.
_LAYER_NORM_EPSILON = 1e-5


def is_cross_encoder(root: Path, config: Mapping[str, Any]) -> bool:
    """Tells whether `CrossEncoder` saved this folder, whose `config.json` holds `config`."""
    is_marked = (
        "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    )
    return is_marked or read_json(root / MODEL_CONFIG).get("model_type") == "CrossEncoder"


def rerank_activation(root: Path, config: Mapping[str, Any]) -> str:
    """Returns what `CrossEncoder.predict` does to the logit, from the places that have held it."""
    saved = read_json(root / MODEL_CONFIG)
    named = (
        saved.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    return _torch_activation(named, _RERANK_ACTIVATIONS)


def read_sentence_head(root: Path, width: int) -> SentenceHead | None:
    """Returns the modules after the Transformer, whose hidden states are `[tokens, width]`."""
    if not (modules := modules_of(root)):
        return None
    kinds = [module.kind for module in modules]
    model_type = read_json(root / MODEL_CONFIG).get("model_type", "SentenceTransformer")
    if (model_type, kinds) == ("CrossEncoder", ["Transformer"]):
        _require_plain_cross_encoder(root)
        return None
    if model_type != "SentenceTransformer":
        raise UnsupportedError(f"it is a {model_type} with the modules {', '.join(kinds)}")
    after_pooling = _MODULE_SETTINGS.keys() - {"Pooling"}
    if kinds[:2] != ["Transformer", "Pooling"] or not after_pooling.issuperset(kinds[2:]):
        raise UnsupportedError(f"its modules are {', '.join(kinds)}")
    _require_plain_transformer(root, "feature-extraction")

    pooling = _module_config("Pooling", root / modules[1].path)
    poolings = _poolings(pooling)
    layers: list[SentenceLayer] = []
    width *= len(poolings)
    for module in modules[2:]:
        if layer := _layer(module.kind, root / module.path, width):
            layers.append(layer)
        if isinstance(layer, Dense):
            width = layer.linear.kernel.shape[0]
    normalize = layers[-1:] == ["normalize"]
    if normalize:
        layers.pop()
    return SentenceHead(poolings, tuple(layers), normalize, _settings(root, pooling))


def _require_known(settings: Mapping[str, Any], known: Collection[str], place: str) -> None:
    for name, value in settings.items():
        if value and name not in known:
            raise UnsupportedError(f"{place} sets {name}")


def _require_plain_transformer(root: Path, task: str) -> None:
    """Refuses a first module that reads a text, or runs its model, in a way of its own."""
    folder = transformer_folder(root)
    config = transformer_config(folder)
    _require_known(read_json(root / MODEL_CONFIG), _MODEL_SETTINGS, MODEL_CONFIG)
    _require_known(config, _TRANSFORMER_SETTINGS, "its Transformer")
    if unknown := tokenizer_arguments(folder).keys() - TOKENIZER_ARGUMENTS:
        raise UnsupportedError(f"it gives its tokenizer the argument {unknown.pop()}")
    for setting in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        if unknown := set(config.get(setting) or ()) - set(_LOADING_ARGUMENTS):
            raise UnsupportedError(f"its Transformer sets {unknown.pop()} in {setting}")
    if config.get("transformer_task", task) != task:
        raise UnsupportedError(f"its transformer_task is {config['transformer_task']}")
    modalities = config.get("modality_config") or {}
    output = (modalities.get("text") or {}).get("method_output_name", "logits")
    if "message" in modalities or output not in ("last_hidden_state", "logits"):
        raise UnsupportedError("its Transformer sets modality_config")


def _require_plain_cross_encoder(root: Path) -> None:
    _require_plain_transformer(root, "sequence-classification")
    if read_json(root / MODEL_CONFIG).get("default_prompt_name"):
        raise UnsupportedError("it is a CrossEncoder with a default prompt")
    if transformer_config(transformer_folder(root)).get("do_lower_case"):
        raise UnsupportedError("it is a CrossEncoder that sets do_lower_case")


def _settings(root: Path, pooling: Mapping[str, Any]) -> SentenceSettings:
    file = root / MODEL_CONFIG
    saved = read_json(file)
    named = saved.get("prompts") or {}
    default = saved.get("default_prompt_name")
    if not isinstance(named, dict) or not all(isinstance(x or "", str) for x in named.values()):
        raise InputError(f"The prompts in {file} are not names with texts. Correct them.")
    # sentence-transformers has these two for every model.
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in named.items()}
    if default is not None and default not in prompts:
        raise InputError(f"{file} has no prompt {default!r} for its default_prompt_name. Add it.")
    if (dimensions := saved.get("truncate_dim")) is not None:
        check_count(f"truncate_dim in {file}", dimensions)
    lower_case = bool(transformer_config(transformer_folder(root)).get("do_lower_case"))
    pools_prompt = bool(pooling.get("include_prompt", True))
    return SentenceSettings(prompts, default, pools_prompt, lower_case, dimensions)


def _module_config(kind: str, folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    # Normalize has had no file, and some folders give it the path of the model itself.
    if kind == "Normalize":
        config = {name: config[name] for name in _FEATURE_SETTINGS if name in config}
    elif not config:
        raise UnsupportedError(f"{folder.name}/config.json is missing")
    _require_known(config, _MODULE_SETTINGS[kind], folder.name)
    features = {config.get(name) for name in _FEATURE_SETTINGS}
    if others := features - {None, "sentence_embedding"}:
        raise UnsupportedError(f"{folder.name} works on {others.pop()}")
    return config


def _poolings(config: Mapping[str, Any]) -> tuple[Pooling, ...]:
    # Newer versions write names where older ones wrote flags.
    flagged = [kind for flag, kind in _POOLINGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    poolings: Any = (named,) if isinstance(named, str) else tuple(named)
    if any(kind not in _POOLINGS.values() for kind in poolings):
        raise UnsupportedError(f"its pooling is {named!r}")
    return poolings


def _layer(kind: str, folder: Path, width: int) -> SentenceLayer | None:
    """Reads a module that takes `[rows, width]`. Dropout does nothing, and gives None."""
    config = _module_config(kind, folder)
    checkpoint = Checkpoint(lambda: folder)
    layer: SentenceLayer
    if kind == "Dense":
        named = config.get("activation_function") or "torch.nn.Tanh"
        linear = checkpoint.linear("linear", None, width, bias=bool(checkpoint.get("linear.bias")))
        layer = Dense(linear, _torch_activation(named, _ACTIVATIONS))
    elif kind == "LayerNorm":
        layer = checkpoint.norm("norm", "layer", _LAYER_NORM_EPSILON, width, bias=True)
    else:
        return "normalize" if kind == "Normalize" else None
    if unused := checkpoint.unused():
        raise UnsupportedError(f"{folder.name} has the unknown tensor {unused[0]}")
    return layer


def _torch_activation(named: object, known: Mapping[str, Name]) -> Name:
    """Returns our name for the PyTorch class `named`, such as `torch.nn.Tanh`."""
    package, _, name = str(named).rpartition(".")
    if not package.startswith("torch.") or name not in known:
        raise UnsupportedError(f"it has the activation {named}")
    return known[name]
