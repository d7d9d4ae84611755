"""Hyperedge prediction: binary classification of true hyperedges against sampled negatives."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from hot import Structure
from pipeline.config.job import Job
from pipeline.config.model import ModelSettings
from pipeline.tasks import Columns, Outputs, Prediction, Step, Task, shortest_float
from pipeline.tasks.hyperedges import reports
from pipeline.tasks.hyperedges.batch import CandidateBatch
from pipeline.tasks.hyperedges.candidates import NodeLookup
from pipeline.tasks.hyperedges.model import HyperedgeModel
from pipeline.tasks.hyperedges.stored import GraphSizes
from preprocess.common.errors import UserError
from preprocess.shards.columns import column_matrix
from preprocess.shards.format import NODES, ShardManifest
from preprocess.sources import Converted, Source
from preprocess.sources.hypergraphs.held_out import CANDIDATES, stored_negatives
from preprocess.sources.hypergraphs.negatives import NEGATIVES, NegativeSampler, with_negatives
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.pairs import BASELINES


class HyperedgePrediction(Task[CandidateBatch]):
    selection_metric = "aupr"
    lower_is_better = False
    row_name = "hyperedges"
    requirements = ("scipy",)
    logit_outputs = ("model",)
    data_buffers = ("stored.",)
    data_keys = ("names", "aliases")

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.config = ModelSettings(**spec["architecture"])
        self.is_ordered = bool(spec["roles"])
        self.score_copies: bool = spec.get("score_copies", True)  # Release 0.1.0 did.
        self.question = "hyperedges", spec["roles"] or []

    @classmethod
    def specify(cls, job: Job, manifest: ShardManifest) -> dict[str, Any]:
        summary = manifest.summary
        return {
            "architecture": job.model.model_dump(),
            "score_copies": job.train.score_copies,
            "data": {
                key: manifest.description[key] for key in ("content", "node_table", "settings")
            },
            **{key: summary[key] for key in ("roles", "types", "features")},
            "sizes": {
                "nodes": summary["counts"]["nodes"],
                "known_nodes": summary["known_nodes"],
                "hyperedges": summary["distinct_training_hyperedges"],
                "members": summary["their_members"],
            },
        }

    def build_model(self) -> HyperedgeModel:
        spec = self.spec
        sizes = GraphSizes(
            **spec["sizes"],
            types=len(spec["types"]),
            is_ordered=self.is_ordered,
            features=len(spec["features"]),
        )
        return HyperedgeModel(self.config, sizes)

    def start(self, model: HyperedgeModel, read: Callable[[str], pa.Table]) -> None:
        nodes = read(NODES)
        aliases = nodes["alias"].to_pylist()
        self.spec |= {"names": nodes["name"].to_pylist(), "aliases": aliases * any(aliases)}
        model.stored.fill(nodes, NodeSets.from_column(read("train")["members"]))

    def collate(
        self, rows: pa.Table, model: HyperedgeModel, bucketed: bool = False
    ) -> CandidateBatch:
        """For validation and test rows, which store their negatives."""
        positives, stored = NodeSets.from_column(rows["members"]), {}
        if len(rows) and "negatives" not in rows.column_names:
            raise UserError("only the splits valid and test hold negatives to evaluate against")
        if "negatives" in rows.column_names:
            positives = with_negatives(positives, stored_negatives(rows), self.is_ordered)
            stored = {name: column_matrix(rows[name]) for name in BASELINES}
            stored |= {name: rows[name].to_numpy() for name in ("row", "is_new")}
            true = NodeSets.from_column(rows["members"])
            stored |= {"members": true.members, "size": true.sizes}
        return replace(self._batches(model, [positives])[0], stored=stored)

    def collate_step(
        self, parts: list[pa.Table], model: HyperedgeModel, step: Step
    ) -> list[CandidateBatch]:
        stored = model.stored
        sampler = NegativeSampler(stored.node_types[: stored.known_nodes], stored.graph.keys)
        candidates = []
        for rows in parts:
            positives = NodeSets.from_column(rows["members"])
            negatives = sampler.draw(positives, rows["number"].to_numpy(), step.seed)
            candidates.append(with_negatives(positives, negatives, self.is_ordered))
        # Test hyperedges are not in the pair counts, so mask this step's positives in them too.
        mask = self.config.hyperedges.hide_batch
        masked = NodeSets.from_column(step.all_rows()["members"]) if mask else None
        return self._batches(model, candidates, masked)

    def loss(self, output: Tensor, batch: CandidateBatch) -> Tensor:
        """Binary cross-entropy, in which a row's positive weighs as much as all its negatives."""
        logits, errors = output.view(-1, CANDIDATES, 2).unbind(2)
        total = NEGATIVES * F.softplus(-logits[:, 0]).sum() + F.softplus(logits[:, 1:]).sum()
        return (total + self.config.hyperedges.reconstruction * errors.sum()) / CANDIDATES

    def outputs(self, output: Tensor, batch: CandidateBatch) -> Outputs:
        return {"model": output[:, 0].view(-1, CANDIDATES).cpu().numpy(), **batch.stored}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return reports.metrics(outputs, self.score_copies)

    def metric_to_compare(self, other: Self) -> str:
        return "aupr" if self.score_copies == other.score_copies else "new_aupr"

    def write_artifacts(self, split: str, outputs: Outputs, folder: Path) -> list[str]:
        reports.write_predictions(self.spec["names"], outputs, folder / f"{split}.csv")
        curves = folder / f"precision-recall-{split}.png"
        reports.plot_curves(split, outputs, self.score_copies, curves)
        return []

    @property
    def output_columns(self) -> dict[str, type]:
        return {"prediction": float, "error": str}

    def predictor(self, model: HyperedgeModel) -> Prediction:
        lookup = NodeLookup(self.spec, model.stored.node_types)

        @torch.inference_mode()
        def predict(columns: Columns) -> Columns:
            candidates, errors = lookup.read(columns)
            logits = model(self._batches(model, [candidates])[0])[:, 0]
            scores = map(shortest_float, logits.sigmoid().numpy())
            return {"prediction": [None if e else next(scores) for e in errors], "error": errors}

        return Prediction(lookup.columns_in, predict)

    @torch.inference_mode()
    def embeddings(self, model: HyperedgeModel) -> Columns:
        spec, empty = self.spec, np.zeros(0, np.int64)
        _, vectors = model.encode(self._batches(model, [NodeSets(empty, empty)])[0])
        columns = {"node": spec["names"]}
        if any(spec["types"]):
            columns["type"] = [spec["types"][number] for number in model.stored.node_types]
        channels = vectors[model.stored.places].T.numpy()
        return columns | {f"embedding_{i}": list(values) for i, values in enumerate(channels)}

    def labelled_rows(self, path: str, split: str, model: HyperedgeModel) -> Iterator[Converted]:
        from pipeline.tasks.hyperedges.labelled import read_labelled

        return read_labelled(path, split, self.spec, model.stored)

    def labelled_rows_like(
        self,
        path: str,
        split: str,
        model: HyperedgeModel,
        leader: Self,
        leader_model: HyperedgeModel,
    ) -> Iterator[Converted]:
        """This model's own rows, with the leader's negatives in this model's numbering."""
        own = {node: number for number, node in enumerate(self._nodes(model))}
        if own.keys() != {*(theirs := leader._nodes(leader_model))}:
            raise UserError("the members know different nodes, so evaluate each on its own")
        renumbered = np.array([own[node] for node in theirs])
        led = leader.labelled_rows(path, split, leader_model)
        for mine, other in zip(self.labelled_rows(path, split, model), led, strict=True):
            rows = mine.table
            if len(rows) and len(rows) == len(other.table):
                drawn = NodeSets.from_column(other.table["negatives"])
                negatives = NodeSets(renumbered[drawn.members], drawn.sizes).to_column()
                rows = rows.drop_columns("negatives").append_column("negatives", negatives)
            yield Converted(rows, mine.rejected, mine.excused, mine.remark)

    def _nodes(self, model: HyperedgeModel) -> list[tuple[str, str]]:
        """The type and the name of each node."""
        types = [self.spec["types"][number] for number in model.stored.node_types]
        return [*zip(types, self.spec["names"], strict=True)]

    def training_source(self, path: str) -> Source:
        from pipeline.tasks.hyperedges.labelled import source_like_training

        return source_like_training(path, self.spec["data"])

    def adapt_rows(self, rows: pa.Table, manifest: ShardManifest) -> Converted:
        if any(manifest.description.get(key) != value for key, value in self.spec["data"].items()):
            raise UserError("these shards number their nodes otherwise; give their source instead")
        return Converted(rows, [], [])

    def _batches(
        self, model: HyperedgeModel, parts: list[NodeSets], masked: NodeSets | None = None
    ) -> list[CandidateBatch]:
        graph, arrays, settings = model.stored.graph, model.stored.arrays, self.config.hyperedges
        counts = graph.counts if masked is None else graph.counts_without(masked)
        nodes = model.whole_input if masked is None else model.input_from(counts)
        one_set = Structure.from_tables(torch.zeros(graph.nodes, dtype=torch.int64), 1, {})
        batches = []
        for part in parts:
            candidates = NodeSets(arrays["places"][part.members], part.sizes)
            members, sizes = torch.from_numpy(candidates.members), torch.from_numpy(part.sizes)
            structure = one_set.with_members(members, sizes)
            model.prepare(structure)
            pairs = graph.evidence(counts, candidates) if settings.evidence else np.zeros(0)
            count = len(part) // CANDIDATES
            batches.append(CandidateBatch(structure, nodes, torch.from_numpy(pairs), count=count))
        return batches
