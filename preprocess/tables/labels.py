"""A column of labels: its kind, and its cells as classes, or as measurements and bounds.

`infer_target` decides the kind once, for training. A model keeps the `Target`, and
`Target.read` reads any later column the same way. Shape letters: R rows.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from preprocess.common.errors import UserError
from preprocess.shards.columns import Array
from preprocess.tables.cells import plain_id
from preprocess.tables.csv_table import listed
from preprocess.tables.numbers import Column, is_blank, read_numbers, require_unambiguous
from preprocess.tables.quantities import read_quantities

Kind = Literal["regression", "binary", "multiclass"]
SHOWN_KINDS = {"regression": "number", "binary": "binary", "multiclass": "classes"}
MAX_TARGETS, MAX_CLASSES = 1024, 1024
MANY_CLASSES = 10  # With more, and under two rows for each, they are names and not classes.
_CLASS_OF_WORD = {
    **dict.fromkeys(["false", "no", "n", "inactive", "negative"], 0.0),
    **dict.fromkeys(["true", "yes", "y", "active", "positive"], 1.0),
}
# Among words these are how programs write a blank, while None and Na may well be classes.
_BLANK_WORDS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "null", "NULL"}
_NOT_MEASURED = re.compile(r"n\.[adt]\.?|n/[dt]|not (determined|measured|tested)|\?+")
_MAYBE_NOT_MEASURED = {"nd", "nt", "-", "–", "—"}  # among numbers, or beside yes and no
_LIKE_A_MEASUREMENT = re.compile(r"[-+<>=~ ]*\d+([.,]\d|[ ±])")  # as in `5 ± 1` and `3 rpm`

_WITH_EXPONENT = re.compile(r"\s*\d(\.\d*)?[eE]\+?0*\d\s*")  # as NumPy saves a class index
_NAME_OF_CLASSES = re.compile(r"(.* )?(labels?|class|category)( (id|idx|index|code))?")


class Target(NamedTuple):
    name: str
    kind: Kind
    classes: Sequence[str] = ()  # of a multiclass target

    def read(self, cells: Sequence[str]) -> Column:
        """[R] Numbers, 0 and 1, or indices into `classes`. A bound such as `>50` is a fault here;
        `read_quantities` reads it."""
        if self.kind == "regression":
            return read_quantities(cells, self.name).exact(cells, self.name)
        values = _binary_values(cells) if self.kind == "binary" else self._indices(cells)
        why = "no class" if self.classes else "neither of two classes, 0 and 1"
        faults = {
            row: f"{self.name} is {cells[row].strip()[:40]!r}, which is {why}"
            for row in np.flatnonzero(np.isnan(values)).tolist()
            if not is_blank(cells[row])
        }
        return Column(values, faults)

    def _indices(self, cells: Sequence[str]) -> Array:
        exact = dict.fromkeys(_BLANK_WORDS, math.nan) | {c: i for i, c in enumerate(self.classes)}
        folded = {_folded(name): index for index, name in enumerate(self.classes)}
        index_of = {c: exact.get(plain_id(c), folded.get(_folded(c), math.nan)) for c in {*cells}}
        for cell in filter(_WITH_EXPONENT.fullmatch, index_of.keys() - exact.keys()):
            index_of[cell] = exact.get(plain_id(str(float(cell))), index_of[cell])
        return np.array([index_of[cell] for cell in cells], float)


def infer_target(
    cells: Sequence[str],
    name: str,
    where: Callable[[int], str],
    is_category: bool | None = None,
) -> Target:
    """Decides a column's kind, and refuses it if there is nothing to learn. `where` names a row.

    `is_category` is True for a column in `data.categories`, and False for one in `data.numbers`.
    """
    found = read_quantities(cells, name, where if not is_category else None)
    is_number = ~np.isnan(found.values)
    words = [cells[row] for row in _unreadable(found.faults, cells)]
    is_words = len(words) > is_number.sum()
    numbers = {*found.values[is_number].tolist()}
    target = Target(name, "regression")
    if not is_category:
        require_unambiguous(Column(found.values, found.faults), where)
    is_measured = not numbers <= {*range(-1, MANY_CLASSES + 1)}
    is_measured |= 2 * len([*filter(_LIKE_A_MEASUREMENT.match, words)]) > len(words)
    may_be_classes = is_category is None and not found.unit and not found.sides.any()
    if is_category or (is_words and not is_measured and is_category is None):
        target = _target_of_classes(cells, name, bool(is_category), is_words)
    elif may_be_classes and numbers in ({0, 1}, {-1, 1}):
        target = Target(name, "binary")
    elif may_be_classes and _are_class_indices(name, sorted(numbers), int(is_number.sum())):
        target = Target(name, "multiclass", [str(int(number)) for number in sorted(numbers)])
    else:
        require_readable(Column(found.values, found.faults), cells, name, where)
    values = found.values if target.kind == "regression" else target.read(cells).values
    known = np.flatnonzero(~np.isnan(values)).tolist()
    if len(np.unique(values[known])) < 2:
        only = f"is always {cells[known[0]].strip()[:40]}" if known else "has no label"
        raise UserError(f"the target {name!r} {only}, so there is nothing to learn")
    return target


def name_words(name: str) -> list[str]:
    """The words of a column's name in lower case, without numbers: `trueLabel_2` has two."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())


def class_remarks(target: Target, cells: Sequence[str]) -> list[str]:
    """Remarks on cells of a multiclass target that may not have been meant as they are read."""
    if not target.classes:
        return []
    counts, name = Counter(map(plain_id, cells)), repr(target.name)
    sizes = Counter(map(cache(_folded), counts.elements()))
    others = sorted(counts.keys() - {"", *target.classes})
    folded = {*map(_folded, target.classes)}
    doubts = {
        f"In {name}, these count as blank": [c for c in others if is_blank(c)],
        f"In {name}, these are other spellings of a class": [
            c for c in others if _folded(c) in folded and not is_blank(c)
        ],
        f"Only one row has each such {name}": [c for c in target.classes if sizes[_folded(c)] == 1],
    }
    return [f"{what}: {listed(v, 8)}." for what, v in doubts.items() if v]


def require_few_targets(targets: list[str], where: object) -> list[str]:
    if len(targets) > MAX_TARGETS:
        raise UserError(f"{where} has {len(targets):,} targets; the limit is {MAX_TARGETS:,}")
    return [*dict.fromkeys(targets)]


def require_readable(
    column: Column, cells: Sequence[str], name: str, where: Callable[[int], str]
) -> None:
    """A few bad cells cost only themselves. If most are bad, the whole column is refused."""
    require_unambiguous(column, where)
    bad = _unreadable(column.faults, cells)
    good = int((~np.isnan(column.values)).sum())
    if len(bad) > good:
        raise UserError(
            f"{where(bad[0])}: {len(bad):,} of the {len(bad) + good:,} cells of {name!r} cannot "
            f"be read; here, {column.faults[bad[0]]}. Mend them, leave them blank, or if they are "
            f"a target's classes, set data.categories=[{name}]"
        )


def _unreadable(faults: dict[int, str], cells: Sequence[str]) -> list[int]:
    """The faulty rows, apart from those that only say that nothing was measured."""
    written = {row: cells[row].strip().lower() for row in faults if not is_blank(cells[row])}
    return [
        row
        for row, cell in written.items()
        if cell not in _MAYBE_NOT_MEASURED and not _NOT_MEASURED.fullmatch(cell)
    ]


def _target_of_classes(cells: Sequence[str], name: str, declared: bool, is_words: bool) -> Target:
    """A class is named by its commonest spelling, whatever the order of the rows."""
    counts = Counter(map(plain_id, cells))
    blanks = ({""} if declared else _BLANK_WORDS) if is_words else {*filter(is_blank, counts)}
    spellings, sizes = dict[str, str](), Counter[str]()
    for cell in sorted(counts.keys() - blanks, key=lambda cell: (-counts[cell], cell)):
        if declared or not _NOT_MEASURED.fullmatch(_folded(cell)):
            sizes[spellings.setdefault(_folded(cell), cell)] += counts[cell]
    sides = _binary_values([*sizes])
    unpaired = [cell for cell, side in zip(sizes, sides, strict=True) if np.isnan(side)]
    others = [sizes[cell] for cell in unpaired if cell.lower() not in _MAYBE_NOT_MEASURED]
    # Beside yes and no, a rare word is a bad cell, and a common one is a third class.
    least_class = 1 if declared else min(MANY_CLASSES, max(2, sizes.total() / 20))
    is_binary = max(others, default=0) < least_class and 2 * sum(others) < sizes.total()
    if {0, 1} <= {*sides} and is_binary and not (declared and len(sizes) > 2):
        return Target(name, "binary")
    classes = sorted(sizes, key=lambda cell: (len(cell), cell))
    if len(sizes) > MAX_CLASSES or 2 * len(sizes) > max(sizes.total(), 2 * MANY_CLASSES):
        raise UserError(
            f"the target {name!r} has {len(sizes):,} classes in {sizes.total():,} rows, such as "
            f"{listed(classes, 3)}; write plain numbers, or up to {MAX_CLASSES:,} "
            "classes that several rows share"
        )
    return Target(name, "multiclass", classes)


def _binary_values(cells: Sequence[str]) -> Array:
    numbers = read_numbers(cells, "").values
    words = np.array([_CLASS_OF_WORD.get(cell.strip().lower(), math.nan) for cell in cells])
    return np.where(np.isin(numbers, [-1, 0, 1]), numbers.clip(0), words)


def _are_class_indices(name: str, numbers: list[float], rows: int) -> bool:
    """Whether the distinct `numbers`, in ascending order, stand for classes. Raises if they may as
    well be counts. Every task decides by this rule."""
    if not 2 <= len(numbers) <= MAX_CLASSES or any(number % 1 for number in numbers):
        return False
    lowest, highest = numbers[0], numbers[-1]
    is_named = bool(_NAME_OF_CLASSES.fullmatch(" ".join(name_words(name))))
    has_gaps = lowest in (-1, 0, 1) and highest < 2 * len(numbers)
    may_be_codes = is_named and (has_gaps or len(numbers) <= MANY_CLASSES)
    # One larger number may be a total, or a code for no label such as 99.
    if not (may_be_codes or _are_like_indices(numbers) or _are_like_indices(numbers[:-1])):
        return False
    if 2 * len(numbers) > max(rows, 2 * MANY_CLASSES * is_named):  # Few rows share a value.
        return False
    if is_named and lowest >= 0 and _are_like_indices(numbers):
        return True
    raise UserError(
        f"the target {name!r} holds whole numbers from {int(lowest)} to {int(highest)}, which may "
        f"be classes or amounts; set data.categories=[{name}] or data.numbers=[{name}]"
        + ", and if -1 means no label, leave those cells blank"
        * (lowest < 0)
    )


def _are_like_indices(numbers: list[float]) -> bool:
    """They count up from -1, 0 or 1, and only small ones may have gaps."""
    has_gaps = numbers[-1] - numbers[0] >= len(numbers)
    are_small = numbers[0] >= 0 and numbers[-1] <= MANY_CLASSES
    return len(numbers) > 1 and numbers[0] in (-1, 0, 1) and (are_small or not has_gaps)


def _folded(cell: str) -> str:
    return " ".join(plain_id(cell).casefold().split())
