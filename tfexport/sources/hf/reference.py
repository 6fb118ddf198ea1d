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
from tfexport.models.kerashub.conversion import converted_backbone
from tfexport.models.tuned.weights import LazyWeight, Model
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.staging import staged_model
from tfexport.sources.references.eager_model import own_forward
from tfexport.sources.references.keras_model import KerasForward
from tfexport.sources.references.models import ModelReference
from tfexport.subprocesses import Subprocess

# KerasHub folds RoBERTa's token type and first positions into one table, to the same effect.
_NOT_COMPARED = ("positions", "segments", "uncounted_id", "classifier", "sentence", "token_head")
_LIBRARY_CALLS = ("embed", "rerank")
_TOKEN_CLASSES = {
    "tag": "TokenClassification",
    "answer": "QuestionAnswering",
    "fill_mask": "MaskedLM",
}


def choose_reference(
    repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint, model: Model
) -> ModelReference:
    from transformers import is_torch_available

    if is_torch_available() and (not repo.adapter or find_spec("peft")):
        described = f"Transformers {version('transformers')} on PyTorch {version('torch')}"
        described += f" with PEFT {version('peft')}" if repo.adapter else ""
        if _meets_sentence_transformers(repo, model):
            described += f" and sentence-transformers {version('sentence-transformers')}"
        name = _class_name(architecture, model)
        return ModelReference("transformers", described, lambda _: _transformers(repo, name, model))
    try:
        return _converted(repo, architecture, config, checkpoint, model)
    except Exception as error:
        # A config that KerasHub cannot convert fails there with any type of exception.
        why = (
            "has no converter for it"
            if "no converter" in str(error)
            else f"cannot stand in: {brief(error)}"
        )
        described = f"tfexport's own reading of the checkpoint (KerasHub {why})"
        return ModelReference("tfexport", described, lambda _: own_forward(model))


def _converted(
    repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint, model: Model
) -> ModelReference:
    backbone = faithful_backbone(architecture, config, checkpoint, model)
    ours = ["the adapter's merge"] * bool(repo.adapter)
    ours += ["the head"] * bool(model.classifier or model.sentence or model.token_head)
    described = f"KerasHub {version('keras-hub')}'s conversion of the checkpoint"
    described += f", with {' and '.join(ours)} as tfexport reads it" if ours else ""
    forward = KerasForward(backbone, (model.decoder or model.body).spec)
    avoided = model.body.spec.uncounted_id
    return ModelReference("keras-hub", described, lambda _: nullcontext(forward), avoided)


def faithful_backbone(
    architecture: Architecture, config: Any, checkpoint: Checkpoint, model: Model
) -> Any:
    """KerasHub's conversion of the checkpoint. It raises if that would not follow the config."""
    backbone = converted_backbone(architecture.converter_config(config), checkpoint, exact=True)
    architecture.adapt_converted(backbone, model)
    theirs = architecture.from_keras(backbone)
    unused = {part: None for part in ("decoder", "lm_head") if not getattr(model, part)}
    if ignored := differences(model, theirs._replace(**unused)):
        raise ValueError(f"its model differs in {', '.join(ignored)}")
    return backbone


def differences(a: Any, b: Any, name: str = "") -> list[str]:
    """The names of the choices and the shapes in which two lazy models differ."""
    if isinstance(a, LazyWeight) and isinstance(b, LazyWeight):
        return [name] * (a.shape != b.shape)
    if isinstance(a, float) and isinstance(b, int | float):
        return [name] * (not math.isclose(a, b, rel_tol=1e-5))
    names = [field.name for field in fields(a)] if is_dataclass(a) else getattr(a, "_fields", ())
    if names and type(a) is type(b):
        parts = [(getattr(a, n), getattr(b, n), n) for n in names if n not in _NOT_COMPARED]
    elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        parts = [(x, y, name) for x, y in zip(a, b, strict=True)]
    else:
        return [name] * (a != b)
    found = [difference for part in parts for difference in differences(*part)]
    if isinstance(a, Model) and _is_tied(a) != _is_tied(b):
        found.append("tied embeddings")
    return list(dict.fromkeys(found))


def _is_tied(model: Model) -> bool:
    return bool(model.lm_head and model.lm_head.kernel is model.body.tokens)


def _class_name(architecture: Architecture, model: Model) -> str:
    if model.classifier:
        return "AutoModelForSequenceClassification"
    if model.token_head:
        return f"AutoModelFor{_TOKEN_CLASSES[model.token_head.kind]}"
    if model.lm_head:
        return "AutoModelForSeq2SeqLM" if model.encoder else "AutoModelForCausalLM"
    return architecture.encoder_class


def _meets_sentence_transformers(repo: HFRepo, model: Model) -> bool:
    """That library would look for an adapter's base model by itself, perhaps on the network."""
    is_reranker = model.classifier and len(model.classifier.labels) == 1
    is_its_kind = (model.sentence or is_reranker) and not repo.adapter
    return bool(is_its_kind and find_spec("sentence_transformers"))


@contextmanager
def _transformers(repo: HFRepo, class_name: str, model: Model) -> Iterator[Any]:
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
        ask, adapter = partial(child.ask, "Transformers' model"), repo.adapter and repo.folder
        ask("open", class_name, folder, adapter, model.body.tokens.shape[0], options)
        methods = "encode", "next_tokens", "token_logits"
        forward = SimpleNamespace(**{name: partial(ask, name) for name in methods})
        if _meets_sentence_transformers(repo, model):
            calls = {
                x: partial(child.ask, "sentence-transformers", x, root) for x in _LIBRARY_CALLS
            }
            forward.sentence_transformers = SimpleNamespace(**calls)
        yield forward
