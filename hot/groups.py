"""The groups of one attention class: its queries and its members, each sorted by group.

A query row is an output entry. A member row is an input entry; where a group also holds its
matched node, the nodes' rows come first.

Shape letters: R rows of one side, V member rows, G groups.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from hot.classes import EDGE, NODE, EquivalenceClass
from hot.structure import Structure
from hot.tuples import pick, stable_order
from hot.wiring import key_arity, value_arities


class Runs(NamedTuple):
    rows: Tensor  # [R] group after group
    ptr: Tensor  # [G + 1] where each group starts in `rows`

    @classmethod
    def of(cls, group_of_row: Tensor, count: int) -> "Runs":
        ptr = group_of_row.new_zeros(count + 1)
        torch.cumsum(group_of_row.bincount(minlength=count), 0, out=ptr[1:])
        return cls(stable_order(group_of_row, count), ptr)


class Groups:
    """Each side is sorted on first use, once for all classes that group a table alike."""

    def __init__(self, c: EquivalenceClass, kernel: bool, structure: Structure) -> None:
        self.of, self.structure = c, structure
        self._of_input, self.of_query, self.count = structure.groups(c)
        self._holds_node = len(value_arities(c, kernel)) > 1
        # With two matched slots, the groups' numbers depend on both tables.
        numbering = c if len(c.in_slots) > 1 else None
        own_outputs = structure.outputs is None
        self.query_side: Hashable = (c.out_arity, c.out_slots, numbering, False, own_outputs)
        self.member_side: Hashable = (c.in_arity, c.in_slots, numbering, self._holds_node, True)

    def queries(self) -> Runs:
        return self.structure.once(self.query_side, lambda: Runs.of(self.of_query, self.count))

    def members(self) -> Runs:
        return self.structure.once(
            self.member_side, lambda: Runs.of(self._with_nodes(self._of_input), self.count)
        )

    def keys_of(self, members: Tensor) -> Tensor:
        """The key row of each of these member rows."""
        if key_arity(self.of) == self.of.in_arity:
            return members
        far_nodes = self.structure.nodes_of[EDGE][self.of.free_slots[0]]
        return pick(self._with_nodes(far_nodes), members)

    def is_excluded(self, queries: Tensor, members: Tensor) -> Tensor:
        """For softmax: whether an unmatched node of the member lies in the output. Broadcasts."""
        shape = torch.broadcast_tensors(queries, members)[0].shape
        found = queries.new_zeros(shape, dtype=torch.bool)
        for own in self.structure.target.nodes_at(self.of.out_arity):
            for other in self.structure.nodes_at(self.of.in_arity, self.of.free_slots):
                found |= own[queries] == other[members]
        return found

    def _with_nodes(self, of_input: Tensor) -> Tensor:
        """-> [V]. A node is its own group's number and its own key row."""
        if not self._holds_node:
            return of_input
        return torch.cat([self.structure.nodes_of[NODE][0], of_input])
