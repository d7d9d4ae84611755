"""What the hypergraph and the features say of each member of a candidate, beside the others.

None of it depends on which node a member is, so it holds for new nodes too.

Shape letters: R rows of a table of nodes, T candidates, M their members.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from hot.operators import Rows, sum_rows
from pipeline.tasks.hyperedges.graph import DEGREES, EVIDENCE_WIDTH, pair_evidence
from pipeline.tasks.hyperedges.view import Surroundings, View
from preprocess.shards.columns import Array, cut_by_cost
from preprocess.sources.hypergraphs.node_sets import MAX_PARTNERS, NodeSets, splitmix64

PAIRS_AT_ONCE = 2**18
_OF_STRUCTURE, _OF_FEATURES, _OF_HISTORY = EVIDENCE_WIDTH + DEGREES + 7, 5, 8
_COSINE_SCALE = 4  # Brings typical cosines near 1.


def evidence_width(has_features: bool, has_history: bool) -> int:
    return _OF_STRUCTURE + _OF_FEATURES * has_features + _OF_HISTORY * has_history


def member_evidence(view: View, candidates: NodeSets, around: Surroundings) -> Array:
    """[M, `evidence_width`], given what is `around` the members. A candidate that is a hyperedge is
    left out of its own counts."""
    costs = candidates.sizes * candidates.sizes.clip(max=MAX_PARTNERS)
    parts = [np.zeros((0, evidence_width(bool(around.vectors), view.has_times)), np.float32)]
    for start, stop in cut_by_cost(costs, PAIRS_AT_ONCE):
        sets = candidates.take(chosen := np.arange(start, stop))
        rows = NodeSets(around.rows[candidates.positions(chosen)], sets.sizes)
        partners = sets.partners()
        counts = view.counts_of(sets.members[partners.owners], partners.members)
        columns = _of_hyperedges(view, sets, partners, counts[:2], around.degrees[rows.members])
        columns += _of_neighbours(around.closest, rows) + _of_features(around, rows)
        if view.has_times:
            recent = pair_evidence(sets, partners, counts[2:])[:, :6]
            columns += [recent, np.log1p(around.recent[rows.members]) / 2]
        parts.append(np.column_stack(columns).astype(np.float32))
    return np.vstack(parts)


def _of_hyperedges(
    view: View, sets: NodeSets, partners: NodeSets, counts: Array, degrees: Array
) -> list[Array]:
    """`counts` [2, partners], `degrees` [M, 3]. An estimate may be below the set's own part."""
    keys = sets.keys()
    copies = view.copies_of(keys)[sets.owners]
    own = np.stack([copies > 0, copies])  # [2, M]
    others = keys[sets.owners] - splitmix64(sets.members)  # the key of the set without a member
    degrees[:, :2] = np.log1p((np.expm1(degrees[:, :2]).round() - own.T).clip(0))
    beside_others, beside_all = view.count_one_larger(sets)
    return [
        pair_evidence(sets, partners, (counts - own[:, partners.owners]).clip(0)),
        degrees / 2,
        degrees[:, 0] == 0,
        np.log1p(view.copies_of(others)),
        np.log1p((beside_others - own[0]).clip(0)),
        np.log1p(beside_all)[sets.owners],
    ]


def _of_neighbours(closest: csr_array, rows: NodeSets) -> list[Array]:
    shared, cosines = likeness(closest, rows)
    return [np.log1p(_COSINE_SCALE * shared), shared > 1e-6, _COSINE_SCALE * cosines]


def _of_features(around: Surroundings, rows: NodeSets) -> list[Array]:
    if not around.vectors or around.smoothed is None:
        return []
    members, owners = map(torch.from_numpy, (rows.members, rows.owners))
    own = [table[members] for table in (around.vectors.reduced, around.smoothed)]
    count = torch.from_numpy(rows.sizes - 1)[owners, None]
    others: list[Tensor] = [(sum_rows(Rows(v), owners, len(rows))[owners] - v) / count for v in own]
    products = [(one * other).sum(1).numpy() for one in own for other in others]
    sparse = np.sqrt(likeness(around.vectors.sparse, rows)[0].clip(0))
    return [_COSINE_SCALE * values for values in (*products, sparse)]


def likeness(rows: csr_array, sets: NodeSets) -> tuple[Array, Array]:
    """[M] twice: the mean dot product of a member's row of [R, any] with the other members' rows,
    and the mean cosine."""
    own = rows[sets.members].tocoo()
    entries = sets.owners[own.row] << 32 | own.col
    order = entries.argsort(kind="stable")  # It merges the members' sorted runs.
    members, values = own.row[order], own.data[order]
    columns = (np.diff(entries[order], prepend=-1) > 0).cumsum()  # of a set

    def mean_products(values: Array) -> Array:
        products = values * (np.bincount(columns, values)[columns] - values)
        return np.bincount(members, products, len(sets.members)) / (sets.sizes - 1)[sets.owners]

    lengths = np.sqrt(np.bincount(members, values**2)).clip(min=1e-12)
    return mean_products(values), mean_products(values / lengths[members])
