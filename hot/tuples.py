"""Array operations on tuples of node ids, and on runs of unequal length.

Shape letters: N nodes, E tuples, A their arity, T hyperedges, M members of all hyperedges.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Members(NamedTuple):
    """Hyperedges of any sizes, end to end."""

    nodes: Tensor  # [M]
    hyperedge: Tensor  # [M] which one each member belongs to
    sizes: Tensor  # [T]
    distinct_sizes: tuple[int, ...]  # Known on the host, so checking them waits for no device.

    @classmethod
    def of(cls, nodes: Tensor, sizes: Tensor) -> "Members":
        return cls(nodes, torch.repeat_interleave(sizes), sizes, tuple(sizes.unique().tolist()))

    def at(self, slot: int) -> Tensor:
        """[T] the node at this place of each hyperedge, or -1 if it is shorter."""
        positions = (starts(self.sizes) + slot).clamp_max(len(self.nodes) - 1)
        return self.nodes[positions].where(slot < self.sizes, -1)


def starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


def ranges(firsts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these sizes, end to end: each item's run, and its number from the run's first."""
    ends = sizes.cumsum(0)
    run = ends.bincount(minlength=1)[:-1].cumsum(0)  # An item's run: how many end before it.
    shifts = pick(firsts - ends + sizes, run)
    return run, shifts.add_(torch.arange(len(run), device=run.device))


def expand(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Each item's run, and its place in the run."""
    return ranges(torch.zeros_like(sizes), sizes)


def stable_order(numbers: Tensor, bound: int) -> Tensor:
    """The stable argsort of numbers from 0 to below `bound`. Narrow ones sort in fewer passes."""
    return numbers.to(torch.int16 if bound <= 2**15 else torch.int32).argsort(stable=True)


def pick(numbers: Tensor, places: Tensor) -> Tensor:
    """`numbers[places]` for a vector, in less than half the time."""
    return numbers.gather(0, places.flatten()).view_as(places)


def number_tuples(tuples: Tensor, num_nodes: int) -> tuple[Tensor, int]:
    """[A, E] -> [E] numbers that sort and agree as the tuples do, and a bound on them."""
    number, count = tuples[0], num_nodes
    for slot in tuples[1:]:  # Renumbering after each slot keeps the keys within 64 bits.
        distinct, number = torch.unique(number * num_nodes + slot, return_inverse=True)
        count = len(distinct)
    return number, count


def has_copy(tuples: Tensor, num_nodes: int) -> Tensor:
    """[A, E] -> [E] whether the tuple occurs more than once."""
    number, _ = number_tuples(tuples, num_nodes)
    return number.bincount()[number] > 1


def pair_edges(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, int]:
    """[E] the order `Structure` wants (edges, their reverses, one-way edges), and the pairs."""
    number, _ = number_tuples(edge_index.sort(dim=0).values, num_nodes)
    is_paired = number.bincount()[number] == 2
    part = torch.where(is_paired, (edge_index[0] > edge_index[1]).long(), 2)
    return (part * len(number) + number).argsort(), int(is_paired.sum()) // 2


def all_tuples(batch: Tensor, arity: int) -> Tensor:
    """[N] graph of each node -> [A, E] every tuple of distinct nodes of one graph, sorted."""
    sizes, by_graph = batch.bincount(), batch.argsort(stable=True)
    tuples = torch.arange(len(batch), device=batch.device)[None]
    for _ in range(arity - 1):
        graph = batch[tuples[0]]
        shorter, place = expand(sizes[graph])
        tuples, last = tuples[:, shorter], by_graph[starts(sizes)[graph[shorter]] + place]
        tuples = torch.cat([tuples, last[None]])[:, (tuples != last).all(0)]
    return tuples
