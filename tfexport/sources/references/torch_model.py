"""Runs Transformers' own model as a reference.

A folder's model is loaded in a process that never imports TensorFlow. A model that the user has in
memory is called where it is.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tfexport.models.pytorch.loading import (
    backbone_name,
    fresh_copy,
    load_model,
    logits_of,
    row_inputs,
    takes,
)
from tfexport.models.pytorch.program import ModelFiles, Task
from tfexport.sources.references.models import Features, log_softmax

# This is the deviation of the noise by which a tie between two tokens or beams is found.
_ROUNDING_NOISE = 1e-3


class _BackboneHasRun(Exception):
    """This ends a forward pass before its head, whose logits for a long row take gigabytes."""


class Worker:
    """Implements `Forward` in PyTorch. It holds one model at a time, loaded when first needed."""

    def open(self, files: ModelFiles, task: Task, root: Path, live: Any = None) -> None:
        """Notes which model to load. `root` is its folder for sentence-transformers.

        `live` is the user's own object, which then takes the place of both folders.
        """
        self._files = files
        self._task = task
        self._root = root
        self._live = None if live is None else copy.deepcopy(live).to("cpu").float().eval()

    @cached_property
    def _model(self) -> Any:
        model = load_model(self._files).model if self._live is None else self._live
        model = getattr(model, "transformers_model", model)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def embed(self, cases: Sequence[tuple[str, str]], window: int | None) -> list[np.ndarray]:
        """Returns `SentenceTransformer.encode`'s `[dimensions]` for each text and prompt's name."""
        model = self._sentence_model("SentenceTransformer", window)
        return [model.encode(text, prompt_name=name or None) for text, name in cases]

    def embed_sparse(
        self, cases: Sequence[tuple[str, str]], window: int | None
    ) -> list[np.ndarray]:
        """Returns `SparseEncoder.encode`'s `[vocab_size]` for each text and prompt's name."""
        model = self._sentence_model("SparseEncoder", window)
        vectors = (model.encode(text, prompt_name=name or None) for text, name in cases)
        return [vector.to_dense().numpy() for vector in vectors]

    def rerank(self, pairs: Sequence[tuple[str, str]], window: int | None) -> list[float]:
        """Returns `CrossEncoder.predict`'s score for each pair."""
        model = self._sentence_model("CrossEncoder", window)
        return model.predict(list(pairs), batch_size=1).tolist()

    def _sentence_model(self, class_name: str, window: int | None) -> Any:
        """Loads a sentence-transformers model, after dropping Transformers' to free its memory."""
        import sentence_transformers

        vars(self).pop("_model", None)
        model_class = getattr(sentence_transformers, class_name)
        model = self._live
        if not isinstance(model, model_class):
            options = {**self._files.options, "dtype": torch.float32}
            model = model_class(
                str(self._root), device="cpu", local_files_only=True, model_kwargs=options
            )
        if window:
            model.max_seq_length = window
        return model

    @torch.no_grad()
    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Returns each row's `hidden`, `[tokens, width]`, and any `logits`, `[classes]`."""
        results = []
        for row in rows:
            result = {"hidden": self._hidden_states(row)}
            if self._task == "classify":
                result["logits"] = self._call(fresh_copy(self._model), row).logits[0].numpy()
            results.append(result)
        return results

    def _hidden_states(self, row: Features) -> np.ndarray:
        """Returns the states `[tokens, width]` of a model's encoder, or else of its backbone."""
        model = fresh_copy(self._model)
        if model.config.is_encoder_decoder and self._task != "token_logits":
            return self._call(model.get_encoder(), row)[0][0].numpy()
        if "_backbone" not in vars(self):
            self._backbone = backbone_name(model, self._task, _tensor(row["token_ids"][-8:]))
        states = []

        def record(module: torch.nn.Module, inputs: object, output: Any) -> None:
            states.append(output if torch.is_tensor(output) else output[0])
            raise _BackboneHasRun

        model.get_submodule(self._backbone).register_forward_hook(record)
        with suppress(_BackboneHasRun):
            self._call(model, row)
        return states[0][0].numpy()

    def _call(self, model: Any, row: Features) -> Any:
        """Calls `model` on one row, as on what its tokenizer gives."""
        ids = _tensor(row["token_ids"])
        segments = _tensor(row["segment_ids"]) if self._files.takes_segments else None
        return model(**row_inputs(model, ids, torch.ones_like(ids), segments), return_dict=True)

    @torch.no_grad()
    def token_logits(self, rows: Sequence[Features]) -> list[np.ndarray]:
        """Returns each row's logits, `[tokens, classes]`.

        In question answering, the two classes are an answer's start and its end.
        """
        return [logits_of(self._call(fresh_copy(self._model), row))[0].numpy() for row in rows]

    @torch.no_grad()
    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """Returns the log-probabilities `[count, vocabulary]` after each row's last tokens."""
        logprobs = []
        for row, count in zip(rows, counts, strict=True):
            model = fresh_copy(self._model)
            inputs: dict[str, Any] = {"input_ids": _tensor(row["token_ids"])}
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            if "decoder_ids" in row:
                inputs["decoder_input_ids"] = _tensor(row["decoder_ids"])
            elif takes(model, "logits_to_keep"):
                # The logits of a whole long row would take gigabytes.
                inputs["logits_to_keep"] = count
            logprobs.append(
                log_softmax(model(**inputs, return_dict=True).logits[0, -count:].numpy())
            )
        return logprobs

    @torch.no_grad()
    def generate(
        self, prompt: list[int], options: dict[str, Any], ignores_config: bool
    ) -> list[int] | None:
        """Returns the new ids of `generate(do_sample=False)`, or None if they prove nothing.

        They prove nothing if noise of the size of rounding changes them, or if Transformers fails.
        """
        ids = _tensor(np.array(prompt))
        results = []
        for noise in (0, _ROUNDING_NOISE, -_ROUNDING_NOISE):
            model = fresh_copy(self._model)
            if ignores_config:
                model.generation_config = transformers.GenerationConfig()
            random = torch.Generator().manual_seed(0)

            def shaken(_: object, scores: Any, noise: float = noise, random: Any = random) -> Any:
                return scores + noise * torch.randn(scores.shape, generator=random)

            try:
                output = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    do_sample=False,
                    logits_processor=[shaken],
                    return_dict_in_generate=False,
                    **options,
                )
            except Exception:
                # Some models cannot reorder their cache, and each says so in its own way.
                return None
            results.append(
                output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
            )
        return results[0] if results[0] == results[1] == results[2] else None


def _tensor(ids: np.ndarray) -> torch.Tensor:
    """Returns `ids`, `[tokens]`, as a batch of one row, `[1, tokens]`."""
    return torch.tensor(ids, dtype=torch.long)[None]
