"""Finds the nodes that may complete a set, without a model, for the model to rank.

Shape letters: Q queries, N nodes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array, diags_array

from pipeline.tasks.hyperedges.stored import StoredGraph
from pipeline.tasks.hyperedges.view import GraphView
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.sources.hypergraphs.node_sets import NodeSets

RETRIEVED, ANY_TYPE = 100, -1
SCORES_AT_ONCE = 2**24
_SECOND_HOP = 0.5  # its weight beside the first


class Queries(NamedTuple):
    sets: NodeSets  # of nodes of the model's set
    types: Array  # [Q] of the missing member, or `ANY_TYPE`


Finder = Callable[[GraphView, Queries], Array]


def queries_for(stored: StoredGraph, sets: NodeSets, places: Array) -> Queries:
    """The sets without the member at each one's place [Q]. With roles, that place is its type."""
    others = stored.arrays["places"][np.delete(sets.members, sets.starts + places)]
    types = places if stored.is_ordered else np.full(len(sets), ANY_TYPE)
    return Queries(NodeSets(others, sets.sizes - 1), types)


def retrieve(view: GraphView, queries: Queries, count: int = RETRIEVED) -> Array:
    """[Q, count] nodes, padded with -1. Those within two hops take turns with those of similar
    features, and the nodes of highest degree fill what is left."""
    members, closest = _members(view, queries), view.closest
    steps = diags_array(1 / closest.sum(1).clip(min=1e-9)) @ closest
    first = members @ diags_array(1 / view.pair_counts.sum(1).clip(min=1e-9)) @ view.pair_counts
    scores = [first + _SECOND_HOP * (members @ steps @ steps)]
    if view.vectors:
        scores.append(_similar(view, queries, members, count))
    return _merged(view, queries, scores, count)


def by_pair_counts(view: GraphView, queries: Queries) -> Array:
    """The baseline's ranking: by the sum of log(1 + x) over the pairs, and then by degree."""
    return _merged(view, queries, [_members(view, queries) @ view.pair_counts], RETRIEVED)


def _members(view: GraphView, queries: Queries) -> csr_array:
    """[Q, N]"""
    sets = queries.sets
    ones = np.ones(len(sets.members), np.float32)
    return csr_array((ones, (sets.owners, sets.members)), (len(sets), view.graph.nodes))


def _similar(view: GraphView, queries: Queries, members: csr_array, count: int) -> coo_array:
    """[Q, N] with the largest dot products of each query."""
    vectors = view.smoothed_vectors[: view.known_nodes]
    sums = vectors.new_tensor(members @ view.smoothed_vectors.numpy())
    count = min(count, len(vectors))
    types, wanted = map(vectors.new_tensor, (view.types[: len(vectors)], queries.types[:, None]))
    rows, values, nodes = max(1, SCORES_AT_ONCE // len(vectors)), [], []
    for part, its_types in zip(sums.split(rows), wanted.split(rows), strict=True):
        is_barred = (its_types != ANY_TYPE) & (its_types != types)
        best = (part @ vectors.T).masked_fill_(is_barred, -np.inf).topk(count)
        values.append(best.values.numpy())
        nodes.append(best.indices.numpy())
    places = np.arange(len(sums)).repeat(count), np.vstack(nodes).ravel()
    return coo_array((np.vstack(values).ravel(), places), members.shape)


def _merged(view: GraphView, queries: Queries, sources: list[csr_array], count: int) -> Array:
    nodes, (sets, wanted) = view.graph.nodes, queries
    degrees, taken = view.of_nodes.sizes, sets.owners * nodes + sets.members
    by_degree = (-degrees[: view.known_nodes]).argsort(kind="stable")
    popular = np.full((len(sets), count + sets.sizes.max(initial=0)), -1)
    for kind in np.unique(wanted):
        best = by_degree[(view.types[by_degree] == kind) | (kind == ANY_TYPE)][: popular.shape[1]]
        popular[wanted == kind, : len(best)] = best

    def ranked(rows: Array, columns: Array, *keys: Array) -> tuple[Array, Array, Array]:
        """The `count` allowed nodes of each query with the least keys, and their ranks."""
        fits = (wanted[rows] == ANY_TYPE) | (wanted[rows] == view.types[columns])
        kept = np.flatnonzero(fits & (columns >= 0) & ~np.isin(rows * nodes + columns, taken))
        kept = kept[np.lexsort([key[kept] for key in (columns, *keys[::-1], rows)])]
        ranks = positions_in_runs(np.bincount(rows[kept]))
        return rows[kept][ranks < count], columns[kept][ranks < count], ranks[ranks < count]

    parts = []
    for source in (source.tocoo() for source in sources):
        rows, columns = (index.astype(np.int64) for index in source.coords)
        parts.append(ranked(rows, columns, -source.data, -degrees[columns]))
    rows, places = np.indices(popular.shape).reshape(2, -1)
    parts.append((rows, popular.ravel(), count + places))
    rows, columns, ranks = map(np.concatenate, zip(*parts, strict=True))
    order = ranks.argsort(kind="stable")
    firsts = order[np.unique((rows * (nodes + 1) + columns)[order], return_index=True)[1]]
    rows, columns, ranks = ranked(rows[firsts], columns[firsts], ranks[firsts])
    found = np.full((len(sets), count), -1)
    found[rows, ranks] = columns
    return found


def with_place(sets: NodeSets, places: Array, nodes: Array) -> NodeSets:
    """Each set once for each of its `nodes` [Q, any], which replaces the member at its place."""
    copies = sets.take(np.arange(len(sets)).repeat(nodes.shape[1]))
    at = (copies.starts + places.repeat(nodes.shape[1]))[nodes.ravel() >= 0]
    copies.members[at] = nodes[nodes >= 0]
    return copies
