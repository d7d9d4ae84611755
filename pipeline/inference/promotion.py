"""`hot models promote --if-better`: compares a version with the one that holds the alias."""

import math
from typing import Any

from pipeline.config.job import Workspace
from pipeline.console import Console
from pipeline.errors import RunError
from pipeline.inference.evaluation import evaluate
from pipeline.inference.references import open_as_stored
from pipeline.runs.model_data import with_data
from pipeline.runs.stored_ensemble import members_of
from pipeline.tracking import registry
from preprocess.common.errors import UserError


def require_no_worse(
    new: Any,
    current: Any,
    data: str | None,
    split: str,
    workspace: Workspace,
    console: Console,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Compares two versions by the new one's selection metric, on that split of `data` or else
    of the shards that they share. Gives both values."""
    uris = [registry.version_uri(version) for version in (new, current)]
    models = [members_of([open_as_stored(uri, workspace, trust_code)]) for uri in uris]
    task, other = (members[0].task for members in models)
    if models[0][0].task_name != models[1][0].task_name or _targets(task) != _targets(other):
        raise UserError(f"{' and '.join(uris)} predict different things, and cannot be compared")
    shards = [{member.origin["shards"] for member in members} for members in models]
    if data is None and shards[0] != shards[1]:
        raise UserError(
            f"{' and '.join(uris)} were validated on different data; "
            "give --data with labelled rows that neither was trained on"
        )
    name, values = task.metric_to_compare(other), []
    metric = f"{split}_{name}"
    for version, members in zip((new, current), models, strict=True):
        report = registry.describe_version(version, [])
        # A model that maps its shards may have been scored on a part of the split.
        if data or task.maps_shards != other.maps_shards or metric not in report["metrics"]:
            whole = [with_data(member, workspace.storage_uri) for member in members]
            report = evaluate(whole, data, split, workspace, console)
        if report.get("seen") and shards[0] != shards[1]:
            raise UserError(
                f"{data} has rows that {registry.version_uri(version)} was trained on, so the "
                "versions would be scored on different rows; give rows that neither was trained on"
            )
        if report.get("rejected") and task.question != other.question:
            raise UserError(
                f"the versions take different inputs, so each would reject other rows of {data}; "
                "mend or remove those rows"
            )
        if not math.isfinite((metrics := report["metrics"]).get(metric, math.nan)):
            raise UserError(f"{registry.version_uri(version)} has no {metric} to compare")
        values.append(metrics[metric])
    if values[0] > values[1] if task.lower_is_better else values[0] < values[1]:
        raise RunError(
            f"{uris[0]} is worse than {uris[1]}, which keeps the alias: "
            f"{name} is {values[0]:.4g} against {values[1]:.4g}"
        )
    return {name: dict(zip(uris, values, strict=True))}


def _targets(task: Any) -> Any:
    """Models with the same targets can be compared, even if their inputs differ."""
    return task.question and task.question[0]
