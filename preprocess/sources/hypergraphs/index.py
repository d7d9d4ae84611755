"""Both directions of the training incidences as CSR, from which a step samples.

- `HYPEREDGES` has a row for each distinct training hyperedge, sorted by `key`, with the `members`
  of its first copy and the number of `copies`. If the split is by time, `places` lists where its
  copies stand among the training rows, in the order of time and then of `number`.
- `INCIDENCES` has a row for each node, with the rows in that table of its `hyperedges`. They
  ascend, or with times their first places do.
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
    sets = NodeSets.from_column(train["members"])
    distinct, copies = sets.distinct()
    columns = {KEY: distinct.keys(), "members": _lists(distinct.sizes, distinct.members)}
    columns["copies"], firsts = copies.astype(np.uint32), np.arange(len(distinct))
    if TIME in train.column_names:
        history = sets.keys()[train[TIME].to_numpy().argsort(kind="stable")]
        places = history.argsort(kind="stable")
        columns[PLACES], firsts = _lists(copies, places), places[copies.cumsum() - copies]
    of_nodes = distinct.owners[np.lexsort([firsts[distinct.owners], distinct.members])]
    degrees = np.bincount(distinct.members, minlength=nodes)
    return {
        HYPEREDGES: pa.table(columns),
        INCIDENCES: pa.table({"hyperedges": _lists(degrees, of_nodes)}),
    }


def _lists(sizes: Array, items: Array) -> pa.Array:
    """In one type for all shards, so that one gather reads them all."""
    return list_column(sizes, pa.array(items, pa.uint32()))
