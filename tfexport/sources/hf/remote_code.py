"""Refuses a Hugging Face folder whose model or tokenizer is defined by code of its own.

tfexport never runs such code, and Transformers' class of the same `model_type` may compute
something else: bidirectional attention, say, or a projection after the last layer.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from tfexport.errors import UnsupportedError
from tfexport.sources.hf.sentence_folder import MODULES_FILE, modules_of

# These families came with their own code, and Transformers has since taken that very code in.
# For each `model_type`, these are the endings of its `configuration_…` and `modeling_…` modules.
_ADOPTED_MODULES = {
    "phi3": ("_phi3",),
    "phimoe": ("_phimoe",),
    "phi": ("_phi",),
    "falcon": ("_falcon",),
    "stablelm": ("_stablelm",),
    "deepseek_v2": ("_deepseek",),
    "deepseek_v3": ("_deepseek",),
    "exaone4": ("_exaone4",),
    "eurobert": ("_eurobert",),
    "nomic_bert": ("_hf_nomic_bert",),
    "gte": ("", "_gte"),
}


def require_stock_model(config: Mapping[str, Any], root: Path, name: str) -> None:
    """Refuses a model that the code of its folder `root` defines.

    `config` is the content of `config.json`, and `name` is the source's, for the message.
    """
    classes = _classes(config.get("auto_map"))
    classes.pop("AutoTokenizer", None)
    for reference in classes.values():
        if not _is_adopted(reference, config):
            _refuse(name, f"auto_map in config.json names {reference}")
    for module in modules_of(root):
        if not module.is_stock:
            _refuse(name, f"{MODULES_FILE} names {module.type}")


def require_stock_tokenizer(
    tokenizer_config: Mapping[str, Any], config: Mapping[str, Any], name: str
) -> None:
    """Refuses a tokenizer for which either config names code of the folder's own."""
    if reference := _classes(tokenizer_config.get("auto_map")).get("AutoTokenizer"):
        _refuse(name, f"auto_map in tokenizer_config.json names {reference}")
    reference = _classes(config.get("auto_map")).get("AutoTokenizer")
    # Phi-4's entry is the name of a repository, which Transformers never reads.
    if reference and config.get("model_type") != "phi3":
        _refuse(name, f"auto_map in config.json names {reference}")


def _classes(auto_map: Any) -> dict[str, str]:
    """Returns the class for each Auto class. A tokenizer's entry lists a slow and a fast one."""
    if not isinstance(auto_map, dict):
        auto_map = {"AutoTokenizer": auto_map}
    classes = {}
    for auto_class, entry in auto_map.items():
        names = entry if isinstance(entry, list) else [entry]
        for name in filter(None, names):
            classes[auto_class] = str(name)
    return classes


def has_adopted_code(config: Mapping[str, Any]) -> bool:
    """Tells whether the config names code that Transformers has, though under other names."""
    classes = _classes(config.get("auto_map")).values()
    return bool(classes) and all(_is_adopted(reference, config) for reference in classes)


def _is_adopted(reference: str, config: Mapping[str, Any]) -> bool:
    """Tells whether Transformers now has `reference`: `module.Class`, maybe after `org/model--`."""
    module, _, _ = reference.rpartition("--")[2].rpartition(".")
    endings = _ADOPTED_MODULES.get(str(config.get("model_type")), ())
    return any(module in (f"configuration{x}", f"modeling{x}") for x in endings)


def _refuse(name: str, what: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} comes with code of its own: its {what}. tfexport never runs such code, and the "
        "stock class may give other answers.",
        "If the stock class is what you mean, export with --ignore-remote-code.",
    )
