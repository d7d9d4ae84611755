"""The driver's work on a search: Ray Tune over the trials, MLflow's nested runs, and the winner."""

import uuid
from dataclasses import replace
from typing import Any

from pipeline.cluster import Cluster, is_local
from pipeline.console import Console
from pipeline.errors import RunError
from pipeline.locks import sole_driver
from pipeline.mlflow_access import explained, open_client, require_server
from pipeline.runs import Run
from pipeline.tasks import task_class
from pipeline.tracking import Tracker, open_run
from pipeline.training.loop import selection_name
from pipeline.training_stage import patiently, register_run
from pipeline.tuning.plan import trial_job
from pipeline.tuning.trial import Trial
from preprocess.errors import UserError
from preprocess.shards import NODES
from preprocess.storage import fingerprint


def tune_and_register(
    whole: Run, draws: list[list[str]], console: Console, cluster: Cluster
) -> dict[str, Any]:
    """`whole` is the run that the job would be without a search."""
    job = whole.job
    name = fingerprint([whole.name, job.tune.model_dump(exclude={"trials"})])
    folder = whole.storage / "searches" / name
    with sole_driver(folder, console.say, queue=False) as lock, explained(job):
        require_server(job)
        trials = _trials(replace(whole, storage=folder), draws)
        if not (file := folder / "search.json").is_file():
            file.write_json({"token": uuid.uuid4().hex})
        client = open_client(job, create=True)
        parent = open_run(job, {"job": f"{job.name}-search", "run": name, **file.read_json()})
        trackers = [Tracker(trial.run, parent) for trial in trials]
        if waiting := sum(not trial.is_over for trial in trials):
            console.say(f"Search {name}: {waiting} of {len(trials)} trial(s) to run.")
            cluster.connect()
            from pipeline.tuning.scheduling import schedule

            schedule(trials, trackers, whole, console, lock)
        found = [
            patiently(console, _conclude, *pair) for pair in zip(trials, trackers, strict=True)
        ]
        metric, sign = trials[0].metric, trials[0].sign
        if not (finished := [n for n, about in enumerate(found) if about["state"] == "finished"]):
            raise RunError("no trial reached its end; try a lower range for train.rate")
        best = min(finished, key=lambda number: sign * found[number][metric])
        result = trials[best].run.result_file.read_json()
        uri = patiently(console, register_run, trials[best].run, trackers[best], result)
        client.set_tag(parent, "hot.best_run_id", trackers[best].run_id)
        client.log_metric(parent, f"best/{metric}", found[best][metric], result["time_ms"])
        client.set_terminated(parent)
    report = {"search_run_id": parent, "trials": found, "best": trials[best].settings}
    return report | {
        "run_id": trackers[best].run_id,
        "model_uri": uri,
        "metrics": result["metrics"],
    }


def _trials(whole: Run, draws: list[list[str]]) -> list[Trial]:
    seen = [shard for shard in whole.manifest.shards if shard.split in ("train", "valid", NODES)]
    blind, job = whole.manifest.model_copy(update={"shards": seen}), whole.job
    if is_local():
        job = job.model_copy(update={"workdir": str(job.local)})
    kind, trials = task_class(job.task), dict[str, Trial]()
    for settings in draws:
        run = replace(whole, job=trial_job(job, settings), manifest=blind)
        task = kind(kind.specify(run.job, blind))
        trial = Trial(settings, run, selection_name(task), 1 if task.lower_is_better else -1)
        trials.setdefault(run.name, trial)
    if len({trial.metric for trial in trials.values()}) > 1:
        raise UserError("these trials would be judged by different metrics; vary no loss")
    return [*trials.values()]


def _conclude(trial: Trial, tracker: Tracker) -> dict[str, Any]:
    about = trial.about()
    if about["state"] == "finished":
        tracker.finish(trial.run.result_file.read_json())
    tracker.catch_up()
    tracker.end({"finished": "FINISHED", "stopped": "KILLED", "diverged": "FAILED"}[about["state"]])
    return about
