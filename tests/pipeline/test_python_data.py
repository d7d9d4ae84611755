"""Training and predicting from DataFrames, PyG, NetworkX and lists of hyperedges."""

import io
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.datasets import KarateClub

import pipeline
from pipeline import UserError
from pipeline.api.objects import reading
from pipeline.config.load import load_job
from pipeline.console import Console
from preprocess.sources import open_source

PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def train(workdir):
    def train(job, data, settings=None):
        small = {"workdir": workdir, "train.steps": 4, "train.threads": 1, "model.layers": 1}
        return pipeline.run(job, small | (settings or {}), data)

    return train


@pytest.fixture
def read(workdir):
    """The source that training would read the object with."""

    def read(data, settings=None, job="graphs"):
        job = load_job(job, {"workdir": workdir} | (settings or {}))
        with reading(job, data, Console(io.StringIO())) as job:
            (source := open_source(job.data)).describe()
        return source

    return read


def kinds(source):
    schema = source.describe()["schema"]
    features = [field for fields in schema["features"].values() for field in fields]
    return schema["level"], {f["name"]: f["kind"] for f in [*schema["targets"], *features]}


def paths(label, **attributes):
    return [Data(edge_index=PATH, num_nodes=4, y=label(i), **attributes) for i in range(20)]


def club():
    graph, part = KarateClub()[0], torch.arange(34) % 4
    masks = {"train_mask": part == 0, "val_mask": part == 1, "test_mask": part == 2}
    return Data(x=graph.x[:, :3].clone(), edge_index=graph.edge_index, y=graph.y.clone(), **masks)


def alkanols():
    smiles = ["C" * (1 + i // 3) + "ONF"[i % 3] for i in range(36)]
    return pd.DataFrame({"smiles": smiles, "gap": np.random.default_rng(0).normal(size=36)})


@pytest.mark.parametrize(
    ("label", "level", "expected"),
    [
        (lambda i: torch.tensor([2 * (i % 3)]), "graphs", {"y": "multiclass"}),
        (lambda i: i % 3 - 1, "graphs", {"y": "binary"}),
        (lambda i: torch.tensor(float(i % 3)), "graphs", {"y": "regression"}),
        (lambda i: torch.tensor([(-1.0) ** i]), "graphs", {"y": "regression"}),
        (
            lambda i: torch.tensor([[i % 2 if i else np.nan, i / 2]]),
            "graphs",
            {"y_1": "binary", "y_2": "regression"},
        ),
        (lambda i: torch.tensor([i, i / 2]), "graphs", {"y_1": "regression", "y_2": "regression"}),
        (lambda i: torch.tensor([0, 1, 2, -100]), "nodes", {"y": "multiclass"}),
    ],
)
def test_y_means_what_it_means_in_pyg(read, label, level, expected):
    assert kinds(read(paths(label))) == (level, expected)


def test_the_other_columns_of_y_are_no_features(read):
    graphs = paths(lambda i: torch.tensor([[i, i / 2]]))
    assert kinds(read(graphs, {"data.targets": "y_2"})) == ("graphs", {"y_2": "regression"})
    with pytest.raises(UserError, match="'x' is not among the labels"):
        read(graphs, {"data.targets": "x"})


def test_hyperedges_as_tables(read):
    rows = np.random.default_rng(0).integers(30, size=(60, 3))
    typed = pd.DataFrame(rows, columns=["user", "movie", "tag"])
    assert read(typed, job="hypergraph").summary()["roles"] == ["user", "movie", "tag"]
    nodes = pd.DataFrame({"node": range(30), "age": 1.5})
    summary = read({"hyperedges": pd.DataFrame(rows), "nodes": nodes}, job="hypergraph").summary()
    assert (summary["roles"], summary["features"]) == (None, ["age"])


def test_labels_of_edges(read):
    graphs = paths(lambda _: None, edge_label=torch.tensor([0, 0, 1, 1]))
    assert kinds(read(graphs)) == ("edges", {"edge_label": "binary"})
    graphs = [Data(edge_index=PATH, num_nodes=3, y=torch.tensor([0.5, 0.5, 2, 2]))] * 20
    assert kinds(read(graphs)) == ("edges", {"y": "regression"})


def test_integers_are_categories_unless_the_caller_says_otherwise(read):
    features = {"x": torch.ones(4, 2, dtype=torch.uint8), "pos": torch.ones(4, 1)}
    graphs = paths(lambda i: i % 4 - 1, edge_attr=torch.ones(4, dtype=int), **features)
    expected = dict.fromkeys(["x_1", "x_2", "edge_attr"], "category") | {"pos": "number"}
    assert kinds(source := read(graphs))[1] == expected | {"y": "multiclass"}
    assert source.summary()["counts"]["unlabelled"] == 5
    source = read(graphs, {"data.numbers": ["x_2", "y"]})
    assert kinds(source)[1] == expected | {"x_2": "number", "y": "regression"}
    assert source.summary()["counts"]["unlabelled"] == 0


@pytest.mark.parametrize(
    ("edges", "values", "directed"),
    [
        (PATH, [1.0, 1, 2, 2], False),
        (PATH, [1.0, -1, 2, 2], True),
        (PATH[:, :3], [1.0, 1, 2], True),
        (torch.tensor([[0], [0]]), [1.0], False),
        (PATH[:, :0], [], False),
    ],
)
def test_edges_are_undirected_if_each_has_its_reverse(read, edges, values, directed):
    graphs = [
        Data(edge_index=edges, edge_attr=torch.tensor(values), num_nodes=4, y=i % 2)
        for i in range(20)
    ]
    assert read(graphs).settings.directed is directed


def test_a_batch_is_its_list_and_floats_keep_every_bit(read):
    x = torch.randn(4, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    graphs = paths(lambda i: torch.tensor([i / 7]), x=x)
    folder = read(graphs).settings.path
    assert read(Batch.from_data_list(graphs)).settings.path == folder
    assert pd.read_parquet(Path(folder, "nodes.parquet"))["x"][:4].tolist() == x[:, 0].tolist()


def test_masks_give_the_split_and_other_labels_are_never_written(read):
    source, other = read(club()), club()
    counts = source.summary()["counts"]
    assert (counts["rows"], counts["unlabelled"]) == ({"train": 9, "valid": 9, "test": 8}, 8)
    other.y[3::4] = 7
    assert read(other).settings.path == source.settings.path


def changed(**attributes):
    return club().update(attributes)


@pytest.mark.parametrize(
    ("job", "data", "message"),
    [
        ("graphs", HeteroData(), "HeteroData.*to_homogeneous"),
        ("graphs", changed(x_s=torch.ones(2)), "bipartite"),
        ("graphs", changed(edge_index=PATH + 33), "34 nodes.*names node 34"),
        ("graphs", changed(train_mask=torch.ones(34, 5).bool()), r"train_mask\[:, 0\]"),
        ("graphs", changed(val_mask=torch.ones(34).bool()), "node 0 is in val_mask and in"),
        ("graphs", changed(y=torch.ones(5)), r"its shape is \[5\]"),
        ("graphs", changed(x=torch.ones(34).index_fill(0, torch.tensor(6), np.inf)), "^node 6: x"),
        ("graphs", Data(edge_index=PATH, num_nodes=3), "no labels"),
        ("graphs", alkanols(), "cannot use this DataFrame.*node_id"),
        ("graphs", {"edges": pd.DataFrame()}, "`nodes` is missing"),
        ("graphs", [nx.path_graph(2), nx.DiGraph()], "graph 0 is undirected"),
        ("graphs", [], "empty"),
        ("molecules", club(), "cannot use this Data:"),
        ("molecules", "file.csv", "data.path"),
        ("molecules", alkanols()[["gap"]], "^`data` has no column named 'smiles'"),
        ("hypergraph", nx.path_graph(3), "a list of hyperedges"),
        ("hypergraph", [["a", 'b"c']], "double quote"),
        ("quickstart", alkanols(), "its own source"),
    ],
)
def test_an_unsuitable_object_is_refused(read, job, data, message):
    with pytest.raises(UserError, match=message):
        read(data, job=job)


def test_data_and_a_path_are_refused(read):
    with pytest.raises(UserError, match="not both"):
        read(alkanols(), {"data.path": "mine.csv"}, "molecules")


def test_a_message_names_the_row_as_the_caller_does(read):
    frame = alkanols().assign(split=["train"] * 35 + ["later"]).rename(lambda i: f"m{i}")
    with pytest.raises(UserError, match=r"^data.iloc\[35\] \(index 'm35'\) has the split"):
        read(frame, job="molecules")
    grid = nx.grid_2d_graph(3, 3)
    for node, attributes in grid.nodes.items():
        attributes |= {"label": node[0], "size": "big" if node == (1, 2) else 1.5}
    with pytest.raises(UserError, match=r"^node \(1, 2\): size is 'big'"):
        read(grid)


def test_tables_with_any_types_are_read_as_their_csv_files(read, tmp_path):
    nodes = pd.DataFrame(
        {
            "label": pd.Categorical(["a", "b", "c", None] * 5),
            7: pd.array([1, None, 3, 4] * 5, "Int64"),
            "mixed": [1, "two", None, "four", "two"] * 4,
            "flag": pd.array([True, False, None, True] * 5, "boolean"),
            "small": np.linspace(0, 1, 20, dtype=np.float32),
        },
        pd.Index(10**12 + np.arange(20), name="node_id"),
    )
    edges = pd.DataFrame({"source": nodes.index[1:], "target": nodes.index[:-1].astype(float)})
    nodes.to_csv(tmp_path / "nodes.csv")
    edges.to_csv(tmp_path / "edges.csv", index=False)
    inputs = {"data.inputs": "*"}
    given = read({"nodes": nodes, "edges": edges}, inputs)
    files = read(None, inputs | {"data.path": tmp_path})
    assert given.describe()["schema"] == files.describe()["schema"]
    for (_, ours), (_, theirs) in zip(given.pieces(), files.pieces(), strict=True):
        # A file numbers its rows from 2. As text, NaN equals NaN.
        ours, theirs = (str(rows.drop_columns("rows").to_pylist()) for rows in (ours, theirs))
        assert ours == theirs


def test_a_categorical_dtype_makes_whole_numbers_classes(read):
    molecules = alkanols().assign(gap=np.arange(36) % 3)
    nodes = {"nodes": pd.DataFrame({"node_id": range(36), "gap": molecules["gap"]})}
    with pytest.raises(UserError, match=r"data.categories=\[gap\]"):
        read(molecules, job="molecules")
    molecules, nodes["nodes"] = (t.astype({"gap": "category"}) for t in (molecules, nodes["nodes"]))
    assert read(molecules, job="molecules").describe()["kinds"] == {"gap": "multiclass"}
    assert kinds(read(nodes, {"data.targets": "nodes.gap"}))[1] == {"gap": "multiclass"}
    as_numbers = {"data.targets": "gap", "data.numbers": "gap"}
    assert kinds(read(nodes, as_numbers))[1] == {"gap": "regression"}


def test_a_dataframe_trains_as_its_csv_does_and_resumes(train, tmp_path):
    frame = alkanols().set_axis([5] * 36)
    before = frame.copy()
    frame.to_csv(tmp_path / "mine.csv", index=False)
    result = train("molecules", frame)
    from_file = train("molecules", None, {"data.path": tmp_path / "mine.csv"})
    assert result.metrics["test_mae"] == from_file.metrics["test_mae"]
    assert train("molecules", frame.copy()).run_id == result.run_id
    found = result.model(frame)
    assert frame.equals(before) and found[["smiles", "gap"]].equals(before)
    by_index = result.model(frame.set_index("smiles"))
    assert by_index["prediction"].tolist() == found["prediction"].tolist()
    with pytest.raises(UserError, match="not for graphs"):
        result.model(club())


def test_held_out_labels_do_not_reach_the_predictions(train):
    graph, other = club(), club()
    result = train("graphs", graph, {"model.kind": "encoder"})  # It always reads the labels.
    found = result.model(graph)
    assert torch.equal(graph.y, other.y) and found["node_id"].tolist() == [*range(34)]
    is_right = (found["prediction"].to_numpy() == graph.y.numpy())[graph.test_mask]
    assert is_right.mean() == pytest.approx(result.metrics["test_accuracy"])
    other.y[~graph.train_mask] = 0
    assert result.model(other).equals(found)
    other.y[graph.train_mask] = 0
    assert not result.model(other).equals(found)
    del other.y
    assert result.model(other)["prediction"].notna().sum() == 34
    with pytest.raises(UserError, match="x has 4 columns"):
        result.model(changed(x=torch.ones(34, 4)))


def test_a_model_from_tables_predicts_for_pyg(train):
    x = torch.rand(12, 4, 2, generator=torch.Generator().manual_seed(0))
    nodes = pd.DataFrame(x.view(-1, 2).numpy()).add_prefix("x_")
    tables = {
        "graphs": pd.DataFrame({"graph_id": range(12), "label": x.sum((1, 2)).numpy()}),
        "nodes": nodes.assign(graph_id=nodes.index // 4, node_id=nodes.index % 4),
    }
    model = train("graphs", tables).model
    found = model([Data(x=features) for features in x])
    assert found["graph_id"].tolist() == [*range(12)]
    assert found["prediction"].tolist() == model(tables)["prediction"].tolist()


def test_networkx_keeps_its_names_and_hides_test_labels(train):
    names = [1, "1", (0, 1), frozenset([2]), 2.5, "", *range(10, 28)]
    graph = nx.MultiDiGraph(nx.cycle_graph(names))
    graph.add_edge(1, "1")
    for i, name in enumerate(names):
        split = ["train", "train", "val", "test"][i % 4]
        graph.nodes[name].update(label="abc"[i % 3], x=np.array([i, np.nan, 1]), split=split)
    model = train("graphs", graph).model
    found = model(graph)
    assert found["node_id"].tolist() == names and {*found["prediction"]} <= {*"abc"}
    nx.set_node_attributes(graph, dict.fromkeys(names[2::4] + names[3::4], "a"), "label")
    assert model(graph).equals(found)
    with pytest.raises(UserError, match="to_directed"):
        model(graph.to_undirected())


def test_edges_of_multigraphs_come_back_in_their_order(train):
    graphs = [nx.MultiGraph(nx.grid_2d_graph(2, 2)) for _ in range(12)]
    for i, graph in enumerate(graphs):
        graph.add_edges_from([((0, 0), (0, 1)), ((1, 1), (1, 1))])
        nx.set_edge_attributes(graph, i / 7, "label")
    found = train("graphs", graphs).model(graphs[:2])
    expected = [(i, *edge) for i in (0, 1) for edge in graphs[i].edges(keys=True)]
    ids = found[["graph_id", "source", "target", "key"]]
    assert [*ids.itertuples(index=False, name=None)] == expected
    assert found["prediction"].notna().all()


def test_a_list_of_hyperedges(train):
    random = np.random.default_rng(0)
    hyperedges = [{f"n {i}" for i in random.choice(30, 3, replace=False)} for _ in range(100)]
    model = train("hypergraph", hyperedges).model
    candidates = [("n 1", "n 2", "n 3"), {"n 3", "n 2", "n 1"}, ["n 1", "nobody"]]
    found = model(candidates)
    assert [*found] == ["members", "prediction", "error"]
    assert found["members"].tolist() == candidates
    assert found["prediction"][0] == pytest.approx(found["prediction"][1])
    assert "nobody" in found["error"][2]
    assert model(pd.DataFrame({"members": candidates})).equals(found)


def test_neither_pyg_nor_networkx_is_imported():
    code = (
        "import sys, pipeline.api.objects, pipeline.api.model;"
        "assert not {'torch_geometric', 'networkx'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
