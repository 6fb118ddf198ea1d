"""Wraps a Transformers model in modules whose inputs and outputs are plain tensors.

Four sizes vary: `rows`, the `tokens` of this pass, the `past` tokens in a decoder's cache, and the
`source` tokens that its encoder read. A head reads `head_input`, `[1, selected, width]`, in the
place of the backbone's output, so that it can be cut off and run on just the tokens that need it.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from tfexport.models.pytorch.loading import logits_of, recording_hidden_states, row_inputs, takes
from tfexport.models.pytorch.program import Axis, CacheTensor

Tensors = dict[str, torch.Tensor]
# The names under which a decoder takes and returns its cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# A cache is measured at both these sizes, which tells what each of its axes follows.
_MEASURED_SIZES = ({"rows": 2, "past": 5, "source": 7}, {"rows": 3, "past": 11, "source": 13})


class _EncoderOutput(BaseModelOutput):
    """Holds an encoder's states. A mixture of experts also asks it for its router's logits."""

    router_logits = router_probs = None


class WholeRows(torch.nn.Module):
    """Runs `ids`, `mask` and `segments`, each `[rows, tokens]`, through the model at once."""

    def __init__(self, model: Any, backbone: str, has_logits: bool, takes_segments: bool) -> None:
        super().__init__()
        self.model = model
        self._backbone = backbone
        self._has_logits = has_logits
        self._takes_segments = takes_segments

    def forward(self, inputs: Tensors) -> Tensors:
        """Returns `hidden` `[rows, tokens, width]`, and the head's `logits` if there is one."""
        segments = inputs["segments"] if self._takes_segments else None
        arguments: dict[str, Any] = row_inputs(self.model, inputs["ids"], inputs["mask"], segments)
        if takes(self.model, "use_cache"):
            arguments["use_cache"] = False
        backbone = self.model.get_submodule(self._backbone)
        with recording_hidden_states(backbone, inputs.get("head_input")) as hidden:
            output = self.model(**arguments, return_dict=True)
        if not self._has_logits:
            return {"hidden": hidden[-1]}
        return {"hidden": hidden[-1], "logits": logits_of(output)}


class CacheLayout:
    """Turns a decoder's cache object into a list of tensors, and back.

    With an encoder, the list starts with that encoder's hidden states.
    """

    def __init__(self, model: Any, token_id: int) -> None:
        self._name = next((name for name in _CACHE_NAMES if takes(model, name)), None)
        if self._name is None:
            raise ValueError("it takes no cache")
        self._is_seq2seq = model.config.is_encoder_decoder
        self._template, other = (self._measured(model, token_id, x) for x in _MEASURED_SIZES)
        tensors, others = list(_tensors_in(self._template)), list(_tensors_in(other))
        pairs = list(zip(tensors, others, strict=True))
        # A recurrent layer counts its tokens, and the mask of a step tells that number.
        past_sizes = [sizes["past"] for sizes in _MEASURED_SIZES]
        self._counters = [a for a, b in pairs if a.ndim == 0 and [a, b] == past_sizes]
        # What is the same at both sizes is a setting, and stays in the template.
        self._varies = [
            not (torch.equal(a, b) or any(a is counter for counter in self._counters))
            for a, b in pairs
        ]
        self.tensors = tuple(
            CacheTensor(str(a.dtype).removeprefix("torch."), _axes(a.shape, b.shape))
            for a, b in zip(self._varying(tensors), self._varying(others), strict=True)
        )
        if not self.tensors:
            raise ValueError("it returns no cache")

    def _measured(self, model: Any, token_id: int, sizes: Mapping[str, int]) -> list[Any]:
        ids = torch.full((sizes["rows"], sizes["past"]), token_id)
        if self._is_seq2seq:
            source = torch.full((sizes["rows"], sizes["source"]), token_id)
            return self.cache_of(model(input_ids=source, decoder_input_ids=ids, use_cache=True))
        return self.cache_of(model(input_ids=ids, use_cache=True))

    def _varying(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for tensor, varies in zip(tensors, self._varies, strict=True) if varies]

    def cache_of(self, output: Any) -> list[Any]:
        """Returns the encoder's states or None, and the cache object, from a model's output."""
        states = output.encoder_last_hidden_state if self._is_seq2seq else None
        return [states, next((output[name] for name in _CACHE_NAMES if name in output), None)]

    def flatten(self, output: Any) -> list[torch.Tensor]:
        """Returns the tensors of the cache in a model's output, as `tensors` describes them."""
        return self._varying(list(_tensors_in(self.cache_of(output))))

    def arguments(self, tensors: Sequence[torch.Tensor], past: int) -> dict[str, Any]:
        """Returns the arguments of `forward` that hold these tensors, a cache of `past` tokens."""
        stored = list(_tensors_in(self._template))
        # A recurrent layer writes to its state in place, and an input must not change.
        copies = [
            tensor.clone() if layout.grows_with == "rows" else tensor
            for tensor, layout in zip(tensors, self.tensors, strict=True)
        ]
        substitutes = {id(tensor): tensor for tensor in stored}
        substitutes |= dict(zip(map(id, self._varying(stored)), copies, strict=True))
        substitutes |= {id(x): torch.full((), past, dtype=x.dtype) for x in self._counters}
        states, cache = copy.deepcopy(self._template, substitutes)
        arguments = {str(self._name): cache}
        if self._is_seq2seq:
            arguments["encoder_outputs"] = _EncoderOutput(last_hidden_state=states)
        return arguments


class Source(torch.nn.Module):
    """Runs the encoder of a sequence-to-sequence model on `ids` and `mask`, `[rows, tokens]`."""

    def __init__(self, model: Any, layout: CacheLayout | None) -> None:
        super().__init__()
        self.model = model
        self._layout = layout

    def forward(self, inputs: Tensors) -> Tensors:
        """Returns `hidden` `[rows, tokens, width]`, and the cache's tensors that follow from it."""
        arguments = {"input_ids": inputs["ids"], "attention_mask": inputs["mask"]}
        if self._layout is None:
            hidden = self.model.get_encoder()(**arguments)[0]
            return {"hidden": hidden, "cache_0": hidden}
        # Only a pass of the decoder fills its cross-attention's cache. The rest of that pass feeds
        # no output, and so is dropped from the program.
        first_ids = inputs["ids"].new_zeros(inputs["ids"].shape[0], 1)
        output = self.model(**arguments, decoder_input_ids=first_ids, use_cache=True)
        cache = zip(self._layout.flatten(output), self._layout.tensors, strict=True)
        return {"hidden": output.encoder_last_hidden_state} | {
            f"cache_{index}": tensor
            for index, (tensor, layout) in enumerate(cache)
            if layout.grows_with == "source"
        }


class Step(torch.nn.Module):
    """Runs a decoder on `ids` `[rows, tokens]`, which follow those in its cache.

    It also takes `past_mask` `[rows, past]`, whose padding is on the left, `source_mask`
    `[rows, source]` if there is an encoder, and the cache as `cache_0`, `cache_1` and so on. With
    no `layout`, the cache is just the encoder's states, if any, and the ids so far.
    """

    def __init__(self, model: Any, backbone: str, layout: CacheLayout | None) -> None:
        super().__init__()
        self.model = model
        self._backbone = backbone
        self._layout = layout

    def forward(self, inputs: Tensors) -> Tensors:
        """Returns `hidden` `[rows, tokens, width]`, the new cache, and the head's `logits`."""
        ids = inputs["ids"]
        cache = [tensor for name, tensor in inputs.items() if name.startswith("cache_")]
        mask = torch.cat([inputs["past_mask"], torch.ones_like(ids)], 1)
        positions = inputs["past_mask"].sum(1, keepdim=True) + torch.arange(ids.shape[1])
        past = inputs["past_mask"].shape[1]
        is_seq2seq = self.model.config.is_encoder_decoder
        if self._layout:
            arguments = self._layout.arguments(cache, past) | {"use_cache": True}
        else:
            ids = cache[-1] = torch.cat([cache[-1], ids], 1)
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            arguments = {"use_cache": False} if takes(self.model, "use_cache") else {}
            if is_seq2seq:
                arguments["encoder_outputs"] = _EncoderOutput(last_hidden_state=cache[0])

        if is_seq2seq:
            arguments |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            arguments |= {"input_ids": None, "attention_mask": inputs["source_mask"]}
        else:
            # Only keys and values are padded. Mamba, which has none, takes no mask of its past.
            has_keys = not self._layout or any("past" in x.axes for x in self._layout.tensors)
            arguments |= {"input_ids": ids, "attention_mask": mask if has_keys else None}
            if takes(self.model, "position_ids"):
                arguments["position_ids"] = positions
        backbone = self.model.get_submodule(self._backbone)
        with recording_hidden_states(backbone, inputs.get("head_input")) as recorded:
            output = self.model(**arguments, return_dict=True)
        hidden = recorded[-1]
        if self._layout:
            cache = self._layout.flatten(output)
        else:
            hidden = hidden[:, past:]
        outputs = {f"cache_{index}": tensor for index, tensor in enumerate(cache)}
        return outputs | {"hidden": hidden, "logits": output.logits}


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yields the tensors in nested containers and objects, always in the same order."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _tensors_in(vars(value))


def _axes(shape: Sequence[int], other_shape: Sequence[int]) -> tuple[Axis, ...]:
    """Names the axes of a tensor of the cache, from its shapes at the two measured sizes."""
    small, large = _MEASURED_SIZES
    names: dict[tuple[int, int], Any] = {(small[name], large[name]): name for name in small}
    axes: list[Any] = [
        a if a == b else names.get((a, b)) for a, b in zip(shape, other_shape, strict=True)
    ]
    varying = [axis for axis in axes if not isinstance(axis, int)]
    if sorted(map(str, varying)) not in (["rows"], ["past", "rows"], ["rows", "source"]):
        raise ValueError(f"its cache has a tensor whose shape, {list(shape)}, follows no pattern")
    return tuple(axes)
