"""Calls a user's own model in Python as the reference, and traces it with our tokenizers."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.exporting.plan import ExportPlan, KerasGraphTokenizer, graph_tokenizer
from tfexport.exporting.signatures.base import tensor_spec
from tfexport.exporting.signatures.preprocess import padded_features
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.tolerances import FLOAT32
from tfexport.models.kerashub import tokenizers
from tfexport.models.traced.audit import require_servable
from tfexport.models.traced.categories import Category, closed_lookups, find_categories
from tfexport.models.traced.padding import PaddingProbe, ignores_padding
from tfexport.models.traced.stock_ops import failures_as_unsupported, stock_ops
from tfexport.models.traced.tokenizer_swap import Replacement, TokenizerSwap
from tfexport.models.traced.user_model import UserModel, text_layers
from tfexport.ops.ragged import Ragged, lengths_of
from tfexport.sources.keras.objects import LayerSource
from tfexport.sources.references import predictions
from tfexport.sources.references.expected import Answers
from tfexport.sources.references.hard_texts import DISPUTED, PROMPTS
from tfexport.sources.references.keras_tokenizers import graph_reference, python_reference
from tfexport.sources.references.samples import sample_rows
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.graph import GraphTokenizer

# The model may fail on these two in Python. They are then left out.
_EXTREMES = ("", "One, two. " * 300)
# The tolerance for a model that computes in 16 bits.
_COARSE_TOLERANCE = 3e-2
# Padding is probed on this many rows: the shortest, since all inner values are held for each.
_PROBED_ROWS = 4
_STOCK_VECTORIZER_CALL = keras.layers.TextVectorization.call

# Rows are padded to their batch's longest or to the model's length, or else each runs alone.
Padding = Literal["longest", "full", "none"]
# Calls the model on a batch of inputs by name.
_ModelCall = Callable[[Mapping[str, tf.Tensor]], Outputs]


class Predictor:
    """Finds how to call a user's model, records its answers, and traces it for `predict`.

    `model` is the way to call it that worked, and `cases` has its answers in Python.
    """

    def __init__(self, plan: ExportPlan) -> None:
        assert plan.bundle.user_model
        self._plan = plan
        self._loaded = plan.bundle.user_model
        self._roots = [root for root in (self._loaded.model, self._loaded.preprocessor) if root]
        self._name = type(self._loaded.model).__name__
        layers = {id(layer): layer for root in self._roots for layer in text_layers(root)}
        self._tokenizers = [(layer, self._load_tokenizer(layer)) for layer in layers.values()]
        is_coarse = any("16" in layer.compute_dtype for layer in self._layers if layer.weights)
        self.tolerance = _COARSE_TOLERANCE if is_coarse else FLOAT32.values
        # Cutting the padding may move an answer by only a small part of the tolerance.
        self._trimming_tolerance = self.tolerance / 10
        self.categories: dict[str, Category] = {}
        self.model, self.cases = self._run_in_python()

    @property
    def _layers(self) -> list[Any]:
        """Lists every layer afresh, since a preprocessor makes its packer on its first call."""
        layers = {id(layer): layer for root in self._roots for layer in root._flatten_layers()}
        return list(layers.values())

    @property
    def takes_any_row(self) -> bool:
        """Tells whether no row can make the model fail, as far as the samples show.

        A second input rules that out, since a number, such as a category's, may be out of range.
        """
        answered = {case["inputs"]["text"] for case in self.cases}
        fitting = {text for text in _EXTREMES if len(text) <= self._plan.limits.max_text_bytes}
        return len(self.model.inputs) == 1 and answered >= fitting

    def _load_tokenizer(self, layer: Any) -> LoadedTokenizer:
        source = LayerSource.from_layer(layer)
        main_tokenizer = self._plan.bundle.tokenizer
        if source.keras_tokenizer is main_tokenizer.keras:
            return main_tokenizer
        if isinstance(layer, keras.layers.TextVectorization) or self._plan.options.cache == "track":
            return source.tracked_tokenizer()
        source = source.with_attached(self._loaded.model, self._loaded.preprocessor, None)
        return source.tokenizer(self._plan.options.match, main_tokenizer.parse_special)

    def _sample_texts(self) -> list[str]:
        texts = [*PROMPTS, DISPUTED, "a", "Hello, world!", *_EXTREMES]
        for layer in self._layers:
            # The fixed texts may hold no word that the model knows.
            if not isinstance(layer, keras.layers.StringLookup):
                continue
            # The first two entries may be the mask and the unknown token.
            if words := layer.get_vocabulary()[2:]:
                about_a_dozen = words[:: len(words) // 12 + 1]
                texts = [" ".join(words[:3]), " ".join(about_a_dozen), *texts]
        return texts

    def _comparable(self, texts: Sequence[str], in_graph: bool) -> list[str]:
        """Returns the texts for which Python's own call gives the ids of the export's match."""
        texts = [text for text in texts if len(text.encode()) <= self._plan.limits.max_text_bytes]
        for _, loaded in self._tokenizers:
            if texts and not loaded.is_vectorizer:
                reference = graph_reference if in_graph else python_reference
                layer_ids = reference(tokenizers.unpadded_copy(loaded.keras))
                answers = zip(texts, layer_ids(texts), loaded.reference(texts), strict=True)
                texts = [text for text, theirs, ours in answers if theirs == ours]
        if texts and self._uses_template:
            bundle = self._plan.bundle
            framed = bundle.preprocessor.features([(text,) for text in texts], bundle.template)
            texts = [text for (text,) in framed]
        return list(dict.fromkeys(texts))

    @property
    def _uses_template(self) -> bool:
        """Tells whether the model takes ids with no preprocessor layer, so that we frame them."""
        return self._loaded.preprocessor is None and not self._loaded.candidates[0].takes_strings

    def _run_in_python(self) -> tuple[UserModel, list[Answers]]:
        """Returns the first way to call the model that works, and its answers on the samples.

        The model is called as Keras's `predict` calls it, inside a graph, where that decides its
        ids. Some models run only inside a graph or only outside one, so the other is tried too.
        """
        has_graph_ids = any(loaded.pipeline.is_keras_graph for _, loaded in self._tokenizers)
        failures = []
        graph_modes = [False] if self._uses_template else [has_graph_ids, not has_graph_ids]
        for in_graph in graph_modes:
            for model in self._loaded.candidates:
                call = partial(self._call, model, None)
                if in_graph:
                    specs = {name: tensor_spec(spec) for name, spec in model.inputs.items()}
                    call = tf.function(call, input_signature=[specs], autograph=False)
                self.categories = self._find_categories(model)
                rows = self._rows(model, self._sample_texts(), in_graph)
                run = partial(self._checked_call, call, model)
                try:
                    run(rows[:1])
                except InputError as error:
                    failures.append(error)
                    continue
                corpus_rows = self._rows(model, self._plan.sample, in_graph)
                return model, self._answers(run, rows + corpus_rows)
        raise failures[0]

    def _rows(self, model: UserModel, texts: Sequence[str], in_graph: bool) -> list[Answers]:
        choices = {name: category.values for name, category in self.categories.items()}
        return sample_rows(model.inputs, self._comparable(texts, in_graph), choices)

    def _find_categories(self, model: UserModel) -> dict[str, Category]:
        """Returns the inputs that the model looks up as categories, by name."""
        strings = [spec for spec in model.inputs.values() if spec.dtype == "string"]
        if closed_lookups(self._layers) or len(strings) > 1:
            # A model that cannot be traced is refused later, if this is the way to call it.
            with suppress(InputError):
                names = list(model.inputs)
                return find_categories(
                    lambda: self._trace(model, trims=False)[0], names, self._layers
                )
        return {}

    def _checked_call(
        self, call: _ModelCall, model: UserModel, rows: list[Answers]
    ) -> dict[str, np.ndarray]:
        """Returns the outputs `[rows, ...]` of `call`, and refuses the model if it fails."""
        fix = "Check that the preprocessor and its length are those that it was trained with."
        if self._plan.bundle.tokenizer.is_absent:
            fix = (
                "It holds no KerasHub tokenizer and no TextVectorization, so if it takes ids, give "
                "what it was trained with as preprocessor=, or with --preprocessor."
            )
        fix += (
            " If it takes more than one input, wrap it in a functional keras.Model whose "
            "keras.Inputs declare them."
        )
        with failures_as_unsupported(f"This {self._name} fails in Python on a sample text", fix):
            return predictions.run_batch(call, model.inputs, rows)

    def _answers(
        self, run: Callable[[list[Answers]], dict[str, np.ndarray]], rows: list[Answers]
    ) -> list[Answers]:
        """Runs each row alone, and returns the cases to store.

        It also sets `dtypes`, and prepares the check that rows of a batch do not affect each other.
        """
        cases = []
        for row in rows:
            is_extreme = any(value in _EXTREMES for value in row.values())
            try:
                outputs = run([row])
                predictions.require_batch_axis(outputs, 1)
                cases.append({"inputs": row, "outputs": predictions.answer_of(outputs, 0)})
            except UnsupportedError:
                if not is_extreme:
                    raise
        self.dtypes = {
            name: "string" if values.dtype == object else values.dtype.name
            for name, values in outputs.items()
        }
        batch = cases[: max(predictions.max_batch_rows(cases[0]["outputs"]), 2)]
        self._require_independent_rows = lambda: predictions.require_independent_rows(
            run([case["inputs"] for case in batch]),
            [case["outputs"] for case in batch],
            self.tolerance,
        )
        return cases

    def _call(
        self, model: UserModel, swap: TokenizerSwap | None, tensors: Mapping[str, tf.Tensor]
    ) -> Outputs:
        """Calls the model on `tensors` `[rows, ...]`. `swap` is None for the reference's call."""
        if model.takes_strings:
            return model(tensors, None)
        if layer := self._loaded.preprocessor:
            return model(
                tensors, lambda text: keras.utils.unpack_x_y_sample_weight(_tupled(layer(text)))[0]
            )
        return model(tensors, partial(self._framed, swap) if swap else self._framed_in_python)

    def _framed_in_python(self, text: tf.Tensor) -> Outputs:
        """Returns the reference preprocessor's features `[rows, length]` for `text` `[rows]`."""
        bundle = self._plan.bundle
        cases = [(row.decode(),) for row in text.numpy()]
        rows = bundle.preprocessor.features(cases, bundle.template)
        features = {}
        for name in rows[cases[0]]:
            dtype = tf.bool if name.endswith("padding_mask") else tf.int32
            features[name] = tf.cast(np.stack([rows[case][name] for case in cases]), dtype)
        return features

    def _framed(self, swap: TokenizerSwap, text: tf.Tensor) -> Outputs:
        """Returns our features `[rows, tokens]` for `text` `[rows]`, padded as `swap` says."""
        template = self._plan.bundle.template
        with swap.paused():
            ids = self._plan.tokenizer.ids(template.prepare(text))
        # These features are no reply, so a reply's limit does not hold for them.
        limits = replace(self._plan.limits, max_reply_values=tf.int32.max)
        features = padded_features(RowErrors(text, limits), ids, template)
        swap.record_truncation(features.pop("truncated"))
        del features["error"]
        features = {
            name: tf.ensure_shape(rows, [None, template.length]) for name, rows in features.items()
        }
        _, splits = ids
        # Every slot of the template but that of the text is one special token.
        return swap.trimmed(features, lengths_of(splits) + len(template.single) - 1)

    @cached_property
    def _graphs(self) -> list[GraphTokenizer | KerasGraphTokenizer]:
        """These are the graphs that stand in for `_tokenizers`, in the same order."""
        main_tokenizer = self._plan.bundle.tokenizer
        return [
            self._plan.tokenizer if loaded is main_tokenizer else graph_tokenizer(loaded)
            for _, loaded in self._tokenizers
        ]

    def _run_swapped(self, model: UserModel, swap: TokenizerSwap, *tensors: tf.Tensor) -> Outputs:
        """Calls the model on `tensors` `[rows, ...]` in a trace, with our tokenizers swapped in."""
        # Tokenizers are made on first use, and their tables must be made outside the trace.
        with tf.init_scope():
            graphs = self._graphs
            _ = self._plan.tokenizer
        # This is lazy, so that `failures_as_unsupported` also covers what it raises.
        replacements = (
            _replacement(layer, loaded, graph.ids)
            for (layer, loaded), graph in zip(self._tokenizers, graphs, strict=True)
        )
        fix = "Write that in keras.ops or TensorFlow ops, for a batch of any size."
        with (
            failures_as_unsupported(f"This {self._name} cannot be traced", fix),
            swap.applied(self._layers, list(filter(None, replacements))),
            stock_ops(),
        ):
            return self._call(model, swap, dict(zip(model.inputs, tensors, strict=True)))

    def _trace(self, model: UserModel, trims: bool) -> tuple[Any, TokenizerSwap]:
        """Returns a function from the inputs to the outputs and `truncated`, and its swap."""
        swaps = []

        def run(*tensors: tf.Tensor) -> Outputs:
            swap = TokenizerSwap(tf.size(tensors[0]), trims)
            swaps.append(swap)
            return self._run_swapped(model, swap, *tensors) | {"truncated": swap.truncated}

        specs = map(tensor_spec, model.inputs.values())
        function = tf.function(run, autograph=False).get_concrete_function(*specs)
        require_servable(function, self._layers)
        return function, swaps[0]

    @cached_property
    def traced(self) -> tuple[Any, Padding]:
        """This is the function that is served, and how its rows are padded."""
        padding: Padding = "longest"
        with tf.init_scope():
            function = self._trimmed()
            if not function:
                function, swap = self._trace(self.model, trims=False)
                # Padding to the longest row would let one caller's text change another's answer.
                padding = "full" if swap.pads_to_length and not swap.pads_to_longest else "none"
            # This comes second, since the trace can name a layer that makes rows differ at random.
            self._require_independent_rows()
        return function, padding

    def _trimmed(self) -> Any | None:
        """Returns the trace that cuts the padding, if that is proved to change no answer."""
        with suppress(UnsupportedError, tf.errors.OpError):
            if not self._ignores_padding():
                return None
            function, _ = self._trace(self.model, trims=True)

            def call(tensors: Mapping[str, tf.Tensor]) -> Outputs:
                return function(*tensors.values())

            for case in self.cases:
                outputs = self._checked_call(call, self.model, [case["inputs"]])
                answer = predictions.answer_of(outputs, 0)
                if predictions.first_difference(answer, case["outputs"], self._trimming_tolerance):
                    return None
            return function
        return None

    def _ignores_padding(self) -> bool:
        """Tells whether a probe on the shortest samples finds that padding reaches no output."""

        def run(probe: PaddingProbe, *tensors: tf.Tensor) -> None:
            self._run_swapped(self.model, TokenizerSwap(tf.size(tensors[0]), True, probe), *tensors)

        inputs = self.model.inputs
        rows = sorted((case["inputs"] for case in self.cases), key=lambda row: len(row["text"]))
        samples = (predictions.tensors_for(inputs, [row]) for row in rows[:_PROBED_ROWS])
        specs = [tensor_spec(spec) for spec in inputs.values()]
        arguments = (list(tensors.values()) for tensors in samples)
        return ignores_padding(run, specs, arguments, self._trimming_tolerance)

    def resources(self) -> list[Any]:
        """Returns the variables and the tables that the trace reads."""
        function, _ = self.traced
        resources = list(function.variables)
        for graph in self._graphs:
            resources += graph.resources
        captured = {id(handle) for handle in function.captured_inputs}
        # A layer may keep a table anywhere: in a dict, in an object of its own or in a closure.
        table_class = tf.saved_model.experimental.TrackableResource
        tables = (value for value in gc.get_objects() if issubclass(type(value), table_class))
        return resources + [
            table for table in tables if id(vars(table).get("_resource_handle_value")) in captured
        ]


def _tupled(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _replacement(
    layer: Any, loaded: LoadedTokenizer, ids: Callable[[tf.Tensor], Ragged]
) -> Replacement | None:
    """Returns how `ids` stands in for a text layer, or None for a layer that gives no ids.

    Such a layer has no state, and is traced as it is.
    """
    if loaded.is_vectorizer:
        config = layer.get_config()
        if (
            config["output_mode"] != "int"
            or not config["split"]
            or type(layer).call is not _STOCK_VECTORIZER_CALL
        ):
            return None
        return Replacement(
            layer,
            ids,
            "int64",
            is_dense=not config["ragged"],
            width=config["output_sequence_length"],
            pad_id=0,
        )
    if layer.compute_dtype == "string":
        raise UnsupportedError(
            f"The tokenizer {layer.name!r} has dtype='string'.",
            "Give it an integer dtype, or wrap it with tfexport.exportable() and export the model "
            "with Keras.",
        )
    width = layer.sequence_length
    pad_id = tokenizers.padding_id(loaded.keras, loaded.pipeline) if loaded.pipeline.ids else 0
    return Replacement(layer, ids, layer.compute_dtype, bool(width), width, pad_id)
