"""The candidates of each true hyperedge: itself, negatives of each kind, and wrong completions.

Shape letters: R rows, which are the positives, T candidates.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from operator import add
from typing import NamedTuple

import numpy as np
import torch

from pipeline.tasks import Outputs
from pipeline.tasks.hyperedges import retrieval
from pipeline.tasks.hyperedges.evidence import likeness
from pipeline.tasks.hyperedges.hard_negatives import KINDS, MAX_GROWN, hard_negatives
from pipeline.tasks.hyperedges.incidence_model import IncidenceBatch, IncidenceModel
from pipeline.tasks.hyperedges.view import Surroundings, View
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.negatives import NEGATIVES, NegativeSampler
from preprocess.sources.hypergraphs.node_sets import (
    MappedKeys,
    NodeSets,
    below,
    find,
    seeded,
    splitmix64,
)

TRAINING_NEGATIVES, TRAINING_COMPLETIONS = 2, 6  # of each kind, and in all, for one positive


class Columns(NamedTuple):
    """Which of a row's candidates are what. Its positive is the first."""

    negatives: int  # of each kind

    @property
    def hard(self) -> slice:
        return slice(1, 1 + len(KINDS) * self.negatives)

    @property
    def completions(self) -> slice:
        return slice(self.hard.stop, None)


TRAINING, HELD_OUT = Columns(TRAINING_NEGATIVES), Columns(NEGATIVES)


class Block(NamedTuple):
    """The same number of sets for each row, row after row."""

    sets: NodeSets
    width: int


def side_by_side(blocks: list[Block]) -> Block:
    rows, firsts = (
        len(blocks[0].sets) // blocks[0].width,
        np.cumsum([0, *(len(b.sets) for b in blocks)]),
    )
    indices = np.hstack(
        [
            np.arange(*ends).reshape(rows, b.width)
            for ends, b in zip(pairwise(firsts), blocks, strict=True)
        ]
    )
    return Block(reduce(add, (b.sets for b in blocks)).take(indices.ravel()), indices.shape[1])


@dataclass(frozen=True)
class Rivals:
    """Draws what the positives compete with."""

    model: IncidenceModel
    view: View
    positives: NodeSets
    added: Array  # [R] the place of the member that completion must find

    @classmethod
    def of(
        cls, model: IncidenceModel, view: View, positives: NodeSets, numbers: Array, seed: int
    ) -> "Rivals":
        return cls(model, view, positives, below(seeded(numbers, seed), positives.sizes))

    def negatives(self, sampler: NegativeSampler, count: int, seed: int) -> list[Block]:
        kinds = hard_negatives(self.view, sampler, self.positives, count, seed)
        return [Block(sets, count) for sets in kinds]

    def for_training(self, sampler: NegativeSampler, seed: int) -> list[Block]:
        negatives = self.negatives(sampler, TRAINING.negatives, seed)
        # A row whose member is not retrieved will not be ranked either.
        nodes = np.where(
            (self.retrieved == self.answers[:, None]).any(1)[:, None], self.retrieved, -1
        )
        draws = splitmix64(seeded(self.positives.keys(), seed)[:, None] + nodes.astype(np.uint64))
        chosen = np.lexsort([draws, nodes < 0])[:, :TRAINING_COMPLETIONS]
        return [*negatives, self.completed(np.take_along_axis(nodes, chosen, 1))]

    @property
    def answers(self) -> Array:
        return self.positives.members[self.positives.starts + self.added]

    @cached_property
    def retrieved(self) -> Array:
        return self._found_by(retrieval.retrieve)

    def _found_by(self, find_nodes: retrieval.Finder) -> Array:
        """[R, RETRIEVED] padded with -1"""
        small = np.flatnonzero(self.positives.sizes <= MAX_GROWN)
        sets, added = self.positives.take(small), self.added[small]
        found = np.full((len(self.positives), retrieval.RETRIEVED), -1)
        found[small] = find_nodes(self.view, retrieval.queries_for(self.model.stored, sets, added))
        return found

    def completed(self, nodes: Array) -> Block:
        return Block(retrieval.with_place(self.positives, self.added, nodes), nodes.shape[1])

    def batch(
        self, others: list[Block], forbidden: Array | MappedKeys | None = None
    ) -> tuple[IncidenceBatch, Surroundings]:
        """One of `others` is left out if it is its row's positive, or has a `forbidden` key."""
        rows, (sets, width) = len(self.positives), side_by_side([Block(self.positives, 1), *others])
        keys = sets.keys().reshape(rows, width)
        is_kept = keys != keys[:, :1]
        is_kept &= forbidden is None or find(forbidden, keys) < 0
        is_kept[:, 0] = True
        table = np.where(is_kept, is_kept.cumsum().reshape(keys.shape) - 1, -1)
        added = self.added[is_kept.nonzero()[0]]
        batch, around = self.model.batch(self.view, sets.take(np.flatnonzero(is_kept)), added)
        return replace(batch, table=torch.from_numpy(table), count=rows), around

    def held_out(self, papers: NodeSets, others: Block) -> IncidenceBatch:
        """The paper's negatives come last. The batch stores the baselines' scores and ranks."""
        rows, hard = len(self.positives), HELD_OUT.hard
        batch, around = self.batch([others, Block(papers, NEGATIVES)])
        members, sizes = (t.numpy() for t in (batch.candidates.members[0], batch.candidates.sizes))
        table, sets = batch.table.numpy()[:, : hard.stop], NodeSets(members, sizes)
        first_columns = batch.candidates.evidence[:, 0].numpy()
        scores = {"size": sizes, "pair_counts": np.minimum.reduceat(first_columns, sets.starts)}
        stored: Outputs = {f"hard_{name}": values[table] for name, values in scores.items()}
        if around.vectors:
            scored = sets.take(table.ravel())
            cosines = scored.means(likeness(around.vectors.for_cosines, scored)[1])
            stored["hard_cosine"] = cosines.reshape(table.shape)
        keys = np.c_[self.positives.keys(), others.sets.keys().reshape(rows, others.width)]
        stored["keys"] = keys[:, : hard.stop]
        if keys.shape[1] > hard.stop:
            stored["is_completion"] = self._is_wrong(keys[:, hard.stop :])
            stored["is_retrieved"] = (self.retrieved == self.answers[:, None]).any(1)
            nodes = self._found_by(retrieval.by_pair_counts)
            is_answer = nodes == self.answers[:, None]
            ahead = self._is_wrong(self.completed(nodes).sets.keys().reshape(nodes.shape)).cumsum(1)
            stored["pair_counts_rank"] = np.where(is_answer, 1 + ahead, np.inf).min(1)
        return replace(batch, stored=stored)

    def _is_wrong(self, keys: Array) -> Array:
        """[R, any] of completions. One that training has is right too, and does not count."""
        return (keys != self.positives.keys()[:, None]) & (find(self.view.keys, keys) < 0)
