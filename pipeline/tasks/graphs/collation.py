"""Collates shard rows into batches, and masks the labels that the model must predict."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from pipeline.config.model import GraphSettings
from pipeline.tasks.graphs.batch import GraphBatch, KnownLabels, Labels, PackedGraphs
from pipeline.tasks.graphs.label_propagation import LabelPropagation
from pipeline.tasks.graphs.model import GraphModel
from pipeline.tasks.graphs.node_model import NodeModel
from pipeline.tasks.targets import Targets
from preprocess.shards.format import encode_shard
from preprocess.sources.graphs.rows import ASKED_COLUMNS, KNOWN_COLUMNS
from preprocess.sources.graphs.schema import Schema
from preprocess.sources.hypergraphs.node_sets import seeded

AnyModel = GraphModel | NodeModel


class _Indices(NamedTuple):
    key: tuple[AnyModel, bytes]
    graphs: Any
    propagation: LabelPropagation | None


@dataclass
class Collator:
    schema: Schema
    targets: Targets
    settings: GraphSettings  # adjusted to the data by `specify`
    _last: _Indices | None = None

    @property
    def has_vote(self) -> bool:
        has_one_categorical_target = self.targets.is_regression.tolist() == [False]
        return (
            has_one_categorical_target
            and self.schema.level == "nodes"
            and self.settings.label_inputs
        )

    def for_prediction(self, rows: pa.Table, model: AnyModel) -> GraphBatch:
        packed = PackedGraphs(rows, self.schema)
        return self._batch(packed, self._indices(packed, model), *packed.asked_and_known())

    def for_scoring(self, rows: pa.Table, model: AnyModel) -> GraphBatch:
        packed = PackedGraphs(rows, self.schema)
        asked, known = packed.asked_and_known()
        indices = self._indices(packed, model)
        lines = packed.items("rows").to_numpy()
        reported = {"graph_id": packed.graph_ids(), "row": lines, "label": asked.values}
        if self.has_vote and indices.propagation:
            classes, priors = known.values[:, 0], self.targets.class_priors(0)
            reported["vote"] = indices.propagation.vote(known.rows, classes, asked.rows, priors)
            spread = indices.propagation.spread(known.rows, classes, priors)
            reported["propagated"] = spread[asked.rows]
        return replace(self._batch(packed, indices, asked, known), for_reports=reported)

    def for_training(self, rows: pa.Table, model: AnyModel, seed: int) -> GraphBatch:
        """If labels are inputs, a step masks some at random and takes the loss on those alone.
        The copies of a row are masked together, on every worker."""
        packed = PackedGraphs(rows, self.schema)
        labels, copies = packed.labels("asked", "targets"), packed.items("first_copies").to_numpy()
        draws = seeded(copies, seed) / 2.0**64
        is_known = (draws >= self.settings.hidden_share) & self.settings.label_inputs
        indices = self._indices(packed, model)
        known = labels.take(is_known)
        if isinstance(model, NodeModel):  # Its other learners train on every label.
            return self._batch(packed, indices, labels, known)
        return self._batch(packed, indices, labels.take(~is_known), known)

    def _batch(
        self, packed: PackedGraphs, indices: _Indices, asked: Labels, known: Labels
    ) -> GraphBatch:
        targets, priors = map(torch.from_numpy, self.targets.encode(asked.values))
        return GraphBatch(
            indices.graphs,
            self._known(packed, indices.propagation, known) if indices.propagation else None,
            torch.from_numpy(asked.rows),
            torch.from_numpy(np.isin(asked.rows, known.rows)),
            targets,
            priors,
            count=int((~np.isnan(asked.values)).sum()),
        )

    def _known(self, packed: PackedGraphs, graph: LabelPropagation, known: Labels) -> KnownLabels:
        level = self.schema.level
        own = np.zeros((packed.counts[level].sum(), self.targets.width + 1), np.float32)
        own[known.rows] = np.c_[self.targets.centred(known.values), np.ones(len(known.rows))]
        at_nodes = own
        if level != "nodes":
            first = packed.counts["edges"].sum() * (level == "hyperedges")
            at_nodes = graph.incidence[first : first + len(own)].T @ own
        around = graph.propagate(at_nodes, self.settings.label_hops)
        return KnownLabels(torch.from_numpy(own), torch.from_numpy(around))

    def _indices(self, packed: PackedGraphs, model: AnyModel) -> _Indices:
        """Caches the last batch's indices, since training on a single graph repeats them."""
        key = model, encode_shard(packed.rows.drop_columns([*ASKED_COLUMNS, *KNOWN_COLUMNS]))
        if (indices := self._last) is None or indices.key != key:
            with torch.inference_mode(False):
                graphs, propagation = model.prepare(packed), None
            if self.settings.label_inputs:
                propagation = LabelPropagation(packed.sets()[0], packed.counts["nodes"].sum())
            self._last = indices = _Indices(key, graphs, propagation)
        return indices
