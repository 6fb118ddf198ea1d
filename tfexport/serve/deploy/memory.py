"""How much memory a pod needs, so that no request within an export's limits passes it."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tfexport.format.manifest import Manifest, has_manifest
from tfexport.format.manifest_sections import RowMemory
from tfexport.progress import log

_GIB = 2**30
# The server itself, each version's graph and tables, and two of the largest requests at once.
_SERVER_BYTES, _GRAPH_BYTES, _REQUESTS_BYTES = _GIB // 2, _GIB // 2, 2 * _GIB


class PodMemory(NamedTuple):
    """These are Kubernetes's request and limit, in MiB."""

    request: int
    limit: int


def pod_memory(folders: Iterable[Path]) -> PodMemory:
    usual, extra = _SERVER_BYTES, _REQUESTS_BYTES
    for folder in folders:
        weights = sum(file.stat().st_size for file in folder.glob("variables/*"))
        usual += _GRAPH_BYTES + weights
        if has_manifest(folder):
            generating, long_row = _working_bytes(folder, Manifest.read(folder))
            usual, extra = usual + generating, extra + long_row
    return PodMemory(_mebibytes(usual), _mebibytes(usual + extra))


def _working_bytes(folder: Path, manifest: Manifest) -> tuple[int, int]:
    """Returns what generation takes, and what a long row of another signature takes beside it."""
    row = manifest.full_row or RowMemory(0, 0, 0)
    long_row = row.cache_bytes + row.activation_bytes
    if not manifest.model:
        return 0, long_row
    if not manifest.full_row:
        log.warning(
            "%s does not say what a full row takes, so a long prompt may pass the pod's memory. "
            "Export it again.",
            folder,
        )
    # The cache is in memory twice while rows join or leave.
    cache = max(_GIB, manifest.model.parameters, row.cache_bytes)
    return 2 * cache + row.activation_bytes, long_row


def _mebibytes(size: int) -> int:
    return 256 * math.ceil(size / 2**28)
