"""A KerasHub task or backbone, on the tuned graph where that is exact and else on the traced."""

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

ASKED = "that was asked for"
_WINDOWS = ("max_sequence_length", "max_position_embeddings", "rope_pretraining_sequence_length")


@dataclass(frozen=True)
class LoadedModel:
    architecture: str
    network: Network
    reference: ModelReference
    # The longest sequence that its config speaks of, and the length that it is usually run at.
    context_window: int | None = None
    usual_length: int | None = None
    # The checkpoint's own defaults for generation, which a request's options replace.
    unapplied_defaults: dict[str, Any] = field(default_factory=dict)
    # Where generation stops, besides the tokenizer's end tokens.
    stop_tokens: tuple[str, ...] = ()
    # How KerasHub's own `generate` departs from the model, if it does.
    generate_fault: str | None = None
    # The classes whose heads `--backbone-only` has left out.
    left_out: Sequence[str] = ()


def read_keras_model(
    held: Any, graph: Graph, preprocessor: Any | None, backbone_only: bool = False
) -> LoadedModel:
    """`held` is a task, or a backbone that stands for its default task."""
    is_task = isinstance(held, keras_hub.models.Task)
    if backbone_only and is_task and not tasks.is_a_kind(type(held), "CausalLM"):
        tasks.require_text_model(type(held.backbone))
        return replace(_body(held.backbone, graph, preprocessor), left_out=[type(held).__name__])
    tasks.require_text_model(type(held))
    if tasks.is_a_kind(type(held), "MaskedLM"):
        return _masked_lm(precision.task_in_float32(held), graph, preprocessor)
    return _body(held, graph, preprocessor)


def _body(
    held: Any, graph: Graph, preprocessor: Any | None, head: TokenHead | None = None
) -> LoadedModel:
    own = head and Model(token_head=head)
    if graph == "traced":
        return traced_model(held, ASKED, preprocessor, own)
    try:
        return tuned_model(held, head)
    except UnsupportedError as error:
        return traced_model(held, reason_to_trace(error, graph), preprocessor, own)


def _masked_lm(task: Any, graph: Graph, preprocessor: Any | None) -> LoadedModel:
    try:
        head = heads.read_masked_lm(task)
    except UnsupportedError as error:
        reason = str(error).partition(" Use --")[0].rstrip(".")
        raise UnservableHeadError(type(task).__name__, reason) from error
    found = _body(task.backbone, graph, preprocessor, head)

    @contextmanager
    def with_head(template: InputTemplate) -> Iterator[Any]:
        with found.reference.open(template) as forward:
            yield MaskedLMForward(forward, task.masked_lm_head)

    return replace(found, reference=found.reference._replace(open=with_head))


def reason_to_trace(error: UnsupportedError, graph: Graph) -> str:
    """What the tuned graph refused, as a clause. It raises if no other graph is allowed."""
    cause = str(error).partition(" Use --tokenizer-only")[0].partition("; it covers")[0].rstrip(".")
    if graph == "tuned":
        raise UnsupportedError(f"{cause}. Use --graph auto, which traces such a model.") from error
    return cause if cause.startswith("tfexport") else cause[0].lower() + cause[1:]


def tuned_model(held: Any, masked_lm: TokenHead | None = None) -> LoadedModel:
    if changed := next(tasks.overrides(held), None):
        raise UnsupportedError(f"The model has its own {changed}.")
    task = held if tasks.has_head(type(held)) else None
    backbone = held.backbone if isinstance(held, keras_hub.models.Task) else held
    architecture, text_only = for_keras_class(type(backbone)), tasks.takes_media(backbone)
    if task:
        backbone = (task := precision.task_in_float32(task)).backbone
    else:
        backbone = precision.in_float32(getattr(backbone, "text_encoder", backbone))
    weights = architecture.from_keras(backbone)
    if task and weights.decoder:
        # Its preprocessor may mask a token inside the text, and the tuned decoder has no such mask.
        raise UnsupportedError(f"tfexport does not cover {type(task).__name__}.")
    if task:
        sentence = heads.read_sentence_head(task)
        classifier = None if sentence else heads.read_classifier(task)
        weights = weights._replace(sentence=sentence, classifier=classifier)
    if masked_lm:
        weights = weights._replace(token_head=heads.tied(masked_lm, backbone, weights.body.tokens))
    forward = KerasForward(backbone, (weights.decoder or weights.body).spec, task)
    return LoadedModel(
        type(task or backbone).__name__,
        TunedNetwork(weights, text_only),
        ModelReference("keras-hub", "KerasHub's model", lambda _: nullcontext(forward)),
        _window(backbone),
        stop_tokens=architecture.keras_stop_tokens,
    )


def traced_model(
    held: Any, reason: str, preprocessor: Any | None, heads: Model | None = None
) -> LoadedModel:
    """`heads` are a checkpoint's own, to be run on the states of the bare backbone."""
    if not isinstance(held, keras_hub.models.Task):
        is_bare = heads and not heads.lm_head
        held = (
            precision.in_float32(held)
            if is_bare
            else tasks.default_task(precision.in_float32(held))
        )
    else:
        held = precision.task_in_float32(held)
    changed = list(tasks.overrides(held))
    if own := next((name for name in changed if name.endswith(".generate")), None):
        raise UnsupportedError(
            f"{own} runs in Python, and no graph can follow it. Move that logic to generate_step, "
            "or export KerasHub's own task over the same backbone."
        )
    dummies = preprocessors.media_dummies(preprocessor) if preprocessor else {}
    network = TracedNetwork(held, reason, dummies, heads or Model())
    stops = tasks.stop_ids(held, preprocessor) if network.generates and preprocessor else []
    forward = partial(CustomForward if changed else TracedForward, network)
    return LoadedModel(
        type(held).__name__,
        network,
        ModelReference(
            "keras", "the Keras model called in Python", lambda x: nullcontext(forward(x))
        ),
        _window(network.backbone),
        stop_tokens=tuple(preprocessor.tokenizer.id_to_token(id_) for id_ in stops if preprocessor),
        generate_fault=next(
            (fault for name, fault in GENERATE_FAULTS.items() if tasks.is_a_kind(type(held), name)),
            None,
        ),
    )


def _window(backbone: Any) -> int | None:
    return next(filter(None, (getattr(backbone, name, None) for name in _WINDOWS)), None)
