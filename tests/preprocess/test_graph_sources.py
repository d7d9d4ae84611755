import numpy as np
import pandas as pd
import pytest

from preprocess.common.errors import UserError
from preprocess.sources.graphs import linking
from tests.preprocess.graph_sources import rejected_by, rows_of, schema_of, source_of, write
from tests.support.graph_tables import TARGETS, communities, one_graph, write_tables


@pytest.mark.parametrize("level", TARGETS)
def test_the_table_that_holds_the_target_decides_the_level(tmp_path, level):
    tables = communities()
    source = source_of(write_tables(tmp_path, tables), targets=[TARGETS[level].upper()], inputs="*")

    assert source.describe()["schema"]["level"] == level
    assert schema_of(source)[TARGETS[level]] == {"nodes": "multiclass", "edges": "binary"}.get(
        level, "regression"
    )
    rows = rows_of(source)
    assert sum(source.summary()["counts"]["rows"].values()) == len(tables[level])
    graphs = [row["graph_id"] for split in rows.values() for row in split]
    assert sorted(graphs) == [*tables["graphs"]["graph_id"]]
    assert not any(row["known"] for split in rows.values() for row in split)


def test_a_shard_holds_what_the_tables_said(tmp_path):
    write(
        tmp_path,
        nodes__csv="graph_id,node_id,mass,tint\nb,x,1.5,red\na,007,2,red\nb,y,,blue\na,7,4,odd\nb,z,5,blue\n",
        edges__csv="graph_id,source,target,weight\nb,z,x,0.5\na,7,007,3\n",
        hyperedges__csv="graph_id,members\nb,z y x x\n",
        graphs__csv="graph_id,label,split\na,0.5,train\nb,2,val\n",
    )
    rows = rows_of(source := source_of(tmp_path))
    (a,), (b,) = rows["train"], rows["valid"]

    assert (a["nodes"], a["hyperedges"], a["targets"]) == (["007", "7"], [[1, 0]], [[0.5]])
    assert (b["hyperedges"], b["edge_count"], b["edge_numbers"]) == (
        [[2, 0], [0, 1, 2]],
        1,
        [[0.5]],
    )
    np.testing.assert_equal(b["node_numbers"], [[1.5], [np.nan], [5]])
    assert (a["node_categories"], b["node_categories"]) == ([[1], [0]], [[1], [2], [2]])
    assert source.summary()["counts"]["repeated_members"] == 1


def test_parquet_and_a_spreadsheets_csv_give_the_same_graphs(tmp_path):
    tables = communities()
    clean = rows_of(
        source_of(write_tables(tmp_path / "clean", tables), targets=["side"], inputs="*")
    )
    (tmp_path / "parquet").mkdir(), (tmp_path / "saved").mkdir()
    for level, table in tables.items():
        listed = table.assign(members=table["members"].str.split()) if "members" in table else table
        listed.to_parquet(tmp_path / f"parquet/{level}.parquet")
        spelt = table.rename(columns={"graph_id": "Graph ID", "node_id": "NodeID"})
        text = spelt.to_csv(sep=";", decimal=",", lineterminator="\r\n")
        (tmp_path / f"saved/{level.title()}.CSV").write_text(f"Export\r\n{text};;\r\n", "utf-8-sig")

    def without_lines(rows):
        return {split: [row | {"rows": None} for row in part] for split, part in rows.items()}

    for form in ("parquet", "saved"):
        found = rows_of(source_of(tmp_path / form, targets=["side"], inputs="*"))
        assert without_lines(found) == without_lines(clean)


def test_one_graph_is_split_by_node_and_held_out_rows_know_only_training_labels(tmp_path):
    tables = one_graph()
    tables["nodes"].loc[:9, "side"] = ""
    source = source_of(write_tables(tmp_path, tables), targets=["side"])
    (train,), (valid,), (test,) = rows_of(source).values()

    assert sorted(train["asked"] + valid["asked"] + test["asked"]) == [*range(10, 90)]
    assert (train["known"], valid["known"]) == ([], train["asked"])
    assert test["known"] == train["asked"]
    assert source.summary()["counts"]["unlabelled"] == 10


def test_the_order_of_the_rows_does_not_change_the_split(tmp_path):
    def tested(tables, name):
        source = source_of(write_tables(tmp_path / name, tables), targets=["side"])
        (test,) = rows_of(source)["test"]
        return {test["nodes"][place] for place in test["asked"]}

    assert tested(one_graph(), "a") == tested({k: t[::-1] for k, t in one_graph().items()}, "b")


@pytest.mark.parametrize("directed", [False, True])
def test_an_edge_and_its_reverse_share_a_split_unless_directed(tmp_path, directed):
    tables = communities(1, (40, 41))
    turned = tables["edges"].rename(columns={"source": "target", "target": "source"})
    tables["edges"] = pd.concat([tables["edges"], turned])
    rows = rows_of(source_of(write_tables(tmp_path, tables), targets=["inside"], directed=directed))
    train, test = (
        {(*r["hyperedges"][e],) for e in r["asked"]} for (r,) in (rows["train"], rows["test"])
    )
    assert not train & test and bool(train & {edge[::-1] for edge in test}) == directed


def test_every_row_is_in_a_split_or_unlabelled_or_rejected(tmp_path):
    tables = communities()
    tables["graphs"] = (
        tables["graphs"].astype(str).assign(split=["train", "valid"] * 9 + ["", "test"])
    )
    tables["graphs"].loc[[0, 1], "size"] = ["<7", ""]
    tables["graphs"].loc[20] = ["hollow", "1.5", "lab0", "train"]
    source = source_of(write_tables(tmp_path, tables), targets=["size"])

    counts = source.summary()["counts"]
    assert (counts["rows"], counts["unlabelled"]) == ({"train": 8, "valid": 8, "test": 1}, 1)
    assert [(note.row, note.reason) for note in rejected_by(source)] == [
        (2, "size is '<7', which is a bound"),
        (20, "it has no split"),
        (22, "it has no node"),
    ]


@pytest.mark.parametrize(
    ("values", "settings", "kind"),
    [
        ("0 1", {}, "binary"),
        ("no yes", {}, "binary"),
        ("1 2", {}, "multiclass"),
        ("0 1 2.0 2", {}, "multiclass"),
        ("yes no maybe", {}, "multiclass"),
        ("cat dog", {}, "multiclass"),
        ("0 1 2 0 1 2 0 1 2 0 1 ?", {}, "multiclass"),
        ("yes no yes no yes no maybe NA", {}, "multiclass"),
        ("3 4.5 7", {}, "regression"),
        ("3 4 7", {"numbers": ["label"]}, "regression"),
        ("3 4 7", {"categories": ["label"]}, "multiclass"),
        ("0 1 2", {"numbers": ["label"]}, "regression"),
    ],
)
def test_the_kind_of_a_target(tmp_path, values, settings, kind):
    nodes = pd.DataFrame({"node_id": range(24), "label": np.resize(values.split(), 24)})
    assert schema_of(source_of(write_tables(tmp_path, {"nodes": nodes}), **settings)) == {
        "label": kind
    }


@pytest.mark.parametrize(
    ("settings", "classes"),
    [({}, ["Na", "Mild", "None"]), ({"categories": ["label"]}, ["NA", "Mild", "None"])],
)
def test_words_that_look_like_blanks(tmp_path, settings, classes):
    nodes = pd.DataFrame({"node_id": range(40), "label": ["None", "Mild", "Na", "NA", ""] * 8})
    source = source_of(write_tables(tmp_path, {"nodes": nodes}), **settings)
    assert source.describe()["schema"]["targets"][0]["values"] == classes
    assert any("count as blank: 'NA'" in r for r in source.summary()["remarks"]) == (not settings)


def test_a_parquet_column_of_vectors_is_several_columns(tmp_path):
    nodes = pd.DataFrame({"node_id": range(20), "x": [[0.5, n] for n in range(20)]})
    nodes.assign(label=[[0, 1], [1, 0]] * 10).to_parquet(tmp_path / "nodes.parquet")
    assert schema_of(source_of(tmp_path)) == {
        "label_1": "binary",
        "label_2": "binary",
        "x_1": "number",
        "x_2": "number",
    }
    nodes.assign(label=[[0, 1], [1]] * 10).to_parquet(tmp_path / "nodes.parquet")
    with pytest.raises(UserError, match="row 2: the list 'label' is shorter"):
        source_of(tmp_path).describe()


def test_which_columns_are_features(tmp_path):
    nodes = one_graph()["nodes"].assign(
        name=lambda t: "Dr " + t["node_id"], ward=[3, 5] * 45, age=1.5
    )
    folder = write_tables(tmp_path, {"nodes": nodes})

    source = source_of(folder, targets=["side"], categories=["ward"])
    assert schema_of(source) == {"side": "multiclass", "ward": "category", "age": "number"}
    assert (
        "nodes.csv: no two rows share a 'name', so it is not used." in source.summary()["remarks"]
    )
    assert [*schema_of(source_of(folder, targets=["side"], inputs=["a*"]))] == ["side", "age"]


NODES = "node_id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(9))


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        (
            {"edges__csv": "source,target\n0,1\n\n2,9\n"},
            {},
            "edges.csv, row 4: the node '9' is not in nodes.csv",
        ),
        ({"hyperedges__csv": "members\n0 1 x\n"}, {}, "hyperedges.csv, row 2: the node 'x' is not"),
        ({"hyperedges__csv": "members,w\n,1\n"}, {}, "hyperedges.csv, row 2 has no member"),
        ({"edges__csv": "from,to\n0,1\n"}, {}, "no column named 'target'"),
        (
            {"edges__csv": "graph_id,source,target\na,0,1\nb,0,1\n"},
            {},
            "nodes.csv needs a column 'graph_id'",
        ),
        ({"nodes__csv": NODES + "3,1\n"}, {}, "row 11: the node '3' is listed twice"),
        ({"nodes__csv": NODES + ",1\n"}, {}, "row 11 has no node_id"),
        ({"nodes__csv": "node_id,label\n"}, {}, "nodes.csv has no row"),
        ({"nodes__csv": "node_id,label\n0,1\n1,1\n"}, {}, "is always 1"),
        ({"nodes__csv": "node_id,label\n0,1\n1,0\n"}, {}, "too few"),
        ({"nodes__csv": NODES + "9,-1\n10,2\n"}, {}, "if -1 means no label"),
        (
            {"nodes__csv": "node_id,label\n" + "".join(f"{n},pie{n}\n" for n in range(30))},
            {},
            "30 classes in 30 rows, such as 'pie0'",
        ),
        (
            {"nodes__csv": "node,label\n", "edges__csv": "source,target\n"},
            {},
            "no column named 'node_id'",
        ),
        ({"nodes__parquet": ""}, {}, "both nodes.csv and nodes.parquet"),
        (
            {"edges__csv": "source,target,w\n0,1,2\n1,2,3\n2,3,?\n"},
            {},
            r"row 4: w is '\?'.*data.categories",
        ),
        ({"edges__csv": 'source,target,w\n0,1,"1,250"\n'}, {}, "comma is ambiguous"),
        ({"edges__csv": "source;target;w\n0;1;700\n1;2;1.400\n"}, {}, "decimals or thousands"),
        ({"edges__csv": "source,target,label\n0,1,2\n"}, {}, r"data.targets=\[nodes.label\]"),
        ({}, {"targets": ["lable"]}, "no table has a column 'lable'; they have 'label'"),
        ({}, {"categories": ["x"]}, "data.categories: no table has 'x'"),
        (
            {"nodes__csv": "graph_id,node_id\na,0\nb,0\n", "graphs__csv": "graph_id,label\na,1\n"},
            {},
            "nodes.csv, row 3: the graph 'b' is not in graphs.csv",
        ),
    ],
)
def test_bad_tables_are_refused_by_cause(tmp_path, files, settings, message):
    with pytest.raises(UserError, match=message):
        source_of(write(tmp_path, **{"nodes__csv": NODES} | files), **settings).describe()


def test_a_graph_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(linking, "MAX_ENTRIES", 8)
    with pytest.raises(UserError, match="one graph: 9 nodes and members, and the limit is 8"):
        source_of(write(tmp_path, nodes__csv=NODES)).describe()
