"""Vertex finding: clusters the tracks of a jet by the vertex that they come from."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pipeline.tasks import Columns, Outputs
from pipeline.tasks.causes import Causes
from pipeline.tasks.set_to_graph.problem import PredictSets, Problem
from pipeline.tasks.set_to_graph.scores import Confusion, clusters
from pipeline.tasks.set_to_graph.tables import Layout, Sets
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array
from preprocess.shards.format import RowNote
from preprocess.sources import ALL_ROWS_SCORED, Converted
from preprocess.sources.sets.pairs import Pairs
from preprocess.sources.sets.tracks import (
    FEATURES,
    checked_jets,
    convert_jets,
    is_per_track,
    track_counts,
)

FLAVOURS = {"b": 5, "c": 4, "light": 0}
METRICS = {"f1": Confusion.f1, "ri": Confusion.accuracy, "ari": Confusion.adjusted_rand_index}
PREFIXES = {"model": "", "all together": "together_", "all apart": "apart_"}
PIECE_ROWS = 16384
JETS_NAMED = 5
NO_TRACK = "it has no track"


class VertexFinding(Problem):
    layout = Layout(
        "jet", FEATURES, "tracks", [name for name in FEATURES if not is_per_track(name)]
    )
    selection_metric = "ari"
    output_columns: ClassVar = {"jet": str, "track": int, "cluster": int}

    def fit(self, nodes: Array) -> Any:
        if not len(nodes):
            raise UserError("no jet of the training split has a track")
        low, median, high = np.percentile(nodes.astype(float), [25, 50, 75], axis=0)
        return {"median": median.tolist(), "spread": np.where(high > low, high - low, 1).tolist()}

    def scale(self, pairs: Pairs, nodes: Array, fitted: Any) -> Array:
        """Linear in the bulk and logarithmic in the tails, which is where displaced tracks are."""
        return np.arcsinh((nodes - np.array(fitted["median"])) / fitted["spread"])

    def for_reports(self, rows: pa.Table) -> Outputs:
        return {name: rows[name].to_numpy() for name in ("row", "flavour")}

    def score(self, pairs: Pairs, labels: Array, is_edge: Array) -> Array:
        return Confusion.of(pairs, labels, _closure(pairs, is_edge)).adjusted_rand_index()

    def metrics(self, pairs: Pairs, outputs: Outputs) -> dict[str, float]:
        labels, flavours = outputs["label"], outputs["flavour"]
        groups = {f"_{name}": flavours == number for name, number in FLAVOURS.items()}
        groups = {"": np.ones(len(flavours), bool), **groups}
        predicted = _closure(pairs, outputs["margin"] > 0)
        methods = predicted, np.ones_like(labels), np.zeros_like(labels)
        confusions = [Confusion.of(pairs, labels, is_edge) for is_edge in methods]
        return {
            f"{prefix}{name}{suffix}": float(metric(confusion)[is_in].mean())
            for prefix, confusion in zip(PREFIXES.values(), confusions, strict=True)
            for suffix, is_in in groups.items()
            for name, metric in METRICS.items()
            if is_in.any()
        }

    def plot(self, split: str, pairs: Pairs, outputs: Outputs, folder: Path) -> None:
        from matplotlib.figure import Figure

        found, ticks = self.metrics(pairs, outputs), np.arange(len(FLAVOURS))
        figure = Figure(figsize=(10, 3.5), layout="constrained")
        for name, axes in zip(METRICS, figure.subplots(1, len(METRICS), sharey=True), strict=True):
            for shift, (method, prefix) in enumerate(PREFIXES.items(), -1):
                heights = [found.get(f"{prefix}{name}_{flavour}", 0) for flavour in FLAVOURS]
                axes.bar(ticks + shift / 4, heights, 1 / 4, label=method)
            axes.set(title=f"{split}: {name.upper()}", xticks=ticks, xticklabels=[*FLAVOURS])
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(folder / f"flavours-{split}.png", dpi=130)

    def write_predictions(self, pairs: Pairs, outputs: Outputs, file: Path) -> None:
        """A line for each track, with its true and its predicted cluster within the jet."""
        table = {
            "jet": outputs["row"][pairs.set_of_node],
            "track": pairs.index_in_set,
            "label": clusters(pairs, outputs["label"]),
            "prediction": clusters(pairs, outputs["margin"] > 0),
        }
        csv.write_csv(pa.table(table), file)

    def decode(self, names: Array, pairs: Pairs, margins: Array) -> Columns:
        return _track_rows(names, pairs, clusters(pairs, margins > 0).tolist())

    def predict_file(
        self, path: Path, predict: PredictSets, warn: Callable[[str], None]
    ) -> Iterator[Columns]:
        # Imported here, because training does not need uproot.
        from preprocess.sources.sets.root_files import is_root, read_jets, root_files

        location, faults, usable, trackless = Location.of(path), Causes(), 0, 0
        if location.is_file() and not is_root(location) and path.suffix.lower() != ".root":
            yield from predict(self.layout.read(path))
            return
        for _, piece in read_jets(root_files(location), FEATURES, PIECE_ROWS):
            columns, rejected = _cluster_jets(piece, predict)
            for note in rejected[: max(0, JETS_NAMED - len(faults))]:
                warn(f"Jet {note.row} has no clusters: {note.reason}")
            faults.add(note.reason for note in rejected)
            usable += sum(number is not None for number in columns["cluster"])
            trackless += (track_counts(piece) == 0).sum()
            yield columns
        if (faults or trackless) and not usable:
            faults.add([NO_TRACK] * trackless)
            raise UserError(f"no jet of {path} could be predicted. {faults.commonest()}")
        if trackless:
            warn(f"{trackless:,} jet(s) have no track and so no row.")

    def answer_root_file(self, path: Path, predict: PredictSets) -> Iterator[Columns]:
        from preprocess.sources.sets.root_files import read_jets

        for _, piece in read_jets([Location.of(path)], FEATURES, PIECE_ROWS):
            columns, rejected = _cluster_jets(piece, predict)
            reasons = {note.row: note.reason for note in rejected}
            yield columns | {"error": [*map(reasons.get, columns["jet"])]}
            trackless = piece["row"].filter(track_counts(piece) == 0).to_pylist()
            yield {"jet": trackless, "error": [NO_TRACK] * len(trackless)}

    def labelled_rows(self, path: str, split: str) -> Iterator[Converted]:
        """Reads the files that are named for this split, or all if none has a split's name."""
        from preprocess.sources.sets.jets import BRANCHES, JetSource
        from preprocess.sources.sets.root_files import read_jets

        named = JetSource(DataSettings(source="jets", path=path)).files
        if not (files := [file for file, name in named.items() if name in (split, None)]):
            raise UserError(f"{path} has no file that is named for the split {split!r}")
        remark = None if any(named.values()) else ALL_ROWS_SCORED.format(path)
        for _, piece in read_jets(files, BRANCHES, PIECE_ROWS):
            yield replace(convert_jets(piece), remark=remark)


def _cluster_jets(piece: pa.Table, predict: PredictSets) -> tuple[Columns, list[RowNote]]:
    """A row for each track, and a note on each jet whose tracks get no cluster."""
    jets, numbers = checked_jets(piece), piece["row"].to_numpy()
    pairs = Pairs(track_counts(piece))
    sets = Sets(jets.usable["row"].to_numpy(), jets.sizes, jets.tracks)
    found = np.full(len(pairs.index_in_set), None)
    is_usable = np.isin(numbers, sets.names)[pairs.set_of_node]
    found[is_usable] = [number for part in predict(sets) for number in part["cluster"]]
    return _track_rows(numbers, pairs, found.tolist()), jets.rejected


def _closure(pairs: Pairs, is_edge: Array) -> Array:
    """[P] -> [P] the transitive closure: whether a path of edges joins the pair."""
    return np.equal(*clusters(pairs, is_edge)[pairs.ends])


def _track_rows(names: Array, pairs: Pairs, found: list[int | None]) -> Columns:
    return {
        "jet": names[pairs.set_of_node].tolist(),
        "track": pairs.index_in_set.tolist(),
        "cluster": found,
    }
