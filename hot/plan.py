"""Decides how each group is weighed, pair by pair or through a summary, and builds the indices.

Shape letters: P pairs, T tiles, S rows of a tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hot.structure import Structure
from hot.wiring import Groups, Wiring

# A group goes pair by pair while it has at most this many pairs for each of its queries and
# members, as an atom's bonds do. Above that it is summarised, so the cost stays linear.
PAIRS_PER_ROW = 3
TILE_ROWS = 16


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


def plan_softmax(wiring: Wiring, structure: Structure) -> Pairs:
    groups = wiring.groups(structure)
    pairs = _pairs(groups, groups.of_member.bincount(minlength=groups.total))
    keep = ~wiring.share_other_node(structure, pairs.query, pairs.member)
    return Pairs(*(rows[keep] for rows in pairs))


def plan_kernel(wiring: Wiring, structure: Structure) -> KernelPlan:
    groups = wiring.groups(structure)
    queries = groups.of_query.bincount(minlength=groups.total)
    members = groups.of_member.bincount(minlength=groups.total)
    is_large = queries * members > PAIRS_PER_ROW * (queries + members)
    member_tiles = _tiles(groups.of_member, is_large, members[is_large])
    summaries = Summaries(
        int(is_large.sum()),
        _tiles(groups.of_query, is_large, queries[is_large]),
        member_tiles,
        groups.key_of_member[member_tiles.rows],
    )
    return KernelPlan(_pairs(groups, members * ~is_large), summaries)


def _pairs(groups: Groups, sizes: Tensor) -> Pairs:
    """Each query with each member of its group. A group whose size is given as 0 is left out."""
    members = _sorted_rows(groups.of_member, sizes > 0)
    query, place = _expand(sizes[groups.of_query])
    member = members[_starts(sizes)[groups.of_query][query] + place]
    return Pairs(query, groups.key_of_member[member], member)


def _tiles(group_of_row: Tensor, is_chosen: Tensor, sizes: Tensor) -> Tiles:
    rows = _sorted_rows(group_of_row, is_chosen)
    group, tile = _expand((sizes + TILE_ROWS - 1) // TILE_ROWS)
    place = tile[:, None] * TILE_ROWS + torch.arange(TILE_ROWS, device=tile.device)
    last = sizes[group, None] - 1
    return Tiles(rows[_starts(sizes)[group, None] + place.minimum(last)], place <= last, group)


def _sorted_rows(group_of_row: Tensor, is_chosen: Tensor) -> Tensor:
    """The rows of the chosen groups, group after group."""
    rows = is_chosen[group_of_row].nonzero()[:, 0]
    return rows[group_of_row[rows].argsort(stable=True)]


def _starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


def _expand(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these sizes, end to end: each item's run, and its place in the run."""
    run = torch.repeat_interleave(sizes)
    return run, torch.arange(len(run), device=run.device) - _starts(sizes)[run]
