"""Collates shard rows into batches, and masks the labels that the model must predict."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from pipeline.config.model import GraphSettings
from pipeline.tasks.graphs.baselines import propagated
from pipeline.tasks.graphs.batch import GraphBatch, Labels, PackedGraphs
from pipeline.tasks.graphs.ids import ids_within_graph
from pipeline.tasks.graphs.indexed import PIECES, AnyModel, IndexedGraphs, have_same_cells
from pipeline.tasks.graphs.node_model import NodeModel
from pipeline.tasks.targets import Targets
from preprocess.sources.graphs.rows import ASKED_COLUMNS, KNOWN_COLUMNS
from preprocess.sources.graphs.schema import Schema
from preprocess.sources.hypergraphs.node_sets import seeded


class _Scored(NamedTuple):
    rows: pa.Table
    model: AnyModel
    batch: GraphBatch


@dataclass
class Collator:
    schema: Schema
    targets: Targets
    settings: GraphSettings  # adjusted to the data by `specify`
    is_large: bool  # whether the graphs may be too large for a vector for each link or set
    _indexed: IndexedGraphs | None = None
    _scored: _Scored | None = None

    def for_prediction(self, rows: pa.Table, model: AnyModel) -> GraphBatch:
        asked, known = PackedGraphs(rows, self.schema).asked_and_known()
        return self._batch(self.indexed(rows, model), asked, known if model.reads_labels else None)

    def for_scoring(self, rows: pa.Table, model: AnyModel) -> GraphBatch:
        """Keeps the last batch, since each validation on a single graph repeats it."""
        if (last := self._scored) and last.model is model and have_same_cells(last.rows, rows):
            return last.batch
        self._scored = last = None
        packed, indexed = PackedGraphs(rows, self.schema), self.indexed(rows, model)
        asked, known = packed.asked_and_known()
        lines = packed.items("rows").to_numpy()
        reported = {"graph_id": packed.graph_ids(), "row": lines, "label": asked.values}
        reported |= ids_within_graph(packed)
        if self.settings.label_inputs and self.schema.level == "nodes":
            reported |= propagated(indexed.propagation, self.targets, known, asked.rows)
        batch = replace(self._batch(indexed, asked, known), for_reports=reported)
        self._scored = _Scored(rows, model, batch)
        return batch

    def for_training(self, rows: pa.Table, model: AnyModel, seed: int) -> GraphBatch:
        """If labels are inputs, a step masks some at random and takes the loss on those alone.
        The copies of a row are masked together, on every worker."""
        packed, share = PackedGraphs(rows, self.schema), self.settings.hidden_share
        labels, copies = packed.labels("asked", "targets"), packed.items("first_copies").to_numpy()
        is_known = (seeded(copies, seed) / 2.0**64 >= share) & self.settings.label_inputs
        indexed, known = self.indexed(rows, model), labels.take(is_known)
        if isinstance(model, NodeModel):  # Its other learners train on every label.
            return replace(self._batch(indexed, labels, known), hidden_share=share)
        return self._batch(indexed, labels.take(~is_known), known)

    def indexed(self, rows: pa.Table, model: AnyModel) -> IndexedGraphs:
        """Keeps the last, since training on a single graph repeats it."""
        last, labels = self._indexed, (*ASKED_COLUMNS, *KNOWN_COLUMNS)
        if last and last.model is model and have_same_cells(last.packed.rows, rows, labels):
            return last
        packed, hops = PackedGraphs(rows, self.schema), self.settings.label_hops
        self._indexed = indexed = IndexedGraphs(packed, model, self.targets, hops, self.is_large)
        return indexed

    def _batch(self, indexed: IndexedGraphs, asked: Labels, known: Labels | None) -> GraphBatch:
        graphs = indexed.in_pieces if self.is_large else indexed.graphs
        batch = labelled_batch(graphs, asked, self.targets)
        if indexed.sets:
            pieces = np.array_split(asked.rows, PIECES if self.is_large else 1)
            batch = replace(batch, sets=(*map(indexed.sets.take, pieces),))
        if known is None or not self.settings.label_inputs:
            return batch
        is_known = torch.from_numpy(np.isin(asked.rows, known.rows))
        return replace(batch, known=indexed.known(known), is_known=is_known)


def labelled_batch(graphs: Any, asked: Labels, targets: Targets) -> GraphBatch:
    """Without label inputs."""
    encoded, priors = map(torch.from_numpy, targets.encode(asked.values))
    return GraphBatch(
        graphs,
        None,
        torch.from_numpy(asked.rows),
        torch.zeros(len(asked.rows), dtype=torch.bool),
        encoded,
        priors,
        count=int((~np.isnan(asked.values)).sum()),
    )
