"""Keeps training data, such as a hypergraph, out of registered models, and reads them back.

A checkpoint holds the data, as it lies in storage beside the shards. A model that maps its shards
never does.
"""

import os
from dataclasses import replace
from tempfile import TemporaryDirectory

import pyarrow as pa

from pipeline.runs.stored_model import StoredModel
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.shards.format import MANIFEST, ShardManifest
from preprocess.shards.reader import Split

SHARDS_VARIABLE = "HOT_SHARDS"
_WITH_DATA = (
    " A model that is registered with mlflow.include_data=true holds the data, and needs no shards."
)


def without_data(model: StoredModel, storage: str) -> StoredModel:
    """The model with a reference to its shards, which must exist, in place of the data."""
    task = model.task
    if not task.data_buffers:
        return model
    return replace(
        model,
        task=type(task)({k: v for k, v in task.spec.items() if k not in task.data_keys}),
        weights={k: v for k, v in model.weights.items() if not k.startswith(task.data_buffers)},
        shards=_find_shards(model, storage),
        lacks_data=True,
    )


def with_data(model: StoredModel, storage: str | None = None) -> StoredModel:
    """The model as it was trained. Unless it maps its shards, it no longer needs them."""
    if not model.lacks_data:
        return model
    if model.task.maps_shards:
        return replace(model, shards=_find_shards(model, storage))
    folder, task = _find_shards(model, storage), type(model.task)({**model.task.spec})
    manifest, built = ShardManifest.read(folder), task.build_model()
    with TemporaryDirectory(prefix="hot-") as cache:

        def read(split: str) -> pa.Table:
            return Split.open(folder, manifest, split, Location.of(cache)).joined()

        try:
            task.start(built, read)
        except OSError as error:
            raise _no_shards(model, [_unreadable(folder, error)]) from error
    data = {k: v for k, v in built.state_dict().items() if k.startswith(task.data_buffers)}
    spec = model.task.spec | {key: task.spec[key] for key in task.data_keys}
    weights = model.weights | data
    return replace(model, task=type(task)(spec), weights=weights, shards=folder, lacks_data=False)


def _find_shards(model: StoredModel, storage: str | None) -> Location:
    """Looks in `HOT_SHARDS`, then in the storage, and then where the shards last were."""
    wanted, folders, faults = model.origin["shards"], [], []
    if given := os.environ.get(SHARDS_VARIABLE):
        folders += [Location.of(given), Location.of(given) / wanted]
    folders += [Location.of(storage) / "shards" / wanted] if storage else []
    folders += [model.shards] if model.shards else []
    for folder in {str(folder): folder for folder in folders}.values():
        try:
            if not (folder / MANIFEST).is_file():
                faults.append(f"{folder} holds no shards")
            elif (found := ShardManifest.read(folder).fingerprint) != wanted:
                faults.append(f"{folder} holds other shards, with the fingerprint {found}")
            else:
                return folder
        except (OSError, UserError) as error:
            faults.append(_unreadable(folder, error))
    raise _no_shards(model, faults)


def _unreadable(folder: Location, error: Exception) -> str:
    return f"{folder} cannot be read: {error}"


def _no_shards(model: StoredModel, faults: list[str]) -> UserError:
    return UserError(
        f"a registered model reads its training {model.task.row_name} from its shards, and this "
        f"one's have the fingerprint {model.origin['shards']}, but:\n"
        + "".join(f"  {fault}\n" for fault in faults)
        + f"Get access to them, or set {SHARDS_VARIABLE} to their folder if they have moved. "
        "`hot preprocess` with the data and settings of training writes them again."
        + ("" if model.task.maps_shards else _WITH_DATA)
    )
