"""Serves a model that was traced from PyTorch as a `Network`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfexport.format.manifest_sections import GraphInfo
from tfexport.models.decoding.beam_search import BeamModel
from tfexport.models.decoding.output_processor import OutputProcessor
from tfexport.models.decoding.prefill import in_groups
from tfexport.models.decoding.scheduler import Stepper
from tfexport.models.decoding.scoring import SCORED_CHUNK, ScoreTable
from tfexport.models.hidden_states import HiddenStates, PaddedEncoder, hidden_states
from tfexport.models.network import Network, RowMemory
from tfexport.models.pytorch.aten.layers import QUERY_CHUNK
from tfexport.models.pytorch.beams import TorchBeams
from tfexport.models.pytorch.cache_store import entry_size
from tfexport.models.pytorch.lowered_model import LoweredModel
from tfexport.models.pytorch.program import GROUP_TOKENS, ModelFacts
from tfexport.models.pytorch.stepper import CACHE_COPIES, Batching, TorchStepper
from tfexport.models.tuned.layers import loop
from tfexport.models.tuned.weights import Model, Pooling, leaves_of, load, release
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import InputTemplate

# For an estimate of memory: how many copies of attention's scores, of a mask and of the hidden
# states a pass holds.
_SCORE_COPIES = 3
_MASK_COPIES = 3
_STATE_COPIES = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class TorchNetwork(Network):
    """This runs PyTorch's own graph of a model, in TensorFlow's ops."""

    is_traced: ClassVar[bool] = True

    model: LoweredModel
    batching: Batching
    facts: ModelFacts
    # A clause that says why the model is not on the tuned graph.
    reason: str
    # The id that rows are padded with. A decoder's classifier finds a row's end by it.
    pad_id: int
    attention_heads: int

    @cached_property
    def _heads(self) -> Model:
        """Reads the heads that are not part of the traced graph."""
        return load(Model(sentence=self.sentence))

    def graph_info(self, template: InputTemplate) -> GraphInfo:
        pads = self.batching.padded_past if self.generates else self.batching.padded_rows
        return GraphInfo(
            kind="traced",
            text_only=self.text_only,
            prefix_cache=self.generates and not self.is_seq2seq,
            reason=self.reason,
            padding="longest" if pads else "none",
            stepping=self.model.capture.stepping if self.generates else None,
        )

    def row_memory(self, tokens: int) -> RowMemory:
        capture = self.model.capture
        past, source, row = (entry_size(capture.cache, x) for x in ("past", "source", "rows"))
        cache = (tokens * (past + source) + row) * CACHE_COPIES
        queries = tokens if capture.encoder else min(tokens, self.model.chunk_tokens)
        scored_queries = min(queries, QUERY_CHUNK)
        if capture.encoder and not capture.encoder.has_op("scaled_dot_product_attention"):
            scored_queries = queries
        activations = tokens * self.attention_heads * scored_queries * _SCORE_COPIES
        activations += tokens * (queries * _MASK_COPIES + self.width * _STATE_COPIES)
        if self.generates:
            activations += min(tokens, SCORED_CHUNK) * self.vocab_size * 2
        return RowMemory(cache * tf.float32.size, activations * tf.float32.size)

    def variables(self) -> Sequence[tf.Variable]:
        return [*self.model.weights.values(), *leaves_of(self._heads)]

    def release(self) -> None:
        """Frees all but the input embeddings, which `table` reads."""
        release([x for name, x in self.model.weights.items() if name != self.facts.embeddings])

    def loaded_weights(self) -> Model:
        return self._heads._replace(classifier=self.classifier, token_head=self.token_head)

    def classifier_bias(self) -> np.ndarray | None:
        bias = self.facts.last_bias
        return None if bias is None else np.array(bias)

    def token_logits(self, hidden: tf.Tensor) -> tf.Tensor:
        return self.model.logits(hidden)

    def embeddings(self) -> tf.Tensor:
        """Returns the input embeddings, `[vocab_size, embedding_dim]`."""
        return self.model.weights[self.facts.embeddings].read_value()

    def hidden_states(
        self,
        rows: TokenRows,
        keep_tokens: tf.Tensor,
        poolings: Collection[Pooling],
        template: InputTemplate,
        decoder_start_id: int | None,
    ) -> HiddenStates:
        """Returns the pooled states `[rows, width]`, and if asked `[tokens, width]`."""
        forward = PaddedEncoder(
            self._encode, self.width, self.pad_id, None, self._group_tokens, min_fill=0.85
        )
        return hidden_states(
            forward, rows, keep_tokens, poolings, template.masked_id, self.head_output_width
        )

    @property
    def _group_tokens(self) -> int:
        """Bounds a pass over whole rows. Padding that follows a causal row cannot reach it."""
        is_causal = self.model.capture.encoder is None
        pads = self.batching.same_length if is_causal else self.batching.padded_rows
        return GROUP_TOKENS if pads else 1

    def _encode(self, features: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the states `[rows, tokens, width]`, and any logits `[rows, classes]`."""
        ids = features["token_ids"]
        if self.model.capture.encoder is None:
            return self._decoder_states(ids), None
        outputs = self.model.encode(ids, features["padding_mask"], features["segment_ids"])
        return outputs["hidden"], outputs.get("logits")

    def _decoder_states(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns a causal model's states `[rows, tokens, width]` for `ids` `[rows, tokens]`."""
        rows = tf.shape(ids)[0]
        no_source = tf.zeros([rows, 0], tf.bool)
        hidden, _ = self.model.prefill(ids, no_source, self.model.empty_cache(rows))
        return tf.ensure_shape(hidden, [None, None, self.width])

    def stepper(self, output_processor: OutputProcessor) -> Stepper:
        return TorchStepper(self.model, self.batching, output_processor, self.parameters)

    @property
    def can_search_beams(self) -> bool:
        return self.batching.same_length

    def beam_model(self) -> BeamModel:
        return TorchBeams(self.model, self.batching, self.is_seq2seq, self.parameters)

    def log_probabilities(self, scores: ScoreTable) -> tf.Tensor:
        """Returns each token's log-probability and top-k, `[tokens, 1 + 2k]`."""

        def score_group(indices: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
            # A row's last token predicts nothing, so it is not fed.
            width = tf.reduce_max(tf.gather(scores.length, indices)) - 1
            hidden = self._decoder_states(tf.gather(scores.ids, indices)[:, :width])

            def next_columns(start: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                end = tf.minimum(start + tf.maximum(SCORED_CHUNK // tf.size(indices), 1), width)
                logits = self.model.logits(tf.reshape(hidden[:, start:end], [-1, self.width]))
                return end, scores.write(table, indices, tf.range(start, end) + 1, logits)

            return loop(lambda start, _: start < width, next_columns, 0, table)[1]

        length = scores.length
        return in_groups(self._group_tokens, length - 1, length, score_group, scores.empty())
