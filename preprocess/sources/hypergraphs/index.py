"""Both directions of the training incidences as CSR, from which a step samples.

- `HYPEREDGES` has a row for each distinct training hyperedge, sorted by `key`, with the `members`
  of its first copy and the number of `copies`. If the split is by time, `places` lists where its
  copies stand among the training rows, in the order of time and then of `number`.
- `INCIDENCES` has a row for each node, with the rows in that table of its `hyperedges`. They
  ascend, or with times their first places do.

Shape letters: E training rows, M members of the distinct ones.
"""

import numpy as np
import pyarrow as pa

from preprocess.shards.columns import Array, list_column
from preprocess.shards.format import HYPEREDGES, INCIDENCES
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.splits import TIME

KEY, PLACES = "key", "places"


def index_tables(train: pa.Table, nodes: int) -> dict[str, pa.Table]:
    """From all training rows, in the order of their numbers."""
    places = time_places(train[TIME].to_numpy()) if TIME in train.column_names else None
    hyperedges = hyperedge_table(NodeSets.from_column(train["members"]), places)
    incidences = incidence_table(incidences_of(hyperedges, 0), 0, nodes)
    return {HYPEREDGES: hyperedges, INCIDENCES: incidences}


def time_places(times: Array) -> Array:
    """[E] Where each row stands in the order of time, and then of the rows."""
    places = np.empty(len(times), np.uint32)
    places[times.argsort(kind="stable")] = np.arange(len(times), dtype=np.uint32)
    return places


def hyperedge_table(sets: NodeSets, places: Array | None) -> pa.Table:
    """The rows of `HYPEREDGES` for these training rows, among which are all copies of each."""
    distinct, copies = sets.distinct()
    columns = {KEY: distinct.keys(), "members": wide_lists(distinct)}
    columns["copies"] = copies.astype(np.uint32)
    if places is not None:
        columns[PLACES] = wide_lists(NodeSets(places[np.lexsort([places, sets.keys()])], copies))
    return pa.table(columns)


def incidences_of(hyperedges: pa.Table, first_row: int) -> pa.Table:
    """[M] Each `node` and `hyperedge` of some rows of `HYPEREDGES`, with its `rank` in the order
    of the node's list."""
    sets = NodeSets.from_column(hyperedges["members"])
    ranks = rows = first_row + np.arange(len(sets))
    if PLACES in hyperedges.column_names:
        places = NodeSets.from_column(hyperedges[PLACES])
        ranks = places.members[places.starts]
    columns = {"node": sets.members, "hyperedge": rows[sets.owners], "rank": ranks[sets.owners]}
    return pa.table({name: values.astype(np.uint32) for name, values in columns.items()})


def incidence_table(incidences: pa.Table, start: int, stop: int) -> pa.Table:
    """The rows of `INCIDENCES` for a range of nodes, given all their incidences."""
    nodes = incidences["node"].to_numpy().astype(np.int64) - start
    order = (nodes << 32 | incidences["rank"].to_numpy()).argsort()
    degrees = np.bincount(nodes, minlength=stop - start)
    lists = NodeSets(incidences["hyperedge"].to_numpy()[order], degrees)
    return pa.table({"hyperedges": wide_lists(lists)})


def wide_lists(sets: NodeSets) -> pa.Array:
    """In one type for all shards, so that one gather reads them all."""
    return list_column(sets.sizes, pa.array(sets.members, pa.uint32()))
