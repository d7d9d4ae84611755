"""The incidence encoder: from nodes to hyperedges and back, at a cost linear in the members.

`reference.incidence_layer` has the formula. Every aggregation is a mean, so a sample of a node's
hyperedges, or of their members, needs no rescaling.

Shape letters: N nodes, R receivers, E directed edges, S hyperedges, M members of all of them,
L links, C channels. The receivers are the first nodes. In a whole graph, R = N and L = E + M.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.operators import Dense, ResidualDropout, Rows, norm, sum_activated, sum_rows
from hot.segment import at_least_fp32

SMOOTHING_HOPS, RESTART, SELF_LOOP = 8, 0.2, 0.5
# Gives the links' features in consecutive pieces, so that a layer never holds them all.
LinkPieces = Callable[[], Iterable[Tensor]]


class Incidences(NamedTuple):
    """A link carries a message to a node: along an edge, or from a hyperedge that holds it."""

    links: Tensor  # [2, L] the node, and its sender: another node, or N + a hyperedge
    members: Tensor  # [2, M] the node, and the hyperedge
    degrees: Tensor  # [R, 1] a receiver's links
    sizes: Tensor  # [S, 1] of the members listed
    log_sizes: Tensor  # [S, 1] an input, which a sampler takes from the whole hyperedges

    @classmethod
    def of(cls, num_nodes: int, edges: Tensor, members: Tensor, sizes: Tensor) -> "Incidences":
        """`edges` [2, E] are sources and targets. `members` [M] lists hyperedges of `sizes` [S]."""
        hyperedge = torch.repeat_interleave(sizes)
        links = torch.cat([edges.flip(0), torch.stack([members, num_nodes + hyperedge])], 1)
        degrees = links[0].bincount(minlength=num_nodes)[:, None].float()
        sizes = sizes[:, None].float()
        return cls(links, torch.stack([members, hyperedge]), degrees, sizes, sizes.log())

    @classmethod
    def of_sample(
        cls, receivers: int, links: Tensor, members: Tensor, counts: Tensor, sizes: Tensor
    ) -> "Incidences":
        """A directed sample: a hyperedge may send to a node that is not among its sampled members.

        `links` [2, L] go to the first `receivers` nodes, and a layer gives only those. `members`
        [M] lists `counts` [S] of the members of each hyperedge, which has `sizes` [S] in all."""
        degrees = links[0].bincount(minlength=receivers)[:, None].float()
        members = torch.stack([members, torch.repeat_interleave(counts)])
        return cls(links, members, degrees, counts[:, None].float(), sizes[:, None].float().log())

    def means(self, nodes: Tensor) -> Tensor:
        """[N, C] -> [S, C] over each hyperedge's members"""
        return sum_rows(Rows(nodes, self.members[0]), self.members[1], len(self.sizes)) / self.sizes

    def smoothed(self, nodes: Tensor, hops: int = SMOOTHING_HOPS) -> Tensor:
        """[N, C] -> [N, C] by personalised PageRank. Each hop has a residual to the input."""
        first = nodes = at_least_fp32(nodes)
        (receivers, senders), step = self.links, (1 - RESTART) / (self.degrees + SELF_LOOP)
        for _ in range(hops):
            sent = Rows(torch.cat([nodes, self.means(nodes)]), senders)
            received = sum_rows(sent, receivers, len(nodes)) + SELF_LOOP * nodes
            nodes = RESTART * first + step * received
        return nodes


class IncidenceLayer(nn.Module):
    def __init__(self, width: int, mlp_width: int, dropout: float) -> None:
        super().__init__()
        self.from_nodes = Dense(width, 2 * width)
        self.from_size = nn.Parameter(torch.zeros(width))
        self.mlp_in, self.mlp_out = Dense(2 * width, mlp_width), Dense(mlp_width, width)
        self.dropout = ResidualDropout(dropout)

    def forward(
        self, nodes: Tensor, index: Incidences, links: Tensor | LinkPieces | None = None
    ) -> Tensor:
        """[N, C], and the links' own features [L, C] -> [R, C]"""
        as_receiver, values = at_least_fp32(self.from_nodes(normed := norm(nodes))).chunk(2, 1)
        hyperedges = torch.addcmul(index.means(values), index.log_sizes, self.from_size)
        if (kept := len(index.degrees)) < len(nodes):
            nodes, normed, as_receiver = nodes[:kept], normed[:kept], as_receiver[:kept]
        received = self.aggregated(links, as_receiver, torch.cat([values, hyperedges]), index)
        hidden = F.silu(self.mlp_in(torch.cat([normed, received], 1)))
        return self.mlp_out(self.dropout(hidden), nodes)

    def aggregated(
        self,
        links: Tensor | LinkPieces | None,
        receivers: Tensor,
        senders: Tensor,
        index: Incidences,
    ) -> Tensor:
        """[L, C], [R, C], [N + S, C] -> [R, C]"""
        if not callable(links):
            sums = sum_activated(links, receivers, senders, index.links)
        else:
            sums, ends = torch.zeros_like(receivers), index.links
            for piece in links():
                sums = sums + sum_activated(piece, receivers, senders, ends[:, : len(piece)])
                ends = ends[:, len(piece) :]
        return sums / index.degrees.clamp_min(1)


class IncidenceEncoder(nn.Module):
    """From nodes [N, C] to the last layer's receivers [R, C], which are normalised."""

    def __init__(
        self, layers: int, width: int, *, mlp_width: int | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            IncidenceLayer(width, mlp_width or width, dropout) for _ in range(layers)
        )

    def forward(
        self,
        nodes: Tensor,
        index: Incidences | Sequence[Incidences],
        links: Tensor | LinkPieces | None = None,
    ) -> Tensor:
        """`index` serves every layer, or is a block for each, whose receivers are the nodes of the
        next. `links` then lists the features of each block's links in turn."""
        nodes, own = at_least_fp32(nodes), [links] * len(self.layers)
        if isinstance(index, Incidences):
            index = [index] * len(self.layers)
        elif links is not None and index:
            assert isinstance(links, Tensor)
            own = [*links.split([block.links.shape[1] for block in index])]
        for layer, block, of_links in zip(self.layers, index, own, strict=True):
            nodes = layer(nodes, block, of_links)
        return norm(nodes)
