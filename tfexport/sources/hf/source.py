"""Opens a Hugging Face source. It follows Transformers, or KerasHub in KerasHub's matches."""

import json
import re
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import keras_hub
from tokenizers import Tokenizer

from tfexport.errors import InputError, UnservableHeadError
from tfexport.files import read_text
from tfexport.format.export_options import ExportOptions
from tfexport.format.manifest_sections import SourceInfo
from tfexport.format.options import Match
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.models.kerashub.preprocessors import preprocessor_class
from tfexport.sources.chat import LoadedChat
from tfexport.sources.hf import marian
from tfexport.sources.hf import model as hf_model
from tfexport.sources.hf.generation import generation_ids
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.keras.model import LoadedModel
from tfexport.sources.keras.preset import keras_hub_loading
from tfexport.sources.locate import Location
from tfexport.sources.preprocessors import (
    TRIAL_LENGTH,
    PipelinePreprocessor,
    Preprocessor,
    TransformersPreprocessor,
)
from tfexport.sources.references.hard_texts import hard_texts
from tfexport.sources.references.parity import comparison, differing
from tfexport.sources.references.pipelines import Encode, pipeline_reference
from tfexport.sources.source import NO_LANGUAGES, Source
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.input_template import InputTemplate

_MISTRAL_REGEX_CAUTION = (
    "Transformers warns that this Mistral tokenizer has an incorrect regex pattern, which leads to "
    "incorrect tokenization. The export gives the ids that Transformers gives with that pattern. "
    'For those of the corrected one, add "fix_mistral_regex": true to tokenizer_config.json.'
)


@dataclass(frozen=True, kw_only=True, eq=False)
class HFSource(Source):
    """This is a folder or a repository in Hugging Face's formats."""

    repo: HFRepo

    @classmethod
    def from_location(cls, requested: str, location: Location, ignore_remote_code: bool) -> Self:
        repo = HFRepo(location, ignore_remote_code)
        if repo.is_empty:
            raise InputError(
                f"{location.used} has neither config.json nor a tokenizer. Give the folder "
                "that `save_to_preset` or `save_pretrained` wrote."
            )
        return cls(
            name=location.name,
            origin=SourceInfo(requested, location.used, location.revision),
            default_match=repo.default_match,
            has_model=repo.has_model,
            repo=repo,
        )

    def with_languages(self, source: str | None, target: str | None) -> Self:
        repo = copy(self.repo)
        # The tokenizer is read again, since the source language is one of its arguments.
        vars(repo).pop("tokenizer", None)
        if not (self.default_match == "original" and hasattr(self.repo.tokenizer, "src_lang")):
            raise InputError(NO_LANGUAGES)
        codes = _language_codes(self.repo.tokenizer)
        for language in filter(None, (source, target)):
            if language not in codes:
                near = get_close_matches(language, codes, cutoff=0.3) or codes[:3]
                raise InputError(
                    f"This tokenizer has no language {language!r}.",
                    f"Give one of its codes, such as {', '.join(near)}.",
                )
        repo.source_language, repo.target_language = source, target
        return replace(self, repo=repo)

    @cached_property
    def keras_tokenizer(self) -> Any:
        repo = self.repo
        fix = "Use --match original, which does not need KerasHub."
        with (
            keras_hub_loading(f"the tokenizer of {repo.location.used}", fix),
            repo.staged(repo.tokenizer_folder) as clean,
        ):
            _add_vocabulary_files(clean, repo)
            return keras_hub.tokenizers.Tokenizer.from_preset(str(clean))

    @cached_property
    def keras_preprocessor(self) -> Any | None:
        cls = preprocessor_class(self.keras_tokenizer)
        with keras_hub_loading(f"the preprocessor of {self.origin.used}", "Use --match original."):
            return cls(self.keras_tokenizer) if cls else None

    def forget_tokenizers(self) -> None:
        super().forget_tokenizers()
        # This empties the `cached_property`.
        vars(self).pop("keras_tokenizer", None)

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        if match != "original":
            return super()._read_tokenizer(match, parse_special)
        whole, finds_special = self.repo.original_pipeline()
        parse_special &= finds_special
        if self.repo.is_lone_file:
            return LoadedTokenizer(match, whole, parse_special, pipeline_reference)
        hf_tokenizer = self.repo.tokenizer
        encode = _transformers_reference(hf_tokenizer, parse_special)
        return LoadedTokenizer(
            match, whole, parse_special, lambda _: encode, transformers=hf_tokenizer
        )

    def preprocessor(self, tokenizer: LoadedTokenizer) -> Preprocessor:
        if tokenizer.keras:
            return super().preprocessor(tokenizer)
        if tokenizer.transformers is not None:
            model_type = str(self.repo.folder_config.get("model_type"))
            return TransformersPreprocessor(tokenizer, model_type)
        file = Tokenizer.from_str(read_text(self.repo.tokenizer_file))
        return PipelinePreprocessor(tokenizer, file.padding or {}, file.truncation or {})

    def tokenizer_warnings(self, tokenizer: LoadedTokenizer) -> list[str]:
        """Returns what the user must be told about the ids of Transformers' tokenizer."""
        hf_tokenizer = tokenizer.transformers
        if hf_tokenizer is None:
            return []
        user_warnings = []
        if fill := getattr(hf_tokenizer, "fill_token", None):
            user_warnings.append(
                f"{fill} is read as in a batch call of Transformers: with no infilling."
            )
        if _lacks_target_language(self.repo):
            user_warnings.append(
                "Neither --target-language nor the generation config says which language to "
                "translate into, so the model chooses, as it does in Transformers."
            )
        backend = getattr(hf_tokenizer, "backend_tokenizer", None)
        is_unfixed = getattr(backend, "fix_mistral_regex", None) is False
        is_chosen = self.repo.tokenizer_config.get("fix_mistral_regex") is not None
        if is_unfixed and not is_chosen:
            user_warnings.append(_MISTRAL_REGEX_CAUTION)
        if departure := self._departure_from_file(tokenizer):
            user_warnings.append(departure)
        return user_warnings

    def _departure_from_file(self, tokenizer: LoadedTokenizer) -> str | None:
        """Returns a caution if Transformers gives other ids than the bare `tokenizer.json`.

        Transformers 5 rebuilds a tokenizer from its class, and can so depart from the file.
        """
        if not (bare := self.repo.bare_pipeline):
            return None
        texts = hard_texts(tokenizer.control_tokens)
        export_ids = _transformers_reference(tokenizer.transformers, parse_special=True)(texts)
        file_ids = pipeline_reference(bare)(texts)
        if not (wrong := differing(texts, export_ids, file_ids)):
            return None
        first = wrong[0]
        shown = comparison(texts[first], export=export_ids[first], file=file_ids[first])
        return (
            f"This export follows the {type(tokenizer.transformers).__name__} of Transformers "
            f"{version('transformers')}. The bare tokenizer.json gives other ids on "
            f"{len(wrong)} of {len(texts)} hard texts. To follow the file, export "
            f"{self.repo.tokenizer_file} itself; or to keep the model, set tokenizer_class "
            f"in tokenizer_config.json to TokenizersBackend.\n{shown}"
        )

    def chat(self, tokenizer: LoadedTokenizer) -> LoadedChat | None:
        # KerasHub's matches can do without a tokenizer that Transformers cannot load.
        with suppress(InputError):
            original = self.tokenizer("original")
            template = self.chat_template or getattr(original.transformers, "chat_template", None)
            if template:
                templates = template if isinstance(template, dict) else {"default": template}
                return LoadedChat(templates, original)
        return super().chat(tokenizer)

    def _read_model(self, tokenizer: LoadedTokenizer, options: ExportOptions) -> LoadedModel:
        follows_keras = self.default_match == "preset" and tokenizer.match != "original"
        model = hf_model.read_model(self.repo, follows_keras, options)
        head = model.network.token_head
        # `tag` and `answer` find words and offsets as Transformers' pipelines do.
        if head and head.kind != "fill_mask" and tokenizer.transformers is None:
            reason = "it needs Transformers' tokenizer, which --match original gives"
            raise UnservableHeadError(model.architecture, reason)
        return model

    def generation(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        ids = generation_ids(self.repo)
        chat = self.chat(tokenizer)
        is_seq2seq = model.network.is_seq2seq
        if tokenizer.keras:
            settings = super().generation(tokenizer, model)
        else:
            hf_tokenizer = tokenizer.transformers
            template = self.preprocessor(tokenizer).template(TRIAL_LENGTH)
            prompt = InputTemplate(template.single, truncation_side=template.truncation_side)
            start = ids.decoder_start if is_seq2seq else ids.start
            settings = GenerationSettings(
                prompt,
                hf_tokenizer.bos_token_id if start is None else start,
                ids.ends or (hf_tokenizer.eos_token_id,),
                ids.forced_first if is_seq2seq else None,
                skipped_ids=tuple(sorted(tokenizer.full_pipeline.special_tokens.values())),
                cleans_spaces=_cleans_spaces(hf_tokenizer),
                decode=partial(hf_tokenizer.decode, skip_special_tokens=True),
                strips_spaces=tokenizer.full_pipeline.is_marian,
                target_pipeline=marian.target_pipeline(hf_tokenizer),
            )
        if is_seq2seq and settings.start_id is None:
            raise InputError("The config names no decoder_start_token_id. Add it to config.json.")
        ends: set[int | None] = set(settings.end_ids)
        if chat:
            ends.update(ids.ends, [chat.tokenizer.end_id])
        return replace(settings, end_ids=tuple(sorted(id_ for id_ in ends if id_ is not None)))


def _language_codes(tokenizer: Any) -> list[str]:
    """Returns the codes of a multilingual tokenizer, such as `fra_Latn` or `fr_XX`."""
    return [token for token in tokenizer.get_added_vocab() if re.fullmatch(r"[a-z]+_\w+", token)]


def _lacks_target_language(repo: HFRepo) -> bool:
    if not (hasattr(repo.tokenizer, "src_lang") and repo.folder_config.get("is_encoder_decoder")):
        return False
    ids = generation_ids(repo)
    codes = repo.tokenizer.convert_tokens_to_ids(_language_codes(repo.tokenizer))
    return ids.forced_first not in codes and ids.decoder_start not in codes


def _cleans_spaces(tokenizer: Any) -> bool:
    """Tells whether Transformers' `decode` removes the spaces before punctuation.

    It ignores `clean_up_tokenization_spaces` for BPE, unless a second setting insists.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_bpe = backend is not None and type(backend.model).__name__ == "BPE"
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    applies = not is_bpe or getattr(tokenizer, insists, False)
    return bool(tokenizer.clean_up_tokenization_spaces and applies)


def _transformers_reference(tokenizer: Any, parse_special: bool) -> Encode:
    """Returns a function that encodes texts with Transformers, and adds no special tokens."""
    options = {"add_special_tokens": False, "split_special_tokens": not parse_special}
    return lambda texts: (
        tokenizer(list(texts), verbose=False, **options)["input_ids"] if texts else []
    )


def _add_vocabulary_files(folder: Path, repo: HFRepo) -> None:
    """Writes the vocabulary files that KerasHub reads, and Transformers 5 no longer saves."""
    if any(folder.glob("*.txt")) or not (pipeline := repo.bare_pipeline):
        return
    model = pipeline.config["model"]
    if model["type"] == "BPE":
        (folder / "vocab.json").write_text(json.dumps(pipeline.ids))
        (folder / "merges.txt").write_bytes(
            "".join(f"{a} {b}\n" for a, b in model["merges"]).encode()
        )
    elif model["type"] == "WordPiece":
        pieces = sorted(model["vocab"], key=model["vocab"].get)
        (folder / "vocab.txt").write_bytes("".join(f"{piece}\n" for piece in pieces).encode())
