"""Graphs as flat arrays with counts, and as the Arrow columns that hold them, one row a graph.

Shape letters: G graphs, N nodes, E hyperedges, M members of all hyperedges, F features.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
NUMBER_COLUMNS = ["node_numbers", "hyperedge_numbers"]


@dataclass(frozen=True)
class Graphs:
    node_counts: Array  # [G]
    nodes: Array  # [N, F]
    hyperedge_counts: Array  # [G]
    member_counts: Array  # [E]
    members: Array  # [M] node ids, from 0 in each graph
    hyperedge_features: Array | None = None  # [E, F]

    def to_columns(self) -> dict[str, pa.Array]:
        members = list_column(self.member_counts, pa.array(narrow(self.members)))
        columns = {
            "nodes": list_column(self.node_counts, matrix_column(narrow(self.nodes))),
            "hyperedges": list_column(self.hyperedge_counts, members),
        }
        if self.hyperedge_features is not None:
            features = matrix_column(narrow(self.hyperedge_features))
            columns["hyperedge_features"] = list_column(self.hyperedge_counts, features)
        return columns

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        nodes, hyperedges = whole_column(table["nodes"]), whole_column(table["hyperedges"])
        members, features = hyperedges.flatten(), None
        if "hyperedge_features" in table.column_names:
            features = column_matrix(whole_column(table["hyperedge_features"]).flatten())
        return cls(
            node_counts=nodes.value_lengths().to_numpy(),
            nodes=column_matrix(nodes.flatten()),
            hyperedge_counts=hyperedges.value_lengths().to_numpy(),
            member_counts=members.value_lengths().to_numpy(),
            members=members.flatten().to_numpy(),
            hyperedge_features=features,
        )

    def members_across_batch(self) -> Array:
        """[M] Node ids, numbered consecutively across all the graphs."""
        first_node = offsets_of(self.node_counts)[:-1].astype(np.int64)
        return first_node.repeat(self.hyperedge_counts).repeat(self.member_counts) + self.members


def matrix_column(matrix: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def column_matrix(column: pa.Array | pa.ChunkedArray) -> Array:
    return whole_column(column).flatten().to_numpy().reshape(-1, column.type.list_size)


def rows_of(column: pa.Array | pa.ChunkedArray) -> Array:
    """[rows, F] The matrix of a column of vectors, or of lists of vectors."""
    is_nested = pa.types.is_list(column.type)
    return column_matrix(whole_column(column).flatten() if is_nested else column)


def count_items(table: pa.Table, name: str) -> int | None:
    """The items in all the lists of a column, or None if there is no such column of lists."""
    if name not in table.column_names or not hasattr(table[name].type, "value_field"):
        return None
    return len(whole_column(table[name]).flatten())


def offsets_of(counts: Array) -> Array:
    offsets = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def positions_in_runs(sizes: Array) -> Array:
    """Each item's index in its run, for consecutive runs: sizes [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


def first_rows(codes: Array) -> Array:
    """Where each code first stands, if they are numbered from 0 by first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def cut_by_cost(costs: Array, budget: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each batch. Apart from its first row, it costs less than `budget`."""
    _, starts = np.unique(np.cumsum(costs) // budget, return_index=True)
    return zip(starts, [*starts[1:], len(costs)], strict=False)


def whole_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    # `combine_chunks` would copy even a single chunk.
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def list_column(counts: Array, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(offsets_of(counts), values)


def narrow(values: Array) -> Array:
    """Casts non-negative integers to the smallest type that holds them."""
    if values.dtype.kind == "f":
        return values
    return values.astype(np.min_scalar_type(values.max(initial=0)))
