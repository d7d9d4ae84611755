"""Imports MLflow with its own connections switched off, and opens a client."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# Read when mlflow is imported, so every module of ours takes mlflow from here.
for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # The default blocks for minutes.
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}.items():
    os.environ.setdefault(_name, _value)

import mlflow as mlflow  # noqa: E402
from mlflow import MlflowClient  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

from pipeline.settings import Places  # noqa: E402
from preprocess.errors import UserError, without_credentials  # noqa: E402


def open_client(places: Places, *, create: bool) -> MlflowClient:
    uri = places.tracking_uri
    if uri == places.default_tracking_uri:
        if not create and not (places.local / "mlflow.db").is_file():
            raise UserError(
                f"there is no registry in {places.local}; "
                "give workdir=… or mlflow.tracking_uri=… as in training"
            )
        places.local.mkdir(parents=True, exist_ok=True)
    mlflow.set_tracking_uri(uri)
    mlflow.set_registry_uri(uri)
    return MlflowClient(uri, uri)


@contextmanager
def explained(places: Places) -> Iterator[None]:
    """Turns what MLflow or its database refuses into a message."""
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError) as error:
        cause = str(error).strip().splitlines()[0][:400]
        raise UserError(without_credentials(f"MLflow at {places.tracking_uri}: {cause}")) from error
