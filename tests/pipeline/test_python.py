"""`pipeline.run`: training in the calling process, which is left as it was."""

import gc
import importlib
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from alembic.ddl.impl import DefaultImpl
from safetensors.torch import load_file

import pipeline
from pipeline.cluster.connect import Cluster
from pipeline.config.load import load_job
from pipeline.console import TrainingBar
from pipeline.executors import choice
from pipeline.interrupts import Interrupts, InterruptsBetweenImports
from pipeline.tracking.client import mlflow, open_client
from pipeline.tracking.store import creating_database
from pipeline.training.environment import usable_cores
from tests.support import QUIET, assert_one_whole_run, run_of, with_database
from tests.support.molecule_tables import SMALL, write_measurements


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    return dict(setting.split("=") for setting in SMALL) | {
        "data.path": write_measurements(folder / "table.csv"),
        "data.targets": ["logD"],
        "workdir": with_database(folder / "work"),
        "train": {"steps": np.int64(12), "log_every": 1},
    }


def client_of(settings):
    return mlflow.MlflowClient(*[f"sqlite:///{settings['workdir']}/mlflow.db"] * 2)


def process_state():
    return {
        "folder": Path.cwd(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "streams": (sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "threads": (torch.get_num_threads(), {*threading.enumerate()}),
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (torch.get_rng_state().tolist(), torch.get_default_dtype()),
        "modes": (torch.is_grad_enabled(), torch.distributed.is_initialized()),
        "environment": dict(os.environ),
        "hooks": (sys.excepthook, gc.get_threshold(), logging.root.manager.disable),
        "warnings": [*warnings.filters],
        "mlflow": (mlflow.get_tracking_uri(), mlflow.get_registry_uri(), mlflow.active_run()),
    }


def test_two_runs_leave_the_caller_as_it_was(settings, capfd, monkeypatch):
    plain = pipeline.run("molecules", settings | {"mlflow.model_name": "plain"})
    assert plain.model_uri == "models:/plain/1" and plain.report["rows"]["train"] > 100
    assert "12/12" in (printed := capfd.readouterr()).err and not printed.out

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{settings['workdir']}/mlflow.db")
    other = settings | {"storage": settings["workdir"] / "other", "train.threads": 2}
    torch.set_default_dtype(torch.float64)
    try:
        with mlflow.start_run() as theirs, torch.no_grad():
            before = process_state()
            again = pipeline.run("molecules", other)
            predictions = again.model(["CCO", "C1"])
            assert process_state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert again.run_id not in (plain.run_id, theirs.info.run_id)
    assert not client_of(settings).get_run(theirs.info.run_id).data.metrics
    assert again.metrics["valid_rmse"] == pytest.approx(plain.metrics["valid_rmse"], rel=1e-3)
    assert predictions["prediction"].notna().tolist() == [True, False]


def test_an_interrupt_writes_a_checkpoint_and_the_same_call_resumes(settings, monkeypatch):
    show = TrainingBar.show

    def interrupt_at_step_5(bar, step, metrics):
        show(bar, step, metrics)
        if step == 5:
            signal.raise_signal(signal.SIGINT)

    stopped = settings | {"seed": 1, "mlflow.experiment": "stopped"}
    before = process_state()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="resumes"):
        patch.setattr(TrainingBar, "show", interrupt_at_step_5)
        pipeline.run("molecules", stopped)
    assert process_state() == before
    client = client_of(settings)
    experiment = client.get_experiment_by_name("stopped").experiment_id
    assert [run.info.status for run in client.search_runs([experiment])] == ["KILLED"]

    resumed = pipeline.run("molecules", stopped)
    assert resumed.report["resumed_from_step"] == 6
    assert_one_whole_run(client, "stopped", resumed.report, range(1, 13))
    unbroken = pipeline.run(
        "molecules", settings | {"seed": 1, "storage": settings["workdir"] / "u"}
    )
    ours, theirs = (
        load_file(Path(result.report["artifacts"]).with_name("model") / "weights.safetensors")
        for result in (resumed, unbroken)
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_an_interrupt_after_the_last_step_still_stops_the_caller(settings, monkeypatch):
    def interrupt_at_the_end(bar, step, metrics):
        if step == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(TrainingBar, "show", interrupt_at_the_end)
    with pytest.raises(KeyboardInterrupt, match="resumes"):
        pipeline.run("molecules", settings | {"train.steps": 2, "mlflow.model_name": "late"})
    assert client_of(settings).get_model_version("late", "1")


def test_an_interrupt_waits_for_an_import_to_end(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), InterruptsBetweenImports().handling():
        importlib.import_module("slow_library")
        time.sleep(60)
    assert sys.modules.pop("slow_library")


def test_an_interrupt_leaves_no_half_migrated_database(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    job = load_job("molecules", {"workdir": tmp_path})
    monkeypatch.setattr(DefaultImpl, "drop_table", interrupt)
    with pytest.raises(KeyboardInterrupt), creating_database(job):
        pass
    assert not [*tmp_path.iterdir()]
    monkeypatch.undo()
    with creating_database(job):
        pass
    assert not open_client(job, create=False).search_registered_models()


def test_the_callers_autocast_device_and_tracking_uri_change_no_result(settings, monkeypatch):
    short = settings | {"train.steps": 2, "seed": 2}
    plain = pipeline.run("molecules", short)
    with torch.autocast("cpu"), torch.device("meta"):
        again = pipeline.run("molecules", short | {"storage": settings["workdir"] / "modes"})
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{settings['workdir']}/another.db")
        predictions = again.model(["CCO"])
        assert torch.is_autocast_enabled("cpu") and torch.empty(0).is_meta
    assert again.metrics == plain.metrics and predictions.equals(plain.model(["CCO"]))


@pytest.mark.parametrize("is_limited", [True, False])
def test_a_run_takes_every_core_unless_omp_num_threads_is_set(settings, monkeypatch, is_limited):
    def stop(*_):
        raise pipeline.RunError(f"{torch.get_num_threads()} threads")

    monkeypatch.setattr(TrainingBar, "show", stop)
    if not is_limited:
        monkeypatch.delenv("OMP_NUM_THREADS")
    with pytest.raises(pipeline.RunError, match=f"^{1 if is_limited else usable_cores()} threads"):
        pipeline.run("molecules", settings | {"seed": 3, "train.threads": None})


def test_it_runs_outside_the_main_thread_and_with_zero(settings):
    zero = {"train.optimizer": "adamw", "train.zero_stage": 3, "train.steps": 2}
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(pipeline.run, "molecules", settings | zero).result()
    assert result.report["best_step"] == 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"train.stpes": 3}, pipeline.UserError, "did you mean 'train.steps'"),
        ({"data.targets": ["absent"]}, pipeline.UserError, "absent"),
        ({"executor": "local", "train.workers": 2}, pipeline.UserError, "has one worker"),
        ({"train.rate": 1e30}, pipeline.RunError, "not finite"),
    ],
)
def test_mistakes_and_failures_are_exceptions(settings, change, error, message):
    before = process_state()
    with pytest.raises(error, match=message):
        pipeline.run("molecules", settings | change)
    assert process_state() == before


@pytest.mark.parametrize(
    ("change", "address", "large", "expected"),
    [
        ({}, "", {}, "LocalExecutor"),
        ({}, "", {"LARGE_ROWS": 100}, "RayExecutor"),
        ({}, "", {"LARGE_BYTES": 1000}, "RayExecutor"),
        ({}, "auto", {}, "RayExecutor"),
        ({"train.workers": "1-2"}, "", {}, "RayExecutor"),
        ({"executor": "ray"}, "", {}, "RayExecutor"),
        ({"executor": "local"}, "auto", {"LARGE_ROWS": 100}, "LocalExecutor"),
    ],
)
def test_the_choice_of_executor(settings, monkeypatch, change, address, large, expected):
    monkeypatch.setenv("RAY_ADDRESS", address)
    for name, limit in large.items():
        monkeypatch.setattr(choice, name, limit)
    job = load_job("molecules", settings | change)
    executor = choice.choose_executor(job, QUIET, Interrupts(), Cluster(1))
    if isinstance(executor, choice.BySize):
        executor = executor.for_run(run_of(job))
    assert type(executor).__name__ == expected


def test_settings_change_only_the_keys_that_they_hold():
    assert load_job("molecules", {"train": {}}) == load_job("molecules")
    with pytest.raises(pipeline.UserError, match="data="):
        pipeline.run("molecules", [("a", "b")])


def test_a_workdir_that_would_misplace_the_database_is_refused(settings, tmp_path):
    with pytest.raises(pipeline.UserError, match="cannot keep its database"):
        pipeline.run("molecules", settings | {"workdir": tmp_path / "what?"})
