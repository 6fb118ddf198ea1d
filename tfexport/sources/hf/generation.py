"""Reads how a Hugging Face model generates, from `generation_config.json`."""

import re
from typing import Any, NamedTuple

from tfexport.files import read_json
from tfexport.format.generation_options import OPTIONS
from tfexport.sources.hf.repo import HFRepo

# These settings are ids that are read apart, or change only the speed or what else is returned.
_CHANGES_NO_ID = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|transformers_version|(_|output_|return_).*"
    r"|.*(cache|assistant|lookbehind|compile|batching).*|remove_invalid_values|prefill_chunk_size"
    r"|prompt_lookup_num_tokens|max_matching_ngram_size|speculation_type|use_mtp"
)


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


def generation_settings(repo: HFRepo, has_encoder: bool) -> dict[str, Any]:
    """Returns the settings of the generation config that have an effect, but for its ids."""
    from transformers import GenerationConfig

    known = set(GenerationConfig().to_dict())
    if has_encoder:
        # `generation_ids` reads this one, which a target language replaces.
        known.discard("forced_bos_token_id")
    settings = _generation_config(repo)
    # Transformers 4 wrote its own defaults into `config.json`.
    old_defaults = {"max_length": 20, "top_k": 50} if settings is repo.raw_config else {}
    return {
        key: value
        for key, value in settings.items()
        if key in known and not _CHANGES_NO_ID.fullmatch(key)
        if not (_is_off(key, value) or value == old_defaults.get(key))
    }


def _is_off(key: str, value: Any) -> bool:
    """Tells whether a setting of generation has a value at which it does nothing."""
    if key in OPTIONS and key != "do_sample":
        # Some checkpoints turn top_k off as vLLM does.
        return value in (None, OPTIONS[key].off) or (key, value) == ("top_k", -1)
    # `True` equals 1 in Python.
    is_factor = key.startswith(("num_", "typical_p", "encoder_repetition", "guidance"))
    return not value or (is_factor and value == 1)
