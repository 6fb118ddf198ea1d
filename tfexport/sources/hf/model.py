"""Reads the model of a Hugging Face folder, for the tuned graph or else for a traced one."""

from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tfexport.errors import UnservableHeadError, UnsupportedError
from tfexport.format.export_options import ExportOptions
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.checkpoints.safetensors import NoSafetensorsError
from tfexport.models.families.base import (
    Architecture,
    UnknownFamilyError,
    for_model_type,
    require,
)
from tfexport.models.kerashub.conversion import has_converter, load_converted_weights
from tfexport.models.network import TunedNetwork
from tfexport.sources.hf.accounting import require_all_used, require_known_settings
from tfexport.sources.hf.converted import departure_cautions, keras_hub_backbone
from tfexport.sources.hf.generation import generation_settings
from tfexport.sources.hf.heads import (
    TASK_HEADS,
    class_with_head,
    declared_class,
    head_names,
    with_heads,
    without_heads,
)
from tfexport.sources.hf.reference import can_run_transformers, tuned_reference
from tfexport.sources.hf.remote_code import require_stock_model
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.sentence_folder import sentence_window
from tfexport.sources.hf.traced import read_traced_model
from tfexport.sources.hf.windows import context_window
from tfexport.sources.keras.model import (
    TRACED_ON_REQUEST,
    LoadedModel,
    reason_to_trace,
    traced_model,
    tuned_model,
)

# `T5EncoderModel` loads a whole T5, and drops this part.
_T5_DECODER = r"decoder\.(block|final_layer_norm)\..*"
_INSTALL_TORCH = "in tfexport's folder, run: pip install '.[torch]'"


def read_model(repo: HFRepo, follows_keras: bool, options: ExportOptions) -> LoadedModel:
    """Reads the folder's model, and refuses it if any setting or tensor would be passed over.

    With `follows_keras`, the body is the one that KerasHub's converter makes.
    """
    if not repo.ignore_remote_code:
        require_stock_model(repo.raw_config, repo.location.path, repo.location.used)
    if follows_keras:
        try:
            model = _read_covered(repo, follows_keras, options)
        except UnknownFamilyError as error:
            model = _read_uncovered(repo, options, error)
        return replace(model, ignores_config=True)

    can_trace = can_run_transformers(repo)
    reason = TRACED_ON_REQUEST
    if options.graph != "traced":
        try:
            return _read_covered(repo, follows_keras, options)
        except UnsupportedError as error:
            is_unreadable = "quantization_config" in repo.raw_config or not repo.is_built_in
            if is_unreadable or isinstance(error, NoSafetensorsError):
                raise
            if options.graph == "auto" and not can_trace:
                error.fix = f"To trace it from PyTorch instead, {_INSTALL_TORCH}. {error.fix}"
                raise
            reason = reason_to_trace(error, options.graph)
    elif not can_trace:
        raise UnsupportedError(
            "A Hugging Face model is traced from PyTorch.",
            f"Leave out --graph traced, or {_INSTALL_TORCH}",
        )
    model = read_traced_model(repo, reason, options)
    return _with_saved_settings(model, repo, model.context_window)


def _read_covered(repo: HFRepo, follows_keras: bool, options: ExportOptions) -> LoadedModel:
    """Reads a model of a family that the tuned graph covers."""
    backbone_only = options.backbone_only
    if repo.adapter:
        repo.adapter.require_mergeable()
    architecture = for_model_type(repo.model_type)
    config = _checked_config(repo, architecture)
    (name,) = config.architectures
    if name.endswith(TASK_HEADS):
        if backbone_only:
            config.architectures = [class_with_head(name, "Model")]
        elif not architecture.classifies:
            raise UnservableHeadError(name, "the tuned graph has no such head")

    checkpoint = Checkpoint(partial(_fetch_weights, repo), architecture.prefix, repo.adapter)
    user_warnings: tuple[str, ...] = ()
    if follows_keras:
        backbone = keras_hub_backbone(repo, checkpoint)
        weights = architecture.from_keras(backbone)
        user_warnings = departure_cautions(weights, architecture, config, checkpoint)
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
    if not follows_keras:
        reference = tuned_reference(repo, architecture, weights)
        model = LoadedModel(name, TunedNetwork.from_weights(weights, takes_media), reference)
    elif options.graph == "traced":
        if weights.classifier and weights.decoder:
            raise UnsupportedError(f"KerasHub has no {name} to trace.", "Use --graph auto.")
        model = traced_model(load_converted_weights(backbone), TRACED_ON_REQUEST, None, weights)
    else:
        model = tuned_model(backbone)
        model = replace(model, network=TunedNetwork.from_weights(weights, takes_media))
    if backbone_only:
        model = replace(model, left_out=head_names(repo, name))
    model = replace(model, user_warnings=user_warnings)
    return _with_saved_settings(model, repo, context_window(config))


def _checked_config(repo: HFRepo, architecture: Architecture) -> Any:
    """Returns a copy of the text model's config, with the one class that is exported."""
    require(repo.config, quantization_config=None)
    has_parts = "text_config" in repo.config
    config = copy(repo.config.get_text_config() if has_parts else repo.config)
    config.architectures = [declared_class(repo)]
    require(config, is_causal=architecture.is_causal)
    require_known_settings(config, architecture)
    if has_parts:
        require_known_settings(repo.config, architecture)
    return config


def _fetch_weights(repo: HFRepo) -> Path:
    repo.base.location.fetch_weights()
    return repo.base.folder


def _with_saved_settings(model: LoadedModel, repo: HFRepo, window: int | None) -> LoadedModel:
    """Adds the lengths and the generation defaults that the folder's configs give."""
    network = model.network
    settings = generation_settings(repo, network.has_encoder) if network.generates else {}
    return replace(
        model,
        context_window=window,
        usual_length=sentence_window(repo.folder),
        generation_config=settings,
    )


def _read_uncovered(repo: HFRepo, options: ExportOptions, error: UnknownFamilyError) -> LoadedModel:
    """Traces KerasHub's conversion of a model whose family the tuned graph refused with `error`."""
    if not has_converter(repo.raw_config):
        raise UnsupportedError(
            error.reason, "Export it as org/model, which traces Transformers' own model."
        ) from error
    backbone_only = options.backbone_only
    reason = reason_to_trace(error, options.graph)
    require(repo.config, quantization_config=None)
    checkpoint = Checkpoint(partial(_fetch_weights, repo), r"\w+\.", None)
    model = traced_model(load_converted_weights(keras_hub_backbone(repo, checkpoint)), reason, None)
    name, *_ = repo.config.architectures or [""]
    heads = head_names(repo, name)
    if heads and not backbone_only:
        raise UnservableHeadError(heads[0], "KerasHub's conversion has none")
    # The names have lost their first part, which leaves `lm_head.weight` as `weight`.
    spare = r"weight|(pooler|predictions|seq_relationship)\..*"
    require_all_used(checkpoint, spare, checkpoint.modules_in_use(), backbone_only)
    return _with_saved_settings(replace(model, left_out=heads), repo, model.context_window)
