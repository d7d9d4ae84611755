"""Finds a run that release 0.1.0 left unfinished, so that the same command resumes it although
its data are now split or featurised otherwise."""

from contextlib import suppress
from typing import Any

from pipeline.config.job import Job
from pipeline.driver.former_defaults import stopped_runs_of_first_release
from pipeline.runs.run import Run
from preprocess.build import ShardBuild
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.sources import open_source

_LATER_KEYS = {"stratified", "split_by_parent", "settings_hash", "label_settings", "sampled"}


def stopped_run_of_first_release(job: Job, storage: Location) -> Run | None:
    for run in stopped_runs_of_first_release(job, storage):
        with suppress(UserError):
            if _has_same_data(job, storage, run.manifest.description):
                return run
    return None


def _has_same_data(job: Job, storage: Location, then: dict[str, Any]) -> bool:
    from preprocess.sources.hypergraphs.source import HypergraphSource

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
    today = open_source(data.model_copy(update=former))
    if isinstance(today, HypergraphSource) and today.large:  # That release read any file whole.
        today = today.without_times()
    now = ShardBuild(today, storage, job.code).description
    return then == {key: now[key] for key in now if key in then or key not in _LATER_KEYS}
