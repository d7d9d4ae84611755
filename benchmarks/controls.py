"""GIN+ (Luo et al. 2025), and the composition encoder with one part taken out or put in.

Each takes the composition encoder's place in a model, and has its inputs, walks and readout.

Shape letters: N nodes, E directed edges, P pairs, C channels, D channels of a pair, H heads.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hot import CompositionEncoder, SparseTensor
from hot.classes import EDGE, GRAPH
from hot.composition import CompositionLayer, compose
from hot.cpu import Dropout
from hot.features import draw_projection, feature_map
from hot.lean import FEATURE_FLOOR, PER_MEMBER, attend_to_in_edges
from hot.pairs import Pairs
from hot.segment import segment_sum

HEADS, HEAD_WIDTH = 4, 4


class GinPlusLayer(nn.Module):
    """GIN with edge features, then a feed-forward block, each with a residual and batch norm."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)),
            *(nn.BatchNorm1d(width), nn.ReLU(), Dropout(dropout)),
        )
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), Dropout(dropout), nn.Linear(2 * width, width)
        )
        self.norm1, self.norm2 = nn.BatchNorm1d(width), nn.BatchNorm1d(width)

    def forward(self, nodes: Tensor, edges: Tensor, ends: Tensor) -> Tensor:
        """[N, C], [E, C], [2, E] -> [N, C]"""
        messages = (nodes.index_select(0, ends[0]) + edges).relu()
        nodes = self.norm1(nodes + self.mlp(nodes.index_add(0, ends[1], messages)))
        return self.norm2(nodes + self.feed_forward(nodes))


class GinPlus(CompositionEncoder):
    def __init__(self, layers: int, width: int, *, dropout: float, **sizes: Any) -> None:
        super().__init__(0, width, **sizes)
        del self.pair_walks, self.pair_edges
        self.layers = nn.ModuleList(GinPlusLayer(width, dropout) for _ in range(layers))

    def forward(self, x: SparseTensor) -> SparseTensor:
        nodes, edges, _ = self.embed(x, self.prepare(x.structure))
        for layer in self.layers:
            nodes = layer(nodes, edges, x.structure.nodes_of[EDGE])
        return x.with_tables({GRAPH: self.readout(nodes, x.structure)})


class UncomposedLayer(CompositionLayer):
    def __init__(self, *sizes: Any) -> None:
        super().__init__(*sizes)
        del self.left, self.right, self.from_paths

    def composed(self, pairs: Tensor, on_edges: Tensor, index: Pairs) -> Tensor:
        return pairs.new_zeros(())


class SoftmaxLayer(CompositionLayer):
    """Each channel's weights over the paths of a pair are a softmax."""

    def composed(self, pairs: Tensor, on_edges: Tensor, index: Pairs) -> Tensor:
        weights = self.right(on_edges).clamp(-8, 8).exp()  # [E, D]
        totals = segment_sum(weights.index_select(0, index.paths[2]), index.paths[0], len(pairs))
        return self.from_paths(compose(self.left(pairs), weights, index.paths) / (totals + 1e-6))


class AttentionLayer(CompositionLayer):
    """The lean encoder's kernel attention weighs the messages into a node."""

    projection: Tensor

    def __init__(self, width: int, *sizes: Any) -> None:
        super().__init__(width, *sizes)
        self.register_buffer("projection", draw_projection(HEAD_WIDTH))
        self.queries_and_keys = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * HEADS * HEAD_WIDTH)
        )

    def aggregated(self, messages: Tensor, nodes: Tensor, ends: Tensor) -> Tensor:
        both = self.queries_and_keys(nodes).unflatten(1, (2, HEADS, HEAD_WIDTH))
        queries, keys = (feature_map(both, self.projection) + FEATURE_FLOOR).unbind(1)
        own, values = (t.unflatten(1, (HEADS, -1)) for t in (torch.zeros_like(nodes), messages))
        return attend_to_in_edges(queries, keys, own, values, ends).flatten(1) / PER_MEMBER


class WithoutWalks(CompositionEncoder):
    def fit(self, *arguments: Any) -> None:
        super().fit(*arguments)
        self.scale.zero_()


def with_layer(layer: type[CompositionLayer]) -> type[CompositionEncoder]:
    class Variant(CompositionEncoder):
        layer_class: ClassVar[type[CompositionLayer]] = layer

    return Variant


CONTROLS: dict[str, type[CompositionEncoder]] = {
    "GIN+": GinPlus,
    "no-composition": with_layer(UncomposedLayer),
    "no-walks": WithoutWalks,
    "attention": with_layer(AttentionLayer),
    "softmax-paths": with_layer(SoftmaxLayer),
}
