"""Which hyperedges a training step predicts, and from what. It mirrors the held-out splits.

Without times, the step's rows are hidden, with their copies. With times, the step goes back to a
random moment, and predicts hyperedges that first appear after it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from pipeline.tasks.hyperedges.view import View
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.node_sets import NodeSets, below, seeded

EARLIEST, HORIZON = 0.4, 0.2  # shares of the distinct hyperedges, by first appearance
V = TypeVar("V", bound=View)


@dataclass(frozen=True)
class StepTargets(Generic[V]):
    whole: V
    seed: int

    def view(self, targets: NodeSets) -> V:
        """`targets` are those of all ranks."""
        if self.whole.has_times:
            return self.whole.before(self._coming[1])
        return self.whole.without(targets)

    def of(self, rows: pa.Table) -> tuple[NodeSets, Array]:
        """Positives, and a number for each. A row is kept by the chance 1 / its copies, since a
        held-out hyperedge counts once too."""
        sets, numbers = NodeSets.from_column(rows["members"]), rows["number"].to_numpy()
        kept = np.flatnonzero(self._below(numbers, self.whole.copies_of(sets.keys()), 1) == 0)
        if not self.whole.has_times:
            return sets.take(kept), numbers[kept]
        coming, _ = self._coming
        return coming.take(self._below(numbers[kept], len(coming), 2)), numbers[kept]

    @cached_property
    def _coming(self) -> tuple[NodeSets, int]:
        """The hyperedges that appear next after a random moment, and that moment."""
        hyperedges, places = self.whole.arrivals()
        earliest, count = int(EARLIEST * len(places)), max(1, int(HORIZON * len(places)))
        (start,) = earliest + self._below(np.zeros(1, int), len(places) - earliest - count // 2, 3)
        chosen = places.argsort()[start : start + count]
        return hyperedges.take(chosen), int(places[chosen[0]])

    def _below(self, numbers: Array, limits: Array | int, purpose: int) -> Array:
        return below(seeded(numbers, self.seed + purpose), limits)
