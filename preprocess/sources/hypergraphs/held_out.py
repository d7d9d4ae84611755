"""Validation and test rows. They store their negatives, so all models are scored on the same.

Shape letters: N nodes, E hyperedges.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from preprocess.shards.columns import Array, list_column, matrix_column, narrow
from preprocess.sources.hypergraphs.negatives import NEGATIVES, NegativeSampler, with_negatives
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.pairs import BASELINES, baseline_scores

# The training split's pair counts [N, N], or what estimates the scores that they give
Baselines: TypeAlias = csr_array | Callable[[NodeSets], dict[str, Array]]
CANDIDATES = 1 + NEGATIVES  # of a row
MATCHED = "matched_"  # starts the names of the columns from `NegativeSampler.matched`


@dataclass(frozen=True)
class HeldOut:
    sampler: NegativeSampler
    seed: int
    baselines: Baselines
    is_new: Array  # [E] for each row that `complete` is given
    matched: NegativeSampler | None  # None if every node is in a training hyperedge

    def complete(self, rows: pa.Table) -> pa.Table:
        """Adds negatives and baseline scores to rows that have `row`, `number` and `members`."""
        added = self._drawn(rows, self.sampler)
        added["is_new"] = self.is_new.astype(np.uint8)
        added = {name: added[name] for name in ("negatives", "is_new", *BASELINES)}
        if self.matched:
            added |= {MATCHED + name: v for name, v in self._drawn(rows, self.matched).items()}
        return pa.table({name: rows[name] for name in rows.column_names} | added)

    def _drawn(self, rows: pa.Table, sampler: NegativeSampler) -> dict[str, pa.Array]:
        positives = NodeSets.from_column(rows["members"])
        negatives = sampler.draw(positives, rows["number"].to_numpy(), self.seed)
        candidates, known = with_negatives(positives, negatives, False), self.baselines
        is_exact = isinstance(known, csr_array)
        scores = baseline_scores(known, candidates) if is_exact else known(candidates)
        members = pa.array(narrow(negatives.members))
        return {"negatives": list_column(positives.sizes * NEGATIVES, members)} | {
            name: matrix_column(values.astype(np.float32).reshape(-1, CANDIDATES))
            for name, values in scores.items()
        }


def first_occurrences(keys: Array, old: Array) -> Array:
    """[E] True at the first copy of each hyperedge that is not among the `old` keys."""
    is_first = np.zeros(len(keys), bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    return is_first & ~np.isin(keys, old)


def stored_negatives(rows: pa.Table, prefix: str = "") -> NodeSets:
    joined = NodeSets.from_column(rows[prefix + "negatives"])
    return NodeSets(joined.members, (joined.sizes // NEGATIVES).repeat(NEGATIVES))
