"""What each column of the tables is, a feature or a target, and its cells as numbers.

Shape letters: R rows of one table.
"""

import math
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from preprocess.errors import UserError
from preprocess.graph_tables.linking import plain_ids
from preprocess.graph_tables.sheets import ID_COLUMNS, SPLIT, Sheet
from preprocess.labels import Kind, kind_of, read_labels, require_few_targets, require_readable
from preprocess.numbers import BLANKS, Column, plain_numbers, read_numbers, require_unambiguous
from preprocess.settings import DataSettings
from preprocess.tables import columns_matching, listed, places_of

MAX_CLASSES, MAX_GUESSED_CLASSES, MAX_CATEGORIES = 1024, 100, 2**16


class Field(BaseModel):
    name: str
    kind: Kind | Literal["multiclass", "number", "category"]
    values: list[str] = []  # its classes or categories

    def is_in(self, sheet: Sheet) -> bool:
        return len(places_of(self.name, [*sheet.cells])) == 1

    def read(self, sheet: Sheet) -> Column:
        """[R] numbers, or places in `values`. A feature's count from 1, and 0 is any other."""
        if not self.is_in(sheet):
            if len(sheet.cells):
                raise UserError(f"{sheet.name} has no column {self.name!r}, which the model reads")
            return Column(np.zeros(0), {})
        cells = sheet.cells.iloc[:, places_of(self.name, [*sheet.cells])[0]]
        if self.kind in ("number", "regression", "binary"):
            texts = plain_numbers(cells.tolist(), sheet.expects_commas)
            return read_labels(
                texts, self.name, "binary" if self.kind == "binary" else "regression"
            )
        names = plain_ids(cells)
        found = pd.Index(self.values, dtype=str).get_indexer(names)
        if self.kind == "category":
            return Column(found + 1, {})
        odd = np.flatnonzero((found < 0) & ~_is_blank(names)).tolist()
        faults = {row: f"{self.name} is {names.iloc[row][:40]!r}, which is no class" for row in odd}
        return Column(np.where(found < 0, math.nan, found), faults)


class Schema(BaseModel):
    """How tables become shard rows. A model keeps it, to read other tables alike."""

    level: str  # the table that holds the targets
    targets: list[Field]
    features: dict[str, list[Field]]  # of each table
    directed: bool

    def of_kind(self, level: str, kind: str) -> list[Field]:
        return [field for field in self.features[level] if field.kind == kind]

    def remarks(self) -> Iterator[str]:
        for target in self.targets:
            classes = f"one of {len(target.values) or 2} classes"
            kind = "a measurement" if target.kind == "regression" else classes
            yield f"The target {target.name!r} of the {self.level} is {kind}."
        for level in self.features:
            for kind, plural in [("number", "numbers"), ("category", "categories")]:
                if names := [field.name for field in self.of_kind(level, kind)]:
                    yield f"The {level}' {plural}: {listed(names, 8)}."


def infer_schema(sheets: dict[str, Sheet], settings: DataSettings) -> tuple[Schema, list[str]]:
    """Also gives remarks on the columns that are not used."""
    free = {
        level: [name for name in sheet.cells if name not in (*ID_COLUMNS[level], SPLIT)]
        for level, sheet in sheets.items()
    }
    everything = [name for names in free.values() for name in names]
    categories, numbers, inputs = (
        _named(key, getattr(settings, key), everything)
        for key in ("categories", "numbers", "inputs")
    )
    if both := sorted(categories & numbers):
        raise UserError(f"{both[0]!r} is in both data.categories and data.numbers")
    level, names = _find_targets(free, settings.targets or ["label"])

    def is_category(sheet: Sheet, name: str) -> bool | None:
        for chosen, declared in [(categories, numbers), (sheet.categories, sheet.numbers)]:
            if name in chosen or name in declared:
                return name in chosen
        return None

    targets = [_target(sheets[level], name, is_category(sheets[level], name)) for name in names]
    features, remarks = {key: list[Field]() for key in sheets}, []
    for key, sheet in sheets.items():
        for name in free[key]:
            if (key == level and name in names) or (inputs and name not in inputs):
                continue
            if field := _feature(sheet, name, is_category(sheet, name)):
                features[key].append(field)
            else:
                remarks.append(f"{sheet.name}: no two rows share a {name!r}, so it is not used.")
    return Schema(
        level=level, targets=targets, features=features, directed=settings.directed
    ), remarks


def _named(key: str, asked: list[str], columns: list[str]) -> set[str]:
    found = {name: columns_matching(name, columns, columns) for name in asked}
    if missing := [name for name in found if not found[name]]:
        raise UserError(f"data.{key}: no table has {missing[0]!r}; they have {listed(columns)}")
    return {column for matches in found.values() for column in matches}


def _find_targets(free: dict[str, list[str]], asked: list[str]) -> tuple[str, list[str]]:
    """`nodes.label` tells a column from its namesakes, and `label` also stands for `label_1`, …"""
    found: dict[str, list[str]] = {}
    for name in asked:
        table, _, column = name.partition(".")
        levels, name = ([table], column) if table in free and column else ([*free], name)
        held = [(k, c) for k in levels for c in columns_matching(name, free[k], free[k])]
        numbered = re.compile(rf"{re.escape(name)}_\d+")
        held = held or [(k, c) for k in levels for c in free[k] if numbered.fullmatch(c)]
        if not held:
            others = listed([column for names in free.values() for column in names]) or "only ids"
            raise UserError(f"data.targets: no table has a column {name!r}; they have {others}")
        for level, column in held:
            found.setdefault(level, []).append(column)
    level, *other_levels = found
    if other_levels:
        raise UserError(
            f"data.targets are in both the {level} and the {other_levels[0]}; "
            f"take them from one table, as in data.targets=[{level}.{found[level][0]}]"
        )
    return level, require_few_targets(found[level], f"the table {level}")


def _target(sheet: Sheet, name: str, is_category: bool | None) -> Field:
    cells, values = sheet.cells[name].tolist(), _counted(sheet, name).index.tolist()
    if len(values) < 2:
        found = f"is always {values[0][:40]!r}" if values else "has no label"
        raise UserError(f"the target {name!r} {found}, so there is nothing to learn")
    kind = "regression" if is_category is False else kind_of(cells)
    field = Field(name=name, kind=kind)
    column = field.read(sheet)
    if kind == "binary" and (len(values) == 2 or 20 * len(column.faults) < len(cells)):
        return field
    if is_category is None:
        require_unambiguous(column, sheet.where)
        is_category = kind == "binary" or _is_words(column) or _counts_classes(values)
    if not is_category:
        require_readable(column, cells, name, sheet.where)
        return field
    if len(values) > MAX_CLASSES:
        raise UserError(
            f"the target {name!r} has {len(values):,} classes; the limit is {MAX_CLASSES:,}"
        )
    return Field(name=name, kind="multiclass", values=values)


def _feature(sheet: Sheet, name: str, is_category: bool | None) -> Field | None:
    if not is_category:
        column = (field := Field(name=name, kind="number")).read(sheet)
        require_unambiguous(column, sheet.where)
        if not column.faults:
            return field
        if is_category is False or not _is_words(column):
            row = min(column.faults)
            raise UserError(
                f"{sheet.where(row)}: {column.faults[row]}; "
                f"mend it, or set data.categories=[{name}]"
            )
    counts = _counted(sheet, name)
    if len(values := counts.index[counts > 1].tolist()) > MAX_CATEGORIES:
        raise UserError(
            f"{sheet.name}: {name!r} has {len(values):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}; name the other columns in data.inputs"
        )
    return Field(name=name, kind="category", values=values) if values else None


def _is_blank(cells: pd.Series) -> np.ndarray:
    return cells.str.lower().isin(BLANKS).to_numpy()


def _counted(sheet: Sheet, name: str) -> pd.Series:
    """How often each value comes, in an order that does not depend on the rows'."""
    cells = plain_ids(sheet.cells[name])
    counts = cells[~_is_blank(cells)].value_counts()
    return counts[sorted(counts.index, key=lambda value: (len(value), value))]


def _is_words(column: Column) -> bool:
    return len(column.faults) > np.isfinite(column.values).sum()


def _counts_classes(values: list[str]) -> bool:
    """Whether they are 0, 1, 2, … or 1, 2, 3, … with no gap."""
    numbers = read_numbers(values, "").values
    runs = (np.arange(len(values)) + start for start in (0, 1))
    return len(values) <= MAX_GUESSED_CLASSES and any((np.sort(numbers) == r).all() for r in runs)
