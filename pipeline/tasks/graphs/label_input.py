"""Known labels as inputs of a model.

Shape letters: N nodes, A rows to predict, H hops, W outputs.
"""

import torch
from torch import Tensor, nn

from pipeline.tasks.graphs.batch import GraphBatch
from pipeline.tasks.inputs import MAX_DEVIATIONS

TRUST_SCALE = 10  # Adam's steps are about the learning rate, too small for these few weights.
HEAD_SCALE = 0.1  # A small initial head keeps its noise below the labels' signal.


class LabelInput(nn.Module):
    """The labels around a node are also added to its output, with one weight for each hop. A few
    labels then suffice to learn how far to trust the neighbours."""

    scale: Tensor  # [H, 1]

    def __init__(self, outputs: int, hops: int, width: int, of_nodes: bool, ends: int = 1) -> None:
        """A node has the labels of directed edges once for each of their two `ends`."""
        super().__init__()
        self.own = nn.Linear(ends * (outputs + 1), width, bias=False)
        self.around = nn.Linear(hops * outputs, width, bias=False)
        self.trust = nn.Parameter(torch.zeros(hops, 1)) if of_nodes else None
        self.register_buffer("scale", torch.ones(hops, 1))

    def fit(self, batch: GraphBatch) -> None:
        assert batch.known
        around, hidden = batch.known.around, batch.asked[~batch.is_known]
        squares = (around if self.trust is None else around[hidden]).square().mean((0, 2))
        self.scale.copy_(torch.where(squares > 1e-10, squares.rsqrt(), 1)[:, None])

    def scaled(self, around: Tensor) -> Tensor:
        """[N, H, W] -> [N, H, W]"""
        return (around * self.scale).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def with_votes(self, output: Tensor, batch: GraphBatch) -> Tensor:
        """[A, W] -> [A, W]"""
        return output if self.trust is None else output + self.votes(batch, self.trust)

    def votes(self, batch: GraphBatch, trust: Tensor) -> Tensor:
        """[H, 1] -> [A, W]"""
        assert batch.known
        around = self.scaled(batch.known.around.index_select(0, batch.asked))
        return TRUST_SCALE * (around * trust).sum(1)
