"""Equivalence classes: the ways in which an input entry can share nodes with an output entry."""

from collections.abc import Iterable
from itertools import combinations, permutations
from typing import NamedTuple

GRAPH, NODE, EDGE = 0, 1, 2


class EquivalenceClass(NamedTuple):
    """Slot `in_slots[i]` of a member names the same node as slot `out_slots[i]` of the output."""

    in_arity: int
    out_arity: int
    in_slots: tuple[int, ...]
    out_slots: tuple[int, ...]

    @property
    def is_light(self) -> bool:
        """Every input slot is matched, so an output has one member at most."""
        return len(self.in_slots) == self.in_arity

    @property
    def is_identity(self) -> bool:
        return self.in_arity == self.out_arity and self.out_slots == tuple(range(self.in_arity))

    @property
    def free_slots(self) -> list[int]:
        """The input slots that are not matched."""
        return [slot for slot in range(self.in_arity) if slot not in self.in_slots]


def arities_of(order: int) -> tuple[int, ...]:
    """The tables that a tensor of this order holds."""
    return tuple(range(1, order + 1)) or (GRAPH,)


def classes_between(
    in_arities: Iterable[int], out_arities: Iterable[int]
) -> list[EquivalenceClass]:
    """Every partial matching of slots. Stored weights follow this order, so it never changes."""
    return sorted(
        EquivalenceClass(in_arity, out_arity, in_slots, out_slots)
        for in_arity in in_arities
        for out_arity in out_arities
        for matched in range(min(in_arity, out_arity) + 1)
        for in_slots in combinations(range(in_arity), matched)
        for out_slots in permutations(range(out_arity), matched)
    )
