"""Defines `Network`, a model as the signatures see it, and the kind that is a tuned graph."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self, cast, get_args

import numpy as np
import tensorflow as tf

from tfexport.format.manifest_sections import GraphInfo
from tfexport.format.options import DType
from tfexport.models.decoding.beam_search import BeamModel
from tfexport.models.decoding.output_processor import OutputProcessor
from tfexport.models.decoding.scheduler import Stepper
from tfexport.models.decoding.scoring import SCORED_CHUNK, ScoreTable, log_probabilities
from tfexport.models.decoding.tuned_beams import TunedBeams
from tfexport.models.decoding.tuned_stepper import (
    TunedStepper,
    can_speculate,
    most_cached_tokens,
    supports_prefix_caching,
)
from tfexport.models.hidden_states import HiddenStates, hidden_states, row_encoder
from tfexport.models.tuned.attention import attention_bytes
from tfexport.models.tuned.cache import cache_bytes_per_token
from tfexport.models.tuned.decoder import Decoder
from tfexport.models.tuned.heads import apply_dense
from tfexport.models.tuned.weights import (
    Classifier,
    LazyWeight,
    Model,
    Pooling,
    SentenceHead,
    SparseHead,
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

# An MLP widens each hidden state about four times, twice over.
_STATE_COPIES = 12
# Logits are held beside their softmax.
_LOGIT_COPIES = 2

Head = Classifier | SentenceHead | TokenHead | SparseHead
# Each kind has the name of the field of `Model` that holds such a head.
HeadKind = Literal["classifier", "sentence", "token_head", "sparse"]


def heads_of(model: Model) -> dict[HeadKind, Head]:
    """Returns the heads that `model` has, other than its LM head."""
    return {kind: head for kind in get_args(HeadKind) if (head := getattr(model, kind))}


class RowMemory(NamedTuple):
    """This is the memory that one row takes beside the weights, in bytes."""

    # The row's KV cache, which a decoder holds for as long as the row runs.
    cache: int
    # What a forward pass over the row holds for a moment: attention scores, and logits.
    activations: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Network(ABC):
    """A network is a model as the signatures see it, whether its graph is tuned or traced.

    Its fields read no weights. Its methods build graphs, or run eagerly.
    """

    is_traced: ClassVar[bool] = False
    # Whether its variables are the export's own, to change and to free, and no Keras model's.
    owns_variables: ClassVar[bool] = True

    # The input embeddings, `[vocab_size, embedding_dim]`.
    table: LazyWeight
    # The hidden size.
    width: int
    # The number of parameters.
    parameters: int
    has_encoder: bool
    generates: bool
    # Whether the source could also take images or sound, which are not served.
    text_only: bool
    # The heads other than the LM head, with lazy weights.
    heads_by_kind: Mapping[HeadKind, Head]
    # The width of the pooling "own", which is the output of a traced task's head. It is 0 if
    # there is no such head.
    head_output_width: int = 0
    # The type that the large weights are stored in. Only the tuned graph has a choice.
    dtype: DType = "float32"
    # How many tokens the table of position embeddings has room for.
    max_length: int | None = None
    # The length past which LongRoPE uses its long factors.
    short_length: int | None = None
    # Past each of these lengths a row is run in another way: sliding windows, and `short_length`.
    length_thresholds: Sequence[int] = ()

    @property
    def classifier(self) -> Classifier | None:
        return cast(Classifier | None, self.heads_by_kind.get("classifier"))

    @property
    def sentence(self) -> SentenceHead | None:
        return cast(SentenceHead | None, self.heads_by_kind.get("sentence"))

    @property
    def token_head(self) -> TokenHead | None:
        return cast(TokenHead | None, self.heads_by_kind.get("token_head"))

    @property
    def sparse(self) -> SparseHead | None:
        return cast(SparseHead | None, self.heads_by_kind.get("sparse"))

    def with_head(self, kind: HeadKind, head: Head) -> Self:
        """Returns a copy that has `head` as its head of this kind.

        This is for a head's settings, such as its labels. It does not change what `heads` gives.
        """
        return replace(self, heads_by_kind={**self.heads_by_kind, kind: head})

    @property
    def is_seq2seq(self) -> bool:
        return self.has_encoder and self.generates

    @property
    def vocab_size(self) -> int:
        """Returns the number of ids that have an embedding."""
        return self.table.shape[0]

    @abstractmethod
    def graph_info(self, template: InputTemplate) -> GraphInfo:
        """Returns the manifest's `graph` section."""

    @abstractmethod
    def row_memory(self, tokens: int) -> RowMemory:
        """Estimates the memory that a row of this many tokens takes."""

    @abstractmethod
    def variables(self) -> Sequence[tf.Variable]:
        """Returns every variable that the graphs read, and loads the weights if need be."""

    @abstractmethod
    def release(self) -> None:
        """Frees the weights that the export has read. No graph runs after this."""

    @abstractmethod
    def loaded_weights(self) -> Model:
        """Returns a `Model` that has this network's heads, with variables for their weights."""

    def classifier_bias(self) -> np.ndarray | None:
        """Returns the bias of the classifier's last layer, `[classes]`, if there is one."""
        bias = self.classifier.layers[-1].linear.bias if self.classifier else None
        return bias.numpy() if bias else None

    def token_logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Applies the token head to `hidden` `[tokens, width]`, and returns `[tokens, classes]`."""
        head = self.loaded_weights().token_head
        assert head
        return apply_dense(head.layers, hidden)

    @abstractmethod
    def embeddings(self) -> tf.Tensor:
        """Returns the input embeddings in float32, `[vocab_size, embedding_dim]`."""

    @abstractmethod
    def hidden_states(
        self,
        rows: TokenRows,
        keep_tokens: tf.Tensor,
        poolings: Collection[Pooling],
        template: InputTemplate,
        decoder_start_id: int | None,
    ) -> HiddenStates:
        """Runs the model on `rows`, and returns `[rows, width]` for each of the `poolings`.

        If the scalar `keep_tokens` is true, the result also has each token's state,
        `[tokens, width]`. With `decoder_start_id`, a tuned sequence-to-sequence model gives the
        states of its decoder and not of its encoder.
        """

    @abstractmethod
    def stepper(self, output_processor: OutputProcessor) -> Stepper:
        """Returns what the scheduler calls to generate tokens."""

    @property
    def can_search_beams(self) -> bool:
        """Tells whether this network has a `beam_model`."""
        return False

    def beam_model(self) -> BeamModel:
        """Returns what beam search calls to run the decoder."""
        raise NotImplementedError

    @abstractmethod
    def log_probabilities(self, scores: ScoreTable) -> tf.Tensor:
        """Returns each token's log-probability and top-k, `[tokens, 1 + 2k]`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TunedNetwork(Network):
    """This runs a covered family's weights on tfexport's own layers, the tuned graph."""

    # These are lazy. They are read when a graph first needs them.
    weights: Model
    # Whether generation may use speculative decoding.
    speculates: bool = True

    @classmethod
    def from_weights(cls, weights: Model, text_only: bool = False) -> Self:
        body = weights.body
        thresholds = {layer.sliding_window for layer in body.spec.layers} | {body.spec.short_length}
        return cls(
            weights=weights,
            table=body.tokens,
            width=body.width,
            parameters=parameter_count(weights),
            has_encoder=bool(weights.encoder),
            generates=bool(weights.lm_head),
            text_only=text_only,
            heads_by_kind=heads_of(weights),
            max_length=body.max_length,
            short_length=body.spec.short_length,
            length_thresholds=sorted(length for length in thresholds if length),
        )

    @cached_property
    def _model(self) -> Model:
        """Reads the weights into variables."""
        in_bfloat16 = kernels_of(self.weights) if self.dtype == "bfloat16" else ()
        with progress_bar("Reading the weights", tf.float32.size * self.parameters) as advance:
            return load(self.weights, advance, in_bfloat16)

    def graph_info(self, template: InputTemplate) -> GraphInfo:
        return GraphInfo(
            kind="tuned",
            text_only=self.text_only,
            dtype=self.dtype,
            speculation=self.generates and self.speculates and can_speculate(self.weights),
            prefix_cache=self.generates and supports_prefix_caching(self.weights),
        )

    def row_memory(self, tokens: int) -> RowMemory:
        stacks = [stack for stack in (self.weights.encoder, self.weights.decoder) if stack]
        cache = 0
        if decoder := self.weights.decoder:
            # A decoder also holds the keys and values of its encoder's states.
            cached_tokens = most_cached_tokens(decoder.spec, tokens) + tokens * self.is_seq2seq
            cache = cached_tokens * cache_bytes_per_token(decoder.spec)
        scores = max(attention_bytes(stack.spec, tokens) for stack in stacks)
        states = tokens * self.width * _STATE_COPIES if self.has_encoder else 0
        logits = (
            min(tokens, SCORED_CHUNK) * self.vocab_size * _LOGIT_COPIES if self.generates else 0
        )
        return RowMemory(cache, scores + tf.float32.size * (states + logits))

    def variables(self) -> Sequence[tf.Variable]:
        return leaves_of(self._model)

    def release(self) -> None:
        release(self._model)

    def loaded_weights(self) -> Model:
        return self._model

    def embeddings(self) -> tf.Tensor:
        """Returns the input embeddings in float32, `[vocab_size, width]`."""
        return tf.cast(self._model.body.tokens.read_value(), tf.float32)

    def hidden_states(
        self,
        rows: TokenRows,
        keep_tokens: tf.Tensor,
        poolings: Collection[Pooling],
        template: InputTemplate,
        decoder_start_id: int | None,
    ) -> HiddenStates:
        """Returns the pooled states `[rows, width]`, and if asked `[tokens, width]`."""
        forward = row_encoder(self._model, decoder_start_id)
        return hidden_states(forward, rows, keep_tokens, poolings, template.masked_id)

    def stepper(self, output_processor: OutputProcessor) -> Stepper:
        return TunedStepper(self._model, output_processor, self.speculates)

    @property
    def can_search_beams(self) -> bool:
        return True

    def beam_model(self) -> BeamModel:
        return TunedBeams(self._model)

    def log_probabilities(self, scores: ScoreTable) -> tf.Tensor:
        """Returns each token's log-probability and top-k, `[tokens, 1 + 2k]`."""
        return log_probabilities(Decoder(self._model), scores)
