"""Chooses what a Hugging Face model is checked against: the most independent thing installed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from tfexport.errors import brief
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture
from tfexport.models.kerashub.conversion import NoConverterError, converted_backbone
from tfexport.models.tuned.weights import LazyWeight, Model
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.staging import staged_model
from tfexport.sources.references.eager_model import eager_forward
from tfexport.sources.references.keras_model import KerasForward
from tfexport.sources.references.models import ModelReference
from tfexport.subprocesses import Subprocess

# KerasHub folds RoBERTa's token type and first positions into one table, to the same effect.
_NOT_COMPARED = ("positions", "segments", "uncounted_id", "classifier", "sentence", "token_head")
# Two settings that are floats count as equal within this relative tolerance.
_SETTING_TOLERANCE = 1e-5
# The methods that the subprocess offers for Transformers, and for sentence-transformers.
_TRANSFORMERS_CALLS = ("encode", "next_tokens", "token_logits")
_SENTENCE_CALLS = ("embed", "rerank")
# For each kind of token head, the ending of its `AutoModelFor…` class.
_TOKEN_CLASSES = {
    "tag": "TokenClassification",
    "answer": "QuestionAnswering",
    "fill_mask": "MaskedLM",
}


def choose_reference(
    repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint, model: Model
) -> ModelReference:
    """Returns Transformers if PyTorch is installed, else KerasHub's conversion, else our own."""
    from transformers import is_torch_available

    if is_torch_available() and (not repo.adapter or find_spec("peft")):
        described = f"Transformers {version('transformers')} on PyTorch {version('torch')}"
        if repo.adapter:
            described += f" with PEFT {version('peft')}"
        if _uses_sentence_transformers(repo, model):
            described += f" and sentence-transformers {version('sentence-transformers')}"
        name = _auto_class(architecture, model)
        return ModelReference(
            "transformers", described, lambda _: _open_transformers(repo, name, model)
        )
    try:
        return _keras_hub_reference(repo, architecture, config, checkpoint, model)
    except NoConverterError:
        why = "has no converter for it"
    except Exception as error:
        # A config that KerasHub cannot convert fails there with any type of exception.
        why = f"cannot stand in: {brief(error)}"
    described = f"tfexport's own reading of the checkpoint (KerasHub {why})"
    return ModelReference("tfexport", described, lambda _: eager_forward(model))


def _keras_hub_reference(
    repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint, model: Model
) -> ModelReference:
    backbone = faithful_backbone(architecture, config, checkpoint, model)
    unchecked = []
    if repo.adapter:
        unchecked.append("the adapter's merge")
    if model.classifier or model.sentence or model.token_head:
        unchecked.append("the head")
    described = f"KerasHub {version('keras-hub')}'s conversion of the checkpoint"
    if unchecked:
        described += f", with {' and '.join(unchecked)} as tfexport reads it"
    forward = KerasForward(backbone, (model.decoder or model.body).spec)
    avoided = model.body.spec.uncounted_id
    return ModelReference("keras-hub", described, lambda _: nullcontext(forward), avoided)


def faithful_backbone(
    architecture: Architecture, config: Any, checkpoint: Checkpoint, model: Model
) -> Any:
    """Returns KerasHub's conversion of the checkpoint, or raises if that departs from `model`."""
    backbone = converted_backbone(architecture.converter_config(config), checkpoint, exact=True)
    architecture.adapt_converted(backbone, model)
    theirs = architecture.from_keras(backbone)
    unused = {part: None for part in ("decoder", "lm_head") if not getattr(model, part)}
    if ignored := differences(model, theirs._replace(**unused)):
        raise ValueError(f"its model differs in {', '.join(ignored)}")
    return backbone


def differences(a: Any, b: Any, name: str = "") -> list[str]:
    """Returns the names of the settings and the shapes in which two lazy models differ.

    It descends into their parts, and `name` is that of the field which holds `a` and `b`.
    """
    if isinstance(a, LazyWeight) and isinstance(b, LazyWeight):
        return [] if a.shape == b.shape else [name]
    if isinstance(a, float) and isinstance(b, int | float):
        return [] if math.isclose(a, b, rel_tol=_SETTING_TOLERANCE) else [name]
    names = [field.name for field in fields(a)] if is_dataclass(a) else getattr(a, "_fields", ())
    if names and type(a) is type(b):
        parts = [(getattr(a, n), getattr(b, n), n) for n in names if n not in _NOT_COMPARED]
    elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        parts = [(x, y, name) for x, y in zip(a, b, strict=True)]
    else:
        return [] if a == b else [name]
    differing = [difference for part in parts for difference in differences(*part)]
    if isinstance(a, Model) and _is_tied(a) != _is_tied(b):
        differing.append("tied embeddings")
    return list(dict.fromkeys(differing))


def _is_tied(model: Model) -> bool:
    return bool(model.lm_head and model.lm_head.kernel is model.body.tokens)


def _auto_class(architecture: Architecture, model: Model) -> str:
    """Returns the name of the class in Transformers that loads the model with its head."""
    if model.classifier:
        return "AutoModelForSequenceClassification"
    if model.token_head:
        return f"AutoModelFor{_TOKEN_CLASSES[model.token_head.kind]}"
    if model.lm_head:
        return "AutoModelForSeq2SeqLM" if model.encoder else "AutoModelForCausalLM"
    return architecture.encoder_class


def _uses_sentence_transformers(repo: HFRepo, model: Model) -> bool:
    """Tells whether sentence-transformers is installed, and is a reference for this model.

    It is none for an adapter, whose base model it would look for itself, perhaps on the network.
    """
    is_reranker = model.classifier and len(model.classifier.labels) == 1
    is_its_kind = (model.sentence or is_reranker) and not repo.adapter
    return bool(is_its_kind and find_spec("sentence_transformers"))


@contextmanager
def _open_transformers(repo: HFRepo, class_name: str, model: Model) -> Iterator[Any]:
    """Loads the model on PyTorch in a subprocess, and yields a `Forward` that calls it there."""
    options: dict[str, Any] = {}
    if repo.adapter and (head := model.classifier or model.token_head) and head.labels:
        options = {"num_labels": len(head.labels), "ignore_mismatched_sizes": True}
    # Only eager attention applies Gemma 2's soft cap. It takes gigabytes on a long row.
    if model.body.spec.attention_softcap:
        options["attn_implementation"] = "eager"
    with (
        staged_model(repo) as (root, folder),
        Subprocess("tfexport.sources.references.torch_model") as child,
    ):
        ask = partial(child.ask, "Transformers' model")
        adapter = repo.folder if repo.adapter else None
        ask("open", class_name, folder, adapter, model.body.tokens.shape[0], options)
        forward = SimpleNamespace(**{name: partial(ask, name) for name in _TRANSFORMERS_CALLS})
        if _uses_sentence_transformers(repo, model):
            ask_library = partial(child.ask, "sentence-transformers")
            calls = {name: partial(ask_library, name, root) for name in _SENTENCE_CALLS}
            forward.sentence_transformers = SimpleNamespace(**calls)
        yield forward
