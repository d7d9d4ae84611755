"""The mean of each class's members at each output, in time linear in the entries.

A group is the inputs that agree with an output on a class's matched slots, and is added up once.
It also holds the members of every class that extends this one; inclusion and exclusion takes them
out again.

Shape letters: E inputs of one table, U outputs of one table, I channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hot.classes import EquivalenceClass, Signature, classes_between
from hot.structure import Structure

# A few members may be left after two large totals are subtracted, and fp32 would lose them.
LARGEST_FP32_GROUP = 512

ByClass = dict[EquivalenceClass, Tensor]
GroupingKey = tuple[int, tuple[int, ...], bool]


class Grouping(NamedTuple):
    rows: Tensor | None  # the inputs to add up, if not each one once
    group: Tensor  # the group of each of those
    total: int  # one more than there are groups: the last stays empty


class MeanPlan(NamedTuple):
    groupings: dict[GroupingKey, Grouping]
    group_of_output: ByClass  # [U]
    counts: ByClass  # [U, 1] members of each class that is not light
    largest_group: int


def plan_means(signature: Signature, structure: Structure) -> MeanPlan:
    groupings, group_of_output = {}, {}
    for c in classes_between(*signature):
        groupings[_key(c)], group_of_output[c] = _grouping(c, structure)
    sizes = {key: g.group.bincount(minlength=g.total)[:, None] for key, g in groupings.items()}
    largest = max(int(size.max()) for size in sizes.values())
    return MeanPlan(groupings, group_of_output, _member_totals(sizes, group_of_output), largest)


def class_means(tables: dict[int, Tensor], plan: MeanPlan) -> ByClass:
    """arity -> [E, I], to [U, I] for each class that is not light; zero with no member."""
    least = torch.float32 if plan.largest_group <= LARGEST_FP32_GROUP else torch.float64
    wide = {a: table.to(torch.promote_types(table.dtype, least)) for a, table in tables.items()}
    totals = {}
    for key, (rows, group, total) in plan.groupings.items():
        table = wide[key[0]] if rows is None else wide[key[0]].index_select(0, rows)
        totals[key] = table.new_zeros(total, table.shape[1]).index_add(0, group, table)
    means = {}
    for c, total_of in _member_totals(totals, plan.group_of_output).items():
        count = plan.counts[c].to(total_of.dtype)
        means[c] = (total_of * (count.sign() / count.clamp_min(1))).to(tables[c.in_arity].dtype)
    return means


def _member_totals(group_totals: dict[GroupingKey, Tensor], group_of_output: ByClass) -> ByClass:
    whole = {c: group_totals[_key(c)].index_select(0, rows) for c, rows in group_of_output.items()}
    totals = {c: total for c, total in whole.items() if not c.is_light}
    for c in totals:
        for longer, total in whole.items():
            if longer != c and longer.extends(c):
                sign = (-1) ** (len(longer.in_slots) - len(c.in_slots))
                totals[c] = totals[c].add(total, alpha=sign)
    return totals


def _key(c: EquivalenceClass) -> GroupingKey:
    """Classes that match the same input slots share their groups."""
    return c.in_arity, c.in_slots, c.is_pooled


def _grouping(c: EquivalenceClass, structure: Structure) -> tuple[Grouping, Tensor]:
    if c.is_pooled and (members := structure.target.members):
        count = len(members.sizes)
        outputs = torch.arange(count, device=members.sizes.device)
        return Grouping(members.nodes, members.hyperedge, count + 1), outputs
    inputs, outputs, count = structure.groups(c)
    # Counting only the groups that have inputs makes the numbers independent of the outputs.
    is_held = inputs.bincount(minlength=count) > 0
    held = int(is_held.sum())
    number = (is_held.cumsum(0) - 1).where(is_held, held)
    return Grouping(None, number[inputs], held + 1), number[outputs]
