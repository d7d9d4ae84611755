"""Shards that `data.path` names. They take the place of the job's source and its settings."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from pipeline.config.job import Job, task_of_source
from pipeline.runs.run import Run
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.common.user_code import is_user_class
from preprocess.settings import OWN_FEATURES, FeaturiserSettings, no_folds
from preprocess.shards.format import ShardManifest, is_shard_folder

MAX_FOLDERS_SEARCHED = 200


def stored_shards(job: Job) -> tuple[Location, ShardManifest] | None:
    """None if `data.path` is anything but a shard folder."""
    try:
        if not (job.data.path and is_shard_folder(folder := Location.of(job.data.path))):
            return None
    except (UserError, OSError):
        if is_user_class(job.data.source):  # Its path may mean anything, such as a database.
            return None
        raise
    manifest = ShardManifest.read(folder := folder.ensure_reachable())
    if job.folds:
        cause = f"{folder} holds shards, which are already split"
        raise UserError(no_folds(cause, "give the data that they were made from, or use --repeat"))
    _require_same_task(job, folder, manifest)
    return folder, manifest


def require_features_of_parent(job: Job, folder: Location, manifest: ShardManifest) -> None:
    """`job` has the featuriser of its `model.init`."""
    theirs = FeaturiserSettings(**manifest.description.get("featuriser", {}))
    for key, needed in job.data.featuriser.model_dump(exclude=OWN_FEATURES).items():
        if getattr(theirs, key) != needed:
            raise UserError(
                f"model.init needs data.featuriser.{key}={str(needed).lower()}, which the shards "
                f"in {folder} were not made with; give the data that they were made from"
            )


def runs_on_any_shards(job: Job, storage: Location) -> Iterator[Run]:
    """This job's run on each folder of shards, whether or not it has begun."""
    folders = (storage / "shards").children()
    for folder in folders if len(folders) <= MAX_FOLDERS_SEARCHED else []:
        with suppress(UserError):  # The folder is unfinished, or cannot be trained on.
            yield Run(job, storage, folder, ShardManifest.read(folder))


def run_on_other_shards(run: Run, candidates: Iterable[Run]) -> Run | None:
    """The first that is on other shards of what seems to be the same data."""
    others = (other for other in candidates if other.name != run.name)
    return next((other for other in others if _subject(other) == _subject(run)), None)


def _subject(run: Run) -> list[object]:
    data = run.manifest.description
    return [data.get("source"), data.get("targets"), run.manifest.summary.get("name")]


def _require_same_task(job: Job, folder: Location, manifest: ShardManifest) -> None:
    source = manifest.description["source"]
    if is_user_class(job.task) or source == job.data.source:
        return
    if is_user_class(source) and "schema" not in manifest.description:
        raise UserError(f"{folder} holds shards of the source {source}; use the job that names it")
    task = "graphs" if is_user_class(source) else task_of_source(source)
    if task != job.task:
        raise UserError(f"{folder} holds shards for the task {task}, and this job's is {job.task}")
