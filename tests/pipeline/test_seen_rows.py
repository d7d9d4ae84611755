"""No row that a model was trained on, or that chose its weights, is scored as a test row."""

import io
import shutil
import sys

import pandas as pd
import pytest
import torch

from pipeline.config.job import Workspace
from pipeline.config.load import load_job
from pipeline.console import Console
from pipeline.inference.evaluation import evaluate
from pipeline.runs.checkpoints import Progress
from pipeline.runs.stored_model import StoredModel
from pipeline.training import worker
from preprocess.common.errors import UserError
from tests.support import QUIET, ROOT, run_of
from tests.support.graph_tables import TARGETS, communities, graph_run, one_graph, write_tables
from tests.support.hypergraphs import clustered, hypergraph_run, write_lines
from tests.support.molecule_tables import measurements, table_run, write_measurements
from tests.support.plain import loader_of
from tests.support.sets import delaunay_run, jets_run, made_up_jets, write_jets
from tests.support.tolerance import within_rounding

SEEN = "has rows that the model was trained on or chosen by"


def untrained(run):
    task, model = worker.new_model(run)
    return StoredModel(run.job.task, task, model.state_dict(), run.origin(0), run.job.code)


def report(run, data=None, split="test", models=None, console=QUIET):
    return evaluate(models or [untrained(run)], data and str(data), split, run.job, console)


def assert_only_the_test_rows_are_scored(run, data):
    found, own = report(run, data), report(run)
    assert found["rows"] == own["rows"] and found["metrics"] == within_rounding(own["metrics"])


def rows_of(run, split):
    return [row for table in run.open_split(split).tables for row in table.to_pylist()]


@pytest.fixture(scope="module")
def molecules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("molecules")
    return table_run(write_measurements(folder / "in.csv"), folder, "data.targets=logD")


def test_jets_are_recognised_in_their_file_in_a_reordered_part_and_in_other_shards(tmp_path):
    jets = made_up_jets(70)
    run = jets_run(file := write_jets(tmp_path / "jets.root", jets), tmp_path)
    assert_only_the_test_rows_are_scored(run, file)
    assert report(run, file, "train")["rows"] == {"train": 70}
    assert report(run, file, "valid")["seen"] == run.manifest.rows["train"]

    held_out = {row["row"] for row in rows_of(run, "test")}
    numbers = [number for number in range(69, 20, -1) if number % 7]
    part = [{k: v[::-1] if isinstance(v, list) else v for k, v in jets[n].items()} for n in numbers]
    named = write_jets(tmp_path / "named/test.root", part + made_up_jets(7, seed=1)[1:])
    assert report(run, named)["rows"] == {"test": len(held_out & {*numbers}) + 6}

    other = jets_run(file, tmp_path, "data.seed=2")
    in_both = held_out & {row["row"] for row in rows_of(other, "test")}
    assert report(run, other.shards)["rows"] == {"test": len(in_both)}
    assert "seen" not in report(run, write_jets(tmp_path / "new.root", made_up_jets(70, seed=1)))


def test_points_are_recognised_in_other_units(tmp_path):
    run = delaunay_run(tmp_path)
    sets = [row["nodes"] for split in ("train", "valid", "test") for row in rows_of(run, split)]
    rows = [(n, 50 + 3 * x, 3 * y) for n, points in enumerate(sets) for x, y in points[::-1]]
    pd.DataFrame(rows, columns=["set_id", "x", "y"]).to_csv(file := tmp_path / "in.csv")
    assert_only_the_test_rows_are_scored(run, file)


def test_molecules_are_recognised_in_any_form_and_under_any_label(molecules, tmp_path):
    assert_only_the_test_rows_are_scored(molecules, molecules.job.data.path)
    table = measurements()[::-1].assign(logD=1.5, split="test")
    table.assign(smiles="Cl." + table["smiles"]).to_csv(file := tmp_path / "salts.csv")
    found = report(molecules, file, console=Console(said := io.StringIO()))
    assert found["rows"] == {"test": molecules.manifest.rows["test"]}
    assert f"{found['seen']} row(s) that training saw are left out" in said.getvalue()

    chose = pd.DataFrame({"smiles": [row["smiles"] for row in rows_of(molecules, "valid")]})
    chose.assign(logD=1.5).to_csv(file)
    with pytest.raises(UserError, match=SEEN):
        report(molecules, file)
    assert report(molecules, file, "valid")["rows"] == {"valid": len(chose)}


def test_a_repeat_that_the_run_rejected_is_left_out_of_the_files_own_split(tmp_path):
    table = measurements().iloc[:40].assign(split=["train"] * 25 + ["valid"] * 5 + ["test"] * 10)
    salts = table.iloc[3:5].assign(smiles=lambda rows: rows["smiles"] + ".Cl")
    extra = pd.concat([table.iloc[:3], salts]).assign(split="test")
    pd.concat([table, extra]).to_csv(file := tmp_path / "in.csv", index=False)
    run = table_run(file, tmp_path, "data.targets=logD")
    assert run.manifest.rows["test"] == 12  # The file's split keeps the salts.
    assert_only_the_test_rows_are_scored(run, file)

    jets, folder = made_up_jets(60), tmp_path / "jets"
    folder.mkdir()
    write_jets(folder / "train.root", jets[:40])
    write_jets(folder / "test.root", jets[30:])
    assert_only_the_test_rows_are_scored(jets_run(folder, tmp_path), folder)


def test_a_split_that_training_ignored_is_not_trusted(tmp_path):
    measurements().assign(split=["train"] * 90 + ["test"] * 90).to_csv(file := tmp_path / "in.csv")
    run = table_run(file, tmp_path, "data.targets=logD", "data.split=random")
    unseen = sum(row["row"] > 91 for row in rows_of(run, "test"))
    assert report(run, file)["rows"] == {"test": unseen}


def test_without_shards_the_training_file_is_refused_and_any_other_is_remarked(molecules, tmp_path):
    models, elsewhere = [untrained(molecules)], Workspace(workdir=str(tmp_path))
    with pytest.raises(UserError, match="is the training data, and without the shards"):
        evaluate(models, molecules.job.data.path, "test", elsewhere, QUIET)
    (file := tmp_path / "new.csv").write_text("smiles,logD\nCCCCCCCCI,1\n")
    evaluate(models, str(file), "test", elsewhere, Console(said := io.StringIO()))
    assert "cannot be recognised" in said.getvalue()


def test_a_parents_rows_are_no_test_rows_of_a_fine_tuned_model(molecules):
    untrained(molecules).write(molecules.model)
    settings = [f"model.init={molecules.model}", "data.seed=1", "data.test_share=0.5"]
    place = molecules.job.data.path, molecules.job.workdir
    run = table_run(*place, "data.targets=logD", *settings)
    unseen = set.intersection(*({r["row"] for r in rows_of(x, "test")} for x in (run, molecules)))
    assert report(run)["rows"] == {"test": len(unseen)}

    untrained(run).write(run.checkpoints / "step-000000001")
    loaders = {split: loader_of(run, split) for split in ("valid", "test")}
    worker._finish(run, loaders, Progress(1), Progress(), torch.device("cpu"))
    assert {*pd.read_csv((run.artifacts / "test.csv").path)["row"]} == unseen
    assert "the parent model was trained" in "".join(run.result_file.read_json()["remarks"])
    assert "seen" not in report(table_run(*place, "data.targets=kelvin", *settings))


@pytest.mark.parametrize("level", TARGETS)
def test_graphs_are_recognised_when_reordered_renamed_or_edited(level, tmp_path):
    tables = communities(20)
    folder = write_tables(tmp_path / "own", tables)
    run = graph_run(folder, tmp_path, f"data.targets={TARGETS[level]}")
    assert_only_the_test_rows_are_scored(run, folder)
    expected = report(run)["rows"]

    renamed = {
        name: table[::-1].replace({r"^g(\d)": r"h\1", r"\bn(\d)": r"m\1"}, regex=True)
        for name, table in tables.items()
    }
    assert report(run, write_tables(tmp_path / "renamed", renamed))["rows"] == expected
    edited = tables | {"nodes": tables["nodes"].assign(hint=0.5)}
    assert report(run, write_tables(tmp_path / "edited", edited))["rows"] == expected
    assert "seen" not in report(run, write_tables(tmp_path / "new", communities(20, seed=1)))


def test_an_edited_copy_of_one_graph_is_recognised_by_a_model_and_by_an_ensemble(tmp_path):
    folder = write_tables(tmp_path / "own", tables := one_graph(90))
    runs = [graph_run(folder, tmp_path, "data.targets=side", f"data.seed={n}") for n in (0, 1)]
    tables |= {"edges": tables["edges"][5:], "nodes": tables["nodes"].assign(split="test")}
    edited = write_tables(tmp_path / "edited", tables)
    assert report(runs[0], edited)["rows"] == report(runs[0])["rows"]
    with pytest.raises(UserError, match="has rows that a member was trained on"):
        report(runs[0], edited, models=[*map(untrained, runs)])


def test_hyperedges_are_recognised_in_a_reordered_copy(tmp_path):
    hyperedges = [*{frozenset(members): members for members in clustered(120)}.values()]
    run = hypergraph_run(write_lines(tmp_path / "own.txt", hyperedges), tmp_path)
    copy = write_lines(tmp_path / "copy.txt", [members[::-1] for members in hyperedges[:0:-1]])
    found = report(run, copy)
    assert found["rows"]["test"] <= run.manifest.rows["test"]
    assert found["seen"] >= run.manifest.rows["train"] + run.manifest.rows["valid"] - 1


def test_the_rows_of_a_users_task_are_recognised_by_their_cells(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    run = run_of(load_job("trail_slope.yaml", []))
    model, rows = untrained(run), [run.open_split(split).tables[0] for split in ("train", "valid")]
    converted = [model.task.adapt_rows(table, run.manifest) for table in rows]
    model.task.labelled_rows = lambda *_: iter(converted)  # What a user's reader would yield.
    found = report(run, "mine.csv", "valid", [model])
    assert (found["seen"], found["rows"]["valid"]) == tuple(map(len, rows))
    with pytest.raises(UserError, match=SEEN):
        report(run, "mine.csv", "test", [model])
