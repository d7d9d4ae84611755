"""Joins the members of each edge, when a table has a row for each and several blocks hold them.

Shape letters: R rows, each with some members of one edge.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from preprocess.shards.columns import Array, first_rows, list_column, whole_column
from preprocess.shards.stages import Facts, Stages, by_range
from preprocess.shards.store import Store
from preprocess.sources.hypergraphs.formats.table import require_one_split
from preprocess.sources.hypergraphs.numbering import hashes, identify
from preprocess.sources.hypergraphs.stages.blocks import NAMED, Block, costs_of

_JOINED, ORDERED = "joined", "ordered"


def join_edges(blocks: list[Block], stages: Stages) -> list[Block]:
    """Blocks of whole hyperedges, in the order of their first rows."""
    store, count = stages.store, len(blocks)
    send, receive = partial(_by_edge, store, blocks), partial(_join, store, count)
    starts = stages.group_by("joining the rows of each edge", send, count, receive, count)[0][
        "starts"
    ]
    store.delete(NAMED)
    send, receive = partial(_by_position, store, starts), partial(_order, store)
    stages.group_by("sorting the edges", send, count, receive, len(starts) + 1)
    store.delete(_JOINED)
    return [Block(ORDERED, str(group)) for group in range(len(starts) + 1)]


def _by_edge(store: Store, blocks: list[Block], index: int) -> tuple[pa.Table, Array]:
    rows = blocks[index].read(store)
    rows = rows.append_column("position", pa.array(index << 32 | np.arange(len(rows))))
    return rows, by_range(hashes(rows["edge"]), len(blocks))


def _join(store: Store, groups: int, group: int, rows: pa.Table) -> Facts:
    edges = identify(pa.table({"name": rows["edge"]}))  # [R]
    if "split" in rows.column_names:
        require_one_split("data.path", rows["edge"].to_pandas(), edges, rows["split"].to_pandas())
    lists = [name for name in ("names", "types") if name in rows.column_names]
    joined = rows.drop_columns(["edge", *lists]).take(first_rows(edges))
    sizes = np.bincount(edges, costs_of(rows) - 1).astype(np.int64)
    for name in lists:
        members = whole_column(rows[name].take(edges.argsort(kind="stable"))).flatten()
        joined = joined.append_column(name, list_column(sizes, members))
    store.write(_JOINED, group, joined)
    # A group is a random sample of the edges, so what cuts one evenly cuts them all evenly.
    cuts = sizes.cumsum().searchsorted(np.arange(1, groups) * sizes.sum() / groups)
    is_sample = group == 0 and len(joined) > 0
    return {"starts": np.unique(joined["position"].to_numpy()[cuts]).tolist() if is_sample else []}


def _by_position(store: Store, starts: list[int], index: int) -> tuple[pa.Table, Array]:
    rows = store.read(_JOINED, index)
    return rows, np.searchsorted(starts, rows["position"].to_numpy(), "right")


def _order(store: Store, group: int, rows: pa.Table) -> Facts:
    store.write(ORDERED, str(group), rows.sort_by("position").drop_columns("position"))
    return {}
