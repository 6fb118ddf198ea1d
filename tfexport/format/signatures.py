"""The signatures' inputs. They are frozen: REST fills no defaults, so a new one breaks callers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfexport.format.limits import BATCH_ROWS


class Input(NamedTuple):
    dtype: str
    rank: int = 1
    # The sizes after the first, where they are fixed.
    shape: tuple[int, ...] = ()


Tensors = dict[str, np.ndarray]
# The tokens that two windows of a document share.
DEFAULT_OVERLAP = 128
BATCH_BYTES = 2**20
DEFAULT_TOP_K, MOST_TOP_K = 5, 256

_TEXT = {"text": Input("string")}
_IDS = {"token_ids": Input("int32", 2), "length": Input("int32")}
_PAIR = {
    "student_ids": Input("int32", 2),
    "student_length": Input("int32"),
    "teacher_ids": Input("int32", 2),
    "teacher_length": Input("int32"),
}
_OPTIONS = {
    "max_new_tokens": Input("int32"),
    "temperature": Input("float32"),
    "top_k": Input("int32"),
    "top_p": Input("float32"),
    "repetition_penalty": Input("float32"),
    "seed": Input("int32"),
    "stop": Input("string"),
}
_STOPS = {"stop": Input("string", 2)}
_TEXTS = _TEXT | {"text_pair": Input("string")}
_OVERLAP = {"overlap": Input("int32")}

INPUTS: dict[str, dict[str, Input]] = {
    "serving_default": _TEXT,
    "info": _TEXT,
    "tokenize": _TEXT,
    "tokenize_plain": _TEXT,
    "offsets": _TEXT,
    "detokenize": _IDS,
    "pieces": _IDS,
    "preprocess": _TEXT,
    "align": _TEXT,
    "align_ids": _PAIR,
    "generate": _TEXT | _OPTIONS,
    "generate_ids": _IDS | _OPTIONS,
    "generate_until": _TEXT | _OPTIONS | _STOPS,
    "generate_ids_until": _IDS | _OPTIONS | _STOPS,
    "score": _TEXT,
    "score_ids": _IDS,
    "top_logprobs": _IDS | {"k": Input("int32")},
    "embed": _TEXT,
    "inspect": _TEXT,
    "neighbours": _IDS,
    "classify": _TEXT,
    "classify_pair": _TEXTS,
    "encode": _TEXT | {"prompt_name": Input("string")},
    "tag": _TEXT,
    "tag_document": _TEXT | _OVERLAP,
    "answer": _TEXTS,
    "answer_document": _TEXTS | _OVERLAP,
    "fill_mask": _TEXT,
    # And the model's other inputs, which the manifest lists.
    "predict": _TEXT,
}

# `--signatures` never leaves these out.
_ALWAYS = ("serving_default", "info", "tokenize")
# A signature is checked against these others or is a form of them, or `Client` calls them with it.
_COMPANIONS = {
    "align_ids": ("align",),
    "score": ("score_ids",),
    "classify_pair": ("classify",),
    "tag_document": ("tag", "pieces"),
    "answer_document": ("answer",),
    "fill_mask": ("detokenize",),
    "inspect": ("embed",),
    "generate_ids": ("detokenize", "tokenize_plain"),
    "generate_ids_until": ("generate_ids", "detokenize", "tokenize_plain"),
}

# The values that turn each option off.
GREEDY: dict[str, Any] = {
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "seed": -1,
    "stop": "",
}
DEFAULTS = GREEDY | {"prompt_name": "", "overlap": DEFAULT_OVERLAP, "k": DEFAULT_TOP_K}


def with_companions(names: Iterable[str]) -> set[str]:
    """Returns the signatures that an export gets when `--signatures` asks for `names`."""
    return {*_ALWAYS, *(other for name in names for other in (name, *_COMPANIONS.get(name, ())))}


def strings(values: Any) -> np.ndarray:
    """An object array of bytes. NumPy's own string types would drop trailing NULs."""
    encoded = [v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in values]
    return np.array(encoded, object)


def batches(
    sizes: Sequence[int], rows: int = BATCH_ROWS, area: int = BATCH_BYTES
) -> Iterator[slice]:
    """Runs of at most `rows` rows, whose count times their largest size stays within `area`."""
    start, widest = 0, 0
    for index, size in enumerate(sizes):
        widest = max(widest, size)
        if index > start and (index - start == rows or widest * (index - start + 1) > area):
            yield slice(start, index)
            start, widest = index, size
    if sizes:
        yield slice(start, len(sizes))


def padded(rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """Ids `[B, T]` and their lengths `[B]`. T is at least 1, or JSON would lose the axis."""
    length = np.array([len(row) for row in rows], np.int32)
    ids = np.zeros((len(length), length.max(initial=1)), np.int32)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return ids, length


def trimmed(values: np.ndarray, length: np.ndarray) -> list[list[Any]]:
    return [row[:size].tolist() for row, size in zip(values, length, strict=True)]


def listed_inputs(predictor: Mapping[str, Any]) -> dict[str, Input]:
    """Those of `predict`, from the manifest's `predictor`."""
    inputs = predictor["inputs"].items()
    return {k: Input(x["dtype"], 1 + len(x["shape"]), tuple(x["shape"])) for k, x in inputs}


def tensors_of(inputs: Mapping[str, Input], columns: Mapping[str, Any]) -> Tensors:
    """Each column has one value a row."""
    return {name: _tensor(inputs[name], rows) for name, rows in columns.items()}


def _tensor(spec: Input, rows: Any) -> np.ndarray:
    if spec.dtype != "string":
        return np.array(rows, spec.dtype)
    if spec.rank == 1 or spec.shape:
        return strings(rows)
    lists = [[row] if isinstance(row, str | bytes) else row for row in rows]
    table = np.full((len(lists), max([1, *map(len, lists)])), b"", object)
    for target, row in zip(table, lists, strict=True):
        target[: len(row)] = strings(row)
    return table


def request(signature: str, rows: Any, **options: Any) -> Tensors:
    """Tensors for texts, lists of ids or pairs of those. An option is one value, or one a row."""
    inputs = INPUTS[signature]
    if "text" in inputs:
        tensors = {"text": strings(rows)}
    elif inputs is _PAIR:
        student, teacher = (padded([pair[side] for pair in rows]) for side in (0, 1))
        tensors = dict(zip(_PAIR, (*student, *teacher), strict=True))
    else:
        tensors = dict(zip(_IDS, padded(rows), strict=True))
    for name in inputs.keys() - tensors.keys():
        value = options[name] if name in options else DEFAULTS[name]
        values = value if isinstance(value, list | tuple | np.ndarray) else [value] * len(rows)
        tensors |= tensors_of(inputs, {name: values})
    return tensors
