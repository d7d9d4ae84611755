"""Which hyperedges a training step predicts, and from what. It mirrors the held-out splits.

Without times, the step's rows are hidden, with their copies. With times, the step goes back to a
random moment, and predicts hyperedges that first appear after it.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from pipeline.tasks.hyperedges.view import GraphView
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.node_sets import NodeSets, below, seeded

EARLIEST, HORIZON = 0.4, 0.2  # shares of the distinct hyperedges, by first appearance


@dataclass(frozen=True)
class StepTargets:
    whole: GraphView
    seed: int

    def view(self, all_rows: pa.Table) -> GraphView:
        if (history := self.whole.history) is None:
            return replace(self.whole, hidden=self.of(all_rows)[0])
        return replace(self.whole, history=history[: self._coming[0]])

    def of(self, rows: pa.Table) -> tuple[NodeSets, Array]:
        """Positives, and a number for each. A row is kept by the chance 1 / its copies, since a
        held-out hyperedge counts once too."""
        sets, numbers = NodeSets.from_column(rows["members"]), rows["number"].to_numpy()
        kept = np.flatnonzero(self._below(numbers, self.whole.copies_of(sets.keys()), 1) == 0)
        if (history := self.whole.history) is None:
            return sets.take(kept), numbers[kept]
        drawn = self._coming[self._below(numbers[kept], len(self._coming), 2)]
        return self.whole.graph.hyperedges.take(history[drawn]), numbers[kept]

    @cached_property
    def _coming(self) -> Array:
        """The places in the history at which the next hyperedges first appear."""
        assert self.whole.history is not None
        firsts = np.sort(np.unique(self.whole.history, return_index=True)[1])
        earliest, count = int(EARLIEST * len(firsts)), max(1, int(HORIZON * len(firsts)))
        (start,) = earliest + self._below(np.zeros(1, int), len(firsts) - earliest - count // 2, 3)
        return firsts[start : start + count]

    def _below(self, numbers: Array, limits: Array | int, purpose: int) -> Array:
        return below(seeded(numbers, self.seed + purpose), limits)
