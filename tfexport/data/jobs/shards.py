"""Cuts a pass over a corpus into shards, the same way each time."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tfexport.data.readers.rows import Row

# So that long rows do not make a large shard.
_MOST_BYTES = 2**23


@dataclass
class Shard:
    # The index of its source, and the place of its first row there.
    source: int
    first: int
    rows: list[Row] = field(default_factory=list)
    # Of its rows, to tell whether a corpus has changed.
    digest: str = ""

    @property
    def name(self) -> str:
        return f"part-{self.source:05}-{self.first:012}"


def shards_of(rows: Iterable[tuple[int, Row]], most_rows: int) -> Iterator[Shard]:
    """`rows` come with the index of their source. No shard spans two."""
    shard, size, digest = Shard(-1, 0), 0, hashlib.sha256()
    for source, row in rows:
        if source != shard.source or len(shard.rows) == most_rows or size >= _MOST_BYTES:
            if shard.rows:
                shard.digest = digest.hexdigest()
                yield shard
            first = shard.first + len(shard.rows) if source == shard.source else 0
            shard, size, digest = Shard(source, first), 0, hashlib.sha256()
        shard.rows.append(row)
        for value in (*row.main.values(), row.others):
            data = (value if isinstance(value, str) else repr(value)).encode(errors="replace")
            digest.update(data)
            size += len(data)
    if shard.rows:
        shard.digest = digest.hexdigest()
        yield shard
