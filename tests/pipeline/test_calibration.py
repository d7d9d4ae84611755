"""Intervals are set by validation rows that chose nothing."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from pipeline.tasks import target_reports
from pipeline.tasks.calibration import calibration_rows
from pipeline.tasks.targets import Targets
from pipeline.training.distributed import Ranks
from pipeline.training.worker import new_model
from tests.support import MOLECULES, made_up_gap
from tests.support.graph_tables import communities, graph_run, one_graph, write_tables
from tests.support.molecule_tables import table_run
from tests.support.plain import loader_of, scored, train_plainly

SCHEDULE = ["train.steps=12", "train.validate_every=2", "train.patience=2"]


def targets_of(grouping="smiles", coverage=0.9, is_trial=False, **details):
    target = {"name": "y", "kind": "regression", "mean": 0.0, "scale": 1.0} | details
    spec = {"targets": [target], "loss": "squared", "coverage": coverage}
    return Targets(spec | {"calibration_groups": grouping, "validation_must_choose": is_trial})


def validation(targets, labels, smiles=None, raw=None):
    rows = np.arange(len(labels))
    smiles = np.array(smiles or [*map(str, rows)], object)
    raw = torch.zeros(len(rows), 1) if raw is None else raw
    label = np.array(labels, np.float32)[:, None]
    return {"row": rows, "smiles": smiles, "label": label, **targets.decode(raw)}


def molecules_run(folder, shifts):
    table = pd.DataFrame({"smiles": MOLECULES, "y": [*map(made_up_gap, MOLECULES)]})
    table["split"] = ["train", "valid"] * 30
    table.loc[1::2, "y"] += shifts
    table.to_csv(folder / "in.csv", index=False)
    return table_run(folder / "in.csv", folder, "data.targets=y", *SCHEDULE)


def graphs_run(folder, shifts):
    tables = communities(60, (4, 6))
    tables["graphs"]["split"] = ["train", "valid"] * 30
    tables["graphs"].loc[1::2, "size"] += shifts
    return graph_run(write_tables(folder / "in", tables), folder, "data.targets=size", *SCHEDULE)


@pytest.mark.parametrize("run_of", [molecules_run, graphs_run])
def test_a_row_either_chooses_the_weights_or_sets_the_interval(run_of, tmp_path):
    def outcome(shifts):
        run = run_of(tmp_path, shifts)
        _, progress, reporter = train_plainly(run)
        task, model = new_model(run)  # The first weights, which no label has chosen.
        task.finish(model.eval(), outputs := scored(run, task, model))
        reserved = task.targets.calibration_rows(outputs)[outputs["row"].argsort()]
        whole = reporter.records[2]["valid_mae"]
        return progress, task.spec["targets"][0]["radius"], whole, reserved

    progress, radius, whole, reserved = outcome(0)
    assert reserved.sum() == 15
    same_progress, other_radius, other_whole, _ = outcome(100 * reserved)
    assert same_progress == progress and other_radius > radius + 50 and other_whole > whole + 30
    other_progress, same_radius, _, _ = outcome(100 * ~reserved)
    assert other_progress.best_value != progress.best_value and same_radius == radius


def test_intervals_cover_new_rows_after_a_choice_among_many_models():
    """Each of 200 models has the same errors on average, and the luckiest is chosen."""
    random, covered = np.random.RandomState(0), []
    for _ in range(150):
        targets, errors = targets_of(), random.randn(200, 38)
        reserved = targets.calibration_rows(validation(targets, errors[0]))
        luckiest = errors[np.square(errors[:, ~reserved]).sum(1).argmin()]
        targets.calibrate(validation(targets, luckiest))
        new = validation(targets, random.randn(200))
        covered.append(((new["lower"] <= new["label"]) & (new["label"] <= new["upper"])).mean())
    assert np.mean(covered) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    ("grouping", "forms"),
    [
        ("parents", ["{}C(=O)O", "OC(=O){}", "{}C(=O)[O-].[Na+]"]),
        ("scaffolds", ["C1{}C1", "C1{}C1O", "C1{}C1N.Cl"]),
    ],
)
def test_the_forms_of_a_molecule_stay_in_one_half(grouping, forms):
    smiles = [form.format("C" * size) for size in range(1, 13) for form in forms]
    targets = targets_of(grouping)
    reserved = targets.calibration_rows(validation(targets, range(36), smiles)).reshape(12, 3)
    assert reserved.sum() == 18 and (reserved == reserved[:, :1]).all()
    again = targets_of(grouping).calibration_rows(validation(targets, range(36), smiles[::-1]))
    assert (again[::-1] == reserved.ravel()).all()


def test_the_nodes_of_one_graph_are_halved_alike_by_any_number_of_workers(tmp_path):
    tables = one_graph(300)
    tables["nodes"]["side"] = np.random.RandomState(0).randn(300)
    run = graph_run(write_tables(tmp_path / "in", tables), tmp_path, "data.targets=side")
    halves = []
    for size in (1, 3):
        task, model = new_model(run)
        parts = [loader_of(run, "valid", Ranks(rank, size)) for rank in range(size)]
        batches = [task.collate(rows, model) for part in parts for rows in part.rows_in_order()]
        each = [batch.for_reports for batch in batches]
        outputs = {name: np.concatenate([part[name] for part in each]) for name in each[0]}
        halves.append({*outputs["node_id"][task.targets.calibration_rows(outputs)]})
    assert halves[0] == halves[1] and len(halves[0]) == len(outputs["row"]) // 2 == 12


@pytest.mark.parametrize(
    ("rows", "is_trial", "reserved"),
    [(8, False, 0), (9, False, 9), (16, False, 16), (18, False, 9), (16, True, 0), (18, True, 9)],
)
def test_nine_labels_give_an_interval_unless_they_rank_trials(rows, is_trial, reserved):
    targets = targets_of(is_trial=is_trial)
    targets.calibrate(outputs := validation(targets, range(rows)))
    assert targets.calibration_rows(outputs).sum() == reserved
    assert ("lower" in targets.columns) == bool(reserved)
    said = "".join(target_reports.remarks(targets, "valid", outputs))
    assert ("takes 9" in said and "data.valid_share" in said) == (not reserved)


def test_a_scarce_target_calibrates_on_all_its_labels_while_other_rows_choose():
    labels = np.full((100, 2), np.nan)
    labels[:, 0], labels[:10, 1] = 0, 0
    outputs = {"label": labels, "smiles": [*map(str, range(100))]}
    reserved = calibration_rows(outputs, "smiles", np.ones(2, bool), 9, must_choose=False)
    assert reserved[:10].all() and 50 <= reserved.sum() <= 60


def test_a_small_table_keeps_its_last_weights_and_its_interval(tmp_path):
    table = pd.DataFrame({"smiles": MOLECULES, "y": [*map(made_up_gap, MOLECULES)]})
    table.assign(split=(["train"] * 4 + ["valid"]) * 12).to_csv(tmp_path / "in.csv", index=False)
    run = table_run(tmp_path / "in.csv", tmp_path, "data.targets=y", *SCHEDULE)
    _, progress, reporter = train_plainly(run)
    assert (progress.step, progress.best_step) == (12, None) and "valid_mae" in reporter.records[2]
    task, model = new_model(run)
    task.finish(model.eval(), scored(run, task, model))
    assert "lower" in task.output_columns
    assert train_plainly(replace(run, is_trial=True))[1].best_step


@pytest.mark.parametrize("details", [{}, {"mean": 1e4}, {"log": True, "mean": -7.0}])
def test_rounding_never_uncovers_the_row_that_sets_the_radius(details):
    for seed in range(40):
        torch.manual_seed(seed)
        spec = {"name": "y", "kind": "regression", "mean": 0.0, "scale": 1.0} | details
        targets = Targets({"targets": [spec], "loss": "squared", "coverage": 0.9})
        labels, raw = targets.decode(torch.randn(9, 1))["prediction"][:, 0], torch.randn(9, 1)
        targets.calibrate(validation(targets, labels, raw=raw))
        found = target_reports.metrics(targets, validation(targets, labels, raw=raw))
        assert found["coverage"] == 1
