"""Runs Transformers' own model as a reference, in a process that never imports TensorFlow."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tfexport.sources.references.models import Features, log_softmax


class Worker:
    """Implements `Forward` in PyTorch. It holds one model at a time, loaded when first needed."""

    def open(
        self,
        class_name: str,
        folder: Path,
        adapter: Path | None,
        vocab_size: int,
        options: dict[str, Any],
    ) -> None:
        """Notes which model to load, and how.

        `vocab_size` is the size of the embedding table, which an adapter may have changed.
        """
        self._class_name = class_name
        self._folder = folder
        self._adapter = adapter
        self._vocab_size = vocab_size
        self._options = options | {"dtype": torch.float32}
        self._classifies = "SequenceClassification" in class_name

    @cached_property
    def _model(self) -> Any:
        model_class = getattr(transformers, self._class_name)
        model = model_class.from_pretrained(self._folder, use_safetensors=True, **self._options)
        if self._adapter:
            import peft

            if model.get_input_embeddings().num_embeddings != self._vocab_size:
                model.resize_token_embeddings(self._vocab_size, mean_resizing=False)
            model = peft.PeftModel.from_pretrained(model, self._adapter).get_base_model()
        return model.eval()

    def embed(
        self, root: Path, cases: Sequence[tuple[str, str]], window: int | None
    ) -> list[np.ndarray]:
        """Returns `SentenceTransformer.encode`'s `[dimensions]` for each text and prompt's name."""
        model = self._sentence_model("SentenceTransformer", root, window)
        return [model.encode(text, prompt_name=name or None) for text, name in cases]

    def rerank(
        self, root: Path, pairs: Sequence[tuple[str, str]], window: int | None
    ) -> list[float]:
        """Returns `CrossEncoder.predict`'s score for each pair."""
        model = self._sentence_model("CrossEncoder", root, window)
        return model.predict(list(pairs), batch_size=1).tolist()

    def _sentence_model(self, class_name: str, root: Path, window: int | None) -> Any:
        """Loads a sentence-transformers model, after dropping Transformers' to free its memory."""
        import sentence_transformers

        vars(self).pop("_model", None)
        model_class = getattr(sentence_transformers, class_name)
        options = dict(self._options)
        model = model_class(str(root), device="cpu", local_files_only=True, model_kwargs=options)
        if window:
            model.max_seq_length = window
        return model

    @torch.inference_mode()
    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Returns each row's `hidden`, `[tokens, width]`, and any `logits`, `[classes]`."""
        model = self._model
        backbone = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        results = []
        for row in rows:
            inputs = self._inputs(row)
            result = {"hidden": backbone(**inputs).last_hidden_state[0].numpy()}
            if self._classifies:
                result["logits"] = model(**inputs).logits[0].numpy()
            results.append(result)
        return results

    def _inputs(self, row: Features) -> dict[str, torch.Tensor]:
        """Returns one row under Transformers' names, each `[1, tokens]`."""
        inputs = {"input_ids": _tensor(row["token_ids"])}
        if getattr(self._model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = _tensor(row["segment_ids"])
        return inputs

    @torch.inference_mode()
    def token_logits(self, rows: Sequence[Features]) -> list[np.ndarray]:
        """Returns each row's logits, `[tokens, classes]`.

        In question answering, the two classes are an answer's start and its end.
        """
        results = []
        for row in rows:
            output = self._model(**self._inputs(row))
            if "logits" in output:
                logits = output.logits
            else:
                logits = torch.stack([output.start_logits, output.end_logits], -1)
            results.append(logits[0].numpy())
        return results

    @torch.inference_mode()
    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """Returns the log-probabilities `[count, vocabulary]` after each row's last tokens."""
        logprobs = []
        for row, count in zip(rows, counts, strict=True):
            inputs: dict[str, Any] = {"input_ids": _tensor(row["token_ids"])}
            if "decoder_ids" in row:
                inputs["decoder_input_ids"] = _tensor(row["decoder_ids"])
            else:
                # The logits of a whole long row would take gigabytes.
                inputs["logits_to_keep"] = count
            logprobs.append(log_softmax(self._model(**inputs).logits[0, -count:].numpy()))
        return logprobs


def _tensor(ids: np.ndarray) -> torch.Tensor:
    """Returns `ids`, `[tokens]`, as a batch of one row, `[1, tokens]`."""
    return torch.tensor(ids, dtype=torch.long)[None]
