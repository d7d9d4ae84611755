"""What any release stored still opens, and gives the answers that it gave then."""

import json
import shutil
from pathlib import Path

import pytest

from pipeline import model_files
from pipeline.evaluation import evaluate
from pipeline.model_references import open_model
from pipeline.predictor import Predictor
from pipeline.settings import Places
from pipeline.training import checkpoints
from preprocess import shards
from preprocess.errors import UserError
from preprocess.storage import Location
from tests.support import QUIET

STORED = sorted(file.parent for file in Path(__file__).parent.glob("v*/*/expected.json"))
FORMATS = {
    "shards/manifest.json": shards.FORMAT_VERSION,
    "checkpoints/*/manifest.json": checkpoints.FORMAT_VERSION,
    "model/model.json": model_files.FORMAT_VERSION,
}
each_stored = pytest.mark.parametrize("folder", STORED, ids=lambda f: f"{f.parent.name}-{f.name}")


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def about(rows):
    def cell(value):
        return pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value

    return [{name: cell(value) for name, value in row.items()} for row in rows]


def newest(folder):
    return checkpoints.Checkpoints(Location.of(folder / "checkpoints")).newest(pytest.fail)


@pytest.mark.parametrize("pattern", FORMATS)
def test_every_version_has_a_sample(pattern):
    files = [file for folder in STORED for file in folder.glob(pattern)]
    versions = {json.loads(file.read_text())["format_version"] for file in files}
    assert versions == {*range(1, FORMATS[pattern] + 1)}


@each_stored
@pytest.mark.parametrize(("kind", "pattern"), [("model", "model"), ("checkpoint", "checkpoints/*")])
def test_it_predicts_the_same(folder, kind, pattern):
    model, then = open_model(str(*folder.glob(pattern)), Places()), expected(folder)
    now = Predictor(model).predict_rows(then["request"])
    assert now and now == about(then[kind])


@each_stored
def test_the_shards_score_the_same(folder):
    model, then = open_model(str(folder / "model"), Places()), expected(folder)["metrics"]
    now = evaluate([model], str(folder / "shards"), "valid", Places(), QUIET)["metrics"]
    assert [{name: now[name] for name in then}] == about([then])
    place = Location.of(folder / "shards")
    assert not shards.Manifest.read(place).damaged(place)


@each_stored
def test_the_checkpoint_has_the_optimizers_state_for_each_parameter(folder):
    step = newest(folder).step
    state = checkpoints.Checkpoints(Location.of(folder / "checkpoints")).read(step).optimizer
    assert state["step"] == step
    for name, parameter in open_model(str(folder), Places()).build().named_parameters():
        (average,) = (state[key] for key in (f"{name}/exp_avg", f"{name}/momentum") if key in state)
        assert average.shape == parameter.shape


@pytest.mark.parametrize("pattern", FORMATS)
def test_a_newer_version_is_refused_by_name(tmp_path, pattern):
    folder = shutil.copytree(STORED[0], tmp_path / "copy")
    (file,) = folder.glob(pattern)
    file.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*upgrade"):
        newest(folder)
        model = open_model(str(folder / "model"), Places())
        evaluate([model], str(folder / "shards"), "valid", Places(), QUIET)
