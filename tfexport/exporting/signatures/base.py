"""What a task must say about itself. Each subclass in this package is found by itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfexport.discovery import subclasses_in
from tfexport.errors import InputError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs
from tfexport.format.signatures import SIGNATURES, Input, Tensors, request
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward


class Task:
    """For each of its `signatures`, a task has a method of that name, which takes the tensors of
    `contract.signatures.SIGNATURES`, and a static `check_NAME(run)`, which calls the saved one.
    """

    signatures: tuple[str, ...] = ()
    # Of the tasks in an export, the one with the highest rank gives `serving_default`.
    default_rank = 0
    # The signature of another task, whose recorded answers and manifest fields this one reads.
    builds_on: str | None = None
    # A signature that runs no model is not inlined or optimized, and so loads in half the time.
    runs_model = False

    def __init__(self, plan: ExportPlan) -> None:
        """Refuses what it cannot serve, and reads no weights yet."""
        self.plan, self.bundle, self.limits = plan, plan.bundle, plan.limits

    def available(self) -> Sequence[str]:
        """Returns those of its `signatures` that the source can serve."""
        return self.signatures if self.plan.is_rebuilt else ()

    def offered(self) -> list[str]:
        """Returns those of its `signatures` that this export gets."""
        wanted = [name for name in self.signatures if self.plan.wants(name)]
        return [name for name in wanted if name in self.available()]

    def inputs(self, signature: str) -> Mapping[str, Input]:
        return SIGNATURES[signature].inputs

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self, self.signatures[0] if signature == "serving_default" else signature)

    def resources(self) -> Sequence[Any]:
        """The tables and variables that it reads, besides the plan's."""
        return ()

    def warm_up(self, signature: str) -> Tensors:
        takes_text = "text" in SIGNATURES[signature].inputs
        return request(
            signature, ["Warm up tfexport, s'il vous plaît." if takes_text else [0, 1, 2]]
        )

    def facts(self) -> dict[str, Any]:
        """Its fields of the manifest."""
        return {}

    def cautions(self) -> list[str]:
        return []

    def prepare(self) -> None:
        """Runs while the weights are still in memory."""

    def record(self, expected: Expected, forward: Forward) -> None:
        """Adds the references' answers. `forward` is only for a task that `runs_model`."""

    def check_live(self, run: CheckRun) -> None:
        """A check that needs the source, and so runs only at export."""


def tensor_spec(spec: Input, name: str | None = None) -> tf.TensorSpec:
    return tf.TensorSpec([None, *(spec.shape or [None] * (spec.rank - 1))], spec.dtype, name)


def task_classes() -> list[type[Task]]:
    """The highest `default_rank` first."""
    found = (task for task in subclasses_in(__package__, Task) if task.signatures)
    return sorted(found, key=lambda task: -task.default_rank)


def tasks_of(plan: ExportPlan) -> list[Task]:
    """Returns the tasks of an export, and first the one that gives `serving_default`."""
    every = [cls(plan) for cls in task_classes()]
    chosen = [task for task in every if task.offered()]
    offered = {"serving_default", *(name for task in chosen for name in task.offered())}
    if lacking := [name for name in plan.options.signatures or () if name not in offered]:
        available = sorted(name for task in every for name in task.available())
        raise InputError(
            f"--signatures asks for {lacking[0]}, which this source does not have with these "
            f"options. Choose among {', '.join(available)}."
        )
    if not any(task.runs_model for task in chosen):
        plan.leave_model_out()
    needed = {task.builds_on for task in chosen}
    return chosen + [task for task in every if task not in chosen and task.signatures[0] in needed]
