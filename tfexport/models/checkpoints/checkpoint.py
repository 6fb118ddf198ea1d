"""A model's weights by name, with the shapes that its config implies."""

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

# The first BERT checkpoints kept TensorFlow's names.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class MissingWeight(InputError):
    pass


class Checkpoint:
    """It calls `fetch` for its folder on first use, so a config can be refused before a download.

    Names leave out `prefix`, a pattern for what a model with a head puts before its body.
    """

    def __init__(
        self, fetch: Callable[[], Path], prefix: str = "", adapter: Adapter | None = None
    ) -> None:
        self._fetch, self._prefix, self._adapter = fetch, prefix, adapter
        self._given: dict[str, LazyWeight] = {}
        # These tensors equal the ones that they are tied to, and so are not read.
        self._copies: set[str] = set()

    @cached_property
    def folder(self) -> Path:
        return self._fetch()

    def _short(self, key: str) -> str:
        for old, new in _OLD_NAMES.items():
            key = key.replace(old, new)
        return re.sub(f"^(?:{self._prefix})", "", key)

    @cached_property
    def _stored(self) -> dict[str, LazyWeight]:
        files = map(open_weights, weight_files(self.folder))
        stored = {self._short(key): weight for file in files for key, weight in file.items()}
        if self._adapter:
            stored |= self._adapter.open(self._short)
        return stored

    def get(self, key: str, is_transposed: bool = False) -> LazyWeight | None:
        """With the adapter merged in. A Conv1D's weight `is_transposed`: `[inputs, outputs]`."""
        if (name := self._short(key)) not in self._given:
            found = self._stored.get(name)
            if self._adapter:
                found = self._adapter.merged(name, found, is_transposed)
            if found:
                self._given[name] = found
        return self._given.get(name)

    def weight(self, name: str, *shape: int | None, is_transposed: bool = False) -> LazyWeight:
        """`shape` is what the config implies, with None for a size that it leaves open."""
        if not (found := self.get(name, is_transposed)):
            raise MissingWeight(
                f"The weights in {self.folder} have no {name}, which its config.json calls for. "
                "Save or download the model again."
            )
        found = found.map(np.transpose) if is_transposed else found
        sizes = zip(shape, found.shape, strict=False)
        if len(found.shape) != len(shape) or any(want not in (None, got) for want, got in sizes):
            raise self.misfit(name, found.shape)
        return found

    def misfit(self, name: str, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"{name} in {self.folder} has the shape {shape}, which does not fit config.json. "
            "Undo any change to its sizes, or save or download the model again."
        )

    def linear(
        self, name: str, outputs: int | None, inputs: int, bias: bool = True, conv1d: bool = False
    ) -> Linear:
        kernel = self.weight(f"{name}.weight", outputs, inputs, is_transposed=conv1d)
        return Linear(kernel, self.weight(f"{name}.bias", kernel.shape[0]) if bias else None)

    def norm(
        self, name: str, kind: Literal["layer", "rms"], epsilon: float, width: int, bias: bool
    ) -> Norm:
        shift = self.weight(f"{name}.bias", width) if bias else None
        return Norm(kind, epsilon, self.weight(f"{name}.weight", width), shift)

    def tied(self, name: str, table: str, is_tied: bool = True) -> LazyWeight:
        """The weight `name`: the very same as `table`, where Transformers would tie the two."""
        tokens, own, stored = self.weight(table, None, None), self._stored.get(name), self._stored
        # A checkpoint that holds two different tensors is not tied, whatever its config says.
        if is_tied and table in stored and not (own and _differ(own, stored[table])):
            # An adapter changes just the module that it names.
            if not (self._adapter and self._adapter.changes(name, table)):
                self._copies.add(name)
                return tokens
            stored[name] = stored[table]
        return self.weight(name, *tokens.shape)

    def table(self, name: str, width: int | None, tied_to: str | None) -> LazyWeight:
        """Returns the embeddings `[vocabulary, width]`.

        If they are `tied_to` a head, the checkpoint may hold them under that head's name alone.
        """
        if tied_to and name not in self._stored and tied_to in self._stored:
            self._stored[name] = self._stored.pop(tied_to)
        return self.weight(name, None, width)

    def modules_in_use(self) -> set[str]:
        """Returns the first part of each name that has been asked for, such as `layers`."""
        return {name.partition(".")[0] for name in self._given}

    def unused(self) -> list[str]:
        """Returns the names of the tensors that nothing has asked for."""
        return sorted(self._stored.keys() - self._given.keys() - self._copies)

    def require_adapter_used(self) -> None:
        if self._adapter:
            self._adapter.require_within({*self._stored, *self._given})


def _differ(a: LazyWeight, b: LazyWeight) -> bool:
    return a.shape != b.shape or not np.array_equal(a.numpy(), b.numpy())
