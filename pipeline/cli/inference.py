"""`hot predict` and `hot evaluate`."""

import os
import sys
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError

from pipeline.cli.common import AsJson, TrustCode, console, print_report
from pipeline.config.job import Workspace
from pipeline.config.load import load_workspace
from pipeline.config.overrides import is_override
from preprocess.common.errors import UserError
from preprocess.settings import TextSettings
from preprocess.tables.text import reading_with

if TYPE_CHECKING:
    from pipeline.inference.predictor import Predictor

LARGE_BYTES = 2**23  # Below about this size, starting Ray costs more than it gains.
ModelsAndInput = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL... [INPUT] [KEY=VALUE]...",
        help="MODEL is models:/NAME/3, models:/NAME@ALIAS, a pulled folder or a checkpoint. "
        "Several form an ensemble.",
    ),
]
Encoding = Annotated[str | None, typer.Option(help="INPUT's encoding. Default: UTF-8.")]
Separator = Annotated[
    str | None,
    typer.Option(help="Between INPUT's columns: a character, tab or space. Default: detected."),
]
Decimal = Annotated[
    str | None, typer.Option(help="INPUT's decimal mark: point or comma. Default: detected.")
]
HasHeader = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Without one, the columns are 1, 2, ….")
]


def evaluate(
    arguments: ModelsAndInput,
    split: Annotated[str, typer.Option(help="The split to score.")] = "valid",
    encoding: Encoding = None,
    separator: Separator = None,
    header: HasHeader = None,
    decimal: Decimal = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled data.

    INPUT is a shard folder, PCQM4M's folder or zip, a table, graphs, a hypergraph, or ROOT files.
    Without it, the model's own shards are used.
    """
    references, data, workspace = _parse(arguments)
    reading = _reading_with(encoding=encoding, separator=separator, header=header, decimal=decimal)
    from pipeline.inference import evaluation
    from pipeline.inference.references import open_model

    models = [open_model(reference, workspace, trust_code) for reference in references]
    with reading:
        print_report(evaluation.evaluate(models, data, split, workspace, console()), as_json)


def predict(
    arguments: ModelsAndInput,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="CSV, TSV, xlsx or Parquet. Default: standard output."),
    ] = None,
    embeddings: Annotated[
        bool,
        typer.Option(
            "--embeddings", help="Write vectors: of INPUT's molecules, or of a hypergraph's nodes."
        ),
    ] = False,
    smiles: Annotated[str | None, typer.Option(help="The column that holds the SMILES.")] = None,
    complete: Annotated[
        int | None,
        typer.Option(metavar="N", help="Give the N likeliest missing members of each query."),
    ] = None,
    graph: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A newer hypergraph, in place of that of training."),
    ] = None,
    on_ray: Annotated[
        bool | None, typer.Option("--ray/--no-ray", help="Default: Ray Data for a large table.")
    ] = None,
    encoding: Encoding = None,
    separator: Separator = None,
    header: HasHeader = None,
    decimal: Decimal = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Write the predictions for INPUT: a table, a folder of tables, graphs, or ROOT files."""
    if as_json and output is None:
        raise UserError("--json takes standard output, so name a file for the table with -o")
    if output is not None and output.exists() and not output.is_file():
        raise UserError(f"-o {output} is not a plain file")
    if output is not None and output.parts[0].endswith(":"):
        raise UserError("-o takes a file on this machine")
    references, data, workspace = _parse(arguments)
    reading = _reading_with(encoding=encoding, separator=separator, header=header, decimal=decimal)
    if data is None and not (embeddings and len(references) == 1):
        raise UserError("give a file to predict for, after the model")
    if embeddings and complete is not None:
        raise UserError("give --embeddings or --complete, not both")
    from pipeline.inference import file_prediction
    from pipeline.inference.predictor import Predictor
    from pipeline.inference.references import open_model
    from pipeline.runs.stored_ensemble import members_of
    from preprocess.common.storage import Location

    models = [open_model(reference, workspace, trust_code) for reference in references]
    newer = None if graph is None else members_of(models)[0].task.read_graph(graph)
    if data is None:
        report = file_prediction.export_embeddings(models[0], output, console(), newer)
    else:
        options: dict[str, Any] = {"complete": complete, "graph": newer, "warn": console().say}
        predictor = Predictor(*models, embeddings=embeddings, smiles=smiles, **options)
        with reading, Location.of(data).local_copy() as path:
            report = _predict_file(predictor, path, output, workspace, on_ray)
    if output is not None:
        print_report(report, as_json)


def _predict_file(
    predictor: "Predictor",
    path: Path,
    output: Path | None,
    workspace: Workspace,
    on_ray: bool | None,
) -> dict[str, Any]:
    from pipeline.inference import file_prediction
    from preprocess.tables.open import tables_in

    if predictor.predict_file and on_ray:
        raise UserError(
            "--ray is for molecules and hyperedges; sets, graphs and completions are scored here"
        )
    if on_ray is None and not predictor.predict_file:
        on_ray = sum(file.stat().st_size for file in tables_in(path)) > LARGE_BYTES
    if not on_ray:
        return file_prediction.predict(predictor, path, output or sys.stdout.buffer, console())
    from pipeline.cli.session import session
    from pipeline.cluster.scoring import score_on_ray

    # During a session, standard output goes to the log.
    with os.fdopen(os.dup(1), "wb") as stdout, session(workspace, 1) as (progress, _, cluster):
        score = partial(score_on_ray, cluster, progress)
        return file_prediction.predict(predictor, path, output or stdout, progress, score)


def _reading_with(**options: Any) -> AbstractContextManager[None]:
    try:
        return reading_with(TextSettings(**options))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"--{fault['loc'][0]} {fault['ctx']['error']}") from None


def _parse(arguments: list[str]) -> tuple[list[str], str | None, Workspace]:
    """The models, the input if there is one, and the settings."""
    overrides = [text for text in arguments[1:] if is_override(text) and not Path(text).exists()]
    workspace = load_workspace(overrides)
    *models, last = [text for text in arguments if text not in overrides]
    from pipeline.inference.references import names_a_model

    if not models or names_a_model(last):
        return [*models, last], None, workspace
    return models, last, workspace
