"""Lists the options that `complete` takes as JSON. Most are named as in `GenerationConfig`."""

import math
from typing import Any, Literal, NamedTuple

from tfexport.format.options import INT32_MAX

# A row may have the first many beams, and the rows that are searched together the second.
MAX_BEAMS = 16
MAX_BEAMS_AT_ONCE = 64
MAX_NGRAM_SIZE = 64
# A row's options may take this many bytes of JSON. The longest stop strings, all escaped, fit.
MAX_OPTIONS_BYTES = 2**17
# A float32 holds the numbers between these two.
_TINY, _HUGE = 1.2e-38, 3.4e38

Kind = Literal[
    "integer",
    "number",
    "flag",
    "early_stopping",
    "strings",
    "ids",
    "id_lists",
    "sequence_bias",
    "logit_bias",
    "base64",
]


class Option(NamedTuple):
    """Describes one option. `valid` completes the sentence "It must be …"."""

    kind: Kind
    valid: str
    # This is the value that `null` stands for. With None, the option is just not set.
    off: Any = None
    lowest: float = -math.inf
    highest: float = math.inf


def _count(off: int | None = None, lowest: int = 0, highest: int = INT32_MAX) -> Option:
    bounds = f"{lowest} or more" if highest == INT32_MAX else f"from {lowest} to {highest}"
    return Option("integer", f"a whole number, {bounds}", off, lowest, highest)


def _number(off: float, lowest: float, highest: float) -> Option:
    return Option("number", f"from {lowest} to {highest}", off, lowest, highest)


_FLAG = Option("flag", "true or false", False)
_IDS = Option("ids", "a list of ids", [])

OPTIONS = {
    "max_new_tokens": _count(),
    "max_length": _count(),
    "min_new_tokens": _count(),
    "min_length": _count(0),
    "truncation": _FLAG,
    "stop": Option("strings", "a string, or a list of strings", []),
    "do_sample": Option("flag", "true or false"),
    "temperature": Option("number", "finite and 0 or more", 1, 0, _HUGE),
    "top_k": _count(0),
    "top_p": Option("number", "above 0 and at most 1", 1, _TINY, 1),
    "min_p": _number(0, 0, 1),
    "seed": Option("integer", "a whole number that fits 32 bits", -1, -INT32_MAX - 1, INT32_MAX),
    "num_beams": _count(1, 1, MAX_BEAMS),
    "length_penalty": _number(1, -10, 10),
    "early_stopping": Option("early_stopping", 'true, false or "never"', False),
    "renormalize_logits": _FLAG,
    "repetition_penalty": Option("number", "finite and above 0", 1, _TINY, _HUGE),
    "presence_penalty": _number(0, -2, 2),
    "frequency_penalty": _number(0, -2, 2),
    "no_repeat_ngram_size": _count(0, 0, MAX_NGRAM_SIZE),
    "encoder_no_repeat_ngram_size": _count(0, 0, MAX_NGRAM_SIZE),
    "forced_bos_token_id": _count(),
    "forced_eos_token_id": _count(),
    "suppress_tokens": _IDS,
    "begin_suppress_tokens": _IDS,
    "bad_words_ids": Option("id_lists", "a list of lists of ids", []),
    "sequence_bias": Option("sequence_bias", "a list of pairs, each [[id, …], bias]", []),
    "logit_bias": Option("logit_bias", "an object from ids to biases", {}),
    # A client that asks for a completion in chunks needs the last two.
    "completion_start": _count(),
    "allowed_tokens": Option("base64", "a bit for each id, in URL-safe base64", ""),
}
# These change nothing unless a row samples.
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p")
