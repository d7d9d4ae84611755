"""From a molecule's vector, and numbers that describe its whole row, to the targets.

Shape letters: G molecules, C channels, N numbers, T targets.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.model_settings import ModelSettings

MAX_DEVIATIONS = 6.0  # A count that training hardly saw must not throw a prediction off.


class Ends(NamedTuple):
    """How many of each a head takes and gives. Its numbers are the descriptors, then the inputs."""

    descriptors: int
    inputs: int
    targets: int


class Head(nn.Module):
    """A linear map of the vector. With numbers, an MLP of both is added to it."""

    mean: Tensor  # [N]
    scale: Tensor  # [N]

    def __init__(self, size: ModelSettings, ends: Ends) -> None:
        super().__init__()
        num_numbers, num_targets = ends.descriptors + ends.inputs, ends.targets
        self.ends, self.dropout = ends, nn.Dropout(size.dropout)
        self.linear = nn.Linear(size.width, num_targets)
        self.mlp = None
        if num_numbers:
            self.register_buffer("mean", torch.zeros(num_numbers))
            self.register_buffer("scale", torch.ones(num_numbers))
            width = size.molecules.head_width
            self.mlp = nn.Sequential(
                nn.Linear(size.width + num_numbers, width),
                nn.GELU(),
                self.dropout,
                nn.Linear(width, width),
                nn.GELU(),
                self.dropout,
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
        # Descriptors can stand in for each other. A temperature cannot, so it is never dropped.
        descriptors, inputs = scaled.split([self.ends.descriptors, self.ends.inputs], 1)
        return output + self.mlp(torch.cat([vectors, self.dropout(descriptors), inputs], 1))
