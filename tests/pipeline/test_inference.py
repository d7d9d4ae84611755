import csv
import io

import numpy as np
import pytest

from pipeline.config.job import Workspace
from pipeline.inference import evaluation, file_prediction
from pipeline.inference.file_prediction import CHUNK_ROWS
from pipeline.inference.predictor import Predictor
from pipeline.inference.references import open_model
from pipeline.runs.stored_model import StoredModel
from pipeline.tasks.molecules.reports import OFFICIAL_TEST_ROWS, write_submission
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from tests.support import QUIET, hot, small_run
from tests.support.graph_tables import communities, graph_run, write_tables
from tests.support.hypergraphs import clustered, hypergraph_run, write_lines
from tests.support.plain import loader_of
from tests.support.tolerance import within_rounding


def untrained(run):
    task, model = new_model(run)
    return StoredModel(run.job.task, task, model.state_dict(), run.origin(0))


@pytest.fixture(scope="module")
def run(pcqm, tmp_path_factory):
    return small_run(pcqm, tmp_path_factory.mktemp("work"))


@pytest.fixture
def predict(run, tmp_path):
    def predict(*lines, model=None):
        (tmp_path / "in.csv").write_text("".join(f"{line}\n" for line in lines))
        file_prediction.predict(
            Predictor(model or untrained(run)), tmp_path / "in.csv", tmp_path / "out.csv", QUIET
        )
        return list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))

    return predict


def evaluate(run, model, data=None, split="valid"):
    places = Workspace(workdir=run.job.workdir)
    return evaluation.evaluate([model], data and str(data), split, places, QUIET)


def test_bad_rows_keep_their_place_and_get_an_error(predict):
    rows = predict("smiles", "CCO", "C1CC", "", "CCN")
    assert [row["smiles"] for row in rows] == ["CCO", "C1CC", "", "CCN"]
    assert [bool(row["prediction"]) for row in rows] == [True, False, False, True]
    assert [bool(row["error"]) for row in rows] == [False, True, True, False]


def test_the_command_fails_if_every_row_does_and_names_the_commonest_cause(run, tmp_path):
    untrained(run).write(Location.of(model := tmp_path / "model"))
    (file := tmp_path / "in.csv").write_text("smiles,homolumogap\n,1\nC1CC,1\nCC2C,1\n")
    done = hot("predict", model, file, "-o", tmp_path / "out.csv", status=2)
    assert "The commonest cause, in 2 of 3: not a SMILES" in done.stderr and "ring" in done.stderr
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 4
    with pytest.raises(UserError, match="commonest cause, in 2 of 3"):
        file_prediction.predict(
            Predictor(untrained(run), embeddings=True), file, io.BytesIO(), QUIET
        )
    with pytest.raises(UserError, match="commonest cause, in 2 of 3"):
        evaluate(run, untrained(run), file)


def test_graphs_and_hyperedges_fail_too_if_every_row_does(tmp_path):
    tables = communities(10)
    graphs = graph_run(write_tables(tmp_path / "own", tables), tmp_path, "data.targets=size")
    bad = write_tables(tmp_path / "bad", tables | {"nodes": tables["nodes"].assign(hint="high")})
    hyperedges = hypergraph_run(write_lines(tmp_path / "own.txt", clustered(60)), tmp_path)
    (unknown := tmp_path / "new.csv").write_text("members\nann bo\ncy di\n")
    for run, path, cause in [(graphs, bad, "10 of 10: .*hint"), (hyperedges, unknown, "2 of 2")]:
        with pytest.raises(UserError, match=f"no row of .* could be predicted.* in {cause}"):
            file_prediction.predict(Predictor(untrained(run)), path, io.BytesIO(), QUIET)


def test_other_columns_come_back_as_typed(predict):
    (row,) = predict("id,SMILES,note", "", '007,CCO," a, ""b"" "')
    assert list(row.items())[:3] == [("id", "007"), ("SMILES", "CCO"), ("note", ' a, "b" ')]


@pytest.mark.parametrize("count", [0, 1, CHUNK_ROWS + 1])
def test_as_many_rows_out_as_in(predict, count):
    rows = predict("smiles", *["CCCCCCO"] * count)
    assert len(rows) == count and all(row["prediction"] for row in rows)


def test_odd_molecules_are_predicted_and_invalid_ones_are_not(predict):
    odd = ["S[As@TB1](F)(Cl)(Br)N", "Cc1cccc(F)c1-c1c(C)cccc1Cl |wU:7.6|", "*CC", "[2H]O[2H]", "C"]
    rows = predict("smiles", *odd, "C(C)(C)(C)(C)C", "C" * 200_000)
    assert np.isfinite([float(row["prediction"]) for row in rows[:-2]]).all()
    assert "valence" in rows[-2]["error"] and "limit" in rows[-1]["error"]
    assert "ring" in predict("smiles", "C1", "C")[0]["error"]


def test_spelling_and_company_change_nothing(predict):
    (alone,) = predict("smiles", "CCO")
    large, *beside = (
        float(row["prediction"]) for row in predict("smiles", "C" * 300, "CCO", "OCC")
    )
    assert beside == within_rounding([float(alone["prediction"])] * 2)
    assert np.isfinite(large)


def test_a_failed_prediction_leaves_no_half_file(predict, tmp_path):
    with pytest.raises(UserError, match="2 cells"):
        predict("smiles", *["C"] * CHUNK_ROWS, "C,N")
    with pytest.raises(UserError, match="already has a column 'error'"):
        predict("smiles,error", "C,")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_a_model_uses_its_own_featuriser_on_any_input(run, pcqm, tmp_path, predict):
    own = small_run(pcqm, tmp_path, "data.featuriser.hydrogens=true")
    untrained(own).write(Location.of(tmp_path / "model"))
    model = open_model(str(tmp_path / "model"), Workspace())
    expected = evaluate(own, model)["metrics"]["valid_mae"]
    assert expected != evaluate(run, untrained(run))["metrics"]["valid_mae"]

    valid = loader_of(own, "valid").split.tables[0].to_pydict()
    lines = [f"{s},{gap}" for s, (gap,) in zip(valid["smiles"], valid["targets"], strict=True)]
    rows = predict("smiles,homolumogap", *lines, model=model)
    errors = [abs(float(row["prediction"]) - float(row["homolumogap"])) for row in rows]
    assert np.mean(errors) == within_rounding(expected)
    for data in (pcqm, run.shards, tmp_path / "in.csv"):
        assert evaluate(run, model, data)["metrics"]["valid_mae"] == within_rounding(expected)


def test_a_split_without_labels_is_not_evaluated(run):
    with pytest.raises(UserError, match=r"'test-dev' .* has no labels"):
        evaluate(run, untrained(run), split="test-dev")


def test_damaged_weights_are_refused(run, tmp_path):
    untrained(run).write(Location.of(tmp_path))
    (tmp_path / "weights.safetensors").write_bytes(b"cut off")
    with pytest.raises(UserError, match="damaged"):
        open_model(str(tmp_path), Workspace())


def test_a_model_with_an_unknown_setting_is_refused(run, tmp_path):
    stored = untrained(run)
    stored.task.spec["architecture"]["gears"] = 3
    stored.write(Location.of(tmp_path))
    with pytest.raises(UserError, match="does not describe a model"):
        open_model(str(tmp_path), Workspace())


@pytest.mark.parametrize(("split", "count"), OFFICIAL_TEST_ROWS.items())
def test_ogb_writes_the_submission(tmp_path, split, count):
    predictions = np.arange(count, dtype=np.float32)[:, None]
    assert (
        "No OGB submission" in write_submission(split, {"prediction": predictions[1:]}, tmp_path)[0]
    )
    assert write_submission(split, {"prediction": predictions}, tmp_path) == []
    (file,) = tmp_path.glob("y_pred_pcqm4m*.npz")
    np.testing.assert_array_equal(np.load(file)["y_pred"], predictions[:, 0])
