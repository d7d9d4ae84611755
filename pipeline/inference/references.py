"""Opens what a user calls MODEL. No code from a model runs unless it is trusted."""

import re
import sys
from dataclasses import replace

from pipeline.config.job import Workspace
from pipeline.runs.checkpoints import Checkpoints
from pipeline.runs.model_data import with_data
from pipeline.runs.stored_ensemble import ENSEMBLE, Stored, map_members, read_stored
from pipeline.runs.stored_model import DESCRIPTION, StoredModel, Trust
from preprocess.common.errors import UserError
from preprocess.common.storage import Location

_RUN_IN_STORAGE = re.compile(r"/(searches/[0-9a-f]{16}/)?runs/[0-9a-f]{16}[^?]*")


def open_model(reference: str, workspace: Workspace, trust: Trust = None) -> Stored:
    """A registry URI, a pulled folder, a checkpoint or a run's folder, which gives its best."""
    stored = open_as_stored(reference, workspace, trust)
    return map_members(lambda model: with_data(model, workspace.storage_uri), stored)


def open_as_stored(reference: str, workspace: Workspace, trust: Trust = None) -> Stored:
    """Reads no shards, so a registered model may lack its data."""
    if reference.startswith("models:"):
        from pipeline.tracking import registry
        from pipeline.tracking.client import explaining_errors

        with explaining_errors(workspace), registry.fetched(workspace, reference) as copy:
            return _read_folder(Location.of(copy), reference, trust)
    stored = _read_folder(folder := Location.of(reference), reference, trust)
    if isinstance(stored, StoredModel) and "shards" in stored.origin:
        # A run's model has its shards in the same storage, even if that has moved.
        beside, found = _RUN_IN_STORAGE.subn(f"/shards/{stored.origin['shards']}", str(folder))
        return replace(stored, shards=Location.of(beside) if found else stored.shards)
    return stored


def exact_reference(reference: str, workspace: Workspace) -> str:
    """A reference that cannot move: a version for an alias, or an absolute path."""
    if not reference.startswith("models:"):
        return str(Location.of(reference))
    from pipeline.tracking import registry
    from pipeline.tracking.client import explaining_errors

    with explaining_errors(workspace):
        return registry.version_uri(registry.find_version(workspace, reference))


def is_model_folder(reference: str) -> bool:
    folder = Location.of(reference)
    return folder.is_folder() and bool(_stored_in(folder) or (folder / "checkpoints").is_folder())


def _stored_in(folder: Location) -> Location | None:
    for place in (folder, folder / "artifacts" / "model", folder / "model"):
        if (place / DESCRIPTION).is_file() or (place / ENSEMBLE).is_file():
            return place
    return None


def _read_folder(folder: Location, name: str, trust: Trust) -> Stored:
    if folder.is_folder():
        if place := _stored_in(folder):
            return read_stored(place, trust)
        checkpoints = Checkpoints(folder / "checkpoints")  # of a run that is not finished
        progress = checkpoints.newest(lambda warning: print(warning, file=sys.stderr))
        if progress.step:
            return StoredModel.read(checkpoints.at(progress.best_step or progress.step), trust)
    raise UserError(
        f"{name} is not a model of this project; "
        "give models:/NAME/VERSION, models:/NAME@ALIAS, a pulled folder or a checkpoint"
    )
