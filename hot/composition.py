"""The composition encoder: wide nodes, and narrow pairs that multiply {i, k} with the edge k → j.

`reference.composition_layer` has the formula, and `pairs.py` builds the indices.

Shape letters: G graphs, N nodes, E directed edges, P pairs, T paths, C channels of a node,
D channels of a pair.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.classes import EDGE, GRAPH, NODE
from hot.cpu import Dropout
from hot.pairs import WALK_FEATURES, Pairs, local_pairs
from hot.segment import at_least_fp32, segment_logsumexp, segment_sum
from hot.structure import Structure
from hot.tensor import SparseTensor

# Sums keep the counts that a mean would lose. These bring them near 1 in a sparse graph.
PER_PATH, PER_EDGE, PER_PAIR, PER_GRAPH = 0.5, 0.4, 0.15, 4.0
MAX_DEVIATIONS, LEAST_DEVIATION = 6.0, 1e-3


def _norm(rows: Tensor) -> Tensor:
    """A LayerNorm without weights, since a linear map always follows."""
    return F.layer_norm(rows, rows.shape[-1:])


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """In fp32. In bf16, a GPU would round after each addition of a sum, or of this gradient."""
    return at_least_fp32(table).index_select(0, index)


def compose(left: Tensor, right: Tensor, paths: Tensor) -> Tensor:
    """[P, D] of pairs, [E, D] of edges, [3, T] -> [P, D]

    m{i, j} = Σ_k left{i, k} ⊙ right(k → j) + Σ_k left{j, k} ⊙ right(k → i)
    """
    composed, first, edge = paths
    return segment_sum(_rows(left, first) * _rows(right, edge), composed, len(left))


class CompositionLayer(nn.Module):
    def __init__(self, width: int, pair_width: int, mlp_width: int, dropout: float) -> None:
        super().__init__()
        self.parts = [width, width, width, pair_width]
        self.from_nodes = nn.Linear(width, sum(self.parts), bias=False)
        self.own, self.left, self.right = (nn.Linear(pair_width, pair_width) for _ in range(3))
        self.from_paths = nn.Linear(pair_width, pair_width, bias=False)
        self.to_edges = nn.Linear(pair_width, width)
        self.to_nodes = nn.Linear(width + 2 * pair_width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 2 * mlp_width), nn.Linear(mlp_width, width)
        self.dropout = Dropout(dropout)

    def forward(
        self, nodes: Tensor, pairs: Tensor, edges: Tensor, ends: Tensor, index: Pairs
    ) -> tuple[Tensor, Tensor]:
        """[N, C], [P, D], the edges' features [E, C] and their nodes [2, E] -> nodes and pairs"""
        as_source, as_target, values, as_end = self.from_nodes(_norm(nodes)).split(self.parts, 1)
        normed = _norm(pairs)
        on_edges = _rows(normed, index.of_edges)

        first, second = index.ends
        hidden = self.own(normed) + self.composed(normed, on_edges, index)
        hidden = F.silu(hidden + _rows(as_end, first) + _rows(as_end, second))
        row_sums = segment_sum(hidden, first, len(nodes)).index_add(0, second, hidden)

        source, target = ends
        gates = edges + self.to_edges(on_edges) + _rows(as_source, source)
        messages = F.silu(gates + _rows(as_target, target)) * _rows(values, source)
        gathered = [
            PER_EDGE * self.aggregated(messages, nodes, ends),
            PER_PAIR * row_sums,
            _rows(hidden, index.of_nodes),
        ]
        nodes = nodes + self.dropout(self.to_nodes(torch.cat(gathered, 1)))
        gate, inner = self.mlp_in(_norm(nodes)).chunk(2, 1)
        return nodes + self.dropout(self.mlp_out(F.silu(gate) * inner)), pairs + hidden

    def composed(self, pairs: Tensor, on_edges: Tensor, index: Pairs) -> Tensor:
        """[P, D], [E, D] -> [P, D]"""
        return self.from_paths(
            compose(self.left(pairs), PER_PATH * self.right(on_edges), index.paths)
        )

    def aggregated(self, messages: Tensor, nodes: Tensor, ends: Tensor) -> Tensor:
        """[E, C] -> [N, C]"""
        return segment_sum(messages, ends[1], len(nodes))


class SumAndMaximumReadout(nn.Module):
    """A 1→0 readout, [N, C] -> [G, C]. A sum counts, and a soft maximum finds one part."""

    mean_nodes: Tensor  # of a training graph

    def __init__(self, width: int, mlp_width: int) -> None:
        super().__init__()
        self.register_buffer("mean_nodes", torch.tensor(25.0))
        self.of_nodes, self.joined = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, mlp_width), nn.SiLU(), nn.Linear(mlp_width, width)
        )

    def forward(self, nodes: Tensor, structure: Structure) -> Tensor:
        summed, maximised = at_least_fp32(self.of_nodes(_norm(nodes))).chunk(2, 1)
        sums = segment_sum(summed, structure.batch, structure.num_graphs)
        maxima = segment_logsumexp(maximised, structure.batch, structure.num_graphs)
        graphs = self.joined(torch.cat([sums * (PER_GRAPH / self.mean_nodes), maxima], 1))
        return graphs + self.mlp(graphs)


class CompositionEncoder(nn.Module):
    """From nodes [N, C] and edges [E, C], each in both directions, to graphs [G, C]."""

    layer_class: ClassVar[type[CompositionLayer]] = CompositionLayer
    mean: Tensor  # [2, WALK_FEATURES] on the diagonal, and off it
    scale: Tensor

    def __init__(
        self,
        layers: int,
        width: int,
        *,
        pair_width: int = 16,
        hops: int = 2,
        max_paths: int = 512,
        mlp_width: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.hops, self.max_paths, mlp_width = hops, max_paths, mlp_width or width
        self.register_buffer("mean", torch.zeros(2, WALK_FEATURES))
        self.register_buffer("scale", torch.ones(2, WALK_FEATURES))
        self.node_walks, self.edge_walks = (nn.Linear(WALK_FEATURES, width) for _ in range(2))
        self.pair_walks = nn.Linear(WALK_FEATURES + hops + 1, pair_width)
        self.pair_edges = nn.Linear(width, pair_width)
        self.layers = nn.ModuleList(
            self.layer_class(width, pair_width, mlp_width, dropout) for _ in range(layers)
        )
        self.readout = SumAndMaximumReadout(width, mlp_width)

    def prepare(self, structure: Structure) -> Pairs:
        """Builds the indices, and keeps them in the structure."""

        def build() -> Pairs:
            if not structure.is_undirected:
                raise ValueError(
                    "the composition encoder needs every edge in both directions; "
                    "give the two directions different features if they differ"
                )
            size = structure.size(NODE)
            pairs = local_pairs(structure.nodes_of[EDGE], size, self.hops, self.max_paths)
            return pairs.padded() if structure.is_bucketed else pairs

        return structure.cached(("pairs", self.hops, self.max_paths), build)

    def fit(self, structure: Structure) -> None:
        """Standardises the walks, and scales the readout's sum, by some training graphs."""
        index = self.prepare(structure)
        for row, is_chosen in enumerate([index.distances == 0, index.distances > 0]):
            if is_chosen.any():
                deviation, mean = torch.std_mean(index.walks[is_chosen], 0, correction=0)
                self.mean[row], self.scale[row] = mean, 1 / deviation.clamp_min(LEAST_DEVIATION)
        self.readout.mean_nodes.fill_(max(structure.size(NODE) / structure.num_graphs, 1))

    def embed(self, x: SparseTensor, index: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        """-> nodes [N, C] and edges [E, C] with their walks added, and all pairs' walks"""
        kind = index.distances.clamp_max(1)
        walks = (index.walks - _rows(self.mean, kind)) * _rows(self.scale, kind)
        walks = walks.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        nodes = at_least_fp32(x.tables[NODE]) + self.node_walks(_rows(walks, index.of_nodes))
        edges = at_least_fp32(x.tables[EDGE]) + self.edge_walks(_rows(walks, index.of_edges))
        return nodes, edges, walks

    def first_pairs(self, edges: Tensor, walks: Tensor, index: Pairs) -> Tensor:
        """-> [P, D] from each pair's walks, its distance, and its edge in both directions"""
        distances = index.distances[:, None] == torch.arange(self.hops + 1, device=walks.device)
        pairs = at_least_fp32(self.pair_walks(torch.cat([walks, distances], 1)))
        return pairs.index_add(0, index.of_edges, at_least_fp32(self.pair_edges(edges)))

    def forward(self, x: SparseTensor) -> SparseTensor:
        index, ends = self.prepare(x.structure), x.structure.nodes_of[EDGE]
        nodes, edges, walks = self.embed(x, index)
        pairs = self.first_pairs(edges, walks, index)
        for layer in self.layers:
            nodes, pairs = layer(nodes, pairs, edges, ends, index)
        return x.with_tables({GRAPH: self.readout(nodes, x.structure)})
