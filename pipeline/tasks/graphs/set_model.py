"""The incidence encoder for labels of edges or hyperedges, which are both called sets here.

Shape letters: R encoded nodes, A sets to predict, W outputs, C channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.operators import Dense, ResidualDropout, Rows, sum_rows, take_rows
from hot.segment import at_least_fp32
from pipeline.config.model import ModelSettings
from pipeline.tasks.graphs.batch import AskedSets, GraphBatch
from pipeline.tasks.graphs.label_input import HEAD_SCALE
from pipeline.tasks.graphs.message_passing import IncidenceModel, NodeEncoder
from pipeline.tasks.graphs.model import RowInput
from pipeline.tasks.targets import Targets
from preprocess.sources.graphs.schema import Schema


class SetReadout(nn.Module):
    """Reads a set's own features, its size, and the mean and the variance of its members."""

    def __init__(self, config: ModelSettings, schema: Schema, outputs: int) -> None:
        super().__init__()
        width = config.width
        self.own, self.members = RowInput(schema, schema.level, width), Dense(width, 2 * width)
        self.pooled, self.hidden = Dense(2 * width + 1, width), Dense(width, width)
        self.dropout, self.head = ResidualDropout(config.dropout), Dense(width, outputs)
        self.head.weight.data.mul_(HEAD_SCALE)

    def forward(self, nodes: Tensor, sets: AskedSets) -> Tensor:
        """[R, C] -> [A, W]"""
        members, owners = sets.members
        plain, directed = at_least_fp32(self.members(take_rows(nodes, members))).chunk(2, 1)
        vectors = torch.addcmul(plain, sets.signs, directed)
        mean, squares = (
            sum_rows(Rows(each), owners, len(sets.counts)) / sets.counts
            for each in (vectors, vectors.square())
        )
        pooled = self.pooled(torch.cat([mean, squares - mean.square(), sets.log_sizes], 1))
        hidden = F.silu(self.hidden(F.silu(pooled + self.own(sets.features))))
        return self.head(self.dropout(hidden)).float()


class SetModel(IncidenceModel):
    def __init__(self, config: ModelSettings, schema: Schema, targets: Targets) -> None:
        super().__init__(schema)
        self.reads_labels = config.graphs.label_inputs
        self.nodes = NodeEncoder(config, schema, targets.width, self.reads_labels)
        self.readout = SetReadout(config, schema, targets.width)

    def forward(self, batch: GraphBatch) -> Tensor:
        """-> [A, W]"""
        nodes = self.nodes(batch)
        return torch.cat([self.readout(nodes, piece) for piece in batch.sets])
