"""Looks up a model's weights by name, and checks them against the shapes of its config."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from tfexport.errors import InputError
from tfexport.models.checkpoints.lora import Adapter
from tfexport.models.checkpoints.safetensors import open_weights, weight_files
from tfexport.models.tuned.weights import LazyWeight, Linear, Norm

# The first BERT checkpoints kept TensorFlow's names. This maps them to PyTorch's.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class MissingWeight(InputError):
    """A checkpoint lacks a tensor that its config calls for."""


class Checkpoint:
    """A checkpoint gives a folder's tensors by name, and records which ones were asked for.

    It calls `fetch` for its folder on first use, so a config can be refused before a download.
    Names leave out `prefix`, a pattern for what a model with a head puts before its backbone's
    names. An `adapter` is merged into each weight that it changes.
    """

    def __init__(
        self, fetch: Callable[[], Path], prefix: str = "", adapter: Adapter | None = None
    ) -> None:
        self._fetch = fetch
        self._prefix = prefix
        self._adapter = adapter
        # These weights have been asked for, and have the adapter merged in.
        self._requested: dict[str, LazyWeight] = {}
        # These tensors equal the ones that they are tied to, and so are not read.
        self._tied_names: set[str] = set()

    @cached_property
    def folder(self) -> Path:
        """Returns the folder of the weights, which the first call may download."""
        return self._fetch()

    def _canonical_name(self, key: str) -> str:
        """Returns a file's key without the prefix, and with PyTorch's names for a norm's parts."""
        for old, new in _OLD_NAMES.items():
            key = key.replace(old, new)
        return re.sub(f"^(?:{self._prefix})", "", key)

    @cached_property
    def _stored(self) -> dict[str, LazyWeight]:
        """Returns every tensor of the base model by name, with no adapter merged in."""
        stored = {}
        for file in weight_files(self.folder):
            for key, weight in open_weights(file).items():
                stored[self._canonical_name(key)] = weight
        if self._adapter:
            stored |= self._adapter.open(self._canonical_name)
        return stored

    def get(self, key: str, is_transposed: bool = False) -> LazyWeight | None:
        """Returns a tensor in its stored shape with the adapter merged in, or None if it is absent.

        `is_transposed` says that it is stored as `[inputs, outputs]`, as a Conv1D's weight is.
        """
        name = self._canonical_name(key)
        if name not in self._requested:
            weight = self._stored.get(name)
            if self._adapter:
                weight = self._adapter.merged(name, weight, is_transposed)
            if weight:
                self._requested[name] = weight
        return self._requested.get(name)

    def weight(self, name: str, *shape: int | None, is_transposed: bool = False) -> LazyWeight:
        """Returns a tensor that must exist and have `shape`, in which None allows any size.

        With `is_transposed`, the stored tensor is transposed first.
        """
        weight = self.get(name, is_transposed)
        if not weight:
            raise MissingWeight(
                f"The weights in {self.folder} have no {name}, which its config.json calls for.",
                "Save or download the model again.",
            )
        if is_transposed:
            weight = weight.map(np.transpose)
        if not _fits(weight.shape, shape):
            raise self.shape_error(name, weight.shape)
        return weight

    def shape_error(self, name: str, shape: tuple[int, ...]) -> InputError:
        """Returns the error for a tensor whose `shape` is not what the config implies."""
        return InputError(
            f"{name} in {self.folder} has the shape {shape}, which does not fit config.json.",
            "Undo any change to its sizes, or save or download the model again.",
        )

    def linear(
        self, name: str, outputs: int | None, inputs: int, bias: bool = True, conv1d: bool = False
    ) -> Linear:
        """Returns the module `name` as a kernel `[outputs, inputs]` and a bias `[outputs]`.

        `outputs` is None where the config does not give it. `conv1d` is for GPT-2's `Conv1D`,
        which stores its kernel transposed.
        """
        kernel = self.weight(f"{name}.weight", outputs, inputs, is_transposed=conv1d)
        return Linear(kernel, self.weight(f"{name}.bias", kernel.shape[0]) if bias else None)

    def norm(
        self, name: str, kind: Literal["layer", "rms"], epsilon: float, width: int, bias: bool
    ) -> Norm:
        """Returns the module `name` as a norm, whose scale and any bias are `[width]`."""
        shift = self.weight(f"{name}.bias", width) if bias else None
        return Norm(kind, epsilon, self.weight(f"{name}.weight", width), shift)

    def tied_weight(self, name: str, embeddings_name: str, is_tied: bool = True) -> LazyWeight:
        """Returns the weight `name`, `[vocabulary, width]`.

        Where Transformers would tie it to the embeddings, it is the very same object as they are.
        """
        embeddings = self.weight(embeddings_name, None, None)
        if is_tied and self._can_tie(name, embeddings_name):
            if self._adapter and self._adapter.changes(name, embeddings_name):
                # An adapter changes just the module that it names, so the two only start out equal.
                self._stored[name] = self._stored[embeddings_name]
            else:
                self._tied_names.add(name)
                return embeddings
        return self.weight(name, *embeddings.shape)

    def _can_tie(self, name: str, embeddings_name: str) -> bool:
        """Tells whether the embeddings are stored, and `name` is either absent or equal to them.

        A checkpoint that holds two different tensors is not tied, whatever its config says.
        """
        if embeddings_name not in self._stored:
            return False
        return name not in self._stored or _equal(self._stored[name], self._stored[embeddings_name])

    def embeddings(self, name: str, width: int | None, tied_to: str | None) -> LazyWeight:
        """Returns the embeddings `[vocabulary, width]`.

        If they are `tied_to` a head, the checkpoint may hold them under that head's name alone.
        """
        if tied_to and name not in self._stored and tied_to in self._stored:
            self._stored[name] = self._stored.pop(tied_to)
        return self.weight(name, None, width)

    def modules_in_use(self) -> set[str]:
        """Returns the first part of each name that has been asked for, such as `layers`."""
        return {name.partition(".")[0] for name in self._requested}

    def unused(self) -> list[str]:
        """Returns the names of the tensors that nothing has asked for."""
        return sorted(self._stored.keys() - self._requested.keys() - self._tied_names)

    def require_adapter_used(self) -> None:
        """Refuses an adapter that has weights for a module which the base model lacks."""
        if self._adapter:
            self._adapter.require_within({*self._stored, *self._requested})


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    if len(shape) != len(expected):
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape, expected, strict=True))


def _equal(first: LazyWeight, second: LazyWeight) -> bool:
    """Tells whether two weights have the same values. It reads both if their shapes agree."""
    return first.shape == second.shape and np.array_equal(first.numpy(), second.numpy())
