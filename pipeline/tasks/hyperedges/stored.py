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
from pipeline.tasks.hyperedges.nodes import ModelNodes
from pipeline.tasks.hyperedges.whole_view import WholeView
from preprocess.shards.columns import Array, column_matrix
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.splits import TIME

BLANK = torch.finfo(torch.float32).max  # A checkpoint with a NaN would count as diverged.


@dataclass(frozen=True)
class GraphSizes:
    known_nodes: int  # all but those that occur in the test split alone
    nodes: int
    types: int
    is_ordered: bool  # Each type is a role, with its own position in a hyperedge.
    features: int
    hyperedges: int  # distinct, of the training split
    members: int
    timed_rows: int = 0  # of training, if the model reads their times
    held_out: int | None = None  # rows of validation, for a model that draws its own negatives

    @property
    def set_size(self) -> int:
        """The known nodes, and for each type one placeholder for all unknown nodes."""
        return self.known_nodes + self.types


class StoredGraph(nn.Module, ModelNodes):
    members: Tensor
    sizes: Tensor
    copies: Tensor
    places: Tensor  # each node's index in the model's set
    types: Tensor  # [N]
    features: Tensor  # [N, features] standardised, unless the model has scales of its own
    history: Tensor  # the distinct hyperedge of each training row, in the order of time
    held_out: Tensor  # the keys of validation's hyperedges

    def __init__(self, sizes: GraphSizes) -> None:
        super().__init__()
        self.known_nodes, self.is_ordered = sizes.known_nodes, sizes.is_ordered
        self._standardises = sizes.held_out is None
        if sizes.held_out is not None:
            self.register_buffer("held_out", torch.zeros(sizes.held_out, dtype=torch.int64))
        lengths = {"members": sizes.members, "places": sizes.nodes, "types": sizes.set_size}
        lengths |= dict.fromkeys(["sizes", "copies"], sizes.hyperedges)
        lengths |= {"history": sizes.timed_rows} if sizes.timed_rows else {}
        for name, length in lengths.items():
            self.register_buffer(name, torch.zeros(length, dtype=torch.int32))
        self.register_buffer("features", torch.zeros(sizes.set_size, sizes.features))

    def fill(self, nodes: pa.Table, rows: pa.Table) -> None:
        """Fills the buffers from the shards' node table and training rows."""
        known, types = self.known_nodes, nodes["type"].to_numpy().astype(np.int64)
        distinct, copies = (train := NodeSets.from_column(rows["members"])).distinct()
        arrays = {
            "members": distinct.members,
            "sizes": distinct.sizes,
            "copies": copies,
            "places": np.r_[:known, known + types[known:]],
            "types": np.r_[types[:known], : len(self.types) - known],
        }
        if hasattr(self, "history"):
            order = rows[TIME].to_numpy().argsort(kind="stable")
            arrays["history"] = distinct.keys().searchsorted(train.keys()[order])
        for name, array in arrays.items():
            self.get_buffer(name).copy_(torch.from_numpy(array))
        if self.features.shape[1] and not self._standardises:
            given = torch.tensor(column_matrix(nodes["features"])[:known])
            self.features[:known], self.features[known:] = given.nan_to_num(BLANK), BLANK
        elif self.features.shape[1]:
            features = np.ma.masked_invalid(column_matrix(nodes["features"])[:known])
            standard = (features - features.mean(0)) / features.std(0)  # Masked where it is 0 / 0.
            self.features[:known] = torch.from_numpy(standard.filled(0))

    def in_model(self, nodes: Array) -> Array:
        return np.asarray(self.arrays["places"][nodes])

    def features_of(self, nodes: Array) -> Tensor:
        given = self.features[torch.from_numpy(nodes)].cpu()
        return given.masked_fill(given == BLANK, torch.nan)

    def hold_out(self, valid: NodeSets) -> None:
        self.held_out.copy_(torch.from_numpy(valid.keys().view(np.int64)))

    @cached_property
    def seen_keys(self) -> Array:
        return np.union1d(self.graph.keys, self.arrays["held_out"].view(np.uint64))

    @cached_property
    def view(self) -> WholeView:
        return WholeView(
            self.graph, self.arrays["types"], self.known_nodes, self.arrays.get("history")
        )

    @cached_property
    def node_types(self) -> Array:
        return self.arrays["types"][self.arrays["places"]]

    @cached_property
    def is_trained(self) -> Array:
        return self.graph.hyperedges.covers(len(self.places))

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """CPU copies of the buffers, for the loader. They are cached, so load the weights first."""
        buffers = ((name, values) for name, values in self.named_buffers() if name != "features")
        return {name: values.cpu().numpy().astype(np.int64) for name, values in buffers}

    @cached_property
    def graph(self) -> TrainingGraph:
        hyperedges = NodeSets(self.arrays["members"], self.arrays["sizes"])
        return TrainingGraph(hyperedges, self.arrays["copies"], len(self.types))
