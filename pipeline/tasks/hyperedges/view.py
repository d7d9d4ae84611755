"""What a step may ask of the hypergraph: without its targets and their copies, or as it was
earlier. `WholeView` answers exactly, and `SampledView` from capped samples.

Shape letters: N nodes, A nodes or keys that are asked about, P pairs, T candidates, M their
members, R rows of a table of nodes, D channels of a node's vector.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from pipeline.tasks.hyperedges.vectors import NodeVectors
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.node_sets import MappedKeys, NodeSets

HALF_LIVES = np.array([[0.04], [0.2]])  # of a recent copy's weight, in shares of the history


@dataclass(frozen=True)
class Surroundings:
    """Tables about some nodes. They may have rows for others too."""

    rows: Array  # [A] each node's row
    degrees: Array  # [R, 3] log(1 + x) of its hyperedges, their copies, and its neighbours
    recent: Array  # [R, 2] its copies by `recency`, or [R, 0] without times
    closest: csr_array  # [R, N] as `View.closest_rows`, with less weight on hubs
    vectors: NodeVectors | None
    smoothed: Tensor | None  # [R, D] of length 1


class Likeness(NamedTuple):
    """Vectors for finding the nodes whose features are most like a query's."""

    asked: Tensor  # [A, D]
    nodes: Array  # [R] those that may be found
    vectors: Tensor  # [R, D]


def recency(places: Array, moment: int) -> Array:
    """[2, any] the weights of copies at these places in the history, for each of `HALF_LIVES`"""
    return np.asarray(0.5 ** ((1 - places / max(moment - 1, 1)) / HALF_LIVES))


def hub_discount(log_degrees: Array) -> Array:
    """A shared neighbour says less if it has met everyone."""
    return np.asarray(1 / np.sqrt(1 + log_degrees**2))


class View(ABC):
    second_hops: int | None = None  # the most neighbours of a query whose own are retrieved

    @property
    @abstractmethod
    def types(self) -> Array:
        """[N]"""

    @property
    @abstractmethod
    def has_times(self) -> bool: ...

    @property
    @abstractmethod
    def keys(self) -> Array | MappedKeys:
        """Of all training hyperedges, visible or not."""

    @abstractmethod
    def without(self, hidden: NodeSets) -> Self:
        """For a hypergraph without times."""

    @abstractmethod
    def before(self, moment: int) -> Self:
        """For one with times. The moment is a place in the history."""

    @abstractmethod
    def arrivals(self) -> tuple[NodeSets, Array]:
        """The hyperedges, or a random sample of them, and the places at which they first appear."""

    @property
    @abstractmethod
    def hyperedges(self) -> NodeSets:
        """The visible ones, or a random sample of them."""

    @property
    @abstractmethod
    def popular(self) -> Array:
        """The known nodes, or the first of them, by falling degree."""

    @abstractmethod
    def degrees_of(self, nodes: Array) -> Array:
        """[A] each node's visible hyperedges"""

    @abstractmethod
    def neighbours_of(self, nodes: Array, below: Callable[[Array], Array]) -> Array:
        """[A] a random member of a random hyperedge of each node. `below` draws under limits."""

    @abstractmethod
    def copies_of(self, keys: Array) -> Array:
        """[A] how often the visible hyperedges hold each of these sets"""

    @abstractmethod
    def counts_of(self, first: Array, second: Array) -> Array:
        """[2, P] the hyperedges that two nodes share, and their copies. With times, two more rows
        count the copies by `recency`."""

    def have_met(self, first: Array, second: Array) -> Array:
        return np.asarray(self.counts_of(first, second)[0] > 0)

    @abstractmethod
    def count_one_larger(self, sets: NodeSets) -> tuple[Array, Array]:
        """The hyperedges that are a set and one more node: [M] for each set without one of its
        members, and [T] for the whole."""

    @abstractmethod
    def pair_rows(self, nodes: Array) -> csr_array:
        """[A, N] log(1 + x) of the hyperedges that each node shares with another"""

    @abstractmethod
    def closest_rows(self, nodes: Array) -> csr_array:
        """`pair_rows` with few enough entries in a row that a hub costs no more."""

    @abstractmethod
    def around(self, nodes: Array) -> Surroundings: ...

    @abstractmethod
    def likeness(self, nodes: Array) -> Likeness | None:
        """None without features."""

    @abstractmethod
    def step_sampler(self, targets: NodeSets) -> NegativeSampler:
        """For the negatives of a step with these targets. A node whose hyperedges are all out of
        sight looks unseen, so it is matched as one."""
