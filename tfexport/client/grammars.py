"""Compiles a JSON schema, a regular expression or a list of choices to masks of allowed tokens."""

import json
import threading
from collections.abc import MutableMapping
from functools import lru_cache
from typing import Any

import llguidance

from tfexport.client import arguments
from tfexport.client.generation import CONSTRAINTS
from tfexport.client.results import token_ids_of
from tfexport.client.sender import Sender
from tfexport.client.token_decoder import TokenDecoder
from tfexport.errors import InputError, TfexportError, brief
from tfexport.format.manifest import Manifest

# With llguidance's own limits on a grammar's work, this bounds the time to compile one.
_MAX_GRAMMAR_CHARACTERS = 2**17
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Free white space would let a weak model fill its reply with that. A schema cannot change these,
# and so cannot have a keyword passed over.
_JSON_STYLE: Any = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "coerce_one_of": False,
    "lenient": False,
}
_CONTAINER_KEYWORDS = {"properties", "required", "minProperties", "items", "prefixItems"}
# To llguidance, a token that starts with this byte spells no text.
_SPECIAL = b"\xff"
_CACHED_TEXTS = 4096


def pop_grammar(options: MutableMapping[str, Any]) -> str | None:
    """Removes the constraint from a caller's keywords, and returns it as a checked grammar."""
    given = {name: options.pop(name) for name in CONSTRAINTS if name in options}
    given = {name: value for name, value in given.items() if value is not None}
    if not given:
        return None
    if len(given) > 1:
        raise InputError(f"Give just one of {', '.join(given)}.")
    ((name, value),) = given.items()
    try:
        grammar = _grammar(name, value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read: {brief(error)}") from None
    if len(grammar) > _MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"{name} has over {_MAX_GRAMMAR_CHARACTERS:,} characters. Shorten it.")
    if problem := llguidance.LLMatcher.validate_grammar(grammar, limits=_LIMITS):
        raise InputError(f"{name} is unsupported or too costly: {brief(problem)}", "Simplify it.")
    return grammar


def _grammar(name: str, value: Any) -> str:
    if name == "regex":
        return llguidance.grammar_from("regex", value)
    if name == "choices":
        choices = arguments.listed(value, "choices")
        if not choices or not all(isinstance(choice, str) for choice in choices):
            raise ValueError("it must be a list of at least one string")
        return llguidance.grammar_from("choice", json.dumps(choices))
    # A pydantic model knows its schema.
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    schema = json.loads(value) if isinstance(value, str) else value
    if not isinstance(schema, dict):
        raise ValueError("it must be an object")
    return llguidance.LLMatcher.grammar_from_json_schema(_closed(schema), overrides=_JSON_STYLE)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy whose objects have only the properties that they list, unless they say more.

    JSON Schema allows any other by default, and a small model then adds one after another for ever.
    A schema that combines several on one object stays as it is, since each lists only its own.
    """
    closed = json.loads(json.dumps(schema))
    waiting = [closed]
    while waiting:
        if not isinstance(part := waiting.pop(), dict):
            continue
        keywords = part.keys()
        has_branches = keywords & {"anyOf", "$ref"}
        if keywords & {"allOf", "oneOf"} or (has_branches and keywords & _CONTAINER_KEYWORDS):
            return schema
        listed, required = part.get("properties"), part.get("required", [])
        is_listed = isinstance(listed, dict) and all(name in listed for name in required)
        if listed and is_listed and not keywords & {"patternProperties", "minProperties"}:
            part.setdefault("additionalProperties", False)
        for keyword in ("properties", "$defs", "definitions"):
            waiting += dict(part.get(keyword, {})).values()
        waiting += *part.get("anyOf", ()), *part.get("prefixItems", ())
        waiting += part.get("items"), part.get("additionalProperties")
    return closed


class GrammarTokenizer:
    """This is an export's tokenizer, as llguidance needs it. Threads may share it."""

    bos_token_id = None

    def __init__(self, sender: Sender[Any], manifest: Manifest, decoder: TokenDecoder) -> None:
        assert manifest.model and manifest.tokenizer
        self._sender = sender.strict
        self._failure = threading.local()
        self._ids_of = lru_cache(_CACHED_TEXTS)(self._tokenize)
        self.end_ids = manifest.model.end_ids
        self.eos_token_id = self.end_ids[0]
        special = {*self.end_ids, *manifest.model.skipped_ids}
        special.update(manifest.chat.special_tokens.values() if manifest.chat else ())
        size = max(manifest.tokenizer.vocabulary_size, max(self.end_ids) + 1)
        self.tokens = [
            data if data and id_ not in special else _SPECIAL + b"<[%d]>" % id_
            for id_, data in enumerate(decoder.bytes_of(range(size)))
        ]
        wrapper = llguidance.TokenizerWrapper(self)
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=self.end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """Returns the ids of a text that the grammar forces. llguidance calls this."""
        try:
            return self._ids_of(text)
        except TfexportError as error:
            # llguidance would report this as a fault of the grammar.
            self._failure.error = error
            return []

    def _tokenize(self, text: bytes) -> list[int]:
        # SentencePiece puts a space before a text, though not after a line break.
        for ids in self._sender.each(token_ids_of, "tokenize", [text, b"\n" + text]):
            spelled = [self.tokens[id_] if id_ < len(self.tokens) else _SPECIAL for id_ in ids]
            for start in range(3):
                if b"".join(spelled[start:]) == text:
                    return ids[start:]
        return []

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        """Returns what follows one completion through `grammar`."""
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)

    def mask(self, matcher: llguidance.LLMatcher) -> bytes:
        """Returns a bit for each token that may come next, the lowest bit of each byte first."""
        mask = matcher.compute_bitmask()
        if error := vars(self._failure).pop("error", None):
            raise error
        if matcher.is_error():
            raise InputError(
                f"The schema or pattern is unsupported or too costly: {brief(matcher.get_error())}",
                "Simplify it.",
            )
        return mask
