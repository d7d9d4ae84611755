import csv
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, roc_auc_score

import pipeline
from benchmarks.triples import write_triples
from pipeline.inference import file_prediction
from pipeline.inference.evaluation import evaluate
from pipeline.inference.predictor import Predictor
from pipeline.tasks import Step
from pipeline.tasks.graphs.entries import entries_of
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from preprocess.sources.hypergraphs.node_sets import NodeSets
from tests.support import QUIET
from tests.support.graph_tables import TARGETS, communities, graph_run, one_graph, write_tables
from tests.support.plain import loader_of, scored, trained
from tests.support.tolerance import FORWARD, within_rounding

IDS = {
    "graphs": ["graph_id"],
    "nodes": ["graph_id", "node_id"],
    "edges": ["graph_id", "source", "target"],
    "hyperedges": ["graph_id", "members"],
}


def metrics_of(run, model, data=None, split="test"):
    return evaluate([model], data and str(data), split, run.job, QUIET)["metrics"]


def predict_folder(model, folder):
    file_prediction.predict(Predictor(model), folder, out := folder.with_suffix(".csv"), QUIET)
    with out.open() as file:
        return list(csv.DictReader(file))


def untrained(folder, *overrides):
    """Gives a function from tables to their predictions."""
    task, model = new_model(graph_run(folder, folder / "work", *overrides))
    predict = task.predictor(model.eval()).predict_frames
    return lambda tables: np.array(predict(tables)["prediction"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tables(tmp_path_factory.mktemp("graphs") / "tables", communities(40))


@pytest.fixture(scope="module")
def filling(tmp_path_factory):
    """A model of one graph without features, a third of whose labels are blank."""
    tables, work = one_graph(180), tmp_path_factory.mktemp("one")
    truth = tables["nodes"]["side"].copy()
    tables["nodes"].loc[120:, "side"] = None
    run = graph_run(
        write_tables(work / "tables", tables), work, "data.targets=side", "train.steps=30"
    )
    return run, trained(run), tables, truth


@pytest.mark.parametrize("level", TARGETS)
def test_labels_at_each_level_are_learnt_and_come_back_by_id(folder, tmp_path, level):
    run = graph_run(folder, tmp_path, f"data.targets={TARGETS[level]}", "train.steps=80")
    model = trained(run)

    assert metrics_of(run, model)["test_relative_error"] < 0.7
    rows, table = predict_folder(model, folder), pd.read_csv(folder / f"{level}.csv", dtype=str)
    assert [*rows[0]][: len(IDS[level]) + 1] == [*IDS[level], "prediction"]
    assert [[row[name] for name in IDS[level]] for row in rows] == table[IDS[level]].values.tolist()
    outputs = scored(run, model.task, model.build(), "test")
    found = [rows[line - 2]["prediction"] for line in outputs["row"]]
    if level == "nodes":
        assert found == [model.task.targets.classes[0][int(p)] for p in outputs["prediction"][:, 0]]
    else:
        np.testing.assert_allclose(np.array(found, float), outputs["prediction"][:, 0], atol=1e-4)


def test_blank_labels_are_filled_in_from_the_known_ones(filling):
    run, model, _, truth = filling
    rows = predict_folder(model, run.job.local / "tables")
    assert accuracy_score(truth[120:], [row["prediction"] for row in rows[120:]]) > 0.85
    assert not any(row["error"] for row in rows)
    metrics = metrics_of(run, model)
    assert metrics_of(run, model, run.job.data.path) == within_rounding(metrics)
    assert min(metrics["test_accuracy"], metrics["test_vote_accuracy"]) > 0.8


@pytest.mark.parametrize("level", ["nodes", "edges", "hyperedges"])
def test_no_row_sees_its_own_label_or_that_of_its_copy(tmp_path, level):
    tables = {k: t.drop(columns=TARGETS[k]) for k, t in communities(1, (30, 31)).items()}
    copies = 1 if level == "nodes" else 2
    labels = np.random.RandomState(0).rand(count := len(tables[level]))
    tables[level] = pd.concat([tables[level].assign(label=labels)] * copies, ignore_index=True)
    predict = untrained(write_tables(tmp_path, tables))
    before = predict(tables)

    tables[level].loc[own := [3 + count * copy for copy in range(copies)], "label"] += 50
    moved = np.abs(predict(tables) - before) > FORWARD
    assert not moved[own].any() and moved.mean() > 0.5


def test_a_step_asks_for_the_labels_that_it_hides(filling):
    run, stored, *_ = filling
    task, model, rows = stored.task, stored.build(), loader_of(run).rows_at(0)
    first, again, other = (
        task.collate_step(rows, model, Step(s, None, False))[0] for s in (1, 1, 2)
    )
    known = first.known.own[:, -1].nonzero()[:, 0]
    assert sorted([*known.tolist(), *first.asked.tolist()]) == rows[0]["asked"][0].as_py()
    assert torch.equal(first.asked, again.asked) and not torch.equal(first.asked, other.asked)


@pytest.mark.parametrize(("order", "least", "most"), [(3, 0.95, 1), (2, 0.35, 0.65)])
def test_only_order_three_tells_triples_that_cover_the_same_pairs(tmp_path, order, least, most):
    folder = write_triples(tmp_path / "triples", 400)
    small = ["model.layers=0", "model.width=32", "train.batch_size=32", "train.steps=300"]
    run = graph_run(folder, tmp_path, f"model.graphs.order={order}", *small)
    assert least <= metrics_of(run, trained(run))["test_accuracy"] <= most


def test_answers_do_not_depend_on_spelling_order_or_batch_mates(folder):
    predict, tables = untrained(folder, "data.targets=size"), communities(5)
    before = predict(tables)

    shuffled = {
        k: t.sample(frac=1, random_state=0) if k != "graphs" else t for k, t in tables.items()
    }
    members = shuffled["hyperedges"]["members"].map(lambda cell: cell.split()[::-1])
    turned = shuffled["edges"].rename(columns={"source": "target", "target": "source"})
    shuffled |= {
        "hyperedges": shuffled["hyperedges"].assign(members=members),
        "edges": pd.concat([shuffled["edges"], turned]),
    }
    np.testing.assert_allclose(predict(shuffled | {"edges": turned}), before, atol=1e-4)
    alone = {level: table[table["graph_id"] == "g03"] for level, table in tables.items()}
    np.testing.assert_allclose(predict(alone), before[3:4], atol=1e-4)


@pytest.mark.parametrize("directed", [False, True])
def test_direction_counts_only_if_asked_for(tmp_path, directed):
    nodes = pd.DataFrame({"node_id": range(9), "label": np.arange(9) / 2})
    edges = pd.DataFrame({"source": [0, 1, 2, 4], "target": [1, 2, 3, 4]})
    tables, turned = {"nodes": nodes, "edges": edges}, edges.set_axis(["target", "source"], axis=1)
    predict = untrained(write_tables(tmp_path, tables), f"data.directed={directed}")
    for others in (turned, pd.concat([edges, turned[:-1]])):
        assert (
            np.allclose(predict(tables | {"edges": others}), predict(tables), atol=1e-5) != directed
        )


def test_entries_are_linear_in_the_members():
    sets = NodeSets(np.r_[0:5000, 0, 1, 2, 2, 1, 0, 1, 0, 7], np.array([5000, 3, 3, 2, 1]))
    structure = entries_of(np.array([5000]), sets, np.zeros(5, bool), 3).structure
    assert [structure.size(arity) for arity in (1, 2, 3)] == [5002, 2 * (5000 + 3 + 1), 6]


@pytest.mark.parametrize("target", TARGETS.values())
@pytest.mark.parametrize("kind", ["encoder", "mlp"])
def test_an_empty_batch_reaches_every_parameter(tmp_path, target, kind):
    tables = communities(12 if target == "size" else 1, (12, 15))
    run = graph_run(
        write_tables(tmp_path, tables),
        tmp_path / "work",
        f"data.targets={target}",
        f"model.kind={kind}",
    )
    task, model = new_model(run)
    (batch,) = task.collate_step([loader_of(run).split.tables[0][:0]], model, Step(0, None, False))
    task.loss(model(batch), batch).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or p.grad.any()] == []


def test_several_kinds_of_target_and_their_metrics(tmp_path):
    tables = communities()
    nodes = tables["nodes"].assign(end=lambda t: np.where(t["side"] == "left", "near", "far"))
    nodes["odd"] = (nodes["side"] == "middle").astype(int).where(nodes.index % 4 > 0)
    folder = write_tables(tmp_path / "t", tables | {"nodes": nodes})
    run = graph_run(folder, tmp_path, "data.targets=[side, hint, end, odd]", "train.steps=20")
    stored = trained(run)
    outputs = scored(run, stored.task, stored.build(), "test")
    metrics, labels = stored.task.metrics(outputs), outputs["label"]

    assert metrics["accuracy.side"] == accuracy_score(
        labels[:, 0], outputs["probabilities_0"].argmax(1)
    )
    assert metrics["auc.end"] == roc_auc_score(labels[:, 2], outputs["probabilities_2"][:, 1])
    assert {"rmse.hint", "coverage.hint", "auc.odd", "trivial_accuracy.side"} <= {*metrics}
    stored.task.write_artifacts("test", outputs, tmp_path)
    assert {f.name for f in tmp_path.glob("*-test.png")} == {
        f"{n}-test.png" for n in ("parity", "curves", "confusion")
    }
    written = pd.read_csv(tmp_path / "test.csv")
    assert [*written["label_side"]] == [*nodes["side"][written["row"] - 2]]


def test_a_bad_cell_costs_its_graph_and_a_bad_edge_the_file(folder, tmp_path):
    model, tables = (
        trained(graph_run(folder, tmp_path, "data.targets=size", "train.steps=2")),
        communities(3),
    )
    tables["nodes"] = tables["nodes"].astype(str)
    tables["nodes"].loc[0, ["hint", "side"]] = ["high", "never seen"]
    tables["nodes"].loc[len(tables["nodes"]) - 1, "side"] = "never seen"
    tables["graphs"] = tables["graphs"].drop(columns="size")

    bad, *good = predict_folder(model, new := write_tables(tmp_path / "new", tables))
    assert (bad["prediction"], bad["error"]) == (
        "",
        "nodes.csv, row 2: hint is 'high', which is not a finite number",
    )
    assert all(row["prediction"] and not row["error"] for row in good)
    tables["edges"].loc[1, "target"] = "nobody"
    with pytest.raises(UserError, match=r"edges.csv, row 3: the node 'nobody' of the graph 'g00'"):
        predict_folder(model, write_tables(new, tables))
    with pytest.raises(UserError, match="has no column 'hint', which the model reads"):
        predict_folder(
            model,
            write_tables(new, communities(3) | {"nodes": tables["nodes"].drop(columns="hint")}),
        )


def test_a_held_out_folder_is_scored_and_what_it_lacks_is_said(folder, tmp_path):
    run = graph_run(folder, tmp_path, "data.targets=size", "train.steps=2")
    model, tables, said = trained(run), communities(4, seed=1), []
    nodes = tables["nodes"].assign(side=lambda t: t["side"].str.upper().where(t.index > 1, "new"))
    new = write_tables(
        tmp_path / "new", {"graphs": tables["graphs"].assign(split="test"), "nodes": nodes}
    )

    assert evaluate([model], str(new), "test", run.job, QUIET)["rows"] == {"test": 4}
    next(Predictor(model).predict_file(new, said.append))
    assert said[0] == "nodes.csv: 2 row(s) have a blank, rare or new 'side'."
    assert said[1] == "The model was trained with edges, and here there are none."


def test_from_python_as_tables_or_as_one_frame(filling):
    run, model, tables, _ = filling
    expected = [row["prediction"] for row in predict_folder(model, run.job.local / "tables")]
    stacked = pd.concat([table.assign(table=level) for level, table in tables.items()])
    for given in (tables, stacked):
        assert [*pipeline.predict(str(run.model), given)["prediction"]] == expected
    with pytest.raises(UserError, match="dictionary of tables"):
        pipeline.predict(str(run.model), tables["nodes"])


def test_validation_labels_do_not_reach_the_test_metrics(filling, tmp_path):
    run, model, tables, _ = filling
    nodes = tables["nodes"].assign(split=np.resize(["train", "valid", "test"], 180))
    changed = nodes.assign(side=nodes["side"].mask(nodes["split"] == "valid", "left"))
    given, other = (
        metrics_of(run, model, write_tables(tmp_path, tables | {"nodes": n}))
        for n in (nodes, changed)
    )
    assert given == other


def test_test_labels_change_nothing_that_training_sees(filling, tmp_path):
    run, stored, tables, _ = filling
    tested = scored(run, stored.task, stored.build(), "test")["row"] - 2
    nodes = tables["nodes"].assign(split="train")  # A drawn split is stratified by the labels.
    nodes.loc[tested, "split"] = "test"
    changed = nodes.assign(side=nodes["side"].mask(nodes["split"] == "test", "left"))
    run, other = (
        graph_run(
            write_tables(tmp_path / name, tables | {"nodes": n}), tmp_path, "data.targets=side"
        )
        for name, n in [("given", nodes), ("changed", changed)]
    )
    seen = [[s.sha256 for s in r.manifest.shards if s.split != "test"] for r in (run, other)]
    assert seen[0] == seen[1] and replace(other, job=run.job).name != run.name
