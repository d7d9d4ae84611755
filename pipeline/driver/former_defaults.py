"""Finds a run that release 0.1.0 left unfinished, although its job now has other defaults."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from operator import attrgetter
from typing import Any

from pipeline.config.job import Job
from pipeline.config.load import load_job, validated
from pipeline.driver.stored_shards import runs_on_any_shards
from pipeline.runs.run import Run
from preprocess.common.errors import UserError
from preprocess.common.storage import Location

# Where that release's shipped jobs differ from today's. It had none of `SECTIONS` either.
_LEAN = {"model.kind": "lean", "model.members": 1, "train.weight_decay": 0.1}
FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "molecules": _LEAN | {"train.epochs": 12},
    "pcqm4m-plus-tiny": _LEAN | {"train.epochs": 40},
    "hypergraph": {
        "model.kind": "encoder",
        "model.hyperedges.scoring_dropout": 0.0,
        "train.optimizer": "adamw",
        "train.steps": 1000,
        "train.batch_size": 512,
        "train.rate": 3e-3,
        "train.weight_decay": 0.0,
        "train.validate_every": 100,
    },
    "pcqm4m-plus": {"model.kind": "lean", "model.pair_width": 16, "model.hops": 2},
}
_shipped_job = cache(load_job)


def stopped_runs_of_first_release(job: Job, storage: Location) -> Iterator[Run]:
    """Those of the same command, on any shards."""
    return filter(None, map(stopped_with_former_defaults, runs_on_any_shards(job, storage)))


def stopped_with_former_defaults(run: Run) -> Run | None:
    """The unfinished run that the same command began on these shards in that release."""
    if "nodes" in run.manifest.shards[0].model_fields_set:  # A later key.
        return None
    begun = {folder.name for folder in (run.storage / "runs").children()}
    runs = (replace(run, job=job) for job in _former_jobs(run.job))
    return next((run for run in runs if run.name in begun and run.is_stopped()), None)


def _former_jobs(job: Job) -> Iterator[Job]:
    """A setting that equals today's default may also have been typed, so both are tried."""
    yield job
    for name, former in FORMER_DEFAULTS.items():  # All, since `name=` may hide which job it is.
        if (today := _shipped_job(name)).task != job.task:
            continue
        keys = [key for key in former if attrgetter(key)(job) == attrgetter(key)(today)]
        for values in product(*([former[key], attrgetter(key)(job)] for key in keys)):
            with suppress(UserError):
                yield validated(Job, job.model_dump(), dict(zip(keys, values, strict=True)))
