"""Each node's ball: the nodes within a few hops, the walks to them, and the paths between them.

To keep the cost linear, a ball grows by whole hops, and stops before its nodes' degrees would sum
to more than `max_paths`. That rule does not depend on the nodes' numbering.

Shape letters: N nodes, E directed edges, B members of all balls, T paths.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hot import native
from hot.segment import ranges, starts, take

RANDOM_STEPS, COUNTED_STEPS = 12, 10
WALK_HOPS = 4  # The walks then show rings of up to 9 nodes.
WALK_FEATURES = RANDOM_STEPS + COUNTED_STEPS  # No walk of one step is counted, and cliques are.


class Balls(NamedTuple):
    """The members within `hops`, ascending by the centre. Walks use the members beyond too."""

    members: Tensor  # [3, B] the centre i, the member j, and their distance
    walks: Tensor  # [B, WALK_FEATURES] probabilities, then counts
    paths: Tensor  # [3, T] the member (i, j), the member (i, k), and the edge k → j
    radii: Tensor  # [N]


def balls_of(edges: Tensor, num_nodes: int, hops: int, max_paths: int) -> Balls:
    """`edges` [2, E] has each edge once in each direction, and no self-loop."""
    return (_searched if native.runs_on(edges) else _joined)(edges, num_nodes, hops, max_paths)


_RADII, _MEMBERS = (native.Kernel(name, "14q") for name in ("ball_radii", "ball_members"))


def _searched(edges: Tensor, num_nodes: int, hops: int, max_paths: int) -> Balls:
    """By `native/balls.cpp`."""
    sources, targets = edges = edges.long()
    order, firsts = sources.argsort(stable=True), edges.new_zeros(num_nodes + 1)
    firsts[1:] = sources.bincount(minlength=num_nodes).cumsum(0)
    targets, radii, counts = take(targets, order), edges.new_empty(num_nodes), edges.new_empty(2)
    search = [firsts.data_ptr(), targets.data_ptr(), order.data_ptr(), num_nodes]
    search += [radii.data_ptr(), counts.data_ptr()]
    search += [hops, max(hops, WALK_HOPS), max_paths, RANDOM_STEPS, COUNTED_STEPS]
    _RADII(*search, 0, 0, 0)
    _MEMBERS(*search, 0, 0, 0)
    members, paths = (edges.new_empty(3, count) for count in counts.tolist())
    walks = edges.new_empty(members.shape[1], WALK_FEATURES, dtype=torch.float32)
    _MEMBERS(*search, members.data_ptr(), paths.data_ptr(), walks.data_ptr())
    return Balls(members, walks, paths, radii)


def _joined(edges: Tensor, num_nodes: int, hops: int, max_paths: int) -> Balls:
    """By sorting and joining tables, on any device."""
    graph = _Graph(edges, num_nodes)
    balls, distances, radii = _balls(graph, max(hops, WALK_HOPS), max_paths)
    first, second = graph.ends(balls)
    extended = take(radii, first).nonzero()[:, 0]  # A hub's ball is itself, and has no path.
    row, edge, reached = graph.extend(take(balls, extended))
    after, is_inside = _find(balls, reached)
    before, edge, after = _where(is_inside, take(extended, row), edge, after)
    walks = _walks(distances, take(graph.degrees, second), before, after)
    walks = torch.cat([walks, _cliques(graph, second, distances, before, after)], 1)

    is_near = distances <= hops
    is_composed, place = take(is_near, before) & take(is_near, after), is_near.cumsum(0) - 1
    paths = _where(is_composed, take(place, after), take(place, before), edge)
    *members, walks = _where(is_near, first, second, distances, walks)
    return Balls(torch.stack(members), walks, torch.stack(paths), radii)


class _Graph:
    """The edges in CSR layout. An ordered pair (i, j) is the key i N + j."""

    def __init__(self, edges: Tensor, num_nodes: int) -> None:
        self.targets, self.size = edges[1], max(num_nodes, 1)
        self.degrees = edges[0].bincount(minlength=num_nodes)
        self.edge_keys = (edges[0] * self.size + edges[1]).sort().values
        self._firsts, self._by_source = starts(self.degrees), edges[0].argsort(stable=True)

    def ends(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        first = keys // self.size
        return first, keys - first * self.size

    def extend(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Follows each (i, k) by every edge k → j. -> the row of (i, k), the edge, and (i, j)"""
        _, middle = self.ends(keys)
        row, slot = ranges(take(self.degrees, middle), take(self._firsts, middle))
        edge = take(self._by_source, slot)
        return row, edge, take(keys - middle, row) + take(self.targets, edge)


def _where(is_kept: Tensor, *tables: Tensor) -> list[Tensor]:
    rows = is_kept.nonzero()[:, 0]
    return [table.index_select(0, rows) for table in tables]


def _balls(graph: _Graph, hops: int, max_paths: int) -> tuple[Tensor, Tensor, Tensor]:
    """-> the ascending keys [B] of the members, their distances [B], and the radii [N]"""
    paths = graph.degrees
    radii = torch.zeros_like(paths)
    shells = [torch.arange(len(paths), device=paths.device) * (graph.size + 1)]
    for _ in range(hops):
        inner = shells[-1][take(paths, graph.ends(shells[-1])[0]) <= max_paths]
        shell = graph.extend(inner)[2].unique()
        for earlier in shells[-2:]:  # A step changes the distance by at most one.
            shell = shell[~_find(earlier, shell)[1]]
        first, second = graph.ends(shell)
        paths = paths.index_add(0, first, take(graph.degrees, second))
        radii += paths <= max_paths
        shells.append(shell[take(paths, first) <= max_paths])
    keys, order = torch.cat(shells).sort()
    distances = torch.cat([torch.full_like(keys, d) for d, keys in enumerate(shells)])[order]
    # Beyond the edges, a pair must lie within both of its nodes' radii.
    is_kept = distances <= take(radii, graph.ends(keys)[1]).clamp_min(1)
    return keys[is_kept], distances[is_kept], radii


def _find(ascending: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """-> each key's row, and whether it is there"""
    rows = torch.searchsorted(ascending, keys)
    return rows, take(F.pad(ascending, (0, 1), value=-1), rows) == keys


def _walks(distances: Tensor, degrees: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """[B, WALK_FEATURES - 1] of the walks from i to j that stay in i's ball, for each length.

    First come the probabilities of a random walk, then the number of walks that never step
    straight back. On the diagonal, those count the rings of each size.
    """

    def step(values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(0, after, take(values, before))

    start = (distances == 0).double()
    features, chances = [], start
    for _ in range(RANDOM_STEPS):
        chances = step(chances / degrees.clamp_min(1))
        features.append(chances.float())
    inner_degrees = step(torch.ones_like(start))
    earlier, counts = start, step(start)
    for length in range(2, COUNTED_STEPS + 1):
        earlier, counts = counts, step(counts) - earlier * (inner_degrees - int(length > 2))
        features.append(counts.float())
    return torch.stack(features, 1)


def _cliques(
    graph: _Graph, second: Tensor, distances: Tensor, before: Tensor, after: Tensor
) -> Tensor:
    """[B, 1] the number of 4-cliques on each edge. Neither walks nor composition can count them."""
    is_triangle = (take(distances, before) == 1) & (take(distances, after) == 1)
    edge, corner = before[is_triangle], take(second, after[is_triangle])  # ascending by the edge
    ends = edge.bincount(minlength=len(distances)).cumsum(0)
    later = torch.arange(1, len(edge) + 1, device=edge.device)
    one, other = ranges(take(ends, edge) - later, later)  # two corners on one edge
    _, is_joined = _find(graph.edge_keys, take(corner, one) * graph.size + take(corner, other))
    return take(edge, one[is_joined]).bincount(minlength=len(distances))[:, None].float()
