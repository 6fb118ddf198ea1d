"""Libraries that only some commands need."""

from importlib.util import find_spec

from tfexport.errors import InputError


def require(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}. In tfexport's folder, run: pip install '.[{extra}]'"
        )
