"""Node features as vectors whose dot products say how alike two nodes are.

Shape letters: N nodes, F features, D channels.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from pipeline.tasks.node_features import FeatureScales

MAX_CHANNELS = 128


@dataclass(frozen=True)
class NodeVectors:
    sparse: csr_array  # [N, F] of the sparse columns, weighted by their rarity
    reduced: Tensor  # [N, D] of all columns

    @cached_property
    def for_cosines(self) -> csr_array:
        """For the baseline. A few dense columns would swamp the sparse ones."""
        return self.sparse if self.sparse.nnz else csr_array(self.reduced.numpy())


class FeatureReduction(FeatureScales):
    """Weighs sparse columns by inverse document frequency, and keeps the principal components."""

    weights: Tensor  # [F]
    centre: Tensor  # [F]
    components: Tensor  # [F, D]

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.register_buffer("weights", torch.ones(count))
        self.register_buffer("centre", torch.zeros(count))
        self.register_buffer("components", torch.eye(count, min(count, MAX_CHANNELS)))

    def fit_scales(self, numbers: Tensor) -> None:
        super().fit_scales(numbers)
        rarity = ((1 + len(numbers)) / (0.5 + numbers.nan_to_num().count_nonzero(0))).log()
        self.weights.copy_(rarity * self.is_sparse)
        rows = sum(self._parts(numbers), torch.zeros(()))
        self.centre.copy_(rows.mean(0))
        if len(self.centre) > MAX_CHANNELS:
            with torch.random.fork_rng([]):
                torch.manual_seed(0)
                *_, found = torch.svd_lowrank(rows - self.centre, min(MAX_CHANNELS, len(rows)), 4)
            self.components.copy_(F.pad(found, (0, MAX_CHANNELS - found.shape[1])))

    def vectors(self, numbers: Tensor) -> NodeVectors:
        """[N, F] on the CPU. A node without features gets zeros."""
        sparse, dense = self._parts(numbers)
        has_features = ~numbers.isnan().all(1, keepdim=True)
        reduced = (sparse + dense - self.centre.cpu()) @ self.components.cpu() * has_features
        # The direction of a long vector is what counts, and the size of a few measurements too.
        reduced = F.normalize(reduced) if len(self.centre) > MAX_CHANNELS else reduced
        return NodeVectors(csr_array(sparse.numpy()), reduced)

    def _parts(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """[N, F] each: the sparse columns and the dense ones, in rows of about length 1"""
        scaled, is_dense = self.standardise(numbers), ~self.is_sparse.cpu()
        dense = scaled * is_dense / is_dense.sum().clamp_min(1).sqrt()
        return F.normalize(scaled * self.weights.cpu()), dense
