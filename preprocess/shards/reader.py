"""Reads rows of a split from memory-mapped shards."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
from filelock import FileLock

from preprocess.common.errors import UserError
from preprocess.common.storage import Location, checksum
from preprocess.shards.columns import Array
from preprocess.shards.format import READING_THREADS, Shard, ShardManifest, damage_error, read_shard
from preprocess.shards.gather import Lists, Numbers, Runs, can_gather, column_of


class Split:
    """The shards of one split, indexed as if they were one table."""

    def __init__(self, tables: list[pa.Table]) -> None:
        self.tables = tables
        batches = [batch for table in tables for batch in table.to_batches() if len(batch)]
        self._starts = np.cumsum([0, *map(len, batches)])
        self._groups: list[_Group] = []
        self._group_of_batch = np.zeros((len(batches), 2), np.int64)  # and its index in the group
        numbers: dict[pa.Schema | int, int] = {}
        for i, batch in enumerate(batches):
            # Each shard has its own narrowest integer types. Batches are grouped by schema,
            # and one that `gather` cannot read gets a group of its own.
            kind = batch.schema if all(map(can_gather, batch.columns)) else i
            if (number := numbers.setdefault(kind, len(numbers))) == len(self._groups):
                self._groups.append(_Group())
            self._group_of_batch[i] = number, len(self._groups[number].batches)
            self._groups[number].batches.append(batch)

    @classmethod
    def open(cls, folder: Location, manifest: ShardManifest, name: str, cache: Location) -> Self:
        """Shards that are not on this machine are copied into `cache` first."""
        if not manifest.shards_of(name):
            raise UserError(f"{folder} has no split {name!r}, only {', '.join(manifest.rows)}")
        local = cache / manifest.fingerprint
        with ThreadPoolExecutor(READING_THREADS) as pool:
            return cls([*pool.map(lambda s: _mapped(folder, s, local), manifest.shards_of(name))])

    @classmethod
    def openers(
        cls, folder: Location, manifest: ShardManifest, cache: Location
    ) -> dict[str, Callable[[], Self]]:
        """For each split and table, what opens it."""
        names = {shard.split for shard in manifest.shards}
        return {name: partial(cls.open, folder, manifest, name, cache) for name in names}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def joined(self) -> pa.Table:
        """All rows. It copies only a column whose type differs between the shards."""
        return pa.concat_tables(self.tables, promote_options="permissive")

    def take(self, indices: Array) -> pa.Table:
        """Returns these rows, in ascending order of their indices."""
        parts = list(self._by_group(np.sort(indices)))
        tables = [group.take(rows) for group, _, rows in parts] or [self.tables[0][:0]]
        if len(tables) == 1:
            return tables[0]
        order = np.concatenate([positions for _, positions, _ in parts]).argsort()
        return pa.concat_tables(tables, promote_options="permissive").take(order)

    def entries(self, indices: Array) -> Array:
        """Counts each row's nodes and hyperedge members, which is what it costs a model."""
        sizes = np.zeros(len(indices), np.int32)
        for group, positions, rows in self._by_group(indices):
            if "members" in self.tables[0].column_names:  # The row is one hyperedge.
                sizes[positions] = group.lists("members").items_in(rows).length
                continue
            nodes, hyperedges = group.lists("nodes"), group.lists("hyperedges")
            assert isinstance(hyperedges.items, Lists)
            members = hyperedges.items.items_in(hyperedges.items_in(rows))
            sizes[positions] = nodes.items_in(rows).length + members.length
        return sizes

    def _by_group(self, indices: Array) -> Iterator[tuple["_Group", Array, Runs]]:
        """Yields each group that has some of these rows, their positions in `indices` and runs."""
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"rows {indices.min()} to {indices.max()} of a split of {len(self)}")
        indices = indices.astype(np.int64)
        batch = np.searchsorted(self._starts, indices, side="right") - 1
        group, index_in_group = self._group_of_batch[batch].T
        for number in np.flatnonzero(np.bincount(group)):
            positions = np.flatnonzero(group == number)
            rows = indices[positions] - self._starts[batch[positions]]
            runs = Runs(index_in_group[positions], rows, np.ones_like(rows))
            yield self._groups[number], positions, runs


class _Group:
    """Record batches that are gathered together. All must be added before the first read."""

    def __init__(self) -> None:
        self.batches: list[pa.RecordBatch] = []
        self._columns: dict[str, Numbers | Lists] = {}

    def take(self, rows: Runs) -> pa.Table:
        first = self.batches[0]
        if len(self.batches) == 1:
            return pa.Table.from_batches([first.take(rows.start)])
        columns = [self._column(name).take(rows) for name in first.schema.names]
        return pa.Table.from_arrays(columns, schema=first.schema)

    def lists(self, name: str) -> Lists:
        column = self._column(name)
        assert isinstance(column, Lists)
        return column

    def _column(self, name: str) -> Numbers | Lists:
        if name not in self._columns:
            self._columns[name] = column_of([batch[name] for batch in self.batches])
        return self._columns[name]


def _mapped(folder: Location, shard: Shard, cache: Location) -> pa.Table:
    return read_shard(_local_copy(folder, shard, cache))


def _local_copy(folder: Location, shard: Shard, cache: Location) -> Location:
    original = folder / shard.file
    damaged = damage_error(folder, [shard.file])
    if folder.is_local:
        if not original.has_checksum(shard.sha256):
            raise damaged
        return original
    copy = cache / f"{shard.sha256}.arrow"
    with FileLock(f"{copy.path}.lock"):  # The workers of a host share one download.
        if not copy.has_checksum(shard.sha256):
            if not original.is_file() or checksum(data := original.read()) != shard.sha256:
                raise damaged
            copy.write(data)
    return copy
