"""A second-order encoder with one attention class, pointwise maps and identity paths.

Shape letters: G graphs, N nodes, E directed edges, C channels, H heads, D channels of a head,
M random features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.attention import head_width
from hot.classes import EDGE, GRAPH, NODE
from hot.cpu import Dropout
from hot.features import draw_projection, feature_map
from hot.structure import Structure
from hot.tensor import SparseTensor

FEATURE_FLOOR = 1.0  # The paper's φ is often near zero, which drops members of a group at random.
PER_MEMBER = 0.4  # A mean cannot count, so a group's weights add up to this for each member.


def attend_to_in_edges(
    queries: Tensor, keys: Tensor, own: Tensor, values: Tensor, edges: Tensor
) -> Tensor:
    """φ of queries and of keys [N, H, M], `own` [N, H, D], `values` [E, H, D], [2, E] -> [N, H, D]

    A node attends to itself and to the edges into it. Each edge has one query, so the edges are
    the pairs, and the indices and gathers of `grouped.attend` are not needed.
    """
    source, target = edges
    of_own = (queries * keys).sum(-1, keepdim=True)
    of_edges = (queries.index_select(0, target) * keys.index_select(0, source)).sum(-1, True)
    sizes = torch.ones_like(of_own).index_add(0, target, torch.ones_like(of_edges))
    scale = PER_MEMBER * sizes / of_own.index_add(0, target, of_edges)
    weighted = values * (of_edges * scale.index_select(0, target))
    totals = (own * (of_own * scale)).flatten(1).index_add(0, target, weighted.flatten(1))
    return totals.view_as(own)


def soft_maximum(nodes: Tensor, structure: Structure) -> Tensor:
    """[N, C] -> [G, C] log Σ exp over each graph's nodes, and zero for a graph without any."""
    wide, graph = nodes.to(torch.promote_types(nodes.dtype, torch.float32)), structure.batch
    zeros = wide.new_zeros(structure.num_graphs, wide.shape[1])
    peaks = zeros.scatter_reduce(
        0, graph[:, None].expand_as(wide), wide.detach(), "amax", include_self=False
    )
    totals = zeros.index_add(0, graph, (wide - peaks.index_select(0, graph)).exp())
    return (peaks + (totals + (totals == 0)).log()).to(nodes.dtype)


class LeanLayer(nn.Module):
    """2→2. The edges' updates are also the values that the nodes attend to."""

    def __init__(
        self, width: int, attention_width: int, heads: int, mlp_width: int, dropout: float
    ) -> None:
        super().__init__()
        self.heads, self.parts = heads, [width] * 3 + [2 * attention_width]
        self.node_norm, self.edge_norm, self.mlp_norm = (nn.LayerNorm(width) for _ in range(3))
        self.from_nodes = nn.Linear(width, sum(self.parts))
        self.from_edges = nn.Linear(width, width, bias=False)
        self.to_nodes = nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 2 * mlp_width), nn.Linear(mlp_width, width)
        self.dropout = Dropout(dropout)

    def forward(
        self, nodes: Tensor, edges: Tensor, structure: Structure, projection: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[N, C], [E, C] -> the same"""
        source, target = ends = structure.nodes_of[EDGE]
        parts = self.from_nodes(self.node_norm(nodes)).split(self.parts, 1)
        own, as_source, as_target, queries_and_keys = parts
        of_ends = as_source.index_select(0, source) + as_target.index_select(0, target)
        hidden = F.silu(self.from_edges(self.edge_norm(edges)) + of_ends)
        features = feature_map(queries_and_keys.unflatten(1, (2, self.heads, -1)), projection)
        queries, keys = (features + FEATURE_FLOOR).unbind(1)
        own, values = (table.unflatten(1, (self.heads, -1)) for table in (own, hidden))
        attended = attend_to_in_edges(queries, keys, own, values, ends).flatten(1)
        nodes = nodes + self.dropout(self.to_nodes(attended))
        gate, inner = self.mlp_in(self.mlp_norm(nodes)).chunk(2, 1)
        return nodes + self.dropout(self.mlp_out(F.silu(gate) * inner)), edges + hidden


class SoftMaximumReadout(nn.Module):
    """1→0. Each channel is pooled by a soft maximum, since a property such as an orbital's level
    is set by one part of a molecule."""

    def __init__(self, width: int, mlp_width: int) -> None:
        super().__init__()
        self.of_nodes = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.mlp = nn.Sequential(
            nn.Linear(width, mlp_width), nn.SiLU(), nn.Linear(mlp_width, width)
        )

    def forward(self, nodes: Tensor, structure: Structure) -> Tensor:
        """[N, C] -> [G, C]"""
        graphs = soft_maximum(self.of_nodes(nodes), structure)
        return graphs + self.mlp(graphs)


class LeanEncoder(nn.Module):
    """From nodes and edges to graphs."""

    projection: Tensor  # Ω, which is never drawn again

    def __init__(
        self,
        layers: int,
        width: int,
        *,
        attention_width: int,
        heads: int,
        mlp_width: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.register_buffer("projection", draw_projection(head_width(attention_width, heads)))
        mlp_width = mlp_width or width
        self.layers = nn.ModuleList(
            LeanLayer(width, attention_width, heads, mlp_width, dropout) for _ in range(layers)
        )
        self.readout = SoftMaximumReadout(width, mlp_width)

    def forward(self, x: SparseTensor) -> SparseTensor:
        nodes, edges, structure = x.tables[NODE], x.tables[EDGE], x.structure
        for layer in self.layers:
            nodes, edges = layer(nodes, edges, structure, self.projection)
        return x.with_tables({GRAPH: self.readout(nodes, structure)})
