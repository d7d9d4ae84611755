"""Layers that take the incidence layer's place, with its inputs, kernels and head.

Shape letters: N nodes, S hyperedges, L links, C channels, H heads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.incidence import IncidenceLayer, Incidences
from hot.operators import Dense, ResidualDropout, Rows, norm, sum_activated, sum_rows, take_rows
from hot.segment import segment_logsumexp

HEADS = 4


class GcnLayer(nn.Module):
    """A GCN with normalisation, dropout and a residual (Luo et al. 2024). A hyperedge sends the
    mean of its members, as in HGNN (Feng et al. 2019)."""

    def __init__(self, width: int, _mlp_width: int, dropout: float) -> None:
        super().__init__()
        self.around, self.own = Dense(width, width), Dense(width, width)
        self.dropout = ResidualDropout(dropout)

    def convolved(self, nodes: Tensor, index: Incidences) -> Tensor:
        scaled = nodes * (scale := (index.degrees + 1).rsqrt())
        sent = Rows(torch.cat([scaled, index.means(scaled)]), index.links[1])
        return scale * (scaled + sum_rows(sent, index.links[0], len(nodes)))

    def forward(self, nodes: Tensor, index: Incidences, _links: Tensor | None) -> Tensor:
        hidden = self.around(self.convolved(nodes, index), self.own(nodes))
        return self.dropout(F.relu(norm(hidden)), nodes)


class PlainGcnLayer(GcnLayer):
    """As in Kipf and Welling 2017, which suits Cora best. The input layer has the weights."""

    def forward(self, nodes: Tensor, index: Incidences, _links: Tensor | None) -> Tensor:
        return self.dropout(F.relu(self.convolved(nodes, index)))


class EdHnnLayer(nn.Module):
    """ED-HNN (Wang et al. 2023), with one linear map in place of each MLP. `EdHnn` shares it."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.phi, self.rho = Dense(width, width), Dense(width, width)
        self.update, self.dropout = Dense(width, width), ResidualDropout(dropout)

    def forward(self, nodes: Tensor, first: Tensor, index: Incidences) -> Tensor:
        values = self.phi(normed := norm(nodes))
        senders = torch.cat([values, index.means(values)])
        received = sum_activated(None, self.rho(normed), senders, index.links)
        mixed = (received / index.degrees.clamp_min(1) + first) / 2
        return self.dropout(F.relu(self.update(norm(mixed))))


class EdHnn(nn.Module):
    def __init__(self, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.layers, self.layer = layers, EdHnnLayer(width, dropout)

    def forward(self, nodes: Tensor, index: Incidences, _links: Tensor | None) -> Tensor:
        first = nodes = F.relu(nodes)
        for _ in range(self.layers):
            nodes = self.layer(nodes, first, index)
        return nodes


class AttentionLayer(IncidenceLayer):
    """A softmax over each node's links weighs the messages, as in GATv2."""

    def __init__(self, width: int, mlp_width: int, dropout: float) -> None:
        super().__init__(width, mlp_width, dropout)
        self.scores = Dense(width, HEADS)

    def aggregated(
        self, links: Tensor | None, receivers: Tensor, senders: Tensor, index: Incidences
    ) -> Tensor:
        nodes, sources = index.links
        messages = F.silu(take_rows(receivers, nodes) + take_rows(senders, sources))
        scores = self.scores(messages)  # [L, H]
        weights = (scores - segment_logsumexp(scores, nodes, len(receivers))[nodes]).exp()
        weighted = (messages.unflatten(1, (HEADS, -1)) * weights[..., None]).flatten(1)
        return sum_rows(Rows(weighted), nodes, len(receivers))
