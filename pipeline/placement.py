"""Decides what the workers run on."""

from dataclasses import dataclass

import ray

from pipeline import cluster
from pipeline.settings import TrainSettings
from preprocess.errors import UserError


@dataclass(frozen=True)
class Placement:
    gpu: bool
    threads: int  # for each worker
    one_machine: bool


def place_workers(settings: TrainSettings) -> Placement:
    """Asks Ray, not torch: the driver often sits on a node that has no GPU."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    gpu = gpus > 0 if settings.gpu == "auto" else settings.gpu
    if not cluster.is_local():
        return Placement(gpu, threads=1, one_machine=False)
    if gpu and gpus < settings.workers:
        raise UserError(
            f"train.workers={settings.workers} needs as many GPUs, and this machine has {gpus}; "
            "set fewer workers, or train.gpu=false"
        )
    return Placement(gpu, max(1, cluster.usable_cores() // settings.workers), one_machine=True)
