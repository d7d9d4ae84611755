"""Class probabilities, and ensembles of every task: stored, registered, combined and evaluated."""

import io
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pipeline
from pipeline.cli import app
from pipeline.config.job import Workspace
from pipeline.config.load import load_job
from pipeline.inference import file_prediction
from pipeline.inference.evaluation import evaluate
from pipeline.inference.predictor import Predictor
from pipeline.inference.references import open_model
from pipeline.runs.stored_ensemble import ensemble_of
from pipeline.runs.stored_model import StoredModel
from pipeline.tasks import name_probabilities, shortest_float, shortest_floats
from pipeline.tasks.hyperedges import reports
from pipeline.tracking import registry
from pipeline.tracking.client import mlflow
from pipeline.tracking.tracker import open_run
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.sources.sets.pairs import Pairs
from tests.support import QUIET, ROOT, run_of
from tests.support.graph_tables import SIDES, communities, graph_run, one_graph, write_tables
from tests.support.hypergraphs import clustered, hypergraph_run, write_lines
from tests.support.molecule_tables import SMALL, measurements, table_run, write_measurements
from tests.support.plain import scored, trained
from tests.support.sets import delaunay_run, jets_run, made_up_jets, write_jets

ORIGIN = {"job": "m", "run": "0123456789abcdef", "token": "abc"}
SIDE_COLUMNS = [f"probability_{side}" for side in SIDES]
REPORTED = "the mean and sd that the run reported"


def two(make_run, *arguments, redraw=True):
    """Two runs of different seeds, and their models."""
    runs = [
        make_run(*arguments, "train.steps=6", f"seed={seed}", f"data.seed={seed * redraw}")
        for seed in (0, 1)
    ]
    return runs, [*map(trained, runs)]


def predicted(models, path):
    file_prediction.predict(Predictor(*models), path, output := io.BytesIO(), QUIET)
    return pd.read_csv(io.BytesIO(output.getvalue()))


def metrics(models, run, data=None, split="test"):
    return evaluate(models, data and str(data), split, run.job, QUIET)["metrics"]


def command(capsys, *arguments):
    app([*map(str, arguments)], standalone_mode=False)
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    return two(graph_run, write_tables(folder / "in", communities()), folder, "data.targets=side")


@pytest.fixture(scope="module")
def molecules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("molecules")
    table = write_measurements(folder / "mine.csv")
    return two(table_run, table, folder, "data.targets=[logD, halogen]")


def test_each_class_has_a_probability_unless_the_row_has_an_error(graphs, tmp_path):
    (run, _), (model, _) = graphs
    tables = communities(3)
    tables["nodes"] = tables["nodes"].astype({"hint": object})
    tables["nodes"].loc[0, "hint"] = "oops"
    found = predicted([model], write_tables(tmp_path / "new", tables))
    failed, good = found[found["error"].notna()], found[found["error"].isna()]
    assert len(failed) and failed[SIDE_COLUMNS].isna().all(axis=None)
    np.testing.assert_allclose(good[SIDE_COLUMNS].sum(axis=1), 1, atol=1e-6)
    assert good[SIDE_COLUMNS].idxmax(axis=1).eq("probability_" + good["prediction"]).all()
    model.task.write_artifacts("test", scored(run, model.task, model.build(), "test"), tmp_path)
    held_out = pd.read_csv(tmp_path / "test.csv")
    assert held_out[SIDE_COLUMNS].idxmax(axis=1).eq("probability_" + held_out["prediction"]).all()


def test_a_long_table_is_predicted_in_pieces(graphs, monkeypatch):
    (run, _), models = graphs
    whole = predicted(models, path := Path(run.job.data.path))
    monkeypatch.setattr("pipeline.tasks.graphs.prediction.PIECE_ROWS", 7)
    assert predicted(models, path).equals(whole)


def test_a_binary_target_keeps_its_prediction_and_gains_two_columns(molecules, tmp_path):
    (run, _), (model, _) = molecules
    rows = pd.DataFrame({"smiles": ["CCF", "C1"]}, index=[7, 7])
    good, bad = Predictor(model).predict_frame(rows).to_dict("records")
    assert [*good][-4:] == ["probability_halogen_0", "probability_halogen_1", "warning", "error"]
    assert good["probability_halogen_1"] == good["prediction_halogen"]
    assert good["probability_halogen_0"] == pytest.approx(1 - good["prediction_halogen"])
    assert np.isnan([bad["probability_halogen_0"], bad["probability_halogen_1"]]).all()
    model.task.write_artifacts("test", scored(run, model.task, model.build(), "test"), tmp_path)
    held_out = pd.read_csv(tmp_path / "test.csv")
    assert held_out["probability_halogen_1"].equals(held_out["prediction_halogen"])


def test_two_classes_never_share_a_column():
    assert name_probabilities({"prediction_a": ["b_c", "b_c_2"], "prediction_a_b": ["c"]}) == {
        "prediction_a": {"b_c": "probability_a_b_c", "b_c_2": "probability_a_b_c_2"},
        "prediction_a_b": {"c": "probability_a_b_c_3"},
    }


def test_numbers_are_shortened_at_once_as_one_by_one():
    random = np.random.RandomState(0)
    numbers = np.float32([*random.randn(2000) * 10.0 ** random.randint(-30, 30, 2000), np.inf, 0])
    assert shortest_floats(numbers) == [*map(shortest_float, numbers)]
    assert shortest_floats(np.float32([np.nan])) == [None]


def test_the_class_is_the_one_of_highest_mean_probability(graphs, tmp_path):
    (run, _), models = graphs
    new = write_tables(tmp_path / "new", tables := communities(5, seed=1))
    found = predicted(models, new)
    each = np.array([predicted([model], new)[SIDE_COLUMNS] for model in models])
    best = each.mean(0).argmax(1)
    np.testing.assert_allclose(found[SIDE_COLUMNS], each.mean(0), atol=1e-6)
    assert found["prediction"].tolist() == SIDES[best].tolist()
    spread = each.std(0, ddof=1)[np.arange(len(best)), best]
    np.testing.assert_allclose(found["spread"], spread, atol=1e-6)
    assert Predictor(*models).predict_frame(tables)["prediction"].tolist() == [*found["prediction"]]
    accuracy = (found["prediction"] == tables["nodes"]["side"]).mean()
    assert metrics(models, run, new)["test_accuracy"] == pytest.approx(accuracy)


def test_members_may_know_other_classes(graphs, tmp_path):
    (run, _), (model, _) = graphs
    tables = communities()
    tables["nodes"]["side"] = tables["nodes"]["side"].replace("left", "port")
    folder = write_tables(tmp_path / "port", tables)
    other = trained(graph_run(folder, tmp_path, "data.targets=side", "train.steps=2"))
    found, alone = predicted([model, other], folder), predicted([other], folder)
    np.testing.assert_allclose(found["probability_port"], alone["probability_port"] / 2, 1e-5)
    np.testing.assert_allclose(found.filter(like="probability_").sum(axis=1), 1, atol=1e-6)
    with pytest.raises(UserError, match="same rows, labels and classes"):
        metrics([model, other], run, write_tables(tmp_path / "new", communities(5, seed=1)))


def test_members_that_read_labels_score_the_same_nodes_of_a_new_graph(tmp_path):
    own, new = (write_tables(tmp_path / str(size), one_graph(size)) for size in (90, 60))
    (run, _), models = two(graph_run, own, tmp_path, "data.targets=side")
    report = evaluate(models, str(new), "test", run.job, QUIET)
    assert report["rows"] == evaluate(models[:1], str(new), "test", run.job, QUIET)["rows"]
    with pytest.raises(UserError, match=REPORTED):
        metrics(models, run, own)


@pytest.mark.parametrize("task", ["graphs", "molecules"])
@pytest.mark.parametrize("has_shards", [True, False])
def test_members_of_different_splits_refuse_their_own_data(task, has_shards, request, tmp_path):
    (run, _), models = request.getfixturevalue(task)
    workspace = run.job if has_shards else Workspace(workdir=str(tmp_path))
    for data in (None, run.job.data.path, str(run.shards)):
        with pytest.raises(UserError, match=REPORTED):
            evaluate(models, data, "test", workspace, QUIET)


def test_training_rows_are_recognised_in_another_file(molecules, tmp_path):
    (run, _), models = molecules
    measurements()[::-2].to_csv(file := tmp_path / "some.csv")
    with pytest.raises(UserError, match="has rows that a member was trained on"):
        metrics(models, run, file)
    (
        new := pd.DataFrame({"smiles": ["CCCCCCCCI", "BrCCCCCCBr"], "logD": 1.5, "halogen": 1})
    ).to_csv(file)
    error = (Predictor(*models).predict_frame(new)["prediction_logD"] - 1.5).abs().mean()
    assert metrics(models, run, file)["test_mae"] == pytest.approx(error, 1e-5)


def test_members_of_one_split_never_call_their_training_rows_test(molecules):
    (run, _), (model, _) = molecules
    assert metrics([model, model], run) == pytest.approx(metrics([model], run))
    with pytest.raises(UserError, match="leave it out to score the members' own split"):
        metrics([model, model], run, run.job.data.path)


def test_hyperedges_are_scored_against_the_same_negatives(tmp_path, monkeypatch):
    hyperedges = clustered(120)
    own = write_lines(tmp_path / "own.txt", hyperedges[:100])
    new = write_lines(tmp_path / "new.txt", hyperedges[100:])
    (run, _), models = two(hypergraph_run, own, tmp_path)
    assert models[0].task.spec["names"] != models[1].task.spec["names"]
    with pytest.raises(UserError, match=REPORTED):
        metrics(models, run, own)
    (leader, built), (task, model) = ((model.task, model.build()) for model in models)
    (led,) = leader.labelled_rows(str(new), "test", built)
    (like,) = task.labelled_rows_like(str(new), "test", model, leader, built)
    names = [
        np.array(t.spec["names"])[c.table["negatives"].combine_chunks().flatten()].tolist()
        for t, c in [(leader, led), (task, like)]
    ]
    assert names[0] == names[1]
    rows = {"members": [" ".join(map(str, members)) for members in hyperedges[100:]]}
    each = [Predictor(model).predict_frame(pd.DataFrame(rows))["prediction"] for model in models]
    found = Predictor(*models).predict_frame(pd.DataFrame(rows))["prediction"].dropna()
    np.testing.assert_allclose(found, ((each[0] + each[1]) / 2).dropna(), 1e-5)
    seen, measure = [], reports.metrics
    monkeypatch.setattr(reports, "metrics", lambda *a: seen.append(a[0]) or measure(*a))
    assert 0 < metrics(models, run, new)["test_auc"] <= 1
    np.testing.assert_allclose(torch.tensor(seen[0]["model"][:, 0]).sigmoid(), found, 1e-4)


def test_set_to_graph_averages_the_logits_before_decoding(tmp_path):
    (run, _), models = two(delaunay_run, tmp_path, redraw=False)
    points = np.random.RandomState(0).rand(9, 2)
    found = Predictor(*models).predict_frame(pd.DataFrame(points, columns=[*"xy"]).assign(set_id=1))
    pairs = Pairs(np.array([9]))
    mean = np.mean([model.task.scorer(model.build())(pairs, points) for model in models], 0)
    assert len(found) and found[["i", "j"]].values.tolist() == pairs.ends.T[mean > 0].tolist()
    np.testing.assert_allclose(found["score"], 1 / (1 + np.exp(-mean[mean > 0])), 1e-4)
    assert 0 < metrics(models, run)["test_f1"] <= 1


def test_an_ensemble_of_jets_scores_new_files_only(tmp_path):
    own, new = (write_jets(tmp_path / f"{s}.root", made_up_jets(60, seed=s)) for s in (0, 1))
    (run, _), models = two(jets_run, own, tmp_path)
    assert "test_ari" in metrics(models, run, new) and len(predicted(models, new))
    for workspace in (run.job, Workspace(workdir=str(tmp_path / "elsewhere"))):
        with pytest.raises(UserError, match=REPORTED):
            evaluate(models, str(own), "test", workspace, QUIET)


def test_an_ensemble_of_a_users_task(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    (run, _), models = two(
        lambda *keys: run_of(load_job("trail_slope.yaml", [*keys])), redraw=False
    )
    ensemble_of(models, ORIGIN).write(Location.of(folder := tmp_path / "both"))
    with pytest.raises(UserError, match="--trust-code"):
        pipeline.load_model(folder)
    rows = run.open_split("valid").tables[0].to_pydict()
    trails = [" ".join(str(height) for (height,) in nodes) for nodes in rows["nodes"]]
    found = pipeline.predict(folder, {"heights": [*trails, "x"]}, trust_code=True)
    assert found["spread"][:-1].gt(0).all() and "'x'" in found["error"].iloc[-1]
    error = (found["prediction"][:-1] - rows["slope"]).abs().mean()
    assert metrics(models, run, split="valid")["valid_mae"] == pytest.approx(error, 1e-4)


def test_a_damaged_or_incomplete_ensemble_is_refused(graphs, tmp_path):
    _, models = graphs
    assert ensemble_of(models[:1], ORIGIN) is models[0]
    ensemble_of(models, ORIGIN).write(folder := Location.of(tmp_path))
    models[0].write(folder / "members" / "2")
    with pytest.raises(UserError, match=r"members/2/model\.json is missing or damaged"):
        open_model(str(folder), Workspace())
    (folder / "ensemble.json").write_json([])
    with pytest.raises(UserError, match="does not describe an ensemble"):
        open_model(str(folder), Workspace())
    (folder / "ensemble.json").delete()
    with pytest.raises(UserError, match="is not a model"):
        open_model(str(folder), Workspace())


def test_mlflow_predicts_with_all_members_and_lists_their_columns(graphs, tmp_path):
    _, models = graphs
    workspace = Workspace(workdir=str(tmp_path))
    run_id = open_run(workspace, ORIGIN)
    uri = registry.register(workspace, ensemble_of(models, ORIGIN), "m", run_id, {})
    registry.pull(workspace, uri, tmp_path / "copy")
    served, tables = mlflow.pyfunc.load_model(str(tmp_path / "copy")), communities(2)
    found = served.predict(tables)
    assert [*found] == served.metadata.get_output_schema().input_names()
    assert found[SIDE_COLUMNS].equals(Predictor(*models).predict_frame(tables)[SIDE_COLUMNS])
    changed = replace(models[1], weights={k: v + 1 for k, v in models[1].weights.items()})
    other = ensemble_of([models[0], changed], ORIGIN)
    assert registry.register(workspace, other, "m", run_id, {}) == "models:/m/2"


def test_repeats_register_as_one_version(tmp_path, capsys):
    table, workdir = write_measurements(tmp_path / "mine.csv"), f"workdir={tmp_path}"
    settings = {key: json.loads(value) for key, value in (pair.split("=") for pair in SMALL)}
    settings |= {"workdir": str(tmp_path), "data.path": str(table), "train.steps": 2}
    settings |= {"data.targets": ["halogen"]}
    result = pipeline.run("molecules", settings | {"repeat": 2})
    uri = result.model_uri
    columns = ["smiles", "prediction", "spread", "probability_0", "probability_1"]
    assert [*result.model(["CCF"])] == [*columns, "warning", "error"]

    shown = json.loads(command(capsys, "models", "show", uri, workdir, "--json"))
    assert (shown["members"], shown["data"], shown["job"]) == ("2", "mine.csv", "molecules")
    assert shown["metrics"] == result.metrics and "token" not in shown
    assert "members 2" in command(capsys, "models", "list", workdir)
    command(capsys, "models", "pull", uri, copy := tmp_path / "copy", workdir)
    assert uri in command(capsys, "models", "register", copy, workdir)
    assert len(registry.list_versions(Workspace(workdir=str(tmp_path)))) == 1
    for _ in range(2):
        promoted = command(capsys, "models", "promote", uri, "--if-better", workdir)
    assert "relative_error" in promoted

    hint = "FOLDER/artifacts/model/members/1"
    with pytest.raises(UserError, match=hint):
        pipeline.run("molecules", settings | {"model.init": uri})
    for data in ([], [table]):
        with pytest.raises(UserError, match=hint):
            command(capsys, "predict", uri, *data, "--embeddings", workdir)
    assert isinstance(open_model(hint.replace("FOLDER", str(copy)), Workspace()), StoredModel)
