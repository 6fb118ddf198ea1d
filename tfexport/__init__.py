"""Export a KerasHub text model as a verified, text-in SavedModel for stock TF-Serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfexport.errors import InputError, TfexportError, VerificationError
from tfexport.version import VERSION as __version__

if TYPE_CHECKING:
    from tfexport.exporting import export
    from tfexport.verification import Report, verify
    from tfexport.wrapper.factory import exportable

__all__ = [
    "InputError",
    "Report",
    "TfexportError",
    "VerificationError",
    "__version__",
    "export",
    "exportable",
    "verify",
]

# Loaded on first use, since TensorFlow takes seconds to import.
_HOMES = {
    "Report": "verification",
    "export": "exporting",
    "exportable": "wrapper.factory",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfexport' has no attribute {name!r}")
    return getattr(import_module(f"tfexport.{_HOMES[name]}"), name)
