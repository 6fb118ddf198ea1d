"""Export a KerasHub text model as a verified, text-in SavedModel for stock TF-Serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfexport.errors import InputError, RowError, ServerError, TfexportError, VerificationError
from tfexport.version import VERSION as __version__

if TYPE_CHECKING:
    from tfexport.client.api import Client
    from tfexport.exporting.export import export
    from tfexport.exporting.keras_archive.exportable import exportable
    from tfexport.exporting.verification.verify import Report, verify

__all__ = [
    "Client",
    "InputError",
    "Report",
    "RowError",
    "ServerError",
    "TfexportError",
    "VerificationError",
    "__version__",
    "export",
    "exportable",
    "verify",
]

# Loaded on first use, since TensorFlow takes seconds to import.
_HOMES = {
    "Client": "client.api",
    "Report": "exporting.verification.verify",
    "export": "exporting.export",
    "exportable": "exporting.keras_archive.exportable",
    "verify": "exporting.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfexport' has no attribute {name!r}")
    return getattr(import_module(f"tfexport.{_HOMES[name]}"), name)
