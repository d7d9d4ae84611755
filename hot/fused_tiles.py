"""What the Triton kernel does with one tile: gather, scatter, and φ in both directions.

`fixed` is a `hot.fused.Fixed`. A row of -1 is padding: it reads as zero and is never written.

Shape letters: S rows of a tile, C channels of a head with padding, F features of a block.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor as Tile


class View(NamedTuple):
    """One head's columns of a table."""

    first_row: Tile  # [1, C] pointers
    row_stride: Tile
    is_column: Tile  # [1, C] false for padding


class Slice(NamedTuple):
    """`index[start:stop]`"""

    rows: Tile  # a pointer to the index
    start: Tile
    stop: Tile


class Block(NamedTuple):
    """Consecutive features."""

    omega: Tile  # [F, C]
    floor: Tile  # [1, F]; zero for padding


@triton.jit
def head_view(table: tl.tuple, head: Tile, width: tl.constexpr, padded: tl.constexpr) -> View:
    pointer, row_stride, head_stride = table
    columns = tl.arange(0, padded)[None, :]
    return View(pointer + head.to(tl.int64) * head_stride + columns, row_stride, columns < width)


@triton.jit
def tile_rows(part: Slice, start: Tile, fixed: tl.constexpr) -> Tile:
    """[S] the rows from `start` on."""
    places = start + tl.arange(0, fixed.tile)
    return tl.load(part.rows + places, places < part.stop, other=-1)


@triton.jit
def load(view: View, rows: Tile) -> Tile:
    """[S] -> [S, C] in fp32."""
    pointers = view.first_row + rows[:, None] * view.row_stride
    return tl.load(pointers, (rows[:, None] >= 0) & view.is_column, other=0.0).to(tl.float32)


@triton.jit
def store(view: View, rows: Tile, tile: Tile, is_shared: tl.constexpr = False) -> None:
    """Adds to shared rows, since other programs write them too."""
    pointers = view.first_row + rows[:, None] * view.row_stride
    is_real = (rows[:, None] >= 0) & view.is_column
    if is_shared:
        tl.atomic_add(pointers, tile, is_real, sem="relaxed")
    else:
        tl.store(pointers, tile, is_real)


@triton.jit
def earlier(view: View, rows: Tile, first: Tile) -> Tile:
    """[S, C] what the blocks of features before `first` have left in these rows."""
    tile = load(view, tl.where(first > 0, rows, -1))
    tl.debug_barrier()  # Another thread may be the one to overwrite what this one reads.
    return tile


@triton.jit
def dot(left: Tile, right: Tile, fixed: tl.constexpr) -> Tile:
    return tl.dot(left, right, input_precision=fixed.precision)


@triton.jit
def reciprocal(weight: Tile) -> Tile:
    """Zero for a query with no member."""
    return tl.where(weight == 0, 0.0, 1 / tl.where(weight == 0, 1.0, weight))


@triton.jit
def feature_block(projection: View, first: Tile, fixed: tl.constexpr) -> Block:
    rows = first + tl.arange(0, fixed.block)
    is_real = rows < fixed.features
    floor = tl.where(is_real, fixed.floor, 0.0)
    return Block(load(projection, tl.where(is_real, rows, -1)), floor[None, :])


@triton.jit
def phi(vectors: Tile, block: Block, fixed: tl.constexpr) -> Tile:
    """[S, C] -> [S, F]"""
    projected = dot(vectors, tl.trans(block.omega), fixed)
    return tl.where(projected < 0, 0.0, projected) + block.floor  # `maximum` would drop a NaN.


@triton.jit
def through_phi(gradient: Tile, features: Tile, block: Block, fixed: tl.constexpr) -> Tile:
    """From the gradient of φ's result [S, F] to that of its argument [S, C]."""
    return dot(tl.where(features > block.floor, gradient, 0.0), block.omega, fixed)
