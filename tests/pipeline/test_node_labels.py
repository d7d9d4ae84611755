"""The job `graphs` on labels of nodes, where it stacks MLPs and incidence encoders."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import pipeline
from pipeline.config.load import job_for_data, load_job
from pipeline.tasks import Step
from pipeline.tasks.node_features import FeatureScales
from pipeline.tasks.stacking import fit_shares, stacked
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from preprocess.shards.columns import list_column, matrix_column, rows_of
from tests.support import run_of, with_database
from tests.support.graph_tables import communities, one_graph, write_tables
from tests.support.plain import loader_of, scored, train_plainly
from tests.support.tolerance import FORWARD, within_rounding

SMALL = {"model.layers": 1, "model.width": 16, "train.steps": 60, "data.inputs": "*"}


def run_on(tables, folder, *overrides):
    data = write_tables(folder / "data", tables)
    settings = [f"data.path={data}", f"workdir={folder}", "data.inputs=*", *overrides]
    return run_of(load_job("graphs", settings))


def untrained(tables, folder, *overrides):
    task, model = new_model(run_on(tables, folder, *overrides))
    return lambda given: np.array(task.predictor(model.eval()).predict_frames(given)["prediction"])


def test_only_node_labels_take_the_incidence_encoder():
    def kind(level, *overrides):
        return job_for_data(load_job("graphs", overrides), {"schema": {"level": level}}).model.kind

    assert [kind(level) for level in ("nodes", "edges")] == ["incidence", "encoder"]
    assert kind("nodes", "model.heads=2") == "encoder"
    with pytest.raises(UserError, match="within graphs, not of whole graphs"):
        kind("graphs", "model.kind=incidence")


def test_without_features_the_known_labels_get_a_share(tmp_path):
    tables = one_graph(240)
    settings = SMALL | {"data.targets": "side", "workdir": with_database(tmp_path)}
    result = pipeline.run("graphs", settings | {"data.valid_share": 0.3}, tables)
    metrics = result.metrics
    assert min(metrics["test_accuracy"], metrics["test_propagation_accuracy"]) > 0.8
    assert metrics["test_mlp_accuracy"] < 0.5
    blank = tables | {"nodes": tables["nodes"].assign(side=None)}
    assert (result.model(blank)["prediction"] == tables["nodes"]["side"]).mean() < 0.6


def test_with_sparse_words_and_a_random_graph_the_labels_are_not_read(tmp_path):
    random, sides = np.random.RandomState(0), np.arange(300) % 3
    words = random.rand(300, 60) < np.where(np.arange(60) % 3 == sides[:, None], 0.3, 0.03)
    nodes = pd.DataFrame({"node_id": range(300), "label": np.array([*"abc"])[sides]})
    nodes = nodes.join(pd.DataFrame(words.astype(int)).add_prefix("word_"))
    edges = pd.DataFrame(random.randint(300, size=(900, 2)), columns=["source", "target"])
    tables = {"nodes": nodes, "edges": edges}
    result = pipeline.run("graphs", SMALL | {"workdir": with_database(tmp_path)}, tables)
    assert result.metrics["test_accuracy"] > 0.9 > result.metrics["test_propagation_accuracy"]
    blank = tables | {"nodes": nodes.assign(label=None)}
    pd.testing.assert_frame_equal(result.model(blank), result.model(tables))


def test_prediction_runs_only_the_learners_that_have_a_share(tmp_path):
    run = run_on(tables := one_graph(30), tmp_path, "data.targets=side")
    task, model = new_model(run)
    model.eval().shares.copy_(torch.tensor([0.5, 0, 0, 1, 0.25]))
    batch = task.collate(loader_of(run, "valid").split.tables[0], model)
    assert_close(model.predict(batch), model(batch)[:, 0])
    calls = []
    for learner in (*model.mlps, *model.encoders):
        learner.register_forward_hook(lambda module, *_: calls.append(module))
    task.predictor(model).predict_frames(tables | {"nodes": tables["nodes"].assign(side=None)})
    assert calls == [model.mlps[0], model.encoders[1]]


def test_label_propagation_is_scored_for_every_kind_of_target(tmp_path):
    tables = communities(1, (150, 151))
    tables["nodes"]["odd"] = (tables["nodes"]["side"] == "middle").astype(int)
    tables["nodes"].loc[::4, "hint"] = None
    run = run_on(tables, tmp_path, "data.targets=[side, hint, odd]")
    task, model = new_model(run)
    metrics = task.metrics(scored(run, task, model.eval(), "test"))
    assert min(metrics["propagation_accuracy"], metrics["propagation_auc"]) > 0.8
    assert metrics["propagation_rmse"] < 0.7 * metrics["trivial_rmse"]


def test_a_graph_is_indexed_again_only_if_a_cell_differs(tmp_path):
    tables = communities(1, (30, 31))
    tables["nodes"].loc[0, "hint"] = None
    task, model = new_model(run := run_on(tables, tmp_path, "data.targets=side"))
    (first,), (again,) = (loader_of(run).rows_at(0) for _ in range(2))
    graphs = task.collate(first, model).graphs
    assert task.collate_step([again], model, Step(0, None, False))[0].graphs is graphs
    assert task.collate(loader_of(run, "valid").split.tables[0], model).graphs is graphs
    numbers = rows_of(first["node_numbers"]) + np.arange(30, dtype=np.float32)[:, None] // 29
    column = list_column([30], matrix_column(numbers))
    other = first.set_column(first.column_names.index("node_numbers"), "node_numbers", column)
    assert task.collate(other, model).graphs is not graphs


def test_no_node_sees_its_own_label(tmp_path):
    tables = one_graph(30)
    labels = np.random.RandomState(0).rand(30)
    tables["nodes"] = tables["nodes"].drop(columns="side").assign(label=labels)
    predict = untrained(tables, tmp_path)
    before = predict(tables)
    tables["nodes"].loc[3, "label"] += 50
    moved = np.abs(predict(tables) - before) > FORWARD
    assert not moved[3] and moved.mean() > 0.5


@pytest.mark.parametrize("directed", [False, True])
def test_answers_depend_on_features_and_asked_for_directions_and_on_nothing_else(
    tmp_path, directed
):
    tables = communities(12)
    tables["hyperedges"] = tables["hyperedges"][lambda t: t["members"].str.count(" ") != 1]
    predict = untrained(tables, tmp_path, "data.targets=hint", f"data.directed={directed}")
    before, edges = predict(tables), tables["edges"]

    def is_same(**changed):
        return np.allclose(predict(tables | changed), before, atol=1e-5)

    turned = edges.rename(columns={"source": "target", "target": "source"})
    assert is_same(edges=edges[::-1], hyperedges=tables["hyperedges"][::-1])
    assert is_same(edges=turned) == is_same(edges=pd.concat([edges, turned])) != directed
    assert not is_same(edges=edges.assign(inside=1 - edges["inside"]))
    assert not is_same(hyperedges=tables["hyperedges"].assign(purity=0.1))
    assert not is_same(graphs=tables["graphs"].assign(lab="lab0"))
    alone = {level: table[table["graph_id"] == "g03"] for level, table in tables.items()}
    assert np.allclose(predict(alone), before[tables["nodes"]["graph_id"] == "g03"], atol=1e-5)


@pytest.mark.parametrize("graphs", [1, 12])
def test_an_empty_batch_reaches_every_parameter(tmp_path, graphs):
    run = run_on(communities(graphs, (12, 15)), tmp_path, "data.targets=side", "data.directed=true")
    task, model = new_model(run)
    (batch,) = task.collate_step([loader_of(run).split.tables[0][:0]], model, Step(0, None, False))
    task.loss(model(batch), batch).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or p.grad.any()] == []


def test_sparse_columns_stay_sparse_beside_a_dense_one():
    torch.manual_seed(0)
    numbers = torch.cat([2000 + torch.randn(50, 1), 7.0 * (torch.rand(50, 40) < 0.1)], 1)
    numbers[0] = torch.nan
    scales = FeatureScales(41)
    scales.fit_scales(numbers)
    dense, columns, values, places = scales.scaled(numbers)
    assert columns.tolist() == [0] and dense[1:].std() == pytest.approx(1, abs=0.05)
    assert torch.equal(places.T, (numbers[:, 1:] > 0).nonzero() + torch.tensor([0, 1]))
    assert values.isfinite().all() and dense[0] == 0


def test_blanks_do_not_make_measurements_sparse():
    numbers = (7 + torch.randn(50, 40)).masked_fill(torch.rand(50, 40) < 0.8, torch.nan)
    (scales := FeatureScales(40)).fit_scales(numbers)
    assert not scales.is_sparse.any()


def test_stacking_finds_the_shares_and_whether_a_learner_adds_anything():
    torch.manual_seed(0)
    each, truth = torch.randn(400, 3, 1), torch.tensor([0.2, 0, 1])
    labels = stacked(each, truth) + 0.3 * torch.randn(400, 1)

    def fit(*left_out):
        return fit_shares(lambda s: (stacked(each, s) - labels).square().sum(), 3, 400, left_out)

    assert_close(fit().shares, truth, atol=0.05, rtol=0)
    assert fit().beats(fit(0)) and not fit().beats(fit(1))


def test_without_dropout_micro_batches_change_no_loss(tmp_path):
    tables = communities(12)
    tables["nodes"].loc[::3, "side"] = None
    common = ["data.targets=side", "model.dropout=0", "train.steps=2", "train.optimizer=adamw"]
    runs = [run_on(tables, tmp_path, *common, f"train.micro_batch_size={n}") for n in (32, 5)]
    whole, parts = (train_plainly(run)[2].records[2]["loss"] for run in runs)
    assert parts == within_rounding(whole)


def test_zero_3_trains_it_as_zero_0_does(tmp_path):
    settings = SMALL | {"data.targets": "side", "train.steps": 3, "train.optimizer": "adamw"}
    errors = [
        pipeline.run(
            "graphs",
            settings | {"train.zero_stage": stage, "workdir": with_database(tmp_path / str(stage))},
            communities(1, (40, 41)),
        ).metrics["test_relative_error"]
        for stage in (0, 3)
    ]
    assert errors[1] == pytest.approx(errors[0], abs=1e-3)
