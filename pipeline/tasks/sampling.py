"""Capped samples of a node's hyperedges, or of a hyperedge's members.

A row's sample depends on that row and the seed alone. So it is the same whichever other rows are
asked for, on any worker and after a restart.

Shape letters: R rows, I items of all their samples.
"""

from typing import NamedTuple

import numpy as np

from preprocess.shards.columns import Array, positions_in_runs
from preprocess.shards.csr import Csr
from preprocess.sources.hypergraphs.node_sets import below, seeded


class Sample(NamedTuple):
    items: Array  # [I] row after row
    counts: Array  # [R] of the items that were taken
    sizes: Array  # [R] of the items that could have been

    @property
    def owners(self) -> Array:
        """[I] each item's index among the rows"""
        return np.arange(len(self.counts)).repeat(self.counts)

    @property
    def scales(self) -> Array:
        """[R] what makes a sum over a sample an unbiased estimate of the sum over its row"""
        return (self.sizes / self.counts.clip(1)).astype(np.float32)

    def sums(self, values: Array) -> Array:
        """[I] -> [R] the estimate of each row's sum"""
        return np.asarray(np.bincount(self.owners, values, len(self.counts)) * self.scales)


def sampled_places(rows: Array, sizes: Array, cap: Array | int, seed: int) -> tuple[Array, Array]:
    """[I] and [R]: up to `cap` ascending places below each size, and their counts. They are evenly
    spaced from a random start, so each is as likely as any other, and a hub costs only the cap."""
    counts = sizes.clip(max=cap)
    places, cut = positions_in_runs(counts), np.flatnonzero(counts < sizes)
    taken, is_cut = counts[cut], (counts < sizes).repeat(counts)
    starts = below(seeded(rows[cut], seed), sizes[cut]).repeat(taken)
    places[is_cut] = (starts + places[is_cut] * sizes[cut].repeat(taken)) // taken.repeat(taken)
    return places, counts


def sample(lists: Csr, rows: Array, cap: Array | int, seed: int) -> Sample:
    sizes = lists.sizes(rows)
    places, counts = sampled_places(rows, sizes, cap, seed)
    return Sample(lists.items(rows, places, counts), counts, sizes)
