"""A sparse tensor: one table of features for each arity.

Shape letters: G graphs, N nodes, E edges, C channels.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hot.classes import EDGE, GRAPH, NODE
from hot.structure import Structure, number_tuples


# A named tuple, because ZeRO-3 finds a module's outputs only inside tuples, lists and dicts.
class SparseTensor(NamedTuple):
    tables: dict[int, Tensor]  # arity -> [entries, C], in the structure's order
    structure: Structure
    edge_rows: Tensor | None = None  # [E] where each of the caller's edges is stored

    @classmethod
    def from_graph(
        cls,
        x: Tensor,
        edge_index: Tensor,
        edge_attr: Tensor,
        batch: Tensor | None = None,
        num_graphs: int | None = None,
    ) -> "SparseTensor":
        """x: [N, C]; edge_index: [2, E], sources first; edge_attr: [E, C]; batch: [N]."""
        if batch is None:
            batch = edge_index.new_zeros(len(x))
        if num_graphs is None:
            num_graphs = int(batch.max()) + 1 if len(batch) else 0
        _check_graph(x, edge_index, edge_attr, batch)
        order, num_pairs = _pair_edges(edge_index, len(x))
        structure = Structure.from_tables(
            batch, num_graphs, {EDGE: edge_index[:, order]}, num_pairs
        )
        return cls({NODE: x, EDGE: edge_attr[order]}, structure, order.argsort())

    @property
    def graphs(self) -> Tensor:
        """[G, C]"""
        return self.tables[GRAPH]

    @property
    def nodes(self) -> Tensor:
        """[N, C]"""
        return self.tables[NODE]

    @property
    def edges(self) -> Tensor:
        """[E, C], in the order in which the edges were given."""
        return self.tables[EDGE] if self.edge_rows is None else self.tables[EDGE][self.edge_rows]

    def with_tables(self, tables: dict[int, Tensor]) -> "SparseTensor":
        return self._replace(tables=tables)

    def map(self, function: Callable[[Tensor], Tensor]) -> "SparseTensor":
        return self.with_tables({arity: function(table) for arity, table in self.tables.items()})

    def plus(self, other: "SparseTensor") -> "SparseTensor":
        return self.with_tables({a: table + other.tables[a] for a, table in self.tables.items()})


def _check_graph(x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> None:
    if edge_index.shape != (2, len(edge_attr)) or batch.shape != (len(x),):
        raise ValueError(
            f"{len(x)} nodes and {len(edge_attr)} edges need batch of shape [{len(x)}] and "
            f"edge_index of shape [2, {len(edge_attr)}], "
            f"not {list(batch.shape)} and {list(edge_index.shape)}"
        )

    def refuse(faulty: Tensor, fault: str) -> None:
        if faulty.any():
            edge = int(faulty.nonzero()[0])
            raise ValueError(f"edge {edge}, {tuple(edge_index[:, edge].tolist())}, {fault}")

    source, target = edge_index
    refuse(((edge_index < 0) | (edge_index >= len(x))).any(0), f"is outside the {len(x)} nodes")
    refuse(source == target, "is a self-loop; put its features on the node")
    refuse(batch[source] != batch[target], "joins two graphs")
    number, _ = number_tuples(edge_index, len(x))
    refuse(number.bincount()[number] > 1, "is repeated; merge the copies")


def _pair_edges(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, int]:
    """[E] the order `Structure` wants (edges, their reverses, one-way edges), and the pairs."""
    number, _ = number_tuples(edge_index.sort(dim=0).values, num_nodes)
    is_paired = number.bincount()[number] == 2
    part = torch.where(is_paired, (edge_index[0] > edge_index[1]).long(), 2)
    return (part * len(number) + number).argsort(), int(is_paired.sum()) // 2
