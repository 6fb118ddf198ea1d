"""Reads how a Hugging Face model generates, from `generation_config.json`."""

import re
from typing import Any, NamedTuple

from tfexport.files import read_json
from tfexport.sources.hf.repo import HFRepo

# Settings of generation that are followed, or that change no id.
_FOLLOWED = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|transformers_version|(_|output_|return_).*|.*cache.*"
)
# Transformers 4 wrote its own defaults into some configs.
_OLD_DEFAULTS = {"max_length": 20, "top_k": 50}


class GenerationIds(NamedTuple):
    """These are the ids that a folder's configs give for generation."""

    # The settings `bos_token_id`, `decoder_start_token_id`, `forced_bos_token_id` and
    # `eos_token_id`.
    start: int | None
    decoder_start: int | None
    forced_first: int | None
    ends: tuple[int, ...]


def _generation_config(repo: HFRepo) -> dict[str, Any]:
    """Returns `generation_config.json`. As in Transformers, `config.json` stands in for it."""
    files = (read_json(home.folder / "generation_config.json") for home in (repo, repo.base))
    return next(filter(None, files), repo.raw_config)


def generation_ids(repo: HFRepo) -> GenerationIds:
    """Reads the ids from the generation config, or failing that from the model's config."""
    settings = _generation_config(repo)

    def setting(key: str) -> Any:
        return getattr(repo.config, key, None) if settings.get(key) is None else settings[key]

    ends = setting("eos_token_id")
    ids = GenerationIds(
        start=setting("bos_token_id"),
        decoder_start=setting("decoder_start_token_id"),
        forced_first=settings.get("forced_bos_token_id"),
        ends=(ends,) if isinstance(ends, int) else tuple(ends or ()),
    )
    if not repo.target_language:
        return ids
    language_id = repo.tokenizer.convert_tokens_to_ids(repo.target_language)
    # The first mBART starts its decoder with the language. Later models force it as a first token.
    if type(repo.tokenizer).__name__ == "MBartTokenizer":
        return ids._replace(decoder_start=language_id, forced_first=None)
    return ids._replace(forced_first=language_id)


def unapplied_defaults(repo: HFRepo, has_encoder: bool) -> dict[str, Any]:
    """Returns the generation config's settings that have an effect which the export lacks."""
    from transformers import GenerationConfig

    known = set(GenerationConfig().to_dict())
    if has_encoder:
        # A sequence-to-sequence export applies this one.
        known.discard("forced_bos_token_id")
    return {
        key: value
        for key, value in _generation_config(repo).items()
        if key in known and not _FOLLOWED.fullmatch(key) and not _is_off(key, value)
    }


def _is_off(key: str, value: Any) -> bool:
    """Tells whether a setting of generation has a value at which it does nothing."""
    if value is None:
        return True
    # `True` equals 1 in Python, and 0 is as good an id as any.
    if value is True or key.endswith("_id"):
        return False
    return value in (0, [], _OLD_DEFAULTS.get(key)) or (value == 1 and key != "top_k")
