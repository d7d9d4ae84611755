"""Predictions for a chemist's table: formats, inputs, warnings, vectors and ensembles."""

import io
import json
import subprocess
import sys

import hypothesis
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rdkit import Chem

import pipeline
from pipeline.console import Console
from pipeline.inference import file_prediction
from pipeline.inference.evaluation import evaluate
from pipeline.inference.predictor import Predictor
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from tests.support import QUIET, hot, small_run
from tests.support.molecule_tables import STEREOISOMERS, measurements, table_run, write_measurements
from tests.support.plain import trained

TYPED = ["007", "=1+1", "1.10", "-0", "12345678901234567890", " a, b ", "2.5", "+1+1"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    table = write_measurements(tmp_path_factory.mktemp("data") / "mine.csv")
    settings = ["data.targets=[logD]", "data.inputs=[kelvin]", "train.steps=30"]
    return [table_run(table, table.parent, *settings, f"seed={seed}") for seed in range(2)]


@pytest.fixture(scope="module")
def models(runs):
    return [*map(trained, runs)]


def predict(predictor, file, said=None):
    output = file.parent / "out.csv"
    file_prediction.predict(predictor, file, output, Console(said or io.StringIO()))
    return pd.read_csv(output, dtype={"id": str})


def test_rows_get_an_interval_a_warning_or_an_error(models, tmp_path):
    lines = ["SMILES;Kelvin", "CCO;280,5", "CCO;320,5", "C[Se]Br;400.5", "CCO;", "CCO;warm", "C1;1"]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    found = predict(Predictor(models[0]), tmp_path / "in.csv")
    assert [*found][2:] == ["prediction", "lower", "upper", "warning", "error"]
    good = found[:3]
    assert good["prediction"].nunique() == 3 and good["error"].isna().all()
    assert ((good["lower"] < good["prediction"]) & (good["prediction"] < good["upper"])).all()
    assert found["warning"].dropna().to_dict() == {
        2: "training never saw Se, Br, kelvin outside 280.5 to 320.5"
    }
    for cause, error in zip(["blank", "'warm'", "ring"], found["error"][3:], strict=True):
        assert cause in error
    assert found["prediction"][3:].isna().all()


@pytest.mark.parametrize("name", ["out.xlsx", "out.parquet", "out.tsv", "out.csv.xz"])
def test_cells_come_back_as_typed_in_every_format(models, tmp_path, name):
    table = pd.DataFrame({"=id": TYPED * 200, "smiles": "CCO", "kelvin": 300})
    table.to_csv(tmp_path / "in.csv", index=False)
    said, output = io.StringIO(), tmp_path / name
    file_prediction.predict(Predictor(models[0]), tmp_path / "in.csv", output, Console(said))
    if name == "out.xlsx":
        header, *cells = next(openpyxl.load_workbook(output).active.columns)
        assert {cell.data_type for cell in [header, *cells]} == {"s", "n"}
        typed = [str(cell.value) for cell in cells]
    elif name == "out.parquet":
        typed = [*pd.read_parquet(output)["=id"]]
    else:
        typed = [*pd.read_csv(output, sep="\t" if "tsv" in name else ",", dtype=str)["=id"]]
        assert "formula" in said.getvalue()
    assert typed == TYPED * 200


def test_a_carriage_return_stays_in_its_cell(models, tmp_path):
    (tmp_path / "in.csv").write_bytes(b'id,smiles,kelvin\n"a\rb",CCO,300\n')
    assert [*predict(Predictor(models[0]), tmp_path / "in.csv")["id"]] == ["a\rb"]


def test_a_workbooks_cells_are_read_as_shown(models, tmp_path):
    book = openpyxl.Workbook()
    for row in [["id", "smiles", "kelvin"], [7, "CCO", 300], ["008", "CCN", 300.5]]:
        book.active.append(row)
    book.active["A2"].number_format = book.active["A9"].number_format = "000"
    book.save(tmp_path / "in.xlsx")
    assert [*predict(Predictor(models[0]), tmp_path / "in.xlsx")["id"]] == ["007", "008"]


def test_a_folder_says_where_each_row_is_from(models, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.csv").write_text("id,smiles,kelvin\n01,CCO,300\n")
    (folder / "b.smi").write_text("SMILES kelvin note\nOCC 300 from the shelf\n")
    found = predict(Predictor(models[0]), folder)
    assert [*found["file"]] == ["a.csv", "b.smi"] and found["note"][1] == "from the shelf"
    assert found["prediction"][0] == pytest.approx(found["prediction"][1], abs=1e-4)


def test_the_commands_read_the_encoding_and_separator_that_they_are_given(runs, tmp_path):
    table = pd.read_csv(write_measurements(tmp_path / "plain.csv")).assign(note="é")
    table.to_csv(file := tmp_path / "in.txt", sep=":", index=False, encoding="utf-16")
    options = ["--encoding", "utf-16", "--separator", ":"]
    found = pd.read_csv(io.StringIO(hot("predict", runs[0].model, file, *options).stdout))
    assert found["prediction"].notna().sum() == len(table) and {*found["note"]} == {"é"}
    done = hot("evaluate", runs[0].model, file, *options, "--split", "train", "--json")
    report = json.loads(done.stdout)
    assert report["rows"]["train"] + report["rejected"] == len(table)


def test_embeddings_need_only_the_molecules(models, tmp_path):
    (tmp_path / "in.smi").write_text("CCO ethyl alcohol\nC1 broken\nOCC\nCCN\n")
    found = predict(Predictor(models[0], embeddings=True), tmp_path / "in.smi")
    vectors = found.filter(like="embedding_").to_numpy()
    assert vectors.shape == (4, 16) and np.isnan(vectors[1]).all() and "ring" in found["error"][1]
    np.testing.assert_allclose(vectors[0], vectors[2], atol=1e-5)
    assert found["name"][0] == "ethyl alcohol" and not np.allclose(vectors[0], vectors[3])


def test_an_ensemble_gives_the_mean_and_the_spread(models, runs, tmp_path):
    (tmp_path / "in.csv").write_text("mol,kelvin\nCCO,300\nCI,290\nC1,300\n")
    folders = [run.model for run in runs]
    output = hot("predict", *folders, tmp_path / "in.csv", "--smiles", "mol").stdout
    found = pd.read_csv(io.StringIO(output))
    each = [predict(Predictor(model, smiles="mol"), tmp_path / "in.csv") for model in models]
    for column in ("prediction", "lower", "upper"):
        np.testing.assert_allclose(found[column], (each[0][column] + each[1][column]) / 2, 1e-5)
    spread = np.std([one["prediction"] for one in each], 0, ddof=1)
    np.testing.assert_allclose(found["spread"], spread, atol=1e-5)
    assert found[["warning", "error"]].equals(each[0][["warning", "error"]])


def test_an_ensemble_is_evaluated_as_it_predicts(models, runs, tmp_path):
    found = predict(Predictor(*models), write_measurements(tmp_path / "in.csv"))
    report = evaluate(models, str(tmp_path / "in.csv"), "train", runs[0].job, QUIET)
    expected = {
        "train_mae": (found["prediction"] - found["logD"]).abs().mean(),
        "train_coverage": found["logD"].between(found["lower"], found["upper"]).mean(),
    }
    assert {name: report["metrics"][name] for name in expected} == pytest.approx(expected, 1e-4)


def test_models_of_other_targets_form_no_ensemble(models, runs, tmp_path):
    other = table_run(runs[0].job.data.path, tmp_path, "data.targets=halogen", "train.steps=1")
    with pytest.raises(UserError, match="same targets and inputs"):
        Predictor(models[0], trained(other))


def test_the_python_call_takes_a_frame_or_a_list(models, runs, tmp_path):
    frame = measurements()[5:8]
    found = pipeline.predict(str(runs[0].model), frame)
    assert found[[*frame]].equals(frame) and found["prediction"].notna().all()
    with pytest.raises(UserError, match="no columns named 'kelvin'"):
        pipeline.predict(str(runs[0].model), ["CCO"])

    trained(run := table_run(runs[0].job.data.path, tmp_path, "data.targets=logD", "train.steps=1"))
    script = (
        "import sys, pipeline; model = pipeline.load_model(sys.argv[1]);"
        "assert [len(model(rows)) for rows in ('C', ['C', 'N'], [])] == [1, 2, 0];"
        "assert not {'ray', 'deepspeed', 'mlflow'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script, str(run.model)], check=True)


def respelt(smiles, seed):
    """In a random order of atoms and fragments, perhaps in a Kekulé form or with hydrogens."""
    random, molecule = np.random.RandomState(seed), Chem.MolFromSmiles(smiles)
    molecule = Chem.AddHs(molecule) if random.rand() < 0.5 else molecule
    molecule = Chem.RenumberAtoms(molecule, random.permutation(molecule.GetNumAtoms()).tolist())
    return Chem.MolToSmiles(molecule, canonical=False, kekuleSmiles=bool(random.rand() < 0.5))


@pytest.fixture(scope="module")
def predict_each(runs, pcqm, tmp_path_factory):
    """For a new model, and one that starts from a parent with OGB's features."""
    work = tmp_path_factory.mktemp("parent")
    trained(parent := small_run(pcqm, work, "train.steps=1"))
    assert not parent.job.data.featuriser.canonical
    columns = ["data.targets=[logD]", "data.inputs=[kelvin]"]
    child = table_run(runs[0].job.data.path, work, *columns, f"model.init={parent.model}")
    predictors = [task.predictor(model.eval()) for task, model in map(new_model, [runs[0], child])]

    def predict_each(smiles):
        cells = {"smiles": smiles, "kelvin": ["300.5"] * len(smiles)}
        return np.array([each.predict(cells)["prediction"] for each in predictors])

    return predict_each


@hypothesis.settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_every_spelling_gets_one_answer(predict_each, seed):
    molecules = [smiles for isomers in STEREOISOMERS for smiles in isomers]
    spellings = [respelt(smiles, seed) for smiles in molecules]
    np.testing.assert_array_equal(predict_each(spellings), predict_each(molecules))


@pytest.mark.parametrize("isomers", STEREOISOMERS)
def test_stereoisomers_get_different_answers(predict_each, isomers):
    assert np.diff(np.sort(predict_each(isomers))).min() > 1e-6
