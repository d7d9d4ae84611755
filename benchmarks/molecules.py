"""What the training benchmarks share: a job's model, and batches of real molecules."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.job_files import load_job
from pipeline.settings import Job
from pipeline.tasks import Task, task_class
from pipeline.training.loader import Loader
from pipeline.training.ranks import Ranks
from preprocess.reader import Split
from preprocess.shards import MANIFEST, Manifest
from preprocess.storage import Location


def shards_of(data: Path, workdir: Path | str) -> Location:
    """`data` is a folder of shards, or PCQM4M's folder or zip, which is featurised here."""
    if (data / MANIFEST).is_file():
        return Location.of(data)
    from preprocess.build import ShardBuild
    from preprocess.sources import open_source

    job = load_job("pcqm4m-tiny", [f"data.path={data}"])
    build = ShardBuild(open_source(job.data), Location.of(workdir))
    files = build.stage()
    for file in files:
        build.write_shard(file)
    build.finish(files)
    return build.folder


def open_job(
    shards: Location, name: str, *settings: str
) -> tuple[Job, Task[Any], nn.Module, Loader]:
    job, manifest = load_job(name, settings), Manifest.read(shards)
    kind = task_class(job.task)
    task = kind(kind.specify(job, manifest))
    torch.manual_seed(0)
    loader = Loader(Split.open(shards, manifest, "train", shards), job.train, job.seed, Ranks())
    return job, task, task.build_model(), loader
