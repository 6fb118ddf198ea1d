"""A KerasHub task or backbone, served by tracing its own code."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import keras
import keras_hub
import numpy as np
import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.models.decoding.prefill import in_groups
from tfexport.models.decoding.rows import Transcriber
from tfexport.models.decoding.scheduler import Stepper
from tfexport.models.decoding.scoring import ScoreTable
from tfexport.models.hidden_states import HiddenStates, hidden_states
from tfexport.models.kerashub.heads import numbered_classifier
from tfexport.models.kerashub.layers import lazy
from tfexport.models.kerashub.tasks import is_a_kind, is_stock, takes_media
from tfexport.models.network import Network, RowMemory
from tfexport.models.traced.audit import require_servable
from tfexport.models.traced.features import hidden_of, input_specs, inputs_for
from tfexport.models.traced.padding import PaddingProbe, ignores_padding
from tfexport.models.traced.stepper import TracedGenerator
from tfexport.models.traced.stock_ops import quietly, refusing, stock_ops
from tfexport.models.tuned.weights import Model, Pooling, SentenceHead, leaves_of, load
from tfexport.ops.ragged import lengths_of, to_dense
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import InputTemplate

_FIX = "Write that in keras.ops for inputs of any length, or use --tokenizer-only."
# `score` holds the logits of this many tokens, or of one whole row.
_SCORED_TOKENS = 256
_SLIDING_WINDOWS = ("sliding_window", "sliding_window_size", "local_attention_window")
_ACTIVATION_COPIES = 4
_PROBE_LENGTH, _PROBE_WIDTH = 3, 24
_PROBE_SPEC = tf.TensorSpec([None, None], tf.int32)


class UnknownHead(UnsupportedError):
    """A classifier or an embedder gives something other than its kind of task does."""


class TracedNetwork(Network):
    is_traced = True

    def __init__(self, model: Any, reason: str, dummies: Mapping[str, Any], heads: Model) -> None:
        """`reason` says why it is not tuned. `dummies` is as for `inputs_for`. `heads` are lazy,
        and run on the hidden states of a model that has none of its own.
        """
        self.classifier, self.sentence = heads.classifier, heads.sentence
        self.token_head = heads.token_head
        self.model, self._reason, self.dummies = model, reason, dummies
        self.backbone = model.backbone if isinstance(model, keras_hub.models.Task) else model
        self.generates = is_a_kind(type(model), "CausalLM")
        self.has_encoder = "encoder_token_ids" in input_specs(model) or not self.generates
        self.has_head = is_a_kind(type(model), "TextClassifier", "TextEmbedder")
        self.text_only = takes_media(self.backbone)
        self._embedding = _token_embedding(self.backbone)
        self.table, self.parameters = lazy(self._embedding, "embeddings"), model.count_params()
        self.needs_padding = cache(self._needs_padding)
        windows = (getattr(self.backbone, name, None) for name in _SLIDING_WINDOWS)
        self.switches = sorted({window for window in windows if isinstance(window, int) and window})

        hidden, own = self._probe(_PROBE_LENGTH, 0)
        self.width, self.ending = hidden.shape[-1], "linear"
        if self.has_head:
            self._read_head(own)
        self._require_servable()
        self._heads = load(Model(None, None, None, self.classifier, self.sentence, self.token_head))

    def _read_head(self, own: Any) -> None:
        if not (tf.is_tensor(own) and own.shape.rank == 2 and own.dtype.is_floating):
            raise UnknownHead(f"This {type(self.model).__name__} gives no single vector a text.")
        self.own_width = classes = own.shape[1]
        if not is_a_kind(type(self.model), "TextClassifier"):
            self.sentence = SentenceHead(("own",), (), False)
            return
        self.ending = _ending(self.model, own.numpy())
        self.classifier = numbered_classifier((), classes, self.ending)._replace(pooling="own")

    def _require_servable(self) -> None:
        if getattr(self.backbone, "rope_scaling_type", None) == "su":
            raise UnsupportedError(
                "KerasHub's LongRoPE goes by the padded length, so a traced row would depend on "
                "its neighbours. Export the stock model with --graph tuned."
            )
        if not any(_is_custom(layer) for layer in self.model._flatten_layers()):
            return
        specs = dict.fromkeys(("token_ids", "padding_mask", "segment_ids"), _PROBE_SPEC)
        with self._tracing():
            function = tf.function(self.run, autograph=False).get_concrete_function(specs)
        require_servable(function, self.model._flatten_layers())

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with refusing(f"This {type(self.model).__name__} cannot be traced", _FIX), stock_ops():
            yield

    def run(self, given: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        """The hidden states `[rows, tokens, width]`, and what a classifier or embedder gives."""
        seen: list[Any] = []
        own, call = None, self.backbone.call

        def watched(*args: Any, **kwargs: Any) -> Any:
            seen.append(call(*args, **kwargs))
            return seen[-1]

        if self.has_head:
            with patch.dict(vars(self.backbone), call=watched):
                own = self.called(self.model, given)
        return hidden_of(seen[0] if seen else self.called(self.backbone, given)), own

    def called(self, model: Any, given: Mapping[str, tf.Tensor]) -> Any:
        with quietly():
            return model(inputs_for(model, given, self.dummies), training=False)

    def logits(self, given: Mapping[str, tf.Tensor]) -> tf.Tensor:
        if is_a_kind(type(self.model), "Gemma3nCausalLM"):
            # This task's own call has a copy of the embeddings from the moment that it was made.
            hidden = self.called(self.backbone, given)
            return self.backbone.language_model.token_embedding(hidden, reverse=True)
        return self.called(self.model, given)

    def _probe_inputs(self, width: tf.Tensor | int, pad_id: int) -> dict[str, tf.Tensor]:
        """Returns the features of one short row, each `[1, width]`."""
        inside = tf.sequence_mask([_PROBE_LENGTH], width)
        ids = tf.where(inside, (self.entries // 2 + tf.range(width)) % self.entries, pad_id)
        return {"token_ids": ids, "padding_mask": inside, "segment_ids": 0 * ids}

    def _probe(self, width: int, pad_id: int) -> tuple[tf.Tensor, Any]:
        given = self._probe_inputs(width, pad_id)
        fix = "If it needs an image or sound, use --tokenizer-only."
        with refusing(f"This {type(self.model).__name__} does not run on text alone", fix):
            hidden, own = self.run(given)
        return hidden[:, :_PROBE_LENGTH], own

    def _needs_padding(self, length: int, pad_id: int) -> bool:
        """Whether padding changes a row's answer, as it does in FNet."""
        if self.generates or length <= _PROBE_LENGTH:
            return not self.generates
        with tf.init_scope():
            bare, padded = (
                self._probe(n, pad_id) for n in (_PROBE_LENGTH, min(length, _PROBE_WIDTH))
            )
            are_equal = all(
                a is None or np.allclose(a, b, rtol=0, atol=1e-5 * max(1, np.abs(b).max()))
                for a, b in zip(bare, padded, strict=True)
            )
            # KerasHub's own heads are smooth, so the hidden states show what they would do.
            has_own_head = self.has_head and not is_stock(type(self.model))
            return not are_equal or (has_own_head and not self._ignores_padding(pad_id))

    def _ignores_padding(self, pad_id: int) -> bool:
        def run(probe: PaddingProbe) -> None:
            probe.watch(given := self._probe_inputs(probe.width(_PROBE_LENGTH), pad_id))
            with self._tracing():
                self.run(given)

        with suppress(UnsupportedError, tf.errors.OpError):
            return ignores_padding(run, (), [()], 1e-5)
        return False

    def facts(self, template: InputTemplate) -> dict[str, Any]:
        is_full = self.needs_padding(template.length, template.pad_id)
        return {
            "kind": "traced",
            "reason": self._reason,
            "padding": "full" if is_full else "longest",
            "text_only": self.text_only,
        }

    def row_memory(self, tokens: int) -> RowMemory:
        """KerasHub attends over a whole row at once, and gives logits for all of its tokens."""

        def largest(pattern: str, usual: int) -> int:
            config = self.backbone.get_config().items()
            sizes = (x for name, x in config if re.search(pattern, name) and isinstance(x, int))
            return max(sizes, default=usual)

        layers, heads = largest("num_(hidden_)?layers", 32), largest(r"num_(\w+_)?heads", 32)
        width = max(self.width, heads * largest("head_dim", 0))
        cache = 2 * layers * width * (2 if self.is_seq2seq else self.generates)
        values = heads * tokens + self.width + (self.entries if self.generates else 0)
        size = tokens * tf.float32.size
        return RowMemory(size * cache, size * values * _ACTIVATION_COPIES)

    def variables(self) -> Sequence[tf.Variable]:
        return [*(weight.value for weight in self.model.weights), *leaves_of(self._heads)]

    def release(self) -> None:
        """The weights are the model's own."""

    def heads(self) -> Model:
        return self._heads

    def last_bias(self) -> np.ndarray | None:
        if not self.has_head:
            return super().last_bias()
        bias = getattr(_last_layer(self.model, "bias"), "bias", None)
        return None if bias is None else bias.numpy()

    def embeddings(self) -> tf.Tensor:
        return tf.cast(self._embedding.embeddings, tf.float32)

    def hidden_states(
        self,
        rows: TokenRows,
        keep_tokens: tf.Tensor,
        poolings: Collection[Pooling],
        template: InputTemplate,
        decoder_start_id: int | None,
    ) -> HiddenStates:
        width = template.length if self.needs_padding(template.length, template.pad_id) else None
        forward = _PaddedEncoder(self._encode, self.width, template.pad_id, width)
        with self._tracing():
            return hidden_states(
                forward, rows, keep_tokens, poolings, template.masked_id, self.own_width
            )

    def _encode(self, given: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        hidden, own = self.run(given)
        if self.ending != "linear":
            # Keras keeps the logits on the output of these activations.
            odds = own / (1 - own) if self.ending == "sigmoid" else own
            own = getattr(own, "_keras_logits", tf.math.log(odds))
        return hidden, own

    def stepper(self, transcriber: Transcriber) -> Stepper:
        return TracedGenerator(self.model, transcriber, self.dummies, self._tracing)

    def log_probabilities(self, scores: ScoreTable) -> tf.Tensor:
        def group(which: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
            inside = tf.sequence_mask(tf.gather(scores.length, which) - 1)
            width = tf.shape(inside)[1]
            given = {"token_ids": tf.gather(scores.ids, which)[:, :width], "padding_mask": inside}
            logits = tf.cast(self.logits(given), tf.float32)
            logits = tf.reshape(logits, [-1, tf.shape(logits)[2]])
            return scores.write(table, which, tf.range(width) + 1, logits)

        with self._tracing():
            length = scores.length
            return in_groups(_SCORED_TOKENS, length - 1, length, group, scores.empty())


@dataclass
class _PaddedEncoder:
    encode: Callable[[Mapping[str, tf.Tensor]], tuple[tf.Tensor, Any]]
    width: int
    pad_id: int
    # What every row is padded to, if not the longest.
    length: int | None
    group_tokens: int = 512
    groups_at_once: int = 2

    def __post_init__(self) -> None:
        if self.length:
            # Short rows then cost as much as long ones.
            self.group_tokens = 32

    def __call__(self, rows: TokenRows, visible: tf.Tensor) -> tuple[tf.Tensor, Any]:
        inside = tf.sequence_mask(lengths_of(rows.splits), self.length)
        columns = tf.shape(inside)[1]
        flat = {"segment_ids": rows.segments, "padding_mask": tf.cast(visible, tf.int32)}
        given = {name: to_dense(values, rows.splits, columns) for name, values in flat.items()}
        given["token_ids"] = to_dense(rows.ids, rows.splits, columns, self.pad_id)
        given = {name: tf.ensure_shape(x, [None, self.length]) for name, x in given.items()}
        hidden, own = self.encode(given)
        flat_hidden = tf.cast(tf.gather_nd(hidden, tf.where(inside)), tf.float32)
        return flat_hidden, own if own is None else tf.cast(own, tf.float32)


def _is_custom(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras")


def _token_embedding(backbone: Any) -> Any:
    tables = (x for x in backbone._flatten_layers() if isinstance(x, keras.layers.Embedding))
    found = getattr(backbone, "token_embedding", None) or max(
        tables, key=lambda table: (table.name == "token_embedding", table.input_dim), default=None
    )
    if not isinstance(found, keras.layers.Embedding):
        raise UnknownHead(f"This {type(backbone).__name__} has no token_embedding.")
    return found


def _last_layer(task: Any, attribute: str) -> Any | None:
    """Of the layers in the head that have this attribute."""
    body = {id(layer) for layer in task.backbone._flatten_layers()}
    layers = [task.output_dense] if hasattr(task, "output_dense") else task.layers
    return next((x for x in layers[::-1] if hasattr(x, attribute) and id(x) not in body), None)


def _ending(task: Any, output: np.ndarray) -> str:
    """What a classifier does to its logits."""
    if output.shape[1] > 1 and output.min() >= 0 and np.allclose(output.sum(1), 1, atol=1e-5):
        return "softmax"
    name = getattr(
        getattr(_last_layer(task, "activation"), "activation", None), "__name__", "linear"
    )
    if name not in ("linear", "log_softmax", "sigmoid"):
        raise UnknownHead(f"This classifier ends in {name}, which gives no probabilities.")
    return "sigmoid" if name == "sigmoid" else "linear"
