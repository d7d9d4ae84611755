"""Classification and regression on graphs, nodes, edges or hyperedges."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from pyarrow import csv
from torch import Tensor

from hot.classes import EDGE
from pipeline.config.job import Job
from pipeline.config.model import ModelSettings
from pipeline.tasks import Outputs, Prediction, Step, Task, target_reports
from pipeline.tasks.encoders import encoder_remarks, fit_encoder
from pipeline.tasks.graphs.batch import GraphBatch, PackedGraphs
from pipeline.tasks.graphs.collation import Collator
from pipeline.tasks.graphs.ids import ids_within_graph
from pipeline.tasks.graphs.model import GraphModel, RowInput
from pipeline.tasks.graphs.prediction import GraphPredictor
from pipeline.tasks.targets import Targets
from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.format import ShardManifest
from preprocess.sources import Converted, open_source
from preprocess.sources.graphs.rows import in_batches
from preprocess.sources.graphs.schema import Schema
from preprocess.sources.graphs.sheets import ID_COLUMNS
from preprocess.sources.graphs.source import GraphSource

GRAPHS_FOR_SCALES = 32


class GraphProperties(Task[GraphBatch]):
    selection_metric = "relative_error"
    row_name = "graphs"
    requirements = ("scipy",)

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.config = ModelSettings(**spec["architecture"])
        self.targets, self.schema = Targets(spec), Schema(**spec["schema"])
        self._collator = Collator(
            self.schema, self.targets, self.config.graphs, self.config.kind == "composition"
        )
        self.question = {self.schema.level: self.targets.kinds}, []
        self.averaged_outputs = self.targets.decoded_keys
        if self.config.graphs.select_by_mae:
            self.selection_metric = "mae"

    @classmethod
    def specify(cls, job: Job, manifest: ShardManifest) -> dict[str, Any]:
        data, settings = manifest.description, job.model.graphs
        if "schema" not in data:
            raise UserError(f"for the task graphs, {job.data.source} must subclass GraphSource")
        composes = job.model.kind == "composition"
        if settings.select_by_mae and {*data.get("kinds", {}).values()} - {"regression"}:
            raise UserError("model.graphs.select_by_mae needs targets that are all numbers")
        architecture = job.model.model_dump()
        architecture["graphs"] |= {
            "order": settings.order if data["has_triples"] and not composes else EDGE,
            "label_inputs": settings.label_inputs and data["splits_share_graphs"],
        }
        return {
            "architecture": architecture,
            **Targets.specify(manifest, settings.loss, settings.coverage),
            **{key: data[key] for key in ("schema", "settings", "stratified") if key in data},
        }

    def build_model(self) -> GraphModel:
        return GraphModel(self.config, self.schema, self.targets)

    def start(self, model: GraphModel, read: Callable[[str], pa.Table]) -> None:
        training = PackedGraphs(rows := read("train"), self.schema)
        for level, module in model.inputs.items():
            if isinstance(module, RowInput) and module.numbers is not None:
                module.fit_scales(training.features(level).numbers)
        if (labels := model.labels) is not None:
            labels.fit(self._collator.for_training(rows[:GRAPHS_FOR_SCALES], model, seed=0))
        self.spec |= fit_encoder(
            model.encoder, rows, lambda part: self.collate(part, model).entries.structure
        )

    def collate(self, rows: pa.Table, model: GraphModel, bucketed: bool = False) -> GraphBatch:
        batch = self._collator.for_scoring(rows, model)
        ids = ids_within_graph(PackedGraphs(rows, self.schema))
        return replace(batch, for_reports=batch.for_reports | ids)

    def collate_step(
        self, parts: list[pa.Table], model: GraphModel, step: Step
    ) -> list[GraphBatch]:
        return [self._collator.for_training(rows, model, step.seed) for rows in parts]

    def loss(self, output: Tensor, batch: GraphBatch) -> Tensor:
        return self.targets.loss(output, batch.targets, batch.priors)

    def outputs(self, output: Tensor, batch: GraphBatch) -> Outputs:
        return batch.for_reports | self.targets.decode(output)

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        found = target_reports.metrics(self.targets, outputs, by_rank=False)
        if found and self._collator.has_vote:
            found["vote_accuracy"] = float((outputs["vote"] == outputs["label"][:, 0]).mean())
        return found

    def finish(self, model: GraphModel, validation: Outputs) -> None:
        self.targets.calibrate(validation)

    def write_artifacts(self, split: str, outputs: Outputs, folder: Path) -> list[str]:
        ids = [*ID_COLUMNS[self.schema.level], "row"]
        table: dict[str, Any] = {name: outputs[name] for name in ids}
        for name, (key, index) in self.targets.columns.items():
            if key == "prediction":
                labels = self.targets.cells(index, outputs["label"][:, index])
                table["label" + name.removeprefix(key)] = labels
        table |= self.targets.output_cells(outputs)
        csv.write_csv(pa.table(table), folder / f"{split}.csv")
        target_reports.plot(self.targets, split, outputs, folder)
        remarks = target_reports.remarks(self.targets, split, outputs)
        return remarks + encoder_remarks(self.spec, split)

    @property
    def output_columns(self) -> dict[str, type]:
        types = self.targets.column_types
        return dict.fromkeys(ID_COLUMNS[self.schema.level], str) | types | {"error": str}

    @property
    def probability_columns(self) -> dict[str, dict[str, str]]:
        return self.targets.probability_columns

    def predictor(self, model: GraphModel) -> Prediction:
        predictor = GraphPredictor(
            self._source(None),
            self.schema,
            self.targets,
            self.config.graphs.label_inputs,
            lambda rows: model(self.collate(rows, model)),
        )
        return Prediction(
            predict_file=predictor.predict_file, predict_frames=predictor.predict_frames
        )

    def evaluation_batches(self, rows: pa.Table) -> Iterator[pa.Table]:
        return in_batches(rows)

    def count_rows(self, rows: pa.Table) -> int:
        return len(PackedGraphs(rows, self.schema).items("asked"))

    def labelled_rows(self, path: str, split: str, model: GraphModel) -> Iterator[Converted]:
        return self.labelled_rows_like(path, split, model, self, model)

    def labelled_rows_like(
        self, path: str, split: str, model: GraphModel, leader: Self, leader_model: GraphModel
    ) -> Iterator[Converted]:
        """The leader's settings split the data, and this model's schema reads them."""
        source, drawn = self._source(path), leader._source(path).settings
        keys = {"split", "seed", "fold", "valid_share", "test_share"}
        source.settings = source.settings.model_copy(update=drawn.model_dump(include=keys))
        stratify = leader.spec.get("stratified", False)  # Release 0.1.0 did not.
        return source.labelled(split, self.schema, self.config.graphs.label_inputs, stratify)

    def training_source(self, path: str) -> GraphSource:
        return self._source(path)

    def adapt_rows(self, rows: pa.Table, manifest: ShardManifest) -> Converted:
        if manifest.description.get("schema") != self.spec["schema"]:
            raise UserError(
                "these shards hold other columns or categories; give their source instead"
            )
        return Converted(rows, [], [])

    def _source(self, path: str | None) -> GraphSource:
        source = open_source(DataSettings(**self.spec["settings"], path=path))
        assert isinstance(source, GraphSource)
        return source
