"""Decides how each group is weighed, and builds the indices.

A small group goes pair by pair. A large one is summarised in kernel attention, and is a padded
dense block in softmax attention.

Shape letters: G groups, P pairs, T tiles, S rows of a tile, B blocks of one shape, Q and V a
block's queries and members.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hot.classes import GRAPH, EquivalenceClass
from hot.groups import Groups, Runs
from hot.structure import Structure
from hot.tuples import expand, pick, ranges

# A group goes pair by pair while it has at most this many pairs for each of its queries and
# members, as an atom's bonds do. So the pairs are linear in the entries.
PAIRS_PER_ROW = 3
TILE_ROWS, LONG_TILE_ROWS = 16, 64
MAX_SOFTMAX_WEIGHTS = 2**30  # A layer keeps 4 bytes for each, until the backward pass.


class Pairs(NamedTuple):
    query: Tensor  # [P] rows, ascending
    key: Tensor  # [P]
    member: Tensor  # [P]


class Tiles(NamedTuple):
    """Rows cut into runs of one group each, so that sums over them are batched matrix products."""

    rows: Tensor  # [T, S]; a group's last tile is filled up with other rows
    is_real: Tensor  # [T, S] false for those
    group: Tensor  # [T] counted among the chosen groups


class Summaries(NamedTuple):
    num_groups: int
    queries: Tiles
    members: Tiles
    keys: Tensor  # [T, S] key row of each member


class KernelPlan(NamedTuple):
    pairs: Pairs | None
    summaries: Summaries | None


class FusedPlan(NamedTuple):
    queries: Runs
    members: Runs
    keys: Tensor  # the key row of each of `members.rows`


class Block(NamedTuple):
    queries: Tensor  # [B, Q] rows
    is_real: Tensor  # [B, Q] false for padding, and for a query with no member
    members: Tensor  # [B, V] rows
    keys: Tensor  # [B, V] rows
    mask: Tensor  # [B, Q, V] whether the query attends to the member


class SoftmaxPlan(NamedTuple):
    pairs: Pairs
    blocks: list[Block]


Plan = KernelPlan | FusedPlan | SoftmaxPlan


def class_plan(
    c: EquivalenceClass, structure: Structure, kernel: bool = True, fused: bool = False
) -> Plan:
    """Built once for a batch."""
    build = (plan_fused if fused else plan_kernel) if kernel else plan_softmax
    return structure.once(("plan", c, kernel, fused), lambda: build(Groups(c, kernel, structure)))


def plan_fused(groups: Groups) -> FusedPlan:
    members = groups.members()
    return FusedPlan(groups.queries(), members, groups.keys_of(members.rows))


def plan_kernel(groups: Groups) -> KernelPlan:
    if not groups.of.in_slots:  # A group is a whole graph.
        return KernelPlan(None, _summaries(groups, None))
    if groups.structure.is_bucketed:  # Hubs would make the shapes differ from batch to batch.
        return KernelPlan(_bucketed(_pairs(groups, None), groups), None)
    is_large = _large_groups(groups)
    summaries = None if is_large is None else _summaries(groups, is_large)
    return KernelPlan(_pairs(groups, is_large), summaries)


def plan_softmax(groups: Groups) -> SoftmaxPlan:
    if groups.of.out_arity == GRAPH:  # One query for each group, which excludes no member.
        members = torch.arange(groups.structure.size(groups.of.in_arity), device=_device(groups))
        return SoftmaxPlan(
            Pairs(groups.structure.graph_of[groups.of.in_arity], members, members), []
        )
    is_large = _large_groups(groups)
    blocks = [] if is_large is None else _blocks(groups, is_large)
    pairs = _pairs(groups, is_large)
    keep = ~groups.is_excluded(pairs.query, pairs.member)
    return SoftmaxPlan(Pairs(*(rows[keep] for rows in pairs)), blocks)


def _device(groups: Groups) -> torch.device:
    return groups.of_query.device


def _large_groups(groups: Groups) -> Tensor | None:
    """[G], or None if no group is large."""
    members = groups.members().ptr.diff()
    queries = groups.of_query.bincount(minlength=groups.count)
    is_large = queries * members > PAIRS_PER_ROW * (queries + members)
    return is_large if is_large.any() else None


def _pairs(groups: Groups, is_left_out: Tensor | None) -> Pairs:
    """Each query with each member of its group."""
    rows, ptr = groups.members()
    sizes = ptr.diff() if is_left_out is None else ptr.diff() * ~is_left_out
    query, place = ranges(*(pick(t, groups.of_query) for t in (ptr, sizes)))
    member = pick(rows, place)
    return Pairs(query, groups.keys_of(member), member)


def _bucketed(pairs: Pairs, groups: Groups) -> Pairs:
    """Rounds the pairs up with copies of the last, which lies in the graph that is padding."""
    missing = -len(pairs.query) % (len(groups.of_query) // 2 + 1)
    return Pairs(*(torch.cat([rows, rows[-1:].expand(missing)]) for rows in pairs))


def _summaries(groups: Groups, is_chosen: Tensor | None) -> Summaries:
    """Of the chosen groups, or of all."""
    structure = groups.structure

    def tiles(side: Hashable, runs: Runs) -> Tiles:
        if is_chosen is not None:
            return _tiles(runs, is_chosen, _tile_length(runs.ptr.diff()[is_chosen]))
        return structure.once(("tiles", side), lambda: _all_tiles(runs, structure.is_bucketed))

    members = tiles(groups.member_side, groups.members())
    return Summaries(
        groups.count if is_chosen is None else int(is_chosen.sum()),
        tiles(groups.query_side, groups.queries()),
        members,
        groups.keys_of(members.rows),
    )


def _all_tiles(runs: Runs, is_bucketed: bool) -> Tiles:
    sizes = runs.ptr.diff()
    tiles = _tiles(runs, slice(None), length := _tile_length(sizes))
    if not is_bucketed:
        return tiles
    missing = len(runs.rows) // length + len(sizes) - len(tiles.group)  # No batch needs more.
    return Tiles(*(F.pad(part, (0, 0) * (part.ndim - 1) + (0, missing)) for part in tiles))


def _tile_length(sizes: Tensor) -> int:
    """Each tile has a copy of the summary, so long tiles pay where they add little padding."""
    return LONG_TILE_ROWS if sizes.sum() > 4 * LONG_TILE_ROWS * len(sizes) else TILE_ROWS


def _tiles(runs: Runs, chosen: Tensor | slice, length: int) -> Tiles:
    starts, ends = runs.ptr[:-1][chosen], runs.ptr[1:][chosen]
    group, tile = expand((ends - starts + length - 1) // length)
    place = (pick(starts, group) + tile * length)[:, None] + torch.arange(
        length, device=tile.device
    )
    last = pick(ends - 1, group)[:, None]
    # Filling up from the same group keeps a graph's infinities out of its batch mates.
    return Tiles(pick(runs.rows, place.minimum(last)), place <= last, group)


def _blocks(groups: Groups, is_large: Tensor) -> list[Block]:
    # Groups whose sides agree within a factor of two are padded to one shape.
    sides = groups.queries(), groups.members()
    height, width = (runs.ptr.diff().clamp_min(1).float().log2().ceil() for runs in sides)
    shape = (64 * height + width).where(is_large, -1)
    tiles = [
        [_tiles(runs, chosen, int(runs.ptr.diff()[chosen].max())) for runs in sides]
        for chosen in (shape == value for value in shape[is_large].unique())
    ]
    count = sum(query.rows.numel() * member.rows.shape[1] for query, member in tiles)
    if count > MAX_SOFTMAX_WEIGHTS:
        raise ValueError(
            f"softmax attention on this batch needs {count:,} weights a head in one class, and the "
            f"limit is {MAX_SOFTMAX_WEIGHTS:,}; use smaller batches or kernel attention"
        )
    blocks = []
    for query, member in tiles:
        mask = groups.is_excluded(query.rows[:, :, None], member.rows[:, None]).logical_not_()
        has_member = mask.logical_and_(member.is_real[:, None]).any(-1)
        mask[:, :, 0] |= ~has_member  # Softmax over nothing is NaN on some back ends.
        keys = groups.keys_of(member.rows)
        blocks.append(Block(query.rows, query.is_real & has_member, member.rows, keys, mask))
    return blocks
