"""The linear layer L(k→l), and the model that stacks it.

Shape letters: U outputs of one table, I input channels, O output channels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from hot.classes import Order, Signature, classes_between
from hot.cpu import Dropout, linear
from hot.light import LightLinear, xavier_std
from hot.means import MeanPlan, class_means, plan_means
from hot.stack import prepare_layers, run_layers, steps_of
from hot.structure import Structure
from hot.tensor import SparseTensor


class Linear(nn.Module):
    """L(k→l): a bias, and for each class a linear map of the mean of its members.

    With `light`, only the classes whose members lie within the output. Into a graph, the two agree.
    """

    def __init__(
        self,
        in_order: Order,
        out_order: Order,
        in_width: int,
        out_width: int,
        *,
        light: bool = False,
    ) -> None:
        super().__init__()
        self.signature, self.in_width = Signature.between(in_order, out_order), in_width
        self.light = LightLinear(self.signature, in_width, out_width)
        others = [c for c in classes_between(*self.signature) if c not in self.light.classes]
        self.classes = [] if light else others
        self.weight: nn.Parameter | None = None  # [classes, O, I]
        if self.classes:
            std = xavier_std((len(self.light.classes) + len(self.classes)) * in_width, out_width)
            nn.init.normal_(self.light.weight, std=std)
            self.weight = nn.Parameter(std * torch.randn(len(self.classes), out_width, in_width))

    def prepare(self, structure: Structure) -> None:
        """Builds every index that `forward` needs."""
        structure.require(self.signature)
        self.light.prepare(structure)
        if self.classes:
            self._plan(structure)

    def forward(self, x: SparseTensor) -> SparseTensor:
        x = x.as_input(self.signature, self.in_width)
        y: SparseTensor = self.light(x)
        if self.weight is None:
            return y
        tables, means = dict(y.tables), class_means(x.tables, self._plan(x.structure))
        for c, weight in zip(self.classes, self.weight, strict=True):
            tables[c.out_arity] = tables[c.out_arity] + linear(means[c], weight)
        return y.with_tables(tables)

    def _plan(self, structure: Structure) -> MeanPlan:
        signature = self.signature
        return structure.once(("means", signature), lambda: plan_means(signature, structure))


class EquivariantMLP(nn.Module):
    """MLPπ: a full linear layer and a ReLU for each step in `orders`, then a linear map.

    `orders=[1, 1, 0]` is DeepSets. With `out_width=None` there is no last map.
    """

    def __init__(
        self,
        orders: Sequence[Order],
        in_width: int,
        width: int,
        out_width: int | None,
        *,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            Linear(*step, width if depth else in_width, width)
            for depth, step in enumerate(steps_of(orders))
        )
        self.dropout = Dropout(dropout)
        self.output = nn.Identity() if out_width is None else nn.Linear(width, out_width)

    def prepare(self, structure: Structure) -> None:
        """Builds every index that `forward` needs."""
        prepare_layers(self.layers, structure)

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = run_layers(self.layers, x, lambda layer, h: layer(h).map(F.relu).map(self.dropout))
        return y.map(self.output)
