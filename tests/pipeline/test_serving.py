"""`mlflow models serve`, for a registered model of each task."""

import json
import shutil
from contextlib import contextmanager

import pytest
import requests

from pipeline.config.job import Workspace
from pipeline.inference.references import open_model
from pipeline.tracking import registry
from pipeline.tracking.tracker import open_run
from preprocess.common.storage import Location
from preprocess.shards.format import ShardManifest
from tests.compatibility.test_ensemble_format import SAMPLES
from tests.compatibility.test_formats import STORED, about, expected, without_probabilities
from tests.support import with_database
from tests.support.servers import ACTIVATED, LOOPBACK, PROGRAMS, free_port, serving

pytestmark = pytest.mark.cluster
NEWEST = {folder.name: folder for folder in STORED}
BAD_ROWS = {
    "pcqm4m": ({"smiles": None}, "empty"),
    "table": ({"kelvin": "warm"}, "'warm'"),
    "delaunay": ({"set_id": "b", "x": "left"}, "'left'"),
    "jets": ({"jet": "2", "trk_pt": None}, "trk_pt"),
}


@contextmanager
def served(folder, workdir):
    """Gives a function that posts rows."""
    places, port = Workspace(workdir=str(with_database(workdir))), free_port()
    if (folder / "shards").is_dir():  # The server finds them where registration did.
        fingerprint = ShardManifest.read(Location.of(folder / "shards")).fingerprint
        shutil.copytree(folder / "shards", workdir / "shards" / fingerprint)
    model = open_model(str(folder / "model"), places)
    uri = registry.register(places, model, "m", open_run(places, model.origin), {})
    command = [PROGRAMS / "mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
    command += ["--host", LOOPBACK, "--port", port]
    environment = ACTIVATED | {"MLFLOW_TRACKING_URI": places.tracking_uri}

    def post(rows, **params):
        url = f"http://{LOOPBACK}:{port}/invocations"
        body = {"dataframe_records": rows} | ({"params": params} if params else {})
        reply = requests.post(url, json=body, timeout=120)
        assert reply.ok, reply.text
        found = json.loads(reply.text, parse_constant=pytest.fail)["predictions"]
        return [{name: cell for name, cell in row.items() if cell is not None} for row in found]

    with serving(command, port, environment, log=workdir / "server.log", cwd=workdir):
        yield post


def test_graphs_are_rows_that_name_their_tables(tmp_path):
    stored = expected(NEWEST["graphs"])
    with served(NEWEST["graphs"], tmp_path) as post:
        assert without_probabilities(post(stored["request"])) == about(stored["model"])


def test_an_ensemble_is_served_as_one_model(tmp_path):
    stored = expected(SAMPLES[-1])
    with served(SAMPLES[-1], tmp_path) as post:
        assert post(stored["request"]) == about(stored["model"])


def test_hyperedges_are_scored_and_completed(tmp_path):
    stored = expected(NEWEST["hypergraph"])
    with served(NEWEST["hypergraph"], tmp_path) as post:
        *good, bad = post([*stored["request"], {"members": "nobody 1"}])
        completed = post([{"query": "q", "members": "1"}], complete=3)
    assert "nobody" in bad["error"] and "prediction" not in bad
    assert without_probabilities(good) == about(stored["model"])
    assert [(row["query"], row["rank"]) for row in completed] == [("q", 1), ("q", 2), ("q", 3)]


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_gets_an_error_and_the_others_their_answers(name, tmp_path):
    stored, (change, cause) = expected(NEWEST[name]), BAD_ROWS[name]
    with served(NEWEST[name], tmp_path) as post:
        *good, bad = post([*stored["request"], stored["request"][0] | change])
    assert cause in bad["error"] and not {"prediction", "score", "cluster"} & {*bad}
    assert without_probabilities(good) == about(stored["model"])
