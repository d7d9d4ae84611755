"""Assigns the labelled rows to the splits: whole graphs, or the rows within them.

Shape letters: R rows of the targets' table.
"""

from dataclasses import dataclass

import numpy as np

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array
from preprocess.sources.graphs.rows import GraphRows
from preprocess.sources.graphs.sheets import SPLIT
from preprocess.splits import assign_groups
from preprocess.tables.csv_table import listed
from preprocess.tables.numbers import Column
from preprocess.tables.split_names import flag_columns, splits_of_flags, standard_split_names

MIN_GRAPHS_TO_SPLIT_BY_GRAPH = 10


@dataclass(frozen=True)
class Splits:
    rows: dict[str, Array]  # split -> its rows
    faults: dict[int, str]  # of the other rows, apart from those without a label
    unlabelled: int
    method: str
    columns: list[str]  # that give the split
    is_stratified: bool

    def known_to(self, split: str) -> Array:
        """The rows whose labels may be inputs when this split is scored: those of training."""
        return np.zeros(0, int) if split == "train" else self.rows["train"]


def given_splits(graphs: GraphRows, settings: DataSettings) -> tuple[list[str] | None, list[str]]:
    """[R] The splits in the targets' table, or else in that of the graphs; and their columns."""
    linked, level = graphs.linked, graphs.schema.level
    for table in [level, "graphs"] if settings.split == "auto" else []:
        sheet, read = linked.sheets[table], [field.name for field in graphs.schema.fields(table)]
        flags = {n: sheet.cells[n].tolist() for n in flag_columns([*sheet.cells]) if n not in read}
        found = splits_of_flags(flags, sheet.where) if flags else None
        if SPLIT in sheet.cells:
            named = standard_split_names(sheet.cells[SPLIT].tolist(), sheet.where)
            if found and found != named:
                raise UserError(f"{sheet.name}: 'split' and {listed([*flags])} disagree; keep one")
            found, flags = named, {SPLIT: named, **flags}
        if found:
            return found if table == level else [found[g] for g in linked.graph_of[level]], [*flags]
    return None, []


def row_faults(graphs: GraphRows, labels: Column) -> tuple[dict[int, str], list[int]]:
    """Returns why rows cannot be used, and the other rows that have no label."""
    graph_of = graphs.linked.graph_of[graphs.schema.level]
    in_bad_graph = np.flatnonzero(np.isin(graph_of, [*graphs.faults])).tolist()
    blank = np.flatnonzero(np.isnan(labels.values).all(axis=1)).tolist()
    faults = {row: graphs.faults[graph_of[row]] for row in in_bad_graph}
    faults |= {row: labels.faults[row] for row in blank if row in labels.faults}
    return faults, [row for row in blank if row not in faults]


def assign_splits(
    graphs: GraphRows, labels: Column, settings: DataSettings, stratify: bool = True
) -> Splits:
    linked, level = graphs.linked, graphs.schema.level
    sheet, graph_of = linked.sheets[level], linked.graph_of[level]
    faults, blank = row_faults(graphs, labels)
    given, columns = given_splits(graphs, settings)
    stratify = stratify and "valid" not in (given or [])
    is_class = [stratify and target.kind != "regression" for target in graphs.schema.targets]
    labelled = np.delete(graph_of, [*faults, *blank])
    graph_splits = {*zip(graph_of.tolist(), given or [""] * len(graph_of), strict=True)}
    # If a graph has both labelled and blank rows, split within graphs, as prediction will.
    by_graph = level == "graphs" or (
        len(np.unique(labelled)) >= MIN_GRAPHS_TO_SPLIT_BY_GRAPH
        and not np.isin(graph_of[blank], labelled).any()
        and len(graph_splits) == len(np.unique(graph_of))
    )
    if by_graph:
        groups = np.array(linked.names("graphs", False), object)[graph_of].tolist()
    else:
        groups = linked.names(level, settings.directed)
    rows, others = assign_groups(
        given,
        groups,
        faults | dict.fromkeys(blank, ""),
        settings,
        lambda first, split: f"the same nodes are in {split}, at {sheet.where(first)}",
        len(graph_of),
        labels.values[:, is_class],
    )
    method = "at random, " + ("by graph" if by_graph else "within graphs")
    method = f"as given by {listed(columns)}" if given else method
    faults = {row: fault for row, fault in others.items() if fault}
    return Splits(rows, faults, len(blank), method, columns, any(is_class))
