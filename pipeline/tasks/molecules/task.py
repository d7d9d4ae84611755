"""Molecular property prediction, with the sparse encoder or a baseline."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from pipeline.config.job import Job
from pipeline.config.model import ModelSettings
from pipeline.tasks import Outputs, Prediction, Task, target_reports
from pipeline.tasks.encoders import ROWS_FOR_SCALES, encoder_remarks, fit_encoder
from pipeline.tasks.inputs import NumberEmbedding
from pipeline.tasks.molecules import reports
from pipeline.tasks.molecules.batch import (
    MoleculeBatch,
    bounds_of,
    collate_molecules,
    elements_of,
    entry_numbers,
    numbers_of,
)
from pipeline.tasks.molecules.head import Ends, Head
from pipeline.tasks.molecules.members import AnyModel, Members, bodies_of
from pipeline.tasks.molecules.model import (
    EntrySizes,
    LaplacianModel,
    SecondOrderModel,
)
from pipeline.tasks.targets import Targets
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.settings import DataSettings, FeaturiserSettings
from preprocess.shards.columns import Array, column_matrix
from preprocess.shards.format import ShardManifest
from preprocess.sources import Converted, Source, open_source

if TYPE_CHECKING:
    from pipeline.tasks.molecules.prediction import MoleculePredictor

_FEATURE_KEYS = [
    "featuriser",
    "featuriser_version",
    "atom_feature_sizes",
    "bond_feature_sizes",
    "descriptor_count",
    "number_counts",
]


class MoleculeProperties(Task[MoleculeBatch]):
    row_name = "molecules"
    requirements = ("ogb", "rdkit", "scipy")

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.config = ModelSettings(**spec["architecture"])
        self.targets, self.featuriser = Targets(spec), FeaturiserSettings(**spec["featuriser"])
        self._is_single_regression = [*self.targets.kinds.values()] == ["regression"]
        is_plain = not (self.targets.is_log[0] or self.targets.has_bounds[0])
        is_mae = self._is_single_regression and is_plain and spec["loss"] == "l1"
        self.selection_metric = "mae" if is_mae else "relative_error"
        self.fixed_columns = () if spec["source"] == "table" else ("smiles",)
        self.number_columns = spec["inputs"]
        logs = {target["name"]: "logarithm" for target in spec["targets"] if "log" in target}
        self.question = self.targets.kinds | logs, spec["inputs"]
        self.averaged_outputs = self.targets.decoded_keys

    @classmethod
    def specify(cls, job: Job, manifest: ShardManifest) -> dict[str, Any]:
        data, settings = manifest.description, job.model.molecules
        return {
            "architecture": job.model.model_dump(),
            **Targets.specify(manifest, settings.loss, settings.coverage),
            "source": data["source"],
            "inputs": data.get("inputs", []),
            "smiles_column": data.get("smiles_column", "smiles"),
            **{key: data[key] for key in [*_FEATURE_KEYS, "label_settings"] if key in data},
        }

    def build_model(self) -> AnyModel:
        spec, config = self.spec, self.config
        ends = Ends(spec["descriptor_count"], len(spec["inputs"]), self.targets.width)
        kind = LaplacianModel if config.kind == "laplacian" else SecondOrderModel
        members = [kind(config, EntrySizes.of(spec), ends) for _ in range(config.members)]
        return Members(members) if config.members > 1 else members[0]

    def start(self, model: AnyModel, read: Callable[[str], pa.Table]) -> None:
        rows = read("train")
        by_shard = [np.bincount(elements_of(part)).nonzero()[0] for part in rows["nodes"].chunks]
        self.spec["elements"] = np.unique(np.concatenate(by_shard)).tolist()
        inputs: Any = column_matrix(rows["inputs"]).T if self.spec["inputs"] else []
        self.spec["input_ranges"] = [[float(c.min()), float(c.max())] for c in inputs]
        first, *others = bodies_of(model)
        for side, embedding in enumerate(first.numbers):
            assert isinstance(embedding, NumberEmbedding)
            embedding.fit_scales(entry_numbers(rows[:ROWS_FOR_SCALES], side))
        self.spec |= fit_encoder(first.encoder, rows, lambda r: self.collate(r, model).structure)
        for body in others:
            for own, fitted in zip(body.buffers(), first.buffers(), strict=True):
                own.copy_(fitted)
        for head in model.head.modules():
            if isinstance(head, Head) and head.mlp is not None:
                head.fit_scales(torch.from_numpy(numbers_of(rows)))

    def collate(self, rows: pa.Table, model: AnyModel, bucketed: bool = False) -> MoleculeBatch:
        return model.prepare(collate_molecules(rows, self.targets, bucketed))

    def loss(self, output: Tensor, batch: MoleculeBatch) -> Tensor:
        if output.ndim == 3:  # of each member
            return torch.stack([self.loss(part, batch) for part in output]).mean()
        return self.targets.loss(output, batch.targets, batch.priors, batch.sides)

    def outputs(self, output: Tensor, batch: MoleculeBatch) -> Outputs:
        ids = {name: batch.rows[name].to_numpy() for name in ("row", "smiles")}
        return {
            **ids,
            "label": batch.labels,
            **bounds_of(batch.rows),
            **self.targets.decode(output),
        }

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        found = target_reports.metrics(self.targets, outputs)
        is_official = found and self.spec["source"] == "pcqm4m" and self._is_single_regression
        return found | reports.official_mae(outputs) if is_official else found

    def finish(self, model: AnyModel, validation: Outputs) -> None:
        self.targets.calibrate(validation)

    def write_artifacts(self, split: str, outputs: Outputs, folder: Path) -> list[str]:
        reports.write_predictions(self.targets, outputs, folder / f"{split}.csv")
        if self.spec["source"] == "pcqm4m" and np.isnan(outputs["label"]).all():
            return reports.write_submission(split, outputs, folder)
        target_reports.plot(self.targets, split, outputs, folder)
        remarks = target_reports.remarks(self.targets, split, outputs)
        return remarks + encoder_remarks(self.spec, split)

    @property
    def output_columns(self) -> dict[str, type]:
        return {**self.targets.column_types, "warning": str, "error": str}

    @property
    def log_columns(self) -> dict[str, tuple[str, int]]:
        return {name: at for name, at in self.targets.columns.items() if self.targets.is_log[at[1]]}

    @property
    def probability_columns(self) -> dict[str, dict[str, str]]:
        return self.targets.probability_columns

    def predictor(self, model: AnyModel) -> Prediction:
        predictor = self._predictor(model)
        return Prediction(predictor.columns_in, predictor.predict)

    def embedder(self, model: AnyModel) -> tuple[Prediction, dict[str, type]]:
        predictor = self._predictor(model)
        columns = {**dict.fromkeys(predictor.embedding_columns, float), "error": str}
        return Prediction(predictor.smiles_in, predictor.embed), columns

    def labelled_rows(self, path: str, split: str, model: AnyModel) -> Iterator[Converted]:
        from pipeline.tasks.molecules.labelled import read_labelled

        return read_labelled(path, split, self.spec)

    def training_source(self, path: str) -> Source | None:
        if self.spec["source"] == "pcqm4m":
            from preprocess.sources.molecules.pcqm4m import is_pcqm4m

            settings = DataSettings(path=path, targets=self.targets.names)
            return open_source(settings) if is_pcqm4m(Location.of(path)) else None
        if self.spec["source"] != "table":
            return None
        columns = {"targets": self.targets.names, "inputs": self.spec["inputs"]}
        columns |= self.spec.get("label_settings", {})
        return open_source(
            DataSettings(source="table", path=path, smiles=self.spec["smiles_column"], **columns)
        )

    def recogniser(self, known: Sequence[pa.Table]) -> Callable[[pa.Table], Array]:
        """A molecule is known if any form of it is, whatever its labels and inputs."""
        from pipeline.tasks.molecules.identity import parent_keys  # It imports RDKit.

        keys = {key for rows in known for key in parent_keys(rows["smiles"].unique().to_pylist())}
        return lambda rows: np.array(
            [key in keys for key in parent_keys(rows["smiles"].to_pylist())], bool
        )

    def adapt_rows(self, rows: pa.Table, manifest: ShardManifest) -> Converted:
        data = manifest.description
        for key, ours in [("targets", self.targets.names), ("inputs", self.spec["inputs"])]:
            if (theirs := data.get(key, [])) != ours:
                raise UserError(f"the model has the {key} {ours}, but the shards hold {theirs}")
        for target in self.spec["targets"]:
            details = (
                data.get(key, {}).get(target["name"], {}) for key in ("classes", "measurements")
            )
            theirs = ChainMap(*details)
            if any(theirs.get(key) != target.get(key) for key in ("classes", "log")):
                raise UserError(
                    f"these shards hold {target['name']!r} with other classes or another data.log; "
                    "give their table instead"
                )
        if all(data.get(key) == self.spec.get(key) for key in _FEATURE_KEYS):
            return Converted(rows, [], [])
        from preprocess.sources.molecules.labelled import convert_labelled

        # The source has already accepted these rows, so they are featurised leniently.
        return convert_labelled(rows, self.featuriser, lenient=True)

    def _predictor(self, model: AnyModel) -> "MoleculePredictor":
        from pipeline.tasks.molecules.prediction import MoleculePredictor  # It imports RDKit.

        return MoleculePredictor(self.spec, model, partial(self.collate, model=model))
