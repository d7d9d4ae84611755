"""Encodes a batch's edges and hyperedges, both called sets here, as entries of a sparse tensor.

A pair is an edge in both directions. A triple is an entry in each of its six orders, and the three
pairs that it covers; at order 2, those pairs alone. Any other set is a new node, a hub, with an
edge to each member. So the entries are linear in the members. Copies share a pair or a triple.
For the composition encoder a triple is a hub too, which loses nothing at order 2.

Shape letters: G graphs, N nodes, S sets, L links, E entries of one table.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hot import Structure
from hot.classes import EDGE, NODE, TRIPLE
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.node_sets import NodeSets

# What an edge stands for, seen from its source.
ROLES = OWN, AGAINST, COVERED, TO_HUB, FROM_HUB = range(5)
_ORDERINGS = [*permutations(range(TRIPLE))]


class Links(NamedTuple):
    """An incidence list between the sets and the entries of one table."""

    sets: Tensor  # [L]
    entries: Tensor  # [L]


class Entries(NamedTuple):
    structure: Structure  # Its nodes are the given ones, and then the hubs.
    links: dict[int, Links]  # by arity
    roles: dict[int, Tensor]  # arity -> [E, roles] counts for an edge, or for a node's out-edges


def entries_of(
    node_counts: Array,
    sets: NodeSets,
    is_directed: Array,
    order: int,
    triples_as_hubs: bool = False,
) -> Entries:
    """`sets` has node ids that run across the batch. `is_directed`: [S]."""
    num_nodes, sizes, members = int(node_counts.sum()), sets.sizes, sets.members
    is_pair, is_triple = sizes == EDGE, (sizes == TRIPLE) & (not triples_as_hubs)
    pairs, triples, others = map(np.flatnonzero, (is_pair, is_triple, ~(is_pair | is_triple)))
    hubs, joined = num_nodes + np.arange(len(others)), sets.take(others)
    graph_of = np.arange(len(node_counts)).repeat(node_counts)
    graph_of = np.r_[graph_of, graph_of[members[sets.starts[others]]]]

    corners = np.sort(sets.take(triples).members.reshape(-1, TRIPLE), axis=1)
    ends = sets.take(pairs).members.reshape(-1, EDGE).T
    spokes = joined.members, hubs[joined.owners]
    parts = [  # sources, targets, their sets, their role
        (*ends, pairs, OWN),
        (*ends[::-1], pairs, np.where(is_directed[pairs], AGAINST, OWN)),
        *((corners[:, i], corners[:, j], triples, COVERED) for i, j, _ in _ORDERINGS),
        (*spokes, others[joined.owners], TO_HUB),
        (*spokes[::-1], others[joined.owners], FROM_HUB),
    ]
    source, target, owner, role = np.hstack([np.stack(np.broadcast_arrays(*p)) for p in parts])
    low, high = np.minimum(source, target), np.maximum(source, target)
    keys, bond = np.unique(low * len(graph_of) + high, return_inverse=True)
    bonds = np.stack(np.divmod(keys, max(len(graph_of), 1)))
    edge = bond + len(keys) * (source > target)
    tables = {EDGE: np.hstack([bonds, bonds[::-1]])}
    links = {NODE: (others, hubs), EDGE: (owner[role != AGAINST], edge[role != AGAINST])}
    if order == TRIPLE:
        distinct, copy_of = np.unique(corners, axis=0, return_inverse=True)
        tables[TRIPLE] = np.hstack([distinct.T[[*ordering]] for ordering in _ORDERINGS])
        rows = copy_of + len(distinct) * np.arange(len(_ORDERINGS))[:, None]
        links[TRIPLE] = np.tile(triples, len(_ORDERINGS)), rows.ravel()

    roles = {EDGE: np.zeros((2 * len(keys), len(ROLES)), np.float32)}
    np.add.at(roles[EDGE], (edge, role), 1)
    # Listing an undirected edge in both directions gives the same counts as listing it once.
    roles[EDGE][:, [OWN, AGAINST]] = roles[EDGE][:, [OWN, AGAINST]].clip(max=1)
    roles[NODE] = np.zeros((len(graph_of), len(ROLES)), np.float32)
    np.add.at(roles[NODE], tables[EDGE][0], roles[EDGE])
    structure = Structure.from_tables(
        torch.from_numpy(graph_of),
        len(node_counts),
        {arity: torch.from_numpy(nodes) for arity, nodes in tables.items()},
        num_pairs=len(keys),
    )
    return Entries(
        structure,
        {arity: Links(*map(torch.from_numpy, pair)) for arity, pair in links.items()},
        {arity: torch.from_numpy(counts) for arity, counts in roles.items()},
    )
