"""A job's settings. Imports nothing slow, so a mistake is answered at once."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from preprocess.settings import DataSettings, Settings

TASKS = {"molecules": "pipeline.tasks.molecules:MoleculeRegression"}

# MLflow's own limits, checked here so that they do not end a run after its training.
ModelName = Annotated[str, Field(pattern=r"^[^/:@\s]([^/:@]*[^/:@\s])?$", max_length=200)]
TagName = Annotated[str, Field(pattern=r"^\w[\w .-]*$", max_length=250)]


class ModelSettings(Settings):
    layers: int = Field(default=8, ge=0, le=256)
    width: int = Field(default=256, ge=1, le=16384)
    mlp_width: int | None = Field(default=None, ge=1, le=65536)
    attention_width: int = Field(default=32, ge=1, le=16384)
    heads: int = Field(default=4, ge=1)
    readout_width: int = Field(default=128, ge=1, le=16384)
    readout_heads: int = Field(default=8, ge=1)
    dropout: float = Field(default=0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _heads_divide_widths(self) -> Self:
        for width, heads in [("attention_width", "heads"), ("readout_width", "readout_heads")]:
            if getattr(self, width) % getattr(self, heads):
                raise ValueError(f"model.{width} must be a multiple of model.{heads}")
        return self


class Recipe(Settings):
    """The training settings that change the result, and so belong to a run's identity."""

    steps: int | None = Field(default=None, ge=1)
    epochs: int = Field(default=1, ge=1)
    batch_size: int = Field(default=1024, ge=1)
    optimizer: Literal["adamw"] = "adamw"
    rate: float = Field(default=2e-4, gt=0)
    warmup: float = Field(default=0.06, ge=0, le=1)
    weight_decay: float = Field(default=0.0, ge=0)
    clip: float = Field(default=5.0, ge=0)
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    validate_every: int | None = Field(default=None, ge=1)

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def total_steps(self, rows: int) -> int:
        return self.steps or self.epochs * self.steps_per_epoch(rows)


class TrainSettings(Recipe):
    workers: int = Field(default=1, ge=1, le=4096)
    gpu: Literal["auto"] | bool = "auto"
    zero_stage: int = Field(default=1, ge=0, le=3)
    micro_batch_size: int = Field(default=256, ge=1)
    checkpoint_every: int = Field(default=1000, ge=1)
    log_every: int = Field(default=100, ge=1)
    max_restarts: int = Field(default=3, ge=0)
    collective_timeout: int = Field(default=1800, ge=1)

    @field_validator("gpu", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError("should be auto, true or false") from None


class MlflowSettings(Settings):
    tracking_uri: str | None = None
    experiment: str = Field(default="hot", min_length=1, max_length=200)
    model_name: ModelName | None = None
    tags: dict[TagName, Annotated[str, Field(max_length=5000)]] = Field(default_factory=dict)


class Places(Settings):
    """What every command takes."""

    workdir: str = Field(default="hot-work", min_length=1)
    storage: str | None = None
    mlflow: MlflowSettings = MlflowSettings()

    @field_validator("workdir")
    @classmethod
    def _is_local(cls, workdir: str) -> str:
        if "://" in workdir:
            raise ValueError("must be a local folder; put a URI in `storage`")
        return workdir

    @property
    def local(self) -> Path:
        return Path(self.workdir).expanduser().absolute()

    @property
    def storage_uri(self) -> str:
        return self.storage or str(self.local)

    @property
    def default_tracking_uri(self) -> str:
        return f"sqlite:///{self.local / 'mlflow.db'}"

    @property
    def tracking_uri(self) -> str:
        given = self.mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        return given or self.default_tracking_uri


class Job(Places):
    name: ModelName
    task: Literal[*TASKS] = "molecules"  # type: ignore[valid-type]
    seed: int = Field(default=0, ge=0)
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    examples: list[dict[str, str]] = Field(default_factory=list)

    @property
    def model_name(self) -> str:
        return self.mlflow.model_name or self.name

    def identity(self, rows: int, *, with_defaults: bool = False) -> dict[str, Any]:
        """Every setting that changes the result, apart from the data's."""
        keys = set(Recipe.model_fields) - {"epochs"}
        identity = self.model_dump(
            include={"task": True, "seed": True, "model": True, "train": dict.fromkeys(keys, True)},
            exclude_defaults=not with_defaults,
        )
        identity.setdefault("train", {})["steps"] = self.train.total_steps(rows)
        return identity
