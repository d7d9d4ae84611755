"""Jobs in the lab, and what they leave in its servers."""

import io
import json
import subprocess
from contextlib import contextmanager

import pandas as pd
from safetensors.torch import load

from pipeline.tracking.client import mlflow
from tests.support import HOT, small_settings, wait_for


def settings(lab, name, *overrides):
    """`name` is the job's storage, experiment and model."""
    return small_settings(
        "s3://hot/pcqm",
        "hot-work",
        f"storage=s3://hot/{name}",
        f"mlflow.tracking_uri={lab.tracking_uri}",
        f"mlflow.experiment={name}",
        f"mlflow.model_name={name}",
        *overrides,
    )


def submit(lab, *arguments, **options):
    return lab.hot("submit", *arguments, "--address", lab.address, "--json", **options)


class Followed:
    """A `hot submit --wait` that is running."""

    def __init__(self, lab, name, process, log):
        self._lab, self._name, self.process, self._log = lab, name, process, log

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None, pause=0.5)
        assert condition(), self.log

    def until_said(self, words, times=1):
        self.until(lambda: self.log.count(words) >= times)

    def until_new_checkpoint(self):
        before = newest_step(self._lab, self._name)
        self.until(lambda: newest_step(self._lab, self._name) > before)

    def report(self):
        output = self.process.communicate()[0]
        assert self.process.returncode == 0, self.log
        return json.loads(output)


@contextmanager
def following(lab, name, *overrides):
    """The job finds its shards ready, which spares the test a start of Ray Data."""
    lab.s3.upload(lab.shards, f"{name}/shards")
    with submitted(lab, name, *settings(lab, name, *overrides)) as job:
        yield job


@contextmanager
def submitted(lab, name, *job):
    log = lab.folder / f"{name}.log"
    arguments = [*job, "--address", lab.address, "--wait", "--json"]
    with (
        log.open("wb") as stderr,
        subprocess.Popen(
            [HOT, "submit", *arguments], stdout=subprocess.PIPE, stderr=stderr, env=lab.environment
        ) as process,
    ):
        try:
            yield Followed(lab, name, process, log)
        finally:
            process.kill()


@contextmanager
def paused(nodes):
    """Holds the workers still, since these small runs would end before a node has started."""
    workers = [worker for node in nodes for worker in node.processes("ray::TrainWorker")]
    assert workers
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            worker.resume()


def newest_step(lab, name):
    manifests = [key for key in lab.s3.keys(f"{name}/runs/") if key.endswith("/manifest.json")]
    return max((int(key.split("/")[-2].removeprefix("step-")) for key in manifests), default=0)


def last_weights(lab, name):
    files = lab.s3.keys(f"{name}/runs/")
    return load(lab.s3.read(max(key for key in files if "/step-" in key and "/weights" in key)))


def scored_rows(lab, folder):
    parts = (io.BytesIO(lab.s3.read(key)) for key in lab.s3.keys(f"{folder}/part-"))
    return pd.concat(map(pd.read_parquet, parts), ignore_index=True)


def registry(lab):
    return mlflow.MlflowClient(lab.tracking_uri, lab.tracking_uri)
