"""Nodes, servers and whole clusters that go away."""

import subprocess
import time

import pytest
from torch.testing import assert_close

from pipeline.training.checkpoints import Checkpoints
from tests.cluster.jobs import following, last_weights, newest_step, paused, registry
from tests.pipeline.plain import train_plainly
from tests.pipeline.ranks import run_on_ranks
from tests.support import assert_one_whole_run, small_run

pytestmark = pytest.mark.cluster
STEPS = 150
EVERY_STEP = range(1, STEPS + 1)
SETTINGS = [
    f"train.steps={STEPS}",
    "train.log_every=1",
    "train.checkpoint_every=10",
    "train.validate_every=50",
]
DROPOUT = [*SETTINGS, "model.dropout=0.1"]
# At a high rate, differences of rounding grow until they hide whether the batches were the same.
GENTLE = [*SETTINGS, "train.rate=1e-4"]


@pytest.fixture(scope="module")
def unbroken(pcqm, tmp_path_factory):
    run = small_run(pcqm, tmp_path_factory.mktemp("unbroken"), *DROPOUT)
    run_on_ranks(2, (run, None))
    return Checkpoints(run.checkpoints).read(STEPS).weights


@pytest.fixture(scope="module")
def plain(pcqm, tmp_path_factory):
    return train_plainly(small_run(pcqm, tmp_path_factory.mktemp("plain"), *GENTLE))[2]


def assert_same_batches(lab, name, report, plain):
    losses = assert_one_whole_run(registry(lab), name, report, EVERY_STEP)
    assert losses == pytest.approx({s: m["loss"] for s, m in plain.records.items()}, abs=1e-3)
    assert_close(last_weights(lab, name), plain.checkpoints[STEPS].weights, atol=5e-4, rtol=0)


@pytest.mark.parametrize("stage", range(4))
def test_a_node_is_lost_and_another_comes(lab, plain, stage):
    name, nodes = f"elastic{stage}", [lab.add_node(), lab.add_node()]
    with following(lab, name, *GENTLE, "train.workers=1-2", f"train.zero_stage={stage}") as job:
        job.until_new_checkpoint()
        nodes.pop(stage % 2).kill()
        job.until_said("Resuming from")
        with paused(nodes):
            assert "Starting 1 CPU worker" in job.log
            lab.add_node()
            job.until_said("room for 1 more")
        report = job.report()
    assert job.log.count("Starting 2 CPU worker") == 2
    assert_same_batches(lab, name, report, plain)


def test_a_notice_of_preemption_gives_a_checkpoint(lab, plain):
    leaving, _ = nodes = [lab.add_node(), lab.add_node()]
    rarely = ["train.checkpoint_every=1000", "train.max_restarts=0"]
    with following(lab, "notice", *GENTLE, *rarely, "train.workers=1-2") as job:
        job.until_said("Training:")
        with paused(nodes):
            (raylet,) = leaving.processes("raylet/raylet ")
            (node_id,) = [word for word in raylet.cmdline() if word.startswith("--node_id=")]
            drain = ["ray", "drain-node", f"--address={lab.head.address}:6379"]
            why = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
            subprocess.run([*leaving.enter(), *drain, node_id.replace("_", "-"), *why], check=True)
            job.until_said("about to be pre-empted")
        report = job.report()
    assert report["resumed_from_step"] > 0 and "Starting 1 CPU worker" in job.log
    assert_same_batches(lab, "notice", report, plain)


def test_s3_and_mlflow_are_away_for_a_minute(lab, unbroken):
    lab.add_node(), lab.add_node()
    with following(lab, "outage", *DROPOUT, "train.max_restarts=0") as job:
        job.until_new_checkpoint()
        with lab.servers_away():
            time.sleep(60)
        assert newest_step(lab, "outage") < STEPS
        report = job.report()
    assert_one_whole_run(registry(lab), "outage", report, EVERY_STEP)
    assert_close(last_weights(lab, "outage"), unbroken, atol=0, rtol=0)


def test_a_new_cluster_resumes_what_a_deleted_one_began(lab, unbroken):
    lab.add_node(), lab.add_node()
    with following(lab, "deleted", *DROPOUT) as job:
        job.until_new_checkpoint()
        lab.delete_cluster()
    reached = newest_step(lab, "deleted")
    lab.start_head()
    lab.add_node(), lab.add_node()
    with following(lab, "deleted", *DROPOUT) as job:
        report = job.report()
    assert 0 < report["resumed_from_step"] == reached < STEPS
    assert_one_whole_run(registry(lab), "deleted", report, EVERY_STEP)
    assert_close(last_weights(lab, "deleted"), unbroken, atol=0, rtol=0)
