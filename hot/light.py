"""The light linear layer: each output adds up maps of the entries that lie within it.

Shape letters: E entries of one table, I input channels, O output channels.
"""

import math
from collections.abc import Container, Mapping
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.classes import EDGE, GRAPH, NODE, EquivalenceClass, Signature, classes_between
from hot.cpu import linear
from hot.mirrored import self_and_reverse
from hot.structure import Structure
from hot.tensor import SparseTensor


class LightLinear(nn.Module):
    """The light L(k→l). `out_width` is one width, or one for each output table.

    `weight` stacks an [O, I] block for each of `classes`, and `bias` an [O] block for each output
    table: DeepSpeed pays for every parameter tensor, whatever its size. `unbiased` gives, for an
    output table, how many of its last channels have no bias.
    """

    def __init__(
        self,
        signature: Signature,
        in_width: int,
        out_width: int | Mapping[int, int],
        fan_out: int | None = None,
        unbiased: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.out_widths = {
            arity: out_width if isinstance(out_width, int) else out_width[arity]
            for arity in sorted(signature.out_arities)
        }
        self.classes = [
            c for c in classes_between(*signature) if c.out_arity == GRAPH or c.is_light
        ]
        self.weight = nn.Parameter(torch.empty(sum(self._widths(self.classes)), in_width))
        self.bias_widths = {a: w - (unbiased or {}).get(a, 0) for a, w in self.out_widths.items()}
        self.bias = nn.Parameter(torch.zeros(sum(self.bias_widths.values())))
        fan_out = fan_out or max(self.out_widths.values())
        nn.init.normal_(self.weight, std=xavier_std(len(self.classes) * in_width, fan_out))

    def prepare(self, structure: Structure, arities: Container[int] | None = None) -> None:
        """Builds now the indices that `forward` would build."""
        for way, classes in self._products(structure, arities):
            for c in classes:
                if way == "lookup" and not _is_in_place(c, structure):
                    structure.member(c)

    def forward(self, x: SparseTensor, arities: Container[int] | None = None) -> SparseTensor:
        """Makes the tables in `arities`, or all."""
        structure, products = x.structure, self._products(x.structure, arities)
        weights = self.weight.split([sum(self._widths(classes)) for _, classes in products])
        terms: dict[int, list[Tensor]] = {arity: [] for arity in self.out_widths}
        for (way, classes), weight in zip(products, weights, strict=True):
            first, table = classes[0], x.tables[classes[0].in_arity]
            if way == "mean":
                terms[first.out_arity].append(linear(_means(table, first, structure), weight))
            elif way == "pair":
                terms[EDGE].append(self_and_reverse(table, weight, structure.num_pairs))
            elif way == "lookup":  # Multiplying first pays once a node, not once for each edge.
                parts = linear(table, weight).split(self._widths(classes), dim=1)
                for c, part in zip(classes, parts, strict=True):
                    terms[c.out_arity].append(_look_up(part, c, structure))
        tables = {a: _total(terms[a], bias) for a, bias in self.biases().items() if terms[a]}
        return SparseTensor(tables, structure.target)

    def biases(self) -> dict[int, Tensor]:
        """arity -> [O]"""
        parts = zip(
            self.out_widths.items(), self.bias.split([*self.bias_widths.values()]), strict=True
        )
        return {arity: F.pad(bias, (0, width - len(bias))) for (arity, width), bias in parts}

    def _products(
        self, structure: Structure, arities: Container[int] | None
    ) -> list[tuple[str, list[EquivalenceClass]]]:
        """Classes that read the same table in the same way share one matrix product."""

        def way(c: EquivalenceClass) -> str:
            if arities is not None and c.out_arity not in arities:
                return "unused"
            if c.is_pooled or not c.is_light:
                return "mean"
            is_own_edge = c.in_arity == c.out_arity == EDGE and structure.outputs is None
            return "pair" if is_own_edge else "lookup"

        runs = groupby(self.classes, key=lambda c: (c.in_arity, way(c)))
        return [(how, list(classes)) for (_, how), classes in runs]

    def _widths(self, classes: list[EquivalenceClass]) -> list[int]:
        return [self.out_widths[c.out_arity] for c in classes]


def xavier_std(fan_in: int, fan_out: int) -> float:
    return math.sqrt(2 / (fan_in + fan_out))


def _means(table: Tensor, c: EquivalenceClass, structure: Structure) -> Tensor:
    """[E, I] -> [outputs, I] over a graph's entries or a hyperedge's members; zero if none."""
    output, count = structure.graph_of[c.in_arity], structure.target.size(c.out_arity)
    if c.is_pooled and (members := structure.target.members):
        table, output = table.index_select(0, members.nodes), members.hyperedge
    wide = table.to(torch.promote_types(table.dtype, torch.float32))
    totals = wide.new_zeros(count, table.shape[1]).index_add(0, output, wide)
    counts = output.new_zeros(count).index_add(0, output, torch.ones_like(output))
    return (totals / counts.clamp_min(1)[:, None]).to(table.dtype)


def _total(terms: list[Tensor], bias: Tensor) -> Tensor:
    """Adds up in the last term. Only a sole term is ever a part of a wider product."""
    *others, last = terms
    total = last.add_(bias.to(last.dtype)) if others else last + bias.to(last.dtype)
    for term in others:
        total.add_(term)
    return total


def _is_in_place(c: EquivalenceClass, structure: Structure) -> bool:
    return c.is_identity and structure.outputs is None


def _look_up(table: Tensor, c: EquivalenceClass, structure: Structure) -> Tensor:
    """Each output's member, or zero if the input lacks it."""
    if _is_in_place(c, structure):
        return table
    if c.in_arity != NODE:  # A node is never missing.
        table = F.pad(table, (0, 0, 0, 1))
    return table.index_select(0, structure.member(c))
