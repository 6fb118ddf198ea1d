"""What a Hugging Face folder says about its model, read as Transformers reads it."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from tfexport.errors import UnsupportedError
from tfexport.sources.files import read_json, read_text
from tfexport.sources.vocabulary_files import read_vocabulary_files, write_vocabulary_files
from tfexport.tokenizer.pipeline import Pipeline

# Settings that KerasHub's converters do not read, with the values that they take for granted.
_ASSUMED: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "tie_word_embeddings": (True,),
    },
    "llama": {"attention_bias": (False,), "mlp_bias": (False,), "hidden_act": ("silu",)},
    "mistral": {"hidden_act": ("silu",), "rope_scaling": (None,)},
    "qwen2": {"hidden_act": ("silu",), "rope_scaling": (None,), "use_sliding_window": (False,)},
    "qwen3": {
        "attention_bias": (False,),
        "hidden_act": ("silu",),
        "rope_scaling": (None,),
        "use_sliding_window": (False,),
    },
    "smollm3": {
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "hidden_act": ("silu",),
        "rope_scaling": (None,),
        "tie_word_embeddings": (True,),
        "use_sliding_window": (False,),
    },
}
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _parts(folder: Path) -> tuple[Path, Path]:
    """The tokenizer's folder and the model's, which Diffusers keeps side by side."""
    is_pipeline = (folder / "text_encoder").is_dir() and not (folder / "config.json").exists()
    model = folder / "text_encoder" if is_pipeline else folder
    tokenizer = model.parent / model.name.replace("text_encoder", "tokenizer")
    return tokenizer if tokenizer.is_dir() else model, model


class Publisher:
    """A Transformers or Diffusers folder, or a lone `tokenizer.json`."""

    def __init__(self, path: Path) -> None:
        self._is_folder = path.is_dir()
        self._folder, self.model_folder = _parts(path if self._is_folder else path.parent)
        self._tokenizer_file = self._folder / "tokenizer.json" if self._is_folder else path
        self.config = read_json(self.model_folder / "config.json") if self._is_folder else {}
        self._tokenizer_config = self._read("tokenizer_config.json")

    def _read(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name) if self._is_folder else {}

    @cached_property
    def pipeline(self) -> Pipeline | None:
        if self._tokenizer_file.is_file():
            origin = str(self._tokenizer_file)
            return self.configured(Pipeline.from_json(read_text(self._tokenizer_file), origin))
        found = read_vocabulary_files(self._folder, self._tokenizer_config)
        return found and self.configured(found)

    def configured(self, pipeline: Pipeline) -> Pipeline:
        """Apply the settings that Transformers lays over a tokenizer when it loads one."""
        if not pipeline.is_standard:
            return pipeline
        tokenizer = Tokenizer.from_str(pipeline.text)
        known = {token["content"] for token in pipeline.config["added_tokens"]}
        listed = self._tokenizer_config.get("added_tokens_decoder") or {
            number: {"content": content}
            for content, number in self._read("added_tokens.json").items()
        }
        for number in sorted(listed, key=int):
            token = listed[number]
            if token["content"] not in known:
                flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                tokenizer.add_tokens([AddedToken(token["content"], **flags)])
        # Such as `!`, with which Stable Diffusion 2 pads.
        known |= {token["content"] for token in listed.values()}
        if (padding := self.named_token("pad_token")) in pipeline.ids and padding not in known:
            tokenizer.add_special_tokens([padding])
        prefix = self._tokenizer_config.get("add_prefix_space")
        if prefix is not None and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
            tokenizer.pre_tokenizer.add_prefix_space = prefix
        if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
            for key in _BERT_SETTINGS.keys() & self._tokenizer_config.keys():
                setattr(tokenizer.normalizer, _BERT_SETTINGS[key], self._tokenizer_config[key])
        return Pipeline.from_tokenizer(tokenizer, pipeline.config["model"])

    @contextmanager
    def with_vocabulary_files(self) -> Iterator[Path | None]:
        """A folder with the files that KerasHub reads and Transformers 5 no longer saves.

        None where this folder will do.
        """
        pipeline = self.pipeline if self.config else None
        kind = pipeline and pipeline.config["model"]["type"]
        needed = {"BPE": "merges.txt", "WordPiece": "vocab.txt"}.get(kind or "")
        if not pipeline or not needed or (self._folder / needed).exists():
            yield None
            return
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file in (*self._folder.glob("*.json"), *self._folder.glob("*.model")):
                shutil.copyfile(file, folder / file.name)
            write_vocabulary_files(folder, pipeline)
            yield folder

    @property
    def adds_start_token(self) -> bool | None:
        """Transformers reads this setting only where no `tokenizer.json` says how to frame."""
        if self._tokenizer_file.is_file():
            return None
        return self._tokenizer_config.get("add_bos_token")

    @property
    def sequence_length(self) -> int | None:
        """Transformers writes a huge number where there is no limit."""
        length = self._tokenizer_config.get("model_max_length")
        return length if isinstance(length, int) and 2 <= length <= 2**17 else None

    @property
    def cuts_start(self) -> bool:
        return self._tokenizer_config.get("truncation_side") == "left"

    def require_language_model(self) -> None:
        for name in self.config.get("architectures") or ():
            if re.search("For(?!CausalLM)[A-Z]", name):
                raise UnsupportedError(
                    f"tfexport serves causal language models, the BERT family and CLIP, and this "
                    f"is a {name}. "
                    "Use --tokenizer-only to export the tokenizer alone."
                )

    def named_token(self, role: str) -> str | None:
        """The text of `bos_token`, `eos_token` or another role."""
        tokens = [self._tokenizer_config.get(role), self._read("special_tokens_map.json").get(role)]
        # In a folder from before `added_tokens_decoder`, the map has the last word.
        is_old = "added_tokens_decoder" not in self._tokenizer_config
        token = next(filter(None, tokens[::-1] if is_old else tokens), None)
        return token["content"] if isinstance(token, dict) else token

    @property
    def end_ids(self) -> list[int]:
        ids = self._read("generation_config.json").get("eos_token_id")
        ids = self.config.get("eos_token_id") if ids is None else ids
        return [ids] if isinstance(ids, int) else list(ids or [])

    @property
    def context_window(self) -> int | None:
        return self.config.get("max_position_embeddings") or self.config.get("n_positions")

    @property
    def chat_template(self) -> str | None:
        file = self._folder / "chat_template.jinja"
        if self._is_folder and file.is_file():
            return read_text(file)
        template = self._tokenizer_config.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template

    @property
    def has_weights(self) -> bool:
        return self._is_folder and any(self._folder.glob("model*.safetensors"))

    def backbone_arguments(self) -> dict[str, Any]:
        """What makes KerasHub's model follow this folder's config where its converter does not."""
        kind = self.config.get("model_type", "")
        rope = self.config.get("rope_parameters") or {}
        settings = self.config | {"rope_parameters": rope.get("rope_type", "default")}
        scaled = kind == "llama" and settings["rope_parameters"] == "llama3"
        assumed = _ASSUMED.get(kind, {}) | {"quantization_config": (None,)}
        assumed |= {} if scaled else {"rope_parameters": ("default",)}
        for key, values in assumed.items():
            if settings.get(key, values[0]) not in values:
                raise UnsupportedError(
                    f"config.json has {key}={self.config[key]!r}, which tfexport's decoder does "
                    "not cover. Use --tokenizer-only to export the tokenizer alone."
                )
        if kind != "llama":
            return {}
        arguments = {"layer_norm_epsilon": self.config.get("rms_norm_eps", 1e-6)}
        if scaled:
            arguments |= {
                "rope_frequency_adjustment_factor": rope["factor"],
                "rope_low_freq_factor": rope["low_freq_factor"],
                "rope_high_freq_factor": rope["high_freq_factor"],
                "rope_pretraining_sequence_length": rope["original_max_position_embeddings"],
            }
        return arguments
