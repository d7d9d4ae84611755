"""From a molecule's vector, and numbers that describe its whole row, to the targets.

Shape letters: G molecules, C channels, N numbers, T targets.
"""

import torch
from torch import Tensor, nn

from pipeline.model_settings import ModelSettings

MAX_DEVIATIONS = 6.0  # A count that training hardly saw must not throw a prediction off.


class Head(nn.Module):
    """A linear map of the vector. With numbers, an MLP of both is added to it."""

    mean: Tensor  # [N]
    scale: Tensor  # [N]

    def __init__(self, size: ModelSettings, num_numbers: int, num_targets: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size.width, num_targets)
        self.mlp = None
        if num_numbers:
            self.register_buffer("mean", torch.zeros(num_numbers))
            self.register_buffer("scale", torch.ones(num_numbers))
            width, dropout = size.molecules.head_width, size.molecules.head_dropout
            self.mlp = nn.Sequential(
                nn.Linear(size.width + num_numbers, width),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(width, width),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(width, num_targets),
            )

    def fit_scales(self, numbers: Tensor) -> None:
        """[rows, N] of the training split. A constant teaches nothing, and is left out."""
        deviation, mean = torch.std_mean(numbers.double(), 0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(deviation > 0, 1 / deviation, 0))

    def forward(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        """[G, C], [G, N] -> [G, T]"""
        output: Tensor = self.linear(vectors)
        if self.mlp is None:
            return output
        scaled = ((numbers - self.mean) * self.scale).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return output + self.mlp(torch.cat([vectors, scaled], 1))
