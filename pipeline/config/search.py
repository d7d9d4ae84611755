"""The jobs of a search's trials, and the winner's as a file. Imports nothing slow."""

import io
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML

from pipeline.config.job import Job, Recipe
from pipeline.config.load import validated
from pipeline.config.model import ENCODER_KEYS
from pipeline.config.overrides import setting_types
from preprocess.common.errors import UserError

_FIXED = ("model.init", "model.freeze")


def trial_settings(job: Job) -> list[list[str]]:
    """Checks every trial, before anything starts."""
    if not job.tune.space:
        raise UserError("give a search space, such as tune.space.train.rate=log:1e-4..1e-2")
    if job.is_repeated:
        raise UserError("a search has no repeats or folds; use them on the job file that it prints")
    if job.executor == "local":
        raise UserError("a search runs on Ray Tune; set executor=auto")
    for key in job.tune.space:
        section, _, name = key.partition(".")
        is_recipe = section == "train" and name in Recipe.model_fields
        if not (is_recipe or key == "seed" or (section == "model" and key not in _FIXED)):
            raise UserError(
                f"tune.space cannot vary {key}: only seed, the model's settings, and those of "
                "train that change the result. All trials share their shards and their parent"
            )
        if job.model.init and section == "model" and name.partition(".")[0] in ENCODER_KEYS:
            raise UserError(f"tune.space cannot vary {key}, which comes from model.init")
    draws = job.tune.draws(job.seed, _is_integer)
    for settings in draws:
        try:
            if trial_job(job, settings).user_classes != job.user_classes:
                raise UserError("a class of your own cannot be one of several choices")
        except UserError as error:
            raise UserError(f"the trial {' '.join(settings)}: {error}") from None
    return draws


def _is_integer(key: str) -> bool | None:
    """Whether the setting is an integer; None if it has no type, as an option has not."""
    types = setting_types(Job, key)
    return int in types if types else None


def trial_job(job: Job, settings: Sequence[str]) -> Job:
    return validated(Job, job.model_dump(exclude={"tune"}), settings)


def job_file(job: Job, settings: Sequence[str], init: str | None = None) -> str:
    """The best trial as YAML, without the locations, which depend on where it runs.

    `job` is the one that the trials varied. `init` names its parent, of which it has the checksum.
    """
    locations: Any = {"code": True, "workdir": True, "storage": True, "mlflow": {"tracking_uri"}}
    tree = trial_job(job, settings).model_dump(
        mode="json", exclude=locations, exclude_defaults=True
    )
    if init:
        tree["model"]["init"] = init
    if job.data.source == "table":  # Left out, it would be read as true.
        tree["data"].setdefault("featuriser", {})["canonical"] = job.data.featuriser.canonical
    YAML().dump({key: value for key, value in tree.items() if value != {}}, text := io.StringIO())
    return f"# The best trial: {' '.join(settings)}\n{text.getvalue()}"
