"""Reads a Hugging Face folder as Transformers does. No code from the folder is ever run."""

import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from tfexport.errors import InputError, UnsupportedError, brief
from tfexport.files import read_json, read_text
from tfexport.format.options import Match
from tfexport.models.kerashub.original_tokenizers import bpe_model
from tfexport.sources.hf import marian
from tfexport.sources.hf.remote_code import require_stock_tokenizer
from tfexport.sources.hf.sentence_folder import (
    TOKENIZER_ARGUMENTS,
    tokenizer_arguments,
    transformer_folder,
)
from tfexport.sources.hubs import TRANSFORMERS_FILES
from tfexport.sources.locate import Location, locate_base_model
from tfexport.tokenizer.pipeline import Pipeline

# The files that can hold a tokenizer's vocabulary, and those that hold its settings.
_VOCABULARIES = ("tokenizer*.json", "vocab.*", "*.model", "tokenizer.model*", "tekken.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_OFFLINE = {"local_files_only": True, "trust_remote_code": False}
# A tokenizer's setting with such a name can make Transformers read a file elsewhere.
_NAMES_A_FILE = re.compile("file|^vocab$|merges|init_inputs")
# Transformers puts the folder's own files in the place of these two settings.
_OVERRIDDEN = {"special_tokens_map_file", "tokenizer_file"}


class HFRepo:
    """This is a Transformers, PEFT or Diffusers folder, or a lone `tokenizer.json`."""

    def __init__(self, location: Location, ignore_remote_code: bool = False) -> None:
        path = location.path
        self.location = location
        self.ignore_remote_code = ignore_remote_code
        # The user's own PyTorch object, if this folder is a copy of that.
        self.live_model: Any = None
        # The language codes that the user has chosen for a multilingual translator.
        self.source_language: str | None = None
        self.target_language: str | None = None
        # Diffusers keeps the tokenizer's folder beside the model's.
        is_pipeline = (path / "text_encoder").is_dir() and not (path / "config.json").exists()
        self.folder = path / "text_encoder" if is_pipeline else transformer_folder(path)
        beside = self.folder.parent / self.folder.name.replace("text_encoder", "tokenizer")
        self.tokenizer_folder = beside if beside.is_dir() else self.folder
        self.tokenizer_file = self.tokenizer_folder / "tokenizer.json" if path.is_dir() else path
        # This folder's `config.json`. If an adapter has none, `raw_config` is its base's.
        self.folder_config = read_json(self.folder / "config.json")
        self.tokenizer_config = read_json(self.tokenizer_folder / "tokenizer_config.json")
        self.adapter = None
        if (self.folder / "adapter_config.json").is_file():
            # Weights need TensorFlow, which reading a tokenizer does without.
            from tfexport.models.checkpoints.lora import Adapter

            self.adapter = Adapter(self.folder, location.fetch_weights)
        self.has_model = bool(self.folder_config or self.adapter)
        has_settings = any((self.tokenizer_folder / name).is_file() for name in _SETTINGS)
        # Whether `tokenizers` reads it, and not Transformers.
        self.is_lone_file = self.tokenizer_file.is_file() and not (self.has_model or has_settings)

    @property
    def default_match(self) -> Match:
        # KerasHub has no converter for CLIP, so there is nothing of its own to follow.
        is_clip = str(self.folder_config.get("model_type")).startswith("clip")
        return "preset" if self.location.named_for_keras and not is_clip else "original"

    @property
    def is_empty(self) -> bool:
        return not (
            self.has_model or self.is_lone_file or self.has_vocabulary or self.tokenizer_config
        )

    def original_pipeline(self) -> tuple[Pipeline, bool]:
        """Returns the pipeline of the match `original`, and whether it finds special tokens."""
        if self.is_lone_file and self.bare_pipeline:
            return self.bare_pipeline, True
        tokenizer = self.tokenizer
        if marian.is_marian(tokenizer):
            pipeline = marian.source_pipeline(tokenizer)
        else:
            pipeline = Pipeline.from_tokenizer(tokenizer.backend_tokenizer)
        return pipeline, not tokenizer.split_special_tokens

    @cached_property
    def base(self) -> "HFRepo":
        """Returns the folder with the weights: this one, unless it holds only an adapter."""
        if not self.adapter:
            return self
        if self.folder_config:
            self.location.fetch_weights()
            if any(any(self.folder.glob(x)) for x in ("model*.safetensors", "pytorch_model*")):
                return self
        name = self.adapter.config.get("base_model_name_or_path")
        revision = self.adapter.config.get("revision")
        base = HFRepo(locate_base_model(name, revision, self.folder), self.ignore_remote_code)
        if base.adapter or not base.folder_config:
            raise InputError(
                f"The adapter in {self.location.used} names {name} as its base, which is not a "
                "whole model. Correct base_model_name_or_path in its adapter_config.json."
            )
        return base

    @property
    def raw_config(self) -> dict[str, Any]:
        """Returns the content of the model's `config.json`."""
        return self.folder_config or self.base.folder_config

    @property
    def is_built_in(self) -> bool:
        """Tells whether Transformers knows the config's `model_type`."""
        from transformers import CONFIG_MAPPING

        return str(self.raw_config.get("model_type")) in CONFIG_MAPPING

    @property
    def model_type(self) -> object:
        """Returns the family that Transformers resolves, which the file may call otherwise."""
        return self.config.model_type if self.is_built_in else self.raw_config.get("model_type")

    @cached_property
    def config(self) -> Any:
        """Returns the config as `AutoConfig` reads it."""
        from transformers import AutoConfig

        folder = self.folder if self.folder_config else self.base.folder
        with self.staged(folder, "config.json") as clean:
            try:
                return AutoConfig.from_pretrained(clean, **_OFFLINE)
            except Exception as error:
                # Transformers checks a config's values with exceptions of several kinds.
                raise InputError(
                    f"Transformers cannot read the config.json of {self.location.used}: "
                    f"{brief(error.__cause__ or error)} Correct it, or use --tokenizer-only."
                ) from error

    @property
    def has_vocabulary(self) -> bool:
        files = (file for name in _VOCABULARIES for file in self.tokenizer_folder.glob(name))
        return any(file.name != "tokenizer_config.json" for file in files)

    @property
    def is_self_contained(self) -> bool:
        """Tells whether it has a `tokenizer.json`, and no setting that can lead to another file."""
        special_tokens = read_json(self.tokenizer_folder / "special_tokens_map.json")
        settings = self.tokenizer_config | special_tokens
        names = {key for key, value in settings.items() if value} - _OVERRIDDEN
        leads_out = any(_NAMES_A_FILE.search(name) for name in names)
        return self.tokenizer_file.is_file() and not (leads_out or self.adapter)

    @cached_property
    def bare_pipeline(self) -> Pipeline | None:
        """Returns what `tokenizers` makes of the `tokenizer.json` alone."""
        file = self.tokenizer_file
        return Pipeline.from_json(read_text(file), str(file)) if file.is_file() else None

    @cached_property
    def tokenizer(self) -> Any:
        """Returns what `AutoTokenizer` loads. An adapter with no vocabulary uses its base's."""
        from transformers import AutoTokenizer

        # This is the folder with the vocabulary.
        home = self.base if self.adapter and not self.has_vocabulary else self
        name = self.tokenizer_config.get("tokenizer_class") or "tokenizer"
        self._require_built_in(name)
        if not self.ignore_remote_code:
            for repo in dict.fromkeys((home, self)):
                used = repo.location.used
                require_stock_tokenizer(repo.tokenizer_config, repo.folder_config, used)
        # With this argument, Transformers never hands a folder over to the mistral-common package.
        options = {"fix_mistral_regex": home.tokenizer_config.get("fix_mistral_regex")}
        arguments = tokenizer_arguments(self.folder)
        options |= {key: arguments[key] for key in TOKENIZER_ARGUMENTS & arguments.keys()}
        if self.source_language:
            options["src_lang"] = self.source_language
        with suppress(InputError):
            if home.folder_config:
                options["config"] = self.config
                # Transformers corrects the class of some repositories by their name.
                self.config.name_or_path = home.location.used.removeprefix("hf://")
        with self.staged(home.tokenizer_folder) as clean:
            if home is not self:
                copy_clean(self.tokenizer_folder, clean, TRANSFORMERS_FILES)
            try:
                with warnings.catch_warnings():
                    # Marian's tokenizer asks for a normalizer that it never calls.
                    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
                    loaded = AutoTokenizer.from_pretrained(clean, **_OFFLINE, **options)
            except Exception as error:
                self._explain_broken_file()
                if not home.has_vocabulary:
                    raise home._no_tokenizer_error() from error
                cause = brief(error).rstrip(".")
                raise UnsupportedError(
                    f"Transformers cannot load the {name} of {self.location.used}: {cause}.",
                    f"Save or download it again. {self._bare_file_fix}".rstrip(),
                ) from error
        self._require_usable(loaded, home)
        return loaded

    def _no_tokenizer_error(self) -> InputError:
        """Returns the error for a folder with no vocabulary, whose model may not read text."""
        from transformers.models.auto import feature_extraction_auto, image_processing_auto

        used, model_type = self.location.used, str(self.raw_config.get("model_type"))
        reads: dict[str, Any] = {
            "images": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
            "sound": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
        }
        for kind, model_types in reads.items():
            if model_type in model_types:
                return InputError(
                    f"{used} is a {model_type} model, which reads {kind} and has no tokenizer.",
                    "tfexport exports only models that read text.",
                )
        return InputError(
            f"{used} has no tokenizer.", "Save the model's tokenizer there with `save_pretrained`."
        )

    def _explain_broken_file(self) -> None:
        """Raises if a file is broken, and names the file and line, as Transformers does not."""
        _ = self.bare_pipeline
        for name in (*_SETTINGS, "vocab.json"):
            read_json(self.tokenizer_folder / name)
        if (merges := self.tokenizer_folder / "merges.txt").is_file():
            bpe_model({}, map(str.strip, read_text(merges).split("\n")))

    def _require_built_in(self, name: str) -> None:
        """Refuses a class that is the folder's code, for which Transformers would use another."""
        import transformers

        classes = self.tokenizer_config.get("auto_map") or ()
        is_custom = "AutoTokenizer" in classes or (classes and not isinstance(classes, dict))
        if is_custom and not hasattr(transformers, str(name).removesuffix("Fast")):
            self._refuse(name, "is code in the folder, which tfexport never runs")

    def _require_usable(self, loaded: Any, home: "HFRepo") -> None:
        """Refuses a tokenizer that has no pipeline, lacks its files, or takes more than text."""
        from transformers import TokenizersBackend

        name = type(loaded).__name__
        if marian.is_marian(loaded):
            return
        if not isinstance(loaded, TokenizersBackend):
            self._refuse(name, "is written in Python, with no pipeline that tfexport can rebuild")
        # Given no files, Transformers makes a tokenizer with no words, or with no merges.
        folder = home.tokenizer_folder
        names = loaded.vocab_files_names
        needed = [names[key] for key in ("vocab_file", "merges_file") if key in names]
        if home.tokenizer_file.is_file() or any(folder.glob("*.model*")):
            needed = []
        lacking = [
            f for f in needed if not (folder / f).is_file() or not read_text(folder / f).strip()
        ]
        if lacking and not (folder / "tekken.json").is_file():
            raise InputError(
                f"{self.location.used} has no tokenizer.json, and its {lacking[0]} is empty or "
                "missing. Save the tokenizer there with `save_pretrained`."
            )
        try:
            loaded(["a"])
        except Exception:
            self._refuse(name, "takes more than text")

    def _refuse(self, name: str, reason: str) -> NoReturn:
        raise UnsupportedError(
            f"The {name} of {self.location.used} {reason}.",
            self._bare_file_fix or "Choose a model that has a tokenizer.json.",
        )

    @property
    def _bare_file_fix(self) -> str:
        """Returns the advice to export the `tokenizer.json` itself, if there is one."""
        file = self.tokenizer_file
        return f"To follow its tokenizer.json alone, export {file}." if file.is_file() else ""

    @contextmanager
    def staged(self, folder: Path, *patterns: str) -> Iterator[Path]:
        """Yields a copy of the small files of `folder` in plain UTF-8, as the libraries need."""
        with tempfile.TemporaryDirectory() as clean:
            copy_clean(folder, Path(clean), patterns or TRANSFORMERS_FILES)
            yield Path(clean)


def copy_clean(folder: Path, clean: Path, patterns: tuple[str, ...]) -> None:
    """Copies the text files that match as plain UTF-8, and links the others."""
    for file in {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}:
        copy = clean / file.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        if file.suffix not in (".json", ".txt", ".jinja"):
            copy.symlink_to(file.absolute())
        elif file.name == "merges.txt":
            # No merge holds white space, and `tokenizers` takes a blank line for a broken one.
            lines = filter(None, map(str.strip, read_text(file).split("\n")))
            copy.write_bytes("".join(f"{line}\n" for line in lines).encode())
        else:
            copy.write_bytes(read_text(file).encode())
