"""Text without a column that we know: one hyperedge a line, or a header and a column a member."""

import csv
import re
from collections import Counter
from itertools import chain, islice

from preprocess.errors import UserError
from preprocess.sources.hypergraph.files import File
from preprocess.sources.hypergraph.listing import Listing
from preprocess.tables import DELIMITERS, MAX_TITLE_LINES, Record, numbered_records

_SAMPLE_LINES = 200
_SEVERAL_IDS = re.compile(r"\d+(?:[\s,;|]+\d+)+")


def read_records(file: File) -> list[Record]:
    """Each line that holds anything, with its cells. A line that begins with # is a comment."""
    lines = ["" if line.lstrip().startswith("#") else line for line in file.lines()]
    sample = list(
        islice((line for line in lines if re.search(r"\S[\s,;|]+\S", line)), _SAMPLE_LINES)
    )
    uses = Counter({d: sum(d in line.strip() for line in sample) for d in DELIMITERS})
    delimiter, count = uses.most_common(1)[0]
    if 2 * count < len(sample) or not count:
        delimiter, lines = " ", [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records = ((n, [*map(str.strip, cells)]) for n, cells in numbered_records(file.name, reader))
    return [record for record in records if any(record[1])]


def find_header(file: File, records: list[Record], is_table: bool) -> int | None:
    """A header is made of words that no other line repeats, and is as wide as most lines."""
    first = records[: MAX_TITLE_LINES + 1]
    usual = Counter(len(cells) for _, cells in records[:_SAMPLE_LINES]).most_common(1)
    wide = [place for place, (_, cells) in enumerate(first) if sum(map(bool, cells)) > 1]
    fitting = [place for place in wide if len(first[place][1]) >= usual[0][0]]
    place = next(iter(fitting or wide), None)
    if place is None or is_table:
        return place
    (line, header), body = records[place], [cells for _, cells in records[place + 1 :]]
    words = set(filter(None, header))
    if any(map(_is_number, words)) or not words.isdisjoint(chain.from_iterable(body)):
        return None
    if 2 * sum(len(cells) == len(header) for cells in body) > len(body):
        return place
    if body and all(map(_is_number, filter(None, chain.from_iterable(body[:_SAMPLE_LINES])))):
        raise UserError(
            f"{file.name}, line {line} has words above lines of numbers that differ in length; "
            "begin a title or header with #"
        )
    return None


def read_lines(file: File, records: list[Record]) -> Listing:
    names = [list(filter(None, cells)) for _, cells in records]
    for (line, _), members in zip(records, names, strict=True):
        if mixed := next(filter(_SEVERAL_IDS.fullmatch, members), None):
            raise UserError(
                f"{file.name}, line {line}: {mixed[:40]!r} has another separator than most lines"
            )
    return Listing.of_lists("one hyperedge a line", (line for line, _ in records), names)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.]+", cell) is not None
