"""Tables with a header: `edge,node` rows, a column of lists, or a column for each member."""

import re
from dataclasses import replace
from itertools import chain
from typing import TypeGuard

import pandas as pd
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.shards.columns import Array, first_rows
from preprocess.sources.hypergraphs.formats import columns
from preprocess.sources.hypergraphs.formats.files import HEADER_LINES, File
from preprocess.sources.hypergraphs.formats.parquet import as_texts
from preprocess.sources.hypergraphs.limits import MAX_ROLES, require_at_most
from preprocess.sources.hypergraphs.listing import Listing
from preprocess.sources.hypergraphs.names import MEMBERS, column_name, member_columns, plain_ids
from preprocess.tables.csv_table import MissingColumn, Table
from preprocess.tables.open import open_table
from preprocess.tables.split_names import flag_columns, splits_of_flags

_TIME_COLUMN = re.compile(r"year|ts|datetime|created([ _]at)?|.*[ _](date|timestamp)|unix[ _]?time")
_ISO_DATE = r"\d{4}-\d\d-\d\d($|[ T]\d)"


def known_table(file: File) -> pd.DataFrame | None:
    """Parquet, or a table whose header has `node`, `members` or a name in `data.columns`."""
    if file.is_parquet:
        return parquet_frame(file, file.parquet)
    given = file.settings.columns
    keys = {"node", MEMBERS, *map(column_name, given if given and columns.are_names(given) else [])}

    def key_column(lines: list[list[str]]) -> list[str]:
        lines = [cells for cells in lines if not re.match(r"\s*[#%].", "".join(cells[:1]))]
        found = [cell for cell in chain(*lines) if column_name(cell) in keys]
        return [*filter(None, found)][:1] or [MEMBERS]

    try:
        separator = file.settings.separator or file.guesses.get("separator")
        settings = file.settings.model_copy(update={"header": None, "separator": separator})
        with open_table(file.path, key_column, settings) as table:
            file.guesses.update({"separator": table.delimiter, HEADER_LINES: table.title_lines + 1})
            return frame_of(file, table)
    except MissingColumn:
        return None


def frame_of(file: File, table: Table) -> pd.DataFrame:
    """The index holds row numbers."""
    rows = {row: [*map(str.strip, cells)] for row, cells in table.rows if "".join(cells).strip()}
    frame = pd.DataFrame([*rows.values()], [*rows], range(len(table.header)), dtype=str)
    return _named(file, frame, table.header, table.delimiter)


def parquet_frame(file: File, rows: pa.Table) -> pd.DataFrame:
    frame = pd.DataFrame({i: as_texts(each).to_pandas() for i, each in enumerate(rows.columns)})
    return _named(file, frame[(frame != "").any(axis=1)], rows.column_names, "")


def _named(file: File, frame: pd.DataFrame, header: list[str], separator: str) -> pd.DataFrame:
    """Columns without a name, such as pandas's index, are dropped."""
    own = [*map(column_name, header)]
    added = {name: cell for name, cell in file.partition.items() if column_name(name) not in own}
    names = pd.Index([*own, *map(column_name, added)])
    if len(twice := names[names.duplicated() & (names != "")]):
        raise UserError(f"{file.name} has two columns for {twice[0]!r}")
    frame = frame.join(pd.DataFrame(added, frame.index, dtype=str)).set_axis(names, axis=1)
    frame.attrs |= {"header": [*names], "separator": separator}
    return frame.loc[:, names != ""]


def is_node_table(frame: pd.DataFrame | None) -> TypeGuard[pd.DataFrame]:
    return frame is not None and "node" in frame and "edge" not in frame


def read_hyperedges(file: File, frame: pd.DataFrame) -> Listing:
    # Files that were joined repeat their header.
    first = frame.iloc[:, 0]
    alike = frame[first.str.lower() == frame.columns[0]] if frame.columns[0].isascii() else frame
    is_header = (alike.apply(lambda cells: cells.str.casefold()) == frame.columns).all(axis=1)
    is_comment = first[first.str.startswith(("#", "%", "`"))].str.match(r"[#%]\s|```")
    is_skipped = frame.index.isin([*alike.index[is_header], *is_comment.index[is_comment]])
    skipped, frame = frame.index[is_skipped], frame[~is_skipped]
    labels = frame.get("label", pd.Series(dtype=str)).str.lower()
    if labels.isin(["0", "1", "false", "true"]).all() and labels.isin(["0", "false"]).any():
        raise UserError(
            f"{file.name} has negatives in its column `label`; keep the true rows only, "
            "or to learn such labels, give the job graphs the tables nodes and hyperedges"
        )
    frame = frame if "time" in frame else frame.rename(columns={"date": "time"})
    if flags := flag_columns([] if "split" in frame else [*frame]):
        splits = splits_of_flags(frame[flags].to_dict("list"), lambda i: where_in(file, frame, i))
        frame = frame.drop(columns=flags).assign(split=splits)
    shared, used = frame.filter(["split"]), _given_columns(file, frame)
    if times := file.guess("times", lambda: _time_columns(frame))[:1]:
        _require_columns(file, frame, times)
        shared = shared.assign(time=frame[times[0]])
    if not used and {"edge", "node"} <= {*frame}:
        listing, used = _read_incidences(file, frame, shared), ["edge", "node", "type"]
    else:
        if len(used := used or [*frame.filter([MEMBERS])]) == 1:
            listing = columns.read_lists(file, f"the column {used[0]}", frame[used[0]])
        else:
            listing, used = _read_member_columns(file, frame, used)
        if {*times} & {*used} and file.settings.split != "time":  # a member, such as the hour
            shared = shared.filter(["split"])
        listing = listing.with_columns(**{name: cells.to_numpy() for name, cells in shared.items()})
    roles = dict.fromkeys(frame, "unused") | dict.fromkeys(shared.filter(["split"]), "split")
    roles |= dict.fromkeys(times if "time" in shared else [], "time")
    roles |= {name: "members" for name in used if name in frame}
    return replace(listing, columns=roles).noting(
        *(f"The column {name!r} is not used." for name in roles if roles[name] == "unused"),
        *(f"Row {row} is a comment or repeats the header." for row in skipped[:10]),
        is_revised=flags or len(skipped),
    )


def _require_columns(file: File, frame: pd.DataFrame, names: list[str]) -> None:
    if missing := [name for name in names if name not in frame]:
        raise UserError(f"{file.name} has no column {missing[0]!r}, as other parts have")


def node_table(file: File) -> pd.DataFrame:
    return checked_node_table(file, known_table(file))


def checked_node_table(file: File, frame: pd.DataFrame | None) -> pd.DataFrame:
    if not is_node_table(frame):
        raise UserError(
            f"{file.name} is not a table of nodes: it needs a column `node`, and no `edge`"
        )
    return frame


def where_in(file: File, frame: pd.DataFrame, index: int) -> str:
    return f"{file.name}, row {frame.index[index]}"


def _time_columns(frame: pd.DataFrame) -> list[str]:
    """Those that are named like times or, failing that, hold only dates."""
    if named := [*frame.filter(["time"])] or [*filter(_TIME_COLUMN.fullmatch, frame)]:
        return named
    others = frame.drop(columns=["edge", "node", MEMBERS], errors="ignore")
    return [str(name) for name, cells in others.items() if cells.str.match(_ISO_DATE).all()]


def _given_columns(file: File, frame: pd.DataFrame) -> list[str]:
    """`data.columns`, by name or else by position."""
    known = {str(number): name for number, name in enumerate(frame.attrs["header"], 1) if name}
    known |= {name: name for name in frame}
    given = [*map(column_name, file.settings.columns or [])]
    if missing := [name for name in given if name not in known]:
        raise UserError(f"data.columns: {file.name} has no {missing[0]!r}, only {', '.join(frame)}")
    return [*dict.fromkeys(known[name] for name in given)]


def _read_incidences(file: File, frame: pd.DataFrame, shared: pd.DataFrame) -> Listing:
    if len(nameless := frame.index[frame["edge"] == ""]):
        raise UserError(f"{file.name}, row {nameless[0]} has no edge")
    numbers, distinct = plain_ids(frame["edge"]).factorize()
    if len(distinct) == len(frame) > 1 and not file.is_piece:
        raise UserError(f"{file.name} has each edge once; if nodes are lists, data.columns=[node]")
    members = frame.filter(["node", "type"]).rename(columns={"node": "name"})
    if "split" in shared:
        require_one_split(file.name, frame["edge"], numbers, shared["split"])
    hyperedges = shared.assign(row=frame.index).iloc[first_rows(numbers)].reset_index(drop=True)
    listing = Listing("edge,node rows", hyperedges, members.assign(hyperedge=numbers))
    if file.is_piece:  # Other pieces may hold more of each edge.
        return listing.with_columns(edge=distinct)
    return listing.noting(is_revised=len(distinct) != frame["edge"].nunique())


def require_one_split(where: str, edges: pd.Series, numbers: Array, splits: pd.Series) -> None:
    """The rows' edges have these numbers, by first appearance."""
    codes = splits.factorize()[0]
    if len(torn := edges[codes != codes[first_rows(numbers)][numbers]]):
        raise UserError(f"{where}: the edge {torn.iloc[0]!r} lies in two splits")


def _read_member_columns(
    file: File, frame: pd.DataFrame, given: list[str]
) -> tuple[Listing, list[str]]:
    found, may_be_roles = member_columns(given or [*frame])
    used, is_typed = given or found, file.settings.typed
    may_be_roles |= {*found} != {*used}
    if len(used) < 2:
        raise UserError(
            f"{file.name} needs the columns edge and node, a column for each member, or one of "
            f"lists called members or named in data.columns; it has {', '.join(frame) or 'none'}"
        )
    if may_be_roles and is_typed is not False:
        require_at_most(MAX_ROLES, len(used), f"typed columns in {file.name}")
    if not given:
        file.guess("members", lambda: columns.require_members(file, frame[used], may_be_roles))
    if is_typed is None:
        is_typed = may_be_roles and file.guess(
            "typed", lambda: columns.are_typed(file, frame[used])
        )
    names, shown = frame[used].to_numpy().tolist(), ", ".join(used[:MAX_ROLES])
    names = names if is_typed else [list(filter(None, row)) for row in names]
    layout = f"a table of {'typed' if is_typed else 'untyped'} members in {shown}"
    listing = Listing.of_lists(layout, frame.index, names, used if is_typed else None)
    stems = {name.rstrip("0123456789") for name in given or frame} - {"split", "time"}
    is_revised = not is_typed and len(stems) > 1 and used != ["source", "target"]
    return listing.noting(is_revised=is_revised, columns=shown, typed=str(is_typed).lower()), used
