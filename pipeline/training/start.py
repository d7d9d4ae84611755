"""A run's task and model before the first step, alike on every rank."""

from typing import Any

import pyarrow as pa
import torch
from torch import nn

from pipeline.runs import Run
from pipeline.tasks import Task, task_class
from pipeline.training.seeds import derive_seed


def new_model(run: Run) -> tuple[Task[Any], nn.Module]:
    def read(split: str) -> pa.Table:
        return pa.concat_tables(run.open_split(split).tables, promote_options="permissive")

    kind = task_class(run.job.task)
    task = kind(kind.specify(run.job, run.manifest))
    torch.manual_seed(derive_seed(run.job.seed, "weights"))
    model = task.build_model()
    task.start(model, read)
    return task, model
