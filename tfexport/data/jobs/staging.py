"""Stores a shard's rows for a cluster's workers, as MessagePack, which runs no code when read."""

from typing import Any

import msgpack
import pyarrow as pa

from tfexport.data.jobs.shards import Shard
from tfexport.data.readers.rows import Row

# These are the codes of extension types, for the values that MessagePack has no type for.
_TUPLE, _LONG_INTEGER, _ARROW_VALUE = range(3)


def pack_shard(shard: Shard) -> bytes:
    """Returns the shard as MessagePack."""
    return _pack([shard.source, shard.first_row, shard.digest, [list(row) for row in shard.rows]])


def unpack_shard(data: bytes) -> Shard:
    """Returns the shard that `pack_shard` made these bytes from."""
    source, first_row, digest, rows = _unpack(data)
    return Shard(source, first_row, [Row(*row) for row in rows], digest)


def _pack(value: Any) -> bytes:
    # A row whose text has a lone surrogate must reach the worker, to become an error there.
    return msgpack.packb(
        value, default=_to_extension, strict_types=True, unicode_errors="surrogatepass"
    )


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(
        data, ext_hook=_from_extension, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _to_extension(value: Any) -> msgpack.ExtType:
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if isinstance(value, int):
        return msgpack.ExtType(_LONG_INTEGER, str(value).encode())
    # A date, a decimal or the like can only have come from Arrow.
    table = pa.table({"": [value]})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return msgpack.ExtType(_ARROW_VALUE, sink.getvalue().to_pybytes())


def _from_extension(code: int, data: bytes) -> Any:
    if code == _TUPLE:
        return tuple(_unpack(data))
    if code == _LONG_INTEGER:
        return int(data)
    return pa.ipc.open_stream(data).read_all()[0][0].as_py()
