"""Reads the layout of a sentence-transformers folder, and the settings of its first module."""

import json
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tfexport.errors import InputError
from tfexport.files import read_json, read_text

MODULES_FILE = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# Transformers applies these arguments to the tokenizer, and none of them names a file.
TOKENIZER_ARGUMENTS = frozenset(
    [
        *("model_max_length", "padding_side", "truncation_side", "use_fast", "legacy"),
        *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
        *("add_bos_token", "add_eos_token", "split_special_tokens", "fix_mistral_regex"),
        *("bos_token", "eos_token", "pad_token", "clean_up_tokenization_spaces"),
    ]
)


class Module(NamedTuple):
    """This is one entry of `modules.json`. `path` is its folder, relative to that file."""

    type: str
    path: PurePosixPath

    @property
    def kind(self) -> str:
        """Returns the name of the module's class, such as `Pooling`."""
        return self.type.rpartition(".")[2]

    @property
    def is_stock(self) -> bool:
        return self.type.startswith("sentence_transformers.")


def modules_of(root: Path) -> list[Module]:
    """Returns the modules in their order, and none for a folder that is Transformers' alone."""
    if not (file := root / MODULES_FILE).is_file():
        return []
    text = read_text(file)
    try:
        modules = [Module(str(x["type"]), PurePosixPath(x["path"])) for x in json.loads(text)]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not a list of modules. Save or download it again.") from error
    for module in modules:
        if module.path.is_absolute() or ".." in module.path.parts:
            raise InputError(
                f"{file} puts a module in {module.path}, outside its own folder. Move it inside."
            )
    return modules


def transformer_folder(root: Path) -> Path:
    """Returns the folder of the Transformers model, which older versions kept in a subfolder."""
    modules = modules_of(root)
    return root / modules[0].path if modules and modules[0].kind.endswith("Transformer") else root


def transformer_config(folder: Path) -> dict[str, Any]:
    """Returns the first module's settings. Early versions named their file after the family."""
    files = folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))
    return next(filter(None, map(read_json, files)), {})


def tokenizer_arguments(folder: Path) -> dict[str, Any]:
    """Returns what the first module passes to `AutoTokenizer.from_pretrained`."""
    config = transformer_config(folder)
    arguments = config.get("processor_kwargs") or config.get("tokenizer_args") or {}
    if not isinstance(arguments, dict):
        raise InputError(f"The tokenizer's arguments in {folder} are no JSON object. Correct them.")
    # sentence-transformers drops this one too.
    return {name: value for name, value in arguments.items() if name != "trust_remote_code"}


def sentence_window(folder: Path) -> int | None:
    """Returns the number of tokens at which sentence-transformers truncates, if it is saved."""
    max_length = tokenizer_arguments(folder).get("model_max_length")
    return max_length or transformer_config(folder).get("max_seq_length")
