"""Labels that were shuffled at random score at chance, with the shipped jobs' data settings.

The copies of a row, and the forms of a molecule, share their label, as they do in real data.
"""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from pipeline.config.load import load_job
from pipeline.inference.evaluation import evaluate
from tests.support import QUIET, run_of
from tests.support.graph_tables import communities, write_tables
from tests.support.plain import trained


def shuffled_labels(count):
    return np.random.RandomState(1).permutation(count) % 2


def assert_at_chance(job, data, workdir, independent_rows, steps):
    """Half of the rows are tested. The limit is three standard errors of a random AUC."""
    small = ["model.layers=1", "train.rate=1e-2", f"train.steps={steps}", "data.test_share=0.5"]
    run = run_of(load_job(job, [f"data.path={data}", f"workdir={workdir}", *small]))
    metrics = evaluate([trained(run)], None, "test", run.job, QUIET)["metrics"]
    assert abs(metrics["test_auc"] - 0.5) < 3 / (3 * independent_rows / 2) ** 0.5


def test_molecules(tmp_path):
    ends = ["C", "N", "O", "S", "F", "Cl", "Br", "I", "N#", "O=", "CS(=O)(=O)", "CO", "CN(C)"]
    links = [
        "C",
        "CN",
        "CO",
        "CS",
        "C=C",
        "CC#C",
        "CC1CC1",
        "Cc1ccccc1",
        "CC(F)(F)",
        "CC(=O)",
        "CNN",
    ]
    acids = [f"{end}{'C' * (end[-1] in '#=')}{link}CC(=O)" for end, link in product(ends, links)]
    rows = [
        (acid + form, label)
        for acid, label in zip(acids, shuffled_labels(len(acids)), strict=True)
        for form in ("O", "[O-]", "[18OH]", "O.O")
    ]
    pd.DataFrame(rows, columns=["smiles", "label"]).to_csv(tmp_path / "t.csv", index=False)
    assert_at_chance("molecules", tmp_path / "t.csv", tmp_path / "work", len(acids), steps=100)


@pytest.mark.parametrize("level", ["graphs", "nodes", "edges", "hyperedges"])
def test_graphs(tmp_path, level):
    tables = communities(200, (6, 8)) if level == "graphs" else communities(1, (240, 241))
    rows = tables[level].assign(label=shuffled_labels(len(tables[level])))
    if level == "edges":
        copies = rows.rename(columns={"source": "target", "target": "source"})
    elif level == "hyperedges":
        copies = rows.assign(members=[" ".join(cell.split()[::-1]) for cell in rows["members"]])
    else:
        copies = rows[:0]
    folder = write_tables(tmp_path / "tables", tables | {level: pd.concat([rows, copies])})
    assert_at_chance("graphs", folder, tmp_path / "work", len(rows), steps=15)
