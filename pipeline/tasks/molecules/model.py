"""A packed batch of molecules, and the models that read it.

Shape letters: G molecules, N atoms, B bonds, T targets, K eigenvectors, C channels.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from hot import Encoder, EquivariantMLP, SparseTensor, Structure
from pipeline.model_settings import ModelSettings
from pipeline.tasks.molecules.positions import laplacian_positions
from preprocess.errors import UserError
from preprocess.graphs import Array, Graphs, column_matrix

DEGREES = 16  # Higher degrees share the last embedding.
MAX_DENSE_ATOMS = 2000  # Softmax is quadratic in a molecule's size, and eigenvectors are cubic.


@dataclass(frozen=True)
class MoleculeBatch:
    structure: Structure
    atoms: Tensor  # [N, 10] OGB's features, then the number of bonds
    bonds: Tensor  # [B, 3]
    labels: Tensor  # [G, T]; NaN where there is none
    count: int  # labels that are not NaN
    rows: Array  # [G] row numbers in the source
    positions: Tensor | None = None  # [N, K], for the Laplacian baseline

    def to(self, device: torch.device) -> Self:
        moved = {
            name: held.to(device)
            for name in ("structure", "atoms", "bonds", "labels", "positions")
            if (held := getattr(self, name)) is not None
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
    """Atom embeddings and an encoder into the graph. Subclasses add what they know of the bonds."""

    encoder: Encoder | EquivariantMLP

    def __init__(self, size: ModelSettings, atom_sizes: list[int]) -> None:
        super().__init__()
        self.atoms = FeatureEmbedding([*atom_sizes, DEGREES], size.width, "sum")
        self.is_dense = size.kind == "laplacian" or (
            size.kind == "encoder" and size.attention == "softmax"
        )

    def size_error(self, num_atoms: int) -> str | None:
        if self.is_dense and num_atoms > MAX_DENSE_ATOMS:
            return (
                f"a molecule has {num_atoms} atoms; with softmax attention or Laplacian positions "
                f"the limit is {MAX_DENSE_ATOMS}"
            )
        return None

    def prepare(self, batch: MoleculeBatch) -> MoleculeBatch:
        """Adds all that `forward` derives from the bonds, so that the loader does that work."""
        largest = int(batch.structure.batch.bincount(minlength=1).max())
        if error := self.size_error(largest):
            raise UserError(error)
        self.encoder.prepare(batch.structure)
        return batch


class SecondOrderModel(MoleculeModel):
    """Atoms and bonds are entries, of the paper's Transformer or of MLPπ."""

    def __init__(
        self, size: ModelSettings, atom_sizes: list[int], bond_sizes: list[int], num_targets: int
    ) -> None:
        super().__init__(size, atom_sizes)
        self.bonds = FeatureEmbedding(bond_sizes, size.width, "mean")
        self.encoder = _encoder(size, 2, num_targets)

    def forward(self, batch: MoleculeBatch) -> Tensor:
        """-> [G, T]"""
        both_directions = self.bonds(batch.bonds).repeat(2, 1)
        x = SparseTensor({1: self.atoms(batch.atoms), 2: both_directions}, batch.structure)
        y: SparseTensor = self.encoder(x)
        return y.graphs


class LaplacianModel(MoleculeModel):
    """A first-order Transformer. It sees the bonds only through degrees and eigenvectors."""

    def __init__(self, size: ModelSettings, atom_sizes: list[int], num_targets: int) -> None:
        super().__init__(size, atom_sizes)
        self.eigenvectors = size.eigenvectors
        self.positions = nn.Linear(size.eigenvectors, size.width, bias=False)
        self.encoder = _encoder(size, 1, num_targets)

    def prepare(self, batch: MoleculeBatch) -> MoleculeBatch:
        structure = super().prepare(batch).structure
        positions = laplacian_positions(structure.batch, structure.nodes_of[2], self.eigenvectors)
        return replace(batch, positions=positions)

    def forward(self, batch: MoleculeBatch) -> Tensor:
        """-> [G, T]"""
        positions, structure = batch.positions, batch.structure
        assert positions is not None
        if self.training:  # An eigenvector's sign is arbitrary, so the model must not rely on it.
            flips = positions.new_empty(structure.num_graphs, self.eigenvectors).bernoulli_(0.5)
            positions = positions * (1 - 2 * flips)[structure.batch]
        atoms = self.atoms(batch.atoms) + self.positions(positions)
        y: SparseTensor = self.encoder(SparseTensor({1: atoms}, structure))
        return y.graphs


def _encoder(size: ModelSettings, order: int, num_targets: int) -> Encoder | EquivariantMLP:
    orders = [order] * (size.layers + 1) + [0]
    if size.kind == "mlp":
        return EquivariantMLP(orders, size.width, size.width, num_targets, dropout=size.dropout)
    return Encoder(
        orders,
        in_width=size.width,
        out_width=num_targets,
        kernel=size.attention == "kernel",
        **size.model_dump(exclude={"kind", "attention", "layers", "eigenvectors"}),
    )
