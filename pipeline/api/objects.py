"""`pipeline.run`'s `data`: it is written to the workdir as Parquet, and then read as files are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from pipeline.api import from_networkx, from_pyg, tables
from pipeline.api.tables import SOLE_TABLE, Tables
from pipeline.config.job import Job
from pipeline.config.load import validated
from pipeline.console import Console
from preprocess.common.errors import UserError
from preprocess.common.storage import Location, checksum, fingerprint, write_then_rename
from preprocess.common.user_code import is_user_class
from preprocess.settings import DataSettings
from preprocess.sources.graphs.sheets import ID_COLUMNS

FOLDER = "objects"
_TAKES = {
    "table": "a DataFrame with SMILES and targets",
    "graphs": "a PyG or NetworkX graph, a list of them, or a dictionary of DataFrames such as "
    "{'nodes': …, 'edges': …}, where nodes has node_id and edges has source and target",
    "hypergraph": "a list of hyperedges, a DataFrame of them, or {'hyperedges': …, 'nodes': …}",
}
_JOBS = "the jobs molecules, graphs and hypergraph take `data`"


@contextmanager
def reading(job: Job, data: Any, console: Console) -> Iterator[Job]:
    """Gives the job that reads `data`. Errors in the block name its rows as the caller does."""
    if data is None:
        yield job
        return
    if job.data.path:
        raise UserError(f"give `data` or data.path, not both; data.path is {job.data.path}")
    found = tables_of(data, job)
    path = _write(found, job.local)
    first_row = int(job.data.source != "hypergraph")
    console.say(f"The data are in {path}, whose rows count from {first_row} in the order given.")
    for remark in found.remarks:
        console.say(remark)
    settings = _merged(job.data, found.settings) | {"path": str(path)}
    try:
        yield job.model_copy(update={"data": validated(DataSettings, settings)})
    except UserError as error:
        folder = path.parent if path.is_file() else path
        message = found.reworded(str(error).replace(f"{folder}/", ""), first_row)
        error.args = (message.replace(f"{SOLE_TABLE}.parquet", "`data`"),)
        raise


def tables_of(data: Any, job: Job) -> Tables:
    source, settings = job.data.source, job.data
    if isinstance(data, str | PathLike):
        raise UserError("`data` takes a Python object; give a path as the setting data.path")
    if source not in _TAKES and not is_user_class(source):
        raise UserError(f"the job {job.name} reads its own source, {source}; {_JOBS}")
    suits = {*_TAKES} if is_user_class(source) else {source}
    names = {*data} if isinstance(data, Mapping) else set()
    if graphs := from_pyg.pyg_graphs(data):
        if "graphs" in suits:
            return from_pyg.for_training(graphs, settings)
    elif graphs := from_networkx.networkx_graphs(data):
        if "graphs" in suits:
            return from_networkx.for_training(graphs, settings.directed)
    elif hasattr(data, "__len__") and not len(data):
        raise UserError("`data` is empty")
    elif names & {*ID_COLUMNS}:
        if "graphs" in suits:
            return _with_categorical_targets(tables.of_graph_frames(data), job.data)
        if "hypergraph" in suits and names - {"nodes"} == {"hyperedges"}:
            return tables.of_frames(data)
    elif tables.is_hyperedge_list(data):
        if "hypergraph" in suits:
            return tables.of_hyperedges(data)
    elif isinstance(data, pd.DataFrame | pa.Table | Mapping | list) and suits != {"graphs"}:
        return _with_categorical_targets(tables.of_frames({SOLE_TABLE: data}), job.data)
    takes = _TAKES.get(source, "a DataFrame, graphs or a list of hyperedges")
    raise UserError(
        f"the job {job.name} cannot use this {type(data).__name__}: it takes {takes}. "
        "Graphs are for the job graphs, and hyperedges without labels for the job hypergraph"
    )


def _with_categorical_targets(found: Tables, settings: DataSettings) -> Tables:
    """A target of numbers with pandas' categorical dtype holds classes, which a file cannot say."""
    if settings.source == "hypergraph":
        return found
    targets = settings.targets or ["*" if SOLE_TABLE in found.frames else "label"]
    classes = set[str]()
    for table, frame in found.frames.items():
        names = [
            str(name)
            for name, dtype in frame.dtypes.items()
            if isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind in "iuf"
        ]
        others = [*settings.numbers, *settings.log, *settings.inputs]
        asked = [target.removeprefix(f"{table}.") for target in targets]
        classes |= {*tables.matching(asked, names)} - {*tables.matching(others, names)}
    return replace(found, settings={"categories": sorted(classes)}) if classes else found


def _merged(given: DataSettings, implied: dict[str, Any]) -> dict[str, Any]:
    """The caller's settings win. Columns that they declare add to those that the object implies."""
    own = given.model_dump(exclude_unset=True)
    for key in ("categories", "numbers"):
        if own.get(key):
            own[key] = [*own[key], *implied.get(key, [])]
    return implied | {key: value for key, value in own.items() if value is not None}


def _write(found: Tables, workdir: Path) -> Path:
    """The folder is named by its content, so a call never changes what another one reads."""
    files = {
        f"{name}.parquet": _encoded(frame)
        for name, frame in found.frames.items()
        if len(frame) or name == "nodes"
    }
    Location.of(workdir).ensure_writable()
    digest = fingerprint({name: checksum(content) for name, content in files.items()})
    folder = workdir / FOLDER / digest
    for name, content in files.items():
        write_then_rename(folder / name, [content])
    return folder / f"{SOLE_TABLE}.parquet" if SOLE_TABLE in found.frames else folder


def _encoded(frame: pd.DataFrame) -> bytes:
    frame, sink = tables.plain(frame), pa.BufferOutputStream()
    columns = [pa.array(column, from_pandas=True) for _, column in frame.items()]
    parquet.write_table(pa.Table.from_arrays(columns, [*frame.columns]), sink)
    return sink.getvalue().to_pybytes()
