"""A packed batch of molecules, and the model that reads it.

Shape letters: G molecules, N atoms, B bonds, T targets, C channels.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from hot import Encoder, SparseTensor, Structure
from pipeline.model_settings import ModelSettings
from preprocess.graphs import Array, Graphs, column_matrix

DEGREES = 16  # Higher degrees share the last embedding.


@dataclass(frozen=True)
class MoleculeBatch:
    structure: Structure
    atoms: Tensor  # [N, 10] OGB's features, then the number of bonds
    bonds: Tensor  # [B, 3]
    labels: Tensor  # [G, T]; NaN where there is none
    count: int  # labels that are not NaN
    rows: Array  # [G] row numbers in the source

    def to(self, device: torch.device) -> Self:
        moved = {
            name: getattr(self, name).to(device)
            for name in ("structure", "atoms", "bonds", "labels")
        }
        return replace(self, **moved)


def collate_molecules(rows: pa.Table, num_targets: int) -> MoleculeBatch:
    graphs = Graphs.from_table(rows)
    members = graphs.members_across_batch()
    degrees = np.bincount(members, minlength=len(graphs.nodes)).clip(max=DEGREES - 1)
    molecule_of_atom = np.arange(len(rows)).repeat(graphs.node_counts)
    if "targets" in rows.column_names:
        labels, numbers = column_matrix(rows["targets"]), rows["row"].to_numpy()
    else:
        labels, numbers = np.full((len(rows), num_targets), np.nan), np.arange(len(rows))
    return MoleculeBatch(
        structure=Structure.from_bonds(
            torch.from_numpy(molecule_of_atom), len(rows), torch.from_numpy(members).view(-1, 2).T
        ),
        atoms=torch.from_numpy(np.column_stack([graphs.nodes, degrees])),
        bonds=torch.from_numpy(graphs.hyperedge_features.astype(np.int64)),
        labels=torch.tensor(labels, dtype=torch.float32),
        count=int((~np.isnan(labels)).sum()),
        rows=numbers,
    )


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


class MoleculeModel(nn.Module):
    def __init__(
        self, size: ModelSettings, atom_sizes: list[int], bond_sizes: list[int], num_targets: int
    ) -> None:
        super().__init__()
        self.atoms = FeatureEmbedding([*atom_sizes, DEGREES], size.width, "sum")
        self.bonds = FeatureEmbedding(bond_sizes, size.width, "mean")
        self.encoder = Encoder(
            orders=[2] * (size.layers + 1) + [0],
            in_width=size.width,
            out_width=num_targets,
            **size.model_dump(exclude={"layers"}),
        )

    def forward(self, batch: MoleculeBatch) -> Tensor:
        """-> [G, T]"""
        both_directions = self.bonds(batch.bonds).repeat(2, 1)
        x = SparseTensor({1: self.atoms(batch.atoms), 2: both_directions}, batch.structure)
        y: SparseTensor = self.encoder(x)
        return y.graphs
