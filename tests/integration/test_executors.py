"""The calling process and Ray are two executors of one driver, and give the same results."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import pipeline
from pipeline.console import TrainingBar
from pipeline.tracking.client import mlflow
from tests.support import with_database
from tests.support.molecule_tables import SMALL, write_measurements
from tests.support.tolerance import TRAINING, within_rounding

pytestmark = pytest.mark.cluster
# A process of its own, as a notebook is: Ray starts twice in it.
CALLER = """
import json, os, signal, sys, threading, pandas, pipeline
from pipeline.console import TrainingBar

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return os.getcwd(), handlers, sys.stdout, sys.stderr, sys.excepthook, dict(os.environ)

def interrupt(bar, step, metrics):
    TrainingBar.show = lambda *_: None
    signal.raise_signal(signal.SIGINT)

before, (repeats, endless) = state(), json.loads(sys.argv[1])
report = pipeline.run("molecules", repeats).report
TrainingBar.show = interrupt
try:
    pipeline.run("molecules", endless, data=pandas.read_csv("table.csv"))
except KeyboardInterrupt:
    assert state() == before and not sys.modules["ray"].is_initialized()
    assert sum(not thread.daemon for thread in threading.enumerate()) == 1
    print(json.dumps(report))
"""


def interrupting_at(stop, monkeypatch):
    def show(bar, step, metrics):
        if step >= stop:
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(TrainingBar, "show", show)
    return pytest.raises(KeyboardInterrupt)


def files_of(shards):
    return {file.name: file.read_bytes() for file in Path(shards).glob("[!.]*.*")}


def test_both_give_the_same_shards_and_losses_and_resume_each_other(tmp_path, monkeypatch):
    common = dict(setting.split("=") for setting in SMALL) | {
        "data.path": str(write_measurements(tmp_path / "table.csv")),
        "data.targets": "logD",
        "data.shard_rows": 128,
        "workdir": str(with_database(tmp_path)),
        "train.steps": 8,
        "train.log_every": 1,
    }
    local = pipeline.run("molecules", common | {"repeat": 2}).report
    mixed = common | {"storage": str(tmp_path / "mixed"), "mlflow.experiment": "mixed"}
    with interrupting_at(3, monkeypatch):  # The second repeat's shards are left to Ray.
        pipeline.run("molecules", mixed)
    endless = common | {"train.steps": 10**6, "train.patience": None, "mlflow.experiment": "long"}
    del endless["data.path"]  # It is given as a DataFrame.

    on_ray = [mixed | {"repeat": 2, "executor": "ray"}, endless | {"executor": "ray"}]
    command = [sys.executable, "-c", CALLER, json.dumps(on_ray)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert "Training 2 run(s) at a time" in done.stderr and "pid=" not in done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [run["resumed_from_step"] for run in runs] == [4, 0]
    client = mlflow.MlflowClient(*[f"sqlite:///{tmp_path}/mlflow.db"] * 2)
    for ours, theirs in zip(runs, local["runs"], strict=True):
        assert ours["shards"] != theirs["shards"]
        assert files_of(ours["shards"]) == files_of(theirs["shards"]) != {}
        found, expected = (
            {metric.step: metric.value for metric in client.get_metric_history(r["run_id"], "loss")}
            for r in (ours, theirs)
        )
        assert len(found) == 8 and found == within_rounding(expected, TRAINING)

    def newest_step():
        return max(int(folder.name[5:]) for folder in tmp_path.glob("runs/*/checkpoints/step-*"))

    stopped_at = int(done.stderr.split("Stopped at step ")[1].split(", with")[0].replace(",", ""))
    with interrupting_at(stopped_at + 8, monkeypatch):
        pipeline.run("molecules", endless, data=pd.read_csv(tmp_path / "table.csv"))
    (run,) = client.search_runs([client.get_experiment_by_name("long").experiment_id])
    steps = sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss"))
    assert steps == [*range(1, stopped_at + 10)] and newest_step() == stopped_at + 9
