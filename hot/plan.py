"""Decides how each group is weighed, and builds the indices.

A small group goes pair by pair. A large one is summarised in kernel attention, and is a padded
dense block in softmax attention.

Shape letters: P pairs, T tiles, S rows of a tile, B blocks of one shape, Q and V a block's queries
and members.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hot.structure import Structure
from hot.tuples import expand, starts
from hot.wiring import Groups, Wiring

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

    rows: Tensor  # [T, S]; a group's last tile repeats its last row
    is_real: Tensor  # [T, S] false for those repeats
    group: Tensor  # [T]


class Summaries(NamedTuple):
    num_groups: int
    queries: Tiles
    members: Tiles
    keys: Tensor  # [T, S] key row of each member


class KernelPlan(NamedTuple):
    pairs: Pairs
    summaries: Summaries


class Blocks(NamedTuple):
    """Blocks of all shapes, end to end."""

    masks: list[Tensor]  # each [B, Q, V]: whether the query attends to the member
    queries: Tensor  # [Σ B Q] rows
    is_real: Tensor  # [Σ B Q] false for padding, and for a query with no member
    members: Tensor  # [Σ B V] rows
    keys: Tensor  # [Σ B V] rows


class SoftmaxPlan(NamedTuple):
    pairs: Pairs
    blocks: Blocks | None


def plan_softmax(wiring: Wiring, structure: Structure) -> SoftmaxPlan:
    groups, is_excluded = wiring.groups(structure), wiring.exclusion(structure)
    queries, members, is_large = _sizes(groups)
    blocks = _blocks(groups, queries, members, is_large, is_excluded) if is_large.any() else None
    pairs = _pairs(groups, members * ~is_large)
    keep = ~is_excluded(pairs.query, pairs.member)
    return SoftmaxPlan(Pairs(*(rows[keep] for rows in pairs)), blocks)


def plan_kernel(wiring: Wiring, structure: Structure) -> KernelPlan:
    groups = wiring.groups(structure)
    queries, members, is_large = _sizes(groups)
    member_tiles = _tiles(groups.of_member, is_large, members, _tile_length)
    summaries = Summaries(
        int(is_large.sum()),
        _tiles(groups.of_query, is_large, queries, _tile_length),
        member_tiles,
        groups.key_of_member[member_tiles.rows],
    )
    return KernelPlan(_pairs(groups, members * ~is_large), summaries)


def _sizes(groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's number of queries, its number of members, and whether that is large."""
    queries = groups.of_query.bincount(minlength=groups.total)
    members = groups.of_member.bincount(minlength=groups.total)
    return queries, members, queries * members > PAIRS_PER_ROW * (queries + members)


def _blocks(
    groups: Groups,
    queries: Tensor,
    members: Tensor,
    is_large: Tensor,
    is_excluded: Callable[[Tensor, Tensor], Tensor],
) -> Blocks:
    # Groups whose sides agree within a factor of two are padded to one shape.
    height, width = (sizes.clamp_min(1).float().log2().ceil() for sizes in (queries, members))
    shape = (64 * height + width).where(is_large, -1)
    choices = [shape == value for value in shape[is_large].unique()]
    tiles = [
        (
            _tiles(groups.of_query, chosen, queries, _longest),
            _tiles(groups.of_member, chosen, members, _longest),
        )
        for chosen in choices
    ]
    count = sum(query.rows.numel() * member.rows.shape[1] for query, member in tiles)
    if count > MAX_SOFTMAX_WEIGHTS:
        raise ValueError(
            f"softmax attention on this batch needs {count:,} weights a head, and the limit is "
            f"{MAX_SOFTMAX_WEIGHTS:,}; use smaller batches or kernel attention"
        )
    masks, is_real = [], []
    for query, member in tiles:
        mask = is_excluded(query.rows[:, :, None], member.rows[:, None]).logical_not_()
        has_member = mask.logical_and_(member.is_real[:, None]).any(-1)
        mask[:, :, 0] |= ~has_member  # Softmax over nothing is NaN on some back ends.
        masks.append(mask)
        is_real.append((query.is_real & has_member).flatten())
    query_rows = torch.cat([query.rows.flatten() for query, _ in tiles])
    rows = torch.cat([member.rows.flatten() for _, member in tiles])
    return Blocks(masks, query_rows, torch.cat(is_real), rows, groups.key_of_member[rows])


def _pairs(groups: Groups, sizes: Tensor) -> Pairs:
    """Each query with each member of its group. A group whose size is given as 0 is left out."""
    members = _sorted_rows(groups.of_member, sizes > 0)
    query, place = expand(sizes[groups.of_query])
    member = members[starts(sizes)[groups.of_query][query] + place]
    return Pairs(query, groups.key_of_member[member], member)


def _tile_length(sizes: Tensor) -> int:
    """Each tile has a copy of the summary, so long tiles pay where they add little padding."""
    return LONG_TILE_ROWS if sizes.sum() > 4 * LONG_TILE_ROWS * len(sizes) else TILE_ROWS


def _longest(sizes: Tensor) -> int:
    return int(sizes.max())


def _tiles(
    group_of_row: Tensor, is_chosen: Tensor, sizes: Tensor, length_for: Callable[[Tensor], int]
) -> Tiles:
    rows, sizes = _sorted_rows(group_of_row, is_chosen), sizes[is_chosen]
    length = length_for(sizes)
    group, tile = expand((sizes + length - 1) // length)
    place = tile[:, None] * length + torch.arange(length, device=tile.device)
    last = sizes[group, None] - 1
    return Tiles(rows[starts(sizes)[group, None] + place.minimum(last)], place <= last, group)


def _sorted_rows(group_of_row: Tensor, is_chosen: Tensor) -> Tensor:
    """The rows of the chosen groups, group after group."""
    rows = is_chosen[group_of_row].nonzero()[:, 0]
    return rows[group_of_row[rows].argsort(stable=True)]
