"""A small table of measurements made for the tests, and runs on it."""

import pandas as pd

from pipeline.config.load import load_job
from tests.support import MOLECULES, SMALL_MODEL, made_up_gap, run_of

SMALL = [*SMALL_MODEL, "model.molecules.head_width=16", "train.min_batches=1", "train.min_steps=1"]
SMALL += ["model.members=1"]
# Each list has stereoisomers of one molecule.
STEREOISOMERS = [
    ["N[C@@H](C)C(=O)O", "N[C@H](C)C(=O)O", "NC(C)C(=O)O"],
    ["C[C@H]1CC[C@@H](C)CC1", "C[C@H]1CC[C@H](C)CC1"],  # cis and trans
    ["OC[C@H](O)[C@H](O)[C@H](O)CO", "OC[C@H](O)[C@@H](O)[C@H](O)CO"],  # pseudo-asymmetric
    ["C/C=C/c1ccncc1", "C/C=C\\c1ccncc1"],
    ["[H]/N=C(/C)CC", "[H]/N=C(\\C)CC"],
    ["C[S@](=O)c1ccccc1.Cl.O", "C[S@@](=O)c1ccccc1.Cl.O"],
    ["C[C@@H](O)[C@H](C)N", "C[C@H](O)[C@@H](C)N", "C[C@H](O)[C@H](C)N"],
    ["CC1(C)[C@@H]2CC[C@@]1(C)C(=O)C2", "CC1(C)[C@H]2CC[C@]1(C)C(=O)C2"],
    ["C[C@H]([2H])O", "C[C@@H]([2H])O"],
]


def measurements():
    """Each molecule at three temperatures. `halogen` is two classes; `yield` has gaps."""
    return pd.DataFrame(
        {
            "id": f"{3 * number + step:03d}",
            "smiles": smiles,
            "kelvin": 280.5 + 20 * step,
            "logD": made_up_gap(smiles) + 0.75 * step,
            "halogen": int(smiles.endswith(("F", "Cl"))),
            "yield": None if (number + step) % 3 else 1000.0 * len(smiles),
        }
        for number, smiles in enumerate(MOLECULES)
        for step in range(3)
    )


def write_measurements(file):
    measurements().to_csv(file, index=False)
    return file


def table_settings(data, workdir, *overrides):
    return ["molecules", f"data.path={data}", f"workdir={workdir}", *SMALL, *overrides]


def table_run(data, workdir, *overrides):
    name, *settings = table_settings(data, workdir, *overrides)
    return run_of(load_job(name, settings))
