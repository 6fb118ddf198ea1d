"""Holds what the builders of one export share: the source, the options and parts of the graph."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar, cast

import tensorflow as tf

from tfexport.files import user_path
from tfexport.format.export_options import ExportOptions
from tfexport.format.signatures import with_companions
from tfexport.models.kerashub import tokenizers
from tfexport.models.network import Network
from tfexport.ops.batching.thread import BatchThread
from tfexport.ops.ragged import Ragged
from tfexport.sources.bundle import load_bundle
from tfexport.sources.chat import read_chat_template
from tfexport.sources.opening import open_source
from tfexport.sources.references.hard_texts import PASSAGE, hard_texts, long_text, sample_of
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe

Shared = TypeVar("Shared")


class ExportPlan:
    """This is a source's bundle with the options. Parts of the graph are made on first use."""

    def __init__(
        self,
        source: Source,
        options: ExportOptions,
        teacher: Source | None = None,
        corpus: Sequence[str] = (),
    ) -> None:
        # The user's own texts. The ids of all of them are checked.
        self.corpus = corpus
        # The texts of the corpus on which the model's answers are checked too.
        self.sample = sample_of(corpus)
        # The export stores no answer to these. A builder adds those that it makes from them.
        self.private_texts = set(self.sample)
        self.options = options
        self.limits = options.limits
        self.teacher = teacher
        self.bundle = load_bundle(source, options)
        # Whether the tokenizer is our own graph, and not the graph of a Keras layer.
        self.is_rebuilt = self.bundle.tokenizer.match != "keras-graph"
        # The markers that no message of a chat may spell. `TokenizePlainBuilder` names them.
        self.turn_markers: dict[str, int] = {}
        self._shared: dict[Callable[..., Any], Any] = {}

    def wants(self, signature: str) -> bool:
        """Tells whether the options ask for `signature`, should the source have it."""
        if self.options.signatures is None:
            return True
        # The distance from float32 is measured with these two.
        measuring = ("embed", "top_logprobs") if self.options.dtype == "bfloat16" else ()
        return signature in with_companions([*self.options.signatures, *measuring])

    def leave_model_out(self) -> None:
        """Drops the weights from the bundle, and keeps the lengths that the model decided."""
        self.bundle = replace(self.bundle, model=None, generation=None, user_model=None)

    @property
    def weight_bytes(self) -> int:
        """This is the size of the model's weights in the export's dtype."""
        return tf.as_dtype(self.options.dtype).size * self.bundle.parameters

    @cached_property
    def tokenizer(self) -> GraphTokenizer:
        """This is a `GraphTokenizer` if `is_rebuilt`, and otherwise a `KerasGraphTokenizer`.

        The signatures that need more than the latter has are offered only with the former.
        """
        tokenizer = graph_tokenizer(self.bundle.tokenizer, set(self.turn_markers.values()))
        return cast(GraphTokenizer, tokenizer)

    @property
    def network(self) -> Network:
        assert self.bundle.model
        return self.bundle.model.network

    @cached_property
    def batch_thread(self) -> BatchThread:
        """This thread runs the model for every signature but those that generate.

        Generation has a thread of its own, since its rounds must stay short.
        """
        return BatchThread()

    def shared(self, make: Callable[["ExportPlan"], Shared]) -> Shared:
        """Returns `make(plan)`, made once for all builders, so the archive holds one trace."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    @cached_property
    def reference_ids(self) -> dict[str, list[int]]:
        """This maps each of the hard texts to the ids that Python gives for it."""
        tokenizer = self.bundle.tokenizer
        if tokenizer.is_absent:
            return {}
        special: Collection[str]
        if self.is_rebuilt:
            special = tokenizer.control_tokens
        else:
            special = tokenizers.special_tokens(tokenizer.keras)
        added_tokens = tokenizer.full_pipeline.config["added_tokens"]
        added = [token["content"] for token in added_tokens if not token["special"]]
        texts = hard_texts(special, added)
        texts = [text for text in texts if len(text.encode()) <= self.limits.max_text_bytes]
        return dict(zip(texts, tokenizer.reference(texts), strict=True))

    def long_texts(self, room: int) -> list[str]:
        """Returns a text past each of the network's `length_thresholds` below `room` tokens."""
        # A few tokens past a long window would change too little to be seen.
        lengths = {
            min(threshold + threshold // 4 + 8, room)
            for threshold in self.network.length_thresholds
            if threshold < room
        }
        if not lengths:
            return []
        encode = self.bundle.tokenizer.reference
        words = PASSAGE.split()
        # Only words that the model has embeddings for will do, at the start and after a space.
        word_ids = encode([f"{word} {word}" for word in words])
        words = [
            word
            for word, ids in zip(words, word_ids, strict=True)
            if all(0 <= id_ < self.network.vocab_size for id_ in ids)
        ]
        texts = [
            long_text(length, lambda text: len(encode([text])[0]), words or ["a"])
            for length in sorted(lengths)
        ]
        return [text for text in texts if len(text.encode()) <= self.limits.max_text_bytes]


def plan_export(source: Any, options: ExportOptions, corpus: Sequence[str]) -> ExportPlan:
    """Opens the source and the teacher. All that can be refused is refused before weights load."""
    template = None
    if options.chat_template is not None:
        template = read_chat_template(user_path(options.chat_template))
    opened = open_source(
        source,
        options.hub,
        options.with_model,
        options.revision,
        options.preprocessor,
        options.ignore_remote_code,
        template,
    )
    if options.source_language or options.target_language:
        opened = opened.with_languages(options.source_language, options.target_language)
    teacher = None
    if options.teacher is not None:
        teacher = open_source(
            options.teacher, options.hub, ignore_remote_code=options.ignore_remote_code
        )
    return ExportPlan(opened, options, teacher, corpus)


def graph_tokenizer(
    tokenizer: LoadedTokenizer, turn_markers: Collection[int] = ()
) -> "GraphTokenizer | KerasGraphTokenizer":
    """Returns the tokenizer compiled to our graph, or else its Keras layer's own graph."""
    if tokenizer.match == "keras-graph":
        return KerasGraphTokenizer(tokenizer.keras)
    return GraphTokenizer(describe(tokenizer.pipeline), turn_markers=turn_markers)


class KerasGraphTokenizer:
    """Runs a Keras tokenizer's own graph behind the same `ids` that `GraphTokenizer` has."""

    def __init__(self, original: Any) -> None:
        """`original` is None for a model that has no tokenizer."""
        self.layer = original and tokenizers.unpadded_copy(original)
        self.resources = tokenizers.resources_of(self.layer) if original else []

    def fast_path(self) -> None:
        """Returns None, since only our own graph has a fast path."""
        return None

    def ids(self, text: tf.Tensor) -> Ragged:
        """Tokenizes `text` `[rows]` into ids `[tokens]` and their row splits `[rows + 1]`."""
        tokens = self.layer.call(text)
        return tf.cast(tokens.values, tf.int32), tf.cast(tokens.row_splits, tf.int32)
