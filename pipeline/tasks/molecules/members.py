"""Several molecule models that train side by side, on the same batches, and predict their mean.

Shape letters: K members, G molecules, T targets, C channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.tasks.molecules.batch import MoleculeBatch
from pipeline.tasks.molecules.model import MoleculeModel


class Members(nn.Module):
    """They share no weight, and each has its own loss, so that their errors partly cancel."""

    def __init__(self, members: Sequence[MoleculeModel]) -> None:
        super().__init__()
        # Fine-tuning replaces the module `head`, so the heads are stored under that name.
        self.head = nn.ModuleList(member.head for member in members)
        for member in members:
            del member.head
        self.bodies = nn.ModuleList(members)
        self.each = [*members]  # `bodies`, with their type

    def prepare(self, batch: MoleculeBatch) -> MoleculeBatch:
        return self.each[0].prepare(batch)

    def size_error(self, num_atoms: int) -> str | None:
        return self.each[0].size_error(num_atoms)

    def embed(self, batch: MoleculeBatch) -> Tensor:
        """-> [G, K C]"""
        return torch.cat([member.embed(batch) for member in self.each], 1)

    def forward(self, batch: MoleculeBatch) -> Tensor:
        """-> [K, G, T] in training, and otherwise the mean [G, T]"""
        parts = zip(self.each, self.head, strict=True)
        outputs = torch.stack([head(member.embed(batch), batch.numbers) for member, head in parts])
        return outputs if self.training else outputs.float().mean(0)


AnyModel = MoleculeModel | Members


def bodies_of(model: AnyModel) -> list[MoleculeModel]:
    return model.each if isinstance(model, Members) else [model]
