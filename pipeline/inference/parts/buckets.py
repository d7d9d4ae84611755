"""Brings together the rows of each set or graph, which Spark scatters over its part files.

A spill holds some pieces' rows, sorted by bucket: offsets, and then an Arrow stream for each
bucket. So a bucket takes two short reads of each spill, and no worker holds the whole table.
"""

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from pipeline.inference.parts.pieces import FILE, ROW, Piece
from preprocess.common.storage import Location
from preprocess.shards.columns import Array, cut_by_cost

SPILL_BYTES, ORIGIN_BYTES = 2**27, 128  # The latter is about what a row's file and number add.
READS_AT_ONCE = 8
_OFFSET = np.dtype("<i8")


def cut_into_spills(pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
    sizes = np.array([p.size + ORIGIN_BYTES * (p.stop - p.start) for p in pieces], np.int64)
    return (pieces[start:stop] for start, stop in cut_by_cost(sizes, SPILL_BYTES) if stop > start)


def buckets_of(keys: Sequence[str], count: int) -> Array:
    """Python's own hash differs from one process to the next."""
    return np.fromiter(map(zlib.crc32, map(str.encode, keys)), np.int64, len(keys)) % count


def write_spill(file: Location, rows: pa.Table, buckets: Array, count: int) -> None:
    """Each bucket's rows keep their order."""
    rows, order = rows.combine_chunks(), buckets.argsort(kind="stable")
    parts = np.split(order, np.bincount(buckets, minlength=count).cumsum()[:-1])
    streams = [_encoded(rows.take(part)) if len(part) else b"" for part in parts]
    offsets = np.cumsum([_OFFSET.itemsize * (count + 1), *map(len, streams)], dtype=_OFFSET)
    file.write(b"".join([offsets.tobytes(), *streams]))


def read_bucket(spills: Sequence[Location], bucket: int) -> pa.Table | None:
    """In the order of the input. None if it has no row."""
    with ThreadPoolExecutor(READS_AT_ONCE) as threads:
        found = [t for t in threads.map(partial(_read, bucket=bucket), spills) if t is not None]
    return pa.concat_tables(found) if found else None


def origin_of(rows: pa.Table, index: int) -> str:
    return f"{rows[FILE][index]}, row {rows[ROW][index]}"


def _encoded(rows: pa.Table) -> bytes:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def _read(spill: Location, bucket: int) -> pa.Table | None:
    with spill.open() as file:
        file.seek(_OFFSET.itemsize * bucket)
        start, stop = np.frombuffer(file.read(2 * _OFFSET.itemsize), _OFFSET).tolist()
        if start == stop:
            return None
        file.seek(start)
        return pa.ipc.open_stream(file.read(stop - start)).read_all()
