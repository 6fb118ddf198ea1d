"""Reads all that a source gives an export. Everything that can be refused is refused here."""

from dataclasses import dataclass, replace

import keras_hub

from tfexport.errors import InputError, UnservableHeadError, UnsupportedError
from tfexport.format.export_options import ExportOptions
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.models.kerashub import tasks
from tfexport.models.network import Network, TunedNetwork
from tfexport.models.traced.network import UnknownHead
from tfexport.models.tuned.weights import TokenHead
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
    """A bundle has the parts of a source that an export is built from, with the options applied."""

    source: Source
    tokenizer: LoadedTokenizer
    preprocessor: Preprocessor
    # The template of `preprocess`.
    template: InputTemplate
    # The template of the texts that the model embeds. Only for a decoder can it have another
    # length than `template`.
    model_template: InputTemplate
    model: LoadedModel | None = None
    generation: GenerationSettings | None = None
    user_model: LoadedUserModel | None = None
    # What the user must be told about how the source and its model were read.
    user_warnings: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        """Returns the number of parameters. A user's model includes those of its backbone."""
        if self.user_model:
            return self.user_model.parameters
        return self.model.network.parameters if self.model else 0


def load_bundle(source: Source, options: ExportOptions) -> ModelBundle:
    """Reads the source's tokenizer and model, and refuses the options that do not fit them."""
    bundle = _read(source, options)
    if options.context_window and not bundle.model:
        raise InputError("--context-window is for a transformer, and this export has none.")
    network = bundle.model.network if bundle.model else None
    if options.labels is not None:
        network = _with_labels(network, tuple(options.labels))
    if options.no_answer != "auto":
        network = _with_no_answer(network, options.no_answer == "allow")
    if isinstance(network, TunedNetwork) and not bundle.user_model:
        network = replace(network, dtype=options.dtype, speculates=options.speculation)
    elif options.dtype != "float32":
        why = "is traced from its own code" if bundle.parameters else "has no model"
        raise UnsupportedError(
            f"--dtype {options.dtype} needs the tuned graph, and this export {why}.",
            "Leave it out.",
        )
    if bundle.model and network:
        bundle = replace(bundle, model=replace(bundle.model, network=network))
    return bundle


def _with_labels(network: Network | None, labels: tuple[str, ...]) -> Network:
    """Applies `--labels` to the classifier, or else to the token head."""
    head = (network.classifier or network.token_head) if network else None
    if not (network and head and head.labels):
        raise InputError("--labels names classes, and this export has no classify or tag.")
    if len(labels) != len(head.labels):
        raise InputError(
            f"--labels has {count(len(labels), 'name')}, and the model has "
            f"{len(head.labels)}. Give one for each class, in order."
        )
    labelled = head._replace(labels=labels)
    return network.with_head("classifier" if network.classifier else "token_head", labelled)


def _with_no_answer(network: Network | None, may_abstain: bool) -> Network:
    if not (network and network.token_head and network.token_head.kind == "answer"):
        raise InputError("--no-answer is for a model that answers questions. Leave it out.")
    return network.with_head("token_head", network.token_head._replace(may_abstain=may_abstain))


def _read(source: Source, options: ExportOptions) -> ModelBundle:
    bundle = _read_tokenizer(source, options)
    attached = source.attached
    # A task's own signatures need our tokenizer, and a plain model's `predict` does not.
    is_plain = attached is not None and not isinstance(attached, keras_hub.models.Task)
    wants_model = options.with_model or (is_plain and not options.tokenizer_only)
    if not (source.has_model and wants_model):
        return bundle

    step("Reading the model")
    if options.backbone_only:
        if is_plain:
            raise InputError(
                f"This {type(attached).__name__} is no KerasHub task, so only you know which part "
                "is its backbone. Export that part, and leave out --backbone-only."
            )
        return _with_model(bundle, source.model(bundle.tokenizer, options), options)
    is_user_model = attached is not None and tasks.is_user_model(type(attached))
    if not is_user_model or (tasks.has_head(type(attached)) and source.frames_text):
        try:
            bundle = _with_model(bundle, source.model(bundle.tokenizer, options), options)
        except UnknownHead:
            if attached is None:
                raise
            # `predict` serves whatever a model gives.
            is_user_model = True
    return _with_user_model(bundle, options) if is_user_model else bundle


def _read_tokenizer(source: Source, options: ExportOptions) -> ModelBundle:
    """Returns the bundle with no model yet."""
    step("Reading the tokenizer")
    if options.cache == "track":
        tokenizer = source.tracked_tokenizer()
    else:
        tokenizer = source.tokenizer(options.match, options.special_tokens == "parse")
        if tokenizer.match != "keras-graph":
            # This refuses a pipeline that cannot be compiled, before any weights are fetched.
            describe(tokenizer.pipeline)
    if tokenizer.is_absent and options.tokenizer_only:
        raise InputError("This model holds no tokenizer. Leave out --tokenizer-only.")
    preprocessor = source.preprocessor(tokenizer)
    length = options.sequence_length or preprocessor.default_length or DEFAULT_LENGTH
    template = preprocessor.template(length)
    # One slot is the text's.
    num_special = len(template.single) - 1
    if template.length < num_special:
        raise InputError(
            f"--sequence-length must be at least {num_special}, for the special tokens."
        )
    return ModelBundle(source, tokenizer, preprocessor, template, template)


def _token_head_obstacle(head: TokenHead, vocab_size: int, bundle: ModelBundle) -> str | None:
    """Returns a clause that says what the tokenizer lacks for `head`, if it lacks anything."""
    if head.kind == "fill_mask":
        mask = bundle.tokenizer.mask
        if not (mask and mask[1] < vocab_size):
            return "the tokenizer has no mask token that the model knows"
        if not bundle.tokenizer.parse_special:
            return "--special-tokens text reads a mask as plain text"
    if head.kind == "answer" and not (bundle.template.pair and bundle.template.pair[0].id >= 0):
        return "the tokenizer opens a question with no special token"
    return None


def _context_window(model: LoadedModel, options: ExportOptions) -> int | None:
    """Returns the most tokens that a row may have, if the model or the options say."""
    limit = model.network.max_length or model.context_window
    if limit and (options.context_window or 0) > limit:
        raise InputError(f"--context-window must be at most {limit}, which is the model's own.")
    return options.context_window or limit


def _model_template(
    bundle: ModelBundle, model: LoadedModel, context_window: int | None, options: ExportOptions
) -> InputTemplate:
    """Returns the template of the texts that the model embeds, at a length that fits it."""
    network, preprocessor = model.network, bundle.preprocessor
    if network.has_encoder and context_window and (options.sequence_length or 0) > context_window:
        raise InputError(
            f"--sequence-length must be at most {context_window}, the encoder's window."
        )
    preferred = options.sequence_length or model.usual_length or preprocessor.default_length
    length = min(filter(None, (preferred, context_window)), default=DEFAULT_LENGTH)
    template = bundle.template
    if length != template.length:
        template = preprocessor.template(length)
    answers = network.token_head and network.token_head.kind == "answer"
    prompt = network.classifier.pair_prompt if network.classifier else None
    if prompt and template.length < (least := 2 * len(prompt.closing_ids) + 1):
        raise InputError(f"--sequence-length must be at least {least}, for the prompt.")
    takes_pairs = (network.classifier or answers) and template.pair
    room = template.room(2 if takes_pairs else 1)
    if room < 1:
        raise InputError(
            f"--sequence-length must be at least {template.length - room + 1}, for the special "
            "tokens and one more."
        )
    return template


def _with_model(bundle: ModelBundle, model: LoadedModel, options: ExportOptions) -> ModelBundle:
    network = model.network
    head = network.token_head
    if head and (why_not_rebuilt := _token_head_obstacle(head, network.vocab_size, bundle)):
        raise UnservableHeadError(model.architecture, why_not_rebuilt)
    context_window = _context_window(model, options)
    model_template = _model_template(bundle, model, context_window, options)
    generation = None
    if network.generates:
        generation = bundle.source.generation(bundle.tokenizer, model)
        # With no limit of the model's own, this is the length that it is usually run at.
        prompt = replace(generation.prompt, length=context_window or bundle.template.length)
        generation = replace(generation, prompt=prompt)
    return replace(
        bundle,
        template=model_template if network.has_encoder else bundle.template,
        model_template=model_template,
        model=model,
        generation=generation,
        user_warnings=(*bundle.user_warnings, *model.user_warnings),
    )


def _with_user_model(bundle: ModelBundle, options: ExportOptions) -> ModelBundle:
    source = bundle.source
    class_name = type(source.attached).__name__
    if options.graph == "tuned":
        raise UnsupportedError(
            f"This {class_name} is your own, so only its own code can run it.", "Use --graph auto."
        )
    user_model = read_user_model(
        source.attached, source.attached_preprocessor, bundle.tokenizer.is_absent
    )
    first = user_model.candidates[0]
    if options.sequence_length and (user_model.preprocessor or first.takes_strings):
        raise InputError(
            f"This {class_name} comes with a layer that sets its length. Set it there, and leave "
            "out --sequence-length."
        )
    if first.width and not (options.sequence_length or user_model.preprocessor or bundle.model):
        template = bundle.preprocessor.template(first.width)
        bundle = replace(bundle, template=template, model_template=template)
    return replace(bundle, user_model=user_model)
