"""The tokens that an inspection measures words against."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tfexport.errors import InputError
from tfexport.sources.tokenizer import LoadedTokenizer

_UNKNOWN = ("<unk>", "[UNK]")
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True)
class SpecialTokens:
    unknown_token: str
    unknown_id: int
    # With no unknown token, the end-of-text token stands in, or failing that the first entry.
    has_unknown: bool
    has_end: bool
    special_tokens: list[str]
    # Whether entries spell bytes, with `Ġ` for a space. Added tokens never do.
    byte_level: bool
    added_ids: list[int]


def read_special_tokens(
    tokenizer: LoadedTokenizer, is_decoder: bool, has_embedding: Callable[[str], bool]
) -> SpecialTokens:
    pipeline = tokenizer.whole
    ids, model, special = pipeline.ids, pipeline.config["model"], list(pipeline.control_tokens)
    # KerasHub has special tokens that it does not look for in a text.
    special += [token for token in getattr(tokenizer.keras, "special_tokens", ()) if token in ids]
    ends = [*_END_OF_TEXT, getattr(tokenizer.transformers, "eos_token", None)]
    ends.append(getattr(tokenizer.keras, "end_token", None))

    unknown = [model.get("unk_token"), *(t for t in ids if ids[t] == model.get("unk_id"))]
    # Among a language model's ordinary entries, `<unk>` is only text that it learnt.
    unknown += [token for token in _UNKNOWN if token in special or not is_decoder]
    if model.get("end_of_word_suffix"):
        # CLIP, whose unknown token is its end token.
        unknown += _END_OF_TEXT
    first = islice(sorted(ids, key=ids.__getitem__), 300)
    token = next((t for t in (*unknown, *ends, *first) if t in ids and has_embedding(t)), None)
    if token is None:
        raise InputError(
            "The model has an embedding for none of this tokenizer's texts. Attach the tokenizer "
            "that the model was trained with, or resize its embeddings."
        )
    others = sorted(set(special) - {token}, key=ids.__getitem__)
    added = [entry["id"] for entry in pipeline.config["added_tokens"]]
    kinds = token in unknown, any(end in ids and has_embedding(end) for end in ends)
    return SpecialTokens(token, ids[token], *kinds, others, pipeline.is_byte_level, added)
