"""Defines the base class of signature builders, and finds its subclasses in this package."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import tensorflow as tf

from tfexport.discovery import subclasses_in
from tfexport.errors import InputError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs
from tfexport.format.payloads import Tensors, request
from tfexport.format.signature_record import Input
from tfexport.format.signatures import SIGNATURES
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward


class DefaultRank(IntEnum):
    """Orders the builders that can give `serving_default`. The highest in an export gives it."""

    NEVER = 0
    TOKENIZE = 1
    EMBED = 2
    # A head that classifies a text or reads each of its tokens.
    HEAD = 3
    GENERATE = 4
    ENCODE = 5
    PREDICT = 6


class SignatureBuilder:
    """Builds, describes and checks a group of related signatures.

    For each NAME in `signatures`, a subclass has two methods. `NAME` is the graph: it takes the
    input tensors that `SIGNATURES` lists, and returns the outputs, always with `error` `[rows]`.
    The static `check_NAME(run)` calls the saved signature and compares its reply with the
    reference's. Defining a subclass in this package is enough to register it.

    Throughout this package, `rows` is the number of rows in a request.
    """

    signatures: tuple[str, ...] = ()
    # Of an export's builders, the one with the highest `DefaultRank` gives `serving_default`.
    default_rank: int = DefaultRank.NEVER
    # The first signature of another builder, whose stored answers and manifest fields this needs.
    builds_on: str | None = None
    # A signature that runs no model is not inlined or optimized, and so loads in half the time.
    runs_model = False

    def __init__(self, plan: ExportPlan) -> None:
        """Raises an error for what cannot be served. It reads no weights yet."""
        self.plan = plan
        self.bundle = plan.bundle
        self.limits = plan.limits

    def supported_signatures(self) -> Sequence[str]:
        """Returns those of its `signatures` that the source can serve."""
        return self.signatures if self.plan.is_rebuilt else ()

    def exported_signatures(self) -> list[str]:
        """Returns those of its `signatures` that this export gets."""
        wanted = [name for name in self.signatures if self.plan.wants(name)]
        return [name for name in wanted if name in self.supported_signatures()]

    def inputs(self, signature: str) -> Mapping[str, Input]:
        """Returns the type and shape of each input of `signature`, by name."""
        return SIGNATURES[signature].inputs

    def function(self, signature: str) -> Callable[..., Outputs]:
        """Returns the method to trace. `serving_default` is by default the first signature's."""
        return getattr(self, self.signatures[0] if signature == "serving_default" else signature)

    def resources(self) -> Sequence[Any]:
        """Returns the tables and variables that its graphs read, besides the plan's."""
        return ()

    def warm_up_request(self, signature: str) -> Tensors:
        """Returns a request of one row, which TF-Serving runs when it loads the export."""
        if "text" in SIGNATURES[signature].inputs:
            return request(signature, ["Warm up tfexport, s'il vous plaît."])
        return request(signature, [[0, 1, 2]])

    def manifest_fields(self) -> dict[str, Any]:
        """Returns the fields that it adds to the manifest, by name."""
        return {}

    def user_warnings(self) -> list[str]:
        """Returns the warnings to show the user after the export."""
        return []

    def prepare(self) -> None:
        """Does any work for `record_expected` that needs the weights, before they are freed."""

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        """Stores the references' answers in `expected`, for the checks to compare with.

        `forward` runs the reference model, and may be used only by a builder that `runs_model`.
        """

    def record_without_model(self, expected: Expected) -> None:
        """Stores answers that take much memory and no reference model, once that is closed."""

    def check_at_export(self, run: CheckRun) -> None:
        """Runs the checks that need the source, and so are possible only at export."""


def tensor_spec(spec: Input, name: str | None = None) -> tf.TensorSpec:
    """Returns the spec of an input, `[rows, ...]`. An axis with no fixed size is left unknown."""
    row_shape = spec.shape or [None] * (spec.rank - 1)
    return tf.TensorSpec([None, *row_shape], spec.dtype, name)


def builder_classes() -> list[type[SignatureBuilder]]:
    """Returns every builder class in this package, the highest `default_rank` first."""
    classes = (cls for cls in subclasses_in(__package__, SignatureBuilder) if cls.signatures)
    return sorted(classes, key=lambda cls: -cls.default_rank)


def builders_of(plan: ExportPlan) -> list[SignatureBuilder]:
    """Returns the builders of an export. The first gives `serving_default`.

    Last come those that export no signature, but that another `builds_on`.
    """
    all_builders = [cls(plan) for cls in builder_classes()]
    chosen = [builder for builder in all_builders if builder.exported_signatures()]
    exported = {
        "serving_default",
        *(name for builder in chosen for name in builder.exported_signatures()),
    }
    if missing := [name for name in plan.options.signatures or () if name not in exported]:
        supported = sorted(
            name for builder in all_builders for name in builder.supported_signatures()
        )
        raise InputError(
            f"--signatures asks for {missing[0]}, which this source does not have with these "
            f"options. Choose among {', '.join(supported)}."
        )
    if not any(builder.runs_model for builder in chosen):
        plan.leave_model_out()
    needed = {builder.builds_on for builder in chosen}
    unchosen = [builder for builder in all_builders if builder not in chosen]
    return chosen + [builder for builder in unchosen if builder.signatures[0] in needed]
