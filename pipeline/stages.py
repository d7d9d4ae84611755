"""The stages of a job, as the driver goes through them. Each skips or resumes what exists."""

import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from pipeline.cluster import Cluster
from pipeline.console import Console, chatter_to
from pipeline.errors import Interrupted
from pipeline.locks import sole_driver
from pipeline.runs import Run
from pipeline.settings import Job
from preprocess.build import ShardBuild
from preprocess.errors import UserError, without_credentials
from preprocess.shards import Manifest
from preprocess.sources import open_source
from preprocess.storage import Location

Report = dict[str, Any]
ROWS_SHOWN = 5


def run_job(job: Job, *, preprocess: bool, train: bool) -> Report:
    if train and find_spec("deepspeed") is None:
        raise UserError("training needs DeepSpeed, which this project installs on Linux only")
    build = ShardBuild(open_source(job.data), Location.of(job.storage_uri))
    with _session(job) as (console, cluster):
        manifest = build.finished()
        if manifest is None and not preprocess:
            raise UserError(
                f"{build.folder} has no whole set of shards for this job; "
                "run `hot preprocess` with the same settings, or use `hot run`"
            )
        manifest = manifest or _preprocess(build, console, cluster)
        _tell_of_rows(manifest, build.folder, console)
        report = shard_report(build.folder, manifest)
        if train:
            run = Run(job, Location.of(job.storage_uri), build.folder, manifest)
            with sole_driver(run.folder):
                report |= _train(run, console, cluster)
        return report


def shard_report(folder: Location, manifest: Manifest) -> Report:
    return {"shards": str(folder), "rows": manifest.rows, "rejected": len(manifest.rejected)}


@contextmanager
def _session(job: Job) -> Iterator[tuple[Console, Cluster]]:
    log = job.local / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    with chatter_to(log) as console, Cluster(job.train.worker_range[1]).session() as cluster:
        console.say(f"Log: {log}")
        yield console, cluster


def _preprocess(build: ShardBuild, console: Console, cluster: Cluster) -> Manifest:
    pieces = build.pieces()
    cluster.connect()
    with console.bar("Preprocessing", sum(map(len, pieces.values())), "row") as bar:
        return build.run(pieces, bar.update)


def _tell_of_rows(manifest: Manifest, folder: Location, console: Console) -> None:
    console.say(f"Data: {manifest.description['dataset']}.")
    for note in manifest.rejected[:ROWS_SHOWN]:
        console.say(f"Row {note.row} was rejected: {note.reason}")
    if len(manifest.rejected) > ROWS_SHOWN:
        console.say(f"`hot inspect {folder}` lists all {len(manifest.rejected)} rejected rows.")
    if manifest.excused:
        console.say(f"{len(manifest.excused)} row(s) that RDKit refuses were kept.")


def _train(run: Run, console: Console, cluster: Cluster) -> Report:
    from pipeline import registry
    from pipeline.mlflow_access import explained
    from pipeline.tracking import Tracker

    job = run.job
    with explained(job):
        tracker = Tracker(run)
        tracker.begin()
        if run.result_file.is_file():
            console.say(f"Run {run.name} is already trained.")
        else:
            cluster.connect()
            from pipeline.launch import train_on_ray

            try:
                train_on_ray(run, console, tracker.catch_up)
            except Exception as error:
                with suppress(Exception):  # What ended the run matters more.
                    tracker.catch_up()
                    tracker.end("KILLED" if isinstance(error, Interrupted) else "FAILED")
                raise
        from pipeline.model_files import StoredModel

        result = run.result_file.read_json()
        tracker.finish(result)
        model = StoredModel.read(run.model)
        uri = registry.register(job, model, job.model_name, tracker.run_id, result["metrics"])
        tracker.end("FINISHED")
        report = {
            "run_id": tracker.run_id,
            "resumed_from_step": result["resumed_from_step"],
            "best_step": result["step"],
            "model_uri": uri,
            "metrics": result["metrics"],
            "artifacts": str(run.artifacts),
        }
        if job.examples:
            report["examples"] = _predict_examples(job, uri)
    for remark in result["remarks"]:
        console.say(remark)
    console.say(f"To see the run, {_how_to_see(without_credentials(job.tracking_uri))}")
    return report


def _predict_examples(job: Job, uri: str) -> list[dict[str, Any]]:
    """With the model as the registry gives it back."""
    from pipeline.inference import open_model
    from pipeline.predictor import Predictor

    predictor = Predictor(open_model(uri, job))
    inputs = {
        name: [row.get(name) for row in job.examples] for name in predictor.task.input_columns
    }
    added = predictor.predict_columns(inputs)
    return [
        row | {name: column[i] for name, column in added.items() if column[i] is not None}
        for i, row in enumerate(job.examples)
    ]


def _how_to_see(tracking_uri: str) -> str:
    if tracking_uri.startswith("http"):
        return f"open {tracking_uri}"
    program = shlex.quote(f"{sys.prefix}/bin/mlflow")
    return (
        "start MLflow's UI and open http://127.0.0.1:5000\n"
        f"  {program} ui --backend-store-uri {shlex.quote(tracking_uri)}"
    )
