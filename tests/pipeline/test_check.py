"""`hot check`, and the summary that a run prints."""

import io
import json
import subprocess
import sys

import pytest

from pipeline.config.load import load_job
from pipeline.console import Console
from pipeline.driver.check import check_job
from pipeline.driver.stages import preprocess_job
from pipeline.driver.summary import summary_text
from preprocess.common.errors import UserError
from preprocess.sources.molecules.pcqm4m import Pcqm4m
from tests.support import MOLECULES, QUIET, hot, local_executor, small_settings, write_pcqm
from tests.support.graph_tables import communities, graph_settings, write_tables
from tests.support.hypergraphs import clustered, hypergraph_settings, write_lines
from tests.support.molecule_tables import table_settings
from tests.support.sets import FEW_POINTS, made_up_jets, write_jets

TARGETS = "data.targets=[Ki (nM), active, grade]"


def job_of(name, *settings):
    return load_job(name, [*settings])


def checked(*settings):
    return check_job(job_of(*settings), QUIET)


def write_table(file):
    """Chains of 1 to 30 carbons, and a row that is no molecule."""
    lines = ["smiles,Ki (nM),active,grade,note"]
    for n in range(1, 31):
        value = {1: "", 2: ">50"}.get(n, n + 0.5)
        lines.append(f"{'C' * n},{value},{n % 2},{['low', 'mid', 'high'][n % 3]},x")
    file.write_text("\n".join([*lines, "C(,1,1,low,x"]))
    return file


@pytest.fixture(params=["table", "graphs", "hypergraph", "pcqm4m", "delaunay", "jets"])
def settings(request, tmp_path, pcqm):
    work = tmp_path / "work"
    if request.param == "table":
        return table_settings(write_table(tmp_path / "a.csv"), work, TARGETS)
    if request.param == "graphs":
        folder = write_tables(tmp_path / "graphs", communities())
        return graph_settings(folder, work, "data.targets=[side]")
    if request.param == "hypergraph":
        return hypergraph_settings(write_lines(tmp_path / "a.txt", [*clustered(), [1]]), work)
    if request.param == "jets":
        file = write_jets(tmp_path / "a.root", made_up_jets(60))
        return ["jets-tiny", f"data.path={file}", f"workdir={work}"]
    if request.param == "delaunay":
        return ["delaunay-tiny", *FEW_POINTS, f"workdir={work}"]
    return small_settings(pcqm, work)


def test_it_writes_nothing_and_agrees_with_a_run(settings, tmp_path):
    summary = checked(*settings)
    assert not (tmp_path / "work").exists()
    assert summary["layout"] and summary["first_rows"] and summary["nodes"]
    assert json.loads(json.dumps(summary))["rows"] == summary["rows"]
    for _ in ("writing the shards", "finding them"):
        console = Console(io.StringIO())
        report = preprocess_job(job_of(*settings), console, local_executor())
        assert summary_text(summary) in console.stream.getvalue()
        assert (report["rows"], report["rejected"]) == (summary["rows"], summary["rejected"])

    stored = checked(*settings, f"data.path={report['shards']}")
    same = ["rows", "rejected", "nodes", "hyperedges", "targets"]
    assert [stored[key] for key in same] == [summary[key] for key in same]


def test_the_counts_of_a_table(tmp_path):
    summary = checked(*table_settings(write_table(tmp_path / "a.csv"), tmp_path, TARGETS))
    assert (sum(summary["rows"].values()), summary["rejected"]) == (30, 1)
    assert (summary["nodes"], summary["hyperedges"]) == (sum(range(31)), sum(range(30)))
    assert {name: (t["kind"], t["labels"]) for name, t in summary["targets"].items()} == {
        "Ki (nM)": ("number", 29),
        "active": ("binary", 30),
        "grade": ("classes", 30),
    }
    assert summary["targets"]["Ki (nM)"]["bounds"] == 1
    assert "Row 32 was rejected: not a SMILES" in summary_text(summary)


def test_a_graphs_rows_are_its_labels_and_its_edges_count_as_hyperedges(tmp_path):
    folder = write_tables(tmp_path, tables := communities())
    summary = checked(*graph_settings(folder, tmp_path / "work", "data.targets=[side]"))
    assert sum(summary["rows"].values()) == summary["nodes"] == len(tables["nodes"])
    assert summary["hyperedges"] == len(tables["edges"]) + len(tables["hyperedges"])


def test_a_large_source_is_sampled_and_says_so(pcqm, tmp_path, monkeypatch):
    whole = checked(*small_settings(pcqm, tmp_path))
    monkeypatch.setattr(Pcqm4m, "checked_rows", 20)
    sampled = checked(*small_settings(pcqm, tmp_path))
    assert (whole["unconverted_rows"], sampled["unconverted_rows"]) == (0, 41 - 20)
    assert sampled["rows"] == whole["rows"] and sampled["nodes"] < whole["nodes"]
    assert "Only a sample" in summary_text(sampled) and "sample" not in summary_text(whole)


def test_control_characters_are_escaped_and_long_cells_are_cut(tmp_path):
    names = ["a\x1b[2J", "b\u202e", "c" * 5000]
    file = write_lines(
        tmp_path / "a.txt", [[0, 1, 2], *clustered()], name=lambda n: names[n % 3] + str(n)
    )
    text = summary_text(checked(*hypergraph_settings(file, tmp_path)))
    assert r"a\x1b[2J" in text and r"b\u202e" in text
    assert text.replace("\n", "").isprintable() and len(text) < 2000


def test_a_later_refusal_exits_with_2_and_shows_the_rejected_rows(tmp_path):
    rows = [(smiles, 1.0) for smiles in MOLECULES[:3]] + [("C(", 1.0), ("C", "")]
    data = write_pcqm(tmp_path, rows, {"train": range(3), "valid": [3], "test": [4]})
    done = hot("check", *small_settings(data, tmp_path / "work"), "--json", status=2)
    assert "'valid' has no usable row" in done.stderr and "Row 3 was rejected" in done.stderr
    assert done.stdout == ""


def test_a_split_without_a_new_hyperedge_is_refused_as_by_a_run(tmp_path):
    write_lines(tmp_path / "data/train.txt", clustered()[:60])
    write_lines(tmp_path / "data/test.txt", clustered()[:10])
    settings = hypergraph_settings(tmp_path / "data", tmp_path)
    with pytest.raises(UserError, match="'test' has only copies"):
        checked(*settings)
    assert checked(*settings, "train.score_copies=true")["rows"]["test"] == 10


def test_every_fold_is_checked(tmp_path):
    settings = table_settings(write_table(tmp_path / "a.csv"), tmp_path, TARGETS)
    assert checked(*settings, "folds=3")["rows"]["test"] == 10
    with pytest.raises(UserError, match="fold"):
        checked(*settings, "folds=40")


def test_it_imports_neither_torch_ray_nor_mlflow(tmp_path):
    settings = table_settings(write_table(tmp_path / "a.csv"), tmp_path, TARGETS)
    program = (
        "import sys; from pipeline.cli import app; app(standalone_mode=False);"
        "assert not {'torch', 'ray', 'mlflow'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, "check", *settings, "--json"])
    assert json.loads(output)["rejected"] == 1
