"""Checks each row's options of generation, whether they come as JSON or as tensors."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.exporting.signatures.shared.row_errors import RowErrors
from tfexport.format.generation_options import MAX_OPTIONS_BYTES, OPTIONS
from tfexport.models.decoding.output_processor import STOP_SEPARATOR
from tfexport.models.decoding.rules import NEVER_STOPS_EARLY, STOPS_EARLY
from tfexport.ops import json_values, utf8
from tfexport.ops.batching.columns import packed
from tfexport.ops.json_values import NUMBER, STRING, Items, list_of, object_of
from tfexport.ops.ragged import positions, splits_of

# A row may have this many stop strings, of this many bytes each.
MAX_STOPS = 16
MAX_STOP_BYTES = 1024
# Empty strings may pad a row of stops. Past this many columns, all must be empty.
_STOP_COLUMNS = 4 * MAX_STOPS
_TOO_MANY_STOPS = f"a row may have {MAX_STOPS} stop strings"
# Larger biases are clipped to this, so that their sum is finite.
_MAX_BIAS = 1e30

_ID = r"\d{1,9}"
_SOME_IDS = rf"\[{_ID}(?:,{_ID})*\]"
_BIAS = f"(?:{NUMBER}|-Infinity)"
_BASE64 = "[A-Za-z0-9_-]"
# This is what a value of each kind looks like. All but strings have lost their white space.
_PATTERNS = {
    "integer": f"{NUMBER}|null",
    "number": NUMBER,
    "flag": "true|false|null",
    "early_stopping": 'true|false|"never"',
    "strings": f"{STRING}|{list_of(STRING)}",
    "ids": list_of(_ID),
    "id_lists": list_of(_SOME_IDS),
    "sequence_bias": list_of(rf"\[{_SOME_IDS},{_BIAS}\]"),
    "logit_bias": object_of(f'"{_ID}":{_BIAS}'),
    "base64": f'"(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?"',
}
_AS_NUMBERS = {"null": "nan", "false": 0, "true": STOPS_EARLY, '"never"': NEVER_STOPS_EARLY}
_NAMES = list(OPTIONS)
_NUMBERS = [
    name for name, x in OPTIONS.items() if x.kind in ("integer", "number", "flag", "early_stopping")
]


class RowOptions(NamedTuple):
    """Holds the options of a request's rows. Each tensor is `[rows]`."""

    # Every option that is a number or a flag, as float64. It is NaN where the option is not set.
    numbers: dict[str, tf.Tensor]
    # Some fields of `rules.Lists`.
    lists: dict[str, tf.Tensor]
    # Each row's stop strings, each ended by `STOP_SEPARATOR`.
    stop: tf.Tensor


def from_tensors(
    errors: RowErrors, tensors: Mapping[str, tf.Tensor], constants: Mapping[str, Any]
) -> RowOptions:
    """Reads the inputs of `generate`, each `[rows]` but for `stop`. Other options are off."""
    given = {name: tf.cast(x, tf.float64) for name, x in tensors.items() if name != "stop"}
    _check_ranges(errors, given, may_be_unset=False)
    values = {name: constants.get(name, OPTIONS[name].off) for name in _NUMBERS}
    numbers = {
        name: tf.fill([errors.rows], tf.constant(math.nan if x is None else float(x), tf.float64))
        for name, x in values.items()
        if name not in given
    }
    stop = tensors["stop"]
    stops = stop[:, None] if stop.shape.rank == 1 else stop
    return RowOptions(numbers | given, {}, _joined_stops(errors, stops))


def from_json(
    errors: RowErrors,
    objects: tf.Tensor,
    defaults: Mapping[str, Any],
    vocab_size: int,
    end_ids: Sequence[int],
) -> RowOptions:
    """Reads `objects` `[rows]`, and takes what a row leaves out from `defaults`.

    A row that does not sample gets the temperature 0.
    """
    table, is_given = _table(errors, objects, defaults)
    texts = dict(zip(_NAMES, tf.unstack(table, len(_NAMES), 1), strict=True))
    words = tf.stack([texts[name] for name in _NUMBERS], 1)
    for word, number in _AS_NUMBERS.items():
        words = tf.where(tf.equal(words, word), str(number), words)
    columns = tf.unstack(tf.strings.to_number(words, tf.float64), axis=1)
    numbers = dict(zip(_NUMBERS, columns, strict=True))
    _check_ranges(errors, numbers, may_be_unset=True)

    # Transformers samples only with do_sample, and OpenAI's API whenever it has a temperature.
    do_sample = numbers["do_sample"]
    samples = tf.where(tf.math.is_nan(do_sample), is_given["temperature"], do_sample > 0)
    numbers["temperature"] = tf.where(samples, numbers["temperature"], 0)
    samples = numbers["temperature"] > 0
    has_beams = is_given["num_beams"] & (numbers["num_beams"] > 1)
    errors.add(samples & has_beams, "invalid_option", "num_beams cannot be combined with sampling")
    numbers["num_beams"] = tf.where(samples, tf.constant(1, tf.float64), numbers["num_beams"])

    def require_known(is_unknown: tf.Tensor) -> None:
        errors.add(is_unknown, "invalid_option", "an id in the options is not in the vocabulary")

    def any_of(items: Items, mask: tf.Tensor) -> tf.Tensor:
        return Items(items.values, tf.where(mask, items.row, -1)).counts(errors.rows) > 0

    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        require_known(numbers[name] >= vocab_size)
    biases, is_bias = _sequence_biases(texts, end_ids)
    require_known(any_of(biases, ~is_bias & (biases.values >= vocab_size)))
    suppressed = json_values.split(texts["begin_suppress_tokens"], "[],")
    suppressed_ids = tf.strings.to_number(suppressed.values, tf.int32)
    require_known(any_of(suppressed, suppressed_ids >= vocab_size))

    entries = tf.stack([biases.values, tf.cast(is_bias, tf.float32)], 1)
    mask = tf.strings.regex_replace(texts["allowed_tokens"], '"', "")
    lists = {
        "sequence_bias": packed(entries, splits_of(biases.counts(errors.rows))),
        "begin_suppress_tokens": packed(suppressed_ids, splits_of(suppressed.counts(errors.rows))),
        "allowed_tokens": tf.io.decode_base64(mask),
    }
    return RowOptions(numbers, lists, _joined_stops(errors, _stops(errors, texts["stop"])))


def _table(
    errors: RowErrors, objects: tf.Tensor, defaults: Mapping[str, Any]
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Returns every option's JSON, `[rows, options]`, and for each whether a row gave it, `[rows]`.

    Each value has the form of its kind. In a bad row, all options are off.
    """
    size = tf.strings.length(objects)
    message = f"options may have at most {MAX_OPTIONS_BYTES} bytes"
    errors.add(size > MAX_OPTIONS_BYTES, "invalid_option", message)
    errors.check_total(size, errors.limits.max_request_bytes)
    is_object = json_values.is_object(errors.clear(objects))
    errors.add(~is_object, "invalid_option", "options must be empty, or a JSON object of options")
    keys, members = json_values.members(errors.clear(objects))
    # Past the known names, this numbers the unknown ones.
    column = tf.unique(tf.concat([_NAMES, keys], 0)).idx[len(_NAMES) :]
    is_known = column < len(_NAMES)
    has_unknown = Items(keys, tf.where(is_known, -1, members.row)).counts(errors.rows) > 0
    message = f"an option is unknown; the options are {', '.join(_NAMES)}"
    errors.add(has_unknown, "invalid_option", message)

    known = positions(is_known)
    cells = tf.gather(tf.stack([members.row, column], 1), known)
    blank = tf.fill([errors.rows, len(_NAMES)], "")
    given = tf.tensor_scatter_nd_update(blank, cells, tf.gather(members.values, known))
    off = [json.dumps(option.off) for option in OPTIONS.values()]
    is_given = tf.not_equal(given, "") & tf.not_equal(given, "null")
    fallback = [json.dumps(defaults.get(name, x.off)) for name, x in OPTIONS.items()]
    table = tf.where(is_given, given, tf.where(tf.equal(given, "null"), off, fallback))
    is_text = [option.kind == "strings" for option in OPTIONS.values()]
    table = tf.where(is_text, table, tf.strings.regex_replace(table, r"[ \t\n\r]+", ""))

    for kind, pattern in _PATTERNS.items():
        names = [name for name, option in OPTIONS.items() if option.kind == kind]
        values = tf.gather(table, [_NAMES.index(name) for name in names], axis=1)
        _require(errors, names, tf.strings.regex_full_match(values, pattern))
    by_name = dict(zip(_NAMES, tf.unstack(is_given, len(_NAMES), 1), strict=True))
    return tf.where(errors.ok[:, None], table, off), by_name


def _require(errors: RowErrors, names: Sequence[str], is_valid: tf.Tensor) -> None:
    """Fails the rows in which `is_valid` `[rows, names]` is false for some option."""
    messages = [f"{name} must be {OPTIONS[name].valid}" for name in names]
    first = tf.argmin(tf.cast(is_valid, tf.int32), 1)
    errors.add(~tf.reduce_all(is_valid, 1), "invalid_option", tf.gather(messages, first))


def _check_ranges(errors: RowErrors, numbers: Mapping[str, tf.Tensor], may_be_unset: bool) -> None:
    """Fails each row that has one of `numbers`, each float64 `[rows]`, out of range."""
    values = tf.stack(list(numbers.values()), 1)
    options = [OPTIONS[name] for name in numbers]
    lowest, highest = (
        tf.constant([getattr(x, bound) for x in options], tf.float64)
        for bound in ("lowest", "highest")
    )
    is_whole = tf.equal(values, tf.floor(values)) | [x.kind != "integer" for x in options]
    # Each of these tests is false for NaN.
    is_valid = (values >= lowest) & (values <= highest) & is_whole
    _require(errors, list(numbers), is_valid | tf.math.is_nan(values) & may_be_unset)


def _sequence_biases(
    texts: Mapping[str, tf.Tensor], end_ids: Sequence[int]
) -> tuple[Items, tf.Tensor]:
    """Writes four options as sequences of ids that each end in a bias.

    Returns those numbers as float32, and whether each is a bias, `[items]`.
    """
    replace = tf.strings.regex_replace
    # As in Transformers, an end token alone is no bad word.
    bad_words = replace(texts["bad_words_ids"], rf"\[(?:{'|'.join(map(str, end_ids))})\]", "")
    # An equals sign marks each bias.
    marked = [
        replace(texts["sequence_bias"], r"\],([^\[])", r",=\1"),
        replace(texts["logit_bias"], ":", "="),
        replace(texts["suppress_tokens"], r"\d+", r"\0,=-inf"),
        replace(bad_words, r"\d\]", r"\0=-inf"),
    ]
    words, row = json_values.split(tf.strings.join(marked, ","), '[]{},"')
    values = tf.strings.to_number(replace(words, "=|inity", ""), tf.float64)
    values = tf.where(values > -math.inf, tf.clip_by_value(values, -_MAX_BIAS, _MAX_BIAS), values)
    return Items(tf.cast(values, tf.float32), row), tf.equal(tf.strings.substr(words, 0, 1), "=")


def _stops(errors: RowErrors, texts: tf.Tensor) -> tf.Tensor:
    """Returns the stop strings `[rows, MAX_STOPS]` of each row's JSON, `[rows]`."""
    stops = json_values.strings_in(texts)
    counts = stops.counts(errors.rows)
    errors.add(counts > MAX_STOPS, "invalid_option", _TOO_MANY_STOPS)
    column = tf.range(tf.size(stops.row)) - tf.gather(splits_of(counts), stops.row)
    cells = tf.stack([stops.row, tf.minimum(column, MAX_STOPS - 1)], 1)
    return tf.tensor_scatter_nd_update(tf.fill([errors.rows, MAX_STOPS], ""), cells, stops.values)


def _joined_stops(errors: RowErrors, stops: tf.Tensor) -> tf.Tensor:
    """Checks `stops` `[rows, stops]`, and joins each row's into one string, `[rows]`."""
    has_more = tf.reduce_any(tf.not_equal(stops[:, _STOP_COLUMNS:], ""), 1)
    errors.add(has_more, "invalid_option", _TOO_MANY_STOPS)
    stops = stops[:, :_STOP_COLUMNS]
    is_valid = utf8.is_valid(stops) & (tf.strings.length(stops) <= MAX_STOP_BYTES)
    message = f"stop must be valid UTF-8 of at most {MAX_STOP_BYTES} bytes"
    errors.add(~tf.reduce_all(is_valid, 1), "invalid_option", message)
    num_stops = tf.reduce_sum(tf.cast(tf.not_equal(stops, ""), tf.int32), 1)
    errors.add(num_stops > MAX_STOPS, "invalid_option", _TOO_MANY_STOPS)
    terminated = tf.where(tf.equal(stops, ""), stops, stops + STOP_SEPARATOR)
    return errors.clear(tf.strings.reduce_join(terminated, 1))
