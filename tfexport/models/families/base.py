"""The base class of the model families, the lookup of a source's family, and shared helpers."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from tfexport.discovery import subclasses_in
from tfexport.errors import InputError, UnsupportedError
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.tuned.spec import Activation
from tfexport.models.tuned.weights import Classifier, Dense, LazyWeight, Linear, Model, TokenHead

# This maps the name that a Transformers config gives an activation to tfexport's name for it.
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "quick_gelu": "quick-gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_USE_TOKENIZER_ONLY = "Use --tokenizer-only to export the tokenizer alone."
# A question-answering head gives each token a start logit and an end logit.
_SPAN_LOGITS = 2


class UnknownFamilyError(UnsupportedError):
    """No family of the tuned graph reads a model type or a backbone. `fix` lists those covered."""

    def __init__(self, name: str, covered: Iterable[str]) -> None:
        super().__init__(
            f"tfexport does not cover {name}.",
            f"It covers {', '.join(sorted(covered))}. {_USE_TOKENIZER_ONLY}",
        )


class UnfollowedSettingError(UnsupportedError):
    """A config has a value that the tuned graph cannot follow. `setting` is it, as `name=value`."""

    def __init__(self, name: str, value: object) -> None:
        self.setting = f"{name}={value!r}"
        super().__init__(
            f"The model's config has {self.setting}, which tfexport does not cover.",
            _USE_TOKENIZER_ONLY,
        )


class Architecture:
    """A subclass reads one family of models into the tuned graph's `Model`.

    Each subclass in this package is found by its `model_types` and `keras_classes`. A `config` is
    the one that Transformers' `AutoConfig` gives, or its text part. Every method returns lazy
    weights, which are read only when the graph is built.
    """

    # These are the values of `model_type` in config.json that the family reads.
    model_types: tuple[str, ...] = ()
    # These are the names of the KerasHub backbone classes that the family reads.
    keras_classes: tuple[str, ...] = ()
    # This pattern matches what a checkpoint may put before the names of the backbone's weights.
    prefix: str = r"model\."
    # This Transformers class loads the backbone with no head.
    encoder_class: str = "AutoModel"
    # KerasHub's `generate` stops at these tokens, besides the tokenizer's end tokens.
    keras_stop_tokens: tuple[str, ...] = ()
    # This is the name of the last layer of the family's `…ForQuestionAnswering`.
    qa_outputs_name = "qa_outputs"
    # Transformers lets a config's `is_causal` override all attention. This is the value that
    # changes nothing, or None if every value would change something.
    is_causal: bool | None = True
    # The family follows, or refuses by name, these settings of its config. A setting that is
    # neither here nor in `harmless_settings` stops the export, unless it has its default value.
    settings: tuple[str, ...] = ()
    # These settings of its config change no answer, whatever their values.
    harmless_settings: tuple[str, ...] = ()
    # This pattern matches the tensors that Transformers also drops with no change to any answer.
    ignored_tensors = r"lm_head\.weight"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        """Returns the backbone of a Transformers checkpoint, with its LM head if it generates.

        Refuse what cannot be followed first, since the first use of `checkpoint` downloads it.
        """
        raise NotImplementedError

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        """Returns the head of a `…ForSequenceClassification`."""
        raise NotImplementedError

    def masked_lm(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        """Returns the head of a `…ForMaskedLM`.

        A family that defines this also gets heads for token classification and question answering.
        """
        raise NotImplementedError

    def head_hidden_layers(self, config: Any, checkpoint: Checkpoint) -> tuple[Dense, ...]:
        """Returns the layers that a head for tokens or for answers has before its last one."""
        return ()

    def token_classification_head(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        """Returns the head of a `…ForTokenClassification`."""
        output = Dense(checkpoint.linear("classifier", None, config.hidden_size))
        layers = (*self.head_hidden_layers(config, checkpoint), output)
        return TokenHead("tag", layers, labelled_classifier(config, layers).labels)

    def question_answering_head(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        """Returns the head of a `…ForQuestionAnswering`."""
        output = Dense(checkpoint.linear(self.qa_outputs_name, _SPAN_LOGITS, config.hidden_size))
        return TokenHead("answer", (*self.head_hidden_layers(config, checkpoint), output))

    def from_keras(self, backbone: Any) -> Model:
        """Returns the weights of a KerasHub backbone, with its LM head if it generates."""
        raise NotImplementedError

    @property
    def classifies(self) -> bool:
        """Tells whether the family defines `classifier`."""
        return type(self).classifier is not Architecture.classifier

    @property
    def has_token_heads(self) -> bool:
        """Tells whether the family defines `masked_lm`, and so has the other token heads too."""
        return type(self).masked_lm is not Architecture.masked_lm


def architectures() -> list[Architecture]:
    """Returns an instance of every family in this package."""
    return [cls() for cls in subclasses_in(__package__, Architecture)]


def for_model_type(model_type: object) -> Architecture:
    """Returns the family that reads a config's `model_type`, or raises `UnknownFamilyError`."""
    families = {name: family for family in architectures() for name in family.model_types}
    if str(model_type) not in families:
        raise UnknownFamilyError(f"the model_type {model_type!r}", families)
    return families[str(model_type)]


def for_keras_class(backbone: type) -> Architecture:
    """Returns the family of a backbone class or of its nearest base.

    It raises `UnknownFamilyError` if there is none.
    """
    families = {name: family for family in architectures() for name in family.keras_classes}
    for cls in backbone.__mro__:
        if cls.__name__ in families:
            return families[cls.__name__]
    raise UnknownFamilyError(backbone.__name__, families)


def refuse_setting(name: str, value: object) -> NoReturn:
    """Raises `UnfollowedSettingError` for a config in which the setting `name` has `value`."""
    raise UnfollowedSettingError(name, value)


def require(config: Any, **values: object) -> None:
    """Refuses a config in which one of these settings has another value. An unset one passes."""
    for name, required in values.items():
        value = getattr(config, name, None)
        if value not in (required, None):
            refuse_setting(name, value)


def activation(config: Any, setting: str) -> Activation:
    """Returns the activation that the config names under `setting`, or refuses the config."""
    value = getattr(config, setting)
    if str(value) not in _ACTIVATIONS:
        refuse_setting(setting, value)
    return _ACTIVATIONS[str(value)]


def default_head_dim(width: int, heads: int) -> int:
    """Returns the size of an attention head, where the heads share the hidden size equally."""
    if heads < 1 or width % heads:
        raise InputError(
            f"config.json has {heads} heads, which does not fit a width of {width}.",
            "Save or download the model again.",
        )
    return width // heads


def token_embeddings(config: Any, checkpoint: Checkpoint, name: str, head_name: str) -> LazyWeight:
    """Returns the embeddings `[vocabulary, width]`, which a tied head may hold instead."""
    tied_to = head_name if config.tie_word_embeddings else None
    return checkpoint.embeddings(name, config.hidden_size, tied_to)


def lm_head(config: Any, checkpoint: Checkpoint, embeddings_name: str) -> Linear | None:
    """Returns the LM head, whose kernel is `[vocabulary, width]`.

    It returns None for an untied backbone that was saved without its head, as embedding models are.
    """
    class_names = config.architectures or ()
    names_a_head = any("For" in name or "LMHead" in name for name in class_names)
    # sentence-transformers saves the backbone alone, under the config that it started from.
    is_sentence_transformer = (
        any(checkpoint.folder.glob("sentence_*_config.json"))
        or (checkpoint.folder / "modules.json").is_file()
    )
    is_tied = config.tie_word_embeddings
    may_lack_head = is_sentence_transformer or not names_a_head
    if may_lack_head and not is_tied and not checkpoint.get("lm_head.weight"):
        return None
    return Linear(checkpoint.tied_weight("lm_head.weight", embeddings_name, is_tied))


def masked_lm_decoder(
    config: Any, checkpoint: Checkpoint, name: str, embeddings_name: str, bias_names: Sequence[str]
) -> Dense:
    """Returns the last layer of a masked language model, whose kernel is `[vocabulary, width]`.

    Its bias, `[vocabulary]`, is the first of `bias_names` in the checkpoint. With no names, it has
    no bias.
    """
    kernel = checkpoint.tied_weight(f"{name}.weight", embeddings_name, config.tie_word_embeddings)
    if not bias_names:
        return Dense(Linear(kernel))
    bias = checkpoint.weight(_first_stored(checkpoint, bias_names), kernel.shape[0])
    return Dense(Linear(kernel, bias))


def shared_embeddings_name(checkpoint: Checkpoint) -> str:
    """Returns the name under which an encoder-decoder's tied embeddings were saved.

    A checkpoint may keep them under any one of the modules that share them.
    """
    modules = ("shared", "decoder.embed_tokens", "encoder.embed_tokens", "lm_head")
    return _first_stored(checkpoint, [f"{module}.weight" for module in modules])


def _first_stored(checkpoint: Checkpoint, names: Sequence[str]) -> str:
    """Returns the first name that the checkpoint has, or else the first, for an error to quote."""
    return next((name for name in names if checkpoint.get(name)), names[0])


def labelled_classifier(config: Any, layers: Sequence[Dense], num_classes: int = 0) -> Classifier:
    """Returns a classifier of `layers`, with the config's labels.

    A traced head has no layers here, and gives `num_classes` instead.
    """
    num_classes = num_classes or layers[-1].linear.kernel.shape[0]
    id2label = config.id2label
    # An adapter brings its own number of classes, and a config may name none.
    if all(label == f"LABEL_{id_}" for id_, label in id2label.items()):
        id2label = {id_: f"LABEL_{id_}" for id_ in range(num_classes)}
    if set(id2label) != set(range(num_classes)):
        raise InputError(
            f"id2label in config.json does not name exactly the head's {num_classes} classes.",
            f"Number its labels from 0 to {num_classes - 1}.",
        )
    labels = tuple(str(id2label[id_]) for id_ in range(num_classes))
    is_independent = num_classes == 1 or config.problem_type == "multi_label_classification"
    return Classifier(tuple(layers), labels, "sigmoid" if is_independent else "softmax")
