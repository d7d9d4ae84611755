"""`hot predict` and `hot evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.common import AsJson, TrustCode, console, print_report
from pipeline.job_files import is_override, load_places
from pipeline.settings import Places
from preprocess.errors import UserError

ModelsAndInput = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL... [INPUT] [KEY=VALUE]...",
        help="MODEL is models:/NAME/3, models:/NAME@ALIAS, a pulled folder or a checkpoint. "
        "Several form an ensemble.",
    ),
]


def evaluate(
    arguments: ModelsAndInput,
    split: Annotated[str, typer.Option(help="The split to score.")] = "valid",
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled data.

    INPUT is a shard folder, PCQM4M's folder or zip, a table, graphs, a hypergraph, or ROOT files.
    Without it, the model's own shards are used.
    """
    references, data, places = _sort_out(arguments)
    from pipeline import evaluation
    from pipeline.model_references import open_model

    models = [open_model(reference, places, trust_code) for reference in references]
    print_report(evaluation.evaluate(models, data, split, places, console()), as_json)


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
    on_ray: Annotated[
        bool | None, typer.Option("--ray/--no-ray", help="Default: Ray Data for a large table.")
    ] = None,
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
    references, data, places = _sort_out(arguments)
    if data is None and not (embeddings and len(references) == 1):
        raise UserError("give a file to predict for, after the model")
    from pipeline import file_prediction
    from pipeline.model_references import open_model
    from pipeline.predictor import Predictor
    from preprocess.storage import Location

    models = [open_model(reference, places, trust_code) for reference in references]
    if data is None:
        report = file_prediction.export_embeddings(models[0], output, console())
    else:
        predictor = Predictor(*models, embeddings=embeddings, smiles=smiles)
        with Location.of(data).on_this_machine() as path:
            report = file_prediction.predict(predictor, path, output, console(), places, on_ray)
    if output is not None:
        print_report(report, as_json)


def _sort_out(arguments: list[str]) -> tuple[list[str], str | None, Places]:
    """The models, the input if there is one, and the settings."""
    overrides = [text for text in arguments[1:] if is_override(text) and not Path(text).exists()]
    places, plain = load_places(overrides), [text for text in arguments if text not in overrides]
    if len(plain) == 1:
        return plain, None, places
    from pipeline.model_references import names_a_model

    return (plain, None, places) if names_a_model(plain[-1]) else (plain[:-1], plain[-1], places)
