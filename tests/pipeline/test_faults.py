"""Runs that are killed, stopped or started twice, with real processes."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline.mlflow_access import mlflow
from tests.pipeline.ranks import run_on_ranks
from tests.support import HOT, hot, hot_json, small_run, small_settings, wait_for

pytestmark = pytest.mark.cluster
STEPS = 400
SETTINGS = [
    f"train.steps={STEPS}",
    "train.checkpoint_every=20",
    "train.log_every=10",
    "train.validate_every=50",
    "model.dropout=0.1",
]


@pytest.fixture(scope="module")
def unbroken(pcqm, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    run_on_ranks(2, (small_run(pcqm, workdir, *SETTINGS), None))
    return last_weights(workdir)


def last_weights(workdir):
    (file,) = workdir.glob(f"runs/*/checkpoints/step-*0{STEPS}/weights.safetensors")
    return load_file(file)


def newest_step(workdir):
    files = workdir.glob("runs/*/checkpoints/*/manifest.json")
    with suppress(FileNotFoundError):  # A folder was pruned meanwhile.
        return max((int(file.parent.name[5:]) for file in files), default=0)
    return 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def training(workdir, *arguments):
    """The command once it has written a new checkpoint. Nothing of it may outlive the block."""
    before = newest_step(workdir)
    command = [HOT, "run", *arguments, "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as driver:
        family = [driver]
        try:
            wait_for(lambda: newest_step(workdir) > before or driver.poll() is not None)
            family += driver.children(recursive=True)
            yield driver
            wait_for(lambda: not any(map(is_alive, family)), seconds=120)
        finally:
            for process in filter(is_alive, family):
                process.kill()


def assert_nothing_lost(workdir, report, unbroken):
    assert_close(last_weights(workdir), unbroken, atol=0, rtol=0)
    client = mlflow.MlflowClient(*[f"sqlite:///{workdir}/mlflow.db"] * 2)
    (run,) = client.search_runs([client.get_experiment_by_name("hot").experiment_id])
    assert (run.info.run_id, run.info.status) == (report["run_id"], "FINISHED")
    steps = [metric.step for metric in client.get_metric_history(report["run_id"], "loss")]
    assert len(set(steps)) == len(steps) and set(steps) >= set(range(10, STEPS + 1, 10))
    assert len(client.search_model_versions()) == 1


def test_the_same_command_resumes_whatever_ended_it(pcqm, tmp_path, unbroken):
    arguments = small_settings(pcqm, tmp_path, *SETTINGS)
    for send, number in [
        (os.killpg, signal.SIGINT),  # as Ctrl-C does
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
    ]:
        with training(tmp_path, *arguments) as driver:
            send(driver.pid, number)
            assert driver.wait() == (-number if number == signal.SIGKILL else 128 + number)
    reached = newest_step(tmp_path)
    report = hot_json("run", *arguments)
    assert 0 < report["resumed_from_step"] == reached < STEPS
    assert_nothing_lost(tmp_path, report, unbroken)


def test_a_killed_worker_is_replaced_and_a_second_driver_refused(pcqm, tmp_path, unbroken):
    arguments = small_settings(pcqm, tmp_path, *SETTINGS)
    with training(tmp_path, *arguments) as driver:
        family = driver.children(recursive=True)
        next(p for p in family if "RayTrainWorker" in " ".join(p.cmdline())).kill()
        assert "already training" in hot("run", *arguments, status=2).stderr
        report = json.loads(driver.communicate()[0])
    assert report["resumed_from_step"] > 0
    assert_nothing_lost(tmp_path, report, unbroken)


def test_a_loss_that_is_not_finite_ends_the_run_with_a_message(pcqm, tmp_path):
    settings = small_settings(pcqm, tmp_path, "train.rate=1e30", "train.checkpoint_every=1")
    stderr = hot("run", *settings, status=1).stderr
    kept = max(tmp_path.glob("runs/*/checkpoints/*"))
    assert "not finite" in stderr and str(kept) in stderr and "Resuming" not in stderr
    assert all(t.isfinite().all() for t in load_file(kept / "weights.safetensors").values())


def test_killed_preprocessing_keeps_its_finished_shards(tmp_path):
    arguments = ["quickstart", f"workdir={tmp_path}", "data.max_rows=300", "data.shard_rows=30"]
    with subprocess.Popen([HOT, "preprocess", *arguments], start_new_session=True) as driver:
        receipt, *_ = wait_for(lambda: list(tmp_path.glob("shards/*/receipts/*.json")))
        os.killpg(driver.pid, signal.SIGKILL)
    shard = receipt.parents[1] / receipt.stem
    written = shard.stat().st_mtime_ns
    assert not shard.with_name("manifest.json").exists()
    report = hot_json("preprocess", *arguments)
    assert sum(report["rows"].values()) + report["rejected"] == 900
    assert shard.stat().st_mtime_ns == written
