"""DeepSpeed at each ZeRO stage on one, two and three workers, against plain torch."""

from functools import partial
from itertools import product

import pytest
from torch.testing import assert_close

from pipeline.cli.common import console
from pipeline.driver.train import train_and_register
from pipeline.inference.references import open_model
from pipeline.runs.checkpoints import Checkpoints
from pipeline.runs.metric_log import read_pages
from pipeline.tracking.client import open_client
from tests.pipeline.ranks import run_on_ranks
from tests.support import (
    hot_json,
    local_executor,
    overfitting_run,
    small_pcqm,
    small_run,
    with_database,
    write_pcqm,
)
from tests.support.graph_tables import TARGETS, communities, graph_run, one_graph, write_tables
from tests.support.hypergraphs import clustered, hypergraph_run, paper_run, write_lines
from tests.support.molecule_tables import table_run, write_measurements
from tests.support.plain import train_plainly, trained
from tests.support.sets import delaunay_run, jets_run, made_up_jets, write_jets

pytestmark = pytest.mark.cluster
STAGES, STEPS = range(4), 8  # Step 6 is an epoch's last, and has one row.
PLUS = ["model.kind=lean", "model.layers=2", "train.optimizer=muon"]
PLUS += ["data.featuriser.chemistry=true", "data.featuriser.huckel=true"]
ROUNDING = {"atol": 5e-5, "rtol": 0}


def last(run):
    return Checkpoints(run.checkpoints).read(run.total_steps)


def history(run, metric):
    return [record["metrics"][metric] for page in read_pages(run.metric_log, 0) for record in page]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    data = small_pcqm(tmp_path_factory.mktemp("data"), valid=2)  # Fewer rows than three workers.
    rows = [("C", 1), ("[Na+].[Cl-]", 2), ("CCO", 3), ("CC(C)(C)" * 8, 4), ("C", 1), ("N", "")]
    splits = {"train": range(4), "valid": [4], "test": [5]}
    salts = write_pcqm(tmp_path_factory.mktemp("salts"), rows, splits)

    star = [("*" + "(C)" * 200, 1), *rows]
    hub = {"train": range(3), "valid": [3, 4, 5], "test": [6]}
    hub = write_pcqm(tmp_path_factory.mktemp("hub"), star, hub)

    def new(stage, *overrides, workdir=None, data=data):
        common = [f"train.steps={STEPS}", "train.log_every=1", "train.clip=1"]
        workdir = workdir or tmp_path_factory.mktemp("work")
        return small_run(data, workdir, *common, f"train.zero_stage={stage}", *overrides)

    hypergraph = write_lines(tmp_path_factory.mktemp("hypergraph") / "data", clustered(40))

    def hyperedges(*overrides, make=paper_run):
        common = [f"train.steps={STEPS}", "train.log_every=1", *overrides]
        return make(hypergraph, tmp_path_factory.mktemp("work"), *common)

    jets = write_jets(tmp_path_factory.mktemp("jets") / "jets.root", made_up_jets())

    def sets(source, *overrides):
        common = [tmp_path_factory.mktemp("work"), f"train.steps={STEPS}", "train.log_every=1"]
        make = delaunay_run if source == "delaunay" else partial(jets_run, jets)
        return make(*common, *overrides)

    measurements = write_measurements(tmp_path_factory.mktemp("table") / "mine.csv")
    trained(parent := new(0))

    def table(*overrides):
        common = [f"train.steps={STEPS}", "train.log_every=1", "model.dropout=0", *overrides]
        common += ["data.targets=[halogen, yield]", "data.inputs=kelvin"]
        return table_run(measurements, tmp_path_factory.mktemp("work"), *common)

    runs, plans = {"plain": new(0)}, {1: [], 2: [], 3: []}

    def plan(key, size, run, stop_after=None):
        runs[key] = run
        plans[size].append((run, stop_after))

    for size, stage in product(plans, STAGES):
        plan(("whole", size, stage), size, new(stage, "train.micro_batch_size=3"))
    for stage in STAGES:
        plan(("dropout", stage), 2, new(stage, "model.dropout=0.2"))
        plan(("resumed", stage), 2, new(stage, "model.dropout=0.2"), stop_after=3)
        plan(("resumed", stage), 2, runs["resumed", stage])
        plan(("moved", stage), 2, new(stage), stop_after=3)
        workdir = runs["moved", stage].job.workdir
        plan(("moved", stage), 3, new((stage + 1) % 4, workdir=workdir))
        plan(("bf16", stage), 2, new(stage, "train.precision=bf16"))
        plan(("salts", stage), 2, new(stage, "train.batch_size=3", data=salts))
    for stage in (1, 3):
        plan(("hyperedges", stage), 2, hyperedges(f"train.zero_stage={stage}"))
        plan(("hyperedges resumed", stage), 2, hyperedges(f"train.zero_stage={stage}"), 2)
        plan(("hyperedges resumed", stage), 2, runs["hyperedges resumed", stage])
    plan("hyperedges on three", 3, hyperedges("model.hyperedges.input_dropout=0"))
    no_dropout = [f"model.hyperedges.{part}_dropout=0" for part in ("input", "scoring")]
    incidence = hyperedges(*no_dropout, "train.optimizer=adamw", make=hypergraph_run)
    plan("incidence on three", 2, incidence, stop_after=3)
    plan("incidence on three", 3, incidence)
    plan("hyperedges in bf16", 2, hyperedges("train.precision=bf16"))
    plan("delaunay", 2, sets("delaunay", "model.attention=kernel", "train.micro_batch_size=3"), 2)
    plan("delaunay", 2, runs["delaunay"])
    plan("jets", 3, sets("jets", "train.zero_stage=3", "train.batch_size=2"))
    plan("jets in bf16", 2, sets("jets", "train.precision=bf16"))
    for stage in (1, 3):
        sharded = [f"train.zero_stage={stage}", "train.optimizer=adamw"]
        plan(("table", stage), 2, table(*sharded, "train.batch_size=3"))
        frozen = [*sharded, f"model.init={parent.model}", "model.freeze=true"]
        plan(("frozen", stage), 2, table(*frozen), stop_after=3)
        plan(("frozen", stage), 2, runs["frozen", stage])
    plan("table in bf16", 2, table("train.precision=bf16"))
    for stage, level in enumerate(TARGETS):  # The edges' labels are of one graph, so a rank idles.
        tables = communities(1 if level == "edges" else 12)
        work = tmp_path_factory.mktemp("work")
        common = [f"train.steps={STEPS}", "train.log_every=1", f"data.targets={TARGETS[level]}"]
        common += [f"train.zero_stage={stage}", "data.valid_share=0.3"]
        plan(("graphs", level), 2, graph_run(write_tables(work / "t", tables), work, *common), 3)
        plan(("graphs", level), 2, runs["graphs", level])
    plan(
        "graphs in bf16",
        2,
        graph_run(
            write_tables(work / "one", one_graph()),
            work,
            *common[:2],
            "data.targets=side",
            "train.precision=bf16",
            "train.zero_stage=3",
        ),
    )
    for key, size, stop_after in [("muon", 2, None), ("muon resumed", 2, 3), ("muon moved", 1, 3)]:
        plan(key, size, new(0, *PLUS), stop_after)
        if stop_after:
            plan(key, 2, runs[key])
    plan("muon in bf16", 2, new(0, *PLUS, "train.precision=bf16"))
    plan(
        "lean under zero 3",
        2,
        new(3, *PLUS, "train.optimizer=adamw", "train.batch_size=1", data=hub),
    )
    plan("hub", 2, new(3, "train.batch_size=1", data=hub))
    plan("clock", 1, new(1, "train.checkpoint_seconds=1e-9", "train.validate_every=100"))
    plan("overfitting", 1, overfitting_run(tmp_path_factory.mktemp("overfitting")))
    plan("cut off", 1, new(1, "train.checkpoint_every=2", "train.validate_every=100"), 4)
    plan("unfinished", 1, new(1), stop_after=6)
    for size, planned in plans.items():
        run_on_ranks(size, *planned)
    return runs


@pytest.fixture(scope="module")
def plain(runs):
    return train_plainly(runs["plain"])[2]


@pytest.mark.parametrize(("size", "stage"), list(product([1, 2, 3], STAGES)))
def test_workers_and_stages_give_the_same_weights(runs, plain, size, stage):
    run = runs["whole", size, stage]
    assert_close(last(run).weights, plain.checkpoints[STEPS].weights, **ROUNDING)
    for metric in ("loss", "gradient_norm"):
        expected = [record[metric] for record in plain.records.values()]
        assert history(run, metric) == pytest.approx(expected, rel=1e-3)
    assert len((run.artifacts / "valid.csv").read().splitlines()) == 1 + 2


@pytest.mark.parametrize("key", list(product(["table", "frozen"], [1, 3])))
def test_masked_labels_and_a_frozen_encoder_train_on_two_workers_as_on_one(runs, key):
    plain = train_plainly(runs[key])[2]
    assert_close(last(runs[key]).weights, plain.checkpoints[STEPS].weights, atol=5e-4, rtol=0)
    expected = [record["loss"] for record in plain.records.values()]
    assert history(runs[key], "loss") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("level", TARGETS)
def test_graphs_train_and_resume_on_two_workers_as_on_one(runs, level):
    expected = [r["loss"] for r in train_plainly(runs["graphs", level])[2].records.values()]
    assert history(runs["graphs", level], "loss") == pytest.approx(expected, rel=2e-3)


def test_one_graph_trains_in_bf16_under_zero_3(runs):
    exact = [record["loss"] for record in train_plainly(runs["graphs in bf16"])[2].records.values()]
    assert history(runs["graphs in bf16"], "loss") == pytest.approx(exact, abs=0.1)


def test_muon_on_two_workers_and_resumed_agrees_with_one(runs):
    plain = train_plainly(runs["muon"])[2]
    for key in ("muon", "muon moved"):
        assert_close(last(runs[key]).weights, plain.checkpoints[STEPS].weights, atol=5e-4, rtol=0)
    assert runs["muon resumed"].result_file.read_json()["resumed_from_step"] == 4
    assert_close(vars(last(runs["muon resumed"])), vars(last(runs["muon"])), atol=0, rtol=0)
    assert {"momentum", "exp_avg"} <= {
        key.rpartition("/")[2] for key in last(runs["muon"]).optimizer
    }


@pytest.mark.parametrize("key", ["muon in bf16", "lean under zero 3"])
def test_the_lean_encoder_follows_plain_torch(runs, key):
    exact = [record["loss"] for record in train_plainly(runs[key])[2].records.values()]
    assert history(runs[key], "loss") == pytest.approx(exact, abs=0.1 if "bf16" in key else 5e-3)


def test_a_table_trains_in_bf16(runs):
    exact = [record["loss"] for record in train_plainly(runs["table in bf16"])[2].records.values()]
    assert history(runs["table in bf16"], "loss") == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("stage", STAGES)
def test_resuming_is_bit_equal_with_dropout_and_across_an_epochs_end(runs, stage):
    resumed, unbroken = runs["resumed", stage], runs["dropout", stage]
    assert resumed.result_file.read_json()["resumed_from_step"] == 4
    assert_close(vars(last(resumed)), vars(last(unbroken)), atol=0, rtol=0)
    assert history(resumed, "loss") == history(unbroken, "loss")


@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_opens_at_another_size_and_stage(runs, plain, stage):
    assert runs["moved", stage].result_file.read_json()["resumed_from_step"] == 4
    assert_close(last(runs["moved", stage]).weights, plain.checkpoints[STEPS].weights, **ROUNDING)


@pytest.mark.parametrize("stage", STAGES)
def test_bf16_follows_fp32_roughly(runs, plain, stage):
    losses, exact = (
        history(runs["bf16", stage], "loss"),
        [r["loss"] for r in plain.records.values()],
    )
    assert losses == pytest.approx(exact, abs=0.1)
    assert losses != pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_a_worker_with_no_bond_or_no_row_trains(runs, stage):
    run = runs["salts", stage]
    expected = train_plainly(run)[2].checkpoints[STEPS].weights
    assert_close(last(run).weights, expected, **ROUNDING)


def test_zero_3_with_a_hub_on_one_rank_and_no_row_on_the_other(runs):
    """By the losses: over equal leaves a query's gradient is rounding error, which Adam follows."""
    expected = [record["loss"] for record in train_plainly(runs["hub"])[2].records.values()]
    assert history(runs["hub"], "loss") == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("stage", [1, 3])
def test_hyperedges_resume_bit_equal_on_two_workers(runs, stage):
    resumed, unbroken = runs["hyperedges resumed", stage], runs["hyperedges", stage]
    assert resumed.result_file.read_json()["resumed_from_step"] == 3
    assert_close(vars(last(resumed)), vars(last(unbroken)), atol=0, rtol=0)
    assert history(resumed, "loss") == history(unbroken, "loss")


@pytest.mark.parametrize("key", ["hyperedges on three", "incidence on three"])
def test_three_workers_draw_the_negatives_and_hide_the_batch_as_one_does(runs, key):
    run = runs[key]
    expected = [record["loss"] for record in train_plainly(run)[2].records.values()]
    assert history(run, "loss") == pytest.approx(expected, rel=1e-3)


def test_hyperedges_in_bf16_follow_fp32_roughly(runs):
    exact = history(runs["hyperedges", 1], "loss")
    assert history(runs["hyperedges in bf16"], "loss") == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize(
    ("key", "error"), [("delaunay", 2e-3), ("jets", 2e-3), ("jets in bf16", 0.1)]
)
def test_sets_train_on_several_workers_as_on_one(runs, key, error):
    """The points are resumed. The jets leave ranks without a row or a pair, under ZeRO-3."""
    run = runs[key]
    expected = [record["loss"] for record in train_plainly(run)[2].records.values()]
    assert history(run, "loss") == pytest.approx(expected, abs=error)
    assert 0 < run.result_file.read_json()["metrics"]["test_f1"] <= 1


def test_a_compiled_run_resumes_and_gives_the_eager_weights(pcqm, tmp_path):
    """The readout's attention alone, since Inductor takes a second for each kernel.
    test_acceleration.py traces whole models."""
    settings = f"train.steps={STEPS}", "train.batch_size=5", "model.layers=0"
    run = small_run(pcqm, tmp_path, *settings, "train.compile=true")
    run_on_ranks(1, (run, 3), (run, None))
    assert run.result_file.read_json()["resumed_from_step"] == 4
    expected = train_plainly(small_run(pcqm, tmp_path, *settings))[2].checkpoints[STEPS].weights
    assert_close(last(run).weights, expected, **ROUNDING)


def test_the_clock_takes_checkpoints_and_old_ones_are_pruned(runs):
    checkpoints = Checkpoints(runs["clock"].checkpoints)
    assert checkpoints.folder.children() == [checkpoints.at(STEPS - 1), checkpoints.at(STEPS)]


def test_the_best_checkpoint_is_registered_not_the_last(runs):
    run = runs["overfitting"]
    with_database(run.job.workdir)
    report = train_and_register(run, console(), local_executor())
    assert report["best_step"] < run.total_steps
    best = Checkpoints(run.checkpoints).read(report["best_step"])
    assert_close(open_model(report["model_uri"], run.job).weights, best.weights, atol=0, rtol=0)


def test_the_checkpoint_before_a_cut_off_one_is_used(runs):
    run = runs["cut off"]
    newest = Checkpoints(run.checkpoints).at(5)
    (newest / "weights.safetensors").write((newest / "weights.safetensors").read()[:1000])
    (Checkpoints(run.checkpoints).at(6) / "model.json").write(b"{}")  # as a kill leaves it
    assert run_on_ranks(1, (run, None)).count("is passed over") == 2
    assert run.result_file.read_json()["resumed_from_step"] == 4
    assert_close(vars(last(run)), vars(last(runs["clock"])), atol=0, rtol=0)
    assert history(run, "loss") == history(runs["clock"], "loss")


def test_an_unfinished_run_is_evaluated_and_registered(runs):
    run = runs["unfinished"]
    workdir = f"workdir={with_database(run.job.workdir)}"
    best = Checkpoints(run.checkpoints).newest(print)
    report = hot_json("evaluate", run.folder, workdir)
    assert report["metrics"]["valid_mae"] == pytest.approx(best.best_value, abs=1e-5)
    report = hot_json("models", "register", Checkpoints(run.checkpoints).at(7), workdir)
    assert open_model(report["model_uri"], run.job).origin["step"] == 7
    assert open_client(run.job, create=False).get_run(report["run_id"]).info.status == "RUNNING"
