import pytest

from pipeline.config.load import load_job
from pipeline.config.search import job_file, trial_job, trial_settings
from pipeline.driver.tuning.trial import Trial
from pipeline.runs.metric_log import MetricLogWriter
from preprocess.common.errors import UserError
from tests.support import small_run

SPACE = ["tune.space.train.rate=log:1e-4..1e-2", "tune.space.model.layers=2..4"]


def test_draws_are_seeded_and_more_trials_keep_the_first(tmp_path):
    few, many = (
        trial_settings(load_job("quickstart", [*SPACE, f"tune.trials={n}"])) for n in (4, 200)
    )
    jobs = [trial_job(load_job("quickstart"), settings) for settings in many]

    assert (
        many[:4]
        == few
        != trial_settings(load_job("quickstart", [*SPACE, "tune.trials=4", "seed=1"]))
    )
    assert {job.model.layers for job in jobs} == {2, 3, 4}
    rates = sorted(job.train.rate for job in jobs)
    assert 1e-4 <= rates[0] < 5e-4 < rates[100] < 2e-3 < rates[-1] <= 1e-2


def test_the_settings_type_decides_whether_a_range_is_of_integers():
    job = load_job("quickstart", ["tune.space={train.steps: 1e3..1e4, train.warmup: 0..1}"])
    trains = [trial_job(job, settings).train for settings in trial_settings(job)]
    assert all(1000 <= train.steps <= 10_000 and 0 < train.warmup < 1 for train in trains)


def test_what_a_parent_sets_cannot_vary():
    with pytest.raises(UserError, match=r"model\.layers, which comes from model\.init"):
        trial_settings(load_job("quickstart", [*SPACE, "model.init=models:/m/1"]))


def test_a_space_in_a_file_and_a_small_one_is_tried_whole(tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "tune:\n  space:\n    train.decay: [true, false]\n    model.mlp_width: [null, 8]\n"
    )
    job = load_job(str(file))
    trials = [trial_job(job, settings) for settings in trial_settings(job)]
    assert len(trials) == len({(t.train.decay, t.model.mlp_width) for t in trials}) == 4


def test_the_printed_job_is_the_trials(tmp_path):
    job = load_job("graphs", [*SPACE, "data.path=007", "train.workers=2-4", "workdir=elsewhere"])
    (file := tmp_path / "best.yaml").write_text(job_file(job, settings := trial_settings(job)[0]))
    assert load_job(str(file), ["workdir=elsewhere"]) == trial_job(job, settings)


def test_the_printed_job_keeps_its_spellings_and_names_its_parent(tmp_path):
    job = load_job("molecules", ["data.featuriser.canonical=false", "model.init=checksum"])
    (file := tmp_path / "best.yaml").write_text(job_file(job, [], "models:/m/1"))
    printed = load_job(str(file))
    assert (printed.data, printed.model.init) == (job.data, "models:/m/1")


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("tune.trials=3", "give a search space"),
        ("tune.space.data.seed=[1, 2]", "cannot vary data.seed"),
        ("tune.space.train.workers=[1, 2]", "cannot vary train.workers"),
        ("tune.space.train.rate=3..1", "a rising range"),
        ("tune.space.train.rate=log:0..1", "a rising range"),
        ("tune.space={train: {rate: [1]}}", "whole key, with dots"),
        ("tune.space.model.widht=[8]", "did you mean 'model.width'"),
        ("tune.space.model.heads=[2, 7]", "the trial model.heads=7: .*multiple of"),
    ],
)
def test_a_bad_space_is_refused_before_anything_starts(space, message):
    with pytest.raises(UserError, match=message):
        trial_settings(load_job("quickstart", [space]))


def test_the_rows_that_set_the_intervals_choose_no_trial(pcqm, tmp_path):
    trial = Trial([], run := small_run(pcqm, tmp_path), "valid_mae", 1)
    log = MetricLogWriter(run.metric_log)
    log.add(1, {"valid_mae": 1.0, "selection_score": 2.0})
    log.flush()
    assert trial.history() == {1: 2.0}
    run.result_file.write_json({"metrics": {"valid_mae": 1.0}, "selection_score": 2.0})
    assert trial.summary()["valid_mae"] == 2.0
