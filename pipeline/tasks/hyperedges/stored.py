"""The training hypergraph as buffers. It is saved with the weights, as node inputs come from it.

Shape letters: N nodes of the model's set.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from pipeline.tasks.hyperedges.graph import TrainingGraph
from preprocess.shards.columns import Array, column_matrix
from preprocess.sources.hypergraphs.node_sets import NodeSets


@dataclass(frozen=True)
class GraphSizes:
    known_nodes: int  # all but those that occur in the test split alone
    nodes: int
    types: int
    is_ordered: bool  # Each type is a role, with its own position in a hyperedge.
    features: int
    hyperedges: int  # distinct, of the training split
    members: int

    @property
    def set_size(self) -> int:
        """The known nodes, and for each type one placeholder for all unknown nodes."""
        return self.known_nodes + self.types


class StoredGraph(nn.Module):
    members: Tensor
    sizes: Tensor
    copies: Tensor
    places: Tensor  # each node's index in the model's set
    types: Tensor  # [N]
    features: Tensor  # [N, features] standardised

    def __init__(self, sizes: GraphSizes) -> None:
        super().__init__()
        self.known_nodes = sizes.known_nodes
        lengths = {"members": sizes.members, "places": sizes.nodes, "types": sizes.set_size}
        lengths |= dict.fromkeys(["sizes", "copies"], sizes.hyperedges)
        for name, length in lengths.items():
            self.register_buffer(name, torch.zeros(length, dtype=torch.int32))
        self.register_buffer("features", torch.zeros(sizes.set_size, sizes.features))

    def fill(self, nodes: pa.Table, train: NodeSets) -> None:
        """Fills the buffers from the shards' node table and training rows."""
        known, types = self.known_nodes, nodes["type"].to_numpy().astype(np.int64)
        distinct, copies = train.distinct()
        arrays = {
            "members": distinct.members,
            "sizes": distinct.sizes,
            "copies": copies,
            "places": np.r_[:known, known + types[known:]],
            "types": np.r_[types[:known], : len(self.types) - known],
        }
        for name, array in arrays.items():
            self.get_buffer(name).copy_(torch.from_numpy(array))
        if self.features.shape[1]:
            features = np.ma.masked_invalid(column_matrix(nodes["features"])[:known])
            standard = (features - features.mean(0)) / features.std(0)  # Masked where it is 0 / 0.
            self.features[:known] = torch.from_numpy(standard.filled(0))

    @cached_property
    def node_types(self) -> Array:
        """The type of every node, known or not."""
        return self.arrays["types"][self.arrays["places"]]

    @cached_property
    def is_trained(self) -> Array:
        """Whether each node, known or not, is in a training hyperedge."""
        return self.graph.hyperedges.covers(len(self.places))

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """CPU copies of the buffers, for the loader. They are cached, so load the weights first."""
        return {
            name: buffer.cpu().numpy().astype(np.int64) for name, buffer in self.named_buffers()
        }

    @cached_property
    def graph(self) -> TrainingGraph:
        hyperedges = NodeSets(self.arrays["members"], self.arrays["sizes"])
        return TrainingGraph(hyperedges, self.arrays["copies"], len(self.types))
