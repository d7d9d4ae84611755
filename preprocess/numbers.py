"""Numbers from the cells of a user's table."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from preprocess.errors import UserError
from preprocess.graphs import Array

BLANKS = {"", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"}  # in any case
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_WITH_COMMA = re.compile(r"[-+−]?[\d.]*,[\d.,]*\d([eE][-+]?\d+)?")
_AMBIGUOUS = "whose comma is ambiguous; write decimals with a point, and no thousands marks"
_LARGEST = float(np.finfo(np.float32).max)


class Column(NamedTuple):
    values: Array  # [rows] or [rows, columns]; NaN for a blank or a fault
    faults: dict[int, str]  # row -> why its cell is no number


def read_numbers(cells: Sequence[str], name: str, needed: bool = False) -> Column:
    """With `needed`, a blank is a fault too."""
    values, faults = _numbers(cells), {}
    for row in np.flatnonzero(~(np.abs(values) <= _LARGEST)).tolist():
        values[row] = math.nan
        if not is_blank(cells[row]):
            faults[row] = _fault(name, cells[row])
        elif needed:
            faults[row] = f"{name} is blank"
    return Column(values, faults)


def join_columns(columns: Sequence[Column]) -> Column:
    """A row's fault is that of its first faulty cell."""
    faults = {row: fault for column in reversed(columns) for row, fault in column.faults.items()}
    return Column(np.column_stack([column.values for column in columns]), faults)


def require_unambiguous(column: Column, where: Callable[[int], str]) -> None:
    """Such a comma casts doubt on the whole column, and not on its row alone."""
    for row, fault in column.faults.items():
        if fault.endswith(_AMBIGUOUS):
            raise UserError(f"{where(row)}: {fault}")


def finite_numbers(columns: dict[str, list[str]], where: Callable[[int], str]) -> Array:
    """[rows, columns] in fp64, of columns that are written alike. `where` names a row."""
    cells = [cell for column in columns.values() for cell in column]
    numbers = _numbers(cells).reshape(len(columns), -1).T
    if len(faults := np.argwhere(~np.isfinite(numbers))):
        row, name = faults[0, 0], [*columns][faults[0, 1]]
        raise UserError(f"{where(row)}: {_fault(name, columns[name][row])}")
    return numbers


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in BLANKS


def _numbers(cells: Sequence[str]) -> Array:
    """A comma is a decimal mark if nothing else can be meant: no number has a point, and some
    comma is not where it would group thousands."""
    with_comma = [c.strip() for c in cells if "," in c and _WITH_COMMA.fullmatch(c.strip())]
    texts: Iterable[str] = cells
    if not all(map(_THOUSANDS.fullmatch, with_comma)) and not any(
        re.search(r"\.\d", cell) for cell in cells
    ):
        texts = (cell.replace(",", ".") for cell in cells)
    return np.fromiter(map(_number, texts), float)


def _number(text: str) -> float:
    try:
        return float(text.replace("\N{MINUS SIGN}", "-").replace("_", "?"))
    except ValueError:
        return math.nan


def _fault(name: str, cell: str) -> str:
    reason = _AMBIGUOUS if _WITH_COMMA.fullmatch(cell.strip()) else "which is not a finite number"
    return f"{name} is {cell.strip()[:40]!r}, {reason}"
