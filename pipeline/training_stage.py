"""The driver's work on a run: train it unless it is trained, then track and register it."""

import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pipeline import registry
from pipeline.cluster import Cluster, is_local
from pipeline.console import Console
from pipeline.errors import Interrupted, RunError
from pipeline.locks import Lock, sole_driver
from pipeline.mlflow_access import explained, is_outage, require_server
from pipeline.runs import Run
from pipeline.settings import Job
from pipeline.tracking import Tracker
from preprocess.errors import without_credentials
from preprocess.outages import OUTAGE_SECONDS, waiting_out

T = TypeVar("T")


def train_and_register(
    run: Run, console: Console, cluster: Cluster, *, mlflow_answered: bool = False
) -> dict[str, Any]:
    job = run.job

    with sole_driver(run.folder, console.say, queue=False) as lock, explained(job):
        if not (mlflow_answered or run.newest_checkpoint()):
            require_server(job)  # At first contact, silence is more likely a wrong address.
        tracker = patiently(console, Tracker, run)
        if run.result_file.is_file():
            console.say(f"Run {run.name} is already trained.")
        else:
            _train(run, tracker, lock, console, cluster)
        result = run.result_file.read_json()
        uri = patiently(console, register_run, run, tracker, result)
        report = {
            "run_id": tracker.run_id,
            "resumed_from_step": result["resumed_from_step"],
            "best_step": result["step"],
            "model_uri": uri,
            "metrics": result["metrics"],
            "artifacts": str(run.artifacts),
        }
        if job.examples:
            report["examples"] = patiently(console, _predict_examples, job, uri)
    for remark in result["remarks"]:
        console.say(remark)
    console.say(f"To see the run, {_how_to_see(without_credentials(job.tracking_uri))}")
    return report


def patiently(console: Console, call: Callable[..., T], *arguments: Any) -> T:
    message = f"MLflow is away; waiting up to {OUTAGE_SECONDS} s for it."
    return waiting_out(is_outage, lambda: call(*arguments), lambda _: console.say(message))


def _train(run: Run, tracker: Tracker, lock: Lock, console: Console, cluster: Cluster) -> None:
    try:
        cluster.connect()
        from pipeline.launch import train_on_ray

        with tracker.following(console.say):
            train_on_ray(run, console, lock)
    except BaseException as error:
        if not lock.is_lost:
            stopped = isinstance(error, Interrupted | KeyboardInterrupt | SystemExit)
            tracker.abandon("KILLED" if stopped else "FAILED")
        if isinstance(error, RunError) and console.log and not is_local():
            with suppress(OSError):  # The head's disk may not outlive the job.
                (run.folder / "logs" / console.log.name).write(console.log.read_bytes())
        raise


def register_run(run: Run, tracker: Tracker, result: Any) -> str:
    from pipeline.model_files import StoredModel

    tracker.finish(result)
    model = StoredModel.read(run.model, run.job.code)
    uri = registry.register(run.job, model, run.job.model_name, tracker.run_id, result["metrics"])
    tracker.end("FINISHED")
    return uri


def _predict_examples(job: Job, uri: str) -> list[dict[str, Any]]:
    """With the model as the registry gives it back."""
    from pipeline.model_references import open_model
    from pipeline.predictor import Predictor

    return Predictor(open_model(uri, job, job.code)).predict_rows(job.examples)


def _how_to_see(tracking_uri: str) -> str:
    if tracking_uri.startswith("http"):
        return f"open {tracking_uri}"
    program = shlex.quote(f"{sys.prefix}/bin/mlflow")
    return (
        "start MLflow's UI and open http://127.0.0.1:5000\n"
        f"  {program} ui --backend-store-uri {shlex.quote(tracking_uri)}"
    )
