"""This has one record for each signature. docs/reference/signatures.md describes them."""

import json
from collections.abc import Iterable
from typing import Any

from tfexport.format.signature_record import Comparison, Input, Output, Signature

# The tokens that two windows of a document share.
DEFAULT_OVERLAP = 128
# The default and the largest `k` of `top_logprobs`.
DEFAULT_TOP_K = 5
MAX_TOP_K = 256
DEFAULT_MAX_NEW_TOKENS = 64

_TEXT = {"text": Input("string")}
_TEXT_PAIR = _TEXT | {"text_pair": Input("string")}
_IDS = {"token_ids": Input("int32", 2), "length": Input("int32")}
_ALIGNED_IDS = {
    "student_ids": Input("int32", 2),
    "student_length": Input("int32"),
    "teacher_ids": Input("int32", 2),
    "teacher_length": Input("int32"),
}
# The defaults decode greedily, and turn every other option off.
_SAMPLING = {
    "max_new_tokens": Input("int32", default=DEFAULT_MAX_NEW_TOKENS),
    "temperature": Input("float32", default=0.0),
    "top_k": Input("int32", default=0),
    "top_p": Input("float32", default=1.0),
    "repetition_penalty": Input("float32", default=1.0),
    "seed": Input("int32", default=-1),
    "stop": Input("string", default=""),
}
_SEVERAL_STOPS = {"stop": Input("string", 2, default="")}
_OVERLAP = {"overlap": Input("int32", default=DEFAULT_OVERLAP)}
_JSON_OPTIONS = {"options": Input("string", default="")}
# For each signature whose options are tensors, the one that takes them and all others as JSON.
OPEN_FORMS = {
    "generate": "complete",
    "generate_ids": "complete_ids",
    "generate_until": "complete",
    "generate_ids_until": "complete_ids",
}

_INT, _FLOAT, _STRING = Output("int32"), Output("float32"), Output("string")
_VECTOR = Output("float32", (None,))
_TOKEN_INTS, _TOKEN_FLOATS = Output("int32", ("length",)), Output("float32", ("length",))
_TOKENS = {"token_ids": _TOKEN_INTS, "length": _INT}
_TRUNCATED = {"truncated": Output("bool")}
_GROUPS = {
    "student_group": Output("int32", ("student_length",)),
    "teacher_group": Output("int32", ("teacher_length",)),
    "group_end": Output("int32", ("group_count",)),
    "group_count": _INT,
}
_SCORES = {"logprobs": _TOKEN_FLOATS, "scored_from": _INT}
_EMBEDDING = _TRUNCATED | {
    "embedding": _VECTOR,
    "distance_from_unknown": _FLOAT,
    "sentence_embedding": _VECTOR,
}
_CLASSES = _TRUNCATED | {
    "probabilities": _VECTOR,
    "logits": _VECTOR,
    "label": _STRING,
    "label_id": _INT,
}
_TAGS = _TOKENS | {
    "start": _TOKEN_INTS,
    "end": _TOKEN_INTS,
    "label_id": _TOKEN_INTS,
    "probability": _TOKEN_FLOATS,
}
_SPAN = {"answer": _STRING, "start": _INT, "end": _INT, "score": _FLOAT}

_SAME_TAGS = Comparison("labels", "ids", ("label_id",))
_SAME_SPAN = Comparison("labels", "equal", ("answer", "start", "end"))
_SAME_LOGPROBS = Comparison("logprobs", "logprobs")
_SAME_VECTORS = Comparison("embeddings", "cosine", ("embedding", "sentence_embedding"))


def _generation_signature(
    name: str, inputs: dict[str, Input], *companions: str, comparison: str | None = None
) -> Signature:
    # This many tokens show that two decoders differ, and are few enough for a whole dataset.
    options: dict[str, Any] = {"max_new_tokens": 16}
    outputs = _TOKENS | {"completion": _STRING, "prompt_length": _INT, "finish_reason": _STRING}
    if "options" in inputs:
        options = {"options": json.dumps(options)}
        outputs |= _TRUNCATED if "text" in inputs else {}
    elif inputs["stop"].rank == 2:
        options["stop"] = [".", "\n"]
    return Signature(
        name,
        inputs,
        outputs,
        work="slow_model",
        companions=companions,
        example="texts" if "text" in inputs else "ids",
        example_options=options,
        comparisons=(Comparison("completions", "completion", name=comparison),),
    )


def _classifier_comparisons(labels: str, scores: str) -> tuple[Comparison, ...]:
    return (
        Comparison("labels", "label", name=labels),
        Comparison("outputs", "probabilities", name=scores),
    )


_RECORDS = (
    # `Manifest.signature` gives this one the tensors of the export's own task.
    Signature("serving_default", _TEXT, {}, has_named_outputs=True, comparisons=()),
    Signature("info", _TEXT, {"manifest": _STRING}, comparisons=()),
    Signature(
        "tokenize", _TEXT, _TOKENS, comparisons=(Comparison("ids", "ids", ("token_ids",), "ids"),)
    ),
    Signature(
        "tokenize_plain", _TEXT, _TOKENS, comparisons=(Comparison("ids", "ids", ("token_ids",)),)
    ),
    Signature("offsets", _TEXT, _TOKENS | {"start": _TOKEN_INTS, "end": _TOKEN_INTS}),
    Signature("detokenize", _IDS, {"text": _STRING, "text_bytes": Output("bytes")}, example="ids"),
    Signature("pieces", _IDS, {"pieces": Output("string", ("length",))}, example="ids"),
    Signature("preprocess", _TEXT, _TRUNCATED, work="model", has_named_outputs=True),
    Signature(
        "align",
        _TEXT,
        _GROUPS
        | {
            "student_ids": Output("int32", ("student_length",)),
            "student_length": _INT,
            "teacher_ids": Output("int32", ("teacher_length",)),
            "teacher_length": _INT,
        },
    ),
    Signature("align_ids", _ALIGNED_IDS, _GROUPS, companions=("align",), example="aligned_ids"),
    _generation_signature("complete", _TEXT | _JSON_OPTIONS),
    _generation_signature("complete_ids", _IDS | _JSON_OPTIONS, "detokenize", "tokenize_plain"),
    _generation_signature("generate", _TEXT | _SAMPLING, comparison="completions"),
    _generation_signature("generate_ids", _IDS | _SAMPLING, "detokenize", "tokenize_plain"),
    _generation_signature("generate_until", _TEXT | _SAMPLING | _SEVERAL_STOPS),
    _generation_signature(
        "generate_ids_until",
        _IDS | _SAMPLING | _SEVERAL_STOPS,
        "generate_ids",
        "detokenize",
        "tokenize_plain",
    ),
    Signature(
        "score",
        _TEXT,
        _TOKENS | _SCORES,
        work="model",
        companions=("score_ids",),
        comparisons=(_SAME_LOGPROBS._replace(name="logprobs"),),
    ),
    Signature(
        "score_ids", _IDS, _SCORES, work="model", example="ids", comparisons=(_SAME_LOGPROBS,)
    ),
    Signature(
        "top_logprobs",
        _IDS | {"k": Input("int32", default=DEFAULT_TOP_K)},
        _SCORES
        | {
            "top_ids": Output("int32", ("length", "k")),
            "top_logprobs": Output("float32", ("length", "k")),
        },
        work="slow_model",
        example="ids",
        example_options={"k": 1},
        comparisons=(_SAME_LOGPROBS,),
    ),
    Signature(
        "embed",
        _TEXT,
        _EMBEDDING,
        work="model",
        comparisons=(_SAME_VECTORS._replace(name="embeddings"),),
    ),
    Signature(
        "inspect",
        _TEXT,
        _EMBEDDING | _TOKENS | {"token_embeddings": Output("float32", ("length", None))},
        work="slow_model",
        companions=("embed",),
        comparisons=(Comparison("embeddings", "states"),),
    ),
    Signature(
        "neighbours",
        _IDS,
        {
            "neighbour_ids": Output("int32", ("length", None)),
            "similarity": Output("float32", ("length", None)),
        },
        work="model",
        example="first_ids",
        comparisons=(Comparison("embeddings", "values", ("similarity",)),),
    ),
    Signature(
        "classify",
        _TEXT,
        _CLASSES,
        work="model",
        comparisons=_classifier_comparisons("labels", "probabilities"),
    ),
    Signature(
        "classify_pair",
        _TEXT_PAIR,
        _CLASSES,
        work="model",
        companions=("classify",),
        example="pairs",
        comparisons=_classifier_comparisons("pair labels", "pair scores"),
    ),
    Signature(
        "encode",
        _TEXT | {"prompt_name": Input("string", default="")},
        _TRUNCATED | {"embedding": _VECTOR},
        work="model",
        comparisons=(_SAME_VECTORS._replace(name="encode"),),
    ),
    Signature(
        "encode_sparse",
        _TEXT | {"prompt_name": Input("string", default="")},
        _TRUNCATED | {"indices": _TOKEN_INTS, "values": _TOKEN_FLOATS, "length": _INT},
        work="model",
        comparisons=(Comparison("embeddings", "sparse", name="sparse vectors"),),
    ),
    Signature(
        "tag",
        _TEXT,
        _TAGS | _TRUNCATED,
        work="model",
        comparisons=(_SAME_TAGS._replace(name="tags"),),
    ),
    Signature(
        "tag_document",
        _TEXT | _OVERLAP,
        _TAGS | {"window": _TOKEN_INTS},
        work="model",
        companions=("tag", "pieces"),
        example_options={"overlap": 0},
        comparisons=(_SAME_TAGS,),
    ),
    Signature(
        "answer",
        _TEXT_PAIR,
        _SPAN | _TRUNCATED,
        work="model",
        example="questions",
        comparisons=(_SAME_SPAN,),
    ),
    Signature(
        "answer_document",
        _TEXT_PAIR | _OVERLAP,
        _SPAN,
        work="model",
        companions=("answer",),
        example="questions",
        example_options={"overlap": 0},
        comparisons=(
            _SAME_SPAN._replace(name="answers"),
            Comparison("outputs", "values", ("score",), "answer scores"),
        ),
    ),
    Signature(
        "fill_mask",
        _TEXT,
        _TRUNCATED
        | {
            "top_ids": Output("int32", ("mask_count", None)),
            "pieces": Output("string", ("mask_count", None)),
            "probabilities": Output("float32", ("mask_count", None)),
            "mask_count": _INT,
        },
        work="model",
        companions=("detokenize",),
        example="masked",
        comparisons=(
            Comparison("labels", "masks", name="masks"),
            Comparison("outputs", "values", ("probabilities",), "mask scores"),
        ),
    ),
    # `Manifest.signature` adds the model's other inputs.
    Signature(
        "predict",
        _TEXT,
        _TRUNCATED,
        work="model",
        has_named_outputs=True,
        example="model_inputs",
        comparisons=(Comparison("outputs", "values", name="outputs"),),
    ),
)
SIGNATURES = {signature.name: signature for signature in _RECORDS}

# `--signatures` never leaves these out.
_ALWAYS_EXPORTED = ("serving_default", "info", "tokenize")


def with_companions(names: Iterable[str]) -> set[str]:
    """Returns the signatures that an export gets when `--signatures` asks for `names`."""
    exported = set(_ALWAYS_EXPORTED)
    for name in names:
        if name in SIGNATURES:
            exported.update((name, *SIGNATURES[name].companions))
    return exported
