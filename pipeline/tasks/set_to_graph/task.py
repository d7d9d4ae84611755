"""Set to graph: classify every pair of a set as an edge or not, for point sets and for jets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from scipy.special import expit
from torch import Tensor

from hot.classes import EDGE
from pipeline.config.job import Job
from pipeline.config.model import ModelSettings
from pipeline.tasks import Columns, Outputs, Prediction, Task
from pipeline.tasks.set_to_graph.batch import SetBatch, pack_sets, pairs_of_batch
from pipeline.tasks.set_to_graph.model import PairModel
from pipeline.tasks.set_to_graph.problem import Problem
from pipeline.tasks.set_to_graph.tables import Sets, cut_by_pairs
from pipeline.tasks.set_to_graph.triangulation import Triangulation
from pipeline.tasks.set_to_graph.vertices import VertexFinding
from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array, Graphs, whole_column
from preprocess.shards.format import ShardManifest
from preprocess.sources import Converted, Source, open_source
from preprocess.sources.sets.pairs import Pairs

PROBLEMS: dict[str, Problem] = {"delaunay": Triangulation(), "jets": VertexFinding()}
THRESHOLDS = sorted(np.linspace(-4, 4, 33), key=abs)  # logits; a tie goes to the earlier
SETS_FOR_SCALES = 100_000
SAME_SET = 1e-5  # The signatures of two copies of a set differ by less, from rounding alone.


class SetToGraph(Task[SetBatch]):
    lower_is_better = False
    row_name = "sets"
    requirements = ("scipy",)
    averaged_outputs = ("margin",)

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.config = ModelSettings(**spec["architecture"])
        self.problem = PROBLEMS[spec["source"]]
        self.selection_metric = self.problem.selection_metric
        self.question = spec["source"], []

    @classmethod
    def specify(cls, job: Job, manifest: ShardManifest) -> dict[str, Any]:
        return {"architecture": job.model.model_dump(), "source": manifest.description["source"]}

    def build_model(self) -> PairModel:
        return PairModel(self.config, len(self.problem.layout.features))

    def start(self, model: PairModel, read: Callable[[str], pa.Table]) -> None:
        rows = read("train")
        sample = rows.filter(np.arange(len(rows)) % -(-len(rows) // SETS_FOR_SCALES) == 0)
        self.spec["scaling"] = self.problem.fit(Graphs.from_table(sample).nodes)

    def collate(self, rows: pa.Table, model: PairModel, bucketed: bool = False) -> SetBatch:
        graphs = Graphs.from_table(rows)
        pairs = pairs_of_batch(graphs.node_counts)
        labels = pairs.joined_in(graphs)
        stored = {"size": pairs.sizes, "label": labels, **self.problem.for_reports(rows)}
        return replace(self._pack(model, pairs, graphs.nodes, labels), stored=stored)

    def loss(self, output: Tensor, batch: SetBatch) -> Tensor:
        """For each set, the mean cross-entropy of its pairs minus its weighted soft F1."""
        labels, probabilities, structure = batch.labels, output.sigmoid(), batch.structure
        entropies = F.binary_cross_entropy_with_logits(output, labels, reduction="none")
        ones = torch.ones_like(labels)
        terms = [entropies, ones, 2 * probabilities * labels, probabilities + labels]
        sums = output.new_zeros(structure.num_graphs, len(terms))
        sums = sums.index_add(0, structure.graph_of[EDGE][: len(output)], torch.stack(terms, 1))
        entropy, pairs, overlap, mass = sums.unbind(1)
        soft_f1 = overlap / mass.clamp_min(1)  # The clamp matters only without a true pair.
        return (entropy / pairs.clamp_min(1) - self.config.pairs.soft_f1 * soft_f1).sum()

    def outputs(self, output: Tensor, batch: SetBatch) -> Outputs:
        return {"margin": output.cpu().numpy(), **batch.stored}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return self.problem.metrics(Pairs(outputs["size"]), outputs)

    def finish(self, model: PairModel, validation: Outputs) -> None:
        pairs, labels = Pairs(validation["size"]), validation["label"]

        def score(threshold: float) -> float:
            return self.problem.score(pairs, labels, validation["margin"] > threshold).mean()

        best = max(THRESHOLDS, key=score)
        model.threshold += best
        self.spec["threshold"] = float(expit(best))

    def write_artifacts(self, split: str, outputs: Outputs, folder: Path) -> list[str]:
        self.problem.plot(split, pairs := Pairs(outputs["size"]), outputs, folder)
        self.problem.write_predictions(pairs, outputs, folder / f"{split}.csv")
        remark = f"Validation chose a threshold of {self.spec['threshold']:.3f}; "
        return [remark + "scores put it at 0.5."] if split == "valid" else []

    @property
    def output_columns(self) -> dict[str, type]:
        return self.problem.output_columns

    def predictor(self, model: PairModel) -> Prediction:
        return self.decoder(self.scorer(model))

    def scorer(self, model: PairModel) -> Callable[[Pairs, Array], Array]:
        """A function from sets and their nodes to the margin of each pair."""

        @torch.inference_mode()
        def score(pairs: Pairs, nodes: Array) -> Array:
            return model(self._pack(model, pairs, nodes)).numpy()

        return score

    def decoder(self, score: Callable[[Pairs, Array], Array]) -> Prediction:
        problem, layout = self.problem, self.problem.layout

        def predict_sets(sets: Sets) -> Iterator[Columns]:
            for names, sizes, nodes in sets.in_batches():
                pairs = Pairs(sizes)
                yield problem.decode(names, pairs, score(pairs, nodes))

        def predict(columns: Columns) -> Columns:
            sets, faults = layout.group_usable(columns)
            parts = [*predict_sets(sets)]
            output = {
                name: [*chain(*(part[name] for part in parts))] for name in self.output_columns
            }
            if faults:  # A set that cannot be read gets one row, with its error.
                output["error"] = [None] * len(output[layout.name_column]) + [*faults.values()]
                for name in self.output_columns:
                    output[name] += faults if name == layout.name_column else [None] * len(faults)
            return output

        return Prediction(
            lambda headers: layout.columns,
            predict,
            lambda path, warn: problem.predict_file(path, predict_sets, warn),
            group_by=layout.name_column,
            answer_root_file=lambda path: problem.answer_root_file(path, predict_sets),
        )

    def evaluation_batches(self, rows: pa.Table) -> Iterator[pa.Table]:
        sizes = whole_column(rows["nodes"]).value_lengths().to_numpy()
        return (rows[start:stop] for start, stop in cut_by_pairs(sizes))

    def labelled_rows(self, path: str, split: str, model: PairModel) -> Iterator[Converted]:
        return self.problem.labelled_rows(path, split)

    def training_source(self, path: str) -> Source | None:
        is_read = self.spec["source"] == "jets"  # Point sets are generated.
        return open_source(DataSettings(source="jets", path=path)) if is_read else None

    def recogniser(self, known: Sequence[pa.Table]) -> Callable[[pa.Table], Array]:
        """A set is known in any order of its nodes, and points are in any unit."""
        from scipy.spatial import KDTree

        tree = KDTree(np.concatenate([*map(self._signatures, known)]))

        def is_known(rows: pa.Table) -> Array:
            distances, _ = tree.query(self._signatures(rows), distance_upper_bound=SAME_SET)
            found, has_nodes = np.isfinite(distances), Graphs.from_table(rows).node_counts > 0
            return found & found[has_nodes].any()  # Empty sets alone match by chance.

        return is_known

    def _signatures(self, rows: pa.Table) -> Array:
        """[sets, 2 features + 1] Means of two functions of the scaled nodes, and the size.
        A set without nodes has only its row's number to go by."""
        graphs = Graphs.from_table(rows)
        pairs = Pairs(graphs.node_counts)
        nodes = self.problem.scale(pairs, graphs.nodes.astype(float), self.spec["scaling"])
        columns = np.sin(np.c_[nodes, 2 * nodes] + 1).T
        sums = [np.bincount(pairs.set_of_node, column, len(rows)) for column in columns]
        sizes = np.where(pairs.sizes > 0, pairs.sizes, -rows["row"].to_numpy().astype(float))
        return np.c_[np.transpose(sums) / pairs.sizes.clip(1)[:, None], sizes]

    def adapt_rows(self, rows: pa.Table, manifest: ShardManifest) -> Converted:
        if (source := manifest.description["source"]) != (trained := self.spec["source"]):
            raise UserError(f"the model is of {trained}, but the shards are of {source}")
        return Converted(rows, [], [])

    def _pack(
        self, model: PairModel, pairs: Pairs, nodes: Array, labels: Array | None = None
    ) -> SetBatch:
        batch = pack_sets(pairs, self.problem.scale(pairs, nodes, self.spec["scaling"]), labels)
        try:
            model.prepare(batch.structure)
        except ValueError as error:  # Past softmax's size limit, where a restart cannot help.
            raise UserError(f"{error}: see train.micro_batch_size and model.attention") from None
        return batch
