"""Runs a model over rows and gathers the task's outputs."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from pipeline.runs.metric_log import SELECTION_SCORE
from pipeline.tasks import Outputs, Task
from pipeline.training.distributed import Ranks
from preprocess.shards.columns import Array

# A task whose spec has this key reserves validation rows for its intervals: see `tasks.targets`.
CALIBRATION_GROUPS = "calibration_groups"


@torch.no_grad()
def gather_outputs(
    task: Task[Any],
    model: nn.Module,
    tables: Iterable[pa.Table],
    ranks: Ranks,
    forward: Callable[[Any], Tensor] | None = None,
) -> Outputs:
    """Every rank's outputs, in rank order, on every rank. `forward` stands in for the model."""
    device = next(model.parameters()).device
    mine = []
    for rows in tables:
        batch = task.collate(rows, model).map_tensors(lambda tensor: tensor.to(device))
        mine.append(task.outputs((forward or model)(batch), batch))
    parts = [part for of_rank in ranks.all_gather(mine) for part in of_rank]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def split_metrics(task: Task[Any], split: str, outputs: Outputs) -> dict[str, float]:
    return {f"{split}_{name}": value for name, value in task.metrics(outputs).items()}


def selection_score(task: Task[Any], validation: Outputs) -> dict[str, float]:
    """The selection metric without the calibration rows. It is empty unless the rows are shared."""
    reserved = _calibration_rows(task, validation)
    if reserved.all() or not reserved.any():
        return {}
    others = {name: values[~reserved] for name, values in validation.items()}
    return {SELECTION_SCORE: task.metrics(others)[task.selection_metric]}


def after_choosing(task: Task[Any], model: nn.Module, validation: Outputs) -> Outputs:
    chooses = ~_calibration_rows(task, validation)
    return task.choose(model, validation, chooses) if chooses.any() else validation


def chooses_weights(task: Task[Any], validation: Outputs) -> bool:
    """If the intervals need every row, validation chooses nothing and the last weights are kept."""
    return not _calibration_rows(task, validation).all()


def _calibration_rows(task: Any, validation: Outputs) -> Array:
    if CALIBRATION_GROUPS not in task.spec:
        return np.zeros(1, bool)
    return task.targets.calibration_rows(validation)
