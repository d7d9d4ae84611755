"""Two graph networks of PyG's layers, which read the molecule task's own batches.

Shape letters: G molecules, N atoms, E directed edges, C channels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP, GINEConv, GPSConv, global_add_pool, global_mean_pool

from hot.classes import EDGE
from hot.cpu import Dropout
from pipeline.config.model import ModelSettings
from pipeline.tasks.molecules.head import Ends, Head
from pipeline.tasks.molecules.model import EntrySizes, MoleculeBatch, MoleculeModel

GPS_HEADS = 4
WIDTH_STEP = 8  # A multiple of the SIMD width and of the heads.


class Peer(MoleculeModel):
    """Our embeddings, layers that a subclass adds, the mean over atoms and a small MLP."""

    def __init__(self, config: ModelSettings, spec: dict[str, Any]) -> None:
        super().__init__(config, EntrySizes.of(spec))
        self.encoder = nn.Identity()  # `encode` takes its place.
        self.head = Head(config, Ends(0, 0, len(spec["targets"])))
        self.output = MLP([config.width] * 2, norm=None, plain_last=False)

    def prepare(self, batch: MoleculeBatch) -> MoleculeBatch:
        """Builds no attention indices, since a baseline does not use them."""
        return batch

    def embed(self, batch: MoleculeBatch) -> Tensor:
        """-> [G, C]"""
        structure, both_directions = batch.structure, self.embed_edges(batch)
        graph = structure.nodes_of[EDGE], both_directions, structure.batch, structure.num_graphs
        atoms = self.encode(self.embed_atoms(batch), *graph)
        return self.output(global_mean_pool(atoms, structure.batch, structure.num_graphs))

    def encode(self, x: Tensor, edges: Tensor, bonds: Tensor, batch: Tensor, count: int) -> Tensor:
        """[N, C], [2, E], [E, C], [N] each atom's molecule, G -> [N, C]"""
        raise NotImplementedError


class VirtualNodeGIN(Peer):
    def __init__(self, config: ModelSettings, spec: dict[str, Any]) -> None:
        super().__init__(config, spec)
        layers, widths = range(config.layers), [config.width] * 3
        self.convolutions = nn.ModuleList(GINEConv(MLP(widths), train_eps=True) for _ in layers)
        self.norms = nn.ModuleList(nn.BatchNorm1d(config.width) for _ in layers)
        self.virtual_node = nn.Parameter(torch.zeros(config.width))
        self.virtual_updates = nn.ModuleList(MLP(widths, plain_last=False) for _ in layers[1:])
        self.dropout = Dropout(config.dropout)

    def encode(self, x: Tensor, edges: Tensor, bonds: Tensor, batch: Tensor, count: int) -> Tensor:
        virtual = self.virtual_node.expand(count, -1)  # [G, C]
        for layer, (convolve, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            if layer:
                virtual = self.virtual_updates[layer - 1](
                    virtual + global_add_pool(x, batch, count)
                )
            update = norm(convolve(x + virtual.index_select(0, batch), edges, bonds)).relu()
            x = x + self.dropout(update)
        return x


class GPS(Peer):
    """It has no positional encoding, so that all models see the same features."""

    def __init__(self, config: ModelSettings, spec: dict[str, Any]) -> None:
        super().__init__(config, spec)
        self.layers = nn.ModuleList(
            GPSConv(config.width, GINEConv(MLP([config.width] * 3, norm=None)), heads=GPS_HEADS)
            for _ in range(config.layers)
        )

    def encode(self, x: Tensor, edges: Tensor, bonds: Tensor, batch: Tensor, count: int) -> Tensor:
        for layer in self.layers:
            x = layer(x, edges, batch, edge_attr=bonds)
        return x


PEERS: dict[str, type[Peer]] = {"GIN-VN": VirtualNodeGIN, "GPS": GPS}


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def build_peer(name: str, spec: dict[str, Any], parameters: int) -> Peer:
    """As deep as our model, and of the width that comes closest to this many parameters."""
    models: list[Peer] = []
    while not models or count_parameters(models[-1]) < parameters:
        width = WIDTH_STEP * (len(models) + 1)
        config = ModelSettings(**spec["architecture"] | {"width": width})
        models.append(PEERS[name](config, spec))
    return min(models, key=lambda model: abs(count_parameters(model) - parameters))
