"""The default job `hypergraph` beside boosted trees, and on nodes that training never saw.

The trees read what the cheap baselines do: the size, cosines and pair counts. They train on the
job's own mix of negatives. For new nodes, a second model trains without a tenth of the nodes and
their hyperedges, and then scores the test split within the whole training hypergraph.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from molecules import open_job
from sklearn.ensemble import HistGradientBoostingClassifier

import pipeline
from pipeline.config.job import Workspace
from pipeline.inference.references import open_model
from pipeline.tasks import Step
from pipeline.tasks.hyperedges.evidence import likeness
from pipeline.tasks.hyperedges.graph import EVIDENCE_WIDTH
from pipeline.tasks.hyperedges.hard_negatives import KIND_SHARES, hard_negatives
from pipeline.tasks.hyperedges.hard_reports import auc_by_kind, is_negative
from pipeline.tasks.hyperedges.incidence_batches import HELD_OUT, TRAINING
from preprocess.common.storage import Location
from preprocess.shards.columns import Array, column_matrix
from preprocess.shards.format import NODES, ShardManifest
from preprocess.shards.reader import Split
from preprocess.sources.hypergraphs.negatives import NEGATIVES, NegativeSampler
from preprocess.sources.hypergraphs.node_sets import NodeSets

CASES = ["cora-cocitation", "citeseer-cocitation", "cora-coauthorship", "email-Enron"]
TREE_STEPS, UNSEEN_SHARE = 64, 0.1


def read(shards: Location, split: str) -> pa.Table:
    return pa.concat_tables(Split.open(shards, ShardManifest.read(shards), split, shards).tables)


def tree_inputs(batch: Any, model: Any) -> Array:
    """[candidates, any] the least, mean and largest of the members' pair counts and cosines"""
    sets = NodeSets(batch.candidates.members[0].numpy(), batch.candidates.sizes.numpy())
    values = batch.candidates.evidence[:, :EVIDENCE_WIDTH].numpy()
    if model.view.vectors:
        values = np.c_[values, likeness(model.view.vectors.for_cosines, sets)[1]]
    least, total, most = (f.reduceat(values, sets.starts) for f in (np.minimum, np.add, np.maximum))
    return np.c_[least, total / sets.sizes[:, None], most]


def boosted_trees(shards: Location) -> dict[str, float]:
    _, task, model, loader = open_job(shards, "hypergraph")
    task.start(model, lambda split: read(shards, split))
    inputs, labels, weights = [], [], []
    for step in range(TREE_STEPS):
        (rows,) = loader.rows_at(step)
        (batch,) = task.collate_step([rows], model, Step(step, lambda rows=rows: rows, False))
        table = batch.table[:, : TRAINING.hard.stop].numpy()
        of_negatives = (table[:, 1:] >= 0) * np.repeat(KIND_SHARES, TRAINING.negatives)
        inputs.append(tree_inputs(batch, model)[table[table >= 0]])
        labels.append((table >= 0).nonzero()[1] == 0)
        weights.append(np.c_[of_negatives.sum(1), of_negatives][table >= 0])
    trees = HistGradientBoostingClassifier(learning_rate=0.05, max_depth=4, random_state=0)
    trees.fit(np.vstack(inputs), np.concatenate(labels), np.concatenate(weights))
    batch = task.collate(read(shards, "test"), model)
    scores = trees.decision_function(tree_inputs(batch, model))[
        batch.table[:, : HELD_OUT.hard.stop]
    ]
    return auc_by_kind(scores, is_negative(batch.stored, score_copies=False))


def with_new_nodes(shards: Location, work: str, seed: int) -> dict[str, float]:
    """The mean AUC over the kinds, of the test hyperedges with a new node and of the others."""
    table = read(shards, NODES)
    nodes = pd.DataFrame({"node": range(len(table)), "x": [*column_matrix(table["features"])]})
    is_new = np.random.RandomState(seed).rand(len(nodes)) < UNSEEN_SHARE
    lists = {s: read(shards, s)["members"].to_pylist() for s in ("train", "valid", "test")}
    old = [(each, s) for s in ("train", "valid") for each in lists[s] if not is_new[each].any()]
    data = {"hyperedges": pd.DataFrame(old, columns=["members", "split"]), "nodes": nodes[~is_new]}
    settings = {"workdir": work, "seed": seed, "data.test_share": 0, "train.threads": 1}
    stored: Any = open_model(
        pipeline.run("hypergraph", settings, data).model_uri, Workspace(workdir=work), False
    )
    today = {"hyperedges": pd.DataFrame({"members": lists["train"]}), "nodes": nodes}
    task, model = stored.task.on_graph(stored.build(), stored.task.read_graph(today), print)
    assert task.spec["names"] == [*map(str, nodes["node"])]
    true, _ = NodeSets.from_column(pa.array(lists["test"])).distinct()
    every = NodeSets.from_column(pa.array([each for split in lists.values() for each in split]))
    sampler = NegativeSampler(model.stored.node_types, np.unique(every.keys()))
    sampler = sampler.matched(model.stored.is_trained, len(nodes))
    kinds = hard_negatives(model.view, sampler, true, NEGATIVES, seed)
    with torch.no_grad():
        scores = np.hstack(
            [task.logits(model, each).view(len(true), -1) for each in (true, *kinds)]
        )
    keys = np.hstack([each.keys().reshape(len(true), -1) for each in kinds])
    has_new, found = true.means(is_new[true.members].astype(float)) > 0, {}
    for name, rows in [("new_nodes", has_new), ("old_nodes", ~has_new)]:
        is_kept = (keys != true.keys()[:, None]) & rows[:, None]
        found[f"{name}_mean_auc"] = float(np.mean([*auc_by_kind(scores, is_kept).values()]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the hypergraphs' folders")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the split too")
    parser.add_argument("--new-nodes", action="store_true", help="on the data with features")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for case in options.cases:
        found = []
        for seed in options.seeds:
            with TemporaryDirectory() as work:
                settings = {"data.path": options.data / case, "workdir": work, "train.threads": 1}
                settings["executor"] = "local"  # The CPU time is this process's.
                start = time.process_time()
                result = pipeline.run("hypergraph", settings | {"seed": seed, "data.seed": seed})
                line = {k[5:]: v for k, v in result.metrics.items() if k.startswith("test_")}
                line["cpu_seconds"] = time.process_time() - start
                shards = Location.of(result.report["shards"])
                line |= {f"trees_{kind}_auc": auc for kind, auc in boosted_trees(shards).items()}
                if options.new_nodes and "features" in read(shards, NODES).column_names:
                    line |= with_new_nodes(shards, work, seed)
            found.append(line)
        print(json.dumps({"case": case, **pd.DataFrame(found).mean().round(3)}), flush=True)


if __name__ == "__main__":
    main()
