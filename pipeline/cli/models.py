"""`hot models`: the registry."""

import re
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.common import (
    AsJson,
    Model,
    Overrides,
    TrustCode,
    console,
    print_report,
    split_arguments,
)
from pipeline.job_files import load_places
from preprocess.errors import UserError

app = typer.Typer(help="List, show, promote, pull and register models.", no_args_is_help=True)

Version = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="models:/NAME/3, models:/NAME@ALIAS, or NAME for its newest version."
    ),
]
DEFAULT_ALIAS = "champion"
LISTED = ["aliases", "step", "data", "dataset", "parent"]


@app.command("list")
def list_models(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """List every version with its aliases, data, parent and main metrics."""
    places = load_places(overrides or [])
    from pipeline import mlflow_access, registry

    with mlflow_access.explained(places):
        versions = registry.list_versions(places)
    brief = {
        version["model_uri"]: [
            {key: version[key] for key in LISTED if key in version},
            {k: v for k, v in version["metrics"].items() if not re.search(r"\.|trivial", k)},
        ]
        for version in versions
    }
    print_report({"models": versions} if as_json else brief, as_json)


@app.command()
def show(model: Version, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show a version's metrics, data, parent and run."""
    places = load_places(overrides or [])
    from pipeline import mlflow_access, registry

    with mlflow_access.explained(places):
        version = registry.find_version(places, model)
    print_report(registry.describe_version(version, list(version.aliases)), as_json)


@app.command()
def promote(
    model: Version,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ALIAS] [KEY=VALUE]...")] = None,
    if_better: Annotated[
        bool, typer.Option("--if-better", help="Refuse one that is worse than the alias's own.")
    ] = False,
    data: Annotated[
        str | None, typer.Option(help="Compare on this. Default: the shared shards.")
    ] = None,
    split: Annotated[str, typer.Option(help="The split to compare on.")] = "valid",
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Point an alias at a version. ALIAS is `champion` unless given."""
    given, places = split_arguments(arguments)
    from pipeline import mlflow_access, registry

    with mlflow_access.explained(places):
        version, alias = registry.find_version(places, model), given or DEFAULT_ALIAS
        client = mlflow_access.open_client(places, create=False)
        comparison = {}
        if (if_better or data) and alias in client.get_registered_model(version.name).aliases:
            from pipeline.promotion import require_no_worse

            present = client.get_model_version_by_alias(version.name, alias)
            comparison = require_no_worse(
                version, present, data, split, places, console(), trust_code
            )
        client.set_registered_model_alias(version.name, alias, version.version)
    report = {"model_uri": f"models:/{version.name}@{alias}", "version": int(version.version)}
    print_report(report | comparison, as_json)


@app.command()
def pull(
    model: Version,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Copy a version into a folder, from which it predicts without the registry."""
    places = load_places(overrides or [])
    from pipeline import mlflow_access, registry

    if "=" in folder.name:
        raise UserError(f"name the folder to copy into, before {folder}")
    with mlflow_access.explained(places):
        registry.pull(places, model, folder.absolute())
    print_report({"folder": str(folder)}, as_json)


@app.command()
def register(
    model: Model,
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Add a checkpoint or a pulled folder as a version.

    It takes the name of the job that trained it, unless mlflow.model_name gives another.
    """
    places = load_places(overrides or [])
    from pipeline import mlflow_access, registry, tracking
    from pipeline.model_references import open_model

    stored = open_model(model, places, trust_code)
    origin = stored.origin
    with mlflow_access.explained(places):
        run_id = tracking.open_run(places, origin)
        name = places.mlflow.model_name or origin["job"]
        uri = registry.register(places, stored, name, run_id, {})
    print_report({"run_id": run_id, "model_uri": uri}, as_json)
