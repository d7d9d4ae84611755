"""Finds a run that release 0.1.0 left unfinished, so that the same command resumes it although
its data are now split or featurised otherwise, or its job has other defaults."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from operator import attrgetter
from typing import Any

from pipeline.config.job import Job
from pipeline.config.load import load_job, validated
from pipeline.driver.stored_shards import runs_on_any_shards
from pipeline.runs.run import Run
from preprocess.build import ShardBuild
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.sources import open_source

_LATER_KEYS = {"stratified", "split_by_parent", "settings_hash", "label_settings", "sampled"}
# Where that release's shipped jobs differ from today's.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "molecules": {"model.kind": "lean", "train.epochs": 12},
}


def stopped_run_of_first_release(job: Job, storage: Location) -> Run | None:
    for run in stopped_runs_of_first_release(job, storage):
        with suppress(UserError):
            if _has_same_data(job, storage, run.manifest.description):
                return run
    return None


def stopped_runs_of_first_release(job: Job, storage: Location) -> Iterator[Run]:
    """Those of the same settings, on any data."""
    return filter(None, map(stopped_with_former_defaults, runs_on_any_shards(job, storage)))


def stopped_with_former_defaults(run: Run) -> Run | None:
    """The unfinished run that the same command began on these shards in that release."""
    if "nodes" in run.manifest.shards[0].model_fields_set:  # A later key.
        return None
    runs = (replace(run, job=job) for job in _former_jobs(run.job))
    return next(filter(Run.is_stopped, runs), None)


def _former_jobs(job: Job) -> Iterator[Job]:
    """A setting that equals today's default may also have been typed, so both are tried."""
    former = _FORMER_DEFAULTS.get(job.name, {})
    today = load_job(job.name) if former else job
    keys = [key for key in former if attrgetter(key)(job) == attrgetter(key)(today)]
    for values in product(*([attrgetter(key)(job), former[key]] for key in keys)):
        with suppress(UserError):
            yield validated(Job, job.model_dump(), dict(zip(keys, values, strict=True)))


def _has_same_data(job: Job, storage: Location, then: dict[str, Any]) -> bool:
    data = job.data
    if then["source"] != data.source:
        return False
    if "schema" in then:
        from preprocess.sources.graphs.schema import Schema
        from preprocess.sources.graphs.source import GraphSource

        source = open_source(data)
        return (
            isinstance(source, GraphSource)
            and then["settings"] == data.without_paths()
            and then["content"] == source.first_release_content(Schema(**then["schema"]))
        )
    former: dict[str, Any] = {"featuriser": data.featuriser.model_copy(update={"canonical": False})}
    if data.source == "table":  # That release read whole numbers as amounts.
        amounts = [name for name, kind in then["kinds"].items() if kind == "regression"]
        former["numbers"] = [name for name in amounts if name not in data.categories]
    now = ShardBuild(open_source(data.model_copy(update=former)), storage, job.code).description
    return then == {key: now[key] for key in now if key in then or key not in _LATER_KEYS}
