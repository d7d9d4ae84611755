"""Copies a run to MLflow. Only the driver does this, and doing it twice changes nothing."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.journal import Record, read_pages
from pipeline.mlflow_access import mlflow, open_client
from pipeline.runs import Run
from pipeline.settings import Places, Recipe
from preprocess.errors import without_credentials

TOKEN_TAG = "hot.token"
VERSIONED = ["higher-order-transformers", "torch", "deepspeed", "ray", "pyarrow", "ogb", "mlflow"]
METRICS_PER_REQUEST = 1000


def open_run(places: Places, origin: dict[str, Any]) -> str:
    """The id of the MLflow run that has this origin's token, which is created if need be."""
    client, experiment_name = open_client(places, create=True), places.mlflow.experiment
    if experiment := client.get_experiment_by_name(experiment_name):
        experiment_id = experiment.experiment_id
    else:
        # Without a server, MLflow would put artifacts in whichever folder the command ran in.
        is_default = places.tracking_uri == places.default_tracking_uri
        artifacts = (places.local / "mlartifacts").as_uri() if is_default else None
        experiment_id = client.create_experiment(experiment_name, artifacts)
    token = "".join(filter(str.isalnum, origin["token"]))  # It goes into a query.
    name = f"{origin['job']}-{origin['run'][:8]}"
    runs = client.search_runs([experiment_id], f"tags.`{TOKEN_TAG}` = '{token}'")
    run = runs[0] if runs else client.create_run(experiment_id, None, {TOKEN_TAG: token}, name)
    return str(run.info.run_id)


class Tracker:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._pages_sent = 0
        self._client = open_client(run.job, create=True)
        self.run_id = open_run(run.job, run.origin(step=0))

    def begin(self) -> None:
        """Also shows, before any training, that the server takes artifacts."""
        run, job = self._run, self._run.job
        identity = job.identity(run.manifest.rows["train"], with_defaults=True)
        data = {"fingerprint": run.manifest.fingerprint, "rows": run.manifest.rows}
        parameters = identity | {"data": data | run.manifest.description}
        # These may change when a run is resumed, and MLflow cannot rewrite a parameter.
        tags = {
            "hot": {"job": job.name, "run": run.name},
            "storage": without_credentials(run.storage.uri),
            "train": job.train.model_dump(exclude=set(Recipe.model_fields)),
            "version": dict(_versions()),
        }
        self._client.log_batch(
            self.run_id,
            params=[mlflow.entities.Param(*item) for item in _flatten(parameters)],
            tags=[mlflow.entities.RunTag(*item) for item in _flatten(tags | job.mlflow.tags)],
        )
        self._client.log_dict(self.run_id, run.manifest.model_dump(), "shards.json")
        self._client.update_run(self.run_id, status="RUNNING")

    def catch_up(self) -> None:
        for page in read_pages(self._run.journal, self._pages_sent):
            self._send(page)
            self._pages_sent += 1

    def finish(self, result: Record) -> None:
        self.catch_up()
        # Under names of their own, as the latest valid_* is the last step's, not the best one's.
        metrics = {f"best/{name}": value for name, value in result["metrics"].items()}
        self._send([Record(step=result["step"], time_ms=result["time_ms"], metrics=metrics)])
        with TemporaryDirectory() as folder:
            for file in self._run.artifacts.children():
                Path(folder, file.name).write_bytes(file.read())
            self._client.log_artifacts(self.run_id, folder)

    def end(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)

    def _send(self, records: list[Record]) -> None:
        metrics = [
            mlflow.entities.Metric(name, value, record["time_ms"], record["step"])
            for record in records
            for name, value in record["metrics"].items()
        ]
        for start in range(0, len(metrics), METRICS_PER_REQUEST):
            self._client.log_batch(self.run_id, metrics[start : start + METRICS_PER_REQUEST])


def _versions() -> Iterator[tuple[str, str]]:
    for package in VERSIONED:
        with suppress(metadata.PackageNotFoundError):
            yield package, metadata.version(package)


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)
