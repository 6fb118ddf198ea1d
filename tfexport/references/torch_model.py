"""Transformers' own model as a reference. It runs in a process that never imports TensorFlow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tfexport.references.models import Features, log_softmax


class Worker:
    def load(
        self,
        class_name: str,
        folder: Path,
        adapter: Path | None,
        rows: int,
        options: dict[str, Any],
    ) -> None:
        """`rows` is the size of the embedding table, which an adapter may have changed."""
        # Only eager attention applies Gemma 2's soft cap.
        options |= {"dtype": torch.float32, "attn_implementation": "eager", "use_safetensors": True}
        model = getattr(transformers, class_name).from_pretrained(folder, **options)
        if adapter:
            import peft

            if model.get_input_embeddings().num_embeddings != rows:
                model.resize_token_embeddings(rows, mean_resizing=False)
            model = peft.PeftModel.from_pretrained(model, adapter).get_base_model()
        self._model, self._classifies = model.eval(), "SequenceClassification" in class_name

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
        logits = (self._model(**one).logits[0].numpy() for one in inputs)
        return [log_softmax(one[-count:]) for one, count in zip(logits, counts, strict=True)]


def _tensor(ids: np.ndarray) -> torch.Tensor:
    return torch.tensor(ids, dtype=torch.long)[None]
