"""Estimates a pod's memory, so that no request within an export's limits passes it."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tfexport.format.generation_options import MAX_BEAMS_AT_ONCE
from tfexport.format.manifest import Manifest, has_manifest
from tfexport.format.manifest_sections import RowMemory
from tfexport.progress import log

_MIB = 2**20
_GIB = 2**30
# The server takes this much with no model loaded.
_SERVER_BYTES = _GIB // 2
# Each version's graph and tables take this much, beside its weights.
_GRAPH_BYTES = _GIB // 2
# Two of the largest requests take this much at once.
_REQUESTS_BYTES = 2 * _GIB
# A pod's memory is rounded up to a multiple of this.
_ROUNDING_MIB = 256


class PodMemory(NamedTuple):
    """These are Kubernetes's request and limit, in MiB."""

    request: int
    limit: int


def pod_memory(folders: Iterable[Path]) -> PodMemory:
    """Returns the memory of a pod that serves all these version folders at once."""
    steady_bytes = _SERVER_BYTES
    burst_bytes = _REQUESTS_BYTES
    for folder in folders:
        weight_bytes = sum(file.stat().st_size for file in folder.glob("variables/*"))
        steady_bytes += _GRAPH_BYTES + weight_bytes
        if has_manifest(folder):
            manifest = Manifest.read(folder)
            generation_bytes, long_row_bytes = _working_bytes(folder, manifest)
            steady_bytes += manifest.widened_bytes + generation_bytes
            burst_bytes += long_row_bytes
    return PodMemory(_mebibytes(steady_bytes), _mebibytes(steady_bytes + burst_bytes))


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
    # Beam search runs beside the other rows, with a cache of its own.
    beam_cache = 0
    if manifest.model.max_beams > 1:
        beam_cache = min(max(_GIB, manifest.model.parameters), MAX_BEAMS_AT_ONCE * row.cache_bytes)
    return 2 * cache + row.activation_bytes, long_row + beam_cache


def _mebibytes(size: int) -> int:
    return _ROUNDING_MIB * math.ceil(size / (_ROUNDING_MIB * _MIB))
