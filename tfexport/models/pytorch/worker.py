"""Captures a model and gives its answers, in a process that never imports TensorFlow."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tfexport.models.pytorch.capture import Weights, capture, exportable_transformers
from tfexport.models.pytorch.guards import Batch, Guards, batches_to_check
from tfexport.models.pytorch.loading import backbone_name, fresh_copy, load_model
from tfexport.models.pytorch.program import (
    CHUNK_TOKENS,
    GROUP_TOKENS,
    CacheTensor,
    Capture,
    ModelFacts,
    ModelFiles,
    Program,
    Stepping,
    Task,
    TensorType,
)
from tfexport.models.pytorch.wrappers import CacheLayout, Source, Step, Tensors, WholeRows

# No two of these are equal, or PyTorch would take them for one size.
_SAMPLE_SIZES = {"rows": 3, "tokens": 7, "past": 5, "source": 11, "selected": 13}
# A pass over several tokens that takes this many times the ops of one token has a loop, such as the
# delta rule's. Unrolled, that takes minutes to capture, and holds only for short rows.
_MAX_OP_RATIO = 2.5
Axes = dict[str, tuple[Any, ...]]


class _OpCounter(TorchDispatchMode):
    """Counts the ops that run inside it."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **kwargs or {})


class Worker:
    """Holds one model. The exporting process calls these methods through a `Subprocess`."""

    def open(self, files: ModelFiles, task: Task, sample_ids: list[int]) -> ModelFacts:
        """Loads the model. `sample_ids` is a row of ordinary tokens between its special ones."""
        model, missing_keys, unexpected_keys = load_model(files)
        if files.adapter:
            if model.active_peft_config.is_prompt_learning:
                raise ValueError("an adapter that learns a prompt cannot be merged")
            model = model.merge_and_unload()
        table = model.get_input_embeddings()
        if task == "embed" and model.config.is_encoder_decoder:
            model = model.get_encoder()
        self._model = model
        self._task = task
        self._takes_segments = files.takes_segments
        self._sample_ids = sample_ids
        self._weights = Weights()
        self._backbone = backbone_name(model, task, torch.tensor([sample_ids]))
        dense = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        return ModelFacts(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            embeddings=self._weights.name_of(getattr(table, "weight", table)),
            max_length=_room_for_positions(model),
            is_causal=any(getattr(x, "is_causal", False) is True for x in model.modules()),
            last_bias=dense[-1].bias.tolist() if dense and dense[-1].bias is not None else None,
            missing_keys=missing_keys,
            unexpected_keys=unexpected_keys,
        )

    def capture(self, stepping: Stepping, takes_batches: bool, known_ops: set[str]) -> Capture:
        """Captures the model's programs. An op that is not in `known_ops` is decomposed."""
        self._known_ops = known_ops
        self._stepping = stepping
        self._guards: dict[str, Guards] = {}
        rows = "rows" if takes_batches else 1
        with exportable_transformers():
            if self._task in ("causal_lm", "seq2seq_lm"):
                return self._capture_generator(stepping, rows)
            axes: Axes = dict.fromkeys(("ids", "mask", "segments"), (rows, "tokens"))
            if self._task == "token_logits":
                width = self._whole_rows()(self._sample(axes))["hidden"].shape[2]
                axes["head_input"] = (1, "selected", width)
            program = self._captured("encoder", self._whole_rows(), axes)
        if self._task != "token_logits":
            return Capture(encoder=program, takes_batches=takes_batches)
        return Capture(program.only("hidden"), head=_head(program), takes_batches=takes_batches)

    def _whole_rows(self) -> WholeRows:
        model = fresh_copy(self._model)
        return WholeRows(model, self._backbone, self._task != "embed", self._takes_segments)

    def _capture_generator(self, stepping: Stepping, rows: int | str) -> Capture:
        is_seq2seq = self._task == "seq2seq_lm"
        layout = None
        if stepping != "no_cache":
            layout = CacheLayout(fresh_copy(self._model), self._ordinary_id)
        cache = layout.tensors if layout else self._cache_of_ids()
        axes: Axes = {
            "ids": (rows, 1 if stepping == "tokens" else "tokens"),
            "past_mask": (rows, "past"),
        }
        if is_seq2seq:
            axes["source_mask"] = (rows, "source")
        dtypes = {}
        for index, tensor in enumerate(cache):
            axes[f"cache_{index}"] = tuple(rows if axis == "rows" else axis for axis in tensor.axes)
            dtypes[f"cache_{index}"] = tensor.dtype

        def step() -> Step:
            return Step(fresh_copy(self._model), self._backbone, layout)

        sample = self._sample(axes, dtypes)
        with _OpCounter() as for_all:
            width = step()(sample)["hidden"].shape[2]
        with _OpCounter() as for_one:
            step()(sample | {"ids": sample["ids"][:, :1]})
        if stepping == "chunks" and for_all.count > _MAX_OP_RATIO * for_one.count:
            raise ValueError("its code loops over the tokens in Python")
        program = self._captured(
            "step", step(), axes | {"head_input": (1, "selected", width)}, dtypes
        )
        changing = [f"cache_{i}" for i, tensor in enumerate(cache) if tensor.grows_with != "source"]
        encoder = None
        if is_seq2seq:
            source_axes: Axes = dict.fromkeys(("ids", "mask"), (rows, "tokens"))
            encoder = self._captured(
                "encoder", Source(fresh_copy(self._model), layout), source_axes
            )
        step_program = program.only("hidden", *changing)
        return Capture(encoder, step_program, _head(program), cache, stepping, rows != 1)

    def _cache_of_ids(self) -> tuple[CacheTensor, ...]:
        """Returns what is kept of a row if the model's own cache is not."""
        ids = CacheTensor("int64", ("rows", "past"))
        if self._task == "causal_lm":
            return (ids,)
        states = self._model.get_encoder()(input_ids=torch.tensor([self._sample_ids]))[0]
        return CacheTensor("float32", ("rows", "source", states.shape[2])), ids

    @property
    def _ordinary_id(self) -> int:
        return self._sample_ids[len(self._sample_ids) // 2]

    def _sample(self, axes: Axes, dtypes: Mapping[str, str] | None = None) -> Tensors:
        """Returns inputs with these axes. Only the special tokens among their values matter."""
        sample = {}
        for name, names in axes.items():
            shape = [_SAMPLE_SIZES.get(axis, axis) for axis in names]
            if name == "ids":
                sample[name] = torch.full(shape, self._ordinary_id)
                sample[name][:, -1] = self._sample_ids[-1]
            elif name.endswith("mask"):
                sample[name] = torch.ones(shape, dtype=torch.int64)
            else:
                dtype = "int64" if name == "segments" else (dtypes or {}).get(name, "float32")
                sample[name] = torch.zeros(shape, dtype=getattr(torch, dtype))
        return sample

    def _captured(
        self,
        name: str,
        module: torch.nn.Module,
        axes: Axes,
        dtypes: Mapping[str, str] | None = None,
    ) -> Program:
        sample = self._sample(axes, dtypes)
        program, self._guards[name] = capture(module, sample, axes, self._weights, self._known_ops)
        return program

    def weight_types(self, names: Collection[str]) -> dict[str, TensorType]:
        tensors = {name: self._weights.tensors[name] for name in names}
        return {
            name: TensorType(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            for name, tensor in tensors.items()
        }

    def weight(self, name: str, start: int, end: int) -> np.ndarray:
        """Returns the entries from `start` to `end` along a weight's first axis."""
        part = torch.atleast_1d(self._weights.tensors[name])[start:end]
        # NumPy has no bfloat16.
        return (part.float() if part.dtype == torch.bfloat16 else part).contiguous().numpy()

    def batches_to_check(
        self, shortest: int, window: int, max_rows: int
    ) -> tuple[list[tuple[int, int]], int]:
        """Returns the length and rows of each batch that the guards call for, and their window."""
        chunk = CHUNK_TOKENS[self._stepping]

        def region_of(batch: Batch) -> object:
            length, rows = batch
            values = []
            # A long row runs through an encoder, or is prefilled, on its own.
            together = rows if rows * length <= GROUP_TOKENS else 1
            if encoder := self._guards.get("encoder"):
                values.append(encoder(together, length, 0, 0))
            if step := self._guards.get("step"):
                last_chunk = (length - 1) % chunk + 1
                values.append(step(together, last_chunk, length - last_chunk, length))
                values.append(step(rows, 1, min(length, window - 1), length))
                values.append(step(rows, 1, 0, length))
            return tuple(values)

        batches, window = batches_to_check(region_of, shortest, window, max_rows)
        return [(length, rows) for length, rows in batches], window

    @torch.no_grad()
    def whole_row(self, ids: Sequence[int], segments: Sequence[int]) -> dict[str, np.ndarray]:
        """Returns `hidden` `[tokens, width]` and any `logits`, for one row with no padding.

        A token head's logits are only those of every `stride`th token, which is returned too.
        """
        inputs = {"ids": ids, "mask": [1] * len(ids), "segments": segments}
        outputs = self._whole_rows()({name: torch.tensor([x]) for name, x in inputs.items()})
        answers = {name: values[0].numpy() for name, values in outputs.items()}
        if self._task == "token_logits":
            answers["stride"] = np.array(len(ids) // 4 + 1)
            answers["logits"] = answers["logits"][:: answers["stride"]]
        return answers

    @torch.no_grad()
    def generated(
        self, ids: Sequence[int], source: Sequence[int] | None, steps: int
    ) -> tuple[list[int], np.ndarray]:
        """Returns the ids that `generate` adds to a row, and their logits `[steps, vocab_size]`."""
        model = fresh_copy(self._model)
        inputs = {"input_ids": torch.tensor([source or ids])}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if source:
            inputs["decoder_input_ids"] = torch.tensor([ids])
        # The checkpoint's own settings would otherwise fill in what this leaves out.
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=steps,
            decoder_start_token_id=ids[0] if source else None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        output = model.generate(**inputs)
        return output.sequences[0, -steps:].tolist(), torch.cat(output.logits).numpy()


def _head(program: Program) -> Program:
    head = program.only("logits")
    if head.inputs.keys() != {"head_input"}:
        raise ValueError("its head reads more than each token's last hidden state")
    return head


def _room_for_positions(model: torch.nn.Module) -> int | None:
    """Returns how many tokens fit a table of positions that, as RoBERTa's, starts past padding."""
    for name, module in model.named_modules():
        padding_id = getattr(module, "padding_idx", None)
        if name.endswith(".position_embeddings") and padding_id is not None:
            return module.weight.shape[0] - padding_id - 1
    return None
