"""What the training benchmarks share: a job's model, and batches of real molecules."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from pipeline.config.job import Job
from pipeline.config.load import job_for_shards, load_job
from pipeline.tasks import Task, task_class
from pipeline.training.distributed import Ranks
from pipeline.training.environment import keep_freed_memory
from pipeline.training.loader import Loader
from preprocess.common.storage import Location
from preprocess.shards.format import MANIFEST, ShardManifest
from preprocess.shards.reader import Split


def shards_of(
    data: Path, workdir: Path | str, name: str = "pcqm4m-tiny", *settings: str
) -> Location:
    """`data` is a folder of shards, or the job's source, which is featurised here."""
    if (data / MANIFEST).is_file():
        return Location.of(data)
    from preprocess.build import ShardBuild
    from preprocess.sources import open_source

    job = load_job(name, [f"data.path={data}", *settings])
    build = ShardBuild(open_source(job.data), Location.of(workdir))
    if not build.manifest():
        files = build.stage()
        for file in files:
            build.write_shard(file)
        build.finish(files)
    return build.folder


def open_job(
    shards: Location, name: str, *settings: str
) -> tuple[Job, Task[Any], nn.Module, Loader]:
    manifest = ShardManifest.read(shards)
    job = job_for_shards(load_job(name, settings), manifest)
    kind = task_class(job.task)
    task = kind(kind.specify(job, manifest))
    torch.manual_seed(job.seed)
    loader = Loader(Split.open(shards, manifest, "train", shards), job.train, job.seed, Ranks())
    model = task.build_model()
    task.map_shards(model, Split.openers(shards, manifest, shards))
    return job, task, model, loader


@contextmanager
def single_worker(device: torch.device) -> Iterator[None]:
    """A worker's process group, without Ray. Import DeepSpeed only inside."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR=device.type)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    keep_freed_memory()
    with TemporaryDirectory() as meeting:
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, f"file://{meeting}/store", None, 1, 0)
        yield
        torch.distributed.destroy_process_group()


def show(figures: dict[str, Any], as_json: bool) -> None:
    lines = "\n".join(f"{key:32} {value}" for key, value in figures.items())
    print(json.dumps(figures) if as_json else lines)
