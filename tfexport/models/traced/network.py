"""Serves a KerasHub task or backbone by tracing its own code."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self
from unittest.mock import patch

import keras
import keras_hub
import numpy as np
import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.format.manifest_sections import GraphInfo
from tfexport.models.decoding.output_processor import OutputProcessor
from tfexport.models.decoding.prefill import in_groups
from tfexport.models.decoding.scheduler import Stepper
from tfexport.models.decoding.scoring import ScoreTable
from tfexport.models.hidden_states import HiddenStates, PaddedEncoder, hidden_states
from tfexport.models.kerashub.heads import numbered_classifier
from tfexport.models.kerashub.layers import lazy
from tfexport.models.kerashub.tasks import derives_from, is_stock, takes_media
from tfexport.models.network import Network, RowMemory, heads_of
from tfexport.models.traced.audit import require_servable
from tfexport.models.traced.features import hidden_states_of, input_specs, inputs_for
from tfexport.models.traced.padding import PaddingProbe, ignores_padding
from tfexport.models.traced.stepper import TracedStepper
from tfexport.models.traced.stock_ops import (
    failures_as_unsupported,
    ignoring_keras_warnings,
    stock_ops,
)
from tfexport.models.tuned.weights import Model, Pooling, SentenceHead, leaves_of, load
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import InputTemplate

_TRACING_FIX = "Write that in keras.ops for inputs of any length, or use --tokenizer-only."
# `score` holds the logits of this many tokens, or of one whole row.
_SCORED_TOKENS = 256
# The names under which KerasHub's backbones keep the size of a sliding window.
_SLIDING_WINDOWS = ("sliding_window", "sliding_window_size", "local_attention_window")
# For an estimate of memory: how many copies of its activations a forward pass holds, and the
# sizes that are assumed where a config names none.
_ACTIVATION_COPIES = 4
_ASSUMED_LAYERS = 32
_ASSUMED_HEADS = 32
# A probe is one row of this many tokens, run to learn how the model behaves.
_PROBE_LENGTH = 3
# A probe is padded to at most this width.
_PROBE_WIDTH = 24
_PROBE_SPEC = tf.TensorSpec([None, None], tf.int32)
# Values of up to 1 that differ by no more than this count as equal.
_TOLERANCE = 1e-5
# An encoder runs this many tokens in one pass, or fewer if every row is padded in full.
_GROUP_TOKENS = 512
_GROUP_TOKENS_IF_PADDED = 32

# `token_ids`, `padding_mask` and perhaps `segment_ids`, each `[rows, tokens]`.
BatchFeatures = Mapping[str, tf.Tensor]


class UnknownHead(UnsupportedError):
    """A classifier or an embedder gives something other than its kind of task does."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "Use --tokenizer-only to export the tokenizer alone.")


@dataclass(frozen=True, kw_only=True, eq=False)
class TracedNetwork(Network):
    """This runs a Keras model's own `call` inside the export's graphs."""

    is_traced: ClassVar[bool] = True
    owns_variables: ClassVar[bool] = False

    # The KerasHub task or backbone, and its backbone, which may be the same object.
    model: Any
    backbone: Any
    # The backbone's `keras.layers.Embedding` for tokens.
    embedding_layer: Any
    # A clause that says why the model is not on the tuned graph.
    reason: str
    # One row of what the preprocessor puts in the place of images and sound.
    dummies: Mapping[str, Any]
    # Whether `model` is a classifier or an embedder, which runs its head itself.
    has_head: bool
    # What such a classifier does to its logits: "linear", "softmax" or "sigmoid".
    final_activation: str = "linear"
    # The heads, with variables for their weights.
    loaded_heads: Model = field(default_factory=Model)
    # The answers of `needs_padding`, by its arguments. Copies of this network share them.
    _padding_cache: dict[tuple[int, int], bool] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: Any, reason: str, dummies: Mapping[str, Any], heads: Model) -> Self:
        """Probes `model` to learn its sizes, and refuses one that cannot be served.

        `heads` are lazy, and run on the hidden states of a model that has none of its own.
        """
        backbone = model.backbone if isinstance(model, keras_hub.models.Task) else model
        generates = derives_from(type(model), "CausalLM")
        has_encoder = "encoder_token_ids" in input_specs(model) or not generates
        embedding_layer = _token_embedding(backbone)
        windows = (getattr(backbone, name, None) for name in _SLIDING_WINDOWS)
        network = cls(
            model=model,
            backbone=backbone,
            embedding_layer=embedding_layer,
            reason=reason,
            dummies=dummies,
            has_head=derives_from(type(model), "TextClassifier", "TextEmbedder"),
            table=lazy(embedding_layer, "embeddings"),
            # The probe below tells.
            width=0,
            parameters=model.count_params(),
            has_encoder=has_encoder,
            generates=generates,
            text_only=takes_media(backbone),
            heads_by_kind=heads_of(heads),
            length_thresholds=sorted(
                {window for window in windows if isinstance(window, int) and window}
            ),
        )
        hidden, head_output = network._probe(_PROBE_LENGTH, 0)
        network = replace(network, width=hidden.shape[-1])
        if network.has_head:
            network = network._with_task_head(head_output)
        network._require_servable()
        lazy_heads = Model(
            classifier=network.classifier, sentence=network.sentence, token_head=network.token_head
        )
        return replace(network, loaded_heads=load(lazy_heads))

    def _with_task_head(self, output: Any) -> Self:
        """Returns a copy that describes the task's head, whose `output` must be `[1, width]`."""
        if not (tf.is_tensor(output) and output.shape.rank == 2 and output.dtype.is_floating):
            raise UnknownHead(f"This {type(self.model).__name__} gives no single vector a text.")
        network = replace(self, head_output_width=output.shape[1])
        if not derives_from(type(self.model), "TextClassifier"):
            return network.with_head("sentence", SentenceHead(("own",), (), False))
        activation = _final_activation(self.model, output.numpy())
        classifier = numbered_classifier((), output.shape[1], activation)._replace(pooling="own")
        return replace(network, final_activation=activation).with_head("classifier", classifier)

    def _require_servable(self) -> None:
        if getattr(self.backbone, "rope_scaling_type", None) == "su":
            raise UnsupportedError(
                "KerasHub's LongRoPE goes by the padded length, so a traced row would depend on "
                "its neighbours.",
                "Export the stock model with --graph tuned.",
            )
        if not any(_is_custom(layer) for layer in self.model._flatten_layers()):
            return
        specs = dict.fromkeys(("token_ids", "padding_mask", "segment_ids"), _PROBE_SPEC)
        with self._tracing():
            function = tf.function(self.run, autograph=False).get_concrete_function(specs)
        require_servable(function, self.model._flatten_layers())

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        failure = f"This {type(self.model).__name__} cannot be traced"
        with failures_as_unsupported(failure, _TRACING_FIX), stock_ops():
            yield

    def run(self, features: BatchFeatures) -> tuple[tf.Tensor, Any]:
        """Returns the hidden states `[rows, tokens, width]`, and the output of the task's head.

        The latter is `[rows, own_width]`, or None for a model with no head of its own.
        """
        backbone_outputs: list[Any] = []
        backbone_call = self.backbone.call

        def recording_call(*args: Any, **kwargs: Any) -> Any:
            backbone_outputs.append(backbone_call(*args, **kwargs))
            return backbone_outputs[-1]

        head_output = None
        if self.has_head:
            # A task gives no hidden states, so they are caught on their way to its head.
            with patch.dict(vars(self.backbone), call=recording_call):
                head_output = self._call(self.model, features)
        outputs = backbone_outputs[0] if backbone_outputs else self._call(self.backbone, features)
        return hidden_states_of(outputs), head_output

    def _call(self, model: Any, features: BatchFeatures) -> Any:
        """Calls the task or its backbone for inference, on features `[rows, tokens]`."""
        with ignoring_keras_warnings():
            return model(inputs_for(model, features, self.dummies), training=False)

    def logits(self, features: BatchFeatures) -> tf.Tensor:
        """Returns a language model's logits, `[rows, tokens, vocab_size]`."""
        if derives_from(type(self.model), "Gemma3nCausalLM"):
            # This task's own call has a copy of the embeddings from the moment that it was made.
            hidden = self._call(self.backbone, features)
            return self.backbone.language_model.token_embedding(hidden, reverse=True)
        return self._call(self.model, features)

    def _probe_inputs(self, width: tf.Tensor | int, pad_id: int) -> dict[str, tf.Tensor]:
        """Returns the features of one short row, each `[1, width]`."""
        mask = tf.sequence_mask([_PROBE_LENGTH], width)
        ids = tf.where(mask, (self.vocab_size // 2 + tf.range(width)) % self.vocab_size, pad_id)
        return {"token_ids": ids, "padding_mask": mask, "segment_ids": 0 * ids}

    def _probe(self, width: int, pad_id: int) -> tuple[tf.Tensor, Any]:
        """Runs one short row that is padded to `width`.

        Returns its states `[1, _PROBE_LENGTH, hidden_size]`, and the output of the task's head.
        """
        features = self._probe_inputs(width, pad_id)
        fix = "If it needs an image or sound, use --tokenizer-only."
        with failures_as_unsupported(
            f"This {type(self.model).__name__} does not run on text alone", fix
        ):
            hidden, head_output = self.run(features)
        return hidden[:, :_PROBE_LENGTH], head_output

    def needs_padding(self, length: int, pad_id: int) -> bool:
        """Tells whether padding a row to `length` changes its answer, as it does in FNet."""
        if (length, pad_id) not in self._padding_cache:
            self._padding_cache[length, pad_id] = self._probe_padding(length, pad_id)
        return self._padding_cache[length, pad_id]

    def _probe_padding(self, length: int, pad_id: int) -> bool:
        if self.generates:
            return False
        if length <= _PROBE_LENGTH:
            return True
        with tf.init_scope():
            unpadded = self._probe(_PROBE_LENGTH, pad_id)
            padded = self._probe(min(length, _PROBE_WIDTH), pad_id)
            are_equal = all(
                a is None or np.allclose(a, b, rtol=0, atol=_TOLERANCE * max(1, np.abs(b).max()))
                for a, b in zip(unpadded, padded, strict=True)
            )
            # KerasHub's own heads are smooth, so the hidden states show what they would do.
            has_custom_head = self.has_head and not is_stock(type(self.model))
            return not are_equal or (has_custom_head and not self._ignores_padding(pad_id))

    def _ignores_padding(self, pad_id: int) -> bool:
        """Tells whether padding provably changes no value inside the model."""

        def run(probe: PaddingProbe) -> None:
            features = self._probe_inputs(probe.width(_PROBE_LENGTH), pad_id)
            probe.watch(features)
            with self._tracing():
                self.run(features)

        with suppress(UnsupportedError, tf.errors.OpError):
            return ignores_padding(run, (), [()], _TOLERANCE)
        return False

    def graph_info(self, template: InputTemplate) -> GraphInfo:
        is_full = self.needs_padding(template.length, template.pad_id)
        return GraphInfo(
            kind="traced",
            reason=self.reason,
            padding="full" if is_full else "longest",
            text_only=self.text_only,
        )

    def row_memory(self, tokens: int) -> RowMemory:
        """KerasHub attends over a whole row at once, and gives logits for all of its tokens."""

        def largest_setting(pattern: str, default: int) -> int:
            config = self.backbone.get_config().items()
            sizes = (x for name, x in config if re.search(pattern, name) and isinstance(x, int))
            return max(sizes, default=default)

        layers = largest_setting("num_(hidden_)?layers", _ASSUMED_LAYERS)
        heads = largest_setting(r"num_(\w+_)?heads", _ASSUMED_HEADS)
        width = max(self.width, heads * largest_setting("head_dim", 0))
        # Each layer caches a key and a value for a token, and again for cross-attention.
        cached = 2 * layers * width if self.generates else 0
        if self.is_seq2seq:
            cached *= 2
        activations = heads * tokens + self.width + (self.vocab_size if self.generates else 0)
        size = tokens * tf.float32.size
        return RowMemory(size * cached, size * activations * _ACTIVATION_COPIES)

    def variables(self) -> Sequence[tf.Variable]:
        return [*(weight.value for weight in self.model.weights), *leaves_of(self.loaded_heads)]

    def release(self) -> None:
        """Frees nothing, since the weights belong to the Keras model."""

    def loaded_weights(self) -> Model:
        return self.loaded_heads

    def classifier_bias(self) -> np.ndarray | None:
        """Returns the bias of the classifier's last layer, `[classes]`, if there is one."""
        if not self.has_head:
            return super().classifier_bias()
        bias = getattr(_last_head_layer(self.model, "bias"), "bias", None)
        return None if bias is None else bias.numpy()

    def embeddings(self) -> tf.Tensor:
        """Returns the input embeddings in float32, `[vocab_size, embedding_dim]`."""
        return tf.cast(self.embedding_layer.embeddings, tf.float32)

    def hidden_states(
        self,
        rows: TokenRows,
        keep_tokens: tf.Tensor,
        poolings: Collection[Pooling],
        template: InputTemplate,
        decoder_start_id: int | None,
    ) -> HiddenStates:
        """Returns the pooled states `[rows, width]`, and if asked `[tokens, width]`."""
        length = template.length if self.needs_padding(template.length, template.pad_id) else None
        # With full padding, short rows cost as much as long ones.
        group_tokens = _GROUP_TOKENS_IF_PADDED if length else _GROUP_TOKENS
        forward = PaddedEncoder(self._encode, self.width, template.pad_id, length, group_tokens)
        with self._tracing():
            return hidden_states(
                forward, rows, keep_tokens, poolings, template.masked_id, self.head_output_width
            )

    def _encode(self, features: BatchFeatures) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns what `run` does, but with logits `[rows, classes]` for any probabilities."""
        hidden, output = self.run(features)
        if self.final_activation != "linear":
            # Keras keeps the logits on the output of these activations.
            odds = output / (1 - output) if self.final_activation == "sigmoid" else output
            output = getattr(output, "_keras_logits", tf.math.log(odds))
        return hidden, output

    def stepper(self, output_processor: OutputProcessor) -> Stepper:
        return TracedStepper(self.model, output_processor, self.dummies, self._tracing)

    def log_probabilities(self, scores: ScoreTable) -> tf.Tensor:
        """Returns each token's log-probability and top-k, `[tokens, 1 + 2k]`."""

        def score_group(indices: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
            """Returns `table` with the scores of the rows at `indices`, `[group]`, written in."""
            # A row's last token predicts nothing, so it is not fed.
            mask = tf.sequence_mask(tf.gather(scores.length, indices) - 1)
            width = tf.shape(mask)[1]
            ids = tf.gather(scores.ids, indices)[:, :width]
            logits = tf.cast(self.logits({"token_ids": ids, "padding_mask": mask}), tf.float32)
            logits = tf.reshape(logits, [-1, tf.shape(logits)[2]])
            return scores.write(table, indices, tf.range(width) + 1, logits)

        with self._tracing():
            length = scores.length
            return in_groups(_SCORED_TOKENS, length - 1, length, score_group, scores.empty())


def _is_custom(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras")


def _token_embedding(backbone: Any) -> Any:
    """Returns the layer that embeds tokens: the one of that name, or else the largest."""
    tables = (x for x in backbone._flatten_layers() if isinstance(x, keras.layers.Embedding))
    layer = getattr(backbone, "token_embedding", None) or max(
        tables, key=lambda table: (table.name == "token_embedding", table.input_dim), default=None
    )
    if not isinstance(layer, keras.layers.Embedding):
        raise UnknownHead(f"This {type(backbone).__name__} has no token_embedding.")
    return layer


def _last_head_layer(task: Any, attribute: str) -> Any | None:
    """Returns the last layer of the task's head that has this attribute."""
    body = {id(layer) for layer in task.backbone._flatten_layers()}
    layers = [task.output_dense] if hasattr(task, "output_dense") else task.layers
    return next((x for x in layers[::-1] if hasattr(x, attribute) and id(x) not in body), None)


def _final_activation(task: Any, output: np.ndarray) -> str:
    """Returns what a classifier does to its logits, given its `output`, `[rows, classes]`."""
    is_distribution = output.min() >= 0 and np.allclose(output.sum(1), 1, atol=_TOLERANCE)
    if output.shape[1] > 1 and is_distribution:
        return "softmax"
    activation = getattr(_last_head_layer(task, "activation"), "activation", None)
    name = getattr(activation, "__name__", "linear")
    if name not in ("linear", "log_softmax", "sigmoid"):
        raise UnknownHead(f"This classifier ends in {name}, which gives no probabilities.")
    return "sigmoid" if name == "sigmoid" else "linear"
