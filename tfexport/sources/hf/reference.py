"""Chooses what a Hugging Face model is checked against, which is Transformers if it can run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tfexport.models.families.base import Architecture
from tfexport.models.pytorch.program import ModelFiles, Task
from tfexport.models.tuned.weights import Model
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.staging import staged_model
from tfexport.sources.references.eager_model import eager_forward
from tfexport.sources.references.models import ModelReference
from tfexport.subprocesses import Subprocess

# The methods that the reference has for Transformers, and for sentence-transformers.
_TRANSFORMERS_CALLS = ("encode", "next_tokens", "token_logits", "generate")
_SENTENCE_CALLS = ("embed", "embed_sparse", "rerank")
# For each kind of token head, the class that loads it.
TOKEN_CLASSES = {
    "tag": "AutoModelForTokenClassification",
    "answer": "AutoModelForQuestionAnswering",
    "fill_mask": "AutoModelForMaskedLM",
}


class ModelClass(NamedTuple):
    """Says which class of Transformers loads a model, and what it is served for."""

    name: str
    task: Task
    # These two are for an adapter, which may have changed them.
    num_labels: int | None = None
    vocab_size: int | None = None


def can_run_transformers(repo: HFRepo) -> bool:
    """Tells whether PyTorch is installed, and PEFT too if the folder has an adapter."""
    return bool(find_spec("torch") and (not repo.adapter or find_spec("peft")))


def tuned_reference(repo: HFRepo, architecture: Architecture, model: Model) -> ModelReference:
    """Returns Transformers as the reference of the tuned graph, or failing that our own pass."""
    if not can_run_transformers(repo):
        described = "tfexport's own reading of the checkpoint"
        return ModelReference("tfexport", described, lambda _: eager_forward(model))
    head = model.classifier or model.token_head
    sizes = (len(head.labels) or None) if head else None, model.body.tokens.shape[0]
    if model.classifier:
        model_class = ModelClass("AutoModelForSequenceClassification", "classify", *sizes)
    elif model.token_head:
        model_class = ModelClass(TOKEN_CLASSES[model.token_head.kind], "token_logits", *sizes)
    elif not model.lm_head:
        model_class = ModelClass(architecture.encoder_class, "embed", *sizes)
    elif model.encoder:
        model_class = ModelClass("AutoModelForSeq2SeqLM", "seq2seq_lm", *sizes)
    else:
        model_class = ModelClass("AutoModelForCausalLM", "causal_lm", *sizes)
    return transformers_reference(repo, model_class, model)


def transformers_reference(repo: HFRepo, model_class: ModelClass, heads: Model) -> ModelReference:
    """Returns Transformers on PyTorch as a reference, with sentence-transformers for its heads."""
    is_reranker = heads.classifier and len(heads.classifier.labels) == 1
    # sentence-transformers would look for an adapter's base model itself, perhaps on the network.
    is_its_kind = (heads.sentence or heads.sparse or is_reranker) and not repo.adapter
    has_library = bool(is_its_kind and find_spec("sentence_transformers"))
    described = f"Transformers {version('transformers')} on PyTorch {version('torch')}"
    if repo.adapter:
        described += f" with PEFT {version('peft')}"
    if has_library:
        described += f" and sentence-transformers {version('sentence-transformers')}"
    return ModelReference(
        "transformers", described, lambda _: _open(repo, model_class, has_library)
    )


def model_files(repo: HFRepo, model_class: ModelClass, folder: Path) -> ModelFiles:
    """Returns how PyTorch loads the model, whose staged copy is in `folder`."""
    options: dict[str, Any] = {}
    if repo.adapter and model_class.num_labels:
        options = {"num_labels": model_class.num_labels, "ignore_mismatched_sizes": True}
    # Only eager attention applies Gemma 2's soft cap. It takes gigabytes on a long row.
    if getattr(repo.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    return ModelFiles(
        model_class.name,
        folder,
        repo.folder if repo.adapter else None,
        model_class.vocab_size,
        options,
        takes_segments="token_type_ids" in repo.tokenizer.model_input_names,
    )


@contextmanager
def _open(repo: HFRepo, model_class: ModelClass, has_library: bool) -> Iterator[Any]:
    """Yields a `Forward` that calls the model in a subprocess, or the user's own object."""
    with ExitStack() as stack:
        root, folder = stack.enter_context(staged_model(repo))
        ask: Callable[..., Any]
        if repo.live_model is None:
            ask = stack.enter_context(Subprocess("tfexport.sources.references.torch_model")).ask
        else:
            from tfexport.sources.references.torch_model import Worker

            worker = Worker()

            def ask(what: str, method: str, *arguments: Any) -> Any:
                return getattr(worker, method)(*arguments)

        def methods(library: str, names: tuple[str, ...]) -> SimpleNamespace:
            return SimpleNamespace(**{name: partial(ask, library, name) for name in names})

        files = model_files(repo, model_class, folder)
        ask("Transformers' model", "open", files, model_class.task, root, repo.live_model)
        forward = methods("Transformers' model", _TRANSFORMERS_CALLS)
        if has_library:
            forward.sentence_transformers = methods("sentence-transformers", _SENTENCE_CALLS)
        yield forward
