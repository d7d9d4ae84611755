import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import pipeline
from pipeline.config.load import load_job
from pipeline.inference.evaluation import evaluate
from pipeline.runs.stored_model import StoredModel
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from tests.support import QUIET, ROOT, run_of, with_database
from tests.support.graph_tables import communities, graph_run, write_tables
from tests.support.hypergraphs import clustered, hypergraph_run, write_lines
from tests.support.plain import trained
from tests.support.servers import ACTIVATED
from tests.support.sets import delaunay_run


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path / "examples")
    monkeypatch.setattr(sys, "path", sys.path[:])


def example_run(name, *overrides):
    return run_of(load_job(f"{name}.yaml", [*overrides]))


def edit(old, new, file="trail_slope.py"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def readme(tmp_path_factory):
    """The folder in which the README's commands have run."""
    folder = tmp_path_factory.mktemp("readme")
    shutil.copytree(ROOT / "examples", folder / "examples")
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "examples/README.md").read_text(), re.S)
    with_database(folder / "hot-work")
    options = {"env": os.environ | ACTIVATED, "capture_output": True, "text": True}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, **options)
    assert done.returncode == 0, done.stderr
    return folder


def trained_by(readme, name):
    run = example_run(name, f"workdir={readme}/hot-work")
    return run, StoredModel.read(run.model, run.job.code)


@pytest.mark.cluster
def test_the_residual_encoder_learns_and_predicts(readme):
    run, model = trained_by(readme, "residual_encoder")

    metrics = evaluate([model], None, "valid", run.job, QUIET)["metrics"]
    assert metrics["valid_mae"] < 0.75 * metrics["valid_trivial_mae"]
    found = pipeline.predict(str(run.model), pd.read_csv("molecules.csv"), trust_code=True)
    hexane, nitrobenzene = found["prediction"]
    assert hexane > nitrobenzene + 3  # Conjugation narrows the gap by several eV.


def test_the_residual_encoder_serves_the_other_tasks(tmp_path):
    own = ["model.kind=residual_encoder:ResidualEncoder", "model.layers=2", "train.steps=2"]
    tables = write_tables(tmp_path / "tables", communities())
    for run in [
        graph_run(tables, tmp_path, "data.targets=side", *own),
        hypergraph_run(write_lines(tmp_path / "lines.txt", clustered(40)), tmp_path, *own),
        delaunay_run(tmp_path, *own),
    ]:
        assert "ResidualEncoder" in str(trained(run).build())


@pytest.mark.cluster
def test_the_own_task_learns_and_predicts(readme):
    run, model = trained_by(readme, "trail_slope")

    rows = run.open_split("valid").tables[0]
    slopes = rows["slope"].to_numpy()
    mae = evaluate([model], None, "valid", run.job, QUIET)["metrics"]["valid_mae"]
    assert mae < 0.5 * abs(slopes - slopes.mean()).mean()
    trails = [" ".join(str(height) for (height,) in nodes) for nodes in rows["nodes"].to_pylist()]
    frame = pd.DataFrame({"heights": [*trails, "3", "1 x"]})
    found = pipeline.predict(str(run.model), frame, trust_code=True)
    assert abs(found["prediction"][:-2] - slopes).mean() == pytest.approx(mae, abs=1e-4)
    assert [*found["error"].notna()] == [False] * len(trails) + [True, True]


def test_an_empty_batch_of_the_own_task_moves_and_reaches_every_parameter():
    task, model = new_model(run := example_run("trail_slope", "data.options.trails=8"))
    batch = task.collate(run.open_split("train").tables[0][:0], model)

    task.loss(model(batch), batch).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    moved = batch.map_tensors(lambda tensor: tensor.to("meta"))
    devices = {t.device for t in (moved.slopes, moved.x.nodes, moved.x.structure.batch)}
    assert devices == {torch.device("meta")}


def test_a_method_that_was_left_out_is_named_when_it_is_needed():
    edit("def predictor", "def unused")
    model = trained(run := example_run("trail_slope", "data.options.trails=8", "train.steps=1"))
    other = example_run("trail_slope", "data.options.trails=9")

    with pytest.raises(UserError, match=r"to predict, the task MeanSlope must define predictor"):
        pipeline.load_model(str(run.model), trust_code=True)
    with pytest.raises(UserError, match="must define labelled_rows"):
        evaluate([model], "trails.csv", "valid", run.job, QUIET)
    with pytest.raises(UserError, match="must define adapt_rows"):
        evaluate([model], str(other.shards), "valid", run.job, QUIET)


@pytest.mark.parametrize("member", ["loss", "output_columns", "selection_metric"])
def test_a_member_that_training_needs_is_named(member):
    edit(f" {member}", " unused")
    with pytest.raises(UserError, match=f"MeanSlope must define {member}"):
        trained(example_run("trail_slope", "data.options.trails=8", "train.steps=1"))


@pytest.mark.cluster
def test_the_commands_of_the_readme(readme):
    hexane, nitrobenzene = pd.read_csv(readme / "gaps.csv")["prediction"]
    gentle, steep = pd.read_csv(readme / "slopes.csv")["prediction"]
    assert hexane > nitrobenzene and gentle < steep
