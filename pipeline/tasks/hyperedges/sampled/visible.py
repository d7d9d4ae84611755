"""The hyperedges of a mapped hypergraph that a step may see, and samples of them.

A node's sample is drawn among its visible hyperedges, so it is the one that a hypergraph without
the others would give.

Shape letters: A nodes or hyperedges that are asked about, I items of all their samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.tasks.hyperedges.sampled.mapped import MappedGraph
from pipeline.tasks.hyperedges.view import recency
from pipeline.tasks.sampling import Sample, sampled_places
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.shards.csr import Csr
from preprocess.sources.hypergraphs.node_sets import find

COPIES_FOR_RECENCY = 8
_FILTER_SLOTS = 2**16


@dataclass(frozen=True)
class Visible:
    graph: MappedGraph
    seed: int = 0
    hidden: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted hyperedges
    moment: int | None = None  # a place in the history. Only what came before it is visible.

    def holds(self, hyperedges: Array) -> Array:
        if self.moment is None:
            return find(self.hidden, hyperedges) < 0
        return self.graph.first_places(hyperedges) < self.moment

    def degrees_of(self, nodes: Array) -> Array:
        if self.moment is not None:
            return self._degrees_before(nodes, self.moment)
        degrees = self.graph.degrees[nodes].astype(np.int64)
        if len(self.hidden):
            near = np.flatnonzero(self._may_be_hidden[nodes % _FILTER_SLOTS])
            first, last = (self._gaps.searchsorted((nodes[near] + i) << 32) for i in (0, 1))
            degrees[near] -= last - first
        return degrees

    def _degrees_before(self, nodes: Array, moment: int) -> Array:
        """Each is a binary search, so the graph remembers it."""
        moments, degrees = np.divmod(self.graph.earlier_degrees[nodes], 2**32)
        new, which = np.unique(nodes[moments != moment], return_inverse=True)
        found = count_below(self.graph.of_nodes, new, moment, self.graph.first_places)
        self.graph.earlier_degrees[new] = moment << 32 | found
        degrees[moments != moment] = found[which]
        return np.asarray(degrees)

    def hyperedges_at(self, nodes: Array, places: Array, counts: Array | int = 1) -> Array:
        """[I] as `Csr.items`, of each node's visible hyperedges"""
        if len(self.hidden):
            starts = nodes.repeat(counts) << 32
            passed = self._gaps.searchsorted(starts | places, "right")
            places = places + passed - self._gaps.searchsorted(nodes << 32).repeat(counts)
        return self.graph.of_nodes.items(nodes, places, counts)

    def sample(self, nodes: Array, cap: int) -> Sample:
        degrees = self.degrees_of(nodes)
        places, counts = sampled_places(nodes, degrees, cap, self.seed)
        return Sample(self.hyperedges_at(nodes, places, counts), counts, degrees)

    def copies_of(self, hyperedges: Array) -> Array:
        """[A] of visible hyperedges"""
        if self.moment is None or self.graph.places is None:
            return self.graph.copies[hyperedges].astype(np.int64)
        return count_below(self.graph.places, hyperedges, self.moment)

    def weights_of(self, hyperedges: Array) -> Array:
        """[2 or 4, A] what each visible hyperedge adds to the rows of `View.counts_of`"""
        copies = self.copies_of(hyperedges)
        weights = [np.ones(len(copies)), copies]
        if self.graph.places is not None:
            which, counts = sampled_places(hyperedges, copies, COPIES_FOR_RECENCY, self.seed)
            taken = Sample(self.graph.places.items(hyperedges, which, counts), counts, copies)
            moment = self.graph.rows if self.moment is None else self.moment
            weights += [taken.sums(each) for each in recency(taken.items, moment)]
        return np.stack(weights)

    @cached_property
    def _may_be_hidden(self) -> Array:
        """By a node's remainder. It spares most nodes a search."""
        return np.bincount((self._gaps >> 32) % _FILTER_SLOTS, minlength=_FILTER_SLOTS) > 0

    @cached_property
    def _gaps(self) -> Array:
        """For each hidden incidence, its node times 2³², plus the visible ones before it in that
        node's list. They are sorted."""
        nodes, sizes = self.graph.members.whole(self.hidden)
        places = count_below(self.graph.of_nodes, nodes, self.hidden.repeat(sizes))
        earlier = positions_in_runs(np.unique(nodes, return_counts=True)[1])
        return np.asarray(np.sort(nodes << 32 | places) - earlier)


def count_below(
    lists: Csr, rows: Array, limits: Array | int, key: Callable[[Array], Array] = np.asarray
) -> Array:
    """[A] how many items of each row have a `key` below its limit. The keys ascend in a row."""
    low, high = np.zeros(len(rows), np.int64), lists.sizes(rows)
    limits = np.broadcast_to(limits, len(rows))
    pending = np.flatnonzero(high)
    while len(pending):
        middle = (low[pending] + high[pending]) // 2
        is_below = key(lists.items(rows[pending], middle)) < limits[pending]
        low[pending[is_below]], high[pending[~is_below]] = middle[is_below] + 1, middle[~is_below]
        pending = pending[low[pending] < high[pending]]
    return low
