"""Numbers from the cells of a user's table."""

import math
import re
from collections.abc import Callable

import numpy as np

from preprocess.errors import UserError
from preprocess.graphs import Array

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def finite_numbers(columns: dict[str, list[str]], where: Callable[[int], str]) -> Array:
    """[rows, columns] in fp64. `where` names a row. A comma is a decimal mark if nothing else can
    be meant: no cell has a point, and some comma is not where it would group thousands."""
    cells = [cell for column in columns.values() for cell in column]
    has_decimal_commas = not any("." in cell for cell in cells) and any(
        "," in cell and not _THOUSANDS.fullmatch(cell.strip()) for cell in cells
    )
    texts = (cell.replace(",", ".") for cell in cells) if has_decimal_commas else cells
    numbers = np.fromiter(map(_number, texts), float).reshape(len(columns), -1).T
    if len(faults := np.argwhere(~np.isfinite(numbers))):
        row, name = faults[0, 0], [*columns][faults[0, 1]]
        cell = columns[name][row]
        fault = "whose comma is ambiguous; write decimals with a point, and no thousands marks"
        fault = fault if "," in cell else "which is not a finite number"
        raise UserError(f"{where(row)}: {name} is {cell[:40]!r}, {fault}")
    return numbers


def _number(text: str) -> float:
    try:
        return float(text.replace("\N{MINUS SIGN}", "-").replace("_", "?"))
    except ValueError:
        return math.nan
