"""The view of a hypergraph that is held in memory, with the counts of all its pairs.

Shape letters: N nodes of the model's set, S distinct hyperedges, Z nonzero pairs, D channels of a
node's vector.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from hot import Incidences
from pipeline.tasks.hyperedges.graph import TrainingGraph
from pipeline.tasks.hyperedges.vectors import NodeVectors
from pipeline.tasks.hyperedges.view import Likeness, Surroundings, View, hub_discount, recency
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.node_sets import MAX_PARTNERS, NodeSets, find, splitmix64

SMOOTHING_HOPS = 3


@dataclass(frozen=True)
class WholeView(View):
    graph: TrainingGraph
    node_types: Array  # [N]
    known_nodes: int  # The others stand for nodes that only the test split names.
    history: Array | None = None  # the hyperedge of each copy so far, in the order of time
    vectors: NodeVectors | None = None
    hidden: NodeSets | None = None  # for a hypergraph without a history

    @property
    def types(self) -> Array:
        return self.node_types

    @property
    def has_times(self) -> bool:
        return self.history is not None

    @property
    def keys(self) -> Array:
        return self.graph.keys

    def without(self, hidden: NodeSets) -> Self:
        return replace(self, hidden=hidden)

    def before(self, moment: int) -> Self:
        assert self.history is not None
        return replace(self, history=self.history[:moment])

    def arrivals(self) -> tuple[NodeSets, Array]:
        assert self.history is not None
        return self.graph.hyperedges, np.unique(self.history, return_index=True)[1]

    @cached_property
    def hyperedges(self) -> NodeSets:
        return self.graph.hyperedges.take(np.flatnonzero(self._copies))

    @cached_property
    def popular(self) -> Array:
        return (-self._of_nodes.sizes[: self.known_nodes]).argsort(kind="stable")

    def degrees_of(self, nodes: Array) -> Array:
        return np.asarray(self._of_nodes.sizes[nodes])

    def neighbours_of(self, nodes: Array, below: Callable[[Array], Array]) -> Array:
        for lists in (self._of_nodes, self.hyperedges):
            nodes = lists.members[lists.starts[nodes] + below(lists.sizes[nodes])]
        return nodes

    def copies_of(self, keys: Array) -> Array:
        index = find(self.graph.keys, keys)
        return self._copies[index] * (index >= 0)

    def counts_of(self, first: Array, second: Array) -> Array:
        return self.graph.counts_at(self._all_counts, first, second)

    def count_one_larger(self, sets: NodeSets) -> tuple[Array, Array]:
        (smaller, _), keys = self.graph.without_each_member, sets.keys()

        def count(keys: Array) -> Array:
            first, last = (smaller.searchsorted(keys, side) for side in ("left", "right"))
            return self._visible_before[last] - self._visible_before[first]

        return count(keys[sets.owners] - splitmix64(sets.members)), count(keys)

    def pair_rows(self, nodes: Array) -> csr_array:
        return self._pair_counts[nodes]

    def closest_rows(self, nodes: Array) -> csr_array:
        return self._closest[nodes]

    def around(self, nodes: Array) -> Surroundings:
        return replace(self._surroundings, rows=nodes)

    def likeness(self, nodes: Array) -> Likeness | None:
        if (smoothed := self._surroundings.smoothed) is None:
            return None
        return Likeness(smoothed[nodes], np.arange(self.known_nodes), smoothed[: self.known_nodes])

    def step_sampler(self, targets: NodeSets) -> NegativeSampler:
        known = self.known_nodes
        sampler = NegativeSampler(self.types[:known], self.keys)
        return sampler.matched(self._of_nodes.sizes[:known] > 0, known)

    @cached_property
    def counts(self) -> Array:
        """[2, Z] as `TrainingGraph.counts`"""
        if self.history is not None:
            return self._weighted(np.stack([self._copies > 0, self._copies]))
        return self.graph.counts_without(self.hidden) if self.hidden else self.graph.counts

    @cached_property
    def degrees(self) -> Array:
        """[N, 3]"""
        return self.graph.degrees(self.counts)

    @cached_property
    def incidences(self) -> Incidences:
        members, sizes = map(torch.from_numpy, (self.hyperedges.members, self.hyperedges.sizes))
        return Incidences.of(self.graph.nodes, members.new_zeros(2, 0), members, sizes)

    @cached_property
    def _copies(self) -> Array:
        """[S] with 0 for a hyperedge that cannot be seen"""
        if self.history is not None:
            return np.bincount(self.history, minlength=len(self.graph.keys))
        is_hidden = np.isin(self.graph.keys, self.hidden.keys()) if self.hidden else False
        return np.where(is_hidden, 0, self.graph.copies)

    @cached_property
    def _of_nodes(self) -> NodeSets:
        """Each node's indices in `hyperedges`."""
        members, owners = self.hyperedges.members, self.hyperedges.owners
        degrees = np.bincount(members, minlength=self.graph.nodes)
        return NodeSets(owners[members.argsort(kind="stable")], degrees)

    @cached_property
    def _all_counts(self) -> Array:
        """[2 or 4, Z] as `counts_of` gives them"""
        if self.history is None:
            return self.counts
        weights = recency(np.arange(len(self.history)), len(self.history))
        of_hyperedges = [np.bincount(self.history, w, len(self._copies)) for w in weights]
        return np.vstack([self.counts, self._weighted(np.stack(of_hyperedges))])

    @cached_property
    def _surroundings(self) -> Surroundings:
        nodes = np.arange(self.graph.nodes)
        recent = self.counts_of(nodes, nodes)[2:].T if self.has_times else np.zeros((len(nodes), 0))
        closest = (self._closest @ diags_array(hub_discount(self.degrees[:, 2]))).tocsr()
        return Surroundings(nodes, self.degrees, recent, closest, self.vectors, self._smoothed())

    def _smoothed(self) -> Tensor | None:
        if not self.vectors:
            return None
        smoothed = self.incidences.smoothed(self.vectors.reduced, SMOOTHING_HOPS)
        return torch.nn.functional.normalize(smoothed)

    @cached_property
    def _pair_counts(self) -> csr_array:
        return self._pairs(~self.graph.is_diagonal)

    @cached_property
    def _closest(self) -> csr_array:
        """The largest of each row."""
        first, is_kept = self.graph.first, (self.counts[0] > 0) & ~self.graph.is_diagonal
        crowded = np.flatnonzero(is_kept & (np.bincount(first, is_kept) > MAX_PARTNERS)[first])
        crowded = crowded[np.lexsort([*-self.counts[::-1, crowded], first[crowded]])]
        is_kept[crowded] = positions_in_runs(np.bincount(first[crowded])) < MAX_PARTNERS
        return self._pairs(is_kept)

    @cached_property
    def _visible_before(self) -> Array:
        return np.r_[0, (self._copies > 0)[self.graph.without_each_member[1]].cumsum()]

    def _weighted(self, weights: Array) -> Array:
        visible = np.flatnonzero(self._copies)
        return self.graph.weighted(visible, weights[:, visible])

    def _pairs(self, is_wanted: Array) -> csr_array:
        graph, kept = self.graph, np.flatnonzero(is_wanted & (self.counts[0] > 0))
        starts = kept.searchsorted(np.r_[graph.starts, len(is_wanted)])
        shape = graph.nodes, graph.nodes
        return csr_array((np.log1p(self.counts[0, kept]), graph.second[kept], starts), shape)
