"""Predicts the molecules of a user's table, and gives an error for each row that fails.

Shape letters: G molecules.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from rdkit import Chem

from pipeline.tasks import Columns, shortest_float
from pipeline.tasks.molecules.batch import MoleculeBatch, elements_of
from pipeline.tasks.molecules.members import AnyModel, bodies_of
from pipeline.tasks.targets import Targets
from preprocess.settings import FeaturiserSettings
from preprocess.shards.columns import Array, column_matrix, cut_by_cost, matrix_column, whole_column
from preprocess.sources.molecules.featuriser import featurise
from preprocess.sources.molecules.smiles_column import smiles_column
from preprocess.tables.numbers import join_columns, read_each

ATOMS_PER_PREDICTION = 4096  # Bounds a batch's memory, whatever the molecules' sizes.
_SYMBOLS = [*map(Chem.GetPeriodicTable().GetElementSymbol, range(1, 119)), "*"]


@dataclass(frozen=True)
class MoleculePredictor:
    """Its input columns are the SMILES, followed by those of `data.inputs`."""

    spec: dict[str, Any]
    model: AnyModel
    collate: Callable[[pa.Table], MoleculeBatch]

    def smiles_in(self, candidates: list[list[str]]) -> list[str]:
        return [smiles_column(candidates, self.spec["smiles_column"])]

    def columns_in(self, candidates: list[list[str]]) -> list[str]:
        return [*self.smiles_in(candidates), *self.spec["inputs"]]

    @torch.inference_mode()
    def predict(self, cells: Columns) -> Columns:
        targets, (table, errors) = Targets(self.spec), self._read(cells)
        decoded = {
            key: np.full((len(errors), empty.shape[1]), np.nan, np.float32)
            for key, empty in targets.decode(torch.zeros(0, targets.width)).items()
        }
        warnings: list[str | None] = [None] * len(errors)
        for rows in _batches(table):
            indices = rows["row"].to_pylist()
            for key, values in targets.decode(self.model(self.collate(rows))).items():
                decoded[key][indices] = values
            for molecule, unseen in self._out_of_domain(rows).items():
                warnings[indices[molecule]] = f"training never saw {', '.join(unseen)}"
        return targets.output_cells(decoded) | {"warning": warnings, "error": errors}

    @torch.inference_mode()
    def embed(self, cells: Columns) -> Columns:
        table, errors = self._read(cells)
        columns: Columns = {name: [None] * len(errors) for name in self.embedding_columns}
        for rows in _batches(table):
            batch = self.collate(rows).on_device_of(self.model)
            vectors, indices = self.model.embed(batch).cpu().numpy(), rows["row"].to_pylist()
            for column, numbers in zip(columns.values(), vectors.T, strict=True):
                for index, number in zip(indices, numbers, strict=True):
                    column[index] = shortest_float(number)
        return columns | {"error": errors}

    @property
    def embedding_columns(self) -> list[str]:
        width = self.spec["architecture"]["width"] * len(bodies_of(self.model))
        return [f"embedding_{i}" for i in range(width)]

    def _read(self, cells: Columns) -> tuple[pa.Table, list[str | None]]:
        """Shard rows, whose `row` is their index in the input, and each input row's error."""
        (_, smiles), *inputs = cells.items()
        molecules = featurise(smiles, FeaturiserSettings(**self.spec["featuriser"]))
        kept = np.array(molecules.kept, int)
        table, errors = molecules.table.append_column("row", [kept]), molecules.errors
        if inputs:
            numbers, faults = join_columns([read_each(c, n) for n, c in inputs])
            column = matrix_column(numbers[kept].astype(np.float32))
            table, errors = table.append_column("inputs", column), faults | errors
        too_large = zip(molecules.kept, map(self.model.size_error, _sizes(table)), strict=True)
        errors |= {index: error for index, error in too_large if error}
        usable = table.filter(~np.isin(kept, [*errors]))
        return usable, [errors.get(index) for index in range(len(smiles))]

    def _out_of_domain(self, rows: pa.Table) -> dict[int, list[str]]:
        """For each molecule, its elements and inputs that lie outside the training data."""
        elements, unseen = elements_of(rows["nodes"]), defaultdict[int, list[str]](list)
        is_new = ~np.isin(elements, self.spec["elements"])
        molecules = np.arange(len(rows)).repeat(_sizes(rows))
        for molecule, element in sorted({*zip(molecules[is_new], elements[is_new], strict=True)}):
            unseen[molecule].append(_SYMBOLS[element - 1])
        for index, (low, high) in enumerate(self.spec["input_ranges"]):
            name, values = self.spec["inputs"][index], column_matrix(rows["inputs"])[:, index]
            for molecule in np.flatnonzero((values < low) | (values > high)):
                unseen[int(molecule)].append(f"{name} outside {low:g} to {high:g}")
        return unseen


def _batches(table: pa.Table) -> Iterator[pa.Table]:
    return (table[start:stop] for start, stop in cut_by_cost(_sizes(table), ATOMS_PER_PREDICTION))


def _sizes(molecules: pa.Table) -> Array:
    """[G] the number of atoms in each molecule."""
    return whole_column(molecules["nodes"]).value_lengths().to_numpy()
