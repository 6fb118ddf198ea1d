"""Opens a model of Transformers, PEFT or sentence-transformers that is in memory.

It is saved to a temporary folder and read from there, as any other. The export is then verified
against the object itself, so that nothing is lost unnoticed on the way.
"""

import copy
import os
import shutil
import sys
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfexport.errors import InputError, UnsupportedError, brief
from tfexport.format.manifest_sections import SourceInfo
from tfexport.progress import step
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.source import HFSource
from tfexport.sources.locate import Location, locate

_STOCK_PACKAGES = ("torch", "transformers", "peft", "sentence_transformers")


def is_hugging_face_object(value: object) -> bool:
    """Tells whether `value` is a PyTorch module, or a tokenizer of Transformers'."""
    classes = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__}
    return bool(classes & {"torch.Module", "transformers.PreTrainedTokenizerBase"})


def live_source(value: Any, tokenizer: Any) -> HFSource:
    """Opens a model or a tokenizer. `tokenizer` is an object, a name, a path or None."""
    class_name = type(value).__name__
    is_model = hasattr(value, "named_modules")
    folder = Path(tempfile.mkdtemp())
    try:
        step(f"Saving a copy of the {class_name}")
        if is_model:
            _require_stock_modules(value)
            _save_model(value, tokenizer, folder)
        elif tokenizer is not None:
            raise InputError(
                "preprocessor goes with a model, and this is a tokenizer. Leave it out."
            )
        else:
            value.save_pretrained(folder)
        source = HFSource.from_location(class_name, Location(class_name, folder, class_name), False)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(source.repo.location, shutil.rmtree, folder, ignore_errors=True)
    source.repo.live_model = value if is_model else None
    return replace(source, origin=SourceInfo(class_name, class_name))


def _require_stock_modules(model: Any) -> None:
    """Refuses a model with code of the user's own, which saving it would leave behind."""
    for name, module in model.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        for code in (type(module), vars(module).get("forward"), *hooks):
            # A `functools.partial` keeps its function in `func`.
            package = getattr(getattr(code, "func", code), "__module__", "torch").partition(".")[0]
            if package not in (*_STOCK_PACKAGES, "accelerate"):
                where = f"its module {name}" if name else "it"
                raise UnsupportedError(
                    f"This {type(model).__name__} runs code of your own: {where} has "
                    f"{getattr(code, '__name__', 'a hook')}, which is not Transformers'.",
                    "Export the stock model inside it, without such hooks and modules.",
                )


def _save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    libraries = sys.modules
    if type(model).__module__.startswith("sentence_transformers"):
        if tokenizer is not None:
            raise InputError(f"A {type(model).__name__} has its tokenizer. Leave preprocessor out.")
        model.save(str(folder), create_model_card=False)
        return
    if "peft" in libraries and isinstance(model, libraries["peft"].PeftModel):
        try:
            model = copy.deepcopy(model).float().merge_and_unload()
        except Exception as error:
            # Each method that cannot be merged says so in its own way.
            raise UnsupportedError(
                f"PEFT cannot merge this adapter: {brief(error)}", "Train one such as LoRA."
            ) from error
    if not hasattr(model, "save_pretrained"):
        raise InputError(
            f"This {type(model).__name__} is no model of Transformers, PEFT or "
            "sentence-transformers. Give one of those."
        )
    model.save_pretrained(folder)
    _tokenizer_of(model, tokenizer).save_pretrained(folder)


def _tokenizer_of(model: Any, given: Any) -> Any:
    """Returns the tokenizer that was given, or else the one beside the model's own files."""
    if given is not None and not isinstance(given, str | os.PathLike):
        if not is_hugging_face_object(given):
            raise InputError("A PyTorch model's preprocessor must be a tokenizer of Transformers'.")
        return given
    name = os.fspath(given or model.name_or_path)
    repo = HFRepo(locate(name, "hf", with_weights=False)) if name else None
    if repo is None or not repo.has_vocabulary:
        raise InputError(
            f"This {type(model).__name__} was not loaded from a folder that has a tokenizer.",
            "Give the one that it was trained with as preprocessor=.",
        )
    tokenizer = repo.tokenizer
    saved_size = getattr(repo.config.get_text_config(), "vocab_size", 0) if repo.has_model else 0
    if given is None and saved_size not in (0, model.get_input_embeddings().weight.shape[0]):
        raise InputError(
            "This model's embeddings were resized, so its tokenizer has probably changed too.",
            "Give the one that it was trained with as preprocessor=.",
        )
    return tokenizer
