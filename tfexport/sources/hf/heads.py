"""Reads the heads of a Hugging Face model. One that cannot be served stops the export."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tfexport.errors import UnservableHeadError, UnsupportedError
from tfexport.models.checkpoints.checkpoint import Checkpoint, MissingWeight
from tfexport.models.checkpoints.safetensors import READ_PICKLES, NoSafetensorsError
from tfexport.models.families.base import Architecture
from tfexport.models.tuned.weights import Classifier, Dense, LazyWeight, Linear, Model, TokenHead
from tfexport.sources.hf.accounting import require_known_class
from tfexport.sources.hf.remote_code import has_adopted_code
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.sentence_folder import modules_of
from tfexport.sources.hf.sentence_modules import (
    is_cross_encoder,
    is_sparse_encoder,
    read_sentence_head,
    read_sparse_head,
    rerank_activation,
)

# The endings of the names of Transformers' classes, which say what head a checkpoint has.
CLASSIFIER = "ForSequenceClassification"
TAGGER = "ForTokenClassification"
ANSWERER = "ForQuestionAnswering"
MASKED_LMS = ("ForMaskedLM", "ForPreTraining")
LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
# With these heads, a decoder is left out.
_ENCODER_HEADS = (TAGGER, ANSWERER, "ForMultipleChoice")
# With these heads, the checkpoint's decoder is no language model.
TASK_HEADS = (CLASSIFIER, *_ENCODER_HEADS)
# What an adapter's `task_type` makes of its base model.
_ADAPTER_HEADS = {
    "SEQ_CLS": CLASSIFIER,
    "TOKEN_CLS": TAGGER,
    "QUESTION_ANS": ANSWERER,
    "FEATURE_EXTRACTION": "Model",
}
_SQUAD_2 = re.compile(r"squad[-_ ]?v?2(?![0-9])", re.IGNORECASE)


def declared_class(repo: HFRepo) -> str:
    """Returns the name of the class that the config, and any adapter, say the model has."""
    body = type(repo.config).__name__.replace("Config", "Model")
    name, *_ = repo.config.architectures or [body]
    if not (repo.ignore_remote_code or has_adopted_code(repo.raw_config)):
        require_known_class(name)
    if repo.adapter and (head := _ADAPTER_HEADS.get(repo.adapter.config.get("task_type", ""))):
        return class_with_head(name, head)
    return name


def class_with_head(name: str, head: str) -> str:
    """Returns the name of the family's class that ends in `head`, such as `BertModel`."""
    return re.sub(r"(For[A-Z].*|LMHeadModel|Model)$", head, name)


def head_names(repo: HFRepo, name: str) -> list[str]:
    """Returns the heads that the class `name` and the folder declare, except an LM head."""
    names = []
    if "For" in name and not name.endswith(LANGUAGE_MODELS):
        names.append(name)
    if len(modules_of(repo.location.path)) > 1:
        names.append("SentenceTransformer")
    return names


def without_heads(model: Model, repo: HFRepo, name: str) -> Model:
    """Returns the backbone, which still generates if it was saved as a plain language model."""
    if name.endswith(LANGUAGE_MODELS) and not head_names(repo, name):
        return model
    return Model(model.encoder) if model.encoder else Model(decoder=model.decoder)


def with_heads(
    model: Model, repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint
) -> Model:
    """Returns `model` with the heads that its class and sentence-transformers' modules declare."""
    (name,) = config.architectures
    if name.endswith(_ENCODER_HEADS):
        model = Model(model.encoder)
    with reading_head(name):
        if name.endswith(CLASSIFIER):
            classifier = with_activations(architecture.classifier(config, checkpoint), repo)
            model = model._replace(lm_head=None, classifier=classifier)
        elif "For" in name and not model.decoder:
            head = _token_head(repo, architecture, config, checkpoint)
            model = model._replace(token_head=_tied(head, model.body.tokens) if head else None)
    return with_modules(model, repo, model.body.width)


def with_modules(model: Model, repo: HFRepo, width: int) -> Model:
    """Adds sentence-transformers' modules, which read hidden states of `[tokens, width]`."""
    root = repo.location.path
    if not is_sparse_encoder(root):
        with reading_head("SentenceTransformer"):
            return model._replace(sentence=read_sentence_head(root, width))
    with reading_head("SparseEncoder"):
        sparse = read_sparse_head(root)
        if not (model.token_head and model.token_head.kind == "fill_mask"):
            raise UnsupportedError("the checkpoint has no masked language model")
        return model._replace(sparse=sparse)


@contextmanager
def reading_head(name: str) -> Iterator[None]:
    """Turns a refusal into one that names the head, and says how to export without it."""
    try:
        yield
    except UnsupportedError as error:
        # Only for pickled weights can the user get the head served after all.
        fix = READ_PICKLES if isinstance(error, NoSafetensorsError) else ""
        raise UnservableHeadError(name, error.reason.rstrip("."), fix) from error


def with_activations(head: Classifier, repo: HFRepo) -> Classifier:
    """Sets what a regression, or `CrossEncoder`, does to the classifier's logits."""
    root = repo.location.path
    has_one_score = len(head.labels) == 1
    if has_one_score:
        head = head._replace(rerank_activation=rerank_activation(root, repo.raw_config))
    # `Trainer` marks any model with one score as a regression, and `CrossEncoder` ignores that.
    if repo.config.problem_type == "regression" and not (
        has_one_score and is_cross_encoder(root, repo.raw_config)
    ):
        head = head._replace(activation="none")
    return head


def _token_head(
    repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint
) -> TokenHead | None:
    (name,) = config.architectures
    if not (name.endswith((TAGGER, ANSWERER, *MASKED_LMS)) and architecture.has_token_heads):
        raise UnsupportedError("tfexport has no signature for it")
    try:
        if name.endswith(TAGGER):
            return architecture.token_classification_head(config, checkpoint)
        if name.endswith(ANSWERER):
            head = architecture.question_answering_head(config, checkpoint)
            return head._replace(may_abstain=mentions_squad_2(repo))
        return architecture.masked_lm(config, checkpoint)
    except MissingWeight as error:
        # sentence-transformers saves the body alone, under the config that it started from.
        if modules_of(repo.location.path):
            return None
        raise UnsupportedError("the checkpoint has no weights for it") from error


def _tied(head: TokenHead, tokens: LazyWeight) -> TokenHead:
    """Ties the head's last kernel to `tokens`, `[vocab_size, width]`, if it is a copy of that.

    KerasHub's conversion has its own copy of the table, and the export needs only one.
    """
    *first, last = head.layers
    kernel = last.linear.kernel
    may_be_copy = kernel is not tokens and kernel.shape == tokens.shape
    if may_be_copy and np.array_equal(kernel.numpy(), tokens.numpy()):
        return head._replace(layers=(*first, Dense(Linear(tokens, last.linear.bias))))
    return head


def mentions_squad_2(repo: HFRepo) -> bool:
    """Tells whether the model's names or datasets mention SQuAD 2.

    No config says whether a model was trained on unanswerable questions, as that dataset has.
    """
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    names = [repo.location.name, repo.raw_config.get("_name_or_path")]
    with suppress(OSError, ValueError, YAMLError):
        names.append((metadata_load(repo.location.path / "README.md") or {}).get("datasets"))
    return bool(_SQUAD_2.search(str(names)))
