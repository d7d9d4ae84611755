"""Another hypergraph than that of training, with the types and features that a model knows.

Shape letters: N nodes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.tasks.hyperedges.names import NodeNames
from pipeline.tasks.hyperedges.nodes import ModelNodes
from preprocess.common.errors import UserError
from preprocess.shards.columns import Array, column_matrix, matrix_column
from preprocess.sources.hypergraphs.listing import FEATURE, Listing
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.numbering import number_all_nodes
from preprocess.sources.hypergraphs.splits import TIME
from preprocess.tables.csv_table import listed


class NewerGraph(NamedTuple):
    nodes: pa.Table
    hyperedges: pa.Table
    sizes: dict[str, int]  # as in a spec
    pairs: int  # of members, in the distinct hyperedges
    numbers: Array  # [N] each node's number in training, or -1


def newer_graph(
    listing: Listing,
    spec: dict[str, Any],
    trained: NodeNames,
    stored: ModelNodes,
    warn: Callable[[str], None],
) -> NewerGraph:
    listing, known = _with_roles(listing, spec["roles"]), stored.known_nodes
    features = [FEATURE + name for name in spec["features"]]
    types = [spec["types"][number] for number in stored.node_types[:known]]
    old_names, old_aliases = (each.column[:known].to_pylist() for each in trained)
    if not len(listing.nodes) and (
        features or any(old_aliases) or (any(types) and "type" not in listing.members)
    ):
        warn("The hypergraph has no table of nodes, so that of training is used.")
        nodes = pd.DataFrame({"name": old_names, "alias": old_aliases})
        nodes = nodes.assign(type=types) if any(types) else nodes
        if features:
            nodes = nodes.join(
                pd.DataFrame(stored.features_of(np.arange(known)).numpy(), columns=features)
            )
        listing = replace(listing, nodes=nodes)
    if missing := [name.removeprefix(FEATURE) for name in features if name not in listing.nodes]:
        raise UserError(f"the model reads the node features {listed(missing)}, which are missing")
    read = listing.nodes[[*listing.nodes.filter(["name", "alias", "type"]), *features]]
    if not spec["timed_rows"]:
        listing = replace(listing, hyperedges=listing.hyperedges[["row"]])
    elif TIME not in listing.hyperedges:
        warn("The model reads times, and the hypergraph has none, so its order is taken for them.")
        listing = listing.with_columns(time=range(len(listing.hyperedges)))
    table, about, hyperedges, rejected = number_all_nodes(replace(listing, nodes=read))
    for remark in listing.remarks:
        warn(remark)
    if rejected:
        first = rejected[0]
        warn(f"{len(rejected):,} hyperedge(s) are not used. Row {first.row}: {first.reason}.")
    names = table["name"].to_pylist()
    kinds = [about["types"][number] for number in table["type"].to_numpy()]
    if unknown := sorted({*kinds} - {*spec["types"]}) if any(spec["types"]) else []:
        raise UserError(f"the model knows no node type {listed(unknown)}")
    kinds = kinds if any(spec["types"]) else [""] * len(kinds)
    table = table.drop_columns("type").append_column(
        "type", pa.array(pd.Index(spec["types"]).get_indexer(kinds))
    )
    numbers = {node: number for number, node in enumerate(zip(types, old_names, strict=True))}
    rows = [numbers.get(node, -1) for node in zip(kinds, names, strict=True)]
    if len(rows) == rows.count(-1):
        warn("The hypergraph has no node of training's. Are the names written in the same way?")
    if features:
        table = _with_known_features(table, np.array(rows), stored, warn)
    distinct, _ = NodeSets.from_column(hyperedges["members"]).distinct()
    sizes = dict.fromkeys(["nodes", "known_nodes"], len(names))
    sizes |= {"hyperedges": len(distinct), "members": len(distinct.members)}
    return NewerGraph(table, hyperedges, sizes, int((distinct.sizes**2).sum()), np.array(rows))


def _with_known_features(
    nodes: pa.Table, numbers: Array, stored: ModelNodes, warn: Callable[[str], None]
) -> pa.Table:
    """A node without features gets those that it had in training, under its number [N]."""
    features = column_matrix(nodes["features"]).copy()
    is_filled = np.isnan(features).all(1) & (numbers >= 0)
    features[is_filled] = stored.features_of(numbers[is_filled]).numpy()
    if count := int((np.isnan(features).all(1) & (numbers < 0)).sum()):
        warn(f"{count:,} new node(s) have no features.")
    return nodes.drop_columns("features").append_column("features", matrix_column(features))


def _with_roles(listing: Listing, roles: list[str] | None) -> Listing:
    """Puts each hyperedge's members in the order of the model's roles."""
    if sorted(listing.roles or []) != sorted(roles or []):
        theirs, ours = (listed(each or []) or "none" for each in (listing.roles, roles))
        raise UserError(f"the model's roles are {ours}, and the hypergraph's are {theirs}")
    if not roles:
        return listing
    order = listing.members["type"].map(roles.index).argsort(kind="stable")
    return replace(listing, members=listing.members.iloc[order], roles=roles)
