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
from pipeline.config.load import load_workspace
from preprocess.common.errors import UserError

app = typer.Typer(help="List, show, promote, pull and register models.", no_args_is_help=True)

Version = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="models:/NAME/3, models:/NAME@ALIAS, or NAME for its newest version."
    ),
]
DEFAULT_ALIAS = "champion"
LISTED = ["aliases", "step", "members", "data", "dataset", "parent"]


@app.command("list")
def list_models(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """List every version with its aliases, data, parent and main metrics."""
    workspace = load_workspace(overrides or [])
    from pipeline.tracking import registry
    from pipeline.tracking.client import explaining_errors

    with explaining_errors(workspace):
        versions = registry.list_versions(workspace)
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
    workspace = load_workspace(overrides or [])
    from pipeline.tracking import registry
    from pipeline.tracking.client import explaining_errors

    with explaining_errors(workspace):
        version = registry.find_version(workspace, model)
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
    given, workspace = split_arguments(arguments)
    from pipeline.tracking import registry
    from pipeline.tracking.client import explaining_errors, open_client

    with explaining_errors(workspace):
        version, alias = registry.find_version(workspace, model), given or DEFAULT_ALIAS
        client = open_client(workspace, create=False)
        comparison = {}
        if (if_better or data) and alias in client.get_registered_model(version.name).aliases:
            from pipeline.inference.promotion import require_no_worse

            present = client.get_model_version_by_alias(version.name, alias)
            comparison = require_no_worse(
                version, present, data, split, workspace, console(), trust_code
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
    workspace = load_workspace(overrides or [])
    from pipeline.tracking import registry
    from pipeline.tracking.client import explaining_errors

    if "=" in folder.name:
        raise UserError(f"name the folder to copy into, before {folder}")
    with explaining_errors(workspace):
        registry.pull(workspace, model, folder.absolute())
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
    workspace = load_workspace(overrides or [])
    from pipeline.inference.references import open_as_stored
    from pipeline.tracking import registry
    from pipeline.tracking.client import explaining_errors
    from pipeline.tracking.tracker import open_run

    stored = open_as_stored(model, workspace, trust_code)
    origin = stored.origin
    with explaining_errors(workspace):
        run_id = open_run(workspace, origin)
        name = workspace.mlflow.model_name or origin["job"]
        uri = registry.register(workspace, stored, name, run_id, {})
    print_report({"run_id": run_id, "model_uri": uri}, as_json)
