"""Unbiased estimates of the counts that the evidence reads, from capped samples.

A count is taken at the node of lowest degree that it concerns. So it is exact unless all of them
have more hyperedges than the cap, or a hyperedge has more members.

Shape letters: P pairs, T sets, M their members, A nodes, N all nodes.
"""

import numpy as np
from scipy.sparse import csr_array

from pipeline.tasks.hyperedges.sampled.visible import Visible
from pipeline.tasks.sampling import sample
from preprocess.shards.columns import Array, cut_by_cost
from preprocess.sources.hypergraphs.node_sets import NodeSets, find, splitmix64, unmixed

HYPEREDGES_AT_ONCE = 2**14
LEAST_MEMBERS = 4  # of a hyperedge, in a node's sample of neighbours
_FILTER_BITS, _FILTER_STRIDE = 20, 40_503


def pair_counts(visible: Visible, first: Array, second: Array, cap: int) -> Array:
    """[2 or 4, P] as `View.counts_of`"""
    nodes, ends = np.unique(np.stack([first, second]), return_inverse=True)
    degrees, ends = visible.degrees_of(nodes), ends.reshape(2, -1)
    ranks = (degrees << 32 | nodes)[ends]
    own, other = np.where(ranks[0] <= ranks[1], ends, ends[::-1])
    pairs, which = np.unique(own << 32 | nodes[other], return_inverse=True)
    anchors, starts = np.unique(pairs >> 32, return_index=True)
    starts, parts = np.r_[starts, len(pairs)], [visible.weights_of(np.zeros(0, np.int64))]
    for start, stop in cut_by_cost(degrees[anchors].clip(max=cap), HYPEREDGES_AT_ONCE):
        its_pairs = pairs[starts[start] : starts[stop]]
        parts.append(_count_at(visible, nodes, anchors[start:stop], its_pairs, cap))
    return np.hstack(parts).astype(np.float32)[:, which]


def _count_at(visible: Visible, nodes: Array, anchors: Array, pairs: Array, cap: int) -> Array:
    """Each of the sorted `pairs` is an anchor, which indexes `nodes`, times 2³², plus a node."""
    hyperedges = visible.sample(nodes[anchors], cap)
    members = sample(visible.graph.members, hyperedges.items, cap, visible.seed + 1)
    met = (anchors << 32).repeat(hyperedges.counts).repeat(members.counts) | members.items
    # Few of the nodes that an anchor has met are asked about, so a table passes over most.
    is_asked = np.zeros(2**_FILTER_BITS, bool)
    is_asked[_slots(pairs)] = True
    hits = np.flatnonzero(is_asked[_slots(met)])
    found = find(pairs, met[hits])
    links = members.counts.cumsum().searchsorted(hits[found >= 0], "right")
    scales = hyperedges.scales[hyperedges.owners[links]] * members.scales[links]
    weights = visible.weights_of(hyperedges.items[links]) * scales
    return np.stack([np.bincount(found[found >= 0], each, len(pairs)) for each in weights])


def _slots(pairs: Array) -> Array:
    return np.asarray((pairs + (pairs >> 32) * _FILTER_STRIDE) & 2**_FILTER_BITS - 1)


def one_larger(visible: Visible, sets: NodeSets, cap: int) -> tuple[Array, Array]:
    """[M] and [T] as `View.count_one_larger`"""
    keys, degrees = sets.keys(), visible.degrees_of(sets.members)
    by_degree = sets.members[np.lexsort([degrees << 32 | sets.members, sets.owners])]
    lowest, next_lowest = by_degree[sets.starts], by_degree[sets.starts + 1]
    is_lowest = sets.members == lowest[sets.owners]
    anchors = np.r_[np.where(is_lowest, next_lowest[sets.owners], lowest[sets.owners]), lowest]
    subsets = np.r_[keys[sets.owners] - splitmix64(sets.members), keys]
    subsets, firsts, which = np.unique(subsets, return_index=True, return_inverse=True)
    hyperedges = visible.sample(anchors[firsts], cap)
    # A key is a sum of hashes, so one more node makes a difference that is the hash of a node.
    added = unmixed(visible.graph.keys[hyperedges.items] - subsets.repeat(hyperedges.counts))
    counts = hyperedges.sums(added < len(visible.graph.degrees))[which]
    return counts[: len(sets.members)], counts[len(sets.members) :]


def meetings(visible: Visible, nodes: Array, cap: int) -> csr_array:
    """[A, N] the hyperedges that each node shares with another. A row has about `cap` entries at
    most, so a node with few hyperedges takes more members of each."""
    hyperedges = visible.sample(nodes, max(1, cap // LEAST_MEMBERS))
    caps = (cap // hyperedges.counts.clip(1)).repeat(hyperedges.counts)
    members = sample(visible.graph.members, hyperedges.items, caps, visible.seed + 1)
    rows = hyperedges.owners.repeat(members.counts)
    weights = (hyperedges.scales.repeat(hyperedges.counts) * members.scales).repeat(members.counts)
    others = np.flatnonzero(members.items != nodes[rows])
    shape = len(nodes), len(visible.graph.degrees)
    return csr_array((weights[others], (rows[others], members.items[others])), shape)
