"""Finds the special tokens that `inspect` measures words against."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tfexport.errors import InputError
from tfexport.sources.tokenizer import LoadedTokenizer

_UNKNOWN = ("<unk>", "[UNK]")
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
# This many of the first tokens are tried as a stand-in for the unknown token.
_NUM_FALLBACKS = 300


@dataclass(frozen=True)
class SpecialTokens:
    """These are a tokenizer's special tokens, as the manifest's `encoder` section lists them."""

    # With no unknown token, the end-of-text token stands in, or failing that the first token.
    unknown_token: str
    unknown_id: int
    # Whether `unknown_token` is a true unknown token, and no stand-in.
    has_unknown: bool
    # Whether there is an end-of-text token that the model has an embedding for.
    has_end: bool
    # The special tokens other than `unknown_token`, in the order of their ids.
    special_tokens: list[str]
    # Whether the vocabulary spells bytes, with `Ġ` for a space. Added tokens never do.
    byte_level: bool
    added_ids: list[int]


def read_special_tokens(
    tokenizer: LoadedTokenizer, is_decoder: bool, has_embedding: Callable[[str], bool]
) -> SpecialTokens:
    """Finds the special tokens. Only one that `has_embedding` can serve as the unknown token."""
    pipeline = tokenizer.full_pipeline
    ids, model = pipeline.ids, pipeline.config["model"]
    special = list(pipeline.control_tokens)
    # KerasHub has special tokens that it does not look for in a text.
    special += [token for token in getattr(tokenizer.keras, "special_tokens", ()) if token in ids]
    ends = [
        *_END_OF_TEXT,
        getattr(tokenizer.transformers, "eos_token", None),
        getattr(tokenizer.keras, "end_token", None),
    ]

    unknown = [model.get("unk_token"), *(t for t in ids if ids[t] == model.get("unk_id"))]
    # Among a language model's ordinary tokens, `<unk>` is only text that it learnt.
    unknown += [token for token in _UNKNOWN if token in special or not is_decoder]
    if model.get("end_of_word_suffix"):
        # This is CLIP, whose unknown token is its end token.
        unknown += _END_OF_TEXT
    first = islice(sorted(ids, key=ids.__getitem__), _NUM_FALLBACKS)
    token = next((t for t in (*unknown, *ends, *first) if t in ids and has_embedding(t)), None)
    if token is None:
        raise InputError(
            "The model has an embedding for none of this tokenizer's texts. Attach the tokenizer "
            "that the model was trained with, or resize its embeddings."
        )
    return SpecialTokens(
        unknown_token=token,
        unknown_id=ids[token],
        has_unknown=token in unknown,
        has_end=any(end in ids and has_embedding(end) for end in ends),
        special_tokens=sorted(set(special) - {token}, key=ids.__getitem__),
        byte_level=pipeline.is_byte_level,
        added_ids=[entry["id"] for entry in pipeline.config["added_tokens"]],
    )
