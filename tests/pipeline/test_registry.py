import json
import pickle
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from safetensors.torch import load_file

import pipeline
from pipeline.cli import app
from pipeline.config.job import Workspace
from pipeline.errors import RunError
from pipeline.inference.evaluation import evaluate
from pipeline.inference.predictor import Predictor
from pipeline.inference.references import open_model
from pipeline.runs.stored_model import StoredModel
from pipeline.tracking import registry
from pipeline.tracking.client import mlflow
from pipeline.tracking.tracker import open_run
from preprocess.common.errors import UserError
from tests.pipeline.test_inference import untrained
from tests.support import QUIET, small_run, with_database
from tests.support.hypergraphs import clustered, hypergraph_run, write_lines
from tests.support.molecule_tables import measurements, table_run, write_measurements
from tests.support.plain import trained

HYPEREDGES = [[f"patient{node}" for node in members] for members in clustered(60)]
CANDIDATES = [{"members": " ".join(members)} for members in HYPEREDGES[:3]]


def test_a_checkpoint_does_not_take_the_final_versions_place(pcqm, tmp_path):
    run = small_run(pcqm, with_database(tmp_path))
    checkpoint = untrained(run)
    checkpoint.write(run.model)
    run_id = open_run(run.job, checkpoint.origin)

    def register(model, **metrics):
        return registry.register(run.job, model, "m", run_id, metrics)

    assert register(checkpoint) == "models:/m/1"
    assert register(StoredModel.read(run.model), valid_mae=0.5) == "models:/m/1"
    changed = replace(checkpoint, weights={k: v + 1 for k, v in checkpoint.weights.items()})
    assert register(changed, valid_mae=0.25) == "models:/m/2"
    assert register(checkpoint) == "models:/m/1"
    metrics = [version["metrics"] for version in registry.list_versions(run.job)]
    assert metrics == [{"valid_mae": 0.5}, {"valid_mae": 0.25}]


def test_promotion_refuses_a_version_that_is_worse_on_the_same_data(tmp_path, capsys):
    table, workdir = write_measurements(tmp_path / "mine.csv"), f"workdir={with_database(tmp_path)}"
    measurements()[:90].to_csv(tmp_path / "half.csv")
    measurements().assign(smiles=lambda rows: "CCCCCCC" + rows["smiles"]).to_csv(
        tmp_path / "new.csv"
    )

    def add(data, *settings):
        model = trained(run := table_run(data, tmp_path, "data.targets=logD", *settings))
        registry.register(run.job, model, "m", open_run(run.job, model.origin), {})

    def models(*arguments):
        app(["models", *arguments, workdir], standalone_mode=False)
        return capsys.readouterr().out

    add(table, "train.steps=1")
    add(table, "train.steps=80")
    add(tmp_path / "half.csv", "train.steps=1", "model.init=models:/m/1")
    add(table, "train.steps=1", "data.targets=halogen")
    models("promote", "m/1", "--if-better")
    assert "relative_error" in models("promote", "m/2", "--if-better")
    for arguments, error, message in [
        (["m/1"], RunError, "models:/m/1 is worse than models:/m/2"),
        (["m/3"], UserError, "different data"),
        (["m/3", "--data", str(table)], UserError, "scored on different rows"),
        (["m/3", "--data", str(tmp_path / "new.csv")], RunError, "is worse"),
        (["m/4"], UserError, "different things"),
    ]:
        with pytest.raises(error, match=message):
            models("promote", *arguments, "--if-better")
    assert "models:/m/2" in models("show", "m@champion")
    (line,) = (line for line in models("list").splitlines() if line.startswith("models:/m/3"))
    assert "data half.csv" in line and "parent models:/m/1" in line


def test_mlflow_gets_no_hyperedge_and_no_name_of_a_node(tmp_path):
    settings = {"workdir": str(with_database(tmp_path)), "train.steps": 2, "model.width": 16}
    result = pipeline.run("hypergraph", settings | {"folds": 2}, data=HYPEREDGES)
    files = [file for file in (tmp_path / "mlartifacts").rglob("*") if file.is_file()]
    stored = [file for file in files if file.suffix != ".py"] + [*tmp_path.glob("mlflow.db*")]
    assert [file for file in stored if b"patient" in file.read_bytes()] == []
    weights = [load_file(file) for file in files if file.suffix == ".safetensors"]
    assert len(weights) == 2
    assert all(t.is_floating_point() and "stored" not in k for w in weights for k, t in w.items())
    assert "patient" in pd.read_csv(result.report["held_out"])["members"][0]

    shutil.rmtree(tmp_path / "objects")
    expected = result.model(CANDIDATES)["prediction"]
    registry.pull(Workspace(workdir=str(tmp_path)), result.model_uri, tmp_path / "pulled")
    served = mlflow.pyfunc.load_model(str(tmp_path / "pulled")).predict(pd.DataFrame(CANDIDATES))
    assert expected.notna().all() and [*served["prediction"]] == [*expected]


@pytest.fixture
def registered(tmp_path):
    """A hyperedge model's run, its answers, and a pulled copy of its registered version."""
    file = write_lines(tmp_path / "data", HYPEREDGES)
    model = trained(run := hypergraph_run(file, with_database(tmp_path / "work"), "train.steps=1"))
    # The run's folder tells where its storage is.
    command = ["models", "register", str(run.folder), f"workdir={with_database(tmp_path)}"]
    app(command, standalone_mode=False)
    registry.pull(Workspace(workdir=str(tmp_path)), "hypergraph", tmp_path / "pulled")
    return run, Predictor(model).predict_rows(CANDIDATES), str(tmp_path / "pulled")


def test_a_model_finds_moved_shards_or_says_what_is_wrong(registered, tmp_path, monkeypatch):
    (run, expected, pulled), elsewhere = registered, Workspace(workdir=str(tmp_path))

    def assert_works(workspace):
        model = open_model(pulled, workspace)
        assert Predictor(model).predict_rows(CANDIDATES) == expected
        assert evaluate([model], None, "test", workspace, QUIET)["rows"] == {"test": 12}
        return model

    def assert_refused(cause):
        with pytest.raises(UserError, match=cause):
            open_model(pulled, elsewhere)

    for_ray = pickle.dumps(Predictor(assert_works(elsewhere)))
    moved = shutil.move(run.storage.path + "/shards", tmp_path / "new/shards")
    assert pickle.loads(for_ray).predict_rows(CANDIDATES) == expected
    assert_refused(f"(?s){run.shards} holds no shards.*HOT_SHARDS.*include_data=true")
    assert_works(Workspace(storage=str(tmp_path / "new")))
    for given in (moved, folder := moved / run.manifest.fingerprint):
        monkeypatch.setenv("HOT_SHARDS", str(given))
        assert_works(elsewhere)

    (folder / "nodes-00000.arrow").write_bytes(b"")
    assert_refused("nodes-00000.arrow is missing or damaged")
    (folder / "manifest.json").write_text(
        json.dumps(run.manifest.model_dump() | {"fingerprint": "other"})
    )
    assert_refused("holds other shards, with the fingerprint other")
    monkeypatch.setenv("HOT_SHARDS", "unknown://shards")
    assert_refused("unknown://shards cannot be read")


def test_a_version_that_includes_its_data_needs_no_shards(registered, tmp_path):
    (run, expected, pulled), workspace = registered, Workspace(workdir=str(tmp_path))

    def models(*arguments):
        app(["models", *arguments, f"workdir={tmp_path}"], standalone_mode=False)

    models("register", pulled)
    models("register", pulled, "mlflow.include_data=true")
    assert len(registry.list_versions(workspace)) == 2
    run.shards.delete()
    model = open_model("models:/hypergraph/2", workspace)
    assert Predictor(model).predict_rows(CANDIDATES) == expected
    with pytest.raises(UserError, match="include_data=true"):  # Nothing is registered in vain.
        models("register", "models:/hypergraph/2")
