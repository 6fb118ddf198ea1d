"""Decides which of a checkpoint's generation settings become the defaults of `complete`."""

from collections.abc import Mapping
from typing import Any

from tfexport.errors import UnsupportedError
from tfexport.format.generation_options import OPTIONS, SAMPLING_OPTIONS
from tfexport.sources.references.parity import excerpt

IGNORE_THEM = "Give --ignore-generation-config to export without the model's own settings."
# An export is greedy unless a request samples, and has its own number of new tokens.
_REPLACED = ("do_sample", "max_length", "max_new_tokens")
# `GenerationConfig` keeps any name that it is given, and these do nothing in Transformers.
_OUR_OWN = (
    *("truncation", "stop", "seed", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("completion_start", "allowed_tokens"),
)


def defaults_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings as options, and refuses one that no option follows."""
    defaults = {name: x for name, x in settings.items() if name not in (*_REPLACED, *_OUR_OWN)}
    for name, value in defaults.items():
        if name not in OPTIONS:
            raise UnsupportedError(
                f"This model generates with {name}={excerpt(value)}, which tfexport cannot follow.",
                IGNORE_THEM,
            )
    return defaults


def changes_greedy_output(defaults: Mapping[str, Any]) -> bool:
    """Tells whether any of the defaults applies to a row that does not sample."""
    return any(name not in SAMPLING_OPTIONS for name in defaults)
