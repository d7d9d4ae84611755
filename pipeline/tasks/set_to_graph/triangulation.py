"""Predicts the edges of a point set's Delaunay triangulation."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import expit

from pipeline.tasks import Columns, Outputs, shortest_float
from pipeline.tasks.set_to_graph.problem import PredictSets, Problem
from pipeline.tasks.set_to_graph.scores import Confusion
from pipeline.tasks.set_to_graph.tables import Layout
from preprocess.common.errors import UserError
from preprocess.shards.columns import Array, Graphs
from preprocess.shards.format import RowNote
from preprocess.sources import Converted
from preprocess.sources.sets.pairs import Pairs

PLOTTED_SETS = 4


class Triangulation(Problem):
    layout = Layout("set_id", ["x", "y"], "points")
    selection_metric = "f1"
    output_columns: ClassVar = {"set_id": str, "i": int, "j": int, "score": float}

    def scale(self, pairs: Pairs, nodes: Array, fitted: Any) -> Array:
        """Centres each set and divides it by its radius, which changes no triangle."""

        def means(values: Array) -> Array:
            return (np.bincount(pairs.set_of_node, values) / pairs.sizes)[pairs.set_of_node]

        centred = nodes - np.stack([means(values) for values in nodes.T], 1)
        radius = np.sqrt(means(np.square(centred).mean(1)))[:, None]
        return centred / np.where(radius > 0, radius, 1)

    def for_reports(self, rows: pa.Table) -> Outputs:
        return {"points": Graphs.from_table(rows).nodes}

    def score(self, pairs: Pairs, labels: Array, is_edge: Array) -> Array:
        return Confusion.of(pairs, labels, is_edge).f1()

    def metrics(self, pairs: Pairs, outputs: Outputs) -> dict[str, float]:
        confusion = Confusion.of(pairs, outputs["label"], outputs["margin"] > 0)
        names = ("accuracy", "precision", "recall", "f1")
        return {name: float(getattr(confusion, name)().mean()) for name in names}

    def plot(self, split: str, pairs: Pairs, outputs: Outputs, folder: Path) -> None:
        from matplotlib.collections import LineCollection
        from matplotlib.figure import Figure

        is_true, is_predicted, points = outputs["label"], outputs["margin"] > 0, outputs["points"]
        kinds = {
            "true and predicted": (is_true & is_predicted, "0.6", "solid"),
            "true, but missed": (is_true & ~is_predicted, "tab:blue", "dashed"),
            "predicted, but false": (~is_true & is_predicted, "tab:red", "solid"),
        }
        count = min(PLOTTED_SETS, len(pairs.sizes))
        figure = Figure(figsize=(max(6, 3.5 * count), 4), layout="constrained")
        for number, axes in enumerate(figure.subplots(1, count, squeeze=False)[0]):
            for name, (is_chosen, colour, style) in kinds.items():
                lines = [*points[pairs.ends[:, is_chosen & (pairs.set_of_pair == number)].T]]
                axes.add_collection(LineCollection(lines, color=colour, ls=style, label=name))
            axes.scatter(*points[pairs.set_of_node == number].T, s=10, color="black", zorder=3)
            axes.set(title=f"{split}, set {number}", aspect="equal", xticks=[], yticks=[])
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(folder / f"edges-{split}.png", dpi=130)

    def decode(self, names: Array, pairs: Pairs, margins: Array) -> Columns:
        is_edge = margins > 0
        i, j = pairs.index_in_set[pairs.ends[:, is_edge]].tolist()
        scores = [*map(shortest_float, expit(margins[is_edge]))]
        owners = names[pairs.set_of_pair[is_edge]].tolist()
        return {"set_id": owners, "i": i, "j": j, "score": scores}

    def predict_file(
        self, path: Path, predict: PredictSets, warn: Callable[[str], None]
    ) -> Iterator[Columns]:
        sets = self.layout.read(path)
        if len(sets.sizes) and sets.sizes.max() < 2:
            raise UserError(f"no set of {path} could be predicted: each set_id has only one point")
        edgeless = dict.fromkeys(sets.names)
        for columns in predict(sets):
            for name in set(columns["set_id"]):
                del edgeless[name]
            yield columns
        if edgeless:
            first = next(iter(edgeless))
            warn(f"{len(edgeless):,} set(s) have no edge and so no row, such as {first!r}.")

    def labelled_rows(self, path: str, split: str) -> Iterator[Converted]:
        """Labels the user's points by triangulating them. Sets are numbered from 0."""
        from preprocess.sources.sets.delaunay import triangulate

        sets = self.layout.read(Path(path))
        names, sets = sets.names, sets._replace(names=np.arange(len(sets.names)))
        for numbers, sizes, nodes in sets.in_batches():
            points = self.scale(Pairs(sizes), nodes, None)  # Shard rows hold fp32.
            done = triangulate(numbers, np.split(points, sizes.cumsum()[:-1]))
            notes = [
                RowNote(row=note.row, reason=f"set_id {names[note.row]!r} has {note.reason}")
                for note in done.rejected
            ]
            yield Converted(done.table, notes, [])
