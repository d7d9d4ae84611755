"""What any release stored still opens, and gives the answers that it gave then."""

import json
import shutil

import pytest

from pipeline.config.job import Workspace
from pipeline.inference.evaluation import evaluate
from pipeline.inference.predictor import Predictor
from pipeline.inference.references import open_model
from pipeline.runs import checkpoints, stored_model
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.shards import format as shards
from tests.support import QUIET, ROOT
from tests.support.tolerance import same_metrics, within_rounding

STORED = sorted(file.parent for file in ROOT.glob("tests/formats/v*/*/expected.json"))
FORMATS = {
    "shards/manifest.json": shards.FORMAT_VERSION,
    "checkpoints/*/manifest.json": checkpoints.FORMAT_VERSION,
    "model/model.json": stored_model.FORMAT_VERSION,
}
each_stored = pytest.mark.parametrize("folder", STORED, ids=lambda f: f"{f.parent.name}-{f.name}")


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def about(rows):
    def cell(value):
        return within_rounding(value) if isinstance(value, float) else value

    return [{name: cell(value) for name, value in row.items()} for row in rows]


def without_probabilities(rows):
    """The samples' answers were written before these columns were."""
    return [{k: v for k, v in row.items() if not k.startswith("probability_")} for row in rows]


def newest(folder):
    return checkpoints.Checkpoints(Location.of(folder / "checkpoints")).newest(pytest.fail)


@pytest.mark.parametrize("pattern", FORMATS)
def test_every_version_has_a_sample(pattern):
    files = [file for folder in STORED for file in folder.glob(pattern)]
    versions = {json.loads(file.read_text())["format_version"] for file in files}
    assert versions == {*range(1, FORMATS[pattern] + 1)}


@each_stored
@pytest.mark.parametrize(("kind", "pattern"), [("model", "model"), ("checkpoint", "checkpoints/*")])
def test_it_predicts_the_same(folder, kind, pattern, monkeypatch):
    monkeypatch.setenv("HOT_SHARDS", str(folder / "shards"))
    model, then = open_model(str(*folder.glob(pattern)), Workspace()), expected(folder)
    now = Predictor(model).predict_rows(then["request"])
    assert now and without_probabilities(now) == about(then[kind])


@each_stored
def test_the_shards_score_the_same(folder, monkeypatch):
    monkeypatch.setenv("HOT_SHARDS", str(folder / "shards"))
    model, then = open_model(str(folder / "model"), Workspace()), expected(folder)["metrics"]
    now = evaluate([model], str(folder / "shards"), "valid", Workspace(), QUIET)["metrics"]
    manifest = shards.ShardManifest.read(place := Location.of(folder / "shards"))
    assert {name: now[name] for name in then} == same_metrics(then, manifest.rows["valid"])
    assert not manifest.damaged(place)


@each_stored
def test_the_checkpoint_has_the_optimizers_state_for_each_parameter(folder, monkeypatch):
    monkeypatch.setenv("HOT_SHARDS", str(folder / "shards"))
    step = newest(folder).step
    state = checkpoints.Checkpoints(Location.of(folder / "checkpoints")).read(step).optimizer
    assert state["step"] == step
    for name, parameter in open_model(str(folder), Workspace()).build().named_parameters():
        (average,) = (state[key] for key in (f"{name}/exp_avg", f"{name}/momentum") if key in state)
        assert average.shape == parameter.shape


@pytest.mark.parametrize("pattern", FORMATS)
def test_a_newer_version_is_refused_by_name(tmp_path, pattern):
    folder = shutil.copytree(STORED[0], tmp_path / "copy")
    (file,) = folder.glob(pattern)
    file.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*upgrade"):
        newest(folder)
        model = open_model(str(folder / "model"), Workspace())
        evaluate([model], str(folder / "shards"), "valid", Workspace(), QUIET)
