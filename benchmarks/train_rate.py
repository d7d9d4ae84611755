"""Molecules a second of `hot train` on one and two workers, beside the bare model; a thread each.

The bare model runs forward, backward and AdamW on batches that are ready. `hot train` has the same
global batch, and its rate is the one that it logs. Each figure is a median over windows of steps.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from mlflow import MlflowClient
from molecules import open_job, show

from pipeline.training.memory import keep_freed_memory
from preprocess.storage import Location

HOT = str(Path(sys.executable).with_name("hot"))
WINDOWS = 8
# The steps of a window, and the job.
JOBS = {
    "small": (2, ["pcqm4m-small", "train.batch_size=128"]),
    "tiny": (20, ["pcqm4m-tiny"]),
}


def hot(*arguments: str) -> dict[str, str]:
    return json.loads(subprocess.check_output([HOT, *arguments, "--json"]))


def bare_rate(shards: str, job: list[str], window: int) -> float:
    _, task, model, loader = open_job(Location.of(shards), *job)
    batches = [task.collate(loader.rows_at(step)[0], model) for step in range(WINDOWS * window)]
    optimizer, marks, rows = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), [], 0
    for step, batch in enumerate(batches, 1):
        task.loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        rows += len(batch.rows)
        if step % window == 0:
            marks.append((rows, time.perf_counter()))
    return statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(marks))


def logged_rate(job: list[str], workers: int, workdir: str) -> float:
    # Another seed makes another run; the number of workers alone would not.
    report = hot("train", *job, f"train.workers={workers}", f"seed={workers}")
    client = MlflowClient(f"sqlite:///{workdir}/mlflow.db")
    history = client.get_metric_history(report["run_id"], "molecules_per_second")
    return statistics.median(m.value for m in sorted(history, key=lambda m: m.step)[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="PCQM4M")
    parser.add_argument("--json", action="store_true")
    options, figures = parser.parse_args(), {}
    torch.set_num_threads(1)
    keep_freed_memory()
    for name, (window, job) in JOBS.items():
        with TemporaryDirectory() as workdir:
            job = [
                *(*job, f"data.path={options.data}", f"workdir={workdir}", "data.max_rows=8192"),
                *("train.gpu=false", "train.threads=1", "train.validate_every=1000000"),
                *(f"train.steps={WINDOWS * window}", f"train.log_every={window}"),
            ]
            bare = bare_rate(hot("preprocess", *job)["shards"], job, window)
            one, two = (logged_rate(job, workers, workdir) for workers in (1, 2))
        rates = {"bare": bare, "one_worker": one, "two_workers": two}
        rates |= {"one_over_bare": one / bare, "two_over_one": two / one}
        figures |= {f"{name}_{key}": round(rate, 2) for key, rate in rates.items()}
    show(figures, options.json)


if __name__ == "__main__":
    main()
