"""The tokens that an inspection measures words against."""

from dataclasses import dataclass

from tfexport.errors import UnsupportedError
from tfexport.options import Match
from tfexport.sources.source import Source
from tfexport.tokenizer.pipeline import Pipeline

_UNKNOWN = ("<unk>", "[UNK]")
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True)
class Landmarks:
    unknown_token: str
    unknown_id: int
    # False where the end-of-text token stands in for an unknown token.
    has_unknown: bool
    special_tokens: list[str]
    # Whether entries spell bytes, with `Ġ` for a space. Added tokens never do.
    byte_level: bool
    added_ids: list[int]


def read_landmarks(source: Source, match: Match, pipeline: Pipeline, is_decoder: bool) -> Landmarks:
    """`pipeline` is the source's own, with its special tokens registered."""
    ids, model, special = pipeline.ids, pipeline.config["model"], list(pipeline.control_tokens)
    end = source.publisher.named_token("eos_token") if source.publisher else None
    if match != "original" or not (source.publisher and source.publisher.pipeline):
        # KerasHub has special tokens that it does not look for in a text.
        special += [t for t in getattr(source.tokenizer, "special_tokens", ()) if t in ids]
        end = end or getattr(source.tokenizer, "end_token", None)

    unknown = [model.get("unk_token"), *(t for t in ids if ids[t] == model.get("unk_id"))]
    # Among a language model's ordinary entries, `<unk>` is only text that it learnt.
    unknown += [token for token in _UNKNOWN if token in special or not is_decoder]
    if model.get("end_of_word_suffix"):
        # CLIP, whose unknown token is its end token.
        unknown += _END_OF_TEXT
    added = [token["id"] for token in pipeline.config["added_tokens"]]
    for candidates, has_unknown in (unknown, True), ([*_END_OF_TEXT, end], False):
        if token := next((token for token in candidates if token in ids), None):
            others = sorted(set(special) - {token}, key=ids.__getitem__)
            return Landmarks(token, ids[token], has_unknown, others, pipeline.is_byte_level, added)
    raise UnsupportedError(
        "This tokenizer has neither an unknown token nor an end-of-text token to measure "
        "embeddings from. Name one as eos_token in tokenizer_config.json, or use --tokenizer-only."
    )
