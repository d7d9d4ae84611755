"""Preprocessing and prediction with Ray Data, and what else can share its private Ray."""

import io
import os
from unittest.mock import patch

import pandas as pd
import pytest
from typer.testing import CliRunner

from pipeline.cli import app
from pipeline.cluster.connect import Cluster
from pipeline.config.job import TrainSettings
from pipeline.config.load import load_job
from pipeline.console import Console
from pipeline.driver.stages import preprocess_job, run_job
from pipeline.executors.on_ray import RayExecutor
from pipeline.interrupts import Interrupts
from preprocess.shards.format import MANIFEST
from tests.preprocess.test_build import (
    assert_a_wrong_shape_is_named,
    assert_only_missing_and_damaged_shards_are_redone,
    build,
    contents,
)
from tests.support import QUIET, hot, small_run, with_database
from tests.support.molecule_tables import SMALL, measurements, table_run, write_measurements
from tests.support.plain import trained

pytestmark = pytest.mark.cluster


def test_predictions_have_the_same_rows_in_the_same_order(tmp_path):
    settings = ["data.targets=[logD]", "data.inputs=[kelvin]", "train.steps=30"]
    trained(run := table_run(write_measurements(tmp_path / "mine.csv"), tmp_path, *settings))
    table = pd.concat([measurements()] * 20, ignore_index=True)
    table.loc[[3, 2000], "smiles"] = ["C1", "CBr"]
    table.to_csv(tmp_path / "in.csv")
    here, on_ray = (
        hot("predict", run.model, "in.csv", option, cwd=tmp_path)
        for option in ("--no-ray", "--ray")
    )
    assert "Ray Data" in on_ray.stderr and "1 of 3,600 rows" in on_ray.stderr
    pd.testing.assert_frame_equal(
        *(pd.read_csv(io.StringIO(done.stdout)) for done in (here, on_ray))
    )


@pytest.fixture(scope="module")
def on_ray():
    with patch.dict(os.environ), Cluster(min_cpus=2) as cluster:
        cluster.connect()
        yield RayExecutor(TrainSettings(), QUIET, Interrupts(), cluster)


def test_ray_writes_the_same_bytes_as_this_process(on_ray, pcqm, tmp_path):
    (first, _), (second, _) = build(pcqm, tmp_path / "a"), build(pcqm, tmp_path / "b", on_ray)
    assert first.name == second.name
    assert contents(first) == contents(second)


def test_only_missing_and_damaged_shards_are_redone(on_ray, pcqm, tmp_path):
    assert_only_missing_and_damaged_shards_are_redone(pcqm, tmp_path, on_ray)


def test_a_cut_off_manifest_is_mended(on_ray, pcqm, tmp_path):
    run, said = small_run(pcqm, tmp_path), io.StringIO()
    whole = (file := run.shards / MANIFEST).read()
    file.write(whole[:100])
    preprocess_job(run.job, Console(said), on_ray)
    assert "Mending" in said.getvalue() and file.read() == whole


def test_a_wrong_shape_in_a_task_is_reported_without_a_traceback(on_ray, tmp_path):
    assert_a_wrong_shape_is_named(tmp_path, on_ray)


def test_folds_train_side_by_side_and_their_models_predict_as_an_ensemble(on_ray, tmp_path, capfd):
    (table := measurements()[::3]).to_csv(file := tmp_path / "table.csv", index=False)
    settings = [f"data.path={file}", f"workdir={with_database(tmp_path)}", "data.targets=logD"]
    job, said = (
        load_job("molecules", [*SMALL, *settings, "train.steps=2", "folds=2"]),
        io.StringIO(),
    )
    executor = RayExecutor(job.train, Console(said), Interrupts(), on_ray.cluster)

    report = run_job(job, QUIET, executor)

    assert "Training 2 run(s) at a time" in said.getvalue()
    held_out = pd.read_csv(report["held_out"])
    assert sorted(held_out["smiles"]) == sorted(table["smiles"])
    errors = (held_out["prediction"] - held_out["label"]).abs().groupby(held_out["fold"]).mean()
    assert errors.mean() == pytest.approx(report["mean"]["test_mae"], rel=1e-4)

    def predict(*arguments):
        command = ["predict", *map(str, arguments), str(file), "-o", str(tmp_path / "out.csv")]
        done = CliRunner().invoke(app, [*command, f"workdir={tmp_path}"], catch_exceptions=False)
        assert done.exit_code == 0
        assert ("Scoring with Ray Data" in capfd.readouterr().err) == ("--ray" in arguments)
        return pd.read_csv(tmp_path / "out.csv")

    first, second = tmp_path.glob("runs/*/model")
    together = predict("--ray", first, second)
    pd.testing.assert_frame_equal(together, predict("--no-ray", first, second))
    mean = (predict(first)["prediction"] + predict(second)["prediction"]) / 2
    assert [*together["prediction"]] == pytest.approx([*mean], abs=1e-4)


@pytest.mark.usefixtures("on_ray")  # Ray reads its environment on import.
def test_a_rank_sees_the_gpus_of_its_node_and_takes_its_own():
    from pipeline.cluster.worker import Rank, WorkerInfo
    from pipeline.cluster.worker_group import assign_ranks

    places = [("a", "2"), ("a", "5"), ("b", "0")]
    assert assign_ranks([WorkerInfo(node, gpu, "") for node, gpu in places]) == [
        Rank(0, 0, ("2", "5")),
        Rank(1, 1, ("2", "5")),
        Rank(2, 0, ("0",)),
    ]
