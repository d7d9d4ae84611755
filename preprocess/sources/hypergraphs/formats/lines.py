"""Text with one hyperedge a line, which may have a header and columns that hold no member."""

import re
from collections.abc import Iterable
from itertools import chain, islice, permutations
from statistics import mode

from preprocess.common.errors import UserError
from preprocess.sources.hypergraphs import names
from preprocess.sources.hypergraphs.formats import columns, table
from preprocess.sources.hypergraphs.formats.files import HEADER_LINES, File
from preprocess.sources.hypergraphs.listing import Listing
from preprocess.tables.csv_table import DELIMITERS, MAX_TITLE_LINES, Record, read_records, read_rows

_COMMENT = re.compile(r"(?m)^[^\S\n]*(?:[#%]|```).*")
# A comment after the members, or the attributes that NetworkX writes.
_ASIDE = re.compile(r"""\s#\s.*|(?<=[\s,;|])("?)\{(?:['"][^{}:]*:[^{}]*)?\}\1""")
_COLUMN_BREAK = re.compile(r"\t|,(?! )")
_COUNT = re.compile(r"\d{1,11}")
_NUMBER = re.compile(r"[-+]?[\d.]+")


class NoHyperedge(UserError):
    """The lines are all blank or comments."""


def read_lines(file: File) -> Listing:
    text, comments = _COMMENT.subn("", "\n".join(file.lines))
    lines = [_ASIDE.sub("", n) if "#" in n or "{" in n else n for n in text.split("\n")]
    given = file.settings.separator or file.settings.member_separator
    mark = given or file.guess("mark", lambda: names.list_separator(lines, file.name))
    filled = [*filter(str.strip, lines)]

    def is_wide() -> bool:
        return bool(filled) and mark not in filled[0] and all(map(_COLUMN_BREAK.search, filled))

    if given and not file.settings.separator and file.guess("is wide", is_wide):
        raise UserError(
            f"{file.name} may be a table or one hyperedge a line; name its column of lists in "
            "data.columns, or set data.separator in place of data.member_separator"
        )
    are_lists = not given and file.guess(
        "lists", lambda: all(map(names.BRACKETED.fullmatch, filled))
    )
    if are_lists or len(mark) > 1:
        found: Iterable[Record] = enumerate((names.split_members(n, mark) for n in lines), start=1)
    else:
        found = read_records(file.name, (f"{line}\n" for line in lines), mark)
    remarks = [f"{comments:,} line(s) of {file.name} begin with #, % or ```, and are comments."]
    has_two_marks = mark != " " and sum(each in file.text for each in DELIMITERS) > 1
    has_new_comments = comments and re.search(r"(?m)^[ \t]*[%`]", file.text)
    return read_cells(file, found, mark).noting(
        *remarks * bool(comments),
        is_revised=has_two_marks or has_new_comments or columns.NEW_LIST.search(file.text),
        **{} if given else {"separator": repr(mark)},
    )


def read_cells(file: File, records: Iterable[Record], separator: str = "") -> Listing:
    """Reads the lines of a text or the rows of a worksheet."""
    lines = {n: tuple(map(str.strip, cells)) for n, cells in records if "".join(cells).strip()}
    if not lines:
        raise NoHyperedge(f"{file.name} holds no hyperedge")
    header, is_revised = file.guess("header", lambda: _find_header(file, lines, separator))
    file.guesses[HEADER_LINES] = header or 0
    if header is None and file.partition:
        raise UserError(f"{file.name} needs a header, since its folders' names add columns to it")
    if header is None:
        return columns.read_unnamed(file, lines).noting(is_revised=is_revised, header="none")
    found = read_rows(file.path, ((n, [*cells]) for n, cells in lines.items() if n >= header), [])
    listing = table.read_hyperedges(file, table.frame_of(file, found))
    return listing.noting(is_revised=is_revised, header=f"line {header}")


def _find_header(
    file: File, lines: dict[int, columns.Cells], separator: str
) -> tuple[int | None, bool]:
    """The header's line, and `is_revised`. A header is as wide as most lines, and made of usual
    names of columns, or of words above numbers."""
    settings, first = file.settings, [*islice(lines, MAX_TITLE_LINES + 1)]
    usual = mode(map(len, islice(lines.values(), 200)))
    wide = [n for n in first if sum(map(bool, lines[n])) > 1] or first[:1]
    line = next((n for n in wide if len(lines[n]) >= usual), wide[0])
    if settings.header is False:
        return None, False
    if settings.header or settings.format == "table" or columns.are_names(settings.columns):
        return line, False
    if _gives_sizes(*lines.values()):
        raise UserError(
            f"{file.name}, line {first[0]} may be a hyperedge, or count the lines and nodes; set "
            "data.header=false to keep it, begin it with # to skip it, or set data.format=hmetis"
        )
    header, words = lines[line], [*filter(None, lines[line])]
    body = [cells for n, cells in lines.items() if n > line and cells != header]
    doubt = UserError(
        f"{file.name}, line {line} may be a header or a hyperedge: {' '.join(words)[:60]!r}; "
        "set data.header=true or false, or begin a title with #"
    )
    if words == [*map(str, range(len(words)))]:  # as pandas names columns
        if not header[0]:
            return line, False
        if settings.columns or any(not name or "." in name for name in chain.from_iterable(body)):
            raise doubt
    if len(words) < 2 or any(map(_NUMBER.fullmatch, words)):
        return None, False
    nodes = {*chain.from_iterable(body)}
    known = names.usual_names(words, nodes)
    if not nodes.isdisjoint(words):
        if known == len(words):
            raise doubt
        return None, False
    fitting = [cells for cells in body if len(cells) == len(header)]
    is_table = 2 * len(fitting) > len(body)
    below = [{cells[index] for cells in fitting} - {""} for index in range(len(header))]
    if known == len(words) and not body:
        return line, True
    if is_table and (known or any(all(map(_NUMBER.fullmatch, c)) for c in below if c)):
        return line, False
    if nodes and (known == len(words) or all(map(_NUMBER.fullmatch, filter(None, nodes)))):
        raise doubt
    # Names between spaces seldom have a header, and a table's columns seldom share their values.
    is_once = [*lines.values()].count(header) == 1
    if is_table and is_once and (separator != " " or below[0].isdisjoint(below[1])):
        raise doubt
    return None, is_table


def _gives_sizes(first: columns.Cells, *body: columns.Cells) -> bool:
    """Whether the first line counts the other lines and their nodes, as many solvers write it."""
    if len(first) not in (2, 3) or len(body) < 8 or not all(map(_COUNT.fullmatch, first)):
        return False
    sizes, seconds = [*map(int, first)], {cells[1] for cells in body if cells[1:]}
    counts = [(sum(sizes[:2]), sizes[1]), *permutations(sizes, 2)]
    return any(
        lines == len(body) and all(_COUNT.fullmatch(n) and int(n) <= nodes for n in seconds)
        for lines, nodes in counts
    )
