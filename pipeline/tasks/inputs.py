"""How categories and numbers enter a model.

Shape letters: N numbers, C channels.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn

MAX_DEVIATIONS = 6.0  # A count that training hardly saw must not throw a prediction off.


class FeatureEmbedding(nn.Module):
    """The sum or mean of one embedding for each categorical feature, from a single table."""

    first_rows: Tensor

    def __init__(self, sizes: list[int], width: int, mode: str) -> None:
        super().__init__()
        *first_rows, total = accumulate(sizes, initial=0)
        self.register_buffer("first_rows", torch.tensor(first_rows), persistent=False)
        self.table = nn.EmbeddingBag(total, width, mode=mode)
        nn.init.normal_(self.table.weight, std=0.5)

    def forward(self, features: Tensor) -> Tensor:
        """[entries, features] -> [entries, C]"""
        embedded: Tensor = self.table(features + self.first_rows)
        return embedded


class Standardising(nn.Module):
    """A module that takes numbers, and keeps their scales in training."""

    mean: Tensor  # [N]
    scale: Tensor  # [N]

    def __init__(self, count: int) -> None:
        super().__init__()
        if count:
            self.register_buffer("mean", torch.zeros(count))
            self.register_buffer("scale", torch.ones(count))

    def fit_scales(self, numbers: Tensor) -> None:
        """[rows, N] of the training split. A constant teaches nothing, and is left out."""
        mean = numbers.double().nanmean(0).nan_to_num()
        deviation = (numbers - mean).square().nanmean(0).sqrt()
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(deviation > 0, 1 / deviation, 0))

    def standardised(self, numbers: Tensor) -> Tensor:
        """[rows, N]; NaN becomes the mean."""
        scaled = (numbers - self.mean) * self.scale
        return scaled.nan_to_num().clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)


class NumberEmbedding(Standardising):
    def __init__(self, count: int, width: int) -> None:
        super().__init__(count)
        self.linear = nn.Linear(count, width, bias=False)

    def forward(self, numbers: Tensor) -> Tensor:
        """[entries, N] -> [entries, C]"""
        return self.linear(self.standardised(numbers))
