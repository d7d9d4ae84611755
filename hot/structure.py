"""Which entries a batch holds, and the indices that layers derive from that.

Shape letters: G graphs, N nodes, E entries of one table, A their arity.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hot.classes import EDGE, GRAPH, NODE, EquivalenceClass

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Structure:
    """The packed tables of a batch, without features. All layers of a model share one.

    The edge table starts with `num_pairs` edges, then their reverses in the same order, then the
    one-way edges.
    """

    num_graphs: int
    nodes_of: dict[int, Tensor]  # arity -> [A, E] node ids, which run across the batch
    graph_of: dict[int, Tensor]  # arity -> [E]
    num_pairs: int = 0
    _indices: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_tables(
        cls, batch: Tensor, num_graphs: int, tables: Mapping[int, Tensor], num_pairs: int = 0
    ) -> Self:
        """Trusts its input. `batch`: [N] graph of each node; `tables`: arity -> [A, E]."""
        device = batch.device
        nodes_of = {NODE: torch.arange(len(batch), device=device)[None], **tables}
        graph_of = {arity: batch[nodes[0]] for arity, nodes in nodes_of.items()}
        nodes_of[GRAPH] = batch.new_empty(0, num_graphs)
        graph_of[GRAPH] = torch.arange(num_graphs, device=device)
        return cls(num_graphs, nodes_of, graph_of, num_pairs)

    @classmethod
    def from_bonds(cls, batch: Tensor, num_graphs: int, bonds: Tensor) -> Self:
        """Undirected graphs. `bonds`: [2, E / 2], each edge in one direction only."""
        edges = torch.cat([bonds, bonds.flip(0)], dim=1)
        return cls.from_tables(batch, num_graphs, {EDGE: edges}, num_pairs=bonds.shape[1])

    def size(self, arity: int) -> int:
        return len(self.graph_of[arity])

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Builds an index on first use, and keeps it for the other layers."""
        if key not in self._indices:
            self._indices[key] = build()
        index: T = self._indices[key]
        return index

    def to(self, device: torch.device | str) -> Self:
        """A copy on `device`, with every index built so far."""
        nodes_of, graph_of, indices = tree_map_only(
            Tensor, lambda t: t.to(device), (self.nodes_of, self.graph_of, self._indices)
        )
        return replace(self, nodes_of=nodes_of, graph_of=graph_of, _indices=indices)

    def groups(self, of: EquivalenceClass) -> tuple[Tensor, Tensor, int]:
        """Numbers the matched nodes: the group of each input, of each output, and the count."""
        if not of.in_slots:
            return self.graph_of[of.in_arity], self.graph_of[of.out_arity], self.num_graphs
        inputs = self.nodes_of[of.in_arity][list(of.in_slots)]
        outputs = self.nodes_of[of.out_arity][list(of.out_slots)]
        group, count = number_tuples(torch.cat([inputs, outputs], dim=1), self.size(NODE))
        return group[: inputs.shape[1]], group[inputs.shape[1] :], count

    def member(self, of: EquivalenceClass) -> Tensor:
        """[E] each output's one member in a light class; one past the table if it has none."""

        def build() -> Tensor:
            inputs, outputs, count = self.groups(of)
            row_of_group = inputs.new_full((count,), len(inputs))
            row_of_group[inputs] = torch.arange(len(inputs), device=inputs.device)
            return row_of_group[outputs]

        return self.once(of, build)


def number_tuples(tuples: Tensor, num_nodes: int) -> tuple[Tensor, int]:
    """[A, E] -> [E] numbers that agree where the tuples do, and a bound on them."""
    number, count = tuples[0], num_nodes
    for slot in tuples[1:]:  # Renumbering after each slot keeps the keys within 64 bits.
        distinct, number = torch.unique(number * num_nodes + slot, return_inverse=True)
        count = len(distinct)
    return number, count
