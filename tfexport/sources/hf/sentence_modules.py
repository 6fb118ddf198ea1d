"""Reads what a sentence-transformers folder does with its model's hidden states.

Each function raises `UnsupportedError` for what it cannot follow. Its reason is a clause, and it
has no fix: `heads.py` names the head and adds one.
"""

from collections.abc import Collection, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from tfexport.errors import InputError, UnsupportedError
from tfexport.files import read_json
from tfexport.format.options import check_count
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.tuned.spec import Activation
from tfexport.models.tuned.weights import (
    Classifier,
    Dense,
    PairPrompt,
    Pooling,
    SentenceHead,
    SentenceLayer,
    SentenceSettings,
    SparseHead,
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
    "SpladePooling": (
        *("pooling_strategy", "activation_function", "chunk_size"),
        *("word_embedding_dimension", "embedding_dimension"),
    ),
    "LogitScore": ("true_token_id", "false_token_id", "module_input_name"),
}
_AFTER_POOLING = {"Dense", "LayerNorm", "Dropout", "Normalize"}
_SPLADE_LOGS = {"relu": 1, "log1p_relu": 2}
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
    if kinds[:2] != ["Transformer", "Pooling"] or not _AFTER_POOLING.issuperset(kinds[2:]):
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


def is_sparse_encoder(root: Path) -> bool:
    """Tells whether `SparseEncoder` saved this folder."""
    return read_json(root / MODEL_CONFIG).get("model_type") == "SparseEncoder"


def read_sparse_head(root: Path) -> SparseHead:
    """Returns the pooling of a `SparseEncoder`, which must be SPLADE."""
    modules = modules_of(root)
    kinds = [module.kind for module in modules]
    if kinds not in (["Transformer", "SpladePooling"], ["MLMTransformer", "SpladePooling"]):
        raise UnsupportedError(f"its modules are {', '.join(kinds)}")
    _require_plain_transformer(root, "fill-mask")
    config = _module_config("SpladePooling", root / modules[1].path)
    pooling = config.get("pooling_strategy", "max")
    activation = config.get("activation_function", "relu")
    if pooling not in ("max", "sum") or activation not in _SPLADE_LOGS:
        raise UnsupportedError(f"it pools by {pooling} after {activation}")
    settings = _settings(root, {})
    if settings.lower_case or settings.truncate_dim:
        raise UnsupportedError("it sets do_lower_case or truncate_dim")
    return SparseHead(pooling, _SPLADE_LOGS[activation], settings)


def is_generative_reranker(root: Path) -> bool:
    """Tells whether this is a `CrossEncoder` that scores by a language model's next token."""
    return [module.kind for module in modules_of(root)] == ["Transformer", "LogitScore"]


def read_generative_reranker(root: Path, config: Mapping[str, Any], tokenizer: Any) -> Classifier:
    """Returns the head of a reranker such as Qwen3-Reranker. `tokenizer` is Transformers'."""
    _require_plain_transformer(root, "text-generation", takes_messages=True)
    score = _module_config("LogitScore", root / modules_of(root)[1].path)
    ids = tuple(score[x] for x in ("true_token_id", "false_token_id") if score.get(x) is not None)
    settings = _settings(root, {})
    modalities = transformer_config(transformer_folder(root)).get("modality_config") or {}
    if "message" not in modalities or settings.lower_case or tokenizer.truncation_side != "right":
        raise UnsupportedError("it does not read a pair through its chat template alone")
    is_flat = modalities["message"].get("format") == "flat"

    def rendered(query: str, document: str) -> str:
        turns = [("query", query), ("document", document)]
        if settings.default_prompt:
            turns.insert(0, ("system", settings.default_prompt))
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        return tokenizer.apply_chat_template(messages, tokenize=False)

    # With their spaces and capitals, these show a template that changes a text.
    query, document = " \ue000Query\n ", " \ue000Document\n "
    before, _, rest = rendered(query, document).partition(query)
    between, _, after = rest.partition(document)
    for pair in ((query, document), ("", ""), ("a", "b " * 4096)):
        if rendered(*pair) != before + pair[0] + between + pair[1] + after:
            raise UnsupportedError("its chat template does more than put texts round a pair")
    # sentence-transformers finds the closing ids as what these two pairs end in alike.
    first, second = (
        tokenizer.encode(rendered(text, text), add_special_tokens=False)[::-1]
        for text in ("0", "1 2 3 4")
    )
    closing = [a for a, _ in takewhile(lambda x: x[0] == x[1], zip(first, second, strict=False))]
    return Classifier(
        layers=(),
        labels=("LABEL_0",),
        activation="sigmoid",
        pooling="lasttoken",
        rerank_activation=rerank_activation(root, config),
        verdict_ids=ids,
        pair_prompt=PairPrompt((before, between, after), tuple(closing[::-1])),
    )


def _require_known(settings: Mapping[str, Any], known: Collection[str], place: str) -> None:
    for name, value in settings.items():
        if value and name not in known:
            raise UnsupportedError(f"{place} sets {name}")


def _require_plain_transformer(root: Path, task: str, takes_messages: bool = False) -> None:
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
    if ("message" in modalities and not takes_messages) or output not in (
        "last_hidden_state",
        "logits",
    ):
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
    if others := features - {
        None,
        "causal_logits" if kind == "LogitScore" else "sentence_embedding",
    }:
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
