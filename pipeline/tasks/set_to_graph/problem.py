"""The interface of the task's two problems: Delaunay triangulation, and vertex finding in jets.

Shape letters: G sets, N nodes, P pairs i < j, F features. A margin is a logit less the threshold.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from pipeline.tasks import Columns, Outputs
from pipeline.tasks.set_to_graph.tables import Layout, Sets
from preprocess.common.errors import UserError
from preprocess.shards.columns import Array
from preprocess.sources import Converted
from preprocess.sources.sets.pairs import Pairs

PredictSets = Callable[[Sets], Iterator[Columns]]


class Problem(ABC):
    layout: ClassVar[Layout]
    selection_metric: ClassVar[str]
    output_columns: ClassVar[dict[str, type]]

    def fit(self, nodes: Array) -> Any:
        """Statistics of the training split's nodes [N, F], as JSON for `scale`."""
        return None

    @abstractmethod
    def scale(self, pairs: Pairs, nodes: Array, fitted: Any) -> Array:
        """Normalises the nodes: [N, F] -> [N, F]."""

    @abstractmethod
    def for_reports(self, rows: pa.Table) -> Outputs:
        """The columns that the metrics and the artifacts need, besides the sizes and labels."""

    @abstractmethod
    def score(self, pairs: Pairs, labels: Array, is_edge: Array) -> Array:
        """[P], [P] -> [G] the selection metric of each set."""

    @abstractmethod
    def metrics(self, pairs: Pairs, outputs: Outputs) -> dict[str, float]: ...

    @abstractmethod
    def plot(self, split: str, pairs: Pairs, outputs: Outputs, folder: Path) -> None: ...

    def write_predictions(self, pairs: Pairs, outputs: Outputs, file: Path) -> None:  # noqa: B027
        """Writes the labels and predictions of a split, if its rows are the user's."""

    @abstractmethod
    def decode(self, names: Array, pairs: Pairs, margins: Array) -> Columns:
        """[G], [P] -> the output columns."""

    @abstractmethod
    def predict_file(
        self, path: Path, predict: PredictSets, warn: Callable[[str], None]
    ) -> Iterator[Columns]: ...

    def answer_root_file(self, path: Path, predict: PredictSets) -> Iterator[Columns]:
        raise UserError(f"{path.name} is a ROOT file, which only a model of jets reads")

    @abstractmethod
    def labelled_rows(self, path: str, split: str) -> Iterator[Converted]: ...
