"""Reads the model of a Hugging Face folder: its body, its heads and how it generates."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tfexport.errors import UnservableHeadError, UnsupportedError
from tfexport.files import read_json
from tfexport.format.options import Graph
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    UnfollowedSettingError,
    UnknownFamilyError,
    for_model_type,
    require,
)
from tfexport.models.kerashub.conversion import (
    converted_backbone,
    has_converter,
    load_converted_weights,
)
from tfexport.models.network import TunedNetwork
from tfexport.models.tuned.weights import Model
from tfexport.sources.hf.accounting import (
    require_all_used,
    require_known_class,
    require_known_settings,
)
from tfexport.sources.hf.heads import (
    ANSWERER,
    CLASSIFIER,
    TAGGER,
    TASK_HEADS,
    head_names,
    with_heads,
    without_heads,
)
from tfexport.sources.hf.reference import choose_reference, differences, faithful_backbone
from tfexport.sources.hf.remote_code import require_stock_model
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.sentence_folder import sentence_window
from tfexport.sources.keras.model import (
    TRACED_ON_REQUEST,
    LoadedModel,
    reason_to_trace,
    traced_model,
    tuned_model,
)
from tfexport.sources.keras.preset import keras_hub_loading

_MATCH_ORIGINAL = "Use --match original, which follows Transformers."
# What an adapter's `task_type` makes of its base model.
_ADAPTER_HEADS = {
    "SEQ_CLS": CLASSIFIER,
    "TOKEN_CLS": TAGGER,
    "QUESTION_ANS": ANSWERER,
    "FEATURE_EXTRACTION": "Model",
}
# `T5EncoderModel` loads a whole T5, and drops this part.
_T5_DECODER = r"decoder\.(block|final_layer_norm)\..*"
# Settings of generation that are followed, or that change no id.
_FOLLOWED = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|transformers_version|(_|output_|return_).*|.*cache.*"
)
# Transformers 4 wrote its own defaults into some configs.
_OLD_DEFAULTS = {"max_length": 20, "top_k": 50}


def read_model(repo: HFRepo, follows_keras: bool, graph: Graph, backbone_only: bool) -> LoadedModel:
    """Reads the folder's model, and refuses it if any setting or tensor would be passed over.

    With `follows_keras`, the body is the one that KerasHub's converter makes.
    """
    if repo.adapter:
        repo.adapter.require_mergeable()
    if not repo.ignore_remote_code:
        require_stock_model(repo.raw_config, repo.location.path, repo.location.used)
    try:
        architecture = for_model_type(repo.model_type)
    except UnknownFamilyError as error:
        return _read_uncovered(repo, follows_keras, graph, backbone_only, error)
    config = _checked_config(repo, architecture)
    (name,) = config.architectures
    if name.endswith(TASK_HEADS):
        if backbone_only:
            config.architectures = [_class_with_head(name, "Model")]
        elif not architecture.classifies:
            raise UnservableHeadError(name, "tfexport has no signature for it")

    checkpoint = Checkpoint(partial(_fetch_weights, repo), architecture.prefix, repo.adapter)
    user_warnings: tuple[str, ...] = ()
    if follows_keras:
        backbone = _keras_hub_backbone(repo, checkpoint)
        weights = architecture.from_keras(backbone)
        user_warnings = _departure_cautions(weights, architecture, config, checkpoint)
    else:
        weights = architecture.from_transformers(config, checkpoint)
    if repo.adapter and repo.adapter.config.get("task_type") == "FEATURE_EXTRACTION":
        weights = weights._replace(lm_head=None)
    # These are noted before the heads are read, so that they are the backbone's alone.
    backbone_modules = checkpoint.modules_in_use()
    spare = architecture.ignored_tensors
    if not weights.decoder:
        spare += f"|{_T5_DECODER}"
    if backbone_only:
        weights = without_heads(weights, repo, name)
    else:
        weights = with_heads(weights, repo, architecture, config, checkpoint)
    checkpoint.require_adapter_used()
    require_all_used(checkpoint, spare, backbone_modules, backbone_only)

    takes_media = "vision_config" in repo.config
    if graph == "traced":
        if not follows_keras:
            with keras_hub_loading(f"{repo.location.used} to trace it", "Use --graph auto."):
                backbone = faithful_backbone(architecture, config, checkpoint, weights)
        if weights.classifier and weights.decoder:
            raise UnsupportedError(f"KerasHub has no {name} to trace.", "Use --graph auto.")
        model = traced_model(load_converted_weights(backbone), TRACED_ON_REQUEST, None, weights)
    elif follows_keras:
        model = tuned_model(backbone)
        model = replace(model, network=TunedNetwork.from_weights(weights, takes_media))
    else:
        reference = choose_reference(repo, architecture, config, checkpoint, weights)
        model = LoadedModel(name, TunedNetwork.from_weights(weights, takes_media), reference)
    if backbone_only:
        model = replace(model, left_out=head_names(repo, name))
    model = replace(model, user_warnings=user_warnings)
    return _with_saved_settings(model, repo, getattr(config, "max_position_embeddings", None))


def _checked_config(repo: HFRepo, architecture: Architecture) -> Any:
    """Returns the config of the text model, with the one class that is exported."""
    require(repo.config, quantization_config=None)
    config = repo.config.get_text_config() if "text_config" in repo.config else repo.config
    body = type(repo.config).__name__.replace("Config", "Model")
    name, *_ = repo.config.architectures or [body]
    if not repo.ignore_remote_code:
        require_known_class(name)
    if repo.adapter and (head := _ADAPTER_HEADS.get(repo.adapter.config.get("task_type", ""))):
        name = _class_with_head(name, head)
    config.architectures = [name]
    require(config, is_causal=architecture.is_causal)
    require_known_settings(config, architecture)
    if config is not repo.config:
        require_known_settings(repo.config, architecture)
    return config


def _class_with_head(name: str, head: str) -> str:
    """Returns the name of the family's class that ends in `head`, such as `BertModel`."""
    return re.sub(r"(For[A-Z].*|LMHeadModel|Model)$", head, name)


def _fetch_weights(repo: HFRepo) -> Path:
    repo.base.location.fetch_weights()
    return repo.base.folder


def _with_saved_settings(model: LoadedModel, repo: HFRepo, window: int | None) -> LoadedModel:
    """Adds the lengths and the generation defaults that the folder's configs give."""
    network = model.network
    defaults = _unapplied_defaults(repo, network.has_encoder) if network.generates else {}
    return replace(
        model,
        context_window=window,
        usual_length=sentence_window(repo.folder),
        unapplied_defaults=defaults,
    )


def _read_uncovered(
    repo: HFRepo, follows_keras: bool, graph: Graph, backbone_only: bool, error: UnknownFamilyError
) -> LoadedModel:
    """Traces a model whose family the tuned graph refused with `error`.

    Only KerasHub can build such a model, and nothing can show that it follows the config.
    """
    if not has_converter(repo.raw_config):
        raise error
    if not follows_keras:
        raise UnsupportedError(
            error.reason,
            f"{error.fix} Or trace KerasHub's conversion of it, which is not checked against "
            "Transformers: export hf://ORG/MODEL, or the task that `from_preset` gives in Python.",
        ) from error
    reason = reason_to_trace(error, graph)
    require(repo.config, quantization_config=None)
    checkpoint = Checkpoint(partial(_fetch_weights, repo), r"\w+\.", None)
    model = traced_model(
        load_converted_weights(_keras_hub_backbone(repo, checkpoint)), reason, None
    )
    name, *_ = repo.config.architectures or [""]
    heads = head_names(repo, name)
    if heads and not backbone_only:
        raise UnservableHeadError(heads[0], "KerasHub's conversion has none")
    # The names have lost their first part, which leaves `lm_head.weight` as `weight`.
    spare = r"weight|(pooler|predictions|seq_relationship)\..*"
    require_all_used(checkpoint, spare, checkpoint.modules_in_use(), backbone_only)
    return _with_saved_settings(replace(model, left_out=heads), repo, model.context_window)


def _keras_hub_backbone(repo: HFRepo, checkpoint: Checkpoint) -> Any:
    """Returns the backbone that KerasHub's converter makes of the checkpoint."""
    used = repo.location.used
    if repo.adapter:
        raise UnsupportedError(
            f"{used} has a LoRA adapter, which KerasHub would ignore.", _MATCH_ORIGINAL
        )
    with keras_hub_loading(f"the model of {used}", _MATCH_ORIGINAL):
        return converted_backbone(repo.raw_config, checkpoint)


def _departure_cautions(
    converted: Model, architecture: Architecture, config: Any, checkpoint: Checkpoint
) -> tuple[str, ...]:
    """Returns a caution if KerasHub's conversion has ignored some of the config."""
    try:
        ignored = differences(architecture.from_transformers(config, checkpoint), converted)
    except UnfollowedSettingError as error:
        ignored = [error.setting]
    if not ignored:
        return ()
    text = "This export follows KerasHub's model, which departs from config.json in its"
    return (f"{text} {', '.join(ignored)}. {_MATCH_ORIGINAL}",)


class GenerationIds(NamedTuple):
    """These are the ids that a folder's configs give for generation."""

    # The settings `bos_token_id`, `decoder_start_token_id`, `forced_bos_token_id` and
    # `eos_token_id`.
    start: int | None
    decoder_start: int | None
    forced_first: int | None
    ends: tuple[int, ...]


def _generation_config(repo: HFRepo) -> dict[str, Any]:
    """Returns `generation_config.json`. As in Transformers, `config.json` stands in for it."""
    files = (read_json(home.folder / "generation_config.json") for home in (repo, repo.base))
    return next(filter(None, files), repo.raw_config)


def generation_ids(repo: HFRepo) -> GenerationIds:
    """Reads the ids from the generation config, or failing that from the model's config."""
    settings = _generation_config(repo)

    def setting(key: str) -> Any:
        return getattr(repo.config, key, None) if settings.get(key) is None else settings[key]

    ends = setting("eos_token_id")
    return GenerationIds(
        start=setting("bos_token_id"),
        decoder_start=setting("decoder_start_token_id"),
        forced_first=settings.get("forced_bos_token_id"),
        ends=(ends,) if isinstance(ends, int) else tuple(ends or ()),
    )


def _unapplied_defaults(repo: HFRepo, has_encoder: bool) -> dict[str, Any]:
    """Returns the generation config's settings that have an effect which the export lacks."""
    from transformers import GenerationConfig

    known = set(GenerationConfig().to_dict())
    if has_encoder:
        # A sequence-to-sequence export applies this one.
        known.discard("forced_bos_token_id")
    return {
        key: value
        for key, value in _generation_config(repo).items()
        if key in known and not _FOLLOWED.fullmatch(key) and not _is_off(key, value)
    }


def _is_off(key: str, value: Any) -> bool:
    """Tells whether a setting of generation has a value at which it does nothing."""
    if value is None:
        return True
    # `True` equals 1 in Python, and 0 is as good an id as any.
    if value is True or key.endswith("_id"):
        return False
    return value in (0, [], _OLD_DEFAULTS.get(key)) or (value == 1 and key != "top_k")
