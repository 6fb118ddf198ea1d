"""What the tasks of one export share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from tfexport.format.export_options import ExportOptions
from tfexport.format.signatures import with_companions
from tfexport.models.kerashub import tokenizers
from tfexport.models.network import Network
from tfexport.ops.batching.thread import BatchThread
from tfexport.ops.ragged import Runs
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
    """A source's bundle and the options. The graph's parts are made when first asked for."""

    def __init__(
        self,
        source: Source,
        options: ExportOptions,
        teacher: Source | None = None,
        corpus: Sequence[str] = (),
    ) -> None:
        # The user's own texts, whose ids are checked, and those on which the answers are too.
        self.corpus, self.sample = corpus, sample_of(corpus)
        # The export stores no answer to these. A task adds those that it makes from the sample.
        self.private_texts = set(self.sample)
        self.options, self.limits, self.teacher = options, options.limits, teacher
        self.bundle = load_bundle(source, options)
        self.is_rebuilt = self.bundle.tokenizer.match != "keras-graph"
        # The markers that no message of a chat may spell. `Chat` names them.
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
        return tf.as_dtype(self.options.dtype).size * self.bundle.parameters

    @cached_property
    def tokenizer(self) -> Any:
        return graph_tokenizer(self.bundle.tokenizer, set(self.turn_markers.values()))

    @property
    def network(self) -> Network:
        assert self.bundle.model
        return self.bundle.model.network

    @property
    def has_keras_graph(self) -> bool:
        """Whether any part is traced from Keras's code."""
        is_traced = self.bundle.user_model or (self.bundle.model and self.network.is_traced)
        return bool(is_traced) or not self.is_rebuilt

    @cached_property
    def batch_thread(self) -> BatchThread:
        """For all that runs the model but generation, whose turns must stay short."""
        return BatchThread(self.network.is_traced)

    def shared(self, make: Callable[["ExportPlan"], Shared]) -> Shared:
        """One of these for all tasks, so that the archive holds one copy of what it traces."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    @cached_property
    def reference_ids(self) -> dict[str, list[int]]:
        """The hard texts, each with the ids that Python gives."""
        if (own := self.bundle.tokenizer).is_absent:
            return {}
        special = own.control_tokens if self.is_rebuilt else tokenizers.special_tokens(own.keras)
        added = [t["content"] for t in own.whole.config["added_tokens"] if not t["special"]]
        texts = hard_texts(special, added)
        texts = [text for text in texts if len(text.encode()) <= self.limits.max_text_bytes]
        return dict(zip(texts, own.reference(texts), strict=True))

    def long_texts(self, room: int) -> list[str]:
        """Returns a text past each of the network's `switches` that `room` tokens can pass."""
        # A few tokens past a long window would change too little to be seen.
        lengths = {min(x + x // 4 + 8, room) for x in self.network.switches if x < room}
        if not lengths:
            return []
        encode, words = self.bundle.tokenizer.reference, PASSAGE.split()
        known = zip(words, encode([f"{word} {word}" for word in words]), strict=True)
        words = [word for word, ids in known if all(0 <= x < self.network.entries for x in ids)]
        texts = [
            long_text(length, lambda text: len(encode([text])[0]), words or ["a"])
            for length in sorted(lengths)
        ]
        return [text for text in texts if len(text.encode()) <= self.limits.max_text_bytes]


def plan_export(source: Any, options: ExportOptions, corpus: Sequence[str]) -> ExportPlan:
    """Opens the source and the teacher. All that can be refused is refused before weights load."""
    template = None
    if options.chat_template is not None:
        template = read_chat_template(Path(options.chat_template).expanduser())
    opened = open_source(
        source,
        options.hub,
        options.with_model,
        options.revision,
        options.preprocessor,
        options.ignore_remote_code,
    )
    opened.chat_template = template
    teacher = None
    if options.teacher is not None:
        teacher = open_source(
            options.teacher, options.hub, ignore_remote_code=options.ignore_remote_code
        )
    return ExportPlan(opened, options, teacher, corpus)


def graph_tokenizer(tokenizer: LoadedTokenizer, turn_markers: Collection[int] = ()) -> Any:
    """A `GraphTokenizer`, or the layer's own graph behind the same `ids`."""
    if tokenizer.match == "keras-graph":
        return KerasGraphTokenizer(tokenizer.keras)
    return GraphTokenizer(describe(tokenizer.pipeline), turn_markers=turn_markers)


class KerasGraphTokenizer:
    def __init__(self, original: Any) -> None:
        """`original` is None for a model that has no tokenizer."""
        self.layer = original and tokenizers.plain_twin(original)
        self.resources = tokenizers.resources_of(self.layer) if original else []

    def fast_path(self) -> None:
        return None

    def ids(self, text: tf.Tensor) -> Runs:
        tokens = self.layer.call(text)
        return tf.cast(tokens.values, tf.int32), tf.cast(tokens.row_splits, tf.int32)
