"""Takes rows from many record batches at once, at a cost that does not depend on their number.

Arrow's `take` either concatenates the batches first or must be called for each, which more than
halves the loader's rate at 100 shards and 8 workers. All batches lie in this process's address
space, so one NumPy gather by address reaches them all, and copies only the rows that are taken.

Shape letters: R runs, I items in all the runs.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from preprocess.shards.columns import Array, offsets_of


@dataclass(frozen=True)
class Runs:
    """Runs of consecutive items. The caller makes sure that each lies inside its batch."""

    batch: Array  # [R]
    start: Array  # [R]
    length: Array  # [R]


class Buffers:
    """An array of items from each batch, all of one type."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays, self._item = arrays, arrays[0].dtype
        addresses = np.array([array.ctypes.data for array in arrays], np.int64)
        lowest = int(addresses.min())
        self._starts = addresses - lowest
        span = int((self._starts + [array.nbytes for array in arrays]).max())
        # The gaps between the arrays may be unmapped: never copy this buffer or read all of it.
        self._memory = pa.foreign_buffer(lowest, span, arrays)

    def at(self, batch: Array, position: Array) -> Array:
        if self._item.kind != "V":
            return self.items[self.firsts[batch] + position]
        # Vectors are not aligned to their whole size.
        return _blocks(self._memory, self._item.itemsize)[self._addresses(batch, position)]

    @cached_property
    def items(self) -> Array:
        """The memory as one array, for numbers. Read it only at `firsts` plus a position."""
        return np.frombuffer(self._memory, self._item)

    @cached_property
    def firsts(self) -> Array:
        """Where each batch starts in `items`."""
        firsts, offsets = np.divmod(self._starts, self._item.itemsize)
        assert not offsets.any(), "Arrow aligns its buffers"
        return firsts

    def over(self, runs: Runs) -> Array:
        """[I] Copies each run as two overlapping blocks of 2^k bytes, in one gather for each k."""
        sources = self._addresses(runs.batch, runs.start)
        sizes = runs.length * np.int64(self._item.itemsize)
        targets, items = sizes.cumsum() - sizes, np.empty(sizes.sum(), np.uint8)
        digits = np.frexp(sizes)[1]  # in binary; an empty run has none
        for power in np.flatnonzero(np.bincount(digits)[1:]).tolist():
            chosen, block = np.flatnonzero(digits == power + 1), 2**power
            read, write = _blocks(self._memory, block), _blocks(items, block)
            source, target, rest = sources[chosen], targets[chosen], sizes[chosen] - block
            write[target] = read[source]
            write[target + rest] = read[source + rest]
        return items.view(self._item)

    def _addresses(self, batch: Array, position: Array) -> Array:
        return self._starts[batch] + position * np.int64(self._item.itemsize)

    def __reduce__(self) -> tuple[type, tuple[list[Array]]]:
        """Recomputes the addresses, which differ after unpickling."""
        return Buffers, (self._arrays,)


class Numbers:
    """A column of numbers, or of vectors of numbers."""

    def __init__(self, arrays: list[pa.Array]) -> None:
        self._type = arrays[0].type
        self._is_vector = pa.types.is_fixed_size_list(self._type)
        flat = [(array.flatten() if self._is_vector else array).to_numpy() for array in arrays]
        self._number = flat[0].dtype
        item = f"V{self._number.itemsize * self._type.list_size}" if self._is_vector else None
        self._values = Buffers([numbers.view(item or self._number) for numbers in flat])

    def take(self, runs: Runs) -> pa.Array:
        numbers = pa.array(self._values.over(runs).view(self._number))
        if self._is_vector:
            return pa.FixedSizeListArray.from_arrays(numbers, type=self._type)
        return numbers


class Lists:
    """A column of lists, or of text, which is a list of bytes."""

    def __init__(self, arrays: list[pa.Array]) -> None:
        self._type = arrays[0].type
        self._is_text = pa.types.is_string(self._type)
        self._offsets = Buffers([list_offsets(array) for array in arrays])
        self.items = column_of([_bytes(a) if self._is_text else a.values for a in arrays])

    def items_in(self, runs: Runs) -> Runs:
        ends = (runs.start, runs.start + runs.length)
        start, stop = (self._offsets.at(runs.batch, end) for end in ends)
        return Runs(runs.batch, start, stop - start)

    def take(self, runs: Runs) -> pa.Array:
        starts = self._offsets.over(runs)
        stops = self._offsets.over(Runs(runs.batch, runs.start + 1, runs.length))
        offsets, items = offsets_of(stops - starts), self.items.take(self.items_in(runs))
        if self._is_text:
            text = items.buffers()[1]
            return pa.StringArray.from_buffers(len(starts), pa.py_buffer(offsets), text)
        return pa.ListArray.from_arrays(offsets, items, type=self._type)


def column_of(arrays: list[pa.Array]) -> Numbers | Lists:
    """Takes one array from each batch. They have the same type, and `can_gather` accepts each."""
    has_offsets = pa.types.is_list(arrays[0].type) or pa.types.is_string(arrays[0].type)
    return Lists(arrays) if has_offsets else Numbers(arrays)


def can_gather(array: pa.Array) -> bool:
    """Numbers, vectors of numbers, text, and lists of any of these, with no null."""
    if array.null_count:
        return False
    if pa.types.is_list(array.type):
        return can_gather(array.values)
    if pa.types.is_fixed_size_list(array.type):
        return array.type.list_size > 0 and _holds_numbers(array.values)
    return pa.types.is_string(array.type) or _holds_numbers(array)


def _blocks(memory: pa.Buffer | Array, size: int) -> Array:
    """A view in which a block of `size` bytes starts at every byte."""
    return np.ndarray(max(0, len(memory) - size + 1), f"V{size}", memory, strides=1)


def _holds_numbers(array: pa.Array) -> bool:
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    return is_number and not array.null_count


def list_offsets(array: pa.Array) -> Array:
    if not len(array):  # Arrow may leave out the one offset of an empty array.
        return np.zeros(1, np.int32)
    return np.frombuffer(array.buffers()[1], np.int32)[array.offset :][: len(array) + 1]


def _bytes(text: pa.Array) -> pa.Array:
    return pa.array(np.frombuffer(text.buffers()[2] or b"", np.uint8))
