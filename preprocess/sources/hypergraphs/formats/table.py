"""Tables with a header: `edge,node` rows, a column of lists, or a column for each member."""

import re
from dataclasses import replace
from itertools import chain
from typing import TypeGuard

import pandas as pd

from preprocess.common.errors import UserError
from preprocess.sources.hypergraphs.formats import columns
from preprocess.sources.hypergraphs.formats.files import File
from preprocess.sources.hypergraphs.limits import MAX_ROLES, require_at_most
from preprocess.sources.hypergraphs.listing import FEATURE, Listing
from preprocess.sources.hypergraphs.names import MEMBERS, column_name, member_columns
from preprocess.tables.cells import plain_id, vector_columns
from preprocess.tables.csv_table import MissingColumn, Table
from preprocess.tables.numbers import plain_numbers, read_numbers
from preprocess.tables.open import open_table
from preprocess.tables.split_names import flag_columns, splits_of_flags
from preprocess.tables.text import format_of

_TIME_COLUMN = re.compile(r"year|ts|datetime|created([ _]at)?|.*[ _](date|timestamp)|unix[ _]?time")
_ISO_DATE = r"\d{4}-\d\d-\d\d($|[ T]\d)"


def known_table(file: File) -> pd.DataFrame | None:
    """Parquet, or a table whose header has `node`, `members` or a name in `data.columns`."""
    given, is_parquet = file.settings.columns, format_of(file.path) in (".parquet", ".pq")
    keys = {"node", MEMBERS, *map(column_name, given if given and columns.are_names(given) else [])}

    def key_column(lines: list[list[str]]) -> list[str]:
        lines = [cells for cells in lines if not re.match(r"\s*[#%].", "".join(cells[:1]))]
        found = [cell for cell in chain(*lines) if column_name(cell) in keys or is_parquet]
        return [*filter(None, found)][:1] or [MEMBERS]

    try:
        settings = file.settings.model_copy(update={"header": None})
        with open_table(file.path, key_column, settings) as table:
            return frame_of(file, table).rename(lambda row: row - is_parquet)
    except MissingColumn:
        return None


def frame_of(file: File, table: Table) -> pd.DataFrame:
    """The index holds row numbers. Columns without a name, such as pandas's index, are dropped."""
    names, records = pd.Index(map(column_name, table.header)), [*table.rows]
    if len(twice := names[names.duplicated() & (names != "")]):
        raise UserError(f"{file.name} has two columns for {twice[0]!r}")
    rows = {row: [*map(str.strip, cells)] for row, cells in records if "".join(cells).strip()}
    frame = pd.DataFrame([*rows.values()], [*rows], names, dtype=str)
    frame.attrs |= {"header": [*names], "separator": table.delimiter}
    return frame.loc[:, names != ""]


def is_node_table(frame: pd.DataFrame | None) -> TypeGuard[pd.DataFrame]:
    return frame is not None and "node" in frame and "edge" not in frame


def read_hyperedges(file: File, frame: pd.DataFrame) -> Listing:
    # Files that were joined repeat their header.
    is_header = (frame.apply(lambda cells: cells.str.casefold()) == frame.columns).all(axis=1)
    is_skipped = is_header | frame.iloc[:, 0].str.match(r"[#%]\s|```")
    skipped, frame = frame.index[is_skipped], frame[~is_skipped]
    labels = frame.get("label", pd.Series(dtype=str)).str.lower()
    if labels.isin(["0", "1", "false", "true"]).all() and labels.isin(["0", "false"]).any():
        raise UserError(
            f"{file.name} has negatives in its column `label`; keep the true rows only, "
            "or to learn such labels, give the job graphs the tables nodes and hyperedges"
        )
    frame = frame if "time" in frame else frame.rename(columns={"date": "time"})
    if flags := flag_columns([] if "split" in frame else [*frame]):
        splits = splits_of_flags(frame[flags].to_dict("list"), lambda i: _where(file, frame, i))
        frame = frame.drop(columns=flags).assign(split=splits)
    shared, used = frame.filter(["split"]), _given_columns(file, frame)
    if times := _time_columns(frame)[:1]:
        shared = shared.assign(time=frame[times[0]])
    if not used and {"edge", "node"} <= {*frame}:
        listing, used = _read_incidences(file, frame, shared), ["edge", "node", "type"]
    else:
        if len(used := used or [*frame.filter([MEMBERS])]) == 1:
            listing = columns.read_lists(file, f"the column {used[0]}", frame[used[0]].to_dict())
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


def node_table(file: File) -> pd.DataFrame:
    if not is_node_table(frame := known_table(file)):
        raise UserError(
            f"{file.name} is not a table of nodes: it needs a column `node`, and no `edge`"
        )
    return frame


def read_nodes(file: File) -> pd.DataFrame:
    frame, features = node_table(file), {}
    for name in frame.columns.drop(["node", "type", "name"], errors="ignore"):
        cells = frame[name].tolist()
        vectors = vector_columns(cells, name, lambda index: _where(file, frame, index))
        for part, values in (vectors or {name: cells}).items():
            texts = plain_numbers(values, frame.attrs["separator"] == ";", file.settings.decimal)
            features[FEATURE + part], faults = read_numbers(texts, f"the feature {part!r}")
            for index, fault in faults.items():
                raise UserError(f"{_where(file, frame, index)}: {fault}")
    nodes = frame.filter(["node", "type", "name"]).rename(columns={"name": "alias", "node": "name"})
    return nodes.join(pd.DataFrame(features, frame.index))


def _where(file: File, frame: pd.DataFrame, index: int) -> str:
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
    numbers, distinct = frame["edge"].map(plain_id).factorize()
    if len(distinct) == len(frame) > 1:
        raise UserError(f"{file.name} has each edge once; if nodes are lists, data.columns=[node]")
    members = frame.filter(["node", "type"]).rename(columns={"node": "name"})
    if "split" in shared:
        torn = frame["edge"][shared["split"].groupby(numbers).transform("nunique") > 1]
        if len(torn):
            raise UserError(f"{file.name}: the edge {torn.iloc[0]!r} lies in two splits")
    hyperedges = shared.assign(row=frame.index).groupby(numbers).first()
    listing = Listing("edge,node rows", hyperedges, members.assign(hyperedge=numbers))
    return listing.noting(is_revised=len(distinct) != frame["edge"].nunique())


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
        columns.require_members(file, frame[used], may_be_roles)
    if is_typed is None:
        is_typed = may_be_roles and columns.are_typed(file, frame[used])
    names, shown = frame[used].to_numpy().tolist(), ", ".join(used[:MAX_ROLES])
    names = names if is_typed else [list(filter(None, row)) for row in names]
    layout = f"a table of {'typed' if is_typed else 'untyped'} members in {shown}"
    listing = Listing.of_lists(layout, frame.index, names, used if is_typed else None)
    stems = {name.rstrip("0123456789") for name in given or frame} - {"split", "time"}
    is_revised = not is_typed and len(stems) > 1 and used != ["source", "target"]
    return listing.noting(is_revised=is_revised, columns=shown, typed=str(is_typed).lower()), used
