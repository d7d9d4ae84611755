"""A user's source that gives the wrong shape gets an error that names the method and column."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from preprocess.build import ShardBuild
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.common.user_code import UserCode
from preprocess.settings import DataSettings
from preprocess.sources import Converted, Source, open_source
from preprocess.sources.graphs.source import GraphSource

VECTOR = pa.list_(pa.float32(), 1)
COLUMNS = {
    "row": [1, 2],
    "nodes": [[0.5, 1.5, 2.5], [3.5, 4.5]],
    "hyperedges": [[[0, 1], [0, 1, 2]], [[0, 1]]],
    "targets": pa.array([[1.0], [3.0]], VECTOR),
}


def rows(**changes):
    return pa.table({name: c for name, c in (COLUMNS | changes).items() if c is not None})


def build(folder, targets=("y",), **results):
    """Builds shards with a source whose methods return `results`, or else correct values."""
    correct = {"describe": {}, "pieces": [("train", rows())], "convert": Converted(rows())}
    methods = {name: lambda *_, value=value: value for name, value in (correct | results).items()}
    source = type("Mine", (Source,), methods | {"targets": targets})(DataSettings())
    shards = ShardBuild(source, Location.of(folder))
    for file in (files := shards.stage()):
        shards.write_shard(file)
    return shards.finish(files)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"describe": None}, "describe: expected a dict, not NoneType"),
        ({"describe": {"path": Path("a")}}, "describe: 'path' is not JSON"),
        ({"describe": {1: 2}}, "describe: expected str keys, not int"),
        ({"summary": {"seen": {1}}}, "summary: 'seen' is not JSON"),
        ({"targets": "y"}, "targets: expected a list of names, not str"),
        ({"pieces": None}, r"pieces: expected \(split, pyarrow.Table\) pairs, not NoneType"),
        ({"pieces": [rows()]}, "pieces: expected .* pairs, not Table"),
        ({"pieces": [("train", rows(), 1)]}, "pieces: expected .* pairs, not 3 values"),
        ({"pieces": [(rows(), "train")]}, "pieces: expected the split's name first"),
        ({"pieces": [("train", pd.DataFrame())]}, "pieces: expected a pyarrow.Table.*DataFrame"),
        ({"pieces": [("a/b", rows())]}, "pieces: 'a/b' is not a plain name"),
        ({"pieces": [("", rows())]}, "pieces: '' is not a plain name"),
        ({"pieces": []}, "pieces: it yielded no piece"),
        ({"convert": rows()}, "convert: expected a Converted, not Table"),
        ({"convert": Converted(COLUMNS)}, "convert: expected a pyarrow.Table.*not dict"),
        ({"convert": Converted(rows(), [2])}, "convert: `rejected` and `excused` must be"),
        ({"convert": Converted(rows()[:1])}, "convert: 1 of the piece's 2 rows are neither"),
        ({"convert": Converted(rows(row=None)[:1])}, "convert: 1 of the piece's 2 rows"),
    ],
)
def test_a_wrong_result_names_its_method(tmp_path, results, message):
    with pytest.raises(UserError, match=rf"^Mine\.{message}"):
        build(tmp_path, **results)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": None}, "'nodes' is missing"),
        ({"hyperedges": None}, "'hyperedges' is missing"),
        ({"nodes": [3, 2]}, "'nodes' is int64"),
        ({"hyperedges": [[0, 1], [0, 1]]}, "'hyperedges' is list<item: int64>"),
        ({"hyperedges": [[[0.0]], [[1.0]]]}, "'hyperedges' is .*double"),
        ({"hyperedges": [[[0, None]], []]}, "'hyperedges' is .*integer node ids"),
        ({"hyperedges": [[[0, 2]], [[0, 2]]]}, "'hyperedges' has the node id 2 in row 1"),
        ({"hyperedges": [[[-1, 0]], []]}, "'hyperedges' has the node id -1 in row 0"),
        ({"nodes": None, "members": [["a"], ["b"]]}, "'members' is list<item: string>"),
        ({"nodes": None, "members": [[0], [-3]]}, "'members' has the node id -3 in row 1"),
        ({"targets": None}, "'targets' is missing"),
        ({"targets": [1.0, 3.0]}, r"'targets' is double.*float32\(\), 1\)"),
        ({"targets": [[1.0], [3.0]]}, "'targets' is list<item: double>"),
        ({"targets": pa.array([[1, 2]] * 2, pa.list_(pa.int8(), 2))}, r"'targets' is .*\[2\]"),
        ({"targets": pa.array([["a"]] * 2, pa.list_(pa.string(), 1))}, "'targets' is .*string"),
        ({"targets": pa.array([[1.0], [None]], VECTOR)}, "'targets' has a null"),
    ],
)
def test_a_wrong_column_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=rf"^Mine\.convert: the column {message}"):
        build(tmp_path, convert=Converted(rows(**changes)))


@pytest.mark.parametrize(
    "changes",
    [
        {"nodes": [[{"a": "x"}] * 3, [{"a": "y"}] * 2], "more": [None, b"\0"]},
        {"hyperedges": [[], []]},
        {"hyperedges": [[[]], None]},
        {"hyperedges": pa.array([[[0, 1]]] * 2, pa.large_list(pa.list_(pa.uint8(), 2)))},
        {"nodes": None, "hyperedges": None, "members": [[0, 7], [1, 9]]},
        {"targets": pa.array([[[1.0], [2.0]], [[3.0]]], pa.list_(VECTOR))},
    ],
)
def test_any_node_features_and_further_columns_are_accepted(tmp_path, changes):
    manifest = build(tmp_path, convert=Converted(rows(**changes)))
    assert manifest.rows == {"train": 2} and manifest.statistics["y"].mean == 2


def test_rows_may_be_rejected_or_merged_into_graphs(tmp_path):
    notes = [{"row": row, "reason": "too large"} for row in (1, 2)]
    manifest = build(tmp_path / "a", (), convert=Converted(pa.table({"nodes": []}), notes))
    assert [note.row for note in manifest.rejected] == [1, 2]
    edges = pa.table({"row": [1, 1, 2], "source": [0, 1, 0], "target": [1, 2, 1]})
    assert build(tmp_path / "b", pieces=[("test-dev", edges)]).rows == {"test-dev": 2}


def test_a_missing_method_is_named():
    text = "from preprocess.sources import Source\nclass Half(Source):\n    describe = dict\n"
    UserCode(classes=["half:Half"], files={"half.py": text}, imports=[]).trust()
    with pytest.raises(UserError, match="Half must define convert, pieces"):
        open_source(DataSettings(source="half:Half"))


NODES = pd.DataFrame({"graph_id": [0, 1], "node_id": [0, 0]})


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (NODES, "expected a dict of DataFrames, not DataFrame"),
        ({"nodes": NODES, "links": NODES}, "'links' is not one of the tables"),
        ({}, "the table `nodes` is missing"),
        ({"nodes": "nodes.csv"}, "the table `nodes` is not a DataFrame"),
        ({"nodes": NODES[["graph_id"]]}, "nodes has no column 'node_id'"),
        ({"nodes": NODES, "edges": {"source": [0]}}, "edges has no column 'target'"),
        ({"nodes": NODES, "hyperedges": {"members": ["0"]}}, "hyperedges needs .* 'graph_id'"),
    ],
)
def test_wrong_tables_are_named(tmp_path, tables, message):
    source = type("Mine", (GraphSource,), {"tables": lambda *_: tables})
    with pytest.raises(UserError, match=rf"^Mine\.tables: {message}"):
        source(DataSettings(source="graphs", path=str(tmp_path))).describe()


def test_settings_that_describe_omits_still_name_the_shards(tmp_path):
    methods = {"describe": lambda _: {}, "pieces": None, "convert": None}

    def description(**keys):
        source = type("Mine", (Source,), methods)(DataSettings(source="mine:Mine", **keys))
        return str(ShardBuild(source, Location.of(tmp_path)).description)

    changes = [{}, {"options": {"key": "first"}}, {"options": {"key": "second"}}, {"seed": 1}]
    found = [description(**keys) for keys in changes]
    assert len({*found}) == len(changes) and "first" not in found[1]
    assert description(path="moved", **changes[1]) == found[1]
