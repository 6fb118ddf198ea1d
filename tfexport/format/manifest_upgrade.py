"""This fills in what a stored manifest lacks. No other code needs to know of older exports."""

from typing import Any

# An export that does not name a limit has none.
NO_LIMIT = 2**31 - 1
_LIMITS = (
    "max_output_elements",
    "max_rows",
    "max_request_bytes",
    "new_token_limit",
    "max_model_tokens",
    "max_reply_values",
)
# For each section, what an export does if its manifest does not say.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "limits": dict.fromkeys(_LIMITS, NO_LIMIT),
    "model": {
        "prompt_suffix": [],
        "decoder_start_id": None,
        "empty_prompt_id": None,
        "forced_first_id": None,
        "skipped_ids": [],
        "cleans_spaces": False,
        "unapplied_defaults": {},
    },
    "encoder": {"has_end": True},
    "classifier": {"rerank_activation": "unknown"},
    "sentence": {"prompt_tokens": 0},
    "predictor": {"examples": {}},
    "verification": {
        "corpus": {"texts": 0, "sampled": 0},
        "prompts": 0,
        "embeddings": 0,
        "predictions": 0,
        "task_cases": {},
        "other_matches_differ_on": {},
    },
}
# Where a manifest does not name it, `serving_default` does the first of these that the export has.
_DEFAULT_SIGNATURES = ("predict", "generate", "classify", "embed", "tokenize")
_KERAS_REFERENCE = {"library": "keras-hub", "description": "KerasHub's forward pass"}


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON of any manifest of format 1, with every key that today's has."""
    content = dict(stored)
    for name, defaults in _DEFAULTS.items():
        if content.get(name):
            content[name] = defaults | content[name]
    present = [name for name in _DEFAULT_SIGNATURES if name in content["signatures"]]
    content.setdefault("default_signature", present[0] if present else "tokenize")

    model, encoder = content["model"], content.get("encoder")
    if model:
        from_model = {
            "prefix": model["prompt_prefix"],
            "end_id": next(iter(model["end_ids"]), None),
        }
        content["tokenizer"] = from_model | content["tokenizer"]
    if encoder:
        is_decoder = bool(model) and model["decoder_start_id"] is None
        content["encoder"] = {"is_decoder": is_decoder} | encoder
    has_transformer = bool(model or encoder)
    if has_transformer and not content.get("graph"):
        content["graph"] = {"kind": "tuned"}
    if verification := content.get("verification"):
        reference = _KERAS_REFERENCE if has_transformer else None
        content["verification"] = {"model_reference": reference} | verification
    return content
