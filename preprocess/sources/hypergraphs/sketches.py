"""Estimates of the baselines, at a cost that is linear in the members, however large a hub is.

A sketch of a set is its one-permutation MinHash: each item's hash picks one of `BINS` bins, which
keeps its least hash. So the sketch of a union is the minimum of the sketches, and two sets agree in
a bin that either fills with the probability of their Jaccard index. A node has two: of its training
rows, and of their members.

Shape letters: S sets, N nodes, M members, P pairs, B bins.
"""

from dataclasses import dataclass

import numpy as np

from preprocess.shards.columns import Array, cut_by_cost, positions_in_runs
from preprocess.shards.csr import Values
from preprocess.sources.hypergraphs.node_sets import NodeSets, splitmix64
from preprocess.sources.hypergraphs.pairs import BASELINES, weakest_member

BINS = 32
PARTNERS = 4  # of a member, over which its mean is taken
_EMPTY = np.iinfo(np.uint16).max
_MEMBERS_AT_ONCE = 2**12  # Their pairs' sketches then stay in the cache.


def sketch(sets: NodeSets) -> Array:
    """[S, B] The members may be any integers, and a set may be empty."""
    hashes = splitmix64(sets.members)
    sketches = np.full(len(sets) * BINS, _EMPTY, np.uint16)
    values = (hashes >> np.uint64(48)).astype(np.uint16).clip(max=_EMPTY - 1)
    np.minimum.at(sketches, sets.owners * BINS + (hashes % np.uint64(BINS)).astype(int), values)
    return sketches.reshape(-1, BINS)


def node_sketches(hyperedges: NodeSets, copies: Array, of_members: Array) -> Array:
    """[N, 2 B] From each node's distinct `hyperedges`, with the `copies` [M] of each of those, and
    the sketch [M, B] of its members."""
    rows = hyperedges.members.repeat(copies) << 32 | positions_in_runs(copies)
    degrees = np.bincount(hyperedges.owners, copies, len(hyperedges)).astype(np.int64)
    neighbours, has_any = np.full((len(hyperedges), BINS), _EMPTY, np.uint16), hyperedges.sizes > 0
    neighbours[has_any] = np.minimum.reduceat(of_members, hyperedges.starts[has_any])
    return np.hstack([sketch(NodeSets(rows, degrees)), neighbours])


@dataclass(frozen=True)
class SketchedBaselines:
    sketches: Values  # [N, 2 B]

    def __call__(self, candidates: NodeSets) -> dict[str, Array]:
        """Estimates what `baseline_scores` gives."""
        parts = cut_by_cost(candidates.sizes, _MEMBERS_AT_ONCE)
        scores = [self._scores(candidates.take(np.arange(*part))) for part in parts]
        return dict(zip(BASELINES, np.concatenate(scores, axis=1), strict=True))

    def _scores(self, candidates: NodeSets) -> Array:
        nodes, which = np.unique(candidates.members, return_inverse=True)
        partners = NodeSets(which, candidates.sizes).partners(PARTNERS)
        sketches = self.sketches[nodes].reshape(-1, 2, BINS)
        rows, neighbours = _overlaps(sketches, which[partners.owners], partners.members).T
        # Each is among the members of its own rows, so two that share a row share both.
        neighbours = (neighbours - 2 * (rows > 0)).clip(min=0)
        return np.stack([weakest_member(candidates, partners, x) for x in (rows, neighbours)])


def _overlaps(sketches: Array, first: Array, second: Array) -> Array:
    """[P, 2] The number of items that each pair shares, given `sketches` [N, 2, B]."""
    filled = _bits(sketches != _EMPTY)  # [N, 2]
    # The likeliest size, if the bins' hashes are Poisson processes that end at `_EMPTY`.
    sums = sketches.sum(2, dtype=np.uint32).astype(np.float32) + 1
    sizes = np.float32(BINS * _EMPTY) * np.bitwise_count(filled) / sums
    either = filled.take(first, 0) | filled.take(second, 0)
    agreeing = np.bitwise_count(_bits(sketches.take(first, 0) == sketches.take(second, 0)) & either)
    one, other = sizes.take(first, 0), sizes.take(second, 0)
    shared = (one + other) * agreeing / (np.bitwise_count(either) + agreeing).clip(min=1)
    return np.minimum(shared, np.minimum(one, other))


def _bits(flags: Array) -> Array:
    """[..., B] -> [...]"""
    return np.packbits(flags.ravel()).view(np.uint32).reshape(flags.shape[:-1])
