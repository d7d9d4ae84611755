"""Ids and vectors in the cells of a user's table. Blanks and numbers are in `numbers`."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from preprocess.common.errors import UserError
from preprocess.tables.numbers import is_blank, read_numbers

_FLOAT_ID = re.compile(r"(\d+)\.0+")  # as pandas writes the ids of a column that has gaps
_QUOTED_LIST = re.compile(r'"[^" ]+"(?: "[^" ]+")*+')  # as `as_text` writes one
_BRACKETED = re.compile(r"(?s)(?:array|tensor)?[\[({]+(.*?)[\])}]+")
_VECTOR_MARK = re.compile(r'[\s,;|[({"]')
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # as NumPy 2 prints the items of a list
_NUMBERS = re.compile(r"(?i)(?:[-+\d.,;|\s]|(?<=[\d.])e|nan)++")


def plain_id(cell: str) -> str:
    """Ids are text, so `007` is not `7`, but `7.0` is. macOS and Windows store é differently."""
    whole = _FLOAT_ID.fullmatch(cell := cell.strip())
    return whole[1] if whole else unicodedata.normalize("NFC", cell)


def vector_columns(
    cells: Sequence[str], name: str, where: Callable[[int], str]
) -> dict[str, list[str]] | None:
    """Splits a column of vectors into `name_1`, `name_2`, …; None if it holds anything else.

    A vector is a Parquet list, or numbers with or without brackets. A blank is blank in each
    column. Cells that are each one number, such as `0,5`, are no vectors.
    """
    if not _VECTOR_MARK.search("".join(cells)):
        return None
    vectors: dict[int, list[str]] = {}
    for row, cell in enumerate(cells):
        if not is_blank(cell):
            if (items := _items(cell.strip())) is None:
                return None
            vectors[row] = items
    width = max(map(len, vectors.values()), default=0)
    is_bare = all(_NUMBERS.fullmatch(cells[row]) for row in vectors)
    if not width or (is_bare and (width == 1 or 2 * _bad_numbers(cells) <= len(vectors))):
        return None
    for row, items in vectors.items():
        if "..." in items:
            raise UserError(f"{where(row)}: the list {name!r} was printed with '...' for items")
        if len(items) < width:
            raise UserError(f"{where(row)}: the list {name!r} is shorter than others")
    rows = (vectors.get(row) or [""] * width for row in range(len(cells)))
    return dict(zip(vector_names(name, width), map(list, zip(*rows, strict=True)), strict=True))


def vector_names(name: str, width: int) -> list[str]:
    return [f"{name}_{index + 1}" for index in range(width)] if width > 1 else [name]


def _bad_numbers(cells: Sequence[str]) -> int:
    """Counts the cells that are no number with either decimal mark."""
    return sum(not re.fullmatch(r"[-+]?\d+,\d+", cells[r]) for r in read_numbers(cells, "").faults)


def _items(cell: str) -> list[str] | None:
    if _QUOTED_LIST.fullmatch(cell):
        return cell.replace('"', "").split(" ")
    cell = _NUMPY_SCALAR.sub(r"\1", cell)
    text = (inside[1] if (inside := _BRACKETED.fullmatch(cell)) else cell).strip()
    if not _NUMBERS.fullmatch(text):
        return None
    items = re.split(r"[,;|]?\s+|[;|]", text.rstrip(","))  # Items may have decimal commas.
    return items if len(items) > 1 else items[0].split(",")
