"""PyG's graphs as tables. PyG is never imported: a caller who passes a graph has imported it.

Shape letters: R rows of one table in all graphs, C columns.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from pipeline.api.tables import Tables, matching
from pipeline.tasks.graphs.task import GraphProperties
from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.sources.graphs.sheets import GRAPH_ID, NODE_ID, SPLIT, numbered
from preprocess.tables.csv_table import listed

FEATURES = {"nodes": ["x", "pos", "z"], "edges": ["edge_attr", "edge_weight", "edge_type"]}
LABELS = ["y", "edge_label"]
MASKS = {"train_mask": "train", "val_mask": "valid", "valid_mask": "valid", "test_mask": "test"}
_WIDEST: dict[str, Any] = {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.int64}
# What the same columns are called in a model that was trained from files.
_OTHER_NAMES = {
    "x": ["node_feat", "node_attribute"],
    "edge_attr": ["e", "edge_feat", "edge_attribute"],
    "y": ["label"],
    "edge_label": ["label", "y"],
}


def pyg_graphs(data: Any) -> list[Any] | None:
    """The graphs of a `Data`, `Batch`, dataset or list. None for any other object."""
    if (pyg := sys.modules.get("torch_geometric.data")) is None:
        return None
    if isinstance(data, pyg.Batch):
        data = data.to_data_list()
    is_many = isinstance(data, list | tuple | pyg.Dataset | torch.utils.data.Subset)
    graphs = [*data] if is_many else [data]
    if not any(isinstance(graph, pyg.data.BaseData) for graph in graphs):
        return None
    for index, graph in enumerate(graphs):
        name = f"data[{index}]" if is_many else "data"
        if not isinstance(graph, pyg.Data) or type(graph).__name__ == "HyperGraphData":
            hint = "; call its to_homogeneous()" * isinstance(graph, pyg.HeteroData)
            raise UserError(f"{name} is a {type(graph).__name__}, and only Data is read{hint}")
        if "x_s" in graph or "x_t" in graph or isinstance(graph.x, tuple | list):
            raise UserError(f"{name} is bipartite; number all its nodes together, with one x")
        if graph.edge_index is None and ("adj_t" in graph or "adj" in graph):
            raise UserError(f"{name} has an adjacency matrix; give its edges as edge_index")
        if graph.batch is not None and len(graph.batch.unique()) > 1:
            raise UserError(f"{name} joins several graphs by `batch`; pass a Batch or a list")
    return graphs


def for_training(given: list[Any], settings: DataSettings) -> Tables:
    graphs = _Graphs.of(given)
    named = [re.sub(r"^\w+\.|_[\d*]+$", "", target) for target in settings.targets or []]
    key = next((key for key in [*named, *LABELS] if key in LABELS and graphs.has(key)), None)
    if key is None:
        raise UserError("the graphs have no labels to learn: neither y nor edge_label")
    level, features = graphs.level_of(key), graphs.features()
    labels = _chosen(_columns(graphs.matrix(key, level), key), key, settings.targets or [key])
    groups = {name: columns for found in features.values() for name, columns in found.items()}
    categories = {n: [*c] for n, c in (groups | {key: labels}).items() if _is_integer(c)}
    is_binary = labels.isin([0, 1]) | labels.isna()
    numbers = {} if key in categories else {key: [*labels.columns[~is_binary.all()]]}
    of_edges = [*features["edges"].values(), *[labels] * (level == "edges")]
    implied = {
        "targets": [f"{level}.{key}"],
        "directed": graphs.is_directed(of_edges),
        "categories": _unclaimed(categories, settings.numbers, groups | {key: labels}),
        "numbers": _unclaimed(numbers, settings.categories, {key: labels}),
    }
    labels = _without_negative_classes(labels, matching(settings.numbers, [*labels]))
    if (splits := graphs.splits(level)) is not None:
        if "train" not in splits:
            raise UserError("the graphs have masks, but no train_mask that selects anything")
        labels = labels[splits != ""].reindex(labels.index).assign(**{SPLIT: splits})
    features[level][key] = labels
    read = {*groups, *MASKS, key, "edge_index", "num_nodes"}
    unread = sorted({*given[0].keys()} - read)
    return graphs.tables(features, implied, [f"Not read: {listed(unread)}."] * bool(unread))


def for_prediction(given: list[Any], task: GraphProperties) -> Tables:
    """With masks, the model gets only the training labels, as in the test metrics."""
    graphs, schema, level = _Graphs.of(given), task.schema, task.schema.level
    label_inputs, inputs = task.config.graphs.label_inputs, task.spec["settings"].get("inputs")
    features = graphs.features()
    for table, found in features.items():
        read = [field.name for field in schema.features[table]]
        for key, columns in found.items():
            found[key] = columns = _named_as(columns, key, read)
            # Training leaves out what data.inputs omits, and integers that never repeat.
            if 0 < columns.columns.isin(read).sum() < columns.shape[1] and not (
                inputs or _is_integer(columns)
            ):
                raise UserError(f"{key} has {columns.shape[1]} columns; the model reads fewer")
    keys = LABELS[::-1] if level == "edges" else LABELS[:1]
    keys.sort(key=lambda key: not schema.targets[0].name.startswith(key))
    if label_inputs and level in features and (own := next(filter(graphs.has, keys), None)):
        names = [target.name for target in schema.targets]
        labels = _named_as(_columns(graphs.matrix(own, level), own), own, names)
        measured = [target.name for target in schema.targets if target.kind == "regression"]
        labels = _without_negative_classes(labels, measured)
        if (splits := graphs.splits(level)) is not None:
            labels = labels[splits == "train"].reindex(labels.index)
        features[level][own] = labels
    return graphs.tables(features, {}, [])


@dataclass(frozen=True)
class _Graphs:
    graphs: list[Any]
    counts: dict[str, list[int]]  # each graph's rows in each table
    ids: dict[str, pd.DataFrame]

    @classmethod
    def of(cls, graphs: list[Any]) -> "_Graphs":
        nodes, edges = [graph.num_nodes or 0 for graph in graphs], []
        for index, graph in enumerate(graphs):
            ends = np.zeros((2, 0), int) if graph.edge_index is None else _array(graph.edge_index)
            if ends.size and (ends.ndim != 2 or len(ends) != 2 or ends.dtype.kind != "i"):
                raise UserError(f"graph {index}: edge_index should be integers of shape [2, edges]")
            if len(outside := ends[(ends < 0) | (ends >= nodes[index])]):
                raise UserError(
                    f"graph {index} has {nodes[index]} nodes, but its edge_index names node "
                    f"{outside[0]}; if it is bipartite, number all its nodes together"
                )
            edges.append(ends.reshape(2, -1).astype(np.int64))
        counts = {"graphs": [1] * len(graphs), "nodes": nodes, "edges": [e.shape[1] for e in edges]}
        source, target = np.hstack(edges)
        ids = {
            "graphs": {},
            "nodes": {NODE_ID: positions_in_runs(np.array(nodes))},
            "edges": {"source": source, "target": target},
        }
        frames = {
            level: pd.DataFrame({GRAPH_ID: np.arange(len(graphs)).repeat(counts[level]), **own})
            for level, own in ids.items()
        }
        return cls(graphs, counts, frames)

    def has(self, key: str) -> bool:
        return any(key in graph for graph in self.graphs)

    def level_of(self, key: str) -> str:
        """As in PyG, `y` is of the nodes if there are as many nodes as edges."""
        if key == "edge_label":
            if self.has("edge_label_index"):
                raise UserError(
                    "edge_label_index is not read: label the edges of edge_index or, to predict "
                    "links, give the job hypergraph a list of pairs"
                )
            return "edges"
        shapes = {i: _array(g[key]).shape for i, g in enumerate(self.graphs) if key in g}
        for level, counts in self.counts.items():
            if all((shape or (1,))[0] == counts[index] for index, shape in shapes.items()):
                return level
        if len(shapes) > 1 and len({*shapes.values()}) == 1 and len(min(shapes.values())) == 1:
            return "graphs"  # Several targets, written as [C] and not as [1, C].
        fits = [i for i, shape in shapes.items() if shape[:1] != (self.counts["nodes"][i],)]
        raise UserError(
            f"{key} needs one row for each graph, node or edge, but in graph {fits[0]}, of "
            f"{self.counts['nodes'][fits[0]]} nodes and {self.counts['edges'][fits[0]]} edges, "
            f"its shape is {[*shapes[fits[0]]]}"
        )

    def matrix(self, key: str, level: str) -> Array:
        """[R, C] of 64-bit integers or floats."""
        parts: list[Array] = []
        for index, (graph, count) in enumerate(zip(self.graphs, self.counts[level], strict=True)):
            if not count:
                continue
            if key not in graph:
                raise UserError(f"graph {index} has no {key}, as others have")
            values = np.atleast_1d(_array(graph[key]))
            if values.dtype.kind not in "if":
                raise UserError(f"graph {index}: {key} should be a tensor of real numbers")
            if len(values) != count and not (level == "graphs" and values.ndim == 1):
                raise UserError(
                    f"graph {index}: {key} has {len(values)} rows, and needs {count}: "
                    f"one for each of the {level}"
                )
            parts.append(values.reshape(count, -1))
            if (width := parts[-1].shape[1]) != parts[0].shape[1]:
                raise UserError(
                    f"graph {index}: {key} has {width} columns, and {parts[0].shape[1]} before it"
                )
        return np.vstack(parts) if parts else np.zeros((0, 0))

    def features(self) -> dict[str, dict[str, pd.DataFrame]]:
        return {
            level: {
                key: _columns(self.matrix(key, level), key)
                for key in filter(self.has, FEATURES.get(level, []))
            }
            for level in self.ids
        }

    def splits(self, level: str) -> Array | None:
        """[R] The split of each row, which is blank if no mask selects it."""
        keys, splits = [*filter(self.has, MASKS)], np.full(len(self.ids[level]), "", object)
        for key in keys:
            if (mask := self.matrix(key, level)).shape[1] != 1:
                raise UserError(
                    f"{key} has {mask.shape[1]} values for each of the {level}, and needs one; of "
                    f"several splits choose one, as in data.{key} = data.{key}[:, 0]"
                )
            if not np.isin(mask, [0, 1]).all():
                raise UserError(f"{key} should hold True and False, not indices")
            if len(twice := np.flatnonzero((is_in := mask[:, 0] == 1) & (splits != ""))):
                raise UserError(f"{self.find(level, twice[0])} is in {key} and in another mask")
            splits[is_in] = MASKS[key]
        return splits if keys else None

    def is_directed(self, attributes: list[pd.DataFrame]) -> bool:
        """Whether some edge has no reverse with the same attributes."""
        edges = pd.concat([self.ids["edges"], *attributes], axis=1)
        reverses = edges.assign(source=edges["target"], target=edges["source"])
        forth, back = (pd.util.hash_pandas_object(e + 0, index=False) for e in (edges, reverses))
        return not forth.isin(back).all()

    def find(self, level: str, row: int) -> str:
        graph = self.ids[level][GRAPH_ID].iloc[row]
        if level == "graphs":
            return f"graph {graph}"
        own = f"{level.removesuffix('s')} {row - sum(self.counts[level][:graph])}"
        return own + f" of graph {graph}" * (len(self.graphs) > 1)

    def tables(
        self,
        columns: dict[str, dict[str, pd.DataFrame]],
        settings: dict[str, Any],
        remarks: list[str],
    ) -> Tables:
        frames = {k: pd.concat([ids, *columns[k].values()], axis=1) for k, ids in self.ids.items()}
        return Tables(frames, self.find, settings, self.ids, remarks)


def _array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to_dense()
        values = (values.double() if values.is_floating_point() else values).numpy()
    array = np.asarray(values)
    return array.astype(_WIDEST.get(array.dtype.kind, object))


def _columns(matrix: Array, key: str) -> pd.DataFrame:
    return numbered(pd.DataFrame(matrix), key)


def _chosen(labels: pd.DataFrame, key: str, targets: list[str]) -> pd.DataFrame:
    """The other columns of `y` are left out, since a table would make them features."""
    columns, kept = [*labels], set[str]()
    for target in targets:
        name = target.rpartition(".")[2]
        if not (found := columns if name == key else matching([name], columns)):
            raise UserError(f"data.targets: {target!r} is not among the labels, {listed(columns)}")
        kept.update(found)
    return labels.loc[:, labels.columns.isin(kept)]


def _is_integer(columns: pd.DataFrame) -> bool:
    return bool(columns.size) and columns.dtypes.iloc[0].kind == "i"


def _without_negative_classes(labels: pd.DataFrame, measured: Sequence[str]) -> pd.DataFrame:
    if not _is_integer(labels):
        return labels
    return labels.mask((labels < 0) & ~labels.columns.isin(measured))


def _unclaimed(
    chosen: dict[str, list[str]], claimed: list[str], groups: dict[str, pd.DataFrame]
) -> list[str]:
    """The chosen columns that the caller has not declared otherwise, as patterns where possible."""
    found = []
    for key, names in chosen.items():
        taken = {*matching(claimed, names)}
        free = [name for name in names if name not in taken]
        found += [f"{key}_*"] if len(free) == groups[key].shape[1] > 1 else free
    return found


def _named_as(columns: pd.DataFrame, key: str, read: list[str]) -> pd.DataFrame:
    """Names the columns as the model does, which may count them from 0."""
    for stem in [key, *_OTHER_NAMES.get(key, [])]:
        if f"{stem}_0" in read:
            return columns.set_axis([f"{stem}_{i}" for i in range(columns.shape[1])], axis=1)
        if any(re.fullmatch(rf"{stem}(_\d+)?", name) for name in read):
            return _columns(columns.to_numpy(), stem)
    return columns
