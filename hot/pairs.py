"""The pairs of nodes within a few hops, and the paths i ~ k → j that compose them.

A node's walks stay in its ball, and it is paired with the members within `hops`. To keep the cost
linear, a ball grows by whole hops, and stops before its nodes' degrees would sum to more than
`max_paths`. That rule does not depend on the nodes' numbering. The diagonal and the edges are
always pairs.

Shape letters: N nodes, E directed edges, B members of all balls, P pairs, T paths.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hot.segment import ranges, segment_sum, starts, take

RANDOM_STEPS, COUNTED_STEPS = 12, 10
WALK_HOPS = 4  # The walks then show rings of up to 9 nodes.
WALK_FEATURES = RANDOM_STEPS + COUNTED_STEPS  # No walk of one step is counted, and cliques are.


class Pairs(NamedTuple):
    """Each unordered pair {i, j} once."""

    ends: Tensor  # [2, P]
    distances: Tensor  # [P]
    walks: Tensor  # [P, WALK_FEATURES]
    of_nodes: Tensor  # [N] the pair {i, i}
    of_edges: Tensor  # [E]
    paths: Tensor  # [3, T] the pair {i, j}, the pair {i, k}, and the edge k → j
    is_capped: Tensor  # [N] whether `max_paths` stopped the node's ball short of `hops`

    def padded(self) -> "Pairs":
        """To a multiple of N rows, so that few shapes occur. The last graph must be padding."""
        size, last_pair, last_edge = (
            len(self.of_nodes),
            len(self.distances) - 1,
            len(self.of_edges) - 1,
        )
        pairs, paths = -len(self.distances) % size, -self.paths.shape[1] % (2 * size)
        spare_paths = self.paths.new_tensor([[last_pair], [last_pair], [last_edge]])
        return self._replace(
            ends=F.pad(self.ends, (0, pairs), value=size - 1),
            distances=F.pad(self.distances, (0, pairs)),
            walks=F.pad(self.walks, (0, 0, 0, pairs)),
            paths=torch.cat([self.paths, spare_paths.expand(-1, paths)], 1),
        )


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

    def unordered(self, first: Tensor, second: Tensor) -> Tensor:
        return first.minimum(second) * self.size + first.maximum(second)

    def extend(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Follows each (i, k) by every edge k → j. -> the row of (i, k), the edge, and (i, j)"""
        _, middle = self.ends(keys)
        row, slot = ranges(take(self.degrees, middle), take(self._firsts, middle))
        edge = take(self._by_source, slot)
        return row, edge, take(keys - middle, row) + take(self.targets, edge)


def local_pairs(edges: Tensor, num_nodes: int, hops: int, max_paths: int) -> Pairs:
    """`edges` [2, E] has each edge in both directions. A node starts at most `max_paths` paths."""
    graph = _Graph(edges, num_nodes)
    balls, distances, radii = _balls(graph, max(hops, WALK_HOPS), max_paths)
    first, second = graph.ends(balls)
    extended = take(radii, first).nonzero()[:, 0]  # A hub's ball is itself, and has no path.
    row, edge, reached = graph.extend(take(balls, extended))
    after, is_inside = _find(balls, reached)
    before, edge, after = _where(is_inside, take(extended, row), edge, after)
    walks = _walks(distances, take(graph.degrees, second), before, after)
    walks = torch.cat([walks, _cliques(graph, second, distances, before, after).log1p()], 1)

    is_near = distances <= hops
    is_composed, place = take(is_near, before) & take(is_near, after), is_near.cumsum(0) - 1
    before, edge, after = _where(is_composed, take(place, before), edge, take(place, after))
    first, second, distances, walks = _where(is_near, first, second, distances, walks)
    keys = torch.cat([graph.unordered(first, second), graph.unordered(*edges)])
    keys, pair = keys.unique(return_inverse=True)
    of_members, of_edges = pair.split([len(first), edges.shape[1]])
    walks = walks * torch.where(distances == 0, 1, 0.5)[:, None]  # the mean of both directions
    return Pairs(
        ends=torch.stack(graph.ends(keys)),
        distances=torch.ones_like(keys).scatter_(0, of_members, distances),
        walks=segment_sum(walks, of_members, len(keys)),
        of_nodes=of_members[distances == 0],
        of_edges=of_edges,
        paths=torch.stack([take(of_members, after), take(of_members, before), edge]),
        is_capped=radii < hops,
    )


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

    First come the probabilities of a random walk, then log(1 + the number of walks that never
    step straight back). On the diagonal, those count the rings of each size.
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
        features.append((counts.clamp_min(0) + 1).log().float())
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
