"""Sampled training on labels of nodes, edges and hyperedges."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pipeline.config.load import job_for_data, load_job
from pipeline.inference.evaluation import evaluate
from pipeline.runs.metric_log import read_pages
from pipeline.tasks import SEED, Step
from pipeline.tasks.graphs.batch import PackedGraphs
from pipeline.tasks.graphs.label_propagation import LabelPropagation
from pipeline.tasks.graphs.neighbourhoods import caps_at
from pipeline.training.distributed import Ranks
from pipeline.training.loader import Seeds
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from preprocess.shards.columns import list_column, matrix_column, rows_of
from preprocess.shards.format import Shard
from preprocess.sources.hypergraphs.node_sets import NodeSets
from tests.pipeline.ranks import run_on_ranks
from tests.support import QUIET, run_of
from tests.support.graph_tables import communities, write_tables
from tests.support.plain import loader_of, train_plainly, trained
from tests.support.tolerance import FORWARD

TARGETS = {"nodes": "side", "edges": "inside", "hyperedges": "purity"}
CLOSE = {"atol": 2e-3, "rtol": 2e-3}  # A sample's label inputs are in half precision.


def sampled_run(folder, level, *overrides, tables=None):
    data = write_tables(folder / "data", tables or communities(1, (60, 61)))
    settings = [f"data.path={data}", f"workdir={folder}", f"data.targets={TARGETS[level]}"]
    settings += ["data.inputs=*", "train.sampling=sampled", "model.width=16", "model.dropout=0"]
    return run_of(load_job("graphs", [*settings, *overrides]))


def batch_of(task, model, seeds, step_seed=0):
    rows = Seeds(task.seed_groups()).take(np.array(seeds, int))
    return task.collate_step([rows], model, Step(step_seed, None, False))[0]


@torch.no_grad()
def outputs_of(model, batch):
    """[seeds, learners, outputs] without the stacked output and the placebo"""
    output = model.eval()(batch)
    return output[:, 1:6] if output.ndim == 3 else output[:, None]


def with_trust(model):
    for name, parameter in model.named_parameters():
        if name.endswith("trust"):
            parameter.data.fill_(0.1)
    return model


@pytest.mark.parametrize("level", TARGETS)
def test_a_sample_without_a_cap_gives_what_the_whole_graph_does(tmp_path, level):
    tables = communities(2, (30, 31))
    words = np.random.RandomState(0).rand(60, 40) < 0.1
    tables["nodes"] = tables["nodes"].join(pd.DataFrame(1 * words).add_prefix("word_"))
    run = sampled_run(tmp_path, level, "train.fanout=4096", "data.directed=true", tables=tables)
    (task, model), rows = new_model(run), loader_of(run).split.tables[0]
    seeds = np.flatnonzero(is_hidden := task.seed_groups() == 1)
    labels = PackedGraphs(rows, task.schema).labels("asked", "targets")
    whole = task._collator._batch(
        task._collator.indexed(rows, model), labels.take(is_hidden), labels.take(~is_hidden)
    )
    sampled = outputs_of(with_trust(model), batch_of(task, model, seeds))
    expected = outputs_of(model, whole)
    if level == "nodes":  # The smoothing is estimated, from 4,096 walks.
        assert_close(sampled[:, 1], expected[:, 1], atol=0.1 * expected[:, 1].std(0).max(), rtol=0)
        sampled[:, 1] = expected[:, 1]
    assert_close(sampled, expected, **CLOSE)


@pytest.mark.parametrize("level", TARGETS)
def test_a_seed_depends_on_the_step_and_not_on_other_seeds(tmp_path, level):
    task, model = new_model(sampled_run(tmp_path, level, "train.fanout=3", "model.layers=3"))
    seeds = np.arange(len(task.seed_groups()))
    together = outputs_of(with_trust(model), batch_of(task, model, seeds))
    for part in (seeds[:1], seeds[1::3]):
        assert_close(outputs_of(model, batch_of(task, model, part)), together[part])
    assert not torch.allclose(outputs_of(model, batch_of(task, model, seeds, 1)), together)


@pytest.mark.parametrize("level", TARGETS)
def test_no_seed_sees_its_own_label_or_that_of_its_copy(tmp_path, level):
    tables = communities(1, (30, 31))
    tables[level][TARGETS[level]] = np.random.RandomState(0).rand(len(tables[level]))
    tables[level] = pd.concat([tables[level]] * (1 if level == "nodes" else 2))
    run = sampled_run(tmp_path, level, tables=tables)
    (task, model), rows = new_model(run), loader_of(run).split.tables[0]
    copies, seeds = np.array(rows["first_copies"][0].as_py()), np.arange(run.training_rows)
    before = outputs_of(with_trust(model), batch_of(task, model, seeds))

    is_own = copies == copies[3]
    labels = list_column([len(seeds)], matrix_column(rows_of(rows["targets"]) + is_own[:, None]))
    other = type(task)(task.spec)
    changed = rows.set_column(rows.column_names.index("targets"), "targets", labels)
    other.start(other.build_model(), lambda _: changed)
    change = outputs_of(model, batch_of(other, model, seeds)) - before
    moved = change.abs().amax((1, 2)).numpy() > FORWARD
    assert not moved[is_own].any() and moved.mean() > 0.4


@pytest.mark.parametrize("level", ["nodes", "hyperedges"])
def test_hubs_copies_and_huge_hyperedges_cost_no_more_than_the_cap(tmp_path, level):
    random, names = np.random.RandomState(0), np.arange(1000).astype(str)
    members = [" ".join(random.choice(names, 500, replace=False)) for _ in range(30)]
    tables = {
        "nodes": pd.DataFrame({"node_id": names, "side": random.rand(1000)}),
        "edges": pd.DataFrame({"source": 0, "target": [*range(1, 1000), *[1] * 1000], "w": 0.5}),
        "hyperedges": pd.DataFrame({"members": members, "purity": random.rand(30)}),
    }
    task, model = new_model(sampled_run(tmp_path, level, "train.fanout=4", tables=tables))
    for seed in range(4):
        graphs = batch_of(task, model, [seed]).graphs
        for depth, block in enumerate(graphs.incidences[::-1]):
            links, members = caps_at(depth, 4)
            assert block.degrees.max() == links <= 4 and {*block.sizes[:, 0].tolist()} <= {members}
            assert_close(block.log_sizes.exp(), torch.full_like(block.sizes, 500))
        assert graphs.links[0].links_of_sets.entries.bincount().max() <= 4
        assert len(graphs.counts) < 100 and graphs.counts[:, 1].expm1().mean() > 10


@pytest.mark.parametrize("known_share", [0, 0.5])
def test_labels_propagate_in_a_large_graph_as_in_a_small_one(known_share):
    random = np.random.RandomState(0)
    sizes = random.randint(1, 6, 60)
    sets = NodeSets(np.concatenate([random.permutation(30)[:size] for size in sizes]), sizes)
    labels = np.c_[random.randn(31, 2), np.ones(31)] * (random.rand(31, 1) < known_share)
    each = (LabelPropagation(sets, 31, is_large).propagate(labels, 3) for is_large in (False, True))
    assert_close(*each, atol=1e-5, rtol=1e-5)


def test_an_epoch_takes_each_seed_once_and_two_workers_take_half_each(tmp_path):
    run = sampled_run(tmp_path, "nodes", "train.batch_size=8", "train.min_steps=1")
    folds = new_model(run)[0].seed_groups()
    loaders = [loader_of(run, ranks=Ranks(rank, 2)).of_seeds(folds) for rank in range(2)]
    steps = run.total_steps // run.job.train.epochs
    taken = [[each.rows_at(step)[0][SEED].to_pylist() for each in loaders] for step in range(steps)]
    assert sorted(np.concatenate([a + b for a, b in taken])) == [*range(len(folds))]
    assert [len(part) for part in taken[0]] == [4, 4]
    assert (np.diff([folds[a + b].max() for a, b in taken]) >= 0).all()


@pytest.mark.parametrize("level", TARGETS)
@pytest.mark.parametrize("layers", [0, 2])
def test_an_empty_batch_reaches_every_parameter_and_gives_no_gradient(tmp_path, level, layers):
    run = sampled_run(tmp_path, level, "model.kind=incidence", f"model.layers={layers}")
    task, model = new_model(run)
    task.loss(model(batch := batch_of(task, model, [])), batch).backward()
    unreached = [name for name, p in model.named_parameters() if p.grad is None or p.grad.any()]
    assert unreached == []


@pytest.mark.parametrize(("level", "graphs"), [("nodes", 1), ("edges", 1), ("hyperedges", 12)])
def test_labels_are_learnt_from_samples_and_predicted_from_the_whole_graph(tmp_path, level, graphs):
    tables = communities(graphs, (240 // graphs, 240 // graphs + 1))
    steps = ["train.steps=60", "train.batch_size=32", "train.fanout=4", "train.clip=5"]
    run = sampled_run(tmp_path, level, *steps, tables=tables)
    stored = trained(run)
    assert evaluate([stored], None, "test", run.job, QUIET)["metrics"]["test_relative_error"] < 0.6

    predict = stored.task.predictor(stored.build()).predict_frames
    tables[level] = tables[level].drop(columns=TARGETS[level])
    turned = {name: table[::-1] for name, table in tables.items()}
    column = "probability_left" if level == "nodes" else "prediction"
    assert predict(tables) == predict(tables)
    assert predict(turned)[column][::-1] == pytest.approx(predict(tables)[column], abs=1e-4)


@pytest.mark.cluster
def test_a_run_stopped_on_two_workers_resumes_on_one_with_the_same_loss(tmp_path):
    common = ["train.steps=8", "train.batch_size=9", "train.fanout=3", "train.log_every=1"]
    common += ["train.validate_every=2", "train.clip=5"]
    runs = [
        sampled_run(tmp_path / level, level, *common, f"train.zero_stage={stage}")
        for level, stage in [("nodes", 0), ("edges", 3), ("hyperedges", 1)]
    ]
    run_on_ranks(2, *((run, 3) for run in runs))
    assert run_on_ranks(1, *((run, None) for run in runs)).count("Resuming from step 4") == 3
    for run in runs:
        found = [record["metrics"] for page in read_pages(run.metric_log, 0) for record in page]
        expected = [record["loss"] for record in train_plainly(run)[2].records.values()]
        assert [metrics["loss"] for metrics in found] == pytest.approx(expected, rel=1e-4)
        assert found[0]["seeds_per_second"] > 0


def resolved(level, *overrides, nodes=None, sets=None, graphs=1):
    shard = Shard.model_construct(rows=graphs, nodes=nodes, hyperedges=sets)
    return job_for_data(load_job("graphs", overrides), {"schema": {"level": level}}, [shard])


def test_auto_samples_only_a_large_graph_and_only_if_no_other_model_is_asked_for():
    large = {"nodes": 170_000, "sets": 1_200_000}
    for job in (resolved("nodes", **large), resolved("edges", nodes=9, sets=200_000)):
        assert (job.train.sampling, job.model.kind) == ("sampled", "incidence")
    assert resolved("nodes", "train.batch_size=7", **large).train.batch_size == 7
    for job in [
        resolved("nodes", nodes=40_000, sets=600_000),
        resolved("nodes", graphs=100, **large),
        resolved("graphs", **large),
        resolved("edges"),  # The shards of release 0.1.0 have no sizes.
        resolved("nodes", "model.kind=encoder", **large),
        resolved("edges", "model.heads=2", **large),
        resolved("nodes", "train.sampling=full", **large),
    ]:
        assert job.train.sampling != "sampled" and job.train.batch_size == 32


@pytest.mark.parametrize(
    ("level", "settings", "message"),
    [
        ("graphs", ["train.sampling=sampled"], "a label of a whole graph needs all of it"),
        ("graphs", ["train.fanout=4"], "train.fanout is for labels of nodes"),
        ("edges", ["train.sampling=sampled", "model.heads=2"], "needs model.kind=incidence"),
    ],
)
def test_samples_are_refused_where_they_make_no_sense(level, settings, message):
    with pytest.raises(UserError, match=message):
        resolved(level, *settings)


def test_edges_have_one_model_for_full_and_sampled_steps(tmp_path):
    run = sampled_run(tmp_path, "edges", "train.steps=60", "train.clip=5")
    full = run.job.train.model_copy(update={"sampling": "full"})
    stored = trained(replace(run, job=run.job.model_copy(update={"train": full})))
    new_model(run)[1].load_state_dict(stored.weights)
    assert evaluate([stored], None, "train", run.job, QUIET)["metrics"]["train_auc"] > 0.9
