"""Small hypergraphs made for the tests."""

import numpy as np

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
