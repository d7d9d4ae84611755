"""The task of hyperedge prediction where a step samples. Its model reads the shards in place."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pipeline.tasks.hyperedges.incidence_task import IncidencePrediction
from pipeline.tasks.hyperedges.names import NodeNames
from pipeline.tasks.hyperedges.newer_graph import NewerGraph
from pipeline.tasks.hyperedges.sampled.mapped import MappedGraph, joined
from pipeline.tasks.hyperedges.sampled.model import SampledModel
from pipeline.tasks.hyperedges.sampled.view import FANOUT, SampledView
from pipeline.tasks.hyperedges.step_targets import StepTargets
from pipeline.tasks.sampling import sampled_places
from preprocess.shards.format import HYPEREDGES, NODES, TABLES
from preprocess.shards.reader import Split
from preprocess.sources.hypergraphs.index import index_tables
from preprocess.sources.hypergraphs.node_sets import MAX_PARTNERS, NodeSets


class SampledPrediction(IncidencePrediction):
    maps_shards = True
    most_scored_rows: Mapping[str, int] = {"valid": 2**11, "test": 2**14}

    def build_model(self) -> SampledModel:
        return SampledModel(self.config, self._sizes, self.spec["fanout"] or FANOUT)

    def map_shards(self, model: Any, splits: Mapping[str, Callable[[], Split]]) -> None:
        tables = {name: splits[name]() for name in (*TABLES, "valid") if name in splits}
        if HYPEREDGES not in tables:  # Those of release 0.1.0 are small.
            index = index_tables(joined(splits["train"]()), len(tables[NODES]))
            tables |= {name: Split([table]) for name, table in index.items()}
        model.read_from(MappedGraph(tables, self.spec["sizes"]["known_nodes"], self.is_ordered))
        self.names = NodeNames.of(model.stored.nodes)

    def start(self, model: Any, read: Callable[[str], pa.Table]) -> None:
        self._require_negatives(model, read)
        self._fit_features(model)

    def _step_targets(self, model: Any, seed: int) -> StepTargets[SampledView]:
        return StepTargets(model.view.for_step(seed), seed)

    def _trained_part(self, targets: NodeSets, seed: int) -> NodeSets:
        """A sample of a huge hyperedge's members stands for it."""
        places, counts = sampled_places(targets.keys(), targets.sizes, MAX_PARTNERS, seed)
        return NodeSets(targets.members[targets.starts.repeat(counts) + places], counts)

    def _within(self, model: Any, newer: NewerGraph) -> tuple[Self, Any]:
        task = type(self)(self.spec | {"sizes": newer.sizes})
        tables = {NODES: newer.nodes} | index_tables(newer.hyperedges, len(newer.nodes))
        other = task.build_model().eval()
        task.map_shards(other, {name: partial(Split, [table]) for name, table in tables.items()})
        other.load_state_dict(model.state_dict())
        other.embedding_rows = np.where(newer.numbers < 0, -1, model.embedding_rows[newer.numbers])
        return task, other
