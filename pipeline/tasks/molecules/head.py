"""The prediction head: from a molecule's embedding, descriptors and extra inputs to the targets.

Shape letters: G molecules, C channels, N numbers, T targets.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.config.model import ModelSettings
from pipeline.tasks.inputs import Standardiser


class Ends(NamedTuple):
    """The head's input and output sizes. Its numbers are the descriptors, then the inputs."""

    descriptors: int
    inputs: int
    targets: int


class Head(Standardiser):
    """A linear map of the vector. With numbers, an MLP of both is added to it."""

    def __init__(self, config: ModelSettings, ends: Ends) -> None:
        num_numbers, num_targets = ends.descriptors + ends.inputs, ends.targets
        super().__init__(num_numbers)
        self.ends, self.dropout = ends, nn.Dropout(config.dropout)
        self.linear = nn.Linear(config.width, num_targets)
        self.mlp = None
        if num_numbers:
            width = config.molecules.head_width
            self.mlp = nn.Sequential(
                nn.Linear(config.width + num_numbers, width),
                nn.GELU(),
                self.dropout,
                nn.Linear(width, width),
                nn.GELU(),
                self.dropout,
                nn.Linear(width, num_targets),
            )

    def forward(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        """[G, C], [G, N] -> [G, T]"""
        output: Tensor = self.linear(vectors)
        if self.mlp is None:
            return output
        scaled = self.standardise(numbers)
        # Descriptors are redundant and get dropout. An input such as a temperature is not.
        descriptors, inputs = scaled.split([self.ends.descriptors, self.ends.inputs], 1)
        return output + self.mlp(torch.cat([vectors, self.dropout(descriptors), inputs], 1))
