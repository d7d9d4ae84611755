"""Python objects as the tables that the sources read, and their rows as the caller knows them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from preprocess.common.errors import UserError
from preprocess.sources.graphs.sheets import GRAPH_ID, ID_COLUMNS, NODE_ID
from preprocess.sources.hypergraphs.names import MEMBERS, split_members
from preprocess.tables.csv_table import as_text, columns_matching, plain_name

SOLE_TABLE = "data"
_IDS = {"smiles", GRAPH_ID, NODE_ID, "source", "target", MEMBERS, "node", "edge"}
_SEQUENCES = (list, tuple, np.ndarray, torch.Tensor, pd.Series, range)
_PLAIN_FLOATS = 1e10  # From here Arrow prints an exponent, and a float id would match no integer.


@dataclass(frozen=True)
class Tables:
    frames: dict[str, pd.DataFrame]
    # How the caller finds the row of a table that has this position, counted from 0.
    find: Callable[[str, int], str]
    settings: dict[str, Any] = field(default_factory=dict)  # the `data.` keys that it implies
    ids: dict[str, pd.DataFrame] = field(default_factory=dict)  # each row's, as the caller has them
    remarks: Sequence[str] = ()

    def reworded(self, message: str, first_row: int = 1) -> str:
        """Names the rows in a reader's message as the caller knows them."""
        place = rf"\b({'|'.join(self.frames)})(?:\.parquet)?, (?:row|line) (\d+)"
        return re.sub(place, lambda found: self.find(found[1], int(found[2]) - first_row), message)


def of_frames(given: Mapping[str, Any]) -> Tables:
    frames = {name: as_frame(table, name) for name, table in given.items()}

    def find(name: str, row: int) -> str:
        table = "data" if name == SOLE_TABLE else f"data[{name!r}]"
        (label,) = frames[name].index[row : row + 1].tolist()
        return f"{table}.iloc[{row}]" + f" (index {label!r})" * (label != row)

    return Tables({name: with_index_ids(frame) for name, frame in frames.items()}, find)


def of_graph_frames(given: Mapping[str, Any]) -> Tables:
    if unknown := [name for name in given if name not in ID_COLUMNS]:
        raise UserError(f"{unknown[0]!r} is not one of the tables {', '.join(ID_COLUMNS)}")
    if "nodes" not in given:
        raise UserError("the table `nodes` is missing")
    return of_frames(given)


def as_frame(table: Any, name: str) -> pd.DataFrame:
    if isinstance(table, pa.Table):
        return table.to_pandas()
    try:
        return pd.DataFrame(table.tolist() if _holds_records(table) else table)
    except (TypeError, ValueError) as error:
        raise UserError(f"the table `{name}` is not a DataFrame: {error}") from None


def _holds_records(table: Any) -> bool:
    return isinstance(table, np.ndarray) and table.dtype == object


def with_index_ids(frame: pd.DataFrame) -> pd.DataFrame:
    """An index is no column, unless it is named as ids are, such as `smiles` or `node_id`."""
    free = _IDS - {plain_name(str(name)) for name in frame.columns}
    levels = [name for name in frame.index.names if plain_name(str(name)) in free]
    return frame.reset_index(levels).set_axis(frame.index) if levels else frame


def matching(patterns: list[str], columns: list[str]) -> list[str]:
    return [name for pattern in patterns for name in columns_matching(pattern, columns, columns)]


def is_hyperedge_list(data: Any) -> bool:
    """Each hyperedge is a collection of names, or the names with spaces between."""
    is_list = isinstance(data, (*_SEQUENCES, Set)) and getattr(data, "ndim", 1) > 0
    return is_list and all(isinstance(item, (*_SEQUENCES, Set, str)) for item in data)


def of_hyperedges(hyperedges: Any) -> Tables:
    cells = [*map(_members_text, hyperedges)]
    cells = sorted(cells) if isinstance(hyperedges, Set) else cells
    frame = pd.DataFrame({MEMBERS: cells}, dtype=object)
    return Tables({SOLE_TABLE: frame}, lambda _, row: f"data[{row}]")


def object_column(values: Iterable[Any]) -> pd.Series:
    """Keeps each value as it is: a tuple stays one cell, and an integer never becomes a float."""
    return pd.Series(np.fromiter(values, object), dtype=object)


def plain(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy with text names, in which each column holds 64-bit numbers or text."""
    columns = [_plain_column(column.reset_index(drop=True)) for _, column in frame.items()]
    copy = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(frame)))
    return copy.set_axis([*map(str, frame.columns)], axis=1)


def _plain_column(column: pd.Series) -> pd.Series:
    kind = column.dtype.kind if isinstance(column.dtype, np.dtype) else "O"
    if kind in "iu":
        return column
    if kind == "f" and not ((numbers := column.astype(float)).abs() >= _PLAIN_FLOATS).any():
        return numbers
    text = _members_text if plain_name(str(column.name)) == MEMBERS else _cell_text
    return object_column(map(text, column.astype(object)))


def _cell_text(cell: Any) -> str:
    if isinstance(cell, np.number | np.ndarray | torch.Tensor):
        cell = cell.tolist()
    if isinstance(cell, Set):
        cell = sorted(map(_cell_text, cell))
    if isinstance(cell, list | tuple):  # A blank must keep its place in a vector.
        return as_text([_cell_text(item) or "nan" for item in np.array(cell, object).ravel()])
    return "" if pd.isna(cell) is True else as_text(cell)


def _members_text(members: Any) -> str:
    if not isinstance(members, (*_SEQUENCES, Set)):
        return _cell_text(members)
    texts = (str(name) if isinstance(name, tuple) else _cell_text(name) for name in members)
    names = [*filter(None, sorted(texts) if isinstance(members, Set) else texts)]
    if split_members(text := as_text(names)) != names:
        raise UserError(f"a name in the hyperedge {str(members)[:80]} holds a double quote")
    return text
