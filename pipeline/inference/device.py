"""Runs a model on another device than the task's predictor, which stays on the CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pipeline.tasks import Batch


def move_model(model: nn.Module, device: torch.device) -> None:
    """Afterwards a call of the model takes batches from the CPU, and returns tensors there. So no
    predictor, not even a user's own, has to know the device."""
    if device.type == "cpu":
        return

    def to_device(_: nn.Module, arguments: Any, keywords: Any) -> Any:
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(device), (arguments, keywords))
        return tree_map_only(Batch, lambda batch: batch.on_device_of(model), moved)

    model.to(device)
    model.register_forward_pre_hook(to_device, with_kwargs=True)
    model.register_forward_hook(lambda _, __, output: tree_map_only(Tensor, Tensor.cpu, output))
