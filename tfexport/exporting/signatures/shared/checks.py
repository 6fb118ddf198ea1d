"""Holds what the checks of all signatures share."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from tfexport.exporting.signatures.shared.tolerances import BFLOAT16, FLOAT32, Rounding
from tfexport.format import payloads
from tfexport.format.manifest import Manifest
from tfexport.format.payloads import Tensors
from tfexport.format.signatures import SIGNATURES
from tfexport.sources.references.expected import Answers, Continuation, Expected
from tfexport.sources.references.parity import Served, ask, batches, require
from tfexport.sources.references.pipelines import Encode, entries_of
from tfexport.tokenizer.pipeline import Pipeline

# A check sends the model at most this many tokens in one request, counting the padding.
_REQUEST_TOKENS = 2**14
# For each id, its entry in the vocabulary and the bytes that it stands for.
Entries = dict[int, tuple[str, bytes]]


@dataclass(frozen=True)
class _ServingDefault:
    """Sends every call to `serving_default`, whichever signature it names."""

    served: Served

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        return self.served.call("serving_default", tensors)


class CheckRun:
    """Pairs an export that can be called with the answers that it must give."""

    def __init__(
        self,
        served: Served,
        manifest: Manifest,
        expected: Expected,
        reference: Encode | None = None,
        rounding: Rounding = FLOAT32,
    ) -> None:
        self.rounding = BFLOAT16 if manifest.dtype == "bfloat16" else rounding
        self.served = served
        self.manifest = manifest
        self.expected = expected
        self.reference = reference
        self.ids = dict(zip(expected.texts, expected.ids, strict=True))
        # The shortest comes first, so that the first difference is the easiest to read.
        self.texts = sorted(expected.texts, key=len)
        self.decodable = [text for text in self.texts if min(self.ids[text], default=0) >= 0]
        # KerasHub's own graph need not follow the pipeline that describes it.
        self.pipeline = None if manifest.match == "keras-graph" else expected.pipeline

    def through_serving_default(self) -> "CheckRun":
        """Returns this run with every request sent to `serving_default`."""
        redirected = copy.copy(self)
        redirected.served = _ServingDefault(self.served)
        return redirected

    @cached_property
    def entries(self) -> Entries:
        """This is the vocabulary by id. It is empty if the export follows no pipeline."""
        return entries_of(self.pipeline) if self.pipeline else {}

    @cached_property
    def spelling(self) -> Entries:
        """This is `entries` if their bytes are those that their tokens cover, or else empty."""
        return spelling_of(self.pipeline, self.entries)

    def replies(self, signature: str, texts: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
        """Sends hard texts, or their ids, and yields each text with its row of every output."""
        for batch in batches(texts):
            takes_text = "text" in SIGNATURES[signature].inputs
            rows = batch if takes_text else [self.ids[text] for text in batch]
            reply = ask(self.served, signature, rows)
            for row, text in enumerate(batch):
                yield text, {name: values[row] for name, values in reply.items()}

    def answers(self, signature: str, kind: str) -> Iterator[tuple[Answers, Tensors]]:
        """Sends the model's stored cases of one `kind`, and yields each with its row."""
        return self.replies_to(signature, self.expected.encoder[kind])

    def replies_to(
        self, signature: str, cases: Sequence[Answers]
    ) -> Iterator[tuple[Answers, Tensors]]:
        """Sends the cases in as few requests as the limits allow, and yields each with its row."""
        other_inputs = [name for name in SIGNATURES[signature].inputs if name != "text"]
        sizes = [len((case["text"] + case.get("text_pair", "")).encode()) for case in cases]
        for part in self.requests(sizes):
            columns = {name: [case[name] for case in cases[part]] for name in other_inputs}
            reply = ask(self.served, signature, [case["text"] for case in cases[part]], **columns)
            for index, case in enumerate(cases[part]):
                row = {name: values[index] for name, values in reply.items()}
                was_cut = bool(row.get("truncated"))
                require(f"{signature} (truncated)", texts_of_case(case), was_cut, case["truncated"])
                yield case, row

    def requests(self, sizes: Sequence[int]) -> Iterator[slice]:
        """Splits rows of at most `sizes` tokens into requests that the model takes."""
        max_tokens = self.manifest.limits.max_model_tokens
        return payloads.batches(sizes, area=min(max_tokens, _REQUEST_TOKENS))

    def continuations(self) -> Iterator[dict[str, Continuation]]:
        """Yields the stored continuations by their texts, a request's worth at a time."""
        cases = list(self.expected.continuations.items())
        sizes = [len(case.prompt) + len(case.ids) for _, case in cases]
        return (dict(cases[part]) for part in self.requests(sizes))

    def require_close(
        self,
        signature: str,
        name: str,
        case: Answers,
        got: np.ndarray,
        whole: ArrayLike | None = None,
    ) -> None:
        """Raises `VerificationError` unless `got` has the shape and the values of `case[name]`.

        The tolerance grows with the largest finite value of `case[name]`, or else of `whole`, which
        is the vector that `got` is part of or comes from.
        """
        wanted = np.array(case[name])
        scale = wanted if whole is None else whole
        largest = np.abs(np.nan_to_num(scale, posinf=0, neginf=0)).max()
        limit = self.rounding.values * max(1.0, largest)
        if got.shape != wanted.shape:
            require(
                f"{signature} (the shape of {name})", texts_of_case(case), got.shape, wanted.shape
            )
        gap = np.abs(got - wanted).max()
        # Unlike `gap > limit`, this also holds for NaN.
        if not gap <= limit:
            what = f"{signature} ({name}, by {gap:.2g})"
            require(what, texts_of_case(case), got.tolist(), wanted.tolist())


def spelling_of(pipeline: Pipeline | None, entries: Entries) -> Entries:
    """Returns `entries` if their bytes are just those that their tokens cover, or else none."""
    if pipeline and pipeline.is_byte_level:
        return {} if pipeline.config["model"].get("end_of_word_suffix") else entries
    return {}


def token_ends(text: str, ids: list[int], entries: Entries) -> list[int] | None:
    """Returns the byte at which each token ends, or None unless they spell exactly the text."""
    spelled = [entries[id_][1] if id_ in entries else b"" for id_ in ids]
    if b"".join(spelled) != text.encode() or not all(spelled):
        return None
    return list(accumulate(map(len, spelled)))


def texts_of_case(case: Answers) -> str | tuple[str, str]:
    """Returns the text of a case, or its pair of texts, to be quoted in an error."""
    return (case["text"], case["text_pair"]) if "text_pair" in case else case["text"]
