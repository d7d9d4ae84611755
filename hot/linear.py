"""The light linear layer: each output adds up maps of the entries that lie within it.

Shape letters: E entries of one table, G graphs, I input channels, O output channels.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.classes import EDGE, GRAPH, NODE, EquivalenceClass, classes_between
from hot.structure import Structure
from hot.tensor import SparseTensor


class LightLinear(nn.Module):
    """The light L(k→l). `out_widths` gives the output tables, arity -> width.

    `weight` stacks an [O, I] block for each of `classes`, and `bias` an [O] block for each output
    table: DeepSpeed pays for every parameter tensor, whatever its size. `unbiased` gives, for an
    output table, how many of its last channels have no bias.
    """

    def __init__(
        self,
        in_arities: Sequence[int],
        in_width: int,
        out_widths: Mapping[int, int],
        fan_out: int | None = None,
        unbiased: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.out_widths = dict(sorted(out_widths.items()))
        self.classes = [
            c
            for c in classes_between(in_arities, self.out_widths)
            if c.out_arity == GRAPH or c.is_light
        ]
        # Classes that read the same table in the same way share one matrix product.
        self._products = [list(run) for _, run in groupby(self.classes, key=_reading)]
        self.weight = nn.Parameter(torch.empty(sum(self._widths(self.classes)), in_width))
        self.bias_widths = {a: w - (unbiased or {}).get(a, 0) for a, w in self.out_widths.items()}
        self.bias = nn.Parameter(torch.zeros(sum(self.bias_widths.values())))
        fans = len(self.classes) * in_width + (fan_out or max(self.out_widths.values()))
        nn.init.normal_(self.weight, std=math.sqrt(2 / fans))

    def prepare(self, structure: Structure) -> None:
        """Builds now the indices that `forward` would build."""
        for c in self.classes:
            if _reading(c)[1] == "lookup" and not c.is_identity:
                structure.member(c)

    def forward(self, x: SparseTensor) -> SparseTensor:
        structure = x.structure
        weights = self.weight.split([sum(self._widths(run)) for run in self._products])
        terms: dict[int, list[Tensor]] = {arity: [] for arity in self.out_widths}
        for classes, weight in zip(self._products, weights, strict=True):
            arity, way = _reading(classes[0])
            table = x.tables[arity]
            if way == "mean":
                terms[GRAPH].append(F.linear(_graph_means(table, arity, structure), weight))
            elif way == "pair":
                terms[EDGE].append(_self_and_reverse(table, weight, structure.num_pairs))
            else:  # Multiplying before the lookup pays once a node, not once for each of its edges.
                products = F.linear(table, weight).split(self._widths(classes), dim=1)
                for c, product in zip(classes, products, strict=True):
                    terms[c.out_arity].append(_look_up(product, c, structure))
        return x.with_tables({a: sum(terms[a], bias) for a, bias in self.biases().items()})

    def biases(self) -> dict[int, Tensor]:
        """arity -> [O]"""
        parts = zip(
            self.out_widths.items(), self.bias.split([*self.bias_widths.values()]), strict=True
        )
        return {arity: F.pad(bias, (0, width - len(bias))) for (arity, width), bias in parts}

    def _widths(self, classes: list[EquivalenceClass]) -> list[int]:
        return [self.out_widths[c.out_arity] for c in classes]


def _reading(c: EquivalenceClass) -> tuple[int, str]:
    if not c.is_light:
        return c.in_arity, "mean"
    return c.in_arity, "pair" if c.in_arity == c.out_arity == EDGE else "lookup"


def _graph_means(table: Tensor, arity: int, structure: Structure) -> Tensor:
    """[E, I] -> [G, I]; zero for a graph with no such entry."""
    graph = structure.graph_of[arity]
    totals = table.new_zeros(structure.num_graphs, table.shape[1]).index_add(0, graph, table)
    counts = graph.new_zeros(structure.num_graphs).index_add(0, graph, torch.ones_like(graph))
    return totals / counts.clamp_min(1)[:, None]


def _self_and_reverse(edges: Tensor, weight: Tensor, num_pairs: int) -> Tensor:
    """[E, I], [2 O, I] -> [E, O], with two products for a pair of edges in place of four."""
    own, reverse = weight.chunk(2)
    forth, back, one_way = edges.split([num_pairs, num_pairs, len(edges) - 2 * num_pairs])
    shared = F.linear(forth + back, (own + reverse) / 2)
    opposed = F.linear(forth - back, (own - reverse) / 2)
    return torch.cat([shared + opposed, shared - opposed, F.linear(one_way, own)])


def _look_up(table: Tensor, c: EquivalenceClass, structure: Structure) -> Tensor:
    """Each output's member, or zero if the input lacks it."""
    if c.is_identity:
        return table
    if c.in_arity != NODE:  # A node is never missing.
        table = F.pad(table, (0, 0, 0, 1))
    return table.index_select(0, structure.member(c))
