"""The view of a mapped hypergraph. Each answer about a node depends on that node's sample alone,
and so on the seed, but not on what else is asked.

Shape letters: N nodes, A those that are asked about, R those and the senders of their messages.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from hot import Incidences
from hot.incidence import RESTART
from hot.operators import Rows, sum_rows
from pipeline.tasks.hyperedges.sampled import counts
from pipeline.tasks.hyperedges.sampled.mapped import MappedGraph
from pipeline.tasks.hyperedges.sampled.pools import pool_sampler
from pipeline.tasks.hyperedges.sampled.visible import Visible
from pipeline.tasks.hyperedges.vectors import NodeVectors
from pipeline.tasks.hyperedges.view import Likeness, Surroundings, View, hub_discount
from pipeline.tasks.sampling import sample
from preprocess.shards.columns import Array
from preprocess.shards.csr import Values
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.pairs import BASELINES, weakest_member
from preprocess.sources.hypergraphs.sketches import PARTNERS

FANOUT = 64  # unless `train.fanout` is set
MESSAGES = 4  # to a node in one layer, and to a hyperedge


@dataclass(frozen=True)
class Neighbourhood(Surroundings):
    """The first rows are the nodes that were asked about. A node that sends to them has a row of
    its own in any case, which `closest` and `smoothed` lack."""

    nodes: Array  # [R]
    met: csr_array  # [A, N] as `View.pair_rows`
    blocks: list[Incidences]  # for each layer of the encoder


@dataclass(frozen=True)
class Features:
    """The nodes' vectors, which are made from their features as they are needed."""

    vectors_of: Callable[[Array], NodeVectors]
    popular: Array

    @cached_property
    def of_popular(self) -> Tensor:
        return self.vectors_of(self.popular).reduced


@dataclass(frozen=True)
class SampledView(View):
    visible: Visible
    fanout: int
    layers: int
    features: Features | None = None
    second_hops = 8

    @property
    def graph(self) -> MappedGraph:
        return self.visible.graph

    @property
    def types(self) -> Array:
        return self.graph.node_types

    @property
    def has_times(self) -> bool:
        return self.graph.places is not None

    @property
    def keys(self) -> Values:
        return self.graph.keys

    def for_step(self, seed: int) -> Self:
        return replace(self, visible=replace(self.visible, seed=seed))

    def without(self, hidden: NodeSets) -> Self:
        found = np.unique(self.keys.find(hidden.keys()))
        return replace(self, visible=replace(self.visible, hidden=found[found >= 0]))

    def before(self, moment: int) -> Self:
        return replace(self, visible=replace(self.visible, moment=moment))

    def arrivals(self) -> tuple[NodeSets, Array]:
        count, total = len(self.graph.drawable), len(self.keys)
        chosen = (self.visible.seed + np.arange(count)) % total
        return NodeSets(*self.graph.members.whole(chosen)), self.graph.first_places(chosen)

    @cached_property
    def hyperedges(self) -> NodeSets:
        drawable = self.graph.drawable
        return drawable.take(np.flatnonzero(self.visible.holds(np.arange(len(drawable)))))

    @cached_property
    def popular(self) -> Array:
        nodes = self.graph.popular
        return np.asarray(nodes[np.lexsort([nodes, -self.degrees_of(nodes)])])

    def degrees_of(self, nodes: Array) -> Array:
        return self.visible.degrees_of(nodes)

    def neighbours_of(self, nodes: Array, below: Callable[[Array], Array]) -> Array:
        hyperedges = self.visible.hyperedges_at(nodes, below(self.degrees_of(nodes)))
        return self.graph.members.items(hyperedges, below(self.graph.members.sizes(hyperedges)))

    def copies_of(self, keys: Array) -> Array:
        hyperedges, copies = self.keys.find(keys), np.zeros(len(keys), np.int64)
        found = np.flatnonzero(hyperedges >= 0)
        found = found[self.visible.holds(hyperedges[found])]
        copies[found] = self.visible.copies_of(hyperedges[found])
        return copies

    def counts_of(self, first: Array, second: Array) -> Array:
        return counts.pair_counts(self.visible, first, second, self.fanout)

    def count_one_larger(self, sets: NodeSets) -> tuple[Array, Array]:
        return counts.one_larger(self.visible, sets, self.fanout)

    def pair_rows(self, nodes: Array) -> csr_array:
        return counts.meetings(self.visible, nodes, self.fanout).log1p()

    closest_rows = pair_rows

    def around(self, nodes: Array) -> Neighbourhood:
        asked, rows = np.unique(nodes, return_inverse=True)
        meetings, own = counts.meetings(self.visible, asked, self.fanout), self._own_counts(asked)
        met = meetings.log1p()
        discounts = hub_discount(np.log1p(self.degrees_of(met.indices.astype(np.int64))))
        closest = csr_array((met.data * discounts, met.indices, met.indptr), met.shape)
        everyone, blocks = self._blocks(asked)
        degrees = np.zeros((len(everyone), 3), np.float32)
        degrees[: len(asked)] = np.c_[own[:, :2], meetings.sum(1)]
        degrees[len(asked) :, 0] = self.degrees_of(everyone[len(asked) :])
        vectors = self.features.vectors_of(everyone) if self.features else None
        return Neighbourhood(
            rows=rows,
            degrees=np.log1p(degrees),
            recent=own[:, 2:],
            closest=closest,
            vectors=vectors,
            smoothed=_smoothed(vectors.reduced, blocks[0]) if vectors else None,
            nodes=everyone,
            met=met,
            blocks=blocks[: self.layers],
        )

    def likeness(self, nodes: Array) -> Likeness | None:
        if not (features := self.features):
            return None
        return Likeness(features.vectors_of(nodes).reduced, features.popular, features.of_popular)

    def step_sampler(self, targets: NodeSets) -> NegativeSampler:
        return pool_sampler(self.visible, targets)

    def _own_counts(self, nodes: Array) -> Array:
        """[A, 2 or 4] as `counts_of`, of all the hyperedges of each node"""
        hyperedges = self.visible.sample(nodes, self.fanout)
        return np.column_stack([*map(hyperedges.sums, self.visible.weights_of(hyperedges.items))])

    def _blocks(self, nodes: Array) -> tuple[Array, list[Incidences]]:
        """All rows' nodes, and the blocks from the outermost on. Smoothing needs one."""
        blocks, cap = [], min(MESSAGES, self.fanout)
        for _ in range(max(1, self.layers)):
            sent = self.visible.sample(nodes, cap)
            hyperedges, of_links = np.unique(sent.items, return_inverse=True)
            members = sample(self.graph.members, hyperedges, cap, self.visible.seed + 1)
            senders, of_members = np.unique(members.items, return_inverse=True)
            links = np.stack([sent.owners, len(nodes) + len(senders) + of_links])
            arrays = links, len(nodes) + of_members, members.counts, members.sizes
            blocks.append(Incidences.of_sample(len(nodes), *map(torch.from_numpy, arrays)))
            nodes = np.r_[nodes, senders]
        return nodes, blocks[::-1]


def sampled_baselines(view: SampledView, candidates: NodeSets) -> dict[str, Array]:
    """Estimates what `baseline_scores` gives. A hub's shared neighbours come out too few."""
    partners = candidates.partners(PARTNERS)
    ends = np.stack([candidates.members[partners.owners], partners.members])
    nodes, (first, second) = np.unique(ends, return_inverse=True)
    has_met = view.pair_rows(nodes).sign()
    of_pairs = view.counts_of(*ends)[1], (has_met[first] * has_met[second]).sum(1)
    scores = (weakest_member(candidates, partners, each) for each in of_pairs)
    return dict(zip(BASELINES, scores, strict=True))


def _smoothed(vectors: Tensor, block: Incidences) -> Tensor:
    """[R, D] -> [receivers, D] of length 1, over one hop"""
    (receivers, senders), count = block.links, len(block.degrees)
    received = sum_rows(Rows(block.means(vectors), senders - len(vectors)), receivers, count)
    mixed = RESTART * vectors[:count] + (1 - RESTART) * received / block.degrees.clamp_min(1)
    return torch.nn.functional.normalize(mixed)
