"""What the hypergraph and the features say of each member of a candidate, beside the others.

None of it depends on which node a member is, so it holds for new nodes too.

Shape letters: N nodes, T candidates, M their members.
"""

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from hot.operators import Rows, sum_rows
from pipeline.tasks.hyperedges.graph import DEGREES, EVIDENCE_WIDTH
from pipeline.tasks.hyperedges.vectors import unit_rows
from pipeline.tasks.hyperedges.view import GraphView
from preprocess.shards.columns import Array, cut_by_cost
from preprocess.sources.hypergraphs.node_sets import MAX_PARTNERS, NodeSets, splitmix64

PAIRS_AT_ONCE = 2**18
_OF_STRUCTURE, _OF_FEATURES, _OF_HISTORY = EVIDENCE_WIDTH + DEGREES + 7, 5, 8
_COSINE_SCALE = 4  # Brings typical cosines near 1.


def evidence_width(has_features: bool, has_history: bool) -> int:
    return _OF_STRUCTURE + _OF_FEATURES * has_features + _OF_HISTORY * has_history


def member_evidence(view: GraphView, candidates: NodeSets) -> Array:
    """[M, `evidence_width`] A candidate that is a hyperedge is left out of its own counts."""
    neighbours = view.closest @ diags_array(1 / np.sqrt(1 + view.degrees[:, 2] ** 2))
    neighbours = neighbours.tocsr(), unit_rows(neighbours)
    costs = candidates.sizes * candidates.sizes.clip(max=MAX_PARTNERS)
    parts = [
        np.zeros((0, evidence_width(bool(view.vectors), view.history is not None)), np.float32)
    ]
    for start, stop in cut_by_cost(costs, PAIRS_AT_ONCE):
        part = candidates.take(np.arange(start, stop))
        columns = _of_structure(view, part, *neighbours) + _of_features(view, part)
        columns += [] if view.history is None else _of_history(view, part)
        parts.append(np.column_stack(columns).astype(np.float32))
    return np.vstack(parts)


def _of_structure(view: GraphView, sets: NodeSets, near: csr_array, unit: csr_array) -> list[Array]:
    keys = sets.keys()
    copies = view.copies_of(keys)[sets.owners]
    own = np.stack([copies > 0, copies])  # [2, M]
    others = keys[sets.owners] - splitmix64(sets.members)  # the key of the set without a member
    degrees = view.degrees[sets.members]
    degrees[:, :2] = np.log1p((np.expm1(degrees[:, :2]).round() - own.T).clip(0))
    return [
        view.graph.evidence(view.counts, sets, own),
        degrees / 2,
        degrees[:, 0] == 0,
        np.log1p(view.copies_of(others)),
        np.log1p(view.count_one_larger(others) - own[0]),
        np.log1p(view.count_one_larger(keys))[sets.owners],
        np.log1p(_COSINE_SCALE * (shared := likeness(near, sets))),
        shared > 1e-6,
        _COSINE_SCALE * likeness(unit, sets),
    ]


def _of_features(view: GraphView, sets: NodeSets) -> list[Array]:
    if not view.vectors:
        return []
    members, owners = map(torch.from_numpy, (sets.members, sets.owners))
    own = [table[members] for table in (view.vectors.reduced, view.smoothed_vectors)]
    count = torch.from_numpy(sets.sizes - 1)[owners, None]
    others: list[Tensor] = [(sum_rows(Rows(v), owners, len(sets))[owners] - v) / count for v in own]
    products = [(one * other).sum(1).numpy() for one in own for other in others]
    sparse = np.sqrt(likeness(view.vectors.sparse, sets).clip(0))
    return [_COSINE_SCALE * values for values in (*products, sparse)]


def _of_history(view: GraphView, sets: NodeSets) -> list[Array]:
    """The recent counts of a member's pairs, and its own."""
    own = view.graph.counts_at(view.recent_counts, sets.members, sets.members)
    return [view.graph.evidence(view.recent_counts, sets)[:, :6], np.log1p(own.T) / 2]


def likeness(rows: csr_array, sets: NodeSets) -> Array:
    """[M] the mean dot product of a member's row of [N, any] with the other members' rows."""
    own = rows[sets.members].tocoo()
    if not own.nnz:
        return np.zeros(len(sets.members))
    places = sets.owners[own.row], own.col
    sums = csr_array((own.data, places), (len(sets), rows.shape[1]))
    products = np.bincount(own.row, own.data * (sums[places] - own.data), len(sets.members))
    return products / (sets.sizes - 1)[sets.owners]
