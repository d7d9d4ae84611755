"""Infers whether each column is a target or a feature, and of which kind."""

import re

import numpy as np

from preprocess.common.errors import UserError
from preprocess.settings import SPLIT_NAMES, DataSettings
from preprocess.sources.graphs.linking import plain_ids
from preprocess.sources.graphs.schema import Field, Schema
from preprocess.sources.graphs.sheets import ID_COLUMNS, SPLIT, Sheet
from preprocess.tables.csv_table import column_indices, columns_matching, listed, plain_name
from preprocess.tables.labels import class_remarks, infer_target, require_few_targets
from preprocess.tables.numbers import is_blank, require_unambiguous
from preprocess.tables.quantities import plain_quantities, plain_unit, read_quantities, side_of
from preprocess.tables.split_names import flag_columns

MAX_CATEGORIES, MAX_QUALIFIERS = 2**16, 64


def infer_schema(sheets: dict[str, Sheet], settings: DataSettings) -> tuple[Schema, list[str]]:
    """Also returns remarks on columns that are not used, or may be misread."""
    named = [*(settings.targets or []), *settings.inputs, *settings.categories, *settings.numbers]
    free = {}
    for key, sheet in sheets.items():
        flags = [name for name in flag_columns([*sheet.cells]) if not column_indices(name, named)]
        free[key] = [name for name in sheet.cells if name not in (*ID_COLUMNS[key], SPLIT, *flags)]
    everything = [name for names in free.values() for name in names]
    categories = _columns_named("categories", settings.categories, everything)
    numbers = _columns_named("numbers", settings.numbers, everything)
    inputs = _columns_named("inputs", settings.inputs, everything)
    if both := sorted(categories & numbers):
        raise UserError(f"{both[0]!r} is in both data.categories and data.numbers")
    level, names = _find_targets(free, settings.targets or ["label"])

    def is_category(sheet: Sheet, name: str) -> bool | None:
        for chosen, declared in [(categories, numbers), (sheet.categories, sheet.numbers)]:
            if name in chosen or name in declared:
                return name in chosen
        return None

    targets, remarks = [], []
    for name in names:
        sheet = sheets[level]
        declared, cells = is_category(sheet, name), sheet.cells[name].tolist()
        texts = cells if declared else plain_quantities(cells, sheet.texts)
        target = infer_target(texts, name, sheet.where, declared)
        targets.append(Field(name=name, kind=target.kind, values=[*target.classes]))
        remarks += class_remarks(target, cells)
    if any(target.kind == "regression" for target in targets):
        for name in sorted({*free[level]} - {*names} - categories):
            _require_no_qualifier(sheets[level], name)
    features = {key: list[Field]() for key in sheets}
    for key, sheet in sheets.items():
        for name in free[key]:
            if (key == level and name in names) or (inputs and name not in inputs):
                continue
            if field := _feature(sheet, name, is_category(sheet, name)):
                features[key].append(field)
                if field.values and (rare := {*plain_ids(sheet.cells[name])} - {"", *field.values}):
                    found = listed(sorted(rare), 3)
                    remarks.append(f"In {name!r}, these occur once, so count as blank: {found}.")
            else:
                remarks.append(f"{sheet.name}: no two rows share a {name!r}, so it is not used.")
    tables = [key for key, sheet in sheets.items() if len(sheet.cells)]
    schema = Schema(
        level=level, targets=targets, features=features, directed=settings.directed, tables=tables
    )
    return schema, remarks


def _columns_named(key: str, asked: list[str], columns: list[str]) -> set[str]:
    found = {name: _matching(name, columns) for name in asked}
    if missing := [name for name in found if not found[name]]:
        raise UserError(f"data.{key}: no table has {missing[0]!r}; they have {listed(columns)}")
    return {column for matches in found.values() for column in matches}


def _matching(name: str, columns: list[str]) -> list[str]:
    """`label` also matches the items of a vector: `label_1`, `label_2`, …"""
    item = re.compile(rf"{re.escape(name)}_\d+")
    return columns_matching(name, columns, columns) or [*filter(item.fullmatch, columns)]


def _find_targets(free: dict[str, list[str]], asked: list[str]) -> tuple[str, list[str]]:
    """`nodes.label` names the table too, unless a column is called so."""
    found: dict[str, list[str]] = {}
    for name in asked:
        table, _, column = name.partition(".")
        is_column = any(column_indices(name, names) for names in free.values())
        has_table = table in free and column and not is_column
        levels, name = ([table], column) if has_table else ([*free], name)
        matches = [(k, c) for k in levels for c in columns_matching(name, free[k], free[k])]
        matches = matches or [(k, c) for k in levels for c in _matching(name, free[k])]
        if not matches:
            others = listed([column for names in free.values() for column in names]) or "only ids"
            raise UserError(f"data.targets: no table has a column {name!r}; they have {others}")
        for level, column in matches:
            found.setdefault(level, []).append(column)
    level, *other_levels = found
    if other_levels:
        raise UserError(
            f"data.targets are in both the {level} and the {other_levels[0]}; "
            f"take them from one table, as in data.targets=[{level}.{found[level][0]}]"
        )
    return level, require_few_targets(found[level], f"the table {level}")


def _require_no_qualifier(sheet: Sheet, name: str) -> None:
    """Refuses a column of relations or of mixed units, which changes what a measurement means."""
    if len(cells := sheet.cells[name].unique().tolist()) > MAX_QUALIFIERS:
        return
    sides, units = {*map(side_of, cells)}, {plain_unit(c) for c in cells if not is_blank(c)}
    is_unit = "unit" in name.lower() and any(read_quantities([f"1 {c}"], "").unit for c in cells)
    if (None not in sides and any(sides)) or (is_unit and len(units) > 1):
        raise UserError(
            f"{sheet.name}: {name!r} holds {listed(cells, 4)}, but graph targets must be exact "
            f"and in one unit; blank or convert those labels and remove {name!r} or, if it is "
            f"not about the target, set data.categories=[{name}]"
        )


def _feature(sheet: Sheet, name: str, is_category: bool | None) -> Field | None:
    if not is_category:
        column = (field := Field(name=name, kind="number")).read(sheet)
        require_unambiguous(column, sheet.where)
        if not column.faults:
            return field
        if is_category is False or len(column.faults) <= np.isfinite(column.values).sum():
            row = min(column.faults)
            raise UserError(
                f"{sheet.where(row)}: {column.faults[row]}; fix it, or set data.categories=[{name}]"
            )
    counts = plain_ids(sheet.cells[name]).value_counts().drop("", errors="ignore")
    values = sorted(counts.index[counts > 1], key=lambda value: (len(value), value))
    splits = {SPLIT_NAMES.get(plain_name(value)) for value in values}
    if is_category is None and {"train"} < splits and None not in splits:
        raise UserError(
            f"{sheet.name}: {name!r} may be the split or a feature; call it {SPLIT!r}, or set "
            f"data.categories=[{name}], or name the other columns in data.inputs"
        )
    if len(values) > MAX_CATEGORIES:
        raise UserError(
            f"{sheet.name}: {name!r} has {len(values):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}; name the other columns in data.inputs"
        )
    return Field(name=name, kind="category", values=values) if values else None
