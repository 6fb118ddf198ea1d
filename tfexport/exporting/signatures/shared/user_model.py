"""A user's own model: called in Python as the reference, and traced with our tokenizers in it."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.exporting.plan import ExportPlan, graph_tokenizer
from tfexport.exporting.signatures.base import tensor_spec
from tfexport.exporting.signatures.preprocess import padded_features
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.exporting.signatures.shared.tolerances import FLOAT32
from tfexport.models.kerashub import tokenizers
from tfexport.models.traced.audit import require_servable
from tfexport.models.traced.categories import Category, closed_lookups, find_categories
from tfexport.models.traced.padding import PaddingProbe, ignores_padding
from tfexport.models.traced.stock_ops import refusing, stock_ops
from tfexport.models.traced.tokenizer_swap import Replacement, TextSwap
from tfexport.models.traced.user_model import UserModel, text_layers
from tfexport.ops.ragged import lengths_of
from tfexport.sources.keras.objects import LayerSource
from tfexport.sources.references import predictions
from tfexport.sources.references.expected import Answers
from tfexport.sources.references.hard_texts import DISPUTED, PROMPTS
from tfexport.sources.references.keras_tokenizers import graph_reference, python_reference
from tfexport.sources.references.samples import sample_rows
from tfexport.sources.tokenizer import LoadedTokenizer

# The model may fail on these two in Python. They are then left out.
_EXTREMES = ("", "One, two. " * 300)
# What rounding does to a model that computes in 16 bits.
_COARSE_TOLERANCE = 3e-2
# All of a model's inner values are held for each of these, so they are the shortest.
_PROBED_ROWS = 4

# Rows are padded to their batch's longest or to the model's length, or else each runs alone.
Padding = Literal["longest", "full", "none"]


class Predictor:
    def __init__(self, plan: ExportPlan) -> None:
        assert plan.bundle.user_model
        self._plan, self._loaded = plan, plan.bundle.user_model
        self._holders = [x for x in (self._loaded.model, self._loaded.preprocessor) if x]
        self._name = type(self._loaded.model).__name__
        found = {id(x): x for holder in self._holders for x in text_layers(holder)}.values()
        self._tokenizers = [(layer, self._read(layer)) for layer in found]
        is_coarse = any("16" in layer.compute_dtype for layer in self._layers if layer.weights)
        self.tolerance = _COARSE_TOLERANCE if is_coarse else FLOAT32.values
        self.categories: dict[str, Category] = {}
        self.model, self.cases = self._run_in_python()

    @property
    def _layers(self) -> list[Any]:
        """A preprocessor makes its packer when it is first called."""
        return list({id(x): x for one in self._holders for x in one._flatten_layers()}.values())

    @property
    def takes_any_row(self) -> bool:
        """As far as the samples show. A number, such as a category's, may be out of range."""
        answered = {case["inputs"]["text"] for case in self.cases}
        fitting = {text for text in _EXTREMES if len(text) <= self._plan.limits.max_text_bytes}
        return len(self.model.inputs) == 1 and answered >= fitting

    def _read(self, layer: Any) -> LoadedTokenizer:
        source, first = LayerSource(layer), self._plan.bundle.tokenizer
        if source.keras_tokenizer is first.keras:
            return first
        if isinstance(layer, keras.layers.TextVectorization) or self._plan.options.cache == "track":
            return source.tracked_tokenizer()
        source.attach(self._loaded.model, self._loaded.preprocessor, None)
        return source.tokenizer(self._plan.options.match, first.parse_special)

    def _sample_texts(self) -> list[str]:
        texts = [*PROMPTS, DISPUTED, "a", "Hello, world!", *_EXTREMES]
        for layer in self._layers:
            # The fixed texts may hold no word that the model knows.
            if isinstance(layer, keras.layers.StringLookup) and (
                known := layer.get_vocabulary()[2:]
            ):
                texts[:0] = [" ".join(known[:3]), " ".join(known[:: len(known) // 12 + 1])]
        return texts

    def _comparable(self, texts: Sequence[str], in_graph: bool) -> list[str]:
        """Returns the texts for which Python's own call gives the ids of the export's match."""
        texts = [text for text in texts if len(text.encode()) <= self._plan.limits.max_text_bytes]
        for _, loaded in self._tokenizers:
            if texts and not loaded.is_vectorizer:
                reference = graph_reference if in_graph else python_reference
                own = reference(tokenizers.plain_twin(loaded.keras))
                answers = zip(texts, own(texts), loaded.reference(texts), strict=True)
                texts = [text for text, theirs, ours in answers if theirs == ours]
        if texts and self._uses_template:
            bundle = self._plan.bundle
            framed = bundle.preprocessor.features([(text,) for text in texts], bundle.template)
            texts = [text for (text,) in framed]
        return list(dict.fromkeys(texts))

    @property
    def _uses_template(self) -> bool:
        return self._loaded.preprocessor is None and not self._loaded.readings[0].takes_strings

    def _run_in_python(self) -> tuple[UserModel, list[Answers]]:
        """The model is called as `predict` calls it, inside a graph, where that decides its ids.

        Some models run in just one of the two ways, so the other is tried too.
        """
        has_graph_ids = any(loaded.pipeline.is_keras_graph for _, loaded in self._tokenizers)
        failures = []
        for in_graph in (False,) if self._uses_template else (has_graph_ids, not has_graph_ids):
            for model in self._loaded.readings:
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
                return model, self._answers(
                    run, rows + self._rows(model, self._plan.sample, in_graph)
                )
        raise failures[0]

    def _rows(self, model: UserModel, texts: Sequence[str], in_graph: bool) -> list[Answers]:
        choices = {name: category.values for name, category in self.categories.items()}
        return sample_rows(model.inputs, self._comparable(texts, in_graph), choices)

    def _find_categories(self, model: UserModel) -> dict[str, Category]:
        strings = [spec for spec in model.inputs.values() if spec.dtype == "string"]
        if closed_lookups(self._layers) or len(strings) > 1:
            # A model that cannot be traced is refused later, if this is the way to call it.
            with suppress(InputError):
                names = list(model.inputs)
                return find_categories(lambda: self._trace(model, False)[0], names, self._layers)
        return {}

    def _checked_call(self, call: Any, model: UserModel, rows: list[Answers]) -> Any:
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
        with refusing(f"This {self._name} fails in Python on a sample text", fix):
            return predictions.called(call, model.inputs, rows)

    def _answers(self, run: Any, rows: list[Answers]) -> list[Answers]:
        cases = []
        for row in rows:
            is_extreme = any(value in _EXTREMES for value in row.values())
            with suppress(*[UnsupportedError] * is_extreme):
                predictions.require_batch_axis(outputs := run([row]), 1)
                cases.append({"inputs": row, "outputs": predictions.answer_of(outputs, 0)})
        self.dtypes = {
            name: "string" if x.dtype == object else x.dtype.name for name, x in outputs.items()
        }
        batch = cases[: max(predictions.rows_at_once(cases[0]["outputs"]), 2)]
        self._require_independent_rows = lambda: predictions.require_independent_rows(
            run([case["inputs"] for case in batch]),
            [case["outputs"] for case in batch],
            self.tolerance,
        )
        return cases

    def _call(self, model: UserModel, swap: TextSwap | None, tensors: Mapping[str, Any]) -> Outputs:
        if model.takes_strings:
            return model(tensors, None)
        if layer := self._loaded.preprocessor:
            return model(
                tensors, lambda text: keras.utils.unpack_x_y_sample_weight(_tupled(layer(text)))[0]
            )
        return model(tensors, partial(self._framed, swap) if swap else self._framed_in_python)

    def _framed_in_python(self, text: tf.Tensor) -> Outputs:
        bundle, cases = self._plan.bundle, [(row.decode(),) for row in text.numpy()]
        found = bundle.preprocessor.features(cases, bundle.template)
        rows = {name: np.stack([found[case][name] for case in cases]) for name in found[cases[0]]}
        return {
            k: tf.cast(x, tf.bool if k.endswith("padding_mask") else tf.int32)
            for k, x in rows.items()
        }

    def _framed(self, swap: TextSwap, text: tf.Tensor) -> Outputs:
        template = self._plan.bundle.template
        with swap.paused():
            ids = self._plan.tokenizer.ids(template.prepare(text))
        # These features are no reply.
        limits = replace(self._plan.limits, max_reply_values=tf.int32.max)
        found = padded_features(Errors(text, limits), ids, template)
        swap.note(found.pop("truncated"))
        del found["error"]
        found = {
            name: tf.ensure_shape(rows, [None, template.length]) for name, rows in found.items()
        }
        return swap.trimmed(found, lengths_of(ids[1]) + len(template.single) - 1)

    @cached_property
    def _graphs(self) -> list[Any]:
        first = self._plan.bundle.tokenizer
        return [
            self._plan.tokenizer if x is first else graph_tokenizer(x) for _, x in self._tokenizers
        ]

    def _run_swapped(self, model: UserModel, swap: TextSwap, *tensors: tf.Tensor) -> Outputs:
        """Calls the model inside a trace, with our tokenizers in the place of its own."""
        with tf.init_scope():
            pairs, _ = zip(self._tokenizers, self._graphs, strict=True), self._plan.tokenizer
        found = (_replacement(layer, loaded, graph.ids) for (layer, loaded), graph in pairs)
        fix = "Write that in keras.ops or TensorFlow ops, for a batch of any size."
        with (
            refusing(f"This {self._name} cannot be traced", fix),
            swap.applied(self._layers, [one for one in found if one]),
            stock_ops(),
        ):
            return self._call(model, swap, dict(zip(model.inputs, tensors, strict=True)))

    def _trace(self, model: UserModel, trims: bool) -> tuple[Any, TextSwap]:
        """Returns a function from the inputs to the outputs and `truncated`, and its swap."""
        swaps = []

        def run(*tensors: tf.Tensor) -> Outputs:
            swaps.append(swap := TextSwap(tf.size(tensors[0]), trims))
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
            if not (function := self._trimmed()):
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
            call = lambda tensors: function(*tensors.values())  # noqa: E731
            for case in self.cases:
                found = self._checked_call(call, self.model, [case["inputs"]])
                answer = predictions.answer_of(found, 0)
                if predictions.first_difference(answer, case["outputs"], self.tolerance / 10):
                    return None
            return function
        return None

    def _ignores_padding(self) -> bool:
        def run(probe: PaddingProbe, *tensors: tf.Tensor) -> None:
            self._run_swapped(self.model, TextSwap(tf.size(tensors[0]), True, probe), *tensors)

        inputs = self.model.inputs
        rows = sorted((case["inputs"] for case in self.cases), key=lambda row: len(row["text"]))
        samples = (predictions.tensors_for(inputs, [row]) for row in rows[:_PROBED_ROWS])
        specs = [tensor_spec(spec) for spec in inputs.values()]
        return ignores_padding(run, specs, ([*x.values()] for x in samples), self.tolerance / 10)

    def resources(self) -> list[Any]:
        """Returns the variables and the tables that the trace reads."""
        function, _ = self.traced
        found = [*function.variables, *(x for graph in self._graphs for x in graph.resources)]
        read = {id(handle) for handle in function.captured_inputs}
        # A layer may keep a table anywhere: in a dict, in an object of its own or in a closure.
        table = tf.saved_model.experimental.TrackableResource
        tables = (x for x in gc.get_objects() if issubclass(type(x), table))
        return found + [x for x in tables if id(vars(x).get("_resource_handle_value")) in read]


def _tupled(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _replacement(layer: Any, loaded: LoadedTokenizer, ids: Any) -> Replacement | None:
    """None for a layer that gives no ids. Such a one has no state, and is traced as it is."""
    if loaded.is_vectorizer:
        config = layer.get_config()
        if (
            config["output_mode"] != "int"
            or not config["split"]
            or type(layer).call is not _VECTORIZE
        ):
            return None
        return Replacement(
            layer, ids, "int64", not config["ragged"], config["output_sequence_length"], 0
        )
    if layer.compute_dtype == "string":
        raise UnsupportedError(
            f"The tokenizer {layer.name!r} has dtype='string'. Give it an integer dtype, or wrap "
            "it with tfexport.exportable() and export the model with Keras."
        )
    width = layer.sequence_length
    pad_id = tokenizers.padding_id(loaded.keras, loaded.pipeline) if loaded.pipeline.ids else 0
    return Replacement(layer, ids, layer.compute_dtype, bool(width), width, pad_id)


_VECTORIZE = keras.layers.TextVectorization.call
