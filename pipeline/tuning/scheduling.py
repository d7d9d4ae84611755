"""Ray Tune's part of a search: it places the trials, restarts them, and stops the weak ones."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any

from ray import tune

from pipeline.cluster import usable_cores
from pipeline.console import Console
from pipeline.errors import RunError
from pipeline.locks import Lock
from pipeline.placement import place_workers, seat
from pipeline.runs import Run
from pipeline.tracking import Tracker
from pipeline.tuning.trial import Trial
from pipeline.tuning.worker import FAULT, PROGRESS, SCORE, run_trial
from preprocess.errors import UserError

TUNE_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # A fault's report has no score.
}


@dataclass
class _Watch(tune.Callback):
    """Runs in the driver."""

    trials: list[Trial]
    trackers: list[Tracker]
    console: Console
    lock: Lock

    def on_trial_result(self, *, trial: Any, result: Any, **_: Any) -> None:  # type: ignore[override]
        if FAULT in result:
            raise UserError(result[FAULT])
        if self.lock.is_lost:
            raise RunError("another command has taken over this search")
        with suppress(Exception):  # What MLflow misses now is sent at the end.
            self.trackers[trial.config["number"]].catch_up()

    def on_trial_complete(self, *, trial: Any, **_: Any) -> None:  # type: ignore[override]
        ours = self.trials[number := trial.config["number"]]
        if not ours.is_over:
            ours.ending_file.write_json({"state": "stopped"})
        about = ours.about()
        value = f", {ours.metric} {about[ours.metric]:.4g}" if ours.metric in about else ""
        self.console.say(f"Trial {number + 1} ({' '.join(ours.settings)}): {about['state']}{value}")

    def __reduce__(self) -> tuple[Any, tuple[()]]:
        """Tune stores its callbacks for a way of resuming that is not used here."""
        return tune.Callback, ()


def schedule(
    trials: list[Trial], trackers: list[Tracker], whole: Run, console: Console, lock: Lock
) -> None:
    """Returns once every trial is over."""
    os.environ.update(TUNE_ENVIRONMENT)
    settings, train = whole.job.tune, whole.job.train
    most = train.worker_range[1]
    room = place_workers(
        train.model_copy(update={"workers": (1, most)}), None, console.say, lambda: None
    )
    at_once = room.workers if room.one_machine else most
    threads = train.threads or (max(1, usable_cores() // at_once) if room.one_machine else 1)
    trainable = tune.with_parameters(
        run_trial, trials=trials, placement=replace(room, workers=1, threads=threads)
    )
    # Those that are over come first, so that the scheduler has their scores again.
    order = sorted(range(len(trials)), key=lambda number: not trials[number].is_over)
    scheduler = tune.schedulers.ASHAScheduler(
        PROGRESS,
        SCORE,
        "min",
        max_t=1,
        grace_period=settings.grace,  # type: ignore[arg-type]
        reduction_factor=settings.reduction,
    )
    with TemporaryDirectory(prefix="hot-", ignore_cleanup_errors=True) as scratch:
        results = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([seat(room.gpu)])),
            param_space={"number": tune.grid_search(order)},
            tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=at_once),
            run_config=tune.RunConfig(
                storage_path=scratch,
                callbacks=[_Watch(trials, trackers, console, lock)],
                failure_config=tune.FailureConfig(max_failures=train.max_restarts),
                verbose=0,
            ),
        ).fit()
    if results.errors:
        cause = str(results.errors[0]).strip().splitlines()[-1][:300]
        raise RunError(f"a trial failed: {cause}\nDetails: {console.log}")
