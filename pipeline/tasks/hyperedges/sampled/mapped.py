"""The training hypergraph as it lies in its shards. A process holds a few numbers for each node.

Shape letters: N nodes, A those that are asked about, F features.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from pipeline.tasks.hyperedges.nodes import EitherKeys, ModelNodes
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.shards.csr import Csr, Values
from preprocess.shards.format import HYPEREDGES, INCIDENCES, NODES
from preprocess.shards.reader import Split
from preprocess.sources.hypergraphs.index import KEY, PLACES
from preprocess.sources.hypergraphs.negatives import Pools
from preprocess.sources.hypergraphs.node_sets import NodeSets

POPULAR, LEAST_OF_A_TYPE = 4096, 128
DRAWABLE = 2**15  # hyperedges. They are sorted by a hash, so the first are a random sample.


class MappedGraph(ModelNodes):
    def __init__(self, tables: Mapping[str, Split], known_nodes: int, is_ordered: bool) -> None:
        """`tables` are those of `sources.hypergraphs.index`, the nodes, and the held-out splits."""
        self.known_nodes, self.is_ordered, self._tables = known_nodes, is_ordered, tables
        self.nodes, hyperedges = tables[NODES].joined(), tables[HYPEREDGES].joined()
        self.of_nodes = Csr(tables[INCIDENCES].joined()["hyperedges"])
        self.members, self.keys = Csr(hyperedges["members"]), Values(hyperedges[KEY])
        self.copies = Values(hyperedges["copies"])
        self.places = Csr(hyperedges[PLACES]) if PLACES in hyperedges.column_names else None
        self.rows = int(pc.sum(hyperedges["copies"]).as_py())

    @cached_property
    def node_types(self) -> Array:
        return np.asarray(self.nodes["type"].to_numpy().astype(np.int32))

    @cached_property
    def degrees(self) -> Array:
        """[N] each node's hyperedges"""
        lists = self._tables[INCIDENCES].joined()["hyperedges"]
        return np.asarray(pc.list_value_length(lists).to_numpy())

    @cached_property
    def earlier_degrees(self) -> Array:
        """[N] a moment times 2³², plus the node's degree before it"""
        return np.zeros(len(self.degrees), np.int64)

    @cached_property
    def is_trained(self) -> Array:
        return self.degrees > 0

    @cached_property
    def seen_keys(self) -> EitherKeys:
        return EitherKeys(self.keys, self._keys_of("valid"))

    @cached_property
    def test_keys(self) -> Array:
        return self._keys_of("test")

    def _keys_of(self, split: str) -> Array:
        tables = self._tables[split].tables if split in self._tables else []
        keys = [NodeSets.from_column(table["members"]).keys() for table in tables]
        return np.sort(np.concatenate([np.zeros(0, np.uint64), *keys]))

    @cached_property
    def by_type(self) -> NodeSets:
        """The known nodes of each type."""
        return Pools.of(self.node_types[: self.known_nodes]).nodes

    @cached_property
    def popular(self) -> Array:
        """The known nodes of highest degree, with some of each type, by falling degree."""
        degrees, types = self.degrees[: self.known_nodes], self.node_types[: self.known_nodes]
        counts = np.bincount(types)
        each = max(LEAST_OF_A_TYPE, POPULAR // np.count_nonzero(counts))
        nodes = np.lexsort([-degrees, types])[positions_in_runs(counts) < each]
        return np.asarray(nodes[np.lexsort([nodes, -degrees[nodes]])])

    @cached_property
    def drawable(self) -> NodeSets:
        """The first `DRAWABLE` hyperedges."""
        return NodeSets(*self.members.whole(np.arange(min(DRAWABLE, len(self.members)))))

    def first_places(self, hyperedges: Array) -> Array:
        assert self.places is not None
        return self.places.items(hyperedges, np.zeros(len(hyperedges), np.int64))

    def in_model(self, nodes: Array) -> Array:
        return nodes

    def features_of(self, nodes: Array) -> Tensor:
        return torch.from_numpy(self._features[nodes])

    @cached_property
    def _features(self) -> Values:
        return Values(self.nodes["features"])
