"""Finds a package's plug-ins, so that adding one means adding one file."""

import importlib
import pkgutil
from functools import cache
from typing import Any


@cache
def subclasses_in(package: str, base: type) -> tuple[Any, ...]:
    """Returns the subclasses of `base` that the package's modules define, in module order."""
    module_infos = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    modules = [importlib.import_module(info.name) for info in module_infos]
    return tuple(
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
        if issubclass(value, base) and value is not base
    )
