"""Regression on molecules, with the sparse encoder or a baseline, and an L1 loss.

Shape letters: G molecules, T targets.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from pipeline.model_settings import ModelSettings
from pipeline.settings import Job
from pipeline.tasks import Columns, Outputs, Prediction, Task, shortest_float
from pipeline.tasks.molecules import reports
from pipeline.tasks.molecules.batch import MoleculeBatch, collate_molecules
from pipeline.tasks.molecules.model import LaplacianModel, MoleculeModel, SecondOrderModel
from preprocess.errors import UserError
from preprocess.graphs import Array, cut_by_cost
from preprocess.settings import FeaturiserSettings
from preprocess.shards import Manifest
from preprocess.sources import Converted

ATOMS_PER_PREDICTION = 4096  # Bounds a batch's memory, whatever the molecules' sizes.
_FEATURE_KEYS = ["featuriser", "featuriser_version", "atom_feature_sizes", "bond_feature_sizes"]


class MoleculeRegression(Task[MoleculeBatch]):
    selection_metric = "mae"
    lower_is_better = True
    row_name = "molecules"
    requirements = ("ogb", "rdkit")
    fixed_columns = ("smiles",)

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.targets = [target["name"] for target in spec["targets"]]
        self.mean = np.array([target["mean"] for target in spec["targets"]], np.float32)
        self.scale = np.array([target["scale"] for target in spec["targets"]], np.float32)
        self.featuriser = FeaturiserSettings(**spec["featuriser"])

    @classmethod
    def specify(cls, job: Job, manifest: Manifest) -> dict[str, Any]:
        return {
            "architecture": job.model.model_dump(),
            "targets": [
                {"name": name, "mean": labels.mean, "scale": labels.std or 1.0}
                for name, labels in manifest.statistics.items()
            ],
            "source": manifest.description["source"],
            **{key: manifest.description[key] for key in _FEATURE_KEYS},
        }

    def build_model(self) -> nn.Module:
        size, atoms = ModelSettings(**self.spec["architecture"]), self.spec["atom_feature_sizes"]
        if size.kind == "laplacian":
            return LaplacianModel(size, atoms, len(self.targets))
        return SecondOrderModel(size, atoms, self.spec["bond_feature_sizes"], len(self.targets))

    def collate(self, rows: pa.Table, model: nn.Module, bucketed: bool = False) -> MoleculeBatch:
        assert isinstance(model, MoleculeModel)
        return model.prepare(collate_molecules(rows, self.mean, self.scale, bucketed))

    def loss(self, output: Tensor, batch: MoleculeBatch) -> Tensor:
        """`output` [G, T] is in standard deviations of the training labels."""
        errors = output.float() - batch.targets.nan_to_num()
        return (errors.abs() * ~batch.targets.isnan()).sum()

    def outputs(self, output: Tensor, batch: MoleculeBatch) -> Outputs:
        return {"row": batch.rows, "prediction": self._decode(output), "label": batch.labels}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return reports.metrics(self.targets, outputs)

    def write_artifacts(self, split: str, outputs: Outputs, folder: Path) -> list[str]:
        reports.write_predictions(self._prediction_columns, outputs, folder / f"{split}.csv")
        if not np.isnan(outputs["label"]).all():
            reports.plot_parity(self.targets, split, outputs, folder / f"parity-{split}.png")
        elif self.spec["source"] == "pcqm4m":
            return reports.write_submission(split, outputs, folder)
        return []

    @property
    def output_columns(self) -> dict[str, type]:
        return {**dict.fromkeys(self._prediction_columns, float), "error": str}

    def predictor(self, model: nn.Module) -> Prediction:
        from preprocess.molecules import featurise  # Training needs no RDKit.

        assert isinstance(model, MoleculeModel)

        @torch.inference_mode()
        def predict(columns: Columns) -> Columns:
            smiles = columns["smiles"]
            molecules = featurise(smiles, self.featuriser)
            too_large = [model.size_error(count) for count in _atom_counts(molecules.table)]
            fits = np.array([error is None for error in too_large], bool)
            table, kept = molecules.table.filter(fits), np.array(molecules.kept, int)[fits]
            reasons = molecules.errors | dict(zip(molecules.kept, too_large, strict=True))
            values: list[list[float | None]] = [[None] * len(smiles) for _ in self.targets]
            for start, stop in cut_by_cost(_atom_counts(table), ATOMS_PER_PREDICTION):
                output = model(self.collate(table[start:stop], model))
                for column, numbers in zip(values, self._decode(output).T, strict=True):
                    for position, number in zip(kept[start:stop], numbers, strict=True):
                        column[position] = shortest_float(number)
            errors = [reasons.get(position) for position in range(len(smiles))]
            return {**dict(zip(self._prediction_columns, values, strict=True)), "error": errors}

        return Prediction(lambda _: [*self.fixed_columns], predict)

    def labelled_rows(self, path: str, split: str, model: nn.Module) -> Iterator[Converted]:
        from pipeline.tasks.molecules.labelled import read_labelled

        return read_labelled(path, split, self.targets, self.featuriser)

    def adapt_rows(self, rows: pa.Table, manifest: Manifest) -> Converted:
        if (targets := manifest.description["targets"]) != self.targets:
            raise UserError(f"the model predicts {self.targets}, but the shards hold {targets}")
        if all(manifest.description.get(key) == self.spec[key] for key in _FEATURE_KEYS):
            return Converted(rows, [], [])
        from pipeline.tasks.molecules.labelled import featurise_again

        return featurise_again(rows, self.featuriser)

    @property
    def _prediction_columns(self) -> list[str]:
        several = len(self.targets) > 1
        return [f"prediction_{target}" if several else "prediction" for target in self.targets]

    def _decode(self, output: Tensor) -> Array:
        """[G, T] in the labels' own units."""
        decoded: Array = output.float().cpu().numpy() * self.scale + self.mean
        return decoded


def _atom_counts(molecules: pa.Table) -> Array:
    counts: Array = molecules["nodes"].combine_chunks().value_lengths().to_numpy()
    return counts
