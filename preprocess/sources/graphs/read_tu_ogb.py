"""Reads TU folders and OGB folders, in which a line's number is its id."""

from pathlib import Path

import numpy as np
import pandas as pd

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.sources.graphs.sheets import (
    GRAPH_ID,
    NODE_ID,
    SPLIT,
    Sheet,
    Sheets,
    frame_of,
    numbered,
    of_width,
)
from preprocess.sources.hypergraphs.limits import MAX_NODES_IN_MEMORY, require_at_most
from preprocess.splits import ogb_splits
from preprocess.tables.csv_table import read_records
from preprocess.tables.text import text_lines

TU_INDICATOR, OGB_SIZES = "_graph_indicator.txt", "raw/num-node-list.csv.gz"
LABEL = "label"
_UNREAD_OGB = {  # by the files that only such a folder has
    "raw/triplet-type-list.*": "a heterogeneous graph",
    "raw/data.npz": "OGB's binary form",
    "split/*/train.pt": "a link-property data set",
}


def read_tu(indicators: list[Path]) -> Sheets:
    """Graphs and nodes count from 1, through the whole set."""
    indicator, *others = indicators
    if others:
        raise UserError(f"{indicator.parent} holds several sets of graphs; keep one in a folder")
    prefix = str(indicator).removesuffix(TU_INDICATOR)
    graph_of = _read(indicator, [GRAPH_ID])[GRAPH_ID]
    if not len(graph_of):
        raise UserError(f"{indicator} is empty")
    edges = _read(Path(f"{prefix}_A.txt"), ["source", "target"])
    # An unknown node is put in the first graph, where linking reports it by name.
    graphs = edges["source"].map(graph_of.rename(str)).fillna(graph_of.iloc[0])
    numbers = np.arange(_whole_numbers(indicator, graph_of).max()) + 1
    ids = {
        "graph": pd.DataFrame({GRAPH_ID: numbers}, numbers),
        "node": pd.DataFrame({GRAPH_ID: graph_of, NODE_ID: graph_of.index}),
        "edge": edges.assign(**{GRAPH_ID: graphs}),
    }
    tables = {}
    for kind, frame in ids.items():
        labels = Path(f"{prefix}_{kind}_labels.txt")
        attributes = Path(f"{prefix}_{kind}_attributes.txt")
        names = [f"{kind}_label", f"{kind}_attribute"]
        if kind == "graph":  # Sets for regression keep their targets in the attributes.
            names[not labels.exists()] = LABEL
        classes, measured = map(_read_optional, (labels, attributes), names, [len(frame)] * 2)
        tables[f"{kind}s"] = Sheet(
            Path(prefix).name + ("_A.txt" if kind == "edge" else f"_{kind}_*.txt"),
            pd.concat([frame.astype(str), classes, measured], axis=1),
            categories=tuple(classes),
            numbers=tuple(measured),
        )
    return Sheets(tables, layout="a TU folder")


def is_ogb(folder: Path) -> bool:
    for pattern, kind in _UNREAD_OGB.items():
        if any(folder.glob(pattern)):
            raise UserError(
                f"{folder} holds {kind}, which is not read; write it as the tables nodes and "
                "edges or, to predict links, give its pairs to the job hypergraph"
            )
    return any(folder.glob(OGB_SIZES.replace(".gz", "*")))


def read_ogb(folder: Path, settings: DataSettings) -> Sheets:
    """Graphs count from 0, and nodes from 0 in each graph. Integer features are categories."""
    raw = folder / "raw"
    lists = folder / OGB_SIZES, raw / "num-edge-list.csv.gz"
    node_counts, edge_counts = (_whole_numbers(f, _read(f, ["count"])["count"]) for f in lists)
    require_at_most(MAX_NODES_IN_MEMORY, node_counts.sum(), f"nodes in {folder}")
    graphs = np.arange(len(node_counts))
    has_edges = edge_counts.any()
    edges = _read(raw / "edge.csv.gz", ["source", "target"]) if has_edges else pd.DataFrame()
    if len(edge_counts) != len(graphs) or len(edges) != edge_counts.sum():
        raise UserError(f"{raw}: num-edge-list does not agree with num-node-list and edge")
    ids = {
        "graph": {GRAPH_ID: graphs},
        "node": {GRAPH_ID: graphs.repeat(node_counts), NODE_ID: positions_in_runs(node_counts)},
        "edge": {GRAPH_ID: graphs.repeat(edge_counts), **edges},
    }
    is_of_nodes = len(graphs) == 1 and (raw / "node-label.csv.gz").exists()
    labelled = "node" if is_of_nodes else "graph"
    tables, read = {}, {"num-node-list", "num-edge-list", "edge", f"{labelled}-label"}
    for kind in ["graph", "node", *["edge"] * int(has_edges)]:
        frame = pd.DataFrame(ids[kind], dtype=str)
        frame.index = pd.RangeIndex(1, len(frame) + 1)
        values = _read_optional(raw / f"{kind}-feat.csv.gz", f"{kind}_feat", len(frame))
        is_whole = all(values[name].str.isdecimal().all() for name in values)
        read.add(stem := f"{kind}-feat")
        if kind == labelled:
            if settings.split == "auto" and (folder / "split").is_dir():
                frame[SPLIT] = ogb_splits(folder, len(frame))
            stem = f"{kind}-label"
            frame = frame.join(_read_optional(raw / f"{stem}.csv.gz", LABEL, len(frame)))
        tables[f"{kind}s"] = Sheet(
            f"raw/{'edge' if kind == 'edge' else stem}.csv.gz",
            frame.join(values),
            categories=tuple(values) if is_whole else (),
        )
    others = [file.name for file in sorted(raw.iterdir()) if file.name.split(".")[0] not in read]
    remarks = [f"Not read: {', '.join(others)}."] * bool(others)
    return Sheets(tables, tuple(remarks), f"an OGB {labelled}-property folder")


def _read(file: Path, names: list[str] | None = None) -> pd.DataFrame:
    """Reads comma-separated values, indexed by line. A blank line is a row of blanks."""
    if not file.is_file():
        raise UserError(f"{file} is missing")
    with text_lines(file) as lines:
        first = next((line for line in lines if line.strip()), "")
    width = len(names) if names else first.count(",") + 1
    with text_lines(file) as lines:
        frame = frame_of(str(file), of_width(file, read_records(file, lines, ","), width), width)
    is_before_end = (frame != "").any(axis=1)[::-1].cummax()[::-1]
    return frame[is_before_end].set_axis(names, axis=1) if names else frame


def _read_optional(file: Path, name: str, rows: int) -> pd.DataFrame:
    """Reads an optional file as the column `name` or as `name_1`, `name_2`, …"""
    if not file.exists():
        return pd.DataFrame(index=pd.RangeIndex(1, rows + 1))
    frame = _read(file)
    if len(frame) < rows or (frame[rows:] != "").any(axis=None):
        raise UserError(f"{file} has {len(frame):,} lines, and should have {rows:,}")
    return numbered(frame[:rows], name)


def _whole_numbers(file: Path, cells: pd.Series) -> Array:
    if len(bad := cells[~cells.str.fullmatch(r"[0-9]{1,7}")]):
        where = f"{file}, line {bad.index[0]}"
        raise UserError(f"{where}: {bad.iloc[0][:40]!r} is not an integer below 10 million")
    return cells.astype(np.int64).to_numpy()
