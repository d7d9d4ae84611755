"""Numbers the nodes, splits the usable hyperedges, and notes the rejected ones.

Nodes are numbered by first appearance in train, valid, the declared nodes, and test. So the numbers
do not depend on the names, and a test hyperedge changes nothing that training sees.

Shape letters: N nodes, E hyperedges, M members of all of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.settings import SPLITS, DataSettings
from preprocess.shards.columns import Array, matrix_column, narrow
from preprocess.shards.format import RowNote
from preprocess.sources.hypergraphs import limits
from preprocess.sources.hypergraphs.listing import FEATURE, Listing
from preprocess.sources.hypergraphs.node_sets import MAX_SIZE, NodeSets
from preprocess.sources.hypergraphs.splits import (
    LATE_DUPLICATE,
    TIME,
    assign_splits,
    gives_split,
    splits_by_time,
    time_ranks,
)
from preprocess.splits import sample_rows
from preprocess.tables.csv_table import listed


@dataclass(frozen=True)
class Hypergraph:
    nodes: pa.Table  # name, alias, type, and perhaps features
    sets: dict[str, NodeSets]  # by split
    rows: dict[str, Array]
    rejected: list[RowNote]
    summary: dict[str, Any]
    is_split_drawn: bool
    times: Array | None  # ranks of the training rows, if the split is by time


def number_nodes(listing: Listing, settings: DataSettings, samples_rows: bool) -> Hypergraph:
    """Without `samples_rows`, `data.max_rows` keeps the first rows of each split."""
    nodes, node_of_member, declared = _identify(listing)
    sets, sizes, faults = _usable_sets(listing, node_of_member)
    usable = np.flatnonzero(faults == "")
    hyperedges, keys = listing.hyperedges.iloc[usable], sets.keys()
    splits = assign_splits(hyperedges, keys, settings)
    faults[usable[splits == LATE_DUPLICATE]] = LATE_DUPLICATE
    chosen = {}
    for split in SPLITS:
        found = np.flatnonzero(splits == split)
        chosen[split] = sample_rows(found, settings) if samples_rows else found[: settings.max_rows]
    train, valid, test = (sets.take(chosen[split]) for split in SPLITS)

    known = pd.unique(np.concatenate([train.members, valid.members, declared]))
    order = pd.unique(np.concatenate([known, test.members]))
    number = np.zeros(len(nodes), np.int64)
    number[order] = np.arange(len(order))
    table, about_nodes = _node_table(nodes.iloc[order], len(known), listing.roles)
    rows, sizes_in_train = listing.hyperedges["row"].to_numpy(), train.distinct()[0].sizes
    _require_few_pairs(sizes_in_train)
    counts = {
        "nodes": len(order),
        "repeated_hyperedges": len(keys) - len(np.unique(keys)),
        "repeated_members": len(node_of_member) - int(sizes.sum()),
        "single_nodes": int((sizes == 1).sum()),
        "test_only_nodes": len(np.setdiff1d(test.members, (train + valid).members)),
        "test_rows_in_training": int(np.isin(test.keys(), (train + valid).keys()).sum()),
    }
    remarks = [*listing.remarks]
    if is_by_time := splits_by_time(hyperedges, settings):
        remarks.append("The split is by time: the hyperedges that first appear last are held out.")
    if features := about_nodes["features"]:
        remarks.append(f"The nodes' features are {listed(features)}.")
    if isolated := len(np.setdiff1d(declared, node_of_member)):
        remarks.append(f"{isolated:,} of the {len(declared):,} declared nodes are in no hyperedge.")
    return Hypergraph(
        table,
        {
            split: NodeSets(number[part.members], part.sizes)
            for split, part in zip(SPLITS, (train, valid, test), strict=True)
        },
        {split: rows[usable[indices]] for split, indices in chosen.items()},
        _notes(listing, faults),
        {
            "counts": counts,
            "new_hyperedges": {
                "valid": len(np.setdiff1d(valid.keys(), train.keys())),
                "test": len(np.setdiff1d(test.keys(), (train + valid).keys())),
            },
            "remarks": remarks,
            "roles": listing.roles,
            "known_nodes": len(known),
            "distinct_training_hyperedges": len(sizes_in_train),
            "their_members": int(sizes_in_train.sum()),
            **about_nodes,
        },
        not (is_by_time or gives_split(hyperedges, settings)),
        time_ranks(hyperedges.iloc[chosen["train"]]) if is_by_time else None,
    )


def number_all_nodes(listing: Listing) -> tuple[pa.Table, dict[str, Any], pa.Table, list[RowNote]]:
    """Without a split: the nodes, their types and features, the rows, and those rejected."""
    nodes, node_of_member, _ = _identify(listing)
    sets, _, faults = _usable_sets(listing, node_of_member)
    if not len(sets):
        raise UserError("the hypergraph has no hyperedge of 2 or more nodes")
    _require_few_pairs(sets.distinct()[0].sizes)
    usable = listing.hyperedges[faults == ""]
    rows = pa.table(
        {"members": sets.to_column()} | ({TIME: time_ranks(usable)} if TIME in usable else {})
    )
    return *_node_table(nodes, len(nodes), listing.roles), rows, _notes(listing, faults)


def _usable_sets(listing: Listing, node_of_member: Array) -> tuple[NodeSets, Array, Array]:
    """Also gives the sizes [E] and the faults [E] of all hyperedges."""
    every = {"hyperedge": listing.members["hyperedge"].to_numpy(), "id": node_of_member}
    members = pd.DataFrame(every).drop_duplicates().sort_values("hyperedge", kind="stable")
    sizes = np.bincount(members["hyperedge"], minlength=len(listing.hyperedges))
    faults = _faults(listing, sizes)
    sets = NodeSets(members["id"].to_numpy(np.int64), sizes)
    return sets.take(np.flatnonzero(faults == "")), sizes, faults


def _require_few_pairs(sizes: Array) -> None:
    what = "pairs of members in the training hyperedges"
    limits.require_at_most(limits.MAX_PAIRS, (sizes**2).sum(), what)


def _notes(listing: Listing, faults: Array) -> list[RowNote]:
    rows = listing.hyperedges["row"].to_numpy()
    return [RowNote(row=rows[i], reason=faults[i]) for i in np.flatnonzero(faults != "")]


def _identify(listing: Listing) -> tuple[pd.DataFrame, Array, Array]:
    """Returns all nodes, and the index among them of each member [M] and of each declared node."""
    members, declared = listing.members, listing.nodes.drop_duplicates()
    identity = ["type", "name"] if "type" in members else ["name"]
    if "type" in members and "type" not in declared:
        if len(declared):
            raise UserError("the members have types, so the table of nodes needs a column `type`")
        declared = declared.assign(type=declared["name"])
    if listing.roles:
        declared = declared.assign(type=declared["type"].str.casefold())
        if len(unknown := declared["type"][~declared["type"].isin(listing.roles)]):
            raise UserError(
                f"the node type {unknown.iloc[0]!r} is none of {', '.join(listing.roles)}"
            )
    if len(twice := declared["name"][declared.duplicated(identity)]):
        raise UserError(f"the node {twice.iloc[0]!r} is declared twice, in different ways")
    named = pd.concat([declared[identity], members[identity]], ignore_index=True)
    indices = named.groupby(identity, sort=False).ngroup().to_numpy()
    nodes = named.drop_duplicates().merge(declared, "left", identity)
    limits.require_at_most(limits.MAX_NODES, len(nodes), "nodes")
    return nodes, indices[len(declared) :], indices[: len(declared)]


def _faults(listing: Listing, sizes: Array) -> Array:
    """[E] Why each hyperedge is unusable, or an empty string."""
    faults = np.full(len(sizes), "", object)
    faults[sizes > MAX_SIZE] = f"more than {MAX_SIZE:,} members"
    faults[sizes == 1] = "a single node"
    faults[sizes == 0] = "no member"
    members = listing.members
    faults[members["hyperedge"][members["name"] == ""]] = "a member has no name"
    return faults


def _node_table(
    nodes: pd.DataFrame, known: int, roles: list[str] | None
) -> tuple[pa.Table, dict[str, Any]]:
    text = nodes.reindex(columns=["name", "alias", "type"]).astype(object).fillna("")
    # A type that only the test split has is the blank one, so that it cannot change the model.
    types = roles or list(dict.fromkeys([*text["type"].iloc[:known], ""]))
    text["type"] = text["type"].where(text["type"].isin(types), "")
    limits.require_at_most(limits.MAX_TYPES, len(types), "types of node")
    columns = {name: pa.array(text[name], pa.string()) for name in ("name", "alias")}
    columns["type"] = narrow(pd.Index(types).get_indexer(text["type"]))
    features = nodes[[name for name in nodes if name.startswith(FEATURE)]]
    if features.shape[1]:
        columns["features"] = matrix_column(features.to_numpy(np.float32))
    return pa.table(columns), {
        "types": types,
        "features": [name.removeprefix(FEATURE) for name in features],
    }
