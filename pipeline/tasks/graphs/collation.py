"""Collates shard rows into batches, and masks the labels that the model must predict."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from pipeline.config.model import GraphSettings
from pipeline.tasks.encoders import prepare_encoder
from pipeline.tasks.graphs.batch import GraphBatch, KnownLabels, Labels, PackedGraphs
from pipeline.tasks.graphs.entries import Entries, entries_of
from pipeline.tasks.graphs.label_propagation import LabelPropagation
from pipeline.tasks.graphs.model import GraphModel
from pipeline.tasks.targets import Targets
from preprocess.sources.graphs.schema import Schema
from preprocess.sources.graphs.sheets import ID_COLUMNS
from preprocess.sources.hypergraphs.node_sets import seeded


class _Indices(NamedTuple):
    key: list[bytes]
    entries: Entries
    propagation: LabelPropagation | None


@dataclass
class Collator:
    schema: Schema
    targets: Targets
    settings: GraphSettings  # adjusted to the data by `specify`
    triples_as_hubs: bool = False
    _last: _Indices | None = None

    @property
    def has_vote(self) -> bool:
        has_one_categorical_target = self.targets.is_regression.tolist() == [False]
        return (
            has_one_categorical_target
            and self.schema.level == "nodes"
            and self.settings.label_inputs
        )

    def for_scoring(self, rows: pa.Table, model: GraphModel) -> GraphBatch:
        packed = PackedGraphs(rows, self.schema)
        asked, known = packed.labels("asked", "targets"), packed.labels("known", "known_targets")
        indices = self._indices(packed, model)
        lines = packed.items("rows").to_numpy()
        reported = {"graph_id": packed.graph_ids(), "row": lines, "label": asked.values}
        if self.has_vote and indices.propagation:
            classes, priors = known.values[:, 0], self.targets.class_priors(0)
            reported["vote"] = indices.propagation.vote(known.rows, classes, asked.rows, priors)
        return replace(self._batch(packed, indices, asked, known), for_reports=reported)

    def for_training(self, rows: pa.Table, model: GraphModel, seed: int) -> GraphBatch:
        """If labels are inputs, a step masks some at random and takes the loss on those alone.
        The copies of a row are masked together, on every worker."""
        packed = PackedGraphs(rows, self.schema)
        labels, copies = packed.labels("asked", "targets"), packed.items("first_copies").to_numpy()
        draws = seeded(copies, seed) / 2.0**64
        is_known = (draws >= self.settings.hidden_share) & self.settings.label_inputs
        indices = self._indices(packed, model)
        return self._batch(packed, indices, labels.take(~is_known), labels.take(is_known))

    def _batch(
        self, packed: PackedGraphs, indices: _Indices, asked: Labels, known: Labels
    ) -> GraphBatch:
        targets, priors = map(torch.from_numpy, self.targets.encode(asked.values))
        return GraphBatch(
            indices.entries,
            {level: packed.features(level) for level in ID_COLUMNS},
            torch.from_numpy(packed.counts["nodes"])[:, None].float(),
            self._known(packed, indices.propagation, known) if indices.propagation else None,
            torch.from_numpy(asked.rows),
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

    def _indices(self, packed: PackedGraphs, model: GraphModel) -> _Indices:
        """Caches the last batch's indices, since training on a single graph repeats them."""
        nodes, (sets, is_directed) = packed.counts["nodes"], packed.sets()
        key = [array.tobytes() for array in (nodes, sets.members, sets.sizes, is_directed)]
        if (indices := self._last) is None or indices.key != key:
            with torch.inference_mode(False):
                entries = entries_of(
                    nodes, sets, is_directed, self.settings.order, self.triples_as_hubs
                )
            prepare_encoder(model.encoder, entries.structure)
            graph = LabelPropagation(sets, nodes.sum()) if self.settings.label_inputs else None
            self._last = indices = _Indices(key, entries, graph)
        return indices
