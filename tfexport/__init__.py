"""tfexport writes a text model as a verified, text-in SavedModel for a stock TF-Serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfexport.errors import InputError, RowError, ServerError, TfexportError, VerificationError
from tfexport.version import VERSION as __version__

if TYPE_CHECKING:
    from tfexport.client.api import Client
    from tfexport.client.chunks import Span
    from tfexport.client.entities import Entity
    from tfexport.client.results import (
        Alignment,
        Answer,
        Classification,
        Embedding,
        FilledMasks,
        Generation,
        GroupScores,
        Neighbours,
        Offsets,
        Ranked,
        Score,
        SparseVector,
        Tags,
        TokenEmbeddings,
        TopLogprobs,
        ZeroShot,
    )
    from tfexport.client.streaming import Piece
    from tfexport.exporting.export import export
    from tfexport.exporting.keras_archive.exportable import exportable
    from tfexport.exporting.verification.verify import Report, verify
    from tfexport.format.manifest import Manifest

__all__ = [
    "Alignment",
    "Answer",
    "Classification",
    "Client",
    "Embedding",
    "Entity",
    "FilledMasks",
    "Generation",
    "GroupScores",
    "InputError",
    "Manifest",
    "Neighbours",
    "Offsets",
    "Piece",
    "Ranked",
    "Report",
    "RowError",
    "Score",
    "ServerError",
    "Span",
    "SparseVector",
    "Tags",
    "TfexportError",
    "TokenEmbeddings",
    "TopLogprobs",
    "VerificationError",
    "ZeroShot",
    "__version__",
    "export",
    "exportable",
    "verify",
]

# These are imported on first use, since TensorFlow takes seconds to import. Any other name is one
# of the result classes in `client.results`.
_MODULES = {
    "Client": "client.api",
    "Entity": "client.entities",
    "Manifest": "format.manifest",
    "Piece": "client.streaming",
    "Report": "exporting.verification.verify",
    "Span": "client.chunks",
    "export": "exporting.export",
    "exportable": "exporting.keras_archive.exportable",
    "verify": "exporting.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tfexport' has no attribute {name!r}")
    return getattr(import_module(f"tfexport.{_MODULES.get(name, 'client.results')}"), name)
