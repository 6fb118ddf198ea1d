"""A model as the tasks see it, and the one of ours that runs on the tuned graph."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.format.options import DType
from tfexport.models.decoding.rows import Transcriber
from tfexport.models.decoding.scheduler import Stepper
from tfexport.models.decoding.scoring import SCORED_CHUNK, ScoreTable, log_probabilities
from tfexport.models.decoding.tuned_stepper import Generator, can_speculate, shares_prefixes
from tfexport.models.hidden_states import HiddenStates, hidden_states, row_encoder
from tfexport.models.tuned.attention import attention_bytes
from tfexport.models.tuned.decoder import Decoder, cache_bytes_per_token
from tfexport.models.tuned.weights import (
    Classifier,
    LazyWeight,
    Model,
    Pooling,
    SentenceHead,
    TokenHead,
    kernels_of,
    leaves_of,
    load,
    parameter_count,
    release,
)
from tfexport.progress import progress_bar
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import InputTemplate

# An MLP widens each state about four times, twice over. Logits are held beside their softmax.
_STATE_COPIES, _LOGIT_COPIES = 12, 2


class RowMemory(NamedTuple):
    """This is what one row takes beside the weights, in bytes."""

    # Its keys and values, which a decoder holds for as long as the row runs.
    cache: int
    # What a pass over it holds for a moment: attention scores, and logits.
    activations: int


class Network(ABC):
    """Its attributes read no weights. Its methods build graphs, or run eagerly."""

    # The input embeddings, `[entries, features]`.
    table: LazyWeight
    width: int
    parameters: int
    has_encoder: bool
    generates: bool
    # Whether the source could also take images or sound, which are not served.
    text_only: bool
    is_traced = False
    classifier: Classifier | None = None
    sentence: SentenceHead | None = None
    token_head: TokenHead | None = None
    # The width of the pooling "own".
    own_width = 0
    # These two are for the tuned graph.
    dtype: DType = "float32"
    speculates = True
    # How many tokens its table of positions has room for, and where LongRoPE changes.
    max_length: int | None = None
    short_length: int | None = None
    # Past each of these lengths a row is run in another way: sliding windows, and `short_length`.
    switches: Sequence[int] = ()

    @property
    def is_seq2seq(self) -> bool:
        return self.has_encoder and self.generates

    @property
    def entries(self) -> int:
        return self.table.shape[0]

    @abstractmethod
    def facts(self, template: InputTemplate) -> dict[str, Any]:
        """The manifest's `graph`."""

    @abstractmethod
    def row_memory(self, tokens: int) -> RowMemory: ...

    @abstractmethod
    def variables(self) -> Sequence[tf.Variable]: ...

    @abstractmethod
    def release(self) -> None:
        """Frees the weights that the export has read. No graph runs after this."""

    @abstractmethod
    def heads(self) -> Model:
        """Its `classifier`, `sentence` and `token_head`, with variables for weights."""

    def last_bias(self) -> np.ndarray | None:
        """That of the classifier's last layer."""
        bias = self.classifier and self.classifier.layers[-1].linear.bias
        return bias.numpy() if bias else None

    @abstractmethod
    def embeddings(self) -> tf.Tensor:
        """The value of `table`."""

    @abstractmethod
    def hidden_states(
        self,
        rows: TokenRows,
        keep_tokens: tf.Tensor,
        poolings: Collection[Pooling],
        template: InputTemplate,
        decoder_start_id: int | None,
    ) -> HiddenStates: ...

    @abstractmethod
    def stepper(self, transcriber: Transcriber) -> Stepper: ...

    @abstractmethod
    def log_probabilities(self, scores: ScoreTable) -> tf.Tensor:
        """The table, filled."""


class TunedNetwork(Network):
    def __init__(self, weights: Model, text_only: bool = False) -> None:
        self.weights, body, self.text_only = weights, weights.body, text_only
        self.table, self.width, self.parameters = body.tokens, body.width, parameter_count(weights)
        self.has_encoder, self.generates = bool(weights.encoder), bool(weights.lm_head)
        self.classifier, self.sentence = weights.classifier, weights.sentence
        self.token_head = weights.token_head
        self.max_length, self.short_length = body.max_length, body.spec.short_length
        windows = (layer.sliding_window for layer in body.spec.layers)
        self.switches = sorted({length for length in (*windows, self.short_length) if length})

    @cached_property
    def _model(self) -> Model:
        with progress_bar("Reading the weights", 4 * self.parameters) as advance:
            return load(
                self.weights, advance, kernels_of(self.weights) if self.dtype == "bfloat16" else ()
            )

    def facts(self, template: InputTemplate) -> dict[str, Any]:
        return {
            "kind": "tuned",
            "text_only": self.text_only,
            "dtype": self.dtype,
            "speculation": self.generates and self.speculates and can_speculate(self.weights),
            "prefix_cache": self.generates and shares_prefixes(self.weights),
        }

    def row_memory(self, tokens: int) -> RowMemory:
        stacks = [stack for stack in (self.weights.encoder, self.weights.decoder) if stack]
        # A decoder also holds the keys and values of its encoder's states.
        cache = len(stacks) * cache_bytes_per_token(stacks[-1].spec) if self.weights.decoder else 0
        scores = max(attention_bytes(stack.spec, tokens) for stack in stacks)
        states = (tokens if self.has_encoder else 0) * self.width * _STATE_COPIES
        logits = min(tokens, SCORED_CHUNK) * self.entries * _LOGIT_COPIES if self.generates else 0
        return RowMemory(tokens * cache, scores + tf.float32.size * (states + logits))

    def variables(self) -> Sequence[tf.Variable]:
        return leaves_of(self._model)

    def release(self) -> None:
        release(self._model)

    def heads(self) -> Model:
        return self._model

    def embeddings(self) -> tf.Tensor:
        return tf.cast(self._model.body.tokens.read_value(), tf.float32)

    def hidden_states(
        self,
        rows: TokenRows,
        keep_tokens: tf.Tensor,
        poolings: Collection[Pooling],
        template: InputTemplate,
        decoder_start_id: int | None,
    ) -> HiddenStates:
        forward = row_encoder(self._model, decoder_start_id)
        return hidden_states(forward, rows, keep_tokens, poolings, template.masked_id)

    def stepper(self, transcriber: Transcriber) -> Stepper:
        return Generator(self._model, transcriber, self.speculates)

    def log_probabilities(self, scores: ScoreTable) -> tf.Tensor:
        return log_probabilities(Decoder(self._model), scores)
