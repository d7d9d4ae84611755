"""Random access to a column of many mapped shards, at a cost that does not depend on its length.

Shape letters: R rows that are asked for, I items.
"""

from functools import cached_property

import numpy as np
import pyarrow as pa

from preprocess.shards.columns import Array, column_matrix, positions_in_runs
from preprocess.shards.gather import Buffers, list_offsets


class _Rows:
    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        self._chunks = [chunk for chunk in chunks if len(chunk)] or [pa.array([], column.type)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        """The chunk of each row, and its place there. The gather would read any address."""
        if rows.size and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"rows {rows.min()} to {rows.max()} of a column of {len(self)}")
        chunks = self._starts.searchsorted(rows, "right") - 1
        return chunks, rows - self._starts[chunks]


class Values(_Rows):
    """A column of numbers, or of vectors of numbers."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        super().__init__(column)
        is_vector = pa.types.is_fixed_size_list(column.type)
        read = column_matrix if is_vector else pa.Array.to_numpy
        self._arrays = [*map(read, self._chunks)]
        self._row = np.dtype((self._arrays[0].dtype, self._arrays[0].shape[1:]))
        self._values = Buffers(
            [each.ravel().view(f"V{self._row.itemsize}") for each in self._arrays]
        )

    def __getitem__(self, rows: Array) -> Array:
        values = self._values.at(*self._locate(rows)).view(self._row.base)
        return values.reshape(rows.shape + self._row.shape)

    def find(self, values: Array) -> Array:
        """For a sorted column without repeats, the row of each value, or -1."""
        found, order = np.full(len(values), -1), values.argsort()
        stops = values[order].searchsorted(self._lasts, "right")
        counts = np.diff(stops, prepend=0)
        for chunk in np.flatnonzero(counts):
            array, part = self._arrays[chunk], order[stops[chunk] - counts[chunk] : stops[chunk]]
            places = array.searchsorted(values[part])
            found[part] = np.where(array[places] == values[part], self._starts[chunk] + places, -1)
        return found

    @cached_property
    def _lasts(self) -> Array:
        return np.concatenate([array[-1:] for array in self._arrays])


class Csr(_Rows):
    """A column of lists of integers: the compressed sparse rows of a matrix."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        super().__init__(column)
        self._offsets = Buffers([list_offsets(chunk) for chunk in self._chunks])
        self._items = Buffers([chunk.values.to_numpy() for chunk in self._chunks])

    def sizes(self, rows: Array) -> Array:
        """[R]"""
        chunks, places = self._locate(rows)
        stops = self._offsets.at(chunks, places + 1).astype(np.int64)
        return stops - self._offsets.at(chunks, places)

    def items(self, rows: Array, places: Array, counts: Array | int = 1) -> Array:
        """[I] The items at these `places` [I], of which each of the rows has `counts` [R] in turn.
        The caller makes sure that each place lies inside its row."""
        chunks, within = self._locate(rows)
        starts = self._items.firsts[chunks] + self._offsets.at(chunks, within)
        return self._items.items[starts.repeat(counts) + places].astype(np.int64)

    def whole(self, rows: Array) -> tuple[Array, Array]:
        """All items [I] of these rows, and their sizes [R]."""
        sizes = self.sizes(rows)
        return self.items(rows, positions_in_runs(sizes), sizes), sizes
