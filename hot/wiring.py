"""Turns the attention classes of a layer into one problem: queries, and the groups they read.

Each table of entries gets a query, key or value for each class that it takes part in. Laid end to
end, entry by entry and table by table, these are the Q query rows, K key rows and V value rows.
A value row is one member of one group.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hot.classes import EDGE, NODE, EquivalenceClass, Signature, classes_between
from hot.structure import Structure

ClassesByTable = dict[int, list[EquivalenceClass]]


class Groups(NamedTuple):
    total: int
    of_query: Tensor  # [Q]
    of_member: Tensor  # [V]
    key_of_member: Tensor  # [V] key row


@dataclass(frozen=True)
class Wiring:
    signature: Signature
    kernel: bool

    @cached_property
    def classes(self) -> list[EquivalenceClass]:
        return [c for c in classes_between(*self.signature) if not c.is_light]

    @cached_property
    def queries(self) -> ClassesByTable:
        return self._by_table(lambda c: [c.out_arity])

    @cached_property
    def keys(self) -> ClassesByTable:
        return self._by_table(lambda c: [_key_arity(c)])

    @cached_property
    def values(self) -> ClassesByTable:
        """In kernel attention a local group of edges also holds its matched node."""
        return self._by_table(
            lambda c: [c.in_arity, NODE] if self.kernel and _is_local_edge(c) else [c.in_arity]
        )

    def groups(self, structure: Structure) -> Groups:
        numbered = {c: structure.groups(c) for c in self.classes}
        *starts, count = accumulate((count for _, _, count in numbered.values()), initial=0)
        first_group = dict(zip(self.classes, starts, strict=True))
        key_counts = (structure.size(arity) * len(cs) for arity, cs in self.keys.items())
        first_key = dict(zip(self.keys, accumulate(key_counts, initial=0), strict=False))

        def group_of_member(arity: int, c: EquivalenceClass) -> Tensor:
            group = numbered[c][0] if arity == c.in_arity else structure.nodes_of[NODE][0]
            return first_group[c] + group

        def key_of_member(arity: int, c: EquivalenceClass) -> Tensor:
            table = _key_arity(c)
            if table == arity:
                entry = torch.arange(structure.size(arity), device=numbered[c][0].device)
            else:
                entry = structure.nodes_of[EDGE][c.free_slots[0]]
            return first_key[table] + entry * len(self.keys[table]) + self.keys[table].index(c)

        return Groups(
            count,
            _rows(self.queries, lambda _, c: first_group[c] + numbered[c][1]),
            _rows(self.values, group_of_member),
            _rows(self.values, key_of_member),
        )

    def exclusion(self, structure: Structure) -> Callable[[Tensor, Tensor], Tensor]:
        """A test of query rows against value rows, which broadcast.

        It is true where an unmatched node of the member lies in the output entry.
        """
        outputs = {arity: structure.target.nodes_at(arity) for arity in self.queries}
        out_slots = max(map(len, outputs.values()))
        free_slots = max(self.signature.in_arities)

        def padded(nodes: Tensor, slots: int, filler: int) -> Tensor:
            return F.pad(nodes.T, (0, slots - len(nodes)), value=filler)

        taken = _rows(self.queries, lambda arity, _: padded(outputs[arity], out_slots, -1))
        free = _rows(
            self.values, lambda a, c: padded(structure.nodes_at(a, c.free_slots), free_slots, -2)
        )

        def is_excluded(query: Tensor, member: Tensor) -> Tensor:
            found = query.new_zeros(
                torch.broadcast_shapes(query.shape, member.shape), dtype=torch.bool
            )
            for own, other in product(taken[query].unbind(-1), free[member].unbind(-1)):
                found |= own == other
            return found

        return is_excluded

    def _by_table(self, tables_of: Callable[[EquivalenceClass], list[int]]) -> ClassesByTable:
        arities = sorted({arity for c in self.classes for arity in tables_of(c)})
        return {arity: [c for c in self.classes if arity in tables_of(c)] for arity in arities}


def _is_local_edge(c: EquivalenceClass) -> bool:
    return c.in_arity == EDGE and len(c.in_slots) == 1


def _key_arity(c: EquivalenceClass) -> int:
    """A key is read at the member, but for a local class of edges at the edge's far node."""
    return NODE if _is_local_edge(c) else c.in_arity


def _rows(tables: ClassesByTable, column: Callable[[int, EquivalenceClass], Tensor]) -> Tensor:
    """Lays a value for each (entry, class) out in row order."""
    return torch.cat(
        [
            torch.stack([column(arity, c) for c in classes], dim=1).flatten(0, 1)
            for arity, classes in tables.items()
        ]
    )
