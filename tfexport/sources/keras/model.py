"""Puts a KerasHub task or backbone on the tuned graph if that is exact, and else traces it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras_hub

from tfexport.errors import UnservableHeadError, UnsupportedError
from tfexport.format.options import Graph
from tfexport.models.families.base import for_keras_class
from tfexport.models.kerashub import heads, precision, preprocessors, tasks
from tfexport.models.network import Network, TunedNetwork
from tfexport.models.traced.network import TracedNetwork
from tfexport.models.traced.stock_ops import GENERATE_FAULTS
from tfexport.models.tuned.weights import Model, TokenHead
from tfexport.sources.references.keras_model import KerasForward, MaskedLMForward
from tfexport.sources.references.models import ModelReference
from tfexport.sources.references.traced_model import CustomForward, TracedForward
from tfexport.tokenizer.input_template import InputTemplate

# The manifest's reason for a graph that is traced because of `--graph traced`.
TRACED_ON_REQUEST = "that was asked for"
_TRACE_IT = "Use --graph auto, which traces such a model."
# The names under which KerasHub's backbones keep their context window.
_WINDOWS = ("max_sequence_length", "max_position_embeddings", "rope_pretraining_sequence_length")


@dataclass(frozen=True)
class LoadedModel:
    """This is a model that has been read: its network, its reference, and its saved settings."""

    # The name of its class in KerasHub or Transformers.
    architecture: str
    network: Network
    reference: ModelReference
    # The longest sequence that its config speaks of, and the length that it is usually run at.
    context_window: int | None = None
    usual_length: int | None = None
    # The checkpoint's own settings for generation, without those that are off.
    generation_config: dict[str, Any] = field(default_factory=dict)
    # Whether the library that the export follows leaves them unread, as KerasHub does.
    ignores_config: bool = False
    # Where generation stops, besides the tokenizer's end tokens.
    stop_tokens: tuple[str, ...] = ()
    # How KerasHub's own `generate` departs from the model, if it does.
    generate_fault: str | None = None
    # The classes whose heads `--backbone-only` has left out.
    left_out: Sequence[str] = ()
    # What the user must be told about how the model was read.
    user_warnings: tuple[str, ...] = ()


def read_keras_model(
    model: Any, graph: Graph, preprocessor: Any | None, backbone_only: bool = False
) -> LoadedModel:
    """Reads `model`, which is a task, or a backbone that stands for its default task."""
    is_task = isinstance(model, keras_hub.models.Task)
    if backbone_only and is_task and not tasks.derives_from(type(model), "CausalLM"):
        tasks.require_text_model(type(model.backbone))
        backbone = _tuned_or_traced(model.backbone, graph, preprocessor)
        return replace(backbone, left_out=[type(model).__name__])
    tasks.require_text_model(type(model))
    if tasks.derives_from(type(model), "MaskedLM"):
        return _masked_lm(precision.task_in_float32(model), graph, preprocessor)
    loaded = _tuned_or_traced(model, graph, preprocessor)
    # The other samplers draw at random or are greedy, and an export is greedy by default.
    sampler = getattr(model, "sampler", None)
    if isinstance(sampler, keras_hub.samplers.BeamSampler | keras_hub.samplers.ContrastiveSampler):
        return replace(loaded, generation_config={"sampler": type(sampler).__name__})
    return loaded


def _tuned_or_traced(
    model: Any, graph: Graph, preprocessor: Any | None, masked_lm: TokenHead | None = None
) -> LoadedModel:
    lazy_heads = Model(token_head=masked_lm) if masked_lm else None
    if graph == "traced":
        return traced_model(model, TRACED_ON_REQUEST, preprocessor, lazy_heads)
    try:
        return tuned_model(model, masked_lm)
    except UnsupportedError as error:
        return traced_model(model, reason_to_trace(error, graph), preprocessor, lazy_heads)


def _masked_lm(task: Any, graph: Graph, preprocessor: Any | None) -> LoadedModel:
    try:
        head = heads.read_masked_lm(task)
    except UnsupportedError as error:
        raise UnservableHeadError(type(task).__name__, error.reason.rstrip(".")) from error
    loaded = _tuned_or_traced(task.backbone, graph, preprocessor, head)

    @contextmanager
    def open_with_head(template: InputTemplate) -> Iterator[Any]:
        with loaded.reference.open(template) as forward:
            yield MaskedLMForward(forward, task.masked_lm_head)

    return replace(loaded, reference=loaded.reference._replace(open=open_with_head))


def reason_to_trace(error: UnsupportedError, graph: Graph) -> str:
    """Returns what the tuned graph refused, as a clause, or raises if `graph` forbids tracing."""
    if graph == "tuned":
        raise UnsupportedError(error.reason, _TRACE_IT) from error
    cause = error.reason.rstrip(".")
    return cause if cause.startswith("tfexport") else cause[0].lower() + cause[1:]


def tuned_model(model: Any, masked_lm: TokenHead | None = None) -> LoadedModel:
    """Puts a task or a backbone on the tuned graph, or raises `UnsupportedError`."""
    if override := next(tasks.overrides(model), None):
        raise UnsupportedError(f"The model has its own {override}.", _TRACE_IT)
    backbone = model.backbone if isinstance(model, keras_hub.models.Task) else model
    architecture = for_keras_class(type(backbone))
    text_only = tasks.takes_media(backbone)
    task = None
    if tasks.has_head(type(model)):
        task = precision.task_in_float32(model)
        backbone = task.backbone
    else:
        backbone = precision.in_float32(getattr(backbone, "text_encoder", backbone))
    weights = architecture.from_keras(backbone)
    if task and weights.decoder:
        # Its preprocessor may mask a token inside the text, and the tuned decoder has no such mask.
        raise UnsupportedError(f"tfexport does not cover {type(task).__name__}.", _TRACE_IT)
    if task:
        sentence = heads.read_sentence_head(task)
        classifier = None if sentence else heads.read_classifier(task)
        weights = weights._replace(sentence=sentence, classifier=classifier)
    if masked_lm:
        weights = weights._replace(
            token_head=heads.tie_to_embeddings(masked_lm, backbone, weights.body.tokens)
        )
    forward = KerasForward(backbone, (weights.decoder or weights.body).spec, task)
    return LoadedModel(
        type(task or backbone).__name__,
        TunedNetwork.from_weights(weights, text_only),
        ModelReference("keras-hub", "KerasHub's model", lambda _: nullcontext(forward)),
        _context_window(backbone),
        stop_tokens=architecture.keras_stop_tokens,
    )


def traced_model(
    model: Any, reason: str, preprocessor: Any | None, heads: Model | None = None
) -> LoadedModel:
    """Serves a task or a backbone by tracing it. `reason` says why it is not on the tuned graph.

    `heads` are a checkpoint's own, to be run on the states of the bare backbone.
    """
    if isinstance(model, keras_hub.models.Task):
        model = precision.task_in_float32(model)
    else:
        model = precision.in_float32(model)
        if heads is None or heads.lm_head:
            model = tasks.default_task(model)
    overrides = list(tasks.overrides(model))
    if generate := next((name for name in overrides if name.endswith(".generate")), None):
        raise UnsupportedError(
            f"{generate} runs in Python, and no graph can follow it.",
            "Move that logic to generate_step, or export KerasHub's own task over the same "
            "backbone.",
        )
    dummies = preprocessors.media_placeholders(preprocessor) if preprocessor else {}
    network = TracedNetwork.from_model(model, reason, dummies, heads or Model())
    stop_tokens: tuple[str, ...] = ()
    if network.generates and preprocessor:
        stop_ids = tasks.stop_ids(model, preprocessor)
        stop_tokens = tuple(map(preprocessor.tokenizer.id_to_token, stop_ids))
    forward = partial(CustomForward if overrides else TracedForward, network)
    reference = ModelReference(
        "keras", "the Keras model called in Python", lambda template: nullcontext(forward(template))
    )
    faults = (
        text for kind, text in GENERATE_FAULTS.items() if tasks.derives_from(type(model), kind)
    )
    return LoadedModel(
        type(model).__name__,
        network,
        reference,
        _context_window(network.backbone),
        stop_tokens=stop_tokens,
        generate_fault=next(faults, None),
    )


def _context_window(backbone: Any) -> int | None:
    return next(filter(None, (getattr(backbone, name, None) for name in _WINDOWS)), None)
