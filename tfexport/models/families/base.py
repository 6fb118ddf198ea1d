"""What a family must say about itself, and how a source finds its family."""

from collections.abc import Sequence
from typing import Any, NoReturn

from tfexport.discovery import subclasses_in
from tfexport.errors import InputError, UnsupportedError
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.tuned.spec import Activation
from tfexport.models.tuned.weights import Classifier, Dense, LazyWeight, Linear, Model, TokenHead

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


class Architecture:
    """Each subclass in this package is found by its `model_types` and `keras_classes`.

    A `config` is the one that Transformers' `AutoConfig` gives, or its text part.
    """

    model_types: tuple[str, ...] = ()
    keras_classes: tuple[str, ...] = ()
    # A pattern for what a checkpoint may put before the names of the body's weights.
    prefix: str = r"model\."
    # The class in Transformers, for the body with no head.
    encoder_class: str = "AutoModel"
    # Where KerasHub's `generate` stops, besides the tokenizer's end tokens.
    keras_stop_tokens: tuple[str, ...] = ()
    # The last layer of its `…ForQuestionAnswering`.
    answer_name = "qa_outputs"
    # Transformers lets a config's `is_causal` override all attention. This value changes nothing.
    is_causal: bool | None = True
    # The settings of its config that it follows or refuses by name, and those that change nothing.
    # Any other stops the export, unless it has its default value.
    settings: tuple[str, ...] = ()
    harmless_settings: tuple[str, ...] = ()
    # A pattern for tensors that Transformers also drops without a change to any answer.
    spare_tensors = r"lm_head\.weight"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        """Refuse what cannot be followed first: the first use of `checkpoint` downloads it."""
        raise NotImplementedError

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        """The head of a `…ForSequenceClassification`."""
        raise NotImplementedError

    def masked_lm(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        """The head of a `…ForMaskedLM`. A family that has one gets the other token heads too."""
        raise NotImplementedError

    def token_layers(self, config: Any, checkpoint: Checkpoint) -> tuple[Dense, ...]:
        """What a `…ForTokenClassification` or `…ForQuestionAnswering` has before its last layer."""
        return ()

    def tagger(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        last = Dense(checkpoint.linear("classifier", None, config.hidden_size))
        layers = *self.token_layers(config, checkpoint), last
        return TokenHead("tag", layers, labelled(config, layers).labels)

    def answerer(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        last = Dense(checkpoint.linear(self.answer_name, 2, config.hidden_size))
        return TokenHead("answer", (*self.token_layers(config, checkpoint), last))

    def from_keras(self, backbone: Any) -> Model:
        raise NotImplementedError

    def converter_config(self, config: Any) -> dict[str, Any]:
        """The config as KerasHub's converter must be given it, to serve as a reference."""
        return config.to_dict()

    def adapt_converted(self, backbone: Any, model: Model) -> None:
        """Sets what the converter leaves at KerasHub's default."""
        for layer in backbone._flatten_layers():
            if hasattr(layer, "epsilon"):
                layer.epsilon = model.body.blocks.mlp_norm.epsilon

    @property
    def classifies(self) -> bool:
        return type(self).classifier is not Architecture.classifier

    @property
    def has_token_heads(self) -> bool:
        return type(self).masked_lm is not Architecture.masked_lm


def architectures() -> list[Architecture]:
    return [cls() for cls in subclasses_in(__package__, Architecture)]


def for_model_type(model_type: object) -> Architecture:
    known = {name: found for found in architectures() for name in found.model_types}
    return known.get(str(model_type)) or _refuse_family(f"the model_type {model_type!r}", known)


def for_keras_class(backbone: type) -> Architecture:
    known = {name: found for found in architectures() for name in found.keras_classes}
    own = (known[cls.__name__] for cls in backbone.__mro__ if cls.__name__ in known)
    return next(own, None) or _refuse_family(backbone.__name__, known)


def _refuse_family(name: str, known: dict[str, Architecture]) -> NoReturn:
    raise UnsupportedError(
        f"tfexport does not cover {name}; it covers {', '.join(sorted(known))}. Use "
        "--tokenizer-only to export the tokenizer alone."
    )


def refuse_setting(name: str, value: object) -> NoReturn:
    raise UnsupportedError(
        f"The model's config has {name}={value!r}, which tfexport does not cover. Use "
        "--tokenizer-only to export the tokenizer alone."
    )


def require(config: Any, **values: object) -> None:
    """Refuse a config in which one of these settings has another value."""
    for name, wanted in values.items():
        if (value := getattr(config, name, None)) not in (wanted, None):
            refuse_setting(name, value)


def activation(config: Any, name: str) -> Activation:
    value = getattr(config, name)
    return _ACTIVATIONS.get(str(value)) or refuse_setting(name, value)


def head_dim(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise InputError(
            f"config.json has {heads} heads, which does not fit a width of {width}. Save or "
            "download the model again."
        )
    return width // heads


def token_table(config: Any, checkpoint: Checkpoint, name: str, head: str) -> LazyWeight:
    """Returns the embeddings `[vocabulary, width]`, which a tied `head` may hold instead."""
    return checkpoint.table(name, config.hidden_size, head if config.tie_word_embeddings else None)


def lm_head(config: Any, checkpoint: Checkpoint, table: str) -> Linear | None:
    """None for an untied body that was saved without its head, as embedding models are."""
    is_body = not any("For" in name or "LMHead" in name for name in config.architectures or ())
    # sentence-transformers saves the body alone, under the config that it started from.
    is_body |= any(checkpoint.folder.glob("sentence_*_config.json"))
    is_body |= (checkpoint.folder / "modules.json").is_file()
    if is_body and not (config.tie_word_embeddings or checkpoint.get("lm_head.weight")):
        return None
    return Linear(checkpoint.tied("lm_head.weight", table, config.tie_word_embeddings))


def vocabulary_layer(
    config: Any, checkpoint: Checkpoint, name: str, table: str, *biases: str
) -> Dense:
    """The last layer of a masked language model. Its bias is the first of `biases` in the file."""
    kernel = checkpoint.tied(f"{name}.weight", table, config.tie_word_embeddings)
    bias = next(filter(checkpoint.get, biases), next(iter(biases), None))
    return Dense(Linear(kernel, bias and checkpoint.weight(bias, kernel.shape[0])))


def shared_table(checkpoint: Checkpoint) -> str:
    """The name under which an encoder and decoder's tied table was saved: it may be any of them."""
    modules = "shared", "decoder.embed_tokens", "encoder.embed_tokens", "lm_head"
    names = [f"{module}.weight" for module in modules]
    return next(filter(checkpoint.get, names), names[0])


def labelled(config: Any, layers: Sequence[Dense], **options: Any) -> Classifier:
    """A classifier with the config's labels."""
    classes, names = layers[-1].linear.kernel.shape[0], config.id2label
    # An adapter brings its own number of classes, and a config may name none.
    if all(name == f"LABEL_{number}" for number, name in names.items()):
        names = {number: f"LABEL_{number}" for number in range(classes)}
    if set(names) != set(range(classes)):
        raise InputError(
            f"id2label in config.json does not name exactly the head's {classes} classes. Number "
            f"its labels from 0 to {classes - 1}."
        )
    labels = tuple(str(names[number]) for number in range(classes))
    is_independent = classes == 1 or config.problem_type == "multi_label_classification"
    return Classifier(tuple(layers), labels, "sigmoid" if is_independent else "softmax", **options)
