"""A user's own table of molecules and measurements."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.common.storage import Location, checksum, fingerprint
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array
from preprocess.shards.format import Moments, encode_shard
from preprocess.shards.reader import Split
from preprocess.sources import Converted, MapPieces, Source, rejected_rows_of, with_rejected_rows
from preprocess.sources.molecules.featuriser import describe_features
from preprocess.sources.molecules.labelled import convert_labelled
from preprocess.sources.molecules.table.cells import Cells, read_cells, whole_names
from preprocess.sources.molecules.table.measurements import Measurements
from preprocess.sources.molecules.table.overview import overview_of
from preprocess.sources.molecules.table.remarks import conflict_remarks, label_remarks
from preprocess.sources.molecules.table.splitting import Splits, assign_splits
from preprocess.sources.overview import Overview
from preprocess.splits import describe_sample, require_no_fold, sample_rows
from preprocess.tables.csv_table import columns_matching, listed
from preprocess.tables.labels import Target, infer_target

READER_VERSION = 1
LABEL_KEYS = {"categories", "numbers", "log", "relations", "units"}


class MoleculeTable(Source):
    reads_fold = True
    checked_rows = 50_000

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        self._map_pieces: MapPieces = map

    def use_tasks(self, map_pieces: MapPieces) -> None:
        self._map_pieces = map_pieces

    @cached_property
    def targets(self) -> list[str]:
        return self._cells.targets

    @property
    def draws_split(self) -> bool:
        if self._cells.gives_splits:
            require_no_fold(self.settings)
        return not self._cells.gives_splits

    def describe(self) -> dict[str, Any]:
        data, keys = self._data, {"split", "seed", "valid_share", "test_share", "fold"}
        notes = [note.reason for note in data.notes([*data.faults.items(), *data.bad_cells])]
        kinds = {target.name: target.kind for target in self._targets}
        is_stratified = {*kinds.values()} != {"regression"} and "valid" not in data.cells.splits
        # A later key is left out while it is empty, so that it renames no shards.
        later = {
            "stratified": is_stratified,
            "split_by_parent": "valid" not in data.cells.splits,
            "classes": self._classes(),
            "measurements": self._measurements(),
            "label_settings": self.settings.model_dump(include=LABEL_KEYS, exclude_defaults=True),
        }
        # The notes are hashed, so rewording the reason for a rejection renames the shards.
        content = fingerprint([checksum(encode_shard(data.table())), data.cells.splits, notes])
        return {
            "dataset": f"table {content[:8]}",
            "content": content,
            "reader_version": READER_VERSION,
            "kinds": kinds,
            "inputs": self.settings.inputs,
            "smiles_column": data.cells.smiles_column,
            "settings": self.settings.model_dump(include=keys, exclude_defaults=True),
            **describe_features(self.settings.featuriser),
            **describe_sample(map(len, self._splits.rows.values()), self.settings),
            **{key: value for key, value in later.items() if value},
        }

    def pieces(self) -> Iterator[tuple[str, pa.Table]]:
        kept = {name: sample_rows(rows, self.settings) for name, rows in self._splits.rows.items()}
        pieces = self.cut(Split([self._data.table()]), kept)
        return with_rejected_rows(self._data.notes(self._splits.faults.items()), pieces)

    def convert(self, piece: pa.Table) -> Converted:
        converted = convert_labelled(piece, self.settings.featuriser)
        return Converted(converted.table, rejected_rows_of(piece) + converted.rejected)

    def summary(self) -> dict[str, Any]:
        data, splits, max_rows = self._data, self._splits, self.settings.max_rows
        bad_cells = data.notes([cell for cell in data.bad_cells if cell[0] not in splits.faults])
        remarks = [*self._cells.remarks, f"The rows are split {splits.method}."]
        remarks += label_remarks(data, self._targets, self._named("log"), bad_cells)
        remarks += conflict_remarks(splits.conflicts)
        counts = {"conflicting_repeats": len(splits.conflicts)}
        counts |= {"bad_cells": len(bad_cells)} if bad_cells else {}
        if shared := splits.shared_parents:
            counts["parents_in_training"] = len(shared)
            remarks.append(
                f"{len(shared):,} held-out row(s) are a salt, charge state or tautomer of a "
                f"training row, first {data.cells.where(shared[0])}. Your split is kept; "
                "data.split=random or data.split=scaffold would keep such rows together."
            )
        if max_rows:
            counts["left_out"] = sum(len(rows[max_rows:]) for rows in splits.rows.values())
        name = Location.of(self.settings.path or "").name
        found = {"conflicts": splits.conflicts, "bad_cells": [n.model_dump() for n in bad_cells]}
        return {"name": name, "counts": counts, "remarks": remarks, **found}

    def overview(self) -> Overview:
        return overview_of(self._data, self._targets, self.settings)

    def _classes(self) -> dict[str, Any]:
        """Each multiclass target's classes, and their counts in training."""
        return {
            target.name: {
                "classes": [*target.classes],
                "counts": np.bincount(
                    self._training_labels(index).astype(int), minlength=len(target.classes)
                ).tolist(),
            }
            for index, target in enumerate(self._targets)
            if target.classes
        }

    def _measurements(self) -> dict[str, Any]:
        """What the statistics of the shards do not say: units, bounds and logarithmic scales."""
        data, logs, found = self._data, self._named("log"), {}
        for index, name in enumerate(self.targets):
            details = {"unit": data.units[index], "has_bounds": bool(data.sides[:, index].any())}
            found[name] = {key: value for key, value in details.items() if value}
            if name in logs:
                moments = Moments.of(np.log10(self._training_labels(index).astype(float)))
                mean, scale = round(moments.mean, 9), round(moments.std, 9) or 1.0
                found[name] |= {"log": True, "mean": mean, "scale": scale}
        return {name: details for name, details in found.items() if details}

    def _training_labels(self, target: int) -> Array:
        labels = self._data.labels[sample_rows(self._splits.rows["train"], self.settings), target]
        return labels[~np.isnan(labels)]

    def _named(self, key: str) -> set[str]:
        """The targets that `data.categories`, `data.numbers` or `data.log` names."""
        asked = whole_names(getattr(self.settings, key), self.targets)
        found = {name: columns_matching(name, self.targets, self.targets) for name in asked}
        if missing := [name for name in found if not found[name]]:
            raise UserError(f"data.{key}: {missing[0]!r} is not one of {listed(self.targets)}")
        return {target for matches in found.values() for target in matches}

    @cached_property
    def _cells(self) -> Cells:
        if not self.settings.path:
            raise UserError("set data.path to a table of molecules, or to a folder of them")
        with Location.of(self.settings.path).local_copy() as path:
            return read_cells(path, self.settings)

    @cached_property
    def _targets(self) -> list[Target]:
        cells, numbers = self._cells, self._named("numbers") | self._named("log")
        declared = dict.fromkeys(self._named("categories"), True)
        if both := sorted(numbers & declared.keys()):
            raise UserError(f"{both[0]!r} is in data.categories, and in data.numbers or data.log")
        declared |= dict.fromkeys(numbers, False)
        return [
            infer_target(cells.columns[n], n, cells.where, declared.get(n)) for n in self.targets
        ]

    @cached_property
    def _data(self) -> Measurements:
        data = Measurements.read(
            self._cells, self._targets, self.settings.inputs, self._named("log")
        )
        for name, labels in zip(self.targets, data.labels.T, strict=True):
            if np.isnan(labels).all():
                raise UserError(
                    f"the target {name!r} has no exact value; if its bounds are classes, "
                    f"set data.categories=[{name}]"
                )
        return data

    @cached_property
    def _splits(self) -> Splits:
        is_class = [target.kind != "regression" for target in self._targets]
        classes = self._data.labels[:, is_class]
        return assign_splits(self._data, self.settings, classes, self._map_pieces)

    def __getstate__(self) -> dict[str, Any]:
        """Ray's tasks need their pieces, and not the whole table."""
        return {"settings": self.settings, "targets": self.targets}
