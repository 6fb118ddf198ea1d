"""Transformers' own model as a reference. It runs in a process that never imports TensorFlow."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tfexport.sources.references.models import Features, log_softmax


class Worker:
    """It holds one model at a time, and loads it when that is first needed."""

    def open(
        self,
        class_name: str,
        folder: Path,
        adapter: Path | None,
        rows: int,
        options: dict[str, Any],
    ) -> None:
        """`rows` is the size of the embedding table, which an adapter may have changed."""
        self._class_name, self._folder, self._adapter = class_name, folder, adapter
        self._rows, self._options = rows, options | {"dtype": torch.float32}
        self._classifies = "SequenceClassification" in class_name

    @cached_property
    def _model(self) -> Any:
        cls = getattr(transformers, self._class_name)
        model = cls.from_pretrained(self._folder, use_safetensors=True, **self._options)
        if self._adapter:
            import peft

            if model.get_input_embeddings().num_embeddings != self._rows:
                model.resize_token_embeddings(self._rows, mean_resizing=False)
            model = peft.PeftModel.from_pretrained(model, self._adapter).get_base_model()
        return model.eval()

    def embed(
        self, root: Path, cases: Sequence[tuple[str, str]], window: int | None
    ) -> list[np.ndarray]:
        model = self._from_library("SentenceTransformer", root, window)
        return [model.encode(text, prompt_name=name or None) for text, name in cases]

    def rerank(
        self, root: Path, pairs: Sequence[tuple[str, str]], window: int | None
    ) -> list[float]:
        model = self._from_library("CrossEncoder", root, window)
        return model.predict(list(pairs), batch_size=1).tolist()

    def _from_library(self, class_name: str, root: Path, window: int | None) -> Any:
        import sentence_transformers

        vars(self).pop("_model", None)
        cls, options = getattr(sentence_transformers, class_name), dict(self._options)
        model = cls(str(root), device="cpu", local_files_only=True, model_kwargs=options)
        if window:
            model.max_seq_length = window
        return model

    @torch.inference_mode()
    def encode(self, rows: Sequence[Features]) -> list[Features]:
        model, found = self._model, []
        body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        for row in rows:
            inputs = self._inputs(row)
            found.append({"hidden": body(**inputs).last_hidden_state[0].numpy()})
            if self._classifies:
                found[-1]["logits"] = model(**inputs).logits[0].numpy()
        return found

    def _inputs(self, row: Features) -> dict[str, torch.Tensor]:
        inputs = {"input_ids": _tensor(row["token_ids"])}
        if getattr(self._model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = _tensor(row["segment_ids"])
        return inputs

    @torch.inference_mode()
    def token_logits(self, rows: Sequence[Features]) -> list[np.ndarray]:
        found = (self._model(**self._inputs(row)) for row in rows)
        logits = (
            x.logits if "logits" in x else torch.stack([x.start_logits, x.end_logits], -1)
            for x in found
        )
        return [one[0].numpy() for one in logits]

    @torch.inference_mode()
    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        names = {"token_ids": "input_ids", "decoder_ids": "decoder_input_ids"}
        inputs = ({names[key]: _tensor(row[key]) for key in names.keys() & row} for row in rows)
        found = []
        for given, count in zip(inputs, counts, strict=True):
            # The logits of a whole long row would take gigabytes.
            last = {} if "decoder_input_ids" in given else {"logits_to_keep": count}
            found.append(log_softmax(self._model(**given, **last).logits[0, -count:].numpy()))
        return found


def _tensor(ids: np.ndarray) -> torch.Tensor:
    return torch.tensor(ids, dtype=torch.long)[None]
