"""Small hypergraphs made for the tests."""

import numpy as np
import pandas as pd

from pipeline.config.load import load_job
from pipeline.tasks.hyperedges.evidence import member_evidence
from preprocess.sources.hypergraphs.node_sets import NodeSets
from tests.support import run_of

SMALL_MODEL = ["model.width=16", "train.batch_size=16", "train.min_batches=4", "data.shard_rows=64"]


def clustered(count=200, sizes=(2, 3, 4), seed=0):
    """Distinct hyperedges, each within one of six groups of eight nodes."""
    random, found = np.random.RandomState(seed), {}
    while len(found) < count:
        members = 8 * random.randint(6) + random.permutation(8)[: random.choice(sizes)]
        found.setdefault(frozenset(members), members.tolist())
    return list(found.values())


def sets_of(lists):
    return NodeSets(np.concatenate(lists), np.array([*map(len, lists)]))


def evidence_of(view, sets):
    return member_evidence(view, sets, view.around(sets.members))


def write_lines(file, hyperedges, separator=" ", name=str):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(separator.join(map(name, members)) + "\n" for members in hyperedges))
    return file


def untidy(count=160):
    """Rows with copies, repeated members, single nodes, tied times and nodes that are rare."""
    random = np.random.RandomState(0)
    sizes, limits = random.randint(1, 6, count), random.choice([30, 200], count)
    distinct = [
        random.randint(n, size=size).tolist() for n, size in zip(limits, sizes, strict=True)
    ]
    members = [distinct[index] for index in random.randint(count, size=count)]
    return pd.DataFrame({"members": members, "time": random.randint(20, size=count)})


def node_frame(count=90):
    random = np.random.RandomState(1)
    columns = {"node": random.permutation(220)[:count], "type": random.choice(["a", "b"], count)}
    return pd.DataFrame(columns | {"x": random.rand(count), "v": random.rand(count, 2).tolist()})


def write_parts(folder, frame, suffix=".snappy.parquet", parts=3, **options):
    """As Spark does. The second part has no row."""
    folder.mkdir(parents=True, exist_ok=True)
    first, *others = np.array_split(np.arange(len(frame)), parts)
    for number, rows in enumerate([first, [], *others]):
        file = folder / f"part-{number:05d}-5e1f-c000{suffix}"
        write = pd.DataFrame.to_parquet if "parquet" in suffix else pd.DataFrame.to_csv
        write(frame.iloc[rows], file, index=False, **options)
        (folder / f".{file.name}.crc").write_bytes(b"crc\0")
    (folder / "_SUCCESS").touch()
    return folder


def hypergraph_settings(data, workdir, *overrides):
    return ["hypergraph", f"data.path={data}", f"workdir={workdir}", *SMALL_MODEL, *overrides]


def hypergraph_run(data, workdir, *overrides):
    name, *settings = hypergraph_settings(data, workdir, *overrides)
    return run_of(load_job(name, settings))


def paper_run(data, workdir, *overrides):
    paper = ["model.kind=encoder", "model.hyperedges.scoring_dropout=0", "train.optimizer=adamw"]
    return hypergraph_run(
        data, workdir, *paper, "train.rate=3e-3", "train.weight_decay=0", *overrides
    )
