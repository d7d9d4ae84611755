"""The incidence model of a hypergraph that it holds. Each step encodes every node.

Shape letters: N nodes of the model's set, C channels.
"""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pipeline.config.model import ModelSettings
from pipeline.tasks.hyperedges.batch import node_input
from pipeline.tasks.hyperedges.incidence_model import IncidenceModel, Nodes
from pipeline.tasks.hyperedges.stored import GraphSizes, StoredGraph
from pipeline.tasks.hyperedges.view import Surroundings
from pipeline.tasks.hyperedges.whole_view import WholeView


class WholeModel(IncidenceModel):
    def __init__(self, config: ModelSettings, sizes: GraphSizes, embedded_nodes: int) -> None:
        super().__init__(config, sizes, embedded_nodes)
        self.settings, self.stored = config.hyperedges, StoredGraph(sizes)
        self.embedding_rows = np.arange(sizes.set_size)
        self._encoded: Tensor | None = None  # shared by one evaluation's batches

    @cached_property
    def view(self) -> WholeView:
        if not self.reduction:
            return self.stored.view
        features = self.stored.features_of(np.arange(len(self.stored.types)))
        return replace(self.stored.view, vectors=self.reduction.vectors(features))

    def encoder_input(self, view: WholeView, around: Surroundings) -> Nodes:
        return self._whole_input if view is self.view else self._input_from(view)

    @cached_property
    def _whole_input(self) -> Nodes:
        return self._input_from(self.view)

    def _input_from(self, view: WholeView) -> Nodes:
        counts = node_input(view.graph, view.counts, None, self.settings).values.numpy()
        rows = self.embedding_rows[view.graph.second]
        kept = np.flatnonzero((rows >= 0) & (counts > 0))
        return Nodes(
            view.incidences,
            torch.from_numpy(view.types),
            self.numbers_of(view.degrees, view.vectors),
            torch.from_numpy(counts[kept, None]),
            torch.from_numpy(np.stack([view.graph.first[kept], rows[kept]])),
        )

    def train(self, mode: bool = True) -> Self:
        self._encoded = None
        return super().train(mode)

    def encode(self, nodes: Nodes) -> Tensor:
        vectors = self.encoder(nodes) if self._encoded is None else self._encoded
        if not (self.training or torch.is_grad_enabled()):
            self._encoded = vectors
        return vectors
