"""Finds the rows that a model has seen: those of its own shards, and of its parents' shards."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa

from pipeline.config.job import Workspace
from pipeline.runs.stored_model import DESCRIPTION
from preprocess.common.storage import Location
from preprocess.shards.columns import Array
from preprocess.shards.format import MANIFEST, ShardManifest
from preprocess.shards.reader import Split

Recogniser = Callable[[pa.Table], Array]  # shard rows -> whether each scored row is known


@runtime_checkable
class RecognisesRows(Protocol):
    """A task that knows a row again in another spelling or order."""

    def recogniser(self, known: Sequence[pa.Table]) -> Recogniser: ...


def holds_shards(folder: Location) -> bool:
    return folder.is_folder() and (folder / MANIFEST).is_file()


def read_split(folder: Location, split: str, workspace: Workspace) -> list[pa.Table]:
    return Split.open(folder, ShardManifest.read(folder), split, workspace.cache).tables


def seen_tables(folder: Location, scored_split: str, workspace: Workspace) -> list[pa.Table]:
    """The rows that may not be scored under this split's name. Validation chose the weights."""
    splits = ["train", "valid"] if scored_split.startswith("test") else ["train"]
    return [table for split in splits for table in read_split(folder, split, workspace)]


def parents_shards(spec: Any, origin: Any, workspace: Workspace) -> Iterator[Location]:
    """Those in storage of a fine-tuned model's ancestors, if they learnt one of its targets.
    PCQM4M's splits are official, so a parent of it has seen no held-out row of it."""
    storage, own = Location.of(workspace.storage_uri), origin["shards"]
    while checksum := origin.get("parent_sha256"):
        if not (file := storage / "parents" / checksum[:16] / DESCRIPTION).is_file():
            return
        parent = file.read_json()
        theirs, origin = parent["spec"], parent["origin"]
        is_official = theirs.get("source") == spec.get("source") == "pcqm4m"
        is_other = origin["shards"] != own and not is_official
        folder = storage / "shards" / origin["shards"]
        if is_other and _targets(theirs) & _targets(spec) and holds_shards(folder):
            yield folder
        if origin.get("parent_sha256") == checksum:  # Fine-tuning left the weights as they were.
            return


def _targets(spec: Any) -> set[str]:
    return {target["name"].casefold() for target in spec.get("targets", [])}
