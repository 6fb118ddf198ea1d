"""A source's signatures, called without writing an export."""

from functools import cache
from unittest.mock import patch

import tensorflow as tf

from tfexport.client.api import Client
from tfexport.client.transport import Transport
from tfexport.exporting import building
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import builders_of, tensor_spec
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.verification.verify import checks_of
from tfexport.format import payloads
from tfexport.format.export_options import ExportOptions
from tfexport.format.limits import Limits
from tfexport.ops.batching.thread import BatchThread
from tfexport.sources.opening import open_source
from tfexport.sources.references.expected import Expected
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe
from tfexport.tools.inspection.in_process import in_this_process
from tfexport.tools.inspection.inspector import LOCAL_BATCH_ROWS, Inspector

LIMITS = Limits.for_text(10_000)
NO_ERROR = payloads.strings([""])
compiled = cache(GraphTokenizer)


def shared_batch_threads():
    """Outside a `Session` a batch thread never ends, so tests that take turns reuse theirs."""
    name = property(lambda x: f"{x.slice_rows}_{x.batch_requests}", lambda *_: None)
    return patch.object(BatchThread, "name", name, create=True)


class InProcess(Transport):
    def __init__(self, source, limits=LIMITS, preprocessor=None, corpus=(), **options):
        options = ExportOptions(**options)
        opened = open_source(
            source, "hf", options.with_model, None, preprocessor, options.ignore_remote_code
        )
        if options.target_language:
            opened = opened.with_languages(options.source_language, options.target_language)
        self.plan = plan = ExportPlan(opened, options, corpus=corpus)
        plan.limits = limits
        self.builders = [
            builder for builder in builders_of(plan) if "align" not in builder.signatures
        ]
        if plan.is_rebuilt and not plan.turn_markers:
            plan.tokenizer = compiled(describe(plan.bundle.tokenizer.pipeline))
        self.manifest = building._manifest(plan, self.builders)
        self._call = in_this_process(*self.builders)
        self._graphs = {}

    def signatures(self):
        return self.manifest.signatures

    def close(self):
        pass

    def call(self, signature, tensors):
        if signature == "info":
            return {"manifest": payloads.strings([self.manifest.to_json()]), "error": NO_ERROR}
        if signature != "serving_default":
            return self._call(signature, tensors)
        reply = self.builders[0].function(signature)(
            **{k: tf.constant(x, tf.string) for k, x in tensors.items()}
        )
        return {name: values.numpy() for name, values in reply.items()}

    @property
    def user_warnings(self):
        own = [text for builder in self.builders for text in builder.user_warnings()]
        return [*self.plan.bundle.user_warnings, *own]

    def ask(self, signature, rows, **inputs):
        return self.call(signature, payloads.request(signature, rows, **inputs))

    def ask_graph(self, signature, rows, **inputs):
        return self._call_graph(signature, inputs | payloads.request(signature, rows, **inputs))

    def with_graphs(self):
        """From now on, generation runs as a graph. That pays off after about a hundred steps."""
        eager = self._call
        self._call = lambda name, tensors: (
            self._call_graph if name.startswith("complete") else eager
        )(name, tensors)
        return self

    @shared_batch_threads()
    def _call_graph(self, signature, tensors):
        """As a traced graph of any size, with its queues and with the optimizer off, as served."""
        (builder,) = (
            builder for builder in self.builders if signature in builder.exported_signatures()
        )
        _ = self.plan.bundle.model and self.plan.network.variables(), builder.resources()
        specs = {name: tensor_spec(spec) for name, spec in builder.inputs(signature).items()}
        # Inner calls keep the setting under which they were traced.
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        try:
            if signature not in self._graphs:
                traced = tf.function(builder.function(signature), autograph=False)
                self._graphs[signature] = traced.get_concrete_function(**specs)
            inputs = {name: tf.constant(x, specs[name].dtype) for name, x in tensors.items()}
            reply = self._graphs[signature](**inputs)
        finally:
            tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
        return {name: values.numpy() for name, values in reply.items()}

    def ids(self, texts, signature="tokenize"):
        reply = self.ask(signature, texts)
        return payloads.trimmed(reply["token_ids"], reply["length"])

    def as_every_export(self):
        """While this is open, a `Client` of any folder calls these signatures."""
        stand_in = type("StandIn", (), {"__new__": lambda *_: self})
        return patch("tfexport.client.model.LocalTransport", stand_in)

    def client(self, **options):
        with self.as_every_export():
            return Client("it", **options)

    def inspector(self):
        return Inspector("it", self.manifest.encoder, self.call, LOCAL_BATCH_ROWS)

    def verify(self, *signatures):
        """The checks that an export gets. Returns the library that was the model's reference."""
        expected, reference = Expected(), self.plan.bundle.model.reference
        for builder in self.builders:
            builder.prepare()
        with reference.open(self.plan.bundle.model_template) as forward:
            for builder in self.builders:
                builder.record_expected(expected, forward)
                builder.record_without_model(expected)
        usual = ("inspect", "neighbours", "classify", "classify_pair", "generate_ids", "preprocess")
        usual += "tag", "tag_document", "answer", "answer_document", "fill_mask", "encode"
        for name, check in checks_of(self.manifest).items():
            if name in (signatures or usual):
                check(CheckRun(self, self.manifest, expected))
        return reference.library
