"""Co-occurrence counts of node pairs, and the two baselines that are computed from them.

Shape letters: N nodes, E hyperedges, P pairs.
"""

import numpy as np
from scipy.sparse import csr_array

from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.node_sets import NodeSets

BASELINES = ["pair_counts", "shared_neighbours"]
_NEIGHBOURS_AT_ONCE = 2**23


def count_pairs(hyperedges: NodeSets, weights: Array, nodes: int) -> csr_array:
    """[N, N] Sparse and sorted. The diagonal counts each node's own hyperedges."""
    layout = hyperedges.members, np.append(hyperedges.starts, len(hyperedges.members))
    plain, weighted = (
        csr_array((values.astype(np.float32), *layout), (len(hyperedges), nodes))
        for values in (np.ones_like(hyperedges.members), weights[hyperedges.owners])
    )
    counts = (plain.T @ weighted).tocsr()
    counts.sort_indices()
    return counts


def baseline_scores(counts: csr_array, candidates: NodeSets) -> dict[str, Array]:
    """[E] for each of `BASELINES`: the weakest member's mean of log(1 + x) over its pairs."""
    partners, nodes = candidates.partners(), counts.shape[0]
    ends = np.sort([candidates.members[partners.owners], partners.members], axis=0)
    pairs, which = np.unique(ends[0] * nodes + ends[1], return_inverse=True)
    first, second = np.divmod(pairs, nodes)
    entries = counts.tocoo()
    is_other = entries.row != entries.col
    neighbours = csr_array((is_other.astype(np.int32), entries.coords), counts.shape)
    values = counts[first, second], _shared_neighbours(neighbours, first, second)
    return {
        name: weakest_member(candidates, partners, of_pairs[which])
        for name, of_pairs in zip(BASELINES, values, strict=True)
    }


def weakest_member(candidates: NodeSets, partners: NodeSets, of_pairs: Array) -> Array:
    """[P] -> [E]"""
    return np.minimum.reduceat(partners.means(np.log1p(of_pairs)), candidates.starts)


def _shared_neighbours(neighbours: csr_array, first: Array, second: Array) -> Array:
    """[P] The number of common neighbours of each pair."""
    degrees = np.diff(neighbours.indptr).astype(np.int64)
    cuts = np.diff((degrees[first] + degrees[second]).cumsum() // _NEIGHBOURS_AT_ONCE)
    parts = np.split(np.arange(len(first)), np.flatnonzero(cuts) + 1)
    return np.concatenate([(neighbours[first[p]] * neighbours[second[p]]).sum(1) for p in parts])
