"""Capped neighbourhoods of seeds: a block of links for each layer, and walks for the smoothing.

What is drawn for a node depends on that node, its depth and the step's seed alone. So a seed's
output is the same whichever other seeds share its batch.

A node has other label inputs in each fold, so it is named by its key, `node * folds + fold`.

Shape letters: N nodes, A seeds, V walks from each start, W outputs.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hot.incidence import RESTART, SELF_LOOP, SMOOTHING_HOPS, Incidences
from hot.operators import Rows, sum_rows
from pipeline.tasks.graphs.lookup import LinkLookup, NodeLookup, lists_of, rows_at
from pipeline.tasks.graphs.node_graphs import LinkFeatures, NodeFeatures, NodeGraphs
from pipeline.tasks.sampling import sample
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.node_sets import below, seeded

LEAST_CAP = 2


class Walks(NamedTuple):
    """They start at each seed, and then at a random node of each seed's graph."""

    seeds: NodeFeatures
    features: NodeFeatures  # of the nodes at which a walk ends
    ends: Tensor  # [2 A, V] rows of `features`


class SampledGraphs(NamedTuple):
    """It has the fields and methods that a model uses of `NodeGraphs`. The seeds come first."""

    incidences: tuple[Incidences, ...]  # a block for each layer
    features: NodeFeatures
    counts: Tensor  # from the whole graph
    links: tuple[LinkFeatures, ...]
    walks: Walks | None = None

    def smoothed(self, mlp: Callable[[NodeFeatures], Tensor], hops: int) -> Tensor:
        """[2 A, W], or the seeds' [A, W] without hops. The mean over the ends of the walks is an
        unbiased estimate of `Incidences.smoothed`."""
        assert self.walks and hops in (0, SMOOTHING_HOPS)
        if not hops:
            return mlp(self.walks.seeds).float()
        starts, each = (ends := self.walks.ends).shape
        owners = torch.arange(starts * each, device=ends.device) // each
        return sum_rows(Rows(mlp(self.walks.features), ends.flatten()), owners, starts) / each

    def consistency_weights(self, asked: Tensor, labels: Tensor) -> Tensor:
        """[2 A] A seed's random node stands for all nodes of its graph."""
        return torch.cat([torch.zeros_like(labels), labels])


def caps_at(depth: int, fanout: int) -> tuple[int, int]:
    """The most links of a node, and members of a hyperedge, `depth` layers away from the seeds."""
    least = min(LEAST_CAP, fanout)
    return max(fanout >> depth, least), max(fanout >> depth + 1, least)


def substream(seed: int, number: int) -> int:
    """A step's seed has 32 bits, and each of its uses has a number."""
    return seed + (number << 32)


class Neighbourhoods:
    def __init__(self, whole: NodeGraphs, layers: int, fanout: int, folds: int) -> None:
        self._whole, self._layers, self._fanout, self._folds = whole, layers, fanout, folds
        self._size = len(whole.graph_of)
        receivers, self._senders = whole.incidences.links.numpy()
        self._links = lists_of(receivers, np.arange(len(receivers)), self._size)
        members, hyperedges = whole.incidences.members.numpy()
        self._members = lists_of(hyperedges, members, len(whole.incidences.sizes))
        self._of_nodes = NodeLookup(whole.features)
        self._of_links = LinkLookup(*whole.links) if whole.links and layers else None
        self._graph_starts = np.r_[0, whole.graph_of.bincount().cumsum(0).numpy()]

    def around(self, keys: Array, seed: int) -> tuple[SampledGraphs, Array]:
        """The sample around these distinct nodes, and the keys of all its nodes."""
        blocks, links = list[Incidences](), list[Array]()
        for depth in range(self._layers):
            block, its_links, keys = self._block(keys, depth, seed)
            blocks.insert(0, block)
            links.insert(0, its_links)
        nodes, of_links = keys // self._folds, []
        if self._of_links:
            of_links = [self._of_links.take(np.concatenate(links), self._fanout, seed)]
        inputs = self._of_nodes.take(nodes), rows_at(self._whole.counts, nodes)
        return SampledGraphs((*blocks,), *inputs, (*of_links,)), keys

    def _block(self, keys: Array, depth: int, seed: int) -> tuple[Incidences, Array, Array]:
        """Also gives its links' numbers in the whole graph, and the keys of its nodes."""
        link_cap, member_cap = caps_at(depth, self._fanout)
        nodes, folds = np.divmod(keys, self._folds)
        links = sample(self._links, nodes, link_cap, substream(seed, 2 * depth + 1))
        senders, receivers = self._senders[links.items], links.owners
        is_edge, senders = senders < self._size, senders * self._folds + folds[receivers]
        hyperedge_of_link, hyperedges = pd.factorize(senders[~is_edge])
        hyperedges, folds = np.divmod(hyperedges, self._folds)
        members = sample(
            self._members, hyperedges - self._size, member_cap, substream(seed, 2 * depth + 2)
        )
        member_keys = members.items * self._folds + folds.repeat(members.counts)
        # This numbers the keys in the order of their first use, so the receivers stay first.
        numbers, found = pd.factorize(np.r_[keys, senders[is_edge], member_keys])
        _, neighbours, listed = np.split(numbers, [len(keys), len(keys) + is_edge.sum()])
        senders[is_edge], senders[~is_edge] = neighbours, len(found) + hyperedge_of_link
        arrays = np.stack([receivers, senders]), listed, members.counts, members.sizes
        return Incidences.of_sample(len(keys), *map(torch.from_numpy, arrays)), links.items, found

    def walks(self, seeds: Array, seed: int) -> Walks:
        streams = (substream(seed, number) for number in count(2 * self._layers + 1))
        graphs = self._whole.graph_of.numpy()[seeds]
        first, last = self._graph_starts[graphs], self._graph_starts[graphs + 1]
        starts = np.r_[seeds, first + below(seeded(seeds, next(streams)), last - first)]
        each = np.arange(self._fanout)
        names, nodes = (starts[:, None] * len(each) + each).ravel(), starts.repeat(len(each))
        # A walk ends before each hop with the chance of a restart. The lengths are stratified.
        quantiles = (_uniform(starts, next(streams))[:, None] + each) / len(each)
        lengths = np.log1p(-quantiles.ravel()) / np.log1p(-RESTART)
        for hop in range(1, SMOOTHING_HOPS + 1):
            going = np.flatnonzero(lengths >= hop)
            nodes[going] = self._hop(nodes[going], seeded(names[going], next(streams)))
        ends, distinct = pd.factorize(nodes)
        table = torch.from_numpy(ends.reshape(-1, len(each)))
        return Walks(self._of_nodes.take(seeds), self._of_nodes.take(distinct), table)

    def _hop(self, nodes: Array, draws: Array) -> Array:
        """Along the self-loop, or a random link and then to a random member of its hyperedge."""
        degrees = self._links.sizes(nodes)
        places = (_uniform(draws, 0) * (degrees + SELF_LOOP)).astype(np.int64)
        moves, nodes = places < degrees, nodes.copy()
        nodes[moves] = self._senders[self._links.items(nodes[moves], places[moves])]
        hyperedges = nodes[through := nodes >= self._size] - self._size
        places = below(draws[through], self._members.sizes(hyperedges))
        nodes[through] = self._members.items(hyperedges, places)
        return nodes


def _uniform(numbers: Array, seed: int) -> Array:
    """From 0 to below 1."""
    return below(seeded(numbers, seed), 2**32) / 2**32
