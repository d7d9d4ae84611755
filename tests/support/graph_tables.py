"""Graphs made for the tests, with a label at every level, and runs on them."""

import numpy as np
import pandas as pd

from pipeline.config.load import load_job
from tests.support import SMALL_MODEL, run_of

SIDES = np.array(["left", "middle", "right"])
TARGETS = {"graphs": "size", "nodes": "side", "edges": "inside", "hyperedges": "purity"}


def communities(graphs=20, sizes=(6, 13), links=2, seed=0):
    """Most edges and hyperedges stay on one side. `hint` gives a node's side away, with noise."""
    random, rows = np.random.RandomState(seed), {level: [] for level in TARGETS}
    for graph in (f"g{number:02d}" for number in range(graphs)):
        count = random.randint(*sizes)
        side = np.arange(count) % 3
        rows["graphs"].append(
            {"graph_id": graph, "size": count + 0.5 + 10 * (count % 2), "lab": f"lab{count % 2}"}
        )
        rows["nodes"] += [
            {"graph_id": graph, "node_id": f"n{n}", "side": SIDES[s], "hint": s + round(e, 2)}
            for n, (s, e) in enumerate(zip(side, random.normal(0, 0.1, count), strict=True))
        ]
        for size in [2] * links * count + [1, 2, 3, 3, 4, 5] * (count // 6):
            near = np.where(side == random.randint(3), 1, 0.04)
            chosen = random.choice(count, size, replace=False, p=near / near.sum())
            names, purity = [f"n{n}" for n in chosen], np.bincount(side[chosen]).max() / size
            if size == 2 and random.rand() < 0.9:
                ends = {"source": names[0], "target": names[1]}
                rows["edges"].append({"graph_id": graph, **ends, "inside": int(purity == 1)})
            else:
                members = {"members": " ".join(names), "purity": round(purity, 2)}
                rows["hyperedges"].append({"graph_id": graph, **members})
    return {level: pd.DataFrame(table) for level, table in rows.items()}


def one_graph(nodes=90):
    """Without ids for the graph, and without features."""
    tables = communities(1, (nodes, nodes + 1))
    return {
        "nodes": tables["nodes"][["node_id", "side"]],
        "edges": tables["edges"][["source", "target"]],
        "hyperedges": tables["hyperedges"][["members"]],
    }


def write_tables(folder, tables):
    folder.mkdir(parents=True, exist_ok=True)
    for level, table in tables.items():
        table.to_csv(folder / f"{level}.csv", index=False)
    return folder


def graph_settings(data, workdir, *overrides):
    # Some columns give the targets away, so that a few steps can learn them.
    small = [*SMALL_MODEL, "model.dropout=0", "train.rate=1e-2", "data.inputs=*"]
    return ["graphs", f"data.path={data}", f"workdir={workdir}", *small, *overrides]


def graph_run(data, workdir, *overrides):
    name, *settings = graph_settings(data, workdir, *overrides)
    return run_of(load_job(name, settings))
