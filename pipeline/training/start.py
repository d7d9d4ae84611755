"""A run's task and model before the first step, alike on every rank."""

from typing import Any

import pyarrow as pa
import torch
from torch import nn

from pipeline.model_files import StoredModel
from pipeline.runs import Run
from pipeline.tasks import Task, task_class
from pipeline.training.seeds import derive_seed

HEAD = "head."


def new_model(run: Run) -> tuple[Task[Any], nn.Module]:
    def read(split: str) -> pa.Table:
        return pa.concat_tables(run.open_split(split).tables, promote_options="permissive")

    if run.job.code:
        run.job.code.trust()
    kind = task_class(run.job.task)
    task = kind(kind.specify(run.job, run.manifest))
    torch.manual_seed(derive_seed(run.job.seed, "weights"))
    model = task.build_model()
    task.start(model, read)
    if run.parent:
        _inherit(model, StoredModel.read(run.parent.folder, run.job.code), run.job.model.freeze)
    return task, model


def _inherit(model: nn.Module, parent: StoredModel, freeze: bool) -> None:
    """Takes every weight but those of the module `head`."""
    new = model.state_dict()
    model.load_state_dict(
        {k: v if k.startswith(HEAD) else parent.weights[k] for k, v in new.items()}
    )
    for path, parameter in [*model.named_parameters()] if freeze else []:
        if not path.startswith(HEAD):
            # As a buffer it keeps its name, and neither ZeRO nor the optimizer has to know of it.
            owner, _, name = path.rpartition(".")
            delattr(module := model.get_submodule(owner), name)
            module.register_buffer(name, parameter.detach())
