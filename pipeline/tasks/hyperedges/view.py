"""The hypergraph as one step sees it: without its targets and their copies, or as it was earlier.

Shape letters: N nodes of the model's set, S distinct hyperedges, M their members, Z nonzero pairs,
D channels of a node's vector.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from hot import Incidences
from pipeline.tasks.hyperedges.graph import TrainingGraph
from pipeline.tasks.hyperedges.vectors import NodeVectors
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.sources.hypergraphs.node_sets import MAX_PARTNERS, NodeSets, find

SMOOTHING_HOPS = 3
HALF_LIVES = np.array([[0.04], [0.2]])  # of a recent copy's weight, in shares of the history


@dataclass(frozen=True)
class GraphView:
    graph: TrainingGraph
    types: Array  # [N]
    known_nodes: int  # The others stand for nodes that only the test split names.
    history: Array | None = None  # the hyperedge of each copy so far, in the order of time
    vectors: NodeVectors | None = None
    hidden: NodeSets | None = None  # for a hypergraph without a history

    @cached_property
    def copies(self) -> Array:
        """[S] with 0 for a hyperedge that cannot be seen"""
        if self.history is not None:
            return np.bincount(self.history, minlength=len(self.graph.keys))
        is_hidden = np.isin(self.graph.keys, self.hidden.keys()) if self.hidden else False
        return np.where(is_hidden, 0, self.graph.copies)

    @cached_property
    def is_visible(self) -> Array:
        return self.copies > 0

    @cached_property
    def hyperedges(self) -> NodeSets:
        return self.graph.hyperedges.take(np.flatnonzero(self.is_visible))

    @cached_property
    def of_nodes(self) -> NodeSets:
        """Each node's indices in `hyperedges`."""
        members, owners = self.hyperedges.members, self.hyperedges.owners
        degrees = np.bincount(members, minlength=self.graph.nodes)
        return NodeSets(owners[members.argsort(kind="stable")], degrees)

    @cached_property
    def counts(self) -> Array:
        """[2, Z]"""
        if self.history is not None:
            return self._weighted(np.stack([self.is_visible, self.copies]))
        return self.graph.counts_without(self.hidden) if self.hidden else self.graph.counts

    @cached_property
    def recent_counts(self) -> Array:
        """[2, Z] of the copies, whose weights halve with each of `HALF_LIVES`"""
        assert self.history is not None
        weights = 0.5 ** (np.linspace(1, 0, len(self.history)) / HALF_LIVES)
        return self._weighted(
            np.stack([np.bincount(self.history, w, len(self.copies)) for w in weights])
        )

    @cached_property
    def degrees(self) -> Array:
        """[N, 3] as `TrainingGraph.degrees`"""
        return self.graph.degrees(self.counts)

    @cached_property
    def pair_counts(self) -> csr_array:
        """[N, N] log(1 + x) of the hyperedges that two different nodes share."""
        return self._pairs(~self.graph.is_diagonal)

    @cached_property
    def closest(self) -> csr_array:
        """`pair_counts` with only the largest of each row, so that a hub costs no more."""
        first, is_kept = self.graph.first, (self.counts[0] > 0) & ~self.graph.is_diagonal
        crowded = np.flatnonzero(is_kept & (np.bincount(first, is_kept) > MAX_PARTNERS)[first])
        crowded = crowded[np.lexsort([*-self.counts[::-1, crowded], first[crowded]])]
        is_kept[crowded] = positions_in_runs(np.bincount(first[crowded])) < MAX_PARTNERS
        return self._pairs(is_kept)

    @cached_property
    def incidences(self) -> Incidences:
        members, sizes = map(torch.from_numpy, (self.hyperedges.members, self.hyperedges.sizes))
        return Incidences.of(self.graph.nodes, members.new_zeros(2, 0), members, sizes)

    @cached_property
    def smoothed_vectors(self) -> Tensor:
        """[N, D] of length 1"""
        assert self.vectors
        smoothed = self.incidences.smoothed(self.vectors.reduced, SMOOTHING_HOPS)
        return torch.nn.functional.normalize(smoothed)

    def copies_of(self, keys: Array) -> Array:
        """How often the visible hyperedges hold each of these sets."""
        index = find(self.graph.keys, keys)
        return self.copies[index] * (index >= 0)

    def count_one_larger(self, keys: Array) -> Array:
        """For each of these sets, the number of hyperedges that are that set and one more node."""
        smaller, _ = self.graph.without_each_member
        first, last = (smaller.searchsorted(keys, side) for side in ("left", "right"))
        return self._visible_before[last] - self._visible_before[first]

    def have_met(self, first: Array, second: Array) -> Array:
        return self.graph.counts_at(self.counts, first, second)[0] > 0

    @cached_property
    def _visible_before(self) -> Array:
        return np.r_[0, self.is_visible[self.graph.without_each_member[1]].cumsum()]

    def _weighted(self, weights: Array) -> Array:
        return self.graph.weighted(np.flatnonzero(self.is_visible), weights[:, self.is_visible])

    def _pairs(self, is_wanted: Array) -> csr_array:
        graph, kept = self.graph, np.flatnonzero(is_wanted & (self.counts[0] > 0))
        starts = kept.searchsorted(np.r_[graph.starts, len(is_wanted)])
        shape = graph.nodes, graph.nodes
        return csr_array((np.log1p(self.counts[0, kept]), graph.second[kept], starts), shape)
