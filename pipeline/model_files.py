"""A stored model: safetensors weights, and JSON that says what they are. No code, no pickle."""

import json
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load, save
from torch import Tensor, nn

from pipeline.tasks import Task, task_class
from preprocess.errors import UserError, require_known_version
from preprocess.storage import Location, checksum

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"


@dataclass(frozen=True)
class StoredModel:
    task_name: str
    task: Task[Any]
    weights: dict[str, Tensor]
    origin: dict[str, Any]  # the job, run, step and shards that it came from

    def weights_checksum(self) -> str:
        return checksum(self._encoded())

    def _encoded(self) -> bytes:
        return save({name: tensor.contiguous() for name, tensor in self.weights.items()})

    def files(self) -> dict[str, bytes]:
        weights = self._encoded()
        description = {
            "format_version": FORMAT_VERSION,
            "task": self.task_name,
            "spec": self.task.spec,
            "origin": self.origin,
            "weights_sha256": checksum(weights),
        }
        return {WEIGHTS: weights, DESCRIPTION: json.dumps(description, indent=1).encode()}

    def write(self, folder: Location) -> None:
        for name, data in self.files().items():
            (folder / name).write(data)

    @classmethod
    def read(cls, folder: Location) -> "StoredModel":
        file = folder / DESCRIPTION
        description = file.read_json()
        try:
            require_known_version(str(file), description["format_version"], FORMAT_VERSION)
            task = task_class(description["task"])(description["spec"])
            expected, origin = description["weights_sha256"], description["origin"]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{file} does not describe a model of this project") from error
        weights = folder / WEIGHTS
        if not weights.is_file() or checksum(data := weights.read()) != expected:
            raise UserError(f"{weights} is missing or damaged")
        return cls(description["task"], task, load(data), origin)

    def build(self) -> nn.Module:
        """In evaluation mode, on the CPU."""
        model = self.task.build_model()
        model.load_state_dict(self.weights)
        return model.eval()
