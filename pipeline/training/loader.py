"""Which rows a worker sees at each step: a pure function of the seed, the step and the shards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.config.job import TrainSettings
from pipeline.tasks import SEED
from pipeline.training.distributed import Ranks
from preprocess.common.storage import fingerprint
from preprocess.shards.columns import Array
from preprocess.shards.reader import Split


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """Random state is never saved: each use derives its seed from the job's. The result has
    32 bits, which is all that torch's and NumPy's Mersenne twisters take."""
    return int(fingerprint([seed, purpose, *counters])[:8], 16)


class Seeds(Split):
    """The numbers of a task's seeds, as the rows that an epoch goes through."""

    def __init__(self, groups: Array) -> None:
        super().__init__([pa.table({SEED: np.arange(len(groups))})])
        self.groups = groups

    def entries(self, indices: Array) -> Array:
        return np.ones(len(indices), np.int32)  # The cap of a sample bounds each one's cost.


@dataclass(frozen=True)
class Loader:
    split: Split
    settings: TrainSettings
    seed: int
    ranks: Ranks

    def of_seeds(self, groups: Array | None) -> Self:
        """For training a task whose `seed_groups` are these."""
        return self if groups is None else replace(self, split=Seeds(groups))

    @property
    def micro_batches(self) -> int:
        """The same on every rank and at every step; some may be empty."""
        return math.ceil(self._rows_per_rank / self.settings.micro_batch_size)

    def position(self, step: int) -> tuple[int, int]:
        """The epoch, and the rows done in it, after `step` steps."""
        epoch, batch = divmod(step, self.settings.steps_per_epoch(len(self.split)))
        return epoch, batch * self._batch_rows

    def global_batch(self, step: int) -> Array:
        epoch, start = self.position(step)
        seed, rows = derive_seed(self.seed, "order", epoch), self.split
        order = _by_group(rows, seed) if isinstance(rows, Seeds) else _shuffled(len(rows), seed)
        return order[start : start + self._batch_rows]

    def rows_by_rank(self, step: int) -> list[Array]:
        """The global batch by rank. A step is as slow as its most loaded rank, so rows are
        assigned from the largest to the smallest, in snake order over the ranks."""
        batch, size = np.sort(self.global_batch(step)), self.ranks.size
        if size == 1:
            return [batch]
        batch = batch[np.argsort(-self.split.entries(batch), kind="stable")]
        round_number, position = np.divmod(np.arange(len(batch)), size)
        owner = np.where(round_number % 2, size - 1 - position, position)
        return [batch[owner == rank] for rank in range(size)]

    def rows_at(self, step: int) -> list[pa.Table]:
        """This rank's micro-batches of the step that follows `step` finished ones."""
        mine, parts = self.rows_by_rank(step)[self.ranks.rank], self.micro_batches
        return [self.split.take(mine[part::parts]) for part in range(parts)]

    def rows_in_order(self) -> Iterator[pa.Table]:
        """This rank's contiguous part of the split, in as many batches as every other rank has."""
        total, size = len(self.split), min(self._rows_per_rank, self.settings.micro_batch_size)
        batches = max(1, math.ceil(total / (size * self.ranks.size)))
        mine = np.array_split(np.arange(total), self.ranks.size)[self.ranks.rank]
        return map(self.split.take, np.array_split(mine, batches))

    @property
    def _batch_rows(self) -> int:
        return self.settings.batch_rows(len(self.split))

    @property
    def _rows_per_rank(self) -> int:
        return math.ceil(self.settings.batch_size / self.ranks.size)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int) -> Array:
    # RandomState, because NumPy promises that its stream will never change.
    order = np.arange(count, dtype=np.min_scalar_type(count))
    np.random.RandomState(seed).shuffle(order)
    return order


@lru_cache(maxsize=1)
def _by_group(seeds: Seeds, seed: int) -> Array:
    order = _shuffled(len(seeds), seed)
    return order[seeds.groups[order].argsort(kind="stable")]
