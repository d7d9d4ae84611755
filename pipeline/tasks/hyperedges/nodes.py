"""What a model of hyperedges knows of its nodes, whether it holds its hypergraph or maps it.

Shape letters: N nodes, A those that are asked about, F features.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.node_sets import MappedKeys, find


class EitherKeys(NamedTuple):
    """Two sorted lists of keys. Its `find` only tells whether one of them has a key."""

    first: Array | MappedKeys
    second: Array

    def find(self, values: Array) -> Array:
        return np.asarray(np.maximum(find(self.first, values), find(self.second, values)))


class ModelNodes(ABC):
    known_nodes: int  # all but those that occur in the test split alone
    is_ordered: bool  # Each type is a role, with its own position in a hyperedge.

    @property
    @abstractmethod
    def node_types(self) -> Array:
        """[N]"""

    @property
    @abstractmethod
    def is_trained(self) -> Array:
        """[N] whether each node is in a training hyperedge"""

    @property
    @abstractmethod
    def seen_keys(self) -> Array | MappedKeys:
        """Of the hyperedges of training and validation."""

    @abstractmethod
    def in_model(self, nodes: Array) -> Array:
        """[A] each node's number in the model's views"""

    @abstractmethod
    def features_of(self, nodes: Array) -> Tensor:
        """[A, F] of known nodes, on the CPU, with NaN for a blank"""

    @cached_property
    def all_are_trained(self) -> bool:
        return bool(self.is_trained.all())

    def held_out_sampler(self, members: Array) -> NegativeSampler:
        """For the negatives of rows with these members. Validation knows nothing of the test
        split, not even its nodes."""
        return self._held_out_samplers[bool(np.any(members >= self.known_nodes))]

    @cached_property
    def _held_out_samplers(self) -> list[NegativeSampler]:
        return [
            NegativeSampler(self.node_types[:count], self.seen_keys).matched(
                self.is_trained[:count], self.known_nodes
            )
            for count in (self.known_nodes, None)
        ]
