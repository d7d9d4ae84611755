"""Finds the nodes that may complete a set, without a model, for the model to rank.

Shape letters: Q queries, N nodes, A distinct nodes among a matrix's columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from pipeline.tasks.hyperedges.nodes import ModelNodes
from pipeline.tasks.hyperedges.view import Likeness, View
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.sources.hypergraphs.node_sets import NodeSets

RETRIEVED, ANY_TYPE = 100, -1
SCORES_AT_ONCE = 2**24
_SECOND_HOP = 0.5  # its weight beside the first
_WIDE = 16  # columns for each entry


class Queries(NamedTuple):
    sets: NodeSets  # of nodes of the model's set
    types: Array  # [Q] of the missing member, or `ANY_TYPE`


Finder = Callable[[View, Queries], Array]


def queries_for(stored: ModelNodes, sets: NodeSets, places: Array) -> Queries:
    """The sets without the member at each one's place [Q]. With roles, that place is its type."""
    others = stored.in_model(np.delete(sets.members, sets.starts + places))
    types = places if stored.is_ordered else np.full(len(sets), ANY_TYPE)
    return Queries(NodeSets(others, sets.sizes - 1), types)


def retrieve(view: View, queries: Queries, count: int = RETRIEVED) -> Array:
    """[Q, count] nodes, padded with -1. Those within two hops take turns with those of similar
    features, and the nodes of highest degree fill what is left."""
    members, nodes = _members(view, queries)
    first = _product(members, _chances(view.pair_rows(nodes)))
    near = _product(members, _chances(view.closest_rows(nodes)))
    near, neighbours = _narrowed(_largest(near, view.second_hops))
    scores = [first + _SECOND_HOP * _product(near, _chances(view.closest_rows(neighbours)))]
    if likeness := view.likeness(nodes):
        scores.append(_similar(view, queries, members, likeness, count))
    return _merged(view, queries, scores, count)


def by_pair_counts(view: View, queries: Queries) -> Array:
    """The baseline's ranking: by the sum of log(1 + x) over the pairs, and then by degree."""
    members, nodes = _members(view, queries)
    return _merged(view, queries, [_product(members, view.pair_rows(nodes))], RETRIEVED)


def _members(view: View, queries: Queries) -> tuple[csr_array, Array]:
    """[Q, A], and those nodes"""
    sets = queries.sets
    ones = np.ones(len(sets.members), np.float32)
    return _narrowed(csr_array((ones, (sets.owners, sets.members)), (len(sets), len(view.types))))


def _narrowed(matrix: csr_array) -> tuple[csr_array, Array]:
    """[any, N] -> [any, A] without its empty columns, and the numbers of the others"""
    nodes, columns = np.unique(matrix.indices.astype(np.int64), return_inverse=True)
    return csr_array((matrix.data, columns, matrix.indptr), (matrix.shape[0], len(nodes))), nodes


def _product(left: csr_array, right: csr_array) -> csr_array:
    """SciPy's own product takes time for every column, even an empty one. So does its sum, unless
    the indices are sorted."""
    if right.shape[1] <= _WIDE * right.nnz:
        return (left @ right).sorted_indices()
    narrow, nodes = _narrowed(right)
    found = left @ narrow
    shape = left.shape[0], right.shape[1]
    return csr_array((found.data, nodes[found.indices], found.indptr), shape).sorted_indices()


def _chances(rows: csr_array) -> csr_array:
    """Scales each row to a sum of 1."""
    scales = (1 / rows.sum(1).clip(min=1e-9)).repeat(np.diff(rows.indptr))
    return csr_array((rows.data * scales, rows.indices, rows.indptr), rows.shape)


def _largest(matrix: csr_array, count: int | None) -> csr_array:
    """Keeps so many entries of each row."""
    if count is None:
        return matrix
    entries = matrix.tocoo()
    order = np.lexsort([entries.col, -entries.data, entries.row])
    kept = order[positions_in_runs(np.diff(matrix.indptr)) < count]
    return csr_array((entries.data[kept], (entries.row[kept], entries.col[kept])), matrix.shape)


def _similar(
    view: View, queries: Queries, members: csr_array, likeness: Likeness, count: int
) -> coo_array:
    """[Q, N] with the largest dot products of each query."""
    vectors = likeness.vectors
    sums, count = vectors.new_tensor(members @ likeness.asked.numpy()), min(count, len(vectors))
    types, wanted = map(vectors.new_tensor, (view.types[likeness.nodes], queries.types[:, None]))
    rows, values, nodes = max(1, SCORES_AT_ONCE // len(vectors)), [], []
    for part, its_types in zip(sums.split(rows), wanted.split(rows), strict=True):
        is_barred = (its_types != ANY_TYPE) & (its_types != types)
        best = (part @ vectors.T).masked_fill_(is_barred, -np.inf).topk(count)
        values.append(best.values.numpy())
        nodes.append(likeness.nodes[best.indices.numpy()])
    places = np.arange(len(sums)).repeat(count), np.vstack(nodes).ravel()
    return coo_array((np.vstack(values).ravel(), places), (len(sums), len(view.types)))


def _merged(view: View, queries: Queries, sources: list[csr_array], count: int) -> Array:
    nodes, (sets, wanted) = len(view.types), queries
    by_degree, taken = view.popular, sets.owners * nodes + sets.members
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
        parts.append(ranked(rows, columns, -source.data, -view.degrees_of(columns)))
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
