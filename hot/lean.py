"""A second-order encoder with two attention classes, pointwise maps and identity paths.

Shape letters: G graphs, N nodes, E directed edges, C channels, H heads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.attention import head_width
from hot.classes import EDGE, GRAPH, NODE, EquivalenceClass
from hot.cpu import Dropout
from hot.features import draw_projection
from hot.grouped import attend
from hot.plan import class_plan
from hot.structure import Structure
from hot.tensor import SparseTensor

IN_EDGES = EquivalenceClass(EDGE, NODE, (1,), (0,))  # node j from the edges (k, j)
ANGLES = EquivalenceClass(EDGE, EDGE, (1,), (0,))  # edge (i, j) from the edges (k, i)
READOUT = EquivalenceClass(NODE, GRAPH, (), ())


class LeanLayer(nn.Module):
    """2→2, or 2→1 without `makes_edges`. Both classes share their groups, keys and values."""

    def __init__(
        self,
        width: int,
        attention_width: int,
        heads: int,
        mlp_width: int,
        dropout: float,
        *,
        makes_edges: bool,
        angles: bool,
    ) -> None:
        super().__init__()
        self.heads, self.parts = heads, [width] * 3 + [attention_width] * 2
        self.node_norm, self.edge_norm, self.mlp_norm = (nn.LayerNorm(width) for _ in range(3))
        self.from_nodes = nn.Linear(width, sum(self.parts))
        self.from_edges = nn.Linear(width, width, bias=False)
        self.edge_query = nn.Linear(width, attention_width) if makes_edges and angles else None
        self.to_edges = nn.Linear(width, width) if makes_edges else None
        self.to_nodes = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, mlp_width), nn.GELU(), nn.Linear(mlp_width, width)
        )
        self.dropout = Dropout(dropout)

    def forward(
        self, nodes: Tensor, edges: Tensor, structure: Structure, projection: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[N, C], [E, C] -> the same"""
        source, target = structure.nodes_of[EDGE]
        parts = self.from_nodes(self.node_norm(nodes)).split(self.parts, 1)
        own, as_source, as_target, node_queries, keys = parts
        ends = as_source.index_select(0, source) + as_target.index_select(0, target)
        hidden = F.gelu(self.from_edges(self.edge_norm(edges)) + ends)
        values = torch.cat([own, hidden])  # A group holds its node, and then its edges.

        def attended(c: EquivalenceClass, queries: Tensor) -> Tensor:
            query, key, value = (t.unflatten(1, (self.heads, -1)) for t in (queries, keys, values))
            return attend(query, key, value, class_plan(c, structure), projection).flatten(1)

        nodes = nodes + self.dropout(self.to_nodes(attended(IN_EDGES, node_queries)))
        nodes = nodes + self.dropout(self.mlp(self.mlp_norm(nodes)))
        if self.edge_query is not None:
            hidden = hidden + attended(ANGLES, self.edge_query(hidden))
        if self.to_edges is not None:
            edges = edges + self.dropout(self.to_edges(hidden))
        return nodes, edges


class LeanEncoder(nn.Module):
    """From nodes and edges to graphs. Each read-out head pools its channels by a softmax of its
    own, so a linear map of the result is a weighted mean of answers made at the nodes."""

    projection: Tensor  # Ω, which is never drawn again

    def __init__(
        self,
        layers: int,
        width: int,
        *,
        attention_width: int,
        heads: int,
        readout_heads: int,
        mlp_width: int | None = None,
        dropout: float = 0.0,
        angles: bool = True,
    ) -> None:
        super().__init__()
        self.register_buffer("projection", draw_projection(head_width(attention_width, heads)))
        sizes = width, attention_width, heads, mlp_width or width, dropout
        self.layers = nn.ModuleList(
            LeanLayer(*sizes, makes_edges=number < layers - 1, angles=angles)
            for number in range(layers)
        )
        self.classes = [IN_EDGES, *[ANGLES] * (angles and layers > 1)]
        self.norm, self.readout = nn.LayerNorm(width), nn.Linear(width, readout_heads, bias=False)

    def prepare(self, structure: Structure) -> None:
        """Builds every index that `forward` needs."""
        for c in self.classes:
            class_plan(c, structure)
        class_plan(READOUT, structure, kernel=False)

    def forward(self, x: SparseTensor) -> SparseTensor:
        nodes, edges, structure = x.tables[NODE], x.tables[EDGE], x.structure
        for layer in self.layers:
            nodes, edges = layer(nodes, edges, structure, self.projection)
        keys = self.readout(nodes := self.norm(nodes))[..., None]  # [N, H, 1]
        queries = keys.new_ones(structure.num_graphs, *keys.shape[1:])
        values, plan = (
            nodes.unflatten(1, (keys.shape[1], -1)),
            class_plan(READOUT, structure, kernel=False),
        )
        return x.with_tables({GRAPH: attend(queries, keys, values, plan, None).flatten(1)})
