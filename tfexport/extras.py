"""Checks for the optional libraries that only some commands need."""

from importlib.util import find_spec

from tfexport.errors import InputError


def require(module: str, extra: str, purpose: str) -> None:
    """Raises an error that names the pip `extra` to install, if `module` is missing."""
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}. In tfexport's folder, run: pip install '.[{extra}]'"
        )
