"""A user's own model: called in Python as the reference, and traced with our tokenizers in it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.kerashub import tokenizers
from tfexport.loaders.objects import LayerSource
from tfexport.loaders.tokenizer import LoadedTokenizer
from tfexport.references import predictions
from tfexport.references.expected import Answers
from tfexport.references.keras_tokenizers import python_reference
from tfexport.references.pipelines import pipeline_reference
from tfexport.references.texts import PROMPTS
from tfexport.tasks.base import tensor_spec
from tfexport.tasks.errors import Errors, Outputs
from tfexport.tasks.plan import ExportPlan, graph_tokenizer
from tfexport.tasks.preprocessing import padded_features
from tfexport.tasks.rounding import FLOAT32
from tfexport.tokenizer.flat import lengths_of
from tfexport.tracing.audit import require_servable
from tfexport.tracing.stock_ops import refusing, stock_ops
from tfexport.tracing.text_swap import Replacement, TextSwap
from tfexport.tracing.user_model import UserModel, text_layers

# The model may fail on these two in Python. They are then left out.
_EXTREMES = ("", "One, two. " * 300)
# What rounding does to a model that computes in 16 bits.
_COARSE_TOLERANCE = 3e-2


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
        return source.tokenizer(self._plan.options.match, first.parse_special)

    def _texts(self, in_graph: bool) -> list[str]:
        """Those for which Python's own call gives the ids of the export's match."""
        texts = [*PROMPTS, "a", "Hello, world!", *_EXTREMES]
        texts = [text for text in texts if len(text.encode()) <= self._plan.limits.max_text_bytes]
        for layer, loaded in self._tokenizers:
            if loaded.is_vectorizer:
                known = layer.get_vocabulary()[2:]
                texts[:0] = [" ".join(known[:3]), " ".join(known[:: len(known) // 12 + 1])]
                continue
            own = python_reference(tokenizers.plain_twin(loaded.keras))
            if in_graph and loaded.match != "keras-graph":
                own = pipeline_reference(tokenizers.pipeline_of(loaded.keras, "tf-data"))
            answers = zip(texts, own(texts), loaded.reference(texts), strict=True)
            texts = [text for text, theirs, ours in answers if theirs == ours]
        if not self._tokenizers or self._uses_template:
            bundle = self._plan.bundle
            texts = [
                t for (t,) in bundle.preprocessor.features([(t,) for t in texts], bundle.template)
            ]
        return list(dict.fromkeys(texts))

    @property
    def _uses_template(self) -> bool:
        return self._loaded.preprocessor is None and not self._loaded.readings[0].takes_strings

    def _run_in_python(self) -> tuple[UserModel, list[Answers]]:
        """Some models run only inside a graph, as `predict` runs them."""
        failures = []
        for in_graph in (False, True)[: 2 - self._uses_template]:
            for model in self._loaded.readings:
                call = partial(self._call, model, None)
                call = tf.function(call, autograph=False) if in_graph else call
                rows = predictions.sample_rows(model.inputs, self._texts(in_graph))
                run = partial(self._checked_call, call, model)
                try:
                    run(rows[:1])
                except InputError as error:
                    failures.append(error)
                    continue
                return model, self._answers(run, rows)
        raise failures[0]

    def _checked_call(self, call: Any, model: UserModel, rows: list[Answers]) -> Any:
        fix = (
            "Check that the preprocessor and its length are those that it was trained with. If it "
            "takes more than one input, wrap it in a functional keras.Model whose keras.Inputs "
            "declare them."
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

    def _trace(self, trims: bool) -> Any:
        """A function from a tuple of the inputs to the outputs and `truncated`."""
        pairs = zip(self._tokenizers, self._graphs, strict=True)
        found = (_replacement(layer, loaded, graph.ids) for (layer, loaded), graph in pairs)
        replacements, _ = [one for one in found if one], self._plan.tokenizer

        def run(*tensors: tf.Tensor) -> Outputs:
            swap = TextSwap(tf.size(tensors[0]), trims)
            with swap.applied(self._layers, replacements), stock_ops():
                outputs = self._call(
                    self.model, swap, dict(zip(self.model.inputs, tensors, strict=True))
                )
            return outputs | {"truncated": swap.truncated}

        fix = "Write that in keras.ops or TensorFlow ops, for a batch of any size."
        with refusing(f"This {self._name} cannot be traced", fix):
            specs = map(tensor_spec, self.model.inputs.values())
            function = tf.function(run, autograph=False).get_concrete_function(*specs)
        require_servable(function, self._layers)
        return function

    @cached_property
    def traced(self) -> tuple[Any, bool]:
        """The function, and whether it pads only to the batch's longest row."""
        with tf.init_scope():
            trimmed = self._trimmed()
            function = trimmed or self._trace(trims=False)
            # This comes second, since the trace can name a layer that makes rows differ at random.
            self._require_independent_rows()
        return function, trimmed is not None

    def _trimmed(self) -> Any | None:
        """The trace that cuts padding, if each row alone, with none, gets Python's answer."""
        with suppress(UnsupportedError):
            function = self._trace(trims=True)
            call = lambda tensors: function(*tensors.values())  # noqa: E731
            for case in self.cases:
                found = self._checked_call(call, self.model, [case["inputs"]])
                answer = predictions.answer_of(found, 0)
                if predictions.first_difference(answer, case["outputs"], self.tolerance / 10):
                    return None
            return function
        return None

    def resources(self) -> list[Any]:
        """The variables and tables that the trace reads, but for those of the plan's tokenizer."""
        function, table = self.traced[0], tf.saved_model.experimental.TrackableResource
        read = {id(handle) for handle in function.captured_inputs}
        held = [x for layer in self._layers for x in vars(layer).values() if isinstance(x, table)]
        held = [x for x in held if id(x.resource_handle) in read]
        return [*function.variables, *held, *(x for graph in self._graphs for x in graph.resources)]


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
