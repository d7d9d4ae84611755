"""Tells nodes apart by their names, finds the usable hyperedges, and makes the table of nodes.

A table of names has `name`, and also `type` if the members have types. One of declared nodes has
`name`, `alias`, `type` and perhaps `features`.

Shape letters: E hyperedges, M members of all of them, R rows.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.common.errors import UserError
from preprocess.shards.columns import Array, column_matrix, first_rows, matrix_column, whole_column
from preprocess.shards.format import RowNote
from preprocess.sources.hypergraphs import limits
from preprocess.sources.hypergraphs.listing import FEATURE, Listing, as_text_column
from preprocess.sources.hypergraphs.node_sets import MAX_SIZE, NodeSets
from preprocess.sources.hypergraphs.splits import REASONS, TIME, Fate, time_ranks, times_of


def identify(names: pa.Table) -> Array:
    """[R] The node that each row names, numbered by first appearance."""
    codes = _codes(names["name"])
    if "type" not in names.column_names:
        return codes
    return pd.factorize(codes << 32 | _codes(names["type"]))[0]


def _codes(texts: pa.ChunkedArray) -> Array:
    return whole_column(texts).dictionary_encode().indices.to_numpy().astype(np.int64)


def hashes(texts: pa.ChunkedArray) -> Array:
    """[R] 64 bits of each text, which are the same in every process."""
    return pd.util.hash_array(texts.to_numpy(), categorize=False)


def usable_sets(named: NodeSets, is_nameless: Array) -> tuple[NodeSets, Array]:
    """The hyperedges without repeated members, and the fate [E] of each: a fault, or training.
    `is_nameless` is [M]."""
    sets, incidences = named, named.owners << 32 | named.members
    if (np.diff(np.sort(incidences)) == 0).any():
        is_first = ~pd.Series(incidences).duplicated().to_numpy()
        sizes = np.bincount(named.owners[is_first], minlength=len(named))
        sets = NodeSets(named.members[is_first], sizes)
    fates = np.full(len(sets), Fate.TRAIN, np.uint8)
    fates[sets.sizes > MAX_SIZE] = Fate.TOO_LARGE
    fates[sets.sizes == 1] = Fate.SINGLE_NODE
    fates[sets.sizes == 0] = Fate.NO_MEMBER
    fates[named.owners[is_nameless]] = Fate.NAMELESS_MEMBER
    return sets, fates


def declared_table(nodes: pd.DataFrame, has_types: bool, roles: list[str] | None) -> pa.Table:
    """From a listing's `nodes`. `has_types` says whether its members have."""
    if has_types and "type" not in nodes and len(nodes):
        raise UserError("the members have types, so the table of nodes needs a column `type`")
    text = nodes.reindex(columns=["name", "alias", "type"]).astype(object).fillna("")
    if roles:
        text["type"] = text["type"].str.casefold()
        if len(unknown := text["type"][~text["type"].isin(roles)]):
            raise UserError(f"the node type {unknown.iloc[0]!r} is none of {', '.join(roles)}")
    columns = {name: as_text_column(cells) for name, cells in text.items()}
    if features := [FEATURE + name for name in feature_names(nodes)]:
        columns["features"] = matrix_column(nodes[features].to_numpy(np.float32))
    return pa.table(columns)


def feature_names(nodes: pd.DataFrame) -> list[str]:
    return [name.removeprefix(FEATURE) for name in nodes if name.startswith(FEATURE)]


def join_declared(declared: pa.Table, names: pa.Table) -> tuple[pa.Table, Array]:
    """A row for each node, by first appearance among the declared ones and then the `names`. Also
    the node [R] of each row of both."""
    both = pa.concat_tables([declared.select(names.column_names), names])
    node_of = identify(both)
    firsts = first_rows(node_of)
    _require_same_copies(declared, firsts[node_of[: len(declared)]])
    own = firsts[firsts < len(declared)]
    others = both.take(firsts[len(own) :])
    blank = pa.repeat(pa.scalar("", names["name"].type), len(others))
    columns = {"alias": blank, "type": blank} | {name: others[name] for name in others.column_names}
    if "features" in declared.column_names:
        shape = len(others), declared["features"].type.list_size
        columns["features"] = matrix_column(np.full(shape, np.nan, np.float32))
    undeclared = pa.table(columns).select(declared.column_names)
    return pa.concat_tables([declared.take(own), undeclared]), node_of


def _require_same_copies(declared: pa.Table, first_copies: Array) -> None:
    later = np.flatnonzero(first_copies != np.arange(len(declared)))
    copies, firsts = declared.take(later), declared.take(first_copies[later])
    differs = np.zeros(len(later), bool)
    for name in ("alias", "type"):
        differs |= copies[name].to_numpy() != firsts[name].to_numpy()
    if len(later) and "features" in declared.column_names:
        one, other = column_matrix(copies["features"]), column_matrix(firsts["features"])
        differs |= ((one != other) & ~(np.isnan(one) & np.isnan(other))).any(1)
    if differs.any():
        name = copies["name"][differs.argmax()].as_py()
        raise UserError(f"the node {name!r} is declared twice, in different ways")


def type_names(of_known_nodes: Iterable[str], roles: list[str] | None) -> list[str]:
    """A type that only the test split has is the blank one, so that it cannot change the model."""
    types = roles or [*dict.fromkeys([*of_known_nodes, ""])]
    limits.require_at_most(limits.MAX_TYPES, len(types), "types of node")
    return types


def type_numbers(names: pa.ChunkedArray, types: list[str]) -> Array:
    numbers = pc.index_in(names, pa.array(types, names.type))
    numbers = numbers.fill_null(types.index("")) if numbers.null_count else numbers
    return numbers.to_numpy().astype(np.min_scalar_type(len(types) - 1))


def node_table(nodes: pa.Table, types: list[str]) -> pa.Table:
    """The columns of the shards."""
    columns = {name: nodes[name].cast(pa.string()) for name in ("name", "alias")}
    columns["type"] = type_numbers(nodes["type"], types)
    return pa.table(columns | {name: nodes[name] for name in {"features"} & {*nodes.column_names}})


def number_all_nodes(listing: Listing) -> tuple[pa.Table, dict[str, Any], pa.Table, list[RowNote]]:
    """Without a split: the nodes, their types and features, the rows, and those rejected."""
    declared = declared_table(listing.nodes, "type" in listing.members, listing.roles)
    nodes, node_of = join_declared(declared, listing.names())
    order, sizes = listing.member_order()
    is_nameless = (listing.members["name"] == "").to_numpy(bool)
    named = NodeSets(node_of[len(declared) :][order], sizes)
    sets, fates = usable_sets(named, is_nameless[order])
    if not len(sets := sets.take(np.flatnonzero(is_usable := fates == Fate.TRAIN))):
        raise UserError("the hypergraph has no hyperedge of 2 or more nodes")
    rows = {"members": sets.to_column()}
    if TIME in listing.hyperedges:
        rows[TIME] = time_ranks(times_of(listing.hyperedges[is_usable]))
    types = type_names(nodes["type"].unique().to_pylist(), listing.roles)
    faults = zip(listing.hyperedges["row"][~is_usable], fates[~is_usable], strict=True)
    return (
        node_table(nodes, types),
        {"types": types, "features": feature_names(listing.nodes)},
        pa.table(rows),
        [RowNote(row=row, reason=REASONS[fate]) for row, fate in faults],
    )
