"""Runs a source's signatures in this process, with no export written."""

from collections.abc import Sequence

import tensorflow as tf

from tfexport.errors import InputError, UnservableHeadError, UnsupportedError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.embed import EmbedBuilder
from tfexport.exporting.signatures.neighbours import NeighboursBuilder
from tfexport.exporting.signatures.offsets import OffsetsBuilder
from tfexport.format.export_options import ExportOptions
from tfexport.format.options import Match
from tfexport.format.payloads import Tensors
from tfexport.sources.source import Source
from tfexport.tools.inspection.inspector import LOCAL_BATCH_ROWS, Call, Inspector
from tfexport.tools.inspection.learned import LearnedTokens
from tfexport.tools.inspection.textual_inversion import TextualInversion


def inspector_of(
    name: str, source: Source, match: Match | None, embeddings: Sequence[TextualInversion] = ()
) -> Inspector:
    """Builds the signatures that an inspection calls, and returns an `Inspector` on them."""
    if not source.has_model:
        raise InputError(f"{name} is a tokenizer alone. Give a model, with its weights.")
    try:
        plan = _plan(source, match)
    except UnsupportedError as error:
        # The error's own fix names options of `export`, which `inspect` lacks.
        raise UnsupportedError(error.reason, "Inspect another model.") from error
    learned = LearnedTokens(name, plan, embeddings) if embeddings else None
    embedding = EmbedBuilder(plan)
    call = in_this_process(embedding, NeighboursBuilder(plan), OffsetsBuilder(plan))
    encoder = embedding.manifest_fields()["encoder"]
    return Inspector(name, encoder, call, LOCAL_BATCH_ROWS, learned, plan.bundle.tokenizer.match)


def _plan(source: Source, match: Match | None) -> ExportPlan:
    """Plans an export. A head that cannot be served is left out, as hidden states need none."""
    try:
        return ExportPlan(source, ExportOptions(match=match))
    except UnservableHeadError:
        return ExportPlan(source, ExportOptions(match=match, backbone_only=True))


def in_this_process(*builders: SignatureBuilder) -> Call:
    """Returns a function that runs any of these signatures by name, on NumPy arrays."""
    functions = {
        name: builder.function(name)
        for builder in builders
        for name in builder.exported_signatures()
    }

    def call(signature: str, tensors: Tensors) -> Tensors:
        inputs = {
            key: tf.constant(value, tf.string if value.dtype == object else None)
            for key, value in tensors.items()
        }
        return {key: value.numpy() for key, value in functions[signature](**inputs).items()}

    return call
