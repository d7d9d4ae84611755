"""Classes, bounds and logarithms, from a table through training to predictions."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from pipeline.console import Console
from pipeline.inference.evaluation import evaluate
from pipeline.tasks import target_reports
from pipeline.tasks.ensemble import ensemble_prediction
from pipeline.tasks.targets import Targets
from preprocess.common.errors import UserError
from tests.support import MOLECULES
from tests.support.molecule_tables import table_run
from tests.support.plain import loader_of, scored, trained

POTENCY = {"C": 1.0, "O": 100.0, "F": 1e4, "l": 1e6}  # by the last letter of the SMILES
CLASSES = {"C": "alkyl", "O": "alcohol", "F": "halide", "l": "Halide "}
PROBES = ["CCC", "CCO", "NCF", "CCCl"]


def table_of(molecules):
    """A third of the alcohols' `size` is exact. The rest say only `>1`, which 6 satisfies."""
    sizes = {"C": "0", "O": "6", "F": "2", "l": "4"}
    return pd.DataFrame(
        {
            "smiles": smiles,
            "IC50 (µM)": f"{POTENCY[smiles[-1]]} µM",
            "size": ">1" if smiles[-1] == "O" and number % 3 else sizes[smiles[-1]],
            "$group/kind$": CLASSES[smiles[-1]],
        }
        for number, smiles in enumerate(molecules)
    )


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "mine.csv"
    table_of(MOLECULES).to_csv(file, index=False)
    settings = ["data.targets=[IC*, size, $*]", "data.log=[IC*]", "data.valid_share=0.25"]
    training = ["train.steps=150", "train.rate=1e-2", "model.molecules.coverage=0.8"]
    run = table_run(file, file.parent, *settings, *training)
    return run, trained(run)


def predict(*models, smiles=PROBES):
    tasks, built = [model.task for model in models], [model.build() for model in models]
    prediction = ensemble_prediction(tasks, built) if models[1:] else tasks[0].predictor(built[0])
    return prediction.predict({"smiles": smiles})


def test_bounds_are_learnt_as_bounds_and_logarithms_answer_in_the_users_units(learnt):
    answer = predict(learnt[1], smiles=[*PROBES, "C1"])
    assert answer["prediction_size"][1] > 4.5  # As exact values, the bounds would give 2.7.
    lower, potency, upper = (answer[f"{k}_IC50 (µM)"][:4] for k in ("lower", "prediction", "upper"))
    np.testing.assert_allclose(np.log10(potency), [0, 2, 4, 6], atol=0.7)
    np.testing.assert_allclose(np.divide(upper, potency), np.divide(potency, lower), rtol=1e-4)
    assert answer["prediction_$group/kind$"] == ["alkyl", "alcohol", "Halide", "Halide", None]
    assert answer["probability_$group/kind$_alcohol"][1] > 0.5
    assert [*answer] == [*learnt[1].task.output_columns]


def test_bounds_are_scored_apart_and_logarithms_are_named(learnt, tmp_path):
    run, stored = learnt
    task, outputs = stored.task, scored(run, stored.task, stored.build(), "train")
    found, labels, guesses = task.metrics(outputs), outputs["label"].T, outputs["prediction"].T
    assert found["bound_accuracy.size"] == 1 and found["bound_mae.size"] == 0
    assert found["mae.size"] == pytest.approx(np.nanmean(abs(labels[1] - guesses[1])), rel=1e-4)
    assert 1 not in labels[1] and task.targets.mean[1] == pytest.approx(np.nanmean(labels[1]))
    log_rmse = np.sqrt(np.square(np.log10(labels[0] / guesses[0])).mean())
    assert found["log_rmse.IC50_µM_"] == pytest.approx(log_rmse, rel=1e-3)
    assert found["relative_error.IC50_µM_"] == pytest.approx(log_rmse / task.targets.scale[0], 1e-3)
    task.write_artifacts("train", outputs, tmp_path)
    written = pd.read_csv(tmp_path / "train.csv")
    assert {*written["bound_size"].dropna()} == {">1.0"}
    assert {*written["label_$group/kind$"]} == {"alkyl", "alcohol", "Halide"}


def test_padding_changes_no_loss_of_bounds(learnt):
    task, model = learnt[1].task, learnt[1].build()
    rows = loader_of(learnt[0]).split.tables[0]
    plain, padded = (task.collate(rows, model, bucketed) for bucketed in (False, True))
    assert plain.count == 3 * len(rows) and plain.sides.any()
    torch.testing.assert_close(task.loss(model(padded), padded), task.loss(model(plain), plain))


def test_an_ensemble_takes_the_geometric_mean_and_is_evaluated(learnt, tmp_path):
    run, one = learnt
    bias = one.weights["head.linear.bias"] + torch.eye(5)[0] / float(one.task.targets.scale[0])
    other = replace(one, weights=one.weights | {"head.linear.bias": bias})  # ten times as much
    alone, both, column = predict(one), predict(one, other), "prediction_IC50 (µM)"
    np.testing.assert_allclose(both[column], np.multiply(alone[column], 10**0.5), rtol=1e-3)
    assert both["prediction_$group/kind$"] == alone["prediction_$group/kind$"]

    table = table_of(["CCCCCC", "CCCCCO", "CCCCCF"])
    table.loc[0, "$group/kind$"] = "amine"
    table.to_csv(file := tmp_path / "new.csv", index=False)
    report = evaluate([one, other], str(file), "test", run.job, Console(said := io.StringIO()))
    guesses = predict(one, other, smiles=[*table["smiles"]])[column]
    expected = np.abs(np.log10(guesses) - [0, 2, 4]).mean()
    assert report["metrics"]["test_log_mae"] == pytest.approx(expected, rel=1e-3)
    assert report["rows"] == {"test": 3} and "'amine', which is no class" in said.getvalue()
    file.write_text(file.read_text().replace(" µM", " nM"))
    with pytest.raises(UserError, match="in nM, but the model learnt it in µM"):
        evaluate([one], str(file), "test", run.job, Console(said))


def test_bounds_count_in_choosing_the_best_epoch_but_not_for_intervals():
    target = {"name": "y", "kind": "regression", "mean": 0.0, "scale": 2.0}
    targets = Targets({"targets": [target], "loss": "squared", "coverage": 0.5})
    bounds = {"bound": np.array([[4.0], [4.0]]), "side": np.array([[1], [-1]])}
    outputs = {"label": np.full((2, 1), np.nan), **bounds, **targets.decode(torch.zeros(2, 1))}
    found = target_reports.metrics(targets, outputs)
    assert found == pytest.approx({"bound_accuracy": 0.5, "bound_mae": 2, "relative_error": 2**0.5})
    targets.calibrate(outputs)
    assert targets.uncalibrated() == ["y"]
    outputs["label"][1], outputs["side"][1] = 0, 0
    found = target_reports.metrics(targets, outputs)
    assert (found["rmse"], found["relative_error"]) == pytest.approx((0, 2**0.5))


def test_no_two_names_share_a_metric_key():
    names = ["IC50 (nM)", "IC50 [nM]", "$", "/", "../..", "x" * 300, "x" * 301, "a_1", "a"]
    specs = [{"name": name, "kind": "regression", "mean": 0.0, "scale": 1.0} for name in names]
    targets = Targets({"targets": specs, "loss": "squared", "coverage": 0.9})
    outputs = {"label": np.eye(len(names)), **targets.decode(torch.zeros(len(names), len(names)))}
    keys = [key for key in target_reports.metrics(targets, outputs) if key.startswith("mae.")]
    assert len(keys) == len(names) and all(len(k) < 200 and k[4:].isidentifier() for k in keys)
