"""Stores shards, a checkpoint and a model of each task, with their answers, in today's formats.

    python -m tests.compatibility.make_formats tests/formats/v2 [NAME]...

Run it once for each new format version, and later only for a new kind of model, since it keeps the
samples that exist. Name the kinds that the version changes. The data are made up.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pipeline.inference.evaluation import evaluate
from pipeline.inference.predictor import Predictor
from pipeline.runs.checkpoints import Checkpoints, Progress
from pipeline.runs.model_data import without_data
from pipeline.training.optimizers import LEAST_SIDE
from pipeline.training.worker import new_model
from preprocess.common.storage import Location
from preprocess.sources.sets.tracks import FEATURES
from tests.support import QUIET, small_pcqm, small_run
from tests.support.graph_tables import communities, graph_run, write_tables
from tests.support.hypergraphs import clustered, paper_run, write_lines
from tests.support.molecule_tables import measurements, table_run
from tests.support.plain import train_plainly, trained
from tests.support.sets import delaunay_run, jets_run, made_up_jets, write_jets

STEPS = 8
TINY = [
    f"train.steps={STEPS}",
    "train.rate=1e-2",
    "data.shard_rows=64",
    *(f"model.{key}={size}" for key, size in [("layers", 1), ("width", 4), ("mlp_width", 4)]),
    *(f"model.{key}={size}" for key, size in [("attention_width", 2), ("readout_width", 2)]),
    *(f"model.{key}=1" for key in ("heads", "readout_heads")),
]


def cases(scratch):
    """Name, run and a request."""
    random, pairs = np.random.RandomState(0), ["model.pairs.scoring_width=4"]
    molecules = [{"smiles": s} for s in ("CCO", "C[C@H](N)c1ccccc1Br", "C1")]
    yield "pcqm4m", small_run(small_pcqm(scratch / "pcqm"), scratch, *TINY), molecules

    measurements()[::3].assign(kelvin=range(60)).to_csv(table := scratch / "table.csv")
    settings = ["data.targets=[logD, halogen]", "data.inputs=kelvin", "data.valid_share=0.2"]
    settings += ["model.molecules.head_width=2", "model.kind=encoder", "train.optimizer=adamw"]
    settings += ["data.featuriser.chemistry=false", "data.featuriser.huckel=false"]
    yield (
        "table",
        table_run(table, scratch, *TINY, *settings),
        [m | {"kelvin": "30"} for m in molecules],
    )

    plus = ["model.kind=lean", "data.featuriser.chemistry=true", "data.featuriser.huckel=true"]
    plus += ["train.optimizer=muon", "train.zero_stage=0", f"model.width={LEAST_SIDE}"]
    yield "lean", small_run(scratch / "pcqm", scratch, *TINY, *plus), molecules

    tables = communities(1, (20, 21))
    run = graph_run(write_tables(scratch / "graphs", tables), scratch, *TINY, "data.targets=side")
    rows = [
        row | {"table": level}
        for level, table in communities(1, (6, 7)).items()
        for row in table.astype(str).to_dict("records")
    ]
    yield "graphs", run, rows

    run = paper_run(write_lines(scratch / "lines.txt", clustered(40)), scratch, *TINY)
    yield "hypergraph", run, [{"members": " ".join(map(str, e))} for e in clustered(3)]

    run = delaunay_run(scratch, *TINY, *pairs, "data.sets={train: 20, valid: 5, test: 5}")
    points = [{"set_id": "a", "x": f"{x:.2f}", "y": f"{y:.2f}"} for x, y in random.rand(5, 2)]
    yield "delaunay", run, points

    run = jets_run(write_jets(scratch / "jets.root", made_up_jets(40)), scratch, *TINY, *pairs)
    track = dict.fromkeys(["jet", *FEATURES], "1")
    yield "jets", run, [track | {"trk_d0": str(number)} for number in range(3)]


def store(run, request, folder):
    model, snapshot = trained(run), train_plainly(run)[2].checkpoints[STEPS]
    shutil.copytree(run.shards.path, folder / "shards", ignore=shutil.ignore_patterns("rec*", ".*"))
    registered = without_data(model, run.job.storage_uri)
    replace(registered, shards=Location.of("/gone")).write(Location.of(folder / "model"))
    last = replace(model, task=new_model(run)[0], weights=snapshot.weights)
    Checkpoints(Location.of(folder / "checkpoints")).write(Progress(STEPS), last, snapshot, {})
    expected = {
        "request": request,
        "model": Predictor(model).predict_rows(request),
        "checkpoint": Predictor(last).predict_rows(request),
        "metrics": evaluate([model], None, "valid", run.job, QUIET)["metrics"],
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    (destination := Path(sys.argv[1]).absolute()).mkdir(exist_ok=True)
    with TemporaryDirectory() as scratch:
        for name, run, request in cases(Path(scratch)):
            if name in (sys.argv[2:] or [name]) and not (destination / name).exists():
                store(run, request, destination / name)
