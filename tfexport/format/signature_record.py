"""These types describe a signature, for everything that calls one. `signatures.py` lists them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self


class Input(NamedTuple):
    """This is an input tensor. Its first axis is the rows."""

    dtype: str
    rank: int = 1
    # The sizes after the first, where they are fixed.
    shape: tuple[int, ...] = ()
    # What our own callers send where their user gives no value. None means that one is needed.
    default: Any = None


class Output(NamedTuple):
    """This is an output tensor. Its `dtype` is `bytes` for strings that need not be UTF-8."""

    dtype: str
    # For each axis after the rows, the input or output that has each row's size along it. What
    # lies past that size is padding. None stands for an axis with no padding.
    lengths: tuple[str | None, ...] = ()


# The options of `compare`, such as `--max-labels`, that say how far two replies may differ.
Threshold = Literal["ids", "labels", "embeddings", "logprobs", "outputs", "completions"]
# The ways to measure how far two replies differ. `tools/gaps.py` has a function for each.
Distance = Literal[
    "equal",
    "ids",
    "values",
    "probabilities",
    "cosine",
    "label",
    "logprobs",
    "completion",
    "states",
    "masks",
    "sparse",
]
# The ways to make a signature's rows from a dataset's texts. `tools/example_rows.py` has them.
Example = Literal[
    "texts", "ids", "first_ids", "aligned_ids", "pairs", "questions", "masked", "model_inputs"
]


class Comparison(NamedTuple):
    """This is one line of the report of `compare`."""

    threshold: Threshold = "ids"
    distance: Distance = "equal"
    # The outputs that it reads, or all of them if it names none.
    outputs: tuple[str, ...] = ()
    # A comparison with a name of its own reads every text. Any other has the signature's name, and
    # reads one batch, since another signature runs the same model on the rest.
    name: str | None = None


@dataclass(frozen=True)
class Signature:
    """This is all that `Client`, `call`, `apply` and `compare` need to know of a signature."""

    name: str
    # These never change, since REST fills no defaults.
    inputs: Mapping[str, Input]
    # Every signature also has `error`. An export may lack an output that its model has no use for.
    outputs: Mapping[str, Output]
    # What the work of a row mostly is, which sizes a job's batches and shards.
    work: Literal["tokenizer", "model", "slow_model"] = "tokenizer"
    # Whether it also has outputs that the model or its preprocessor names.
    has_named_outputs: bool = False
    # The signatures that `--signatures` adds along with this one, since it is checked against them
    # or `Client` calls them with it.
    companions: tuple[str, ...] = ()
    # How `compare` makes this signature's rows from texts.
    example: Example = "texts"
    # The values that `compare` gives the other inputs, where it does not take their defaults.
    example_options: Mapping[str, Any] = field(default_factory=dict)
    # By default, two exports must give equal replies.
    comparisons: tuple[Comparison, ...] = (Comparison(),)

    @property
    def options(self) -> dict[str, Any]:
        """These are the inputs that have a default, each with that default."""
        return {name: x.default for name, x in self.inputs.items() if x.default is not None}

    def as_default(self) -> Self:
        """Returns the record of a `serving_default` that does this signature's task."""
        inputs = {name: x for name, x in self.inputs.items() if x.default is None}
        last = self.comparisons[-1]._replace(name=None)
        return replace(
            self, name="serving_default", inputs=inputs, example_options={}, comparisons=(last,)
        )
