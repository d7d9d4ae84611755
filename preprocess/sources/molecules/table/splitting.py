"""Assigns a table's rows to the splits, so that no molecule lies in two, in any of its forms."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array
from preprocess.sources import MapPieces
from preprocess.sources.molecules.huckel import components
from preprocess.sources.molecules.table.identities import identify
from preprocess.sources.molecules.table.measurements import Measurements
from preprocess.splits import assign_groups


@dataclass(frozen=True)
class Splits:
    rows: dict[str, Array]  # split -> its rows
    faults: dict[int, str]  # of every other row
    conflicts: list[dict[str, Any]]  # repeats whose labels disagree
    method: str
    shared_parents: list[int]  # rows that a given split holds out, with a form in training


def assign_splits(
    data: Measurements, settings: DataSettings, classes: Array, map_pieces: MapPieces
) -> Splits:
    """`classes` [rows, any] has the labels by which a split is stratified."""
    cells, faults = data.cells, dict(data.faults)
    molecules, groups, parents = {}, {}, {}
    for row, found in enumerate(identify(cells.smiles, settings.split == "scaffold", map_pieces)):
        if isinstance(found, str):
            faults[row] = found
        else:
            molecules[row], groups[row], parents[row] = found
    is_given = cells.gives_splits
    rows_by_split, faults = assign_groups(
        cells.splits if is_given else None,
        groups,
        faults,
        settings,
        lambda first, split: f"the same molecule is in {split}, at {cells.where(first)}",
        count := len(cells.lines),
        classes,
        _joined_by_parent(groups, parents),
    )
    if not (len(rows_by_split["train"]) and len(rows_by_split["valid"])):
        kind = "scaffolds" if settings.split == "scaffold" else "molecules"
        cause = f"; {cells.where(min(faults))} is rejected: {faults[min(faults)]}" if faults else ""
        raise UserError(
            f"{count - len(faults)} of {count} rows can be used, and they have too "
            f"few different {kind} for training and validation{cause}"
        )
    method = "by scaffold" if settings.split == "scaffold" else "at random"
    usable = {row: name for row, name in molecules.items() if row not in faults}
    conflicts = _conflicts(data, usable)
    method, shared = "as given" if is_given else method, _shared_parents(rows_by_split, parents)
    return Splits(rows_by_split, faults, conflicts, method, shared)


def _joined_by_parent(groups: dict[int, str], parents: dict[int, str]) -> dict[int, str]:
    """Joins the groups that share a parent structure, under the first of their sorted names."""
    names = sorted({*groups.values()})
    index_of, first_with = {name: index for index, name in enumerate(names)}, dict[str, int]()
    links = [
        (index_of[group], first_with.setdefault(parents[row], index_of[group]))
        for row, group in groups.items()
    ]
    roots = components(len(names), np.array(links, int))
    return {row: names[roots[index_of[group]]] for row, group in groups.items()}


def _shared_parents(rows_by_split: dict[str, Array], parents: dict[int, str]) -> list[int]:
    """The held-out rows whose parent structure is in training too."""
    train, *held_out = (rows.tolist() for rows in rows_by_split.values())
    trained = {parents[row] for row in train}
    return sorted(row for rows in held_out for row in rows if parents[row] in trained)


def _conflicts(data: Measurements, molecules: dict[int, str]) -> list[dict[str, Any]]:
    """Repeats are rows with the same molecule and the same inputs."""
    repeats = defaultdict(list)
    for row, molecule in molecules.items():
        repeats[molecule, data.inputs[row].tobytes()].append(row)
    return [
        {
            "smiles": data.cells.smiles[rows[0]],
            "rows": [data.cells.lines[row] for row in rows],
            "files": [*dict.fromkeys(data.cells.files[row] for row in rows)],
            "targets": [data.cells.targets[target] for target in np.flatnonzero(differs)],
        }
        for rows in repeats.values()
        if len(rows) > 1
        and (differs := np.fmax.reduce(data.labels[rows]) > np.fmin.reduce(data.labels[rows])).any()
    ]
