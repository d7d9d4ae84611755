"""Set to graph on plain torch: the model, its metrics, and what users get."""

import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import Delaunay
from sklearn import metrics as sklearn
from torch.testing import assert_close

from pipeline.config.load import load_job
from pipeline.console import Console
from pipeline.inference import evaluation, file_prediction
from pipeline.inference.predictor import Predictor
from pipeline.runs.stored_model import StoredModel
from pipeline.tasks.set_to_graph.batch import pairs_of_batch
from pipeline.tasks.set_to_graph.scores import clusters
from pipeline.tasks.set_to_graph.triangulation import Triangulation
from pipeline.tasks.set_to_graph.vertices import VertexFinding
from pipeline.tracking import registry
from pipeline.tracking.client import mlflow, using_global_uris
from pipeline.tracking.tracker import open_run
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from preprocess.sources.sets.pairs import Pairs
from preprocess.sources.sets.tracks import FEATURES
from tests.support import with_database
from tests.support.plain import loader_of, scored, train_plainly, trained
from tests.support.sets import delaunay_run, jets_run, made_up_jets, write_jets
from tests.support.tolerance import FORWARD, within_rounding

JETS = made_up_jets()
POINTS = np.random.RandomState(1).rand(8, 2)
VARIANTS = ["model.attention=softmax", "model.attention=kernel", "model.kind=mlp"]
groupings = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=6)


def predict(model, file, said=None):
    output = file.parent / "out.csv"
    file_prediction.predict(Predictor(model), file, output, Console(said or io.StringIO()))
    return pd.read_csv(output, dtype={"set_id": str})


def evaluate(run, model, data=None, split="valid"):
    return evaluation.evaluate([model], data and str(data), split, run.job, Console(io.StringIO()))


def point_table(**sets):
    rows = [(name, x, y) for name, points in sets.items() for x, y in points]
    return pd.DataFrame(rows, columns=["set_id", "x", "y"])


def saved(table, folder, **options):
    table.to_csv(folder / "in.csv", index=False, **options)
    return folder / "in.csv"


def together(groups):
    return np.array([a == b for group in groups for a, b in combinations(group, 2)], bool)


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    run = delaunay_run(tmp_path_factory.mktemp("points"), "train.steps=200")
    return run, trained(run)


@pytest.fixture(scope="module")
def jets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jets")
    run = jets_run(write_jets(folder / "jets.root", JETS), folder, "train.steps=200")
    return run, trained(run)


@given(st.lists(groupings, min_size=1, max_size=4))
def test_jet_metrics_are_scikit_learns(both):
    true, found = ([[track[side] for track in jet] for jet in both] for side in (0, 1))
    flavours = np.resize([5, 4, 5, 15], len(both))
    outputs = {"label": together(true), "margin": together(found) - 0.5, "flavour": flavours}
    ours = VertexFinding().metrics(Pairs(np.array([*map(len, both)])), outputs)

    def f1(a, b):
        return sklearn.f1_score(together([a]), together([b]), zero_division=0) if a[1:] else 0

    answers = {
        "": found,
        "together_": [[0] * len(jet) for jet in both],
        "apart_": [[*range(len(jet))] for jet in both],
    }
    scorers = {"f1": f1, "ri": sklearn.rand_score, "ari": sklearn.adjusted_rand_score}
    for prefix, answer in answers.items():
        for name, scorer in scorers.items():
            of_jets = np.array([*map(scorer, true, answer)])
            assert ours[f"{prefix}{name}"] == pytest.approx(of_jets.mean())
            assert ours[f"{prefix}{name}_b"] == pytest.approx(of_jets[flavours == 5].mean())
    assert "ari_light" not in ours


def test_edge_metrics_are_scikit_learns_for_each_set():
    pairs, random = Pairs(np.array([3, 7, 5])), np.random.RandomState(0)
    labels, margins = random.rand(34) < 0.5, random.randn(34)
    for name, value in Triangulation().metrics(pairs, {"label": labels, "margin": margins}).items():
        sets = zip(np.split(labels, [3, 24]), np.split(margins > 0, [3, 24]), strict=True)
        scorer = getattr(sklearn, f"{name}_score")
        assert value == pytest.approx(np.mean([scorer(*one) for one in sets]))


def test_clusters_are_connected_components_counted_from_zero_in_each_set():
    pairs = Pairs(np.array([0, 4, 1, 3]))
    is_edge = np.array([pair in [[0, 3], [2, 3], [6, 7]] for pair in pairs.ends.T.tolist()])
    assert clusters(pairs, is_edge).tolist() == [0, 1, 0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_model_learns_and_minds_neither_order_nor_batch_mates(tmp_path, variant):
    stored = trained(run := delaunay_run(tmp_path, "train.steps=80", variant))
    outputs = scored(run, stored.task, model := stored.build())
    always = stored.task.metrics(outputs | {"margin": np.ones_like(outputs["margin"])})
    assert stored.task.metrics(outputs)["accuracy"] > always["accuracy"] + 0.05

    scores = stored.task.predictor(model).predict

    def edges(**sets):
        found = pd.DataFrame(scores(point_table(**sets).astype(str).to_dict("list")))
        return found[found["set_id"] == "a"]

    alone, turned = edges(a=POINTS), edges(b=POINTS[:5] * 9, a=POINTS[::-1], c=POINTS[:1])
    turned = turned.assign(i=7 - turned["j"], j=7 - turned["i"]).sort_values(["i", "j"])
    assert len(alone) > 10
    numbers = ["i", "j", "score"]
    assert turned[numbers].values == within_rounding(alone[numbers].values)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("tracks", [[], [0], [1, 0]])
def test_a_batch_without_a_pair_reaches_every_parameter(tmp_path, variant, tracks):
    run = jets_run(write_jets(tmp_path / "jets.root", JETS), tmp_path, variant)
    task, model = new_model(run)
    rows = loader_of(run).split.tables[0]
    sizes = [*map(len, rows["nodes"].to_pylist())]
    batch = task.collate(rows.take(np.array([*map(sizes.index, tracks)], int)), model)
    (loss := task.loss(model(batch), batch)).backward()
    assert loss == batch.count == 0
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_a_jets_loss_is_its_cross_entropy_less_its_soft_f1(jets):
    run, stored = jets
    batch = stored.task.collate(loader_of(run).split.tables[0][:12], stored.build())
    logits, expected = torch.linspace(-3, 3, len(batch.labels)), 0
    counts = [n * (n - 1) // 2 for n in batch.stored["size"].tolist() if n > 1]
    for p, y in zip(logits.sigmoid().split(counts), batch.labels.split(counts), strict=True):
        expected += torch.nn.BCELoss()(p, y) - 2 * (p @ y) / (p.sum() + y.sum())
    assert_close(stored.task.loss(logits, batch), expected, atol=FORWARD, rtol=FORWARD)
    assert batch.count == len(counts)


def test_the_threshold_is_chosen_on_validation_and_stored_with_the_weights(jets):
    run, stored = jets
    outputs = scored(run, stored.task, model := stored.build())
    before = float(model.threshold)
    stored.task.finish(model, outputs | {"margin": np.where(outputs["label"], 2.1, 1.9)})
    assert model.state_dict()["threshold"] == before + 2


def test_jets_beat_both_trivial_answers(jets):
    found = evaluate(*jets, split="test")["metrics"]
    for flavour in ("b", "c", "light"):
        trivial = max(found[f"test_{answer}_ari_{flavour}"] for answer in ("together", "apart"))
        assert found[f"test_ari_{flavour}"] > max(0.9, trivial)


def test_shuffled_labels_score_at_chance_although_the_training_jets_are_memorised(tmp_path):
    random, jets = np.random.RandomState(0), made_up_jets(700)[6::7] + made_up_jets(700, 1)[6::7]
    jets = [jet | {"trk_vtx_index": random.permutation([0, 0, 0, 1, 1, 1])} for jet in jets]
    file = write_jets(tmp_path / "jets.root", jets)
    run = jets_run(file, tmp_path, "data.test_share=0.85", "train.steps=150", "train.rate=1e-2")
    *_, reporter = train_plainly(run)
    task, model = new_model(run)
    model.load_state_dict(reporter.checkpoints[150].weights)
    task.finish(model.eval(), scored(run, task, model))
    stored = StoredModel(run.job.task, task, model.state_dict(), run.origin(150))
    assert evaluate(run, stored, split="train")["metrics"]["train_ari"] > 0.7
    for data in (None, file):
        assert abs(evaluate(run, stored, data, "test")["metrics"]["test_ari"]) < 0.05


def test_jets_without_a_test_file_have_no_test_metrics(tmp_path):
    """Validation is then drawn from the training file, and chooses the step and the threshold."""
    file = write_jets(tmp_path / "jets/train.root", JETS)
    run = jets_run(file.parent, tmp_path)
    assert [*run.manifest.rows] == ["train", "valid"]
    task, model = new_model(run)
    stored = StoredModel(run.job.task, task, model.state_dict(), run.origin(0))
    for data, cause in [
        (None, "has no split 'test'"),
        (file.parent, "no file that is named for the split 'test'"),
        (write_jets(tmp_path / "test.root", JETS), "trained on or chosen by, 150 of 150"),
    ]:
        with pytest.raises(UserError, match=cause):
            evaluate(run, stored, data, "test")


def test_a_file_whose_jets_are_all_faulty_is_an_error(jets, tmp_path):
    file = write_jets(tmp_path / "new.root", [jet | {"jet_pt": np.nan} for jet in JETS[:9]])
    with pytest.raises(UserError, match=r"no jet .* The commonest cause, in \d+ of \d+: jet_pt"):
        predict(jets[1], file)


def test_an_outlier_moves_neither_the_scale_nor_the_loss_far(jets, tmp_path):
    wild = [jet | {"trk_d0": [1e30] * 5} if i == 5 else jet for i, jet in enumerate(JETS)]
    run = jets_run(write_jets(tmp_path / "jets.root", wild), tmp_path, "train.steps=200")
    assert 5 in loader_of(run).split.tables[0]["row"].to_pylist()
    assert evaluate(run, trained(run), split="test")["metrics"]["test_ari"] > 0.9


def test_unlabelled_jets_get_a_cluster_for_each_track(jets, tmp_path):
    new, said = made_up_jets(21, seed=1), io.StringIO()
    new[3] |= {"jet_pt": np.nan}
    file = write_jets(tmp_path / "new", new, without=["trk_vtx_index", "jet_flav"])
    found = predict(jets[1], file, said)
    assert [*found] == ["jet", "track", "cluster"]
    expected = [[n, track] for n, jet in enumerate(new) for track in range(len(jet["trk_d0"]))]
    assert found[["jet", "track"]].values.tolist() == expected
    assert found["cluster"].isna().tolist() == (found["jet"] == 3).tolist()
    assert "Jet 3 has no clusters: jet_pt" in said.getvalue()
    assert "3 jet(s) have no track" in said.getvalue()
    found = found.dropna().reset_index(drop=True).astype(int)
    right = [pd.factorize(np.array(new[n]["trk_vtx_index"]))[0] for n in found["jet"].unique()]
    assert (found["cluster"] == np.concatenate(right)).mean() > 0.9

    tracks = pd.DataFrame(new).drop(3).explode(FEATURES[:6]).dropna().reset_index(names="jet")
    assert predict(jets[1], saved(tracks, tmp_path)).equals(found)
    assert Predictor(jets[1]).predict_frame(tracks).equals(found)
    with pytest.raises(UserError, match="has no branch trk_vtx_index"):
        evaluate(*jets, file)


def test_points_in_any_units_and_any_order_of_rows_get_their_edges(points, tmp_path):
    table, said = (
        point_table(**{"007": POINTS, "far": 5e6 + 3 * POINTS, "one": [(1, 1)]}),
        io.StringIO(),
    )
    mixed = table.iloc[table.groupby("set_id").cumcount().argsort(kind="stable")]
    found = predict(points[1], saved(mixed, tmp_path, sep=";", decimal=","), said)
    assert [*found] == ["set_id", "i", "j", "score"] and found["score"].between(0.5, 1).all()
    near, far = ({*map(tuple, edges[["i", "j"]].values)} for _, edges in found.groupby("set_id"))
    true = {
        pair for corners in Delaunay(POINTS).simplices for pair in combinations(sorted(corners), 2)
    }
    assert near == far and len(near ^ true) <= 4 and found["set_id"][0] == "007"
    assert "1 set(s) have no edge and so no row, such as 'one'" in said.getvalue()
    assert predict(points[1], saved(table[:0], tmp_path)).empty


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("set_id,x,y\na,1,2\na,1,two\n", "line 3: y is 'two'"),
        ("set_id,x,y\na,1,2\n,1,3\n", "line 3: set_id is blank"),
        ("set_id,x,y\na,1,2\nb,1,3\n", "each set_id has only one point"),
        ("x,y\n1,2\n", "no column named 'set_id'"),
        ("set_id,x,y\n" + "a,1,2\n" * 513, "set_id 'a' has 513 points, and the limit is 512"),
    ],
)
def test_faulty_points_are_refused_by_cause(points, tmp_path, text, message):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        predict(points[1], tmp_path / "in.csv")
    assert not (tmp_path / "out.csv").exists()


def test_a_users_points_are_evaluated_as_the_shards_are(points, jets, tmp_path):
    sets = loader_of(points[0], "valid").split.tables[0]["nodes"].to_pylist()
    table = point_table(**{str(n): s for n, s in enumerate(sets)}, line=[(0, 0), (1, 1), (2, 2)])
    report = evaluate(*points, saved(table, tmp_path))
    assert report["metrics"] == within_rounding(evaluate(*points)["metrics"])
    assert (report["rows"], report["rejected"]) == ({"valid": 20}, 1)
    with pytest.raises(UserError, match="the model is of delaunay, but the shards are of jets"):
        evaluate(*points, jets[0].shards)


def test_a_set_with_a_repeated_point_is_rejected_by_name(tmp_path):
    table = point_table(fine=POINTS, ring=[*POINTS, POINTS[0]])
    (done,) = Triangulation().labelled_rows(str(saved(table, tmp_path)), "test")
    assert [note.reason for note in done.rejected] == [
        "set_id 'ring' has no triangulation: two of its points coincide"
    ]


def test_jets_of_two_events_do_not_merge_under_one_name():
    tracks = {name: ["1", "1"] for name in FEATURES} | {"jet": ["0", "0"], "jet_pt": ["40", "55"]}
    with pytest.raises(UserError, match="row 1: jet '0' has a second value of jet_pt"):
        VertexFinding.layout.group(tracks)


def test_a_batch_too_large_for_softmax_is_the_users_error(points, monkeypatch):
    monkeypatch.setattr("hot.plan.MAX_SOFTMAX_WEIGHTS", 100)
    with pytest.raises(UserError, match=r"limit is 100.*train\.micro_batch_size"):
        Predictor(points[1]).predict_frame(point_table(a=np.random.RandomState(0).rand(30, 2)))


def test_a_registered_model_answers_through_pyfunc(points):
    run, stored = points
    with_database(run.job.workdir)
    uri = registry.register(run.job, stored, "points", open_run(run.job, stored.origin), {})
    table = point_table(a=POINTS).assign(set_id=7)
    with using_global_uris(run.job):
        found = mlflow.pyfunc.load_model(uri).predict(table)
    expected = Predictor(stored).predict_frame(table)
    assert found.drop(columns="score").equals(expected.drop(columns="score"))
    assert [*found["score"]] == within_rounding([*expected["score"]])
    assert set(found["set_id"]) == {7}


def test_each_problem_draws_its_picture(points, jets, tmp_path):
    for run, stored in (points, jets):
        stored.task.write_artifacts("test", scored(run, stored.task, stored.build()), tmp_path)
    written = {file.name for file in tmp_path.iterdir()}
    assert written == {"edges-test.png", "flavours-test.png", "test.csv"}


def test_a_batch_of_too_many_pairs_is_refused():
    with pytest.raises(UserError, match=r"lower train\.micro_batch_size"):
        pairs_of_batch(np.full(64, 512))


@pytest.mark.parametrize(
    ("job", "setting", "message"),
    [
        ("delaunay-tiny", "data.points=20-513", "from 3 to 512"),
        ("delaunay-tiny", "data.targets=x", "no use for data.targets"),
        ("jets", "data.points=20", "no use for data.points"),
        ("jets", "data.split=time", "time is for the source hypergraph"),
        ("jets", "task=molecules", "cannot use data.source=jets"),
        ("quickstart", "model.pairs.soft_f1=1", "is for the task set_to_graph"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(job, setting, message):
    with pytest.raises(UserError, match=message):
        load_job(job, [setting])
