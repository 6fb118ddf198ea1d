"""The heads of a Hugging Face model. One that cannot be served is named, with the reason."""

import re
from contextlib import suppress
from typing import Any

from tfexport.architectures.base import Architecture
from tfexport.checkpoints.checkpoint import Checkpoint, MissingWeight
from tfexport.errors import UnsupportedError
from tfexport.loaders.hf_repo import HFRepo
from tfexport.loaders.sentence_modules import read_sentence_head, rerank_activation
from tfexport.modeling.weights import Model, TokenHead

CLASSIFIER = "ForSequenceClassification"
TAGGER, ANSWERER = "ForTokenClassification", "ForQuestionAnswering"
_MASKED_LMS = ("ForMaskedLM", "ForPreTraining")
# With these, the checkpoint's decoder is no language model.
HEADS = (CLASSIFIER, TAGGER, ANSWERER, "ForMultipleChoice")
_SQUAD_2 = re.compile(r"squad[-_ ]?v?2(?![0-9])", re.IGNORECASE)


def with_heads(
    model: Model,
    repo: HFRepo,
    architecture: Architecture,
    config: Any,
    checkpoint: Checkpoint,
    is_original: bool,
) -> tuple[Model, dict[str, str]]:
    """Also the heads that are left out. `is_original` says that Transformers' tokenizer is used."""
    (name,), left_out = config.architectures, {}
    if name.endswith(HEADS[1:]):
        model = Model(model.encoder)
    try:
        if name.endswith(CLASSIFIER):
            model = _with_classifier(model, repo, architecture, config, checkpoint)
        elif "For" in name and not model.decoder:
            head = _token_head(repo, architecture, config, checkpoint, is_original)
            model = model._replace(token_head=head)
    except UnsupportedError as reason:
        left_out[name] = str(reason)
    try:
        model = model._replace(sentence=read_sentence_head(repo.folder, model.body.width))
    except UnsupportedError as reason:
        left_out["SentenceTransformer"] = str(reason)
    return model, left_out


def _with_classifier(
    model: Model, repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint
) -> Model:
    if config.problem_type == "regression":
        raise UnsupportedError("it is a regression, with no probabilities for classify")
    head = architecture.classifier(config, checkpoint)
    head = head._replace(rerank_activation=rerank_activation(repo.folder, repo.raw_config))
    return model._replace(lm_head=None, classifier=head)


def _token_head(
    repo: HFRepo, architecture: Architecture, config: Any, checkpoint: Checkpoint, is_original: bool
) -> TokenHead | None:
    (name,) = config.architectures
    if not (name.endswith((TAGGER, ANSWERER, *_MASKED_LMS)) and architecture.has_token_heads):
        raise UnsupportedError("tfexport has no signature for it")
    try:
        if name.endswith(TAGGER):
            head = architecture.tagger(config, checkpoint)
        elif name.endswith(ANSWERER):
            head = architecture.answerer(config, checkpoint)
            head = head._replace(may_abstain=_knows_squad_2(repo))
        else:
            head = architecture.masked_lm(config, checkpoint)
    except MissingWeight as error:
        # sentence-transformers saves the body alone, under the config that it started from.
        if (repo.folder / "modules.json").is_file():
            return None
        raise UnsupportedError("the checkpoint has no weights for it") from error
    if not is_original:
        raise UnsupportedError("KerasHub's conversion has none. Use --match original to serve it")
    return head


def _knows_squad_2(repo: HFRepo) -> bool:
    """No config says whether a model was trained on unanswerable questions. Its names may."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    names = [repo.location.name, repo.raw_config.get("_name_or_path")]
    with suppress(OSError, ValueError, YAMLError):
        names.append((metadata_load(repo.folder / "README.md") or {}).get("datasets"))
    return bool(_SQUAD_2.search(str(names)))
