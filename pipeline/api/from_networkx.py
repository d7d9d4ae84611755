"""NetworkX's graphs as tables. NetworkX is never imported: a caller who passes one has done so."""

import sys
from numbers import Integral
from typing import Any

import pandas as pd

from pipeline.api.tables import Tables, object_column, plain
from preprocess.common.errors import UserError
from preprocess.settings import SPLIT_NAMES
from preprocess.sources.graphs.linking import plain_ids
from preprocess.sources.graphs.schema import Schema
from preprocess.sources.graphs.sheets import GRAPH_ID, ID_COLUMNS, SPLIT
from preprocess.tables.csv_table import plain_name


def networkx_graphs(data: Any) -> list[Any] | None:
    """A graph, or a list's graphs. None for any other object."""
    if (networkx := sys.modules.get("networkx")) is None:
        return None
    graphs = [*data] if isinstance(data, list | tuple) else [data]
    are_graphs = [isinstance(graph, networkx.Graph) for graph in graphs]
    if not any(are_graphs):
        return None
    if not all(are_graphs):
        raise UserError(f"data[{are_graphs.index(False)}] is not a NetworkX graph, as others are")
    return graphs


def for_training(graphs: list[Any], directed: bool) -> Tables:
    """`directed` says that the caller's settings or the model read edges so."""
    directed = directed or any(graph.is_directed() for graph in graphs)
    rows: dict[str, list[tuple[Any, ...]]] = {"graphs": [], "nodes": [], "edges": []}
    for index, graph in enumerate(graphs):
        if directed and not graph.is_directed():
            raise UserError(
                f"graph {index} is undirected, and edges are read as directed here; "
                "pass its to_directed()"
            )
        written = _written_ids([*graph])
        rows["graphs"].append(((index,), (index,), graph.graph))
        rows["nodes"] += [((index, n), (index, written[n]), d) for n, d in graph.nodes(data=True)]
        keys = {"keys": True} if graph.is_multigraph() else {}
        for source, target, *key, attributes in graph.edges(data=True, **keys):
            ends = index, written[source], written[target]
            rows["edges"].append(((index, source, target, *(key or [0])), ends, attributes))

    frames, ids = {}, {}
    for level, found in rows.items():
        own, as_written, attributes = zip(*found, strict=True) if found else ((), (), ())
        has_keys = level == "edges" and any(graph.is_multigraph() for graph in graphs)
        ids[level] = _frame(own, [*ID_COLUMNS[level], *["key"] * has_keys])
        frames[level] = pd.concat(
            [_frame(as_written, ID_COLUMNS[level]), _attributes(level, attributes)], axis=1
        )

    def find(level: str, row: int) -> str:
        graph, *names = ids[level].iloc[row]
        if not names:
            return f"graph {graph}"
        own = f"node {names[0]!r}" if level == "nodes" else f"edge {tuple(names)!r}"
        return own + f" of graph {graph}" * (len(graphs) > 1)

    return Tables(frames, find, {"directed": directed}, ids)


def for_prediction(graphs: list[Any], schema: Schema) -> Tables:
    """With an attribute `split`, the model gets only the training labels."""
    tables = for_training(graphs, schema.directed)
    if (frame := tables.frames.get(schema.level)) is None:
        return tables
    for table, rows in [(frame, frame.index), (tables.frames["graphs"], frame[GRAPH_ID])]:
        if columns := [name for name in table if plain_name(str(name)) == SPLIT]:
            splits = plain(table[columns]).iloc[:, 0].map(plain_name).map(SPLIT_NAMES)
            is_hidden = (splits != "train").to_numpy()[rows.tolist()]
            targets = {plain_name(target.name) for target in schema.targets}
            for name in frame:  # A vector `label` holds the targets `label_1`, …
                if targets & {plain_name(str(name)), plain_name(f"{name}_1")}:
                    frame.loc[is_hidden, name] = None
            break
    return tables


def _written_ids(nodes: list[Any]) -> dict[Any, str]:
    """The names, if they stay distinct as text, so that files give the same split. Otherwise the
    nodes' positions."""
    texts = [str(node) if isinstance(node, str | Integral) else "" for node in nodes]
    ids = plain_ids(pd.Series(texts, dtype=str))
    if not ids.is_unique or any(not name or '"' in name for name in ids):
        texts = [*map(str, range(len(nodes)))]
    return dict(zip(nodes, texts, strict=True))


def _frame(rows: tuple[Any, ...], names: list[str]) -> pd.DataFrame:
    return pd.DataFrame({n: object_column(row[i] for row in rows) for i, n in enumerate(names)})


def _attributes(level: str, rows: tuple[Any, ...]) -> pd.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    if taken := [name for name in ID_COLUMNS[level] if name in names]:
        raise UserError(f"the {level} have an attribute {taken[0]!r}, which names ids; rename it")
    columns = {str(name): object_column(row.get(name) for row in rows) for name in names}
    if len(columns) < len(names):
        raise UserError(f"two attributes of the {level} have the same name as text; rename one")
    return pd.DataFrame(columns)
