"""A stored ensemble: a folder for each member, and JSON that lists their checksums. No pickle."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.runs.stored_model import DESCRIPTION, StoredModel, Trust, read_intact
from preprocess.common.errors import UserError, require_known_version
from preprocess.common.storage import Location, checksum

FORMAT_VERSION = 1
ENSEMBLE, MEMBERS = "ensemble.json", "members"
ONE_MEMBER = (
    "to name one member, copy the ensemble with `hot models pull MODEL FOLDER`, "
    f"and give FOLDER/artifacts/model/{MEMBERS}/1"
)


@dataclass(frozen=True)
class StoredEnsemble:
    members: tuple[StoredModel, ...]
    origin: dict[str, Any]  # the job and the parent run that it came from

    def weights_checksum(self) -> str:
        return checksum(" ".join(member.weights_checksum() for member in self.members).encode())

    def write(self, folder: Location) -> None:
        """The description comes last, so it marks the folder as complete."""
        sums = []
        for number, member in enumerate(self.members, start=1):
            member.write(place := folder / MEMBERS / str(number))
            # A member's description holds the checksums of its other files.
            sums.append(checksum((place / DESCRIPTION).read()))
        description = {"format_version": FORMAT_VERSION, "origin": self.origin}
        (folder / ENSEMBLE).write_json(description | {"members_sha256": sums})

    @classmethod
    def read(cls, folder: Location, trust: Trust = None) -> "StoredEnsemble":
        description = (file := folder / ENSEMBLE).read_json()
        if isinstance(description, dict) and "format_version" in description:
            require_known_version(str(file), description["format_version"], FORMAT_VERSION)
        match description:
            case {"format_version": _, "origin": dict(origin), "members_sha256": [_, *_] as sums}:
                members = []
                for number, expected in enumerate(sums, start=1):
                    place = folder / MEMBERS / str(number)
                    read_intact(place / DESCRIPTION, expected)
                    members.append(StoredModel.read(place, trust))
                return cls(tuple(members), origin)
        raise UserError(f"{file} does not describe an ensemble of this project")


Stored = StoredModel | StoredEnsemble


def ensemble_of(members: Sequence[StoredModel], origin: dict[str, Any]) -> Stored:
    """One member alone stays a plain model."""
    first, *others = members
    if not others:
        return first
    shared = {
        key: first.origin[key]
        for key in ("data", "dataset", "parent", "parent_sha256")
        if first.origin.get(key) and all(m.origin.get(key) == first.origin[key] for m in others)
    }
    return StoredEnsemble(tuple(members), origin | shared | {"members": len(members)})


def members_of(models: Iterable[Stored]) -> list[StoredModel]:
    """The plain models, with each ensemble replaced by its members."""
    groups = (model.members if isinstance(model, StoredEnsemble) else [model] for model in models)
    return [member for group in groups for member in group]


def map_members(function: Callable[[StoredModel], StoredModel], model: Stored) -> Stored:
    if isinstance(model, StoredEnsemble):
        return replace(model, members=tuple(map(function, model.members)))
    return function(model)


def read_stored(folder: Location, trust: Trust = None) -> Stored:
    if (folder / ENSEMBLE).is_file():
        return StoredEnsemble.read(folder, trust)
    return StoredModel.read(folder, trust)
