"""Reads rows of a split from memory-mapped shards."""

from typing import Self

import numpy as np
import pyarrow as pa
from filelock import FileLock

from preprocess.errors import UserError
from preprocess.graphs import Array
from preprocess.shards import Manifest, Shard
from preprocess.storage import Location, checksum


class Split:
    """The tables of one split, numbered through as one."""

    def __init__(self, tables: list[pa.Table]) -> None:
        self.tables = tables
        self.starts = np.cumsum([0, *(len(table) for table in tables)])

    @classmethod
    def open(cls, folder: Location, manifest: Manifest, name: str, cache: Location) -> Self:
        """Shards that are not on this machine are copied into `cache` first."""
        if name not in manifest.rows:
            raise UserError(f"{folder} has no split {name!r}, only {', '.join(manifest.rows)}")
        local = cache / manifest.fingerprint
        files = (_local_copy(folder, shard, local) for shard in manifest.shards_of(name))
        return cls([pa.ipc.open_file(pa.memory_map(file.path)).read_all() for file in files])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: Array) -> pa.Table:
        """These rows, in ascending order."""
        indices = np.sort(indices)
        cuts = np.searchsorted(indices, self.starts)
        parts = [
            self.tables[i].take(indices[cuts[i] : cuts[i + 1]] - self.starts[i])
            for i in np.flatnonzero(np.diff(cuts))
        ]
        # Each shard has its own narrowest integer types.
        return pa.concat_tables(parts or [self.tables[0][:0]], promote_options="permissive")


def _local_copy(folder: Location, shard: Shard, cache: Location) -> Location:
    original = folder / shard.file
    damaged = UserError(f"{original} is missing or damaged; `hot preprocess` mends it")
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
