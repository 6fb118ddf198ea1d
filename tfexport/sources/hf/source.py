"""A Hugging Face source. Transformers decides, or KerasHub for the modes that are its own."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras_hub
from tokenizers import Tokenizer

from tfexport.errors import InputError, UnservableHeadError
from tfexport.files import read_text
from tfexport.format.options import Graph, Match
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.models.kerashub.preprocessors import preprocessor_class
from tfexport.sources.chat import LoadedChat
from tfexport.sources.hf import model as hf_model
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.keras.model import LoadedModel
from tfexport.sources.keras.preset import keras_hub_loading
from tfexport.sources.locate import Location
from tfexport.sources.preprocessors import (
    PipelinePreprocessor,
    Preprocessor,
    TransformersPreprocessor,
)
from tfexport.sources.references.hard_texts import hard_texts
from tfexport.sources.references.parity import comparison, differing
from tfexport.sources.references.pipelines import Encode, pipeline_reference
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.input_template import InputTemplate
from tfexport.tokenizer.pipeline import Pipeline

_MISTRAL_PATTERN = (
    "Transformers warns that this Mistral tokenizer has an incorrect regex pattern, which leads to "
    "incorrect tokenization. The export gives the ids that Transformers gives with that pattern. "
    'For those of the corrected one, add "fix_mistral_regex": true to tokenizer_config.json.'
)


class HFSource(Source):
    def __init__(self, requested: str, location: Location, ignore_remote_code: bool) -> None:
        super().__init__(location.name, requested, location.used, location.revision)
        self.repo = repo = HFRepo(location, ignore_remote_code)
        self.has_model, self.default_match = repo.has_model, repo.default_match
        if repo.is_empty:
            raise InputError(
                f"{location.used} has neither config.json nor a tokenizer. Give the folder "
                "that `save_to_preset` or `save_pretrained` wrote."
            )

    @cached_property
    def keras_tokenizer(self) -> Any:
        repo, fix = self.repo, "Use --match original, which does not need KerasHub."
        with (
            keras_hub_loading(f"the tokenizer of {repo.location.used}", fix),
            repo.staged(repo.tokenizer_folder) as clean,
        ):
            _add_vocabulary_files(clean, repo)
            return keras_hub.tokenizers.Tokenizer.from_preset(str(clean))

    @cached_property
    def keras_preprocessor(self) -> Any | None:
        cls = preprocessor_class(self.keras_tokenizer)
        with keras_hub_loading(
            f"the preprocessor of {self.origin['used']}", "Use --match original."
        ):
            return cls and cls(self.keras_tokenizer)

    def forget_tokenizers(self) -> None:
        super().forget_tokenizers()
        vars(self).pop("keras_tokenizer", None)

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        if match != "original":
            return super()._read_tokenizer(match, parse_special)
        whole, finds_special = self.repo.original_pipeline()
        parse_special &= finds_special
        if self.repo.is_lone_file:
            return LoadedTokenizer(match, whole, parse_special, pipeline_reference)
        own = self.repo.tokenizer
        reference = partial(_called, own, parse_special)
        return LoadedTokenizer(match, whole, parse_special, reference, transformers=own)

    def preprocessor(self, tokenizer: LoadedTokenizer) -> Preprocessor:
        if tokenizer.keras:
            return super().preprocessor(tokenizer)
        if tokenizer.transformers is not None:
            return TransformersPreprocessor(tokenizer, str(self.repo.own_config.get("model_type")))
        file = Tokenizer.from_str(read_text(self.repo.tokenizer_file))
        return PipelinePreprocessor(tokenizer, file.padding or {}, file.truncation or {})

    def tokenizer_cautions(self, tokenizer: LoadedTokenizer) -> list[str]:
        """Transformers 5 rebuilds a tokenizer from its class, and can so depart from the file."""
        if (own := tokenizer.transformers) is None:
            return []
        found = []
        if fill := getattr(own, "fill_token", None):
            found.append(f"{fill} is read as in a batch call of Transformers: with no infilling.")
        is_chosen = self.repo.tokenizer_config.get("fix_mistral_regex") is not None
        if getattr(own.backend_tokenizer, "fix_mistral_regex", None) is False and not is_chosen:
            found.append(_MISTRAL_PATTERN)
        if bare := self.repo.bare_pipeline:
            texts = hard_texts(tokenizer.control_tokens)
            ours, theirs = _called(own, True, bare)(texts), pipeline_reference(bare)(texts)
            if wrong := differing(texts, ours, theirs):
                shown = comparison(texts[wrong[0]], export=ours[wrong[0]], file=theirs[wrong[0]])
                found.append(
                    f"This export follows the {type(own).__name__} of Transformers "
                    f"{version('transformers')}. The bare tokenizer.json gives other ids on "
                    f"{len(wrong)} of {len(texts)} hard texts. To follow the file, export "
                    f"{self.repo.tokenizer_file} itself; or to keep the model, set tokenizer_class "
                    f"in tokenizer_config.json to TokenizersBackend.\n{shown}"
                )
        return found

    def chat(self, tokenizer: LoadedTokenizer) -> LoadedChat | None:
        # KerasHub's modes can do without what Transformers cannot load.
        with suppress(InputError):
            original = self.tokenizer("original")
            if found := self.chat_template or getattr(original.transformers, "chat_template", None):
                return LoadedChat(
                    found if isinstance(found, dict) else {"default": found}, original
                )
        return super().chat(tokenizer)

    def _read_model(
        self, tokenizer: LoadedTokenizer, graph: Graph, backbone_only: bool
    ) -> LoadedModel:
        follows_keras = self.default_match == "preset" and tokenizer.match != "original"
        found = hf_model.read_model(self.repo, follows_keras, graph, backbone_only, self.cautions)
        head = found.network.token_head
        # These find words and offsets as Transformers' pipelines do.
        if head and head.kind != "fill_mask" and tokenizer.transformers is None:
            reason = "it needs Transformers' tokenizer, which --match original gives"
            raise UnservableHeadError(found.architecture, reason)
        return found

    def generation(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        ids, chat = hf_model.generation_ids(self.repo), self.chat(tokenizer)
        if tokenizer.keras:
            found = super().generation(tokenizer, model)
        else:
            own = tokenizer.transformers
            prompt = InputTemplate(self.preprocessor(tokenizer).template(2).single)
            start = ids.decoder_start if model.network.is_seq2seq else ids.start
            start = own.bos_token_id if start is None else start
            forced = ids.forced_first if model.network.is_seq2seq else None
            found = GenerationSettings(
                prompt,
                start,
                ids.ends or (own.eos_token_id,),
                forced,
                skipped_ids=tuple(sorted(tokenizer.whole.special_tokens.values())),
                cleans_spaces=_cleans_spaces(own),
                decode=partial(own.decode, skip_special_tokens=True),
            )
        if model.network.is_seq2seq and found.start_id is None:
            raise InputError("The config names no decoder_start_token_id. Add it to config.json.")
        ends = {*found.end_ids, *((*ids.ends, chat.tokenizer.end_id) if chat else ())}
        return replace(found, end_ids=tuple(sorted(id_ for id_ in ends if id_ is not None)))


def _cleans_spaces(tokenizer: Any) -> bool:
    """Transformers ignores the setting for BPE, unless a second one insists."""
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    applies = not is_bpe or getattr(tokenizer, insists, False)
    return bool(tokenizer.clean_up_tokenization_spaces and applies)


def _called(tokenizer: Any, parse_special: bool, _: Pipeline) -> Encode:
    options = {"add_special_tokens": False, "split_special_tokens": not parse_special}
    return lambda texts: (
        tokenizer(list(texts), verbose=False, **options)["input_ids"] if texts else []
    )


def _add_vocabulary_files(folder: Path, repo: HFRepo) -> None:
    """Those that KerasHub reads, and Transformers 5 no longer saves."""
    if any(folder.glob("*.txt")) or not (pipeline := repo.bare_pipeline):
        return
    if (model := pipeline.config["model"])["type"] == "BPE":
        (folder / "vocab.json").write_text(json.dumps(pipeline.ids))
        (folder / "merges.txt").write_bytes(
            "".join(f"{a} {b}\n" for a, b in model["merges"]).encode()
        )
    elif model["type"] == "WordPiece":
        pieces = sorted(model["vocab"], key=model["vocab"].get)
        (folder / "vocab.txt").write_bytes("".join(f"{piece}\n" for piece in pieces).encode())
