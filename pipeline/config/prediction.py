"""What `hot predict` is asked to do. As one record, it can be sent to a cluster."""

from pathlib import PurePosixPath
from typing import Annotated, ClassVar

from pydantic import Field

from pipeline.config.job import WorkerSettings, Workspace
from preprocess.settings import TextSettings


class PredictSettings(WorkerSettings):
    """The keys under `predict`, for an output of Parquet parts."""

    section: ClassVar[str] = "predict"
    part_rows: Annotated[int, Field(ge=1, le=2**22)] = 2**16


class PredictWorkspace(Workspace):
    """The KEY=VALUE settings of `hot predict`."""

    predict: PredictSettings = PredictSettings()


class PredictJob(PredictWorkspace):
    models: list[str] = Field(min_length=1)
    input: str | None = None
    output: str | None = None
    embeddings: bool = False
    smiles: str | None = None
    complete: int | None = None
    graph: str | None = None
    on_ray: bool | None = None
    trust_code: bool = False
    reading: TextSettings = TextSettings()

    @property
    def name(self) -> str:
        """The first model's, to name the job on a cluster."""
        path = PurePosixPath(self.models[0].removeprefix("models:"))
        return "".join(path.parts[1:2]) if self.models[0].startswith("models:") else path.name

    @property
    def uses_registry(self) -> bool:
        return any(model.startswith("models:") for model in self.models)

    @property
    def shared_paths(self) -> dict[str, str]:
        """Those that every worker opens, by their names on the command line."""
        paths = {"INPUT": self.input, "--graph": self.graph, "-o": self.output}
        return {name: path for name, path in paths.items() if path}

    @property
    def writes_parts(self) -> bool:
        """Whether the output names a folder: by a final slash, or as a URI without a suffix."""
        _, is_uri, rest = (output := self.output or "").partition("://")
        path = rest.partition("?")[0] if is_uri else output
        return path.endswith("/") or bool(is_uri and not PurePosixPath(path).suffix)
