"""The incidence model on sampled neighbourhoods. Only the most popular nodes have embeddings, so
its size does not depend on the hypergraph's.

Shape letters: N nodes.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array, vstack

from pipeline.config.model import ModelSettings
from pipeline.tasks.hyperedges.incidence_model import IncidenceModel, Nodes
from pipeline.tasks.hyperedges.sampled.mapped import POPULAR, MappedGraph
from pipeline.tasks.hyperedges.sampled.view import Features, Neighbourhood, SampledView
from pipeline.tasks.hyperedges.sampled.visible import Visible
from pipeline.tasks.hyperedges.stored import GraphSizes
from pipeline.tasks.hyperedges.vectors import NodeVectors
from preprocess.shards.columns import Array

FEATURES_AT_ONCE = 2**22


class SampledModel(IncidenceModel):
    stored: MappedGraph

    def __init__(self, config: ModelSettings, sizes: GraphSizes, fanout: int) -> None:
        super().__init__(config, sizes, POPULAR)
        self._fanout, self._layers, self._features = fanout, config.layers, sizes.features

    def read_from(self, graph: MappedGraph) -> None:
        self.stored, embedded = graph, graph.popular[:POPULAR]
        self.embedding_rows = np.full(len(graph.degrees), -1, np.int16)
        self.embedding_rows[embedded] = np.arange(len(embedded))

    @cached_property
    def view(self) -> SampledView:
        features = Features(self._vectors_of, self.stored.popular) if self.reduction else None
        return SampledView(Visible(self.stored), self._fanout, self._layers, features)

    def _vectors_of(self, nodes: Array) -> NodeVectors:
        """In pieces, since the features are dense until they are reduced."""
        assert self.reduction
        distinct, index = np.unique(nodes, return_inverse=True)
        pieces = np.array_split(distinct, 1 + len(distinct) * self._features // FEATURES_AT_ONCE)
        parts = [self.reduction.vectors(self.stored.features_of(piece)) for piece in pieces]
        sparse = vstack([part.sparse for part in parts], "csr")
        return NodeVectors(sparse[index], torch.cat([part.reduced for part in parts])[index])

    def encoder_input(self, view: SampledView, around: Neighbourhood) -> Nodes:
        """A sender's input has its own embedding alone, since its neighbours were not sampled."""
        nodes, (asked, columns) = around.nodes, around.met.shape
        own = csr_array(
            (around.degrees[:, 0], nodes, np.arange(len(nodes) + 1)), (len(nodes), columns)
        )
        counts = vstack([around.met + own[:asked], own[asked:]], "csr").tocoo()
        lengths = np.sqrt(np.bincount(counts.row, counts.data**2))
        rows = self.embedding_rows[counts.col]
        kept = np.flatnonzero((rows >= 0) & (counts.data > 0))
        return Nodes(
            around.blocks,
            torch.from_numpy(view.types[nodes].astype(np.int64)),
            self.numbers_of(around.degrees, around.vectors),
            torch.from_numpy(counts.data[kept] / lengths[counts.row[kept]]).float()[:, None],
            torch.from_numpy(np.stack([counts.row[kept], rows[kept]]).astype(np.int64)),
        )
