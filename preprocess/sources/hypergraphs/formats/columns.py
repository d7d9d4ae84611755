"""Tells the columns that hold members from weights, times and ids, and finds if they are typed."""

import re
from collections.abc import Collection
from itertools import chain, combinations, groupby

import numpy as np
import pandas as pd

from preprocess.common.errors import UserError
from preprocess.sources.hypergraphs.formats.files import File
from preprocess.sources.hypergraphs.listing import Listing
from preprocess.sources.hypergraphs.names import MEASURE, ROLE, list_separator, split_column
from preprocess.tables.split_names import split_in_name

Cells = tuple[str, ...]  # The garbage collector does not walk tuples of text, as it does lists.
NEW_LIST = re.compile(r"""(?m)[{\\]|^[\[(](?=.*,)[^'"\n]*\w \w""")  # as 0.1.0 did not read lists
ENOUGH_ROWS = 10  # to judge a column by how its values recur
_SAMPLE_ROWS = 20_000
_POSITIONS = re.compile(r"([1-9]\d{0,5})(\.\.(-?[1-9]\d{0,5})?)?")
_NO_ID = re.compile(r"[-+]|[-+]?\d*[.,]?\d+([eE][-+]?\d+)?|\d+([-/.]\d+){2}.*|\d+:\d\d.*|")
_UNIX_TIME = re.compile(r"1\d{9}(\d{3})?|[89]\d{8}")
_DATE = re.compile(r"\d{4}([-/.]\d\d?){2}|(\d\d?[-/.]){2}\d{4}")
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*")


def are_names(columns: list[str] | None) -> bool:
    return not all(map(_POSITIONS.fullmatch, columns or []))


def read_lists(file: File, column: str, cells: pd.Series) -> Listing:
    """A column with a list of members in each cell, by row."""
    mark = file.settings.member_separator or file.guess(
        "member separator", lambda: list_separator(cells.tolist(), f"{file.name}, {column}")
    )
    sizes, names = split_column(cells, mark)
    rows = cells.index.to_numpy(np.int64)
    listing = Listing.of_runs(f"lists of members in {column}", rows, sizes, names, None)
    if file.is_piece:
        return listing.noting(member_separator=repr(mark))
    then = (sizes, names) if mark == " " else split_column(cells, " ")
    is_recut = (sizes != then[0]).any() or not names.equals(then[1])
    is_revised = is_recut or any(map(NEW_LIST.search, cells.tolist()))
    return listing.noting(is_revised=is_revised, member_separator=repr(mark))


def read_unnamed(file: File, lines: dict[int, Cells]) -> Listing:
    """Lines without a header. `data.columns` counts their cells from 1, as in `1` or `2..-2`."""
    given, rows = file.settings.columns, [*lines.values()]
    if are_names(given):
        raise UserError(f"{file.name} has no header, so count data.columns from 1, as in [1,2]")
    if given:
        parts = [*map(_slice, given)]
        rows = [tuple(cell for part in parts for cell in cells[part]) for cells in rows]
        if not file.guess("has the columns", lambda: any(rows)):
            raise UserError(f"data.columns: no line of {file.name} has a cell {given[0]}")
        if len(given) == 1 and given[0].isdecimal():
            cells = pd.Series([*map("".join, rows)], [*lines], dtype=str)
            return read_lists(file, f"column {given[0]}", cells)
    is_typed = file.settings.typed
    rows = rows if is_typed else [tuple(filter(None, cells)) for cells in rows]
    unused = 0 if given else file.guess("measures", lambda: _count_measures(file, rows))
    rows = [cells[:-unused] for cells in rows] if unused else rows
    if is_typed:
        width = max(file.guess("roles", lambda: max(map(len, rows))), *map(len, rows))
        roles = [f"member{number + 1}" for number in range(width)]
        rows = [cells + ("",) * (width - len(cells)) for cells in rows]
        return _timed(file, Listing.of_lists(f"typed tuples of {width}", lines, rows, roles), lines)
    guess = f"all but the last {unused}, as weights or times" if unused else "all"
    listing = _timed(file, Listing.of_lists("one hyperedge a line", lines, rows), lines)
    return listing.noting(is_revised=unused or given, columns=guess)


def _count_measures(file: File, rows: list[Cells]) -> int:
    """How many of each line's last cells are no members."""
    is_typed, unused = file.settings.typed, 0
    while not is_typed and _ends_in_measure(rows):
        rows, unused = [cells[:-1] for cells in rows], unused + 1
    if doubt := _doubt(rows, bool(is_typed)):
        raise UserError(
            f"{file.name}: {doubt}; say which cells are members, as in data.columns=[1,2], [1..] "
            "for all, [2..] or [1..-2] for all but the first or last, or set data.format, as to gmt"
        )
    return unused


def _timed(file: File, listing: Listing, lines: dict[int, Cells]) -> Listing:
    """The lines' last cells are their times, if they are dates or Unix times and no members."""
    last = [cells[-1] if cells else "" for cells in lines.values()]

    def are_times() -> bool:
        look_so = all(_UNIX_TIME.fullmatch(cell) or _DATE.match(cell) for cell in last)
        return look_so and not listing.members["name"].isin(last).any()

    return listing.with_columns(time=last) if file.guess("ends in times", are_times) else listing


def require_members(file: File, members: pd.DataFrame, may_be_roles: bool) -> None:
    """Refuses named columns of which one may hold something other than one member a cell."""
    for name, cells in members.items():
        values = {*cells.tolist()} - {""}
        if values and all(len(value) < 11 and split_in_name(value) for value in values):
            raise UserError(f"{file.name}: the column {name!r} holds splits; call it `split`")
        lists = r'[;|]|^[\[({].*[\])}]$|,.*,|" "' if may_be_roles else r";|^\[.*,.*\]$"
        if 3 * cells.str.contains(lists).sum() > len(cells):
            cause = "a list of members"
        elif may_be_roles and (MEASURE.fullmatch(str(name)) or _is_measure(values)):
            cause = "a weight or a time"
        elif may_be_roles and len(values) == len(cells) >= ENOUGH_ROWS:
            cause = "the hyperedge's own name"
        else:
            continue
        raise UserError(
            f"{file.name}: the column {name!r} may hold a member or {cause}; name the columns "
            f"of members, or the one column of lists, in data.columns: {', '.join(members)}"
        )


def are_typed(file: File, members: pd.DataFrame) -> bool:
    """Whether each column has its own nodes, where the columns' names leave that open."""
    values = {name: {*cells} - {""} for name, cells in members.items()}
    pairs, size = [*combinations(values, 2)], {name: len(values[name]) for name in values}
    shared = [(a, b) for a, b in pairs if 4 * len(values[a] & values[b]) > min(size[a], size[b])]
    roles = {name: role and role[1] for name in values for role in [ROLE.fullmatch(str(name))]}
    if all(roles[a] and roles[b] and roles[a] != roles[b] for a, b in shared):
        return True
    edges = {*map(tuple, members.to_numpy().tolist())}
    is_symmetric = len(pairs) == 1 and all(a != b and (b, a) in edges for a, b in edges)
    are_words = not any(re.fullmatch(r"[\d.]+", value) for value in chain(*values.values()))
    if is_symmetric or (are_words and shared == pairs):
        return False
    raise UserError(
        f"{file.name}: the columns {' and '.join(map(repr, shared[0]))} share values; set "
        "data.typed=false if a value is the same node in every column, or data.typed=true if each "
        "column has its own nodes. data.columns leaves out a column that holds no member"
    )


def _slice(positions: str) -> slice:
    first, dots, last = positions.partition("..")
    end = int(last or -1) if dots else int(first)
    return slice(int(first) - 1, end if end > 0 else end + 1 or None)


def _is_measure(values: Collection[str]) -> bool:
    """Whether these are numbers, signs or dates, and not all integers."""
    are_ids = all(re.fullmatch(r"\d*(\.0+)?", value) for value in values)
    return not are_ids and all(map(_NO_ID.fullmatch, values))


def _has_third_cells(rows: list[Cells]) -> bool:
    return min(map(len, rows)) > 1 and 10 * sum(len(cells) > 2 for cells in rows) >= 9 * len(rows)


def _ends_in_measure(rows: list[Cells]) -> bool:
    """Whether each line ends in a number, sign or date that is not spelt as its names are."""
    if not _has_third_cells(rows) or not all(_NO_ID.fullmatch(cells[-1]) for cells in rows):
        return False
    names, last = {name for cells in rows for name in cells[:2]}, {cells[-1] for cells in rows}
    are_ids = all(name.isdecimal() or not _NO_ID.fullmatch(name) for name in names)
    are_numbers = _is_measure(last) or all("." in value for value in last)
    are_times = all(map(_UNIX_TIME.fullmatch, last)) and max(map(len, names)) < 8
    return are_ids and (are_numbers or are_times or not any(map(str.isdecimal, names)))


def _doubt(rows: list[Cells], is_typed: bool) -> str | None:
    """Why some cell of each line may be no member."""
    fractions = {*filter(_FRACTION.fullmatch, {*chain.from_iterable(rows)})}
    if fractions and not all(any(r[i] in fractions for r in rows if r[1:]) for i in (0, 1)):
        return f"{min(fractions)!r} may be a member or a weight"
    if is_typed or len(rows) < ENOUGH_ROWS:
        return None
    if _begins_with_name(rows):
        return "the first cell of a line may be a member or the hyperedge's own name"
    long = [cells for cells in rows if len(cells) > 2] if _has_third_cells(rows) else []
    for place, index in {"last": -1, "first": 0, "second": 1}.items():
        if long and _differs(long[:: 1 + len(long) // _SAMPLE_ROWS], index):
            return f"the {place} cell of a line may be a member, or a weight, time or label"
    return None


def _begins_with_name(rows: list[Cells]) -> bool:
    """Whether the first cells count the lines, or alone never recur."""
    first = [cells[0] for cells in rows]
    if len({*first}) < len(rows):
        return False
    rest = [name for cells in rows for name in cells[1:]]
    if len(rest) <= len(rows):  # The second cell may be a list.
        rest = " ".join(rest).replace(",", " ").split()
    counts = any(first == [*map(str, range(n, len(rows) + n))] for n in (0, 1))
    recurs = 4 * len({*rest}) <= 3 * len(rest) or any(", " in name for name in rest)
    return (counts and _has_third_cells(rows)) or (recurs and {*first}.isdisjoint(rest))


def _differs(rows: list[Cells], index: int) -> bool:
    """Whether the cells at this index are distributed unlike the cells next to them."""
    beside, others = (-2, slice(-2)) if index < 0 else (1 - index, slice(2, None))
    own, near = [cells[index] for cells in rows], [cells[beside] for cells in rows]
    far = {name for cells in rows for name in cells[others]}
    is_longer = own[0].isdecimal() and min(map(len, own)) > max(map(len, {*near, *far}))
    if is_longer or (index == 0 and len([*groupby(own)]) == len({*own})):
        return is_longer  # A sorted file begins its lines with a few small ids.
    known, known_near = sum(map({*far, *near}.__contains__, own)), sum(n in far for n in near)
    is_few = 2 * len({*own}) <= len({*near}) and (index < 0 or len({*own}) <= 10)
    is_foreign = 2 * known < known_near and 3 * known_near > len(rows)
    repeats, repeats_near = (any(cells[i] in cells[:i] for cells in rows) for i in (-1, -2))
    is_repeated = repeats and not repeats_near and len({*map(len, rows)}) == 1
    return is_few or is_foreign or is_repeated or (known == 0 and known_near > 4)
