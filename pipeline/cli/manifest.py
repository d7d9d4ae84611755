"""The `hot manifest` command."""

import sys
from typing import Annotated

import typer

from pipeline.cli.common import Folds, JobName, Overrides, Predict, Repeat, Tune
from pipeline.cli.remote import remote_job


def manifest(
    context: typer.Context,
    job: JobName,
    overrides: Overrides = None,
    template: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="Your own RayJob; - is standard input."),
    ] = None,
    image: Annotated[str | None, typer.Option(help="Replaces the template's image.")] = None,
    preprocess: Annotated[bool, typer.Option("--preprocess", help="Only preprocess.")] = False,
    tune: Tune = False,
    predict: Predict = False,
    repeat: Repeat = None,
    folds: Folds = None,
) -> None:
    """Print a RayJob for `kubectl apply -f -`."""
    settings, stage = remote_job(context)
    from pipeline.rayjob.render import default_template, render
    from pipeline.rayjob.template import Template

    start = (
        Template.read(template, template.name) if template else default_template(settings, stage)
    )
    sys.stdout.write(render(settings, stage, start, image))
