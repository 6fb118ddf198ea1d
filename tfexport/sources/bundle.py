"""All that a source gives an export. Everything that can be refused is refused here."""

from dataclasses import dataclass, replace
from typing import Any

import keras_hub

from tfexport.errors import InputError, UnservableHeadError, UnsupportedError
from tfexport.format.export_options import ExportOptions
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.models.kerashub import tasks
from tfexport.models.traced.network import UnknownHead
from tfexport.progress import count, step
from tfexport.sources.keras.model import LoadedModel
from tfexport.sources.keras.user_model import LoadedUserModel, read_user_model
from tfexport.sources.preprocessors import Preprocessor
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.input_template import DEFAULT_LENGTH, InputTemplate
from tfexport.tokenizer.reader import describe


@dataclass(frozen=True)
class ModelBundle:
    source: Source
    tokenizer: LoadedTokenizer
    preprocessor: Preprocessor
    # For `preprocess`. Only a decoder's `model_template`, which embeds, can have another length.
    template: InputTemplate
    model_template: InputTemplate
    model: LoadedModel | None = None
    generation: GenerationSettings | None = None
    user_model: LoadedUserModel | None = None

    @property
    def parameters(self) -> int:
        whole = self.user_model or (self.model and self.model.network)
        return whole.parameters if whole else 0


def load_bundle(source: Source, options: ExportOptions) -> ModelBundle:
    bundle = _read(source, options)
    if options.context_window and not bundle.model:
        raise InputError("--context-window is for a transformer, and this export has none.")
    _apply_to_heads(bundle.model.network if bundle.model else None, options)
    if bundle.model and not (bundle.user_model or bundle.model.network.is_traced):
        network = bundle.model.network
        network.dtype, network.speculates = options.dtype, options.speculation
    elif options.dtype != "float32":
        why = "is traced from its own code" if bundle.parameters else "has no model"
        raise UnsupportedError(
            f"--dtype {options.dtype} needs the tuned graph, and this export {why}. Leave it out."
        )
    return bundle


def _apply_to_heads(network: Any, options: ExportOptions) -> None:
    if options.labels is not None:
        name = "classifier" if network and network.classifier else "token_head"
        if not ((head := getattr(network, name, None)) and head.labels):
            raise InputError("--labels names classes, and this export has no classify or tag.")
        if len(options.labels) != len(head.labels):
            raise InputError(
                f"--labels has {count(len(options.labels), 'name')}, and the model has "
                f"{len(head.labels)}. Give one for each class, in order."
            )
        setattr(network, name, head._replace(labels=tuple(options.labels)))
    if options.no_answer != "auto":
        if not ((head := network and network.token_head) and head.kind == "answer"):
            raise InputError("--no-answer is for a model that answers questions. Leave it out.")
        network.token_head = head._replace(may_abstain=options.no_answer == "allow")


def _read(source: Source, options: ExportOptions) -> ModelBundle:
    step("Reading the tokenizer")
    if options.cache == "track":
        tokenizer = source.tracked_tokenizer()
    else:
        tokenizer = source.tokenizer(options.match, options.special_tokens == "parse")
        if tokenizer.match != "keras-graph":
            describe(tokenizer.pipeline)
    if tokenizer.is_absent and options.tokenizer_only:
        raise InputError("This model holds no tokenizer. Leave out --tokenizer-only.")
    preprocessor, asked = source.preprocessor(tokenizer), options.sequence_length
    template = preprocessor.template(asked or preprocessor.default_length or DEFAULT_LENGTH)
    if template.length < (frame := len(template.single) - 1):
        raise InputError(f"--sequence-length must be at least {frame}, for the special tokens.")
    bundle = ModelBundle(source, tokenizer, preprocessor, template, template)
    attached = source.attached
    # A task's own signatures need our tokenizer, and a plain model's `predict` does not.
    is_plain = attached is not None and not isinstance(attached, keras_hub.models.Task)
    if not source.has_model or not (
        options.with_model or (is_plain and not options.tokenizer_only)
    ):
        return bundle

    step("Reading the model")
    if options.backbone_only:
        if is_plain:
            raise InputError(
                f"This {type(attached).__name__} is no KerasHub task, so only you know which part "
                "is its backbone. Export that part, and leave out --backbone-only."
            )
        return _with_model(bundle, source.model(tokenizer, options.graph, True), options)
    is_users = attached is not None and tasks.is_user_model(type(attached))
    if not is_users or (tasks.has_head(type(attached)) and source.frames_text):
        try:
            bundle = _with_model(bundle, source.model(tokenizer, options.graph), options)
        except UnknownHead:
            if attached is None:
                raise
            is_users = True
    return _with_user_model(bundle, options) if is_users else bundle


def _obstacle(network: Any, bundle: ModelBundle) -> str | None:
    """What the tokenizer lacks for the model's token head."""
    mask, kind = bundle.tokenizer.mask, network.token_head.kind
    if kind == "fill_mask" and not (mask and mask[1] < network.entries):
        return "the tokenizer has no mask token that the model knows"
    if kind == "fill_mask" and not bundle.tokenizer.parse_special:
        return "--special-tokens text reads a mask as plain text"
    if kind == "answer" and not (bundle.template.pair and bundle.template.pair[0].id >= 0):
        return "the tokenizer opens a question with no special token"
    return None


def _context_window(model: LoadedModel, options: ExportOptions) -> int | None:
    """Returns the most tokens that a row may have, if the model or the options say."""
    own, asked = model.network.max_length or model.context_window, options.context_window
    if own and (asked or 0) > own:
        raise InputError(f"--context-window must be at most {own}, which is the model's own.")
    return asked or own


def _with_model(bundle: ModelBundle, model: LoadedModel, options: ExportOptions) -> ModelBundle:
    preprocessor, template, network = bundle.preprocessor, bundle.template, model.network
    if network.token_head and (reason := _obstacle(network, bundle)):
        raise UnservableHeadError(model.architecture, reason)
    most, asked = _context_window(model, options), options.sequence_length
    if network.has_encoder and most and (asked or 0) > most:
        raise InputError(f"--sequence-length must be at most {most}, the encoder's window.")
    usual = asked or model.usual_length or preprocessor.default_length
    window = min(filter(None, (usual, most)), default=DEFAULT_LENGTH)
    own = template if window == template.length else preprocessor.template(window)
    answers = network.token_head and network.token_head.kind == "answer"
    if (room := own.room(1 + bool((network.classifier or answers) and own.pair))) < 1:
        raise InputError(
            f"--sequence-length must be at least {own.length - room + 1}, for the special tokens "
            "and one more."
        )
    generation = None
    if network.generates:
        found = bundle.source.generation(bundle.tokenizer, model)
        # With no limit of the model's own, this is the length that it is usually run at.
        generation = replace(found, prompt=replace(found.prompt, length=most or template.length))
    template = own if network.has_encoder else template
    return replace(
        bundle, template=template, model_template=own, model=model, generation=generation
    )


def _with_user_model(bundle: ModelBundle, options: ExportOptions) -> ModelBundle:
    source, kind = bundle.source, type(bundle.source.attached).__name__
    if options.graph == "tuned":
        raise UnsupportedError(
            f"This {kind} is your own, so only its own code can run it. Use --graph auto."
        )
    found = read_user_model(
        source.attached, source.attached_preprocessor, bundle.tokenizer.is_absent
    )
    first, asked = found.readings[0], options.sequence_length
    if asked and (found.preprocessor or first.takes_strings):
        raise InputError(
            f"This {kind} comes with a layer that sets its length. Set it there, and leave out "
            "--sequence-length."
        )
    if first.width and not (asked or found.preprocessor or bundle.model):
        template = bundle.preprocessor.template(first.width)
        bundle = replace(bundle, template=template, model_template=template)
    return replace(bundle, user_model=found)
