"""Sampled steps of the job `hypergraph`: their time at each size, and scores beside full ones.

python benchmarks/sampled_hyperedges.py steps --work FOLDER [--nodes 100000 --nodes 1000000]
python benchmarks/sampled_hyperedges.py scores DATA --work FOLDER
python benchmarks/sampled_hyperedges.py commands SHARDS CANDIDATES --work FOLDER

`steps` generates twice as many hyperedges as nodes. It takes turns between the sizes, and gives the
median CPU seconds of a step: of its sampling, and of the model and the optimizer.
"""

import json
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from commands import run_with_children
from generated import generate
from hyperedges import read
from molecules import open_job, shards_of

import pipeline
from pipeline.tasks import Step
from pipeline.training.environment import keep_freed_memory
from pipeline.training.optimizers import build_optimizer
from preprocess.common.storage import Location

app = typer.Typer(help=__doc__)
WARM_UP = 2


def timed_steps(shards: Location) -> Iterator[tuple[float, float]]:
    job, task, model, loader = open_job(shards, "hypergraph", "train.sampling=sampled")
    task.start(model, lambda split: read(shards, split))
    optimizer = build_optimizer(model, job.train)
    for step in count():
        start = time.process_time()
        (rows,) = loader.rows_at(step)
        (batch,) = task.collate_step([rows], model, Step(step, lambda rows=rows: rows, False))
        sampled = time.process_time()
        optimizer.zero_grad()
        (task.loss(model(batch), batch) / batch.count).backward()
        optimizer.step()
        yield sampled - start, time.process_time() - sampled


@app.command()
def steps(
    work: Annotated[Path, typer.Option()],
    nodes: Annotated[list[int] | None, typer.Option()] = None,
    shards: Annotated[list[Path] | None, typer.Option(help="other shards to time")] = None,
    repeats: int = 20,
) -> None:
    folders = {}
    for size in nodes or [10**5, 10**6]:
        if not (parts := work / f"generated-{size}").exists():
            generate(parts, size, 2 * size, parts=4)
        folders[f"{size:,} nodes"] = shards_of(parts, work, "hypergraph")
    folders |= {str(folder): Location.of(folder) for folder in shards or []}
    each = [timed_steps(folder) for folder in folders.values()]
    seconds = np.array([[*map(next, each)] for _ in range(WARM_UP + repeats)])[WARM_UP:]
    totals = np.median(seconds.sum(2), 0)
    for name, (sampling, model), total in zip(folders, np.median(seconds, 0), totals, strict=True):
        line = {"sampling": sampling, "model": model, "step": total, "ratio": total / totals[0]}
        print(json.dumps({"data": name} | {key: round(value, 3) for key, value in line.items()}))


@app.command()
def scores(
    data: Path,
    work: Annotated[Path, typer.Option()],
    sampling: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    for mode in sampling or ["sampled", "full"]:
        settings = {"data.path": data, "workdir": work, "executor": "local", "train.threads": 1}
        start = time.process_time()
        metrics = pipeline.run("hypergraph", settings | {"train.sampling": mode}).metrics
        line = {name: round(value, 3) for name, value in metrics.items()}
        print(json.dumps({"sampling": mode, "seconds": round(time.process_time() - start)} | line))


@app.command()
def commands(shards: Path, candidates: Path, work: Annotated[Path, typer.Option()]) -> None:
    """Trains the default job on stored shards, and scores a file with the registered model."""
    workdir = f"workdir={work}"
    keys = [f"data.path={shards}", workdir, "executor=local", "train.threads=1"]
    print(json.dumps(trained := run_with_children("run", "hypergraph", *keys)), flush=True)
    arguments = [trained["model_uri"], str(candidates), "-o", f"{work}/scores/", "--no-ray"]
    print(json.dumps(run_with_children("predict", *arguments, workdir, "predict.threads=1")))


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()  # As a worker does.
    app()
