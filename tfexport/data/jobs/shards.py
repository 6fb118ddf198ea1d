"""Cuts a pass over a corpus into shards, the same way each time."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tfexport.data.readers.rows import Row

# A shard ends once its cells have this many bytes, so that long rows do not make a large one.
_MAX_BYTES = 2**23


@dataclass
class Shard:
    """These are consecutive rows of one source, whose records go into one file."""

    # This is the index of the source among the job's.
    source: int
    # This is the index of the shard's first row among the source's.
    first_row: int
    rows: list[Row] = field(default_factory=list)
    # This hash of the rows tells whether a corpus has changed. Receipts store it, so a job can
    # resume only as long as it is computed the same way.
    digest: str = ""

    @property
    def name(self) -> str:
        """Returns the name of the shard's file, without the extension."""
        return f"part-{self.source:05}-{self.first_row:012}"


def shards_of(rows: Iterable[tuple[int, Row]], max_rows: int) -> Iterator[Shard]:
    """Yields the shards of `rows`, which come with the index of their source. None spans two."""
    # No source has this index, so the first row starts a new shard.
    shard = Shard(source=-1, first_row=0)
    size = 0
    digest = hashlib.sha256()
    for source, row in rows:
        if source != shard.source or len(shard.rows) == max_rows or size >= _MAX_BYTES:
            if shard.rows:
                shard.digest = digest.hexdigest()
                yield shard
            first_row = shard.first_row + len(shard.rows) if source == shard.source else 0
            shard = Shard(source, first_row)
            size = 0
            digest = hashlib.sha256()
        shard.rows.append(row)
        for value in (*row.main.values(), row.others):
            data = (value if isinstance(value, str) else repr(value)).encode(errors="replace")
            digest.update(data)
            size += len(data)
    if shard.rows:
        shard.digest = digest.hexdigest()
        yield shard
