"""Sampled training of node labels: its scores beside full training, its cost and its loader's rate.

`scores` trains the default job `graphs` on real data. `cost` and `loader` use a generated graph of
ogbn-arxiv's size, or a share of it. Times are CPU seconds on one thread.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from molecules import open_job, shards_of
from nodes import QUARTERS, score_of

import pipeline
from pipeline.tasks import SEED, Step
from pipeline.tasks.graphs.neighbourhoods import caps_at
from pipeline.training.environment import keep_freed_memory
from pipeline.training.optimizers import build_optimizer

CASES = {"tolokers": ("graphs", {}), "walmart-trips": ("hypergraphs", QUARTERS)}
CASES |= {"cora": ("graphs", {}), "minesweeper": ("graphs", {})}
NODES, EDGES, FEATURES, CLASSES = 170_000, 1_200_000, 128, 40
SPLIT_SHARES = {"train": 0.54, "valid": 0.17, "test": 0.29}
HOMOPHILY, TAIL, NOISE = 0.65, 0.7, 5.0
WARM_STEPS = 2
# One thread, and what `keep_freed_memory` does.
PEER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}


def scores(options: argparse.Namespace) -> dict[str, Any]:
    folder, split = CASES[options.case]
    keys = (f"{key}={value}" for key, value in split.items())
    shards = shards_of(options.data / folder / options.case, options.work, "graphs", *keys)
    settings = {"data.path": str(shards), "workdir": options.work, "seed": options.seed}
    settings |= dict(setting.split("=", 1) for setting in options.set)
    start = time.process_time()
    metrics = pipeline.run("graphs", settings | {"train.sampling": options.sampling}).metrics
    found = {name: score_of(metrics, f"{name}_") for name in ("valid", "test", "test_propagation")}
    return found | {"cpu_seconds": time.process_time() - start}


def generated(work: Path, share: float) -> Path:
    """A directed graph with a heavy tail of degrees. Most edges stay within a class, and the
    features are their class's centre with much noise."""
    if (folder := work / f"generated-{share}").exists():
        return folder
    random, count, edges = np.random.default_rng(0), int(NODES * share), int(EDGES * share)
    labels, sources = np.arange(count) % CLASSES, random.integers(count, size=edges)
    ranks = (count // CLASSES * random.random(edges) ** (1 / (1 - TAIL))).astype(int)
    is_inside = random.random(edges) < HOMOPHILY
    classes = np.where(is_inside, labels[sources], random.integers(CLASSES, size=edges))
    centres = random.standard_normal((CLASSES, FEATURES), np.float32)
    features = centres[labels] + NOISE * random.standard_normal((count, FEATURES), np.float32)
    splits = random.choice([*SPLIT_SHARES], count, p=[*SPLIT_SHARES.values()])
    nodes = pd.DataFrame(features).add_prefix("x_").assign(node_id=range(count), split=splits)
    (partial := folder.with_name(f"{folder.name}.partial")).mkdir(parents=True, exist_ok=True)
    nodes.assign(label=[f"c{label}" for label in labels]).to_parquet(partial / "nodes.parquet")
    ends = pd.DataFrame({"source": sources, "target": ranks * CLASSES + classes})
    ends.to_parquet(partial / "edges.parquet")
    return partial.rename(folder)


def generated_shards(options: argparse.Namespace) -> Path:
    """Another process writes them, so that its memory is not counted."""
    if not (record := options.work / f"shards-{options.share}.json").exists():
        data = f"data.path={generated(options.work, options.share)}"
        record.write_text(
            json.dumps(hot(options, "preprocess", "graphs", data, "data.directed=true"))
        )
    return Path(json.loads(record.read_text())["shards"])


def hot(options: argparse.Namespace, *arguments: Any) -> dict[str, Any]:
    """The command's report, with its CPU time and its peak memory."""
    command = [
        str(Path(sys.executable).with_name("hot")),
        *map(str, arguments),
        f"workdir={options.work}",
    ]
    process = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE)
    report = process.stdout.read()  # type: ignore[union-attr]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed")
    seconds = usage.ru_utime + usage.ru_stime
    return json.loads(report) | {"cpu_seconds": seconds, "peak_gib": usage.ru_maxrss / 2**20}


def commands(options: argparse.Namespace) -> dict[str, Any]:
    """The default job in one process, and then a prediction for every node."""
    shards = generated_shards(options)
    run = hot(options, "run", "graphs", f"data.path={shards}", "executor=local", *options.set)
    data, output = generated(options.work, options.share), options.work / "predicted.parquet"
    predict = hot(options, "predict", run["model_uri"], data, "-o", output)
    accuracies = {key: value for key, value in run["metrics"].items() if "test" in key}
    return {
        **{key: value for key, value in accuracies.items() if key.endswith("accuracy")},
        **{f"run_{key}": run[key] for key in ("cpu_seconds", "peak_gib")},
        **{f"predict_{key}": predict[key] for key in ("cpu_seconds", "peak_gib")},
    }


def steps(options: argparse.Namespace) -> dict[str, Any]:
    """The medians over training steps of the loader's part and the model's."""
    keep_freed_memory()
    shards = shards_of(generated_shards(options), options.work)
    job, task, model, loader = open_job(shards, "graphs", f"train.sampling={options.sampling}")
    start = time.process_time()
    task.start(model, lambda _: pa.concat_tables(loader.split.tables))
    found: dict[str, Any] = {"start_seconds": time.process_time() - start}
    loader, optimizer = loader.of_seeds(task.seed_groups()), build_optimizer(model, job.train)
    records = []
    for step in range(WARM_STEPS + options.steps):
        start, rows = time.process_time(), loader.rows_at(step)
        (batch,) = task.collate_step(rows, model, Step(step, lambda: rows[0], False))  # noqa: B023
        loaded = time.process_time()
        optimizer.zero_grad()
        task.loss(model(batch), batch).backward()
        optimizer.step()
        records.append([loaded - start, time.process_time() - loaded, len(batch.graphs.counts)])
    medians = np.median(records[WARM_STEPS:], 0).tolist()
    found |= zip(["loader_seconds", "model_seconds", "nodes_read"], medians, strict=True)
    return found | {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def loader_rate(options: argparse.Namespace) -> dict[str, Any]:
    """Seeds a second. `NeighborLoader` gets the same links, features, seeds and caps."""
    keep_freed_memory()
    shards = shards_of(generated_shards(options), options.work)
    keys = ["train.sampling=sampled", "model.graphs.label_inputs=false"]
    job, task, model, loader = open_job(shards, "graphs", *keys)
    task.start(model, lambda _: pa.concat_tables(loader.split.tables))
    whole, size = task.collate(loader.split.tables[0], model), job.train.batch_size
    sampler = task._sampler  # type: ignore[attr-defined]
    seeds = [loader.of_seeds(sampler.folds).rows_at(s)[0][SEED] for s in range(options.steps)]
    start, nodes = time.process_time(), []
    for step, chosen in enumerate(seeds):
        keys = whole.asked.numpy()[chosen.to_numpy()]
        nodes.append(len(sampler.neighbourhoods.around(keys, step)[1]))
    rate = sum(map(len, seeds)) / (time.process_time() - start)
    links = whole.graphs.incidences.links
    links = links[:, links[1] < len(whole.graphs.counts)]  # A self-loop is a hyperedge here.
    np.savez(
        file := options.work / "for-pyg.npz",
        edge_index=links.flip(0),
        x=whole.graphs.features.numbers.dense,
        seeds=whole.asked.numpy()[np.concatenate(seeds)],
        caps=[caps_at(depth, task.spec["fanout"])[0] for depth in range(job.model.layers)],
        batch_size=size,
    )
    peer = [options.python, Path(__file__).with_name("neighbor_loader.py"), file]
    found = {"seeds_per_second": rate, "nodes_read": np.mean(nodes)}
    theirs = json.loads(subprocess.check_output(peer, env=PEER_ENVIRONMENT))
    return {"hot": found, "NeighborLoader": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {"scores": scores, "commands": commands, "steps": steps, "loader": loader_rate}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--work", type=Path, required=True, help="a folder for shards and runs")
    parser.add_argument("--sampling", choices=["sampled", "full"], default="sampled")
    parser.add_argument("--data", type=Path, help="holds graphs/ and hypergraphs/")
    parser.add_argument("--case", choices=CASES, default="tolokers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1.0, help="of ogbn-arxiv's size")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--set", nargs="*", default=[], help="KEY=VALUE, for a whole run")
    parser.add_argument("--python", default=sys.executable, help="one that has PyG and pyg-lib")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(json.dumps(measures[options.measure](options)))


if __name__ == "__main__":
    main()
