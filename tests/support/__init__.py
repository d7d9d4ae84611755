"""Small data sets made for the tests, and ways to run the product on them."""

import gzip
import io
import json
import os
import subprocess
import sys
import time
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

from pipeline.config.load import load_job
from pipeline.console import Console
from pipeline.driver.stages import prepare_runs
from pipeline.executors.local import LocalExecutor
from pipeline.interrupts import Interrupts
from tests.support.forks import ROOT as ROOT
from tests.support.forks import fork_hot

HOT = str(Path(sys.executable).with_name("hot"))
QUIET = Console(io.StringIO())
MOLECULES = [
    "".join(parts)
    for parts in product(
        ["C", "N", "O=C", "c1ccccc1", "N#C"], ["C", "CC", "C=C"], ["C", "O", "F", "Cl"]
    )
]
SMALL_MODEL = [
    "model.layers=1",
    "model.width=16",
    "model.attention_width=8",
    "model.heads=2",
    "model.readout_width=8",
    "model.readout_heads=2",
    "train.batch_size=8",
    "train.rate=3e-3",
    "data.shard_rows=16",
]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def made_up_gap(smiles):
    return 8.0 - 2 * smiles.count("=") - smiles.count("#") - 0.5 * smiles.count("c")


def write_pcqm(folder, rows, splits):
    """`rows` are (SMILES, label) pairs, and `splits` maps names to row numbers."""
    (folder / "raw").mkdir(parents=True, exist_ok=True)
    lines = ["idx,smiles,homolumogap", *(f"{i},{s},{gap}" for i, (s, gap) in enumerate(rows)), ""]
    (folder / "raw/data.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
    arrays = {name: np.array(numbers, np.int64) for name, numbers in splits.items()}
    torch.save(arrays, folder / "split_dict.pt")
    return folder


def small_pcqm(folder, valid=11):
    """41 training rows: three unequal shards, and a last batch of one row."""
    order = np.random.RandomState(0).permutation(len(MOLECULES))
    parts = np.split(order, [41, 41 + valid, 56])
    splits = dict(zip(["train", "valid", "test-dev", "test-challenge"], parts, strict=True))
    rows = [
        (s, made_up_gap(s) if i in order[: 41 + valid] else "") for i, s in enumerate(MOLECULES)
    ]
    return write_pcqm(folder, rows, splits)


def small_settings(data, workdir, *overrides):
    return ["pcqm4m-tiny", f"data.path={data}", f"workdir={workdir}", *SMALL_MODEL, *overrides]


def small_run(data, workdir, *overrides):
    name, *settings = small_settings(data, workdir, *overrides)
    return run_of(load_job(name, settings))


@cache
def _empty_database():
    from pipeline.tracking.client import mlflow

    with TemporaryDirectory() as folder:
        mlflow.MlflowClient(*[f"sqlite:///{folder}/mlflow.db"] * 2).search_registered_models()
        return Path(folder, "mlflow.db").read_bytes()


def with_database(workdir):
    """Copies an empty MLflow database there, since its migrations take seconds. Gives `workdir`."""
    Path(workdir).mkdir(parents=True, exist_ok=True)
    if not (file := Path(workdir, "mlflow.db")).exists():
        file.write_bytes(_empty_database())
    return workdir


def local_executor(console=QUIET):
    return LocalExecutor(console, Interrupts())


def run_of(job):
    """The job's run, with its shards written in this process."""
    if job.tracking_uri == job.default_tracking_uri:
        with_database(job.local)
    (run,), _ = prepare_runs(job, QUIET, local_executor())
    return run


def overfitting_run(folder):
    """The validation labels contradict the training labels, so learning makes them worse."""
    rows = [(s, i % 2) for i, s in enumerate(MOLECULES[:8])]
    rows += [(s, 1 - gap) for s, gap in rows] + [("C", "")]
    data = write_pcqm(folder, rows, {"train": range(8), "valid": range(8, 16), "test": [16]})
    return small_run(data, folder, "train.steps=60", "train.validate_every=7", "train.rate=1e-2")


def hot(*arguments, status=0, program=None, added_env=None, **options):
    """Runs the command in a fork, which spares the imports. With `program`, or any option of
    `subprocess.run` but `cwd`, it starts a new interpreter. `added_env` is for a fork."""
    if program or options.keys() - {"cwd"}:
        command = [*(program or [HOT]), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
    else:
        with fork_hot(*arguments, env=added_env, **options) as fork:
            done = subprocess.CompletedProcess(arguments, fork.wait(), fork.stdout, fork.stderr)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def hot_json(*arguments, **options):
    return json.loads(hot(*arguments, "--json", **options).stdout)


def wait_for(condition, seconds=360, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def assert_one_whole_run(client, experiment, report, steps):
    """One finished run and one version, with no step missing or doubled. Gives the losses."""
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    assert (run.info.run_id, run.info.status) == (report["run_id"], "FINISHED")
    history = client.get_metric_history(report["run_id"], "loss")
    losses = {metric.step: metric.value for metric in history}
    assert len(losses) == len(history) and set(losses) >= set(steps)
    assert len(client.search_model_versions(f"run_id = '{report['run_id']}'")) == 1
    return losses
