"""The model of node labels. No one setting suits all graphs, so it stacks up to five learners:
an MLP, the same with smoothed outputs, the incidence encoder, and two that read known labels.

Shape letters: N nodes, L links, A nodes to predict, K learners, W outputs, C channels.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.incidence import SMOOTHING_HOPS, IncidenceEncoder
from hot.operators import Dense, ResidualDropout, Rows, sum_rows
from hot.segment import segment_sum
from pipeline.config.model import ModelSettings
from pipeline.tasks.graphs.batch import GraphBatch, KnownLabels, PackedGraphs
from pipeline.tasks.graphs.label_input import HEAD_SCALE, LabelInput, votes
from pipeline.tasks.graphs.model import RowInput
from pipeline.tasks.graphs.node_graphs import COUNTS, NodeGraphs, features_of_nodes, node_graphs
from pipeline.tasks.inputs import FeatureEmbedding, NumberEmbedding
from pipeline.tasks.node_features import FeatureInput, FeatureScales
from pipeline.tasks.stacking import equal_shares, with_stacked
from pipeline.tasks.targets import Targets
from preprocess.sources.graphs.schema import Schema

LEARNERS = ["mlp", "smoothed", "encoder", "encoder with labels", "propagation"]
READERS_OF_LABELS = 2  # the last learners
INPUT_DROPOUT, MLP_DROPOUT = 0.75, 0.5  # unless `model.dropout` is 0
MLP_WIDTH, L2_PENALTY = 64, 1.5e-4
CONSISTENCY, TEMPERATURE = 1.0, 0.5
CATEGORY_SCALE, ENCODER_GAIN = 0.2, 4.0


def _fields(schema: Schema, kind: str) -> list[int]:
    """For each feature of a node or its graph, the rows that a table of its categories needs."""
    return [len(f.values) + 1 for level in ("nodes", "graphs") for f in schema.of_kind(level, kind)]


class NodeInput(FeatureInput):
    def __init__(self, schema: Schema, width: int, drops: bool, drops_dense: bool = False) -> None:
        super().__init__(len(_fields(schema, "number")), width, INPUT_DROPOUT * drops, drops_dense)
        sizes = _fields(schema, "category")
        self.categories = FeatureEmbedding(sizes, width, "sum") if sizes else None

    def embed(self, graphs: NodeGraphs) -> Tensor:
        """-> [N, C]"""
        nodes: Tensor = self(graphs.numbers)
        if self.categories is None:
            return nodes
        return nodes + CATEGORY_SCALE * self.categories(graphs.categories)

    def squared_norm(self) -> Tensor:
        """ZeRO-3 gathers a weight that is named, and none from `parameters()`."""
        weights = [self.table.weight, *([self.categories.table.weight] if self.categories else [])]
        return torch.stack([weight.square().sum() for weight in weights]).sum()


class SmoothedMlp(nn.Module):
    """For few labels and many features, where neighbours are alike (Gasteiger et al. 2019)."""

    def __init__(self, schema: Schema, outputs: int, hops: int, drops: bool) -> None:
        super().__init__()
        self.input, self.hops = NodeInput(schema, MLP_WIDTH, drops, drops_dense=hops > 0), hops
        self.dropout, self.head = ResidualDropout(MLP_DROPOUT * drops), Dense(MLP_WIDTH, outputs)

    def forward(self, graphs: NodeGraphs) -> Tensor:
        """-> [N, W]"""
        hidden = F.relu(self.input.embed(graphs))
        output = self.head(self.dropout(hidden))
        return graphs.incidences.smoothed(output, self.hops)

    def penalty(self, output: Tensor, batch: GraphBatch, targets: Targets) -> Tensor:
        """An L2 penalty on the input weights. With smoothing, the classes of all nodes, labelled or
        not, are also drawn to the sharpened ones of a second pass (Feng et al. 2020)."""
        total, graph_of = (
            batch.count * L2_PENALTY * self.input.squared_norm(),
            batch.graphs.graph_of,
        )
        if not (self.hops and targets.classes):
            return total
        with torch.no_grad():
            again = self(batch.graphs) / TEMPERATURE
        # A graph's nodes together weigh as much as its labels, whatever else the batch holds.
        nodes, labels = graph_of.bincount(), (~batch.targets.isnan()).sum(1).float()
        weights = (segment_sum(labels, graph_of[batch.asked], len(nodes)) / nodes)[graph_of, None]
        for index in targets.classes:
            noisy, sharp = (targets.logits(each, index).softmax(1) for each in (output, again))
            total = total + CONSISTENCY * (weights * (noisy - sharp).square()).sum()
        return total


class LinkInput(nn.Module):
    """The mean features of the edges or the hyperedge behind each link, and its direction."""

    def __init__(self, schema: Schema, width: int) -> None:
        super().__init__()
        self.sets = nn.ModuleDict({k: RowInput(schema, k, width) for k in ("edges", "hyperedges")})
        self.directions = nn.Linear(2, width, bias=False)

    def forward(self, graphs: NodeGraphs) -> Tensor:
        """-> [L, C]"""
        sets = torch.cat([self.sets[level](features) for level, features in graphs.sets.items()])
        (owners, links), count = graphs.links_of_sets, len(graphs.directions)
        sums = sum_rows(Rows(sets, owners), links, count)
        return sums / links.bincount(minlength=count)[:, None] + self.directions(graphs.directions)


class MessagePassing(nn.Module):
    """For many labels, or where neighbours differ."""

    def __init__(self, config: ModelSettings, schema: Schema, outputs: int, labels: bool) -> None:
        super().__init__()
        width, hops = config.width, config.graphs.label_hops + 1
        self.input = NodeInput(schema, width, config.dropout > 0)
        self.counts = NumberEmbedding(COUNTS, width)
        has_links = schema.directed or schema.features["edges"] or schema.features["hyperedges"]
        self.links = LinkInput(schema, width) if has_links else None
        self.labels = LabelInput(outputs, hops, width, of_nodes=True) if labels else None
        sizes = config.model_dump(include={"layers", "width", "mlp_width", "dropout"})
        self.encoder = IncidenceEncoder(**sizes)
        self.dropout, self.head = ResidualDropout(config.dropout), Dense(width, outputs)
        self.head.weight.data.mul_(HEAD_SCALE)

    def forward(self, batch: GraphBatch) -> Tensor:
        """-> [A, W]"""
        graphs: NodeGraphs = batch.graphs
        nodes = ENCODER_GAIN * self.input.embed(graphs) + self.counts(graphs.counts)
        if self.labels and batch.known:
            around = self.labels.scaled(batch.known)
            nodes = nodes + self.labels.own(batch.known.own) + self.labels.around(around.flatten(1))
        nodes = self.encoder(nodes, graphs.incidences, self.links(graphs) if self.links else None)
        output: Tensor = self.head(self.dropout(nodes.index_select(0, batch.asked))).float()
        return self.labels.with_votes(output, around, batch.asked) if self.labels else output


class NodeModel(nn.Module):
    shares: Tensor  # [K] of the learners' outputs, as validation chose them

    def __init__(self, config: ModelSettings, schema: Schema, targets: Targets) -> None:
        super().__init__()
        self._targets, self._settings = targets, config.graphs
        self.scales = FeatureScales(len(_fields(schema, "number")))
        self.mlps = nn.ModuleList(
            SmoothedMlp(schema, targets.width, h, config.dropout > 0) for h in (0, SMOOTHING_HOPS)
        )
        self.encoders = nn.ModuleList(
            MessagePassing(config, schema, targets.width, labels)
            for labels in [False, True][: 1 + config.graphs.label_inputs]
        )
        # With few labels an encoder learns them by heart, and then stops learning whom to trust.
        hops, reads = config.graphs.label_hops + 1, config.graphs.label_inputs
        self.trust = nn.Parameter(torch.zeros(hops, 1)) if reads else None
        # These stay if the intervals need every validation row.
        shares = F.pad(equal_shares(len(self.encoders)), (len(self.mlps), int(reads)))
        self.register_buffer("shares", shares)

    @property
    def reads_labels(self) -> bool:
        return self._settings.label_inputs and bool(self.shares[-READERS_OF_LABELS:].any())

    def fit(self, training: PackedGraphs) -> None:
        self.scales.fit_scales(features_of_nodes(training).numbers)
        graphs = self.prepare(training)
        for module in self.modules():
            if isinstance(module, MessagePassing):
                module.counts.fit_scales(graphs.counts)

    def prepare(self, packed: PackedGraphs) -> NodeGraphs:
        return node_graphs(packed, self.scales)

    def forward(self, batch: GraphBatch) -> Tensor:
        """In training, the sum of the learners' losses. Otherwise [A, 1 + K, W]: the stacked
        output, and then each learner's. With labels as inputs, a placebo follows: the last
        encoder's output if each node is given the labels of another."""
        of_all_nodes = [mlp(batch.graphs) for mlp in self.mlps]
        outputs = [nodes.index_select(0, batch.asked) for nodes in of_all_nodes]
        outputs += [encoder(batch) for encoder in self.encoders]
        if self.trust is not None:
            labels: Any = self.encoders[-1].labels
            outputs.append(votes(labels.scaled(batch.known), batch.asked, self.trust))
        if not self.training:
            found = with_stacked(torch.stack(outputs, 1), self.shares)
            if not batch.known:
                return found
            order = torch.randperm(len(batch.known.own), generator=torch.Generator().manual_seed(0))
            moved = KnownLabels(*(each[order.to(each.device)] for each in batch.known))
            return torch.cat([found, self.encoders[-1](replace(batch, known=moved))[:, None]], 1)
        loss, total = self._targets.loss, outputs[0].new_zeros(())
        if self._settings.label_inputs:  # These are scored only on the labels that they lack.
            hidden = batch.targets.masked_fill(batch.is_known[:, None], torch.nan)
            for _ in range(READERS_OF_LABELS):
                total = (
                    total + loss(outputs.pop(), hidden, batch.priors) / self._settings.hidden_share
                )
        for mlp, nodes in zip(self.mlps, of_all_nodes, strict=True):
            assert isinstance(mlp, SmoothedMlp)
            total = total + mlp.penalty(nodes, batch, self._targets)
        return sum((loss(output, batch.targets, batch.priors) for output in outputs), total)
