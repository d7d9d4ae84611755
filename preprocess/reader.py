"""Reads rows of a split from memory-mapped shards."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import pyarrow as pa
from filelock import FileLock

from preprocess.errors import UserError
from preprocess.graphs import Array
from preprocess.shards import READING_THREADS, Manifest, Shard, damage_error
from preprocess.storage import Location, checksum


class Split:
    """The tables of one split, numbered through as one."""

    def __init__(self, tables: list[pa.Table]) -> None:
        self.tables = tables
        self.starts = np.cumsum([0, *(len(table) for table in tables)])
        self._known_offsets: dict[int, list[Array]] = {}

    @classmethod
    def open(cls, folder: Location, manifest: Manifest, name: str, cache: Location) -> Self:
        """Shards that are not on this machine are copied into `cache` first."""
        if name not in manifest.rows:
            raise UserError(f"{folder} has no split {name!r}, only {', '.join(manifest.rows)}")
        local = cache / manifest.fingerprint
        with ThreadPoolExecutor(READING_THREADS) as pool:
            files = pool.map(lambda s: _local_copy(folder, s, local), manifest.shards_of(name))
            return cls([pa.ipc.open_file(pa.memory_map(file.path)).read_all() for file in files])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: Array) -> pa.Table:
        """These rows, in ascending order."""
        parts = [self.tables[i].take(rows) for i, rows in self._by_table(np.sort(indices))]
        # Each shard has its own narrowest integer types.
        return pa.concat_tables(parts or [self.tables[0][:0]], promote_options="permissive")

    def entries(self, ascending: Array) -> Array:
        """Each row's nodes and members of hyperedges, which is what it costs a model."""
        sizes = [np.zeros(0, np.int32)]
        for i, rows in self._by_table(ascending):
            nodes, hyperedges, members = self._offsets(i)
            before, after = (nodes[r] + members[hyperedges[r]] for r in (rows, rows + 1))
            sizes.append(after - before)
        return np.concatenate(sizes)

    def _by_table(self, ascending: Array) -> Iterator[tuple[int, Array]]:
        cuts = np.searchsorted(ascending, self.starts)
        for i in np.flatnonzero(np.diff(cuts)).tolist():
            yield i, ascending[cuts[i] : cuts[i + 1]] - self.starts[i]

    def _offsets(self, i: int) -> list[Array]:
        """Views of the mapped file, so they take no memory of their own."""
        if i not in self._known_offsets:
            (nodes,), (hyperedges,) = (self.tables[i][c].chunks for c in ("nodes", "hyperedges"))
            lists = nodes, hyperedges, hyperedges.values
            self._known_offsets[i] = [column.offsets.to_numpy() for column in lists]
        return self._known_offsets[i]


def _local_copy(folder: Location, shard: Shard, cache: Location) -> Location:
    original = folder / shard.file
    damaged = damage_error(folder, [shard.file])
    if folder.is_local:
        if not original.has_checksum(shard.sha256):
            raise damaged
        return original
    copy = cache / f"{shard.sha256}.arrow"
    with FileLock(f"{copy.path}.lock"):  # The workers of a node share one download.
        if not copy.has_checksum(shard.sha256):
            if not original.is_file() or checksum(data := original.read()) != shard.sha256:
                raise damaged
            copy.write(data)
    return copy
