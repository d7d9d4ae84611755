"""A stored model, or an ensemble, that predicts for Python objects."""

import re
import sys
from collections.abc import Mapping, Sequence, Set
from os import PathLike, fspath
from typing import Any

import pandas as pd

from pipeline.api import from_networkx, from_pyg, tables
from pipeline.api.isolation import default_torch_modes, isolated
from pipeline.api.tables import SOLE_TABLE, Tables
from pipeline.config.job import Workspace
from pipeline.console import Console
from pipeline.inference.predictor import Predictor
from pipeline.inference.references import open_model
from pipeline.runs.stored_ensemble import members_of
from pipeline.runs.stored_model import Trust
from pipeline.tasks.graphs.task import GraphProperties
from pipeline.tasks.hyperedges.queries import QUERY
from pipeline.tasks.hyperedges.task import HyperedgePrediction
from preprocess.common.errors import UserError
from preprocess.sources.graphs.sheets import ID_COLUMNS
from preprocess.sources.hypergraphs.names import MEMBERS, column_name


class Model:
    """Call it, or its `predict`, with rows. It starts neither Ray nor DeepSpeed."""

    def __init__(self, references: Sequence[str], workspace: Workspace, trust: Trust) -> None:
        with isolated():
            models = members_of(open_model(r, workspace, trust) for r in references)
            self._predictor, self._task = Predictor(*models), models[0].task

    @default_torch_modes()
    def predict(self, rows: Any, *, complete: int | None = None, graph: Any = None) -> pd.DataFrame:
        """A model of hyperedges may `complete` each row with that many nodes, and may read a newer
        `graph`: a path, or anything that `pipeline.run` takes as a hypergraph."""
        task = self._task
        predictor = self._predictor.given(complete, _as_graph(graph), Console(sys.stderr).say)
        pyg, networkx = from_pyg.pyg_graphs(rows), from_networkx.networkx_graphs(rows)
        if isinstance(task, GraphProperties):
            if pyg:
                return self._for_graphs(task, from_pyg.for_prediction(pyg, task))
            if networkx:
                return self._for_graphs(task, from_networkx.for_prediction(networkx, task.schema))
            if isinstance(rows, Mapping):
                return self._for_tables(tables.of_graph_frames(rows))
        if pyg or networkx:
            raise UserError(f"this model predicts for {task.row_name}, not for graphs")
        if predictor.predict_frames and isinstance(rows, dict):
            return predictor.predict_frame(rows)
        if isinstance(task, HyperedgePrediction):
            return self._for_hyperedges(task, predictor, rows)
        frame = _as_frame(rows)
        frame = frame if isinstance(rows, pd.Series) else tables.with_index_ids(frame)
        if isinstance(rows, pd.Series) or [*frame.columns] in ([0], []):
            frame = pd.DataFrame({"smiles": frame.iloc[:, 0] if frame.shape[1] else []})
        return predictor.predict_frame(frame)

    __call__ = predict

    def _for_hyperedges(
        self, task: HyperedgePrediction, predictor: Predictor, rows: Any
    ) -> pd.DataFrame:
        if tables.is_hyperedge_list(rows):
            if task.is_ordered and any(isinstance(members, Set) for members in rows):
                raise UserError("a set has no order; list each hyperedge's members by their roles")
            index = rows.index if isinstance(rows, pd.Series) else None
            rows = pd.DataFrame({MEMBERS: tables.object_column(rows).to_numpy()}, index)
        frame = _as_frame(rows)
        if QUERY in predictor.output_columns:
            return _completed(predictor, frame)
        added = predictor.predict_frame(tables.plain(frame)).iloc[:, frame.shape[1] :]
        return pd.concat([frame, added.set_axis(frame.index)], axis=1)

    def _for_tables(self, given: Tables) -> pd.DataFrame:
        frames = {name: tables.plain(frame) for name, frame in given.frames.items()}
        try:
            found = self._predictor.predict_frame(frames)
        except UserError as error:
            raise UserError(given.reworded(str(error))) from None
        return found.assign(error=found["error"].map(given.reworded, na_action="ignore"))

    def _for_graphs(self, task: GraphProperties, given: Tables) -> pd.DataFrame:
        """With the object's own ids, and with classes as integers if they all are."""
        level, targets = task.schema.level, task.targets
        found = self._for_tables(given).drop(columns=ID_COLUMNS[level])
        for name, (_, index) in targets.columns.items():
            classes = targets.classes.get(index)
            if classes and all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", each) for each in classes):
                found[name] = found[name].astype("Int64" if found[name].hasnans else "int64")
        return pd.concat([given.ids[level].infer_objects(), found], axis=1)


def _completed(predictor: Predictor, frame: pd.DataFrame) -> pd.DataFrame:
    """Without a column `query`, the index names the queries."""
    named = [name for name in frame.columns if column_name(str(name)) == QUERY]
    ids = pd.Index(frame[named[0]]) if named else frame.index
    numbered = tables.plain(frame.drop(columns=named)).assign(**{QUERY: range(len(frame))})
    found = predictor.predict_frame(numbered)
    return found.assign(**{QUERY: ids.to_numpy()[found[QUERY].to_numpy(int)]})


def _as_graph(graph: Any) -> str | dict[str, pd.DataFrame] | None:
    if graph is None or isinstance(graph, str | PathLike):
        return None if graph is None else fspath(graph)
    if not (isinstance(graph, Mapping) and "hyperedges" in graph):
        graph = {"hyperedges": graph}
    frames = {
        name: tables.of_hyperedges(table).frames[SOLE_TABLE]
        if tables.is_hyperedge_list(table)
        else tables.with_index_ids(tables.as_frame(table, name))
        for name, table in graph.items()
    }
    return {name: tables.plain(frame) for name, frame in frames.items()}


def _as_frame(rows: Any) -> pd.DataFrame:
    is_one_row = isinstance(rows, dict) and all(map(pd.api.types.is_scalar, rows.values()))
    return tables.as_frame([rows] if is_one_row or isinstance(rows, str) else rows, SOLE_TABLE)
