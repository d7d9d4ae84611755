"""The training hypergraph as sparse co-occurrence counts: how many hyperedges each pair shares.

Shape letters: N nodes of the model's set, Z nonzero pairs, M members of the candidates.
"""

from functools import cached_property

import numpy as np

from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.node_sets import NodeSets, find, splitmix64
from preprocess.sources.hypergraphs.pairs import count_pairs

DEGREES, EVIDENCE_WIDTH = 3, 11


class TrainingGraph:
    """Counts are [2, Z]: of distinct hyperedges, and of their copies."""

    def __init__(self, hyperedges: NodeSets, copies: Array, nodes: int) -> None:
        """`hyperedges` are sorted by their keys."""
        self.hyperedges, self.copies, self.nodes = hyperedges, copies, nodes
        self.keys = hyperedges.keys()
        self._pairs, self.counts = _count(
            hyperedges, np.stack([np.ones_like(copies), copies]), nodes
        )
        self.first, self.second = np.divmod(self._pairs, nodes)  # [Z]
        self.starts = np.searchsorted(self.first, np.arange(nodes))  # [N]
        self.is_diagonal = self.first == self.second

    def counts_without(self, masked: NodeSets) -> Array:
        """The counts with every copy of these training hyperedges removed."""
        chosen = np.unique(find(self.keys, masked.keys()))
        return self.counts - self.weighted(
            chosen, np.stack([np.ones_like(chosen), self.copies[chosen]])
        )

    def weighted(self, chosen: Array, weights: Array) -> Array:
        """[2, Z] the counts of the `chosen` hyperedges alone, by two positive `weights` of each."""
        pairs, found = _count(self.hyperedges.take(chosen), weights, self.nodes)
        counts = np.zeros_like(self.counts)
        counts[:, np.searchsorted(self._pairs, pairs)] = found
        return counts

    def degrees(self, counts: Array) -> Array:
        """[N, 3] log(1 + x) of a node's distinct hyperedges, their copies, and its neighbours."""
        degrees = np.zeros((DEGREES, self.nodes), np.float32)
        degrees[:2, self.first[self.is_diagonal]] = counts[:, self.is_diagonal]
        degrees[2] = np.bincount(self.first, (counts[0] > 0) & ~self.is_diagonal, self.nodes)
        return np.log1p(degrees.T)

    @cached_property
    def without_each_member(self) -> tuple[Array, Array]:
        """The sorted keys of the hyperedges less one member, and the hyperedge of each."""
        owners = self.hyperedges.owners
        keys = self.keys[owners] - splitmix64(self.hyperedges.members)
        return keys[order := keys.argsort()], owners[order]

    def counts_at(self, counts: Array, first: Array, second: Array) -> Array:
        """-> [2, pairs]"""
        index = find(self._pairs, first * self.nodes + second)
        return counts[:, index] * (index >= 0)

    def evidence(self, counts: Array, candidates: NodeSets) -> Array:
        partners = candidates.partners()
        found = self.counts_at(counts, candidates.members[partners.owners], partners.members)
        return pair_evidence(candidates, partners, found)


def pair_evidence(candidates: NodeSets, partners: NodeSets, counts: Array) -> Array:
    """[M, EVIDENCE_WIDTH] statistics of each member's `counts` [2, any] with its `partners`."""
    logs = np.log1p(counts)
    columns = [
        summarise(values)
        for values in (*logs, (logs[0] > 0).astype(np.float32))
        for summarise in (
            partners.means,
            lambda values: np.minimum.reduceat(values, partners.starts),
            lambda values: np.maximum.reduceat(values, partners.starts),
        )
    ]
    sizes = candidates.sizes[candidates.owners]
    return np.column_stack([*columns, np.log(sizes), 2 / sizes]).astype(np.float32)


def _count(sets: NodeSets, weights: Array, nodes: int) -> tuple[Array, Array]:
    """The sorted pairs of these hyperedges, each as one number, and their two weighted counts."""
    first, second = (count_pairs(sets, each, nodes).tocoo() for each in weights)
    return first.row.astype(np.int64) * nodes + first.col, np.stack([first.data, second.data])
