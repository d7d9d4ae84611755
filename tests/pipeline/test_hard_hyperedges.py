"""The default model of hyperedges: hard negatives, completion, and a newer hypergraph."""

import io
import sys
from dataclasses import replace
from itertools import combinations

import mlflow
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

import pipeline
from pipeline.config.load import load_job
from pipeline.inference.evaluation import evaluate
from pipeline.inference.predictor import Predictor
from pipeline.tasks import Step
from pipeline.tasks.hyperedges.graph import TrainingGraph
from pipeline.tasks.hyperedges.hard_negatives import KINDS, hard_negatives
from pipeline.tasks.hyperedges.step_targets import StepTargets
from pipeline.tasks.hyperedges.whole_view import WholeView
from pipeline.tracking import registry
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from tests.support import QUIET, hot, with_database
from tests.support.hypergraphs import clustered, evidence_of, hypergraph_run, sets_of, write_lines
from tests.support.plain import train_plainly, trained
from tests.support.tolerance import within_rounding

HYPEREDGES = clustered()
NODES = pd.DataFrame({"node": range(56), "group": [*np.eye(7)[np.arange(56) // 8]]})
NEWCOMERS = [[48 + node for node in each] for each in combinations(range(8), 3)][::3]


def lists_of(sets):
    return [frozenset(part.tolist()) for part in np.split(sets.members, sets.starts[1:])]


def view_of(lists, nodes=48, types=None):
    types = np.zeros(nodes, int) if types is None else types
    return WholeView(TrainingGraph(*sets_of(lists).distinct(), nodes), types, nodes)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    settings = {"workdir": with_database(tmp_path_factory.mktemp("hard")), "model.width": 16}
    settings |= {"train.steps": 80, "train.validate_every": 40, "train.min_batches": 6}
    data = {"hyperedges": pd.DataFrame({"members": HYPEREDGES}), "nodes": NODES[:48]}
    return pipeline.run("hypergraph", settings, data)


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    rows = [[f"u{a}", f"m{b}", f"t{c}"] for a, b, c in clustered(80, [3])]
    file = write_lines(folder / "data", [["user", "movie", "tag"], *rows], ",")
    return trained(hypergraph_run(file, folder, "train.steps=3")), rows


def test_each_kind_of_negative_is_what_its_name_says():
    view, true = view_of(HYPEREDGES[:120]), sets_of(HYPEREDGES[120:])
    known, met = {*map(frozenset, HYPEREDGES[:120])}, nx.Graph()
    met.add_edges_from(pair for each in known for pair in combinations(each, 2))
    sampler = NegativeSampler(view.types, view.graph.keys)
    drawn = dict(zip(KINDS, hard_negatives(view, sampler, true, 1, seed=0), strict=True))
    for kind, negatives in drawn.items():
        pairs = [(p, n) for p, n in zip(lists_of(true), lists_of(negatives), strict=True) if p != n]
        assert len(pairs) > 70 and all(len(p) == len(n) and n not in known for p, n in pairs)
        for positive, negative in pairs:
            around = met.subgraph(negative)
            assert kind != "member" or len(negative - positive) == 1
            assert kind != "motif" or nx.is_connected(around)
            assert kind != "clique" or nx.density(around) == 1
            assert kind != "clique" or any(len(negative ^ each) == 2 for each in known)
    assert (
        np.mean([*map(len, map(frozenset.intersection, *map(lists_of, (true, drawn["random"]))))])
        < 0.5
    )
    few = hard_negatives(view, sampler, true.take(np.arange(7, 9)), 1, seed=0)
    assert [*map(lists_of, few)] == [lists_of(each)[7:9] for each in drawn.values()]


def test_a_typed_negative_has_each_role_in_its_place():
    triples = np.random.RandomState(0).randint(8, size=(90, 3)) + 8 * np.arange(3)
    view = view_of(triples[:60], 24, types := np.arange(24) // 8)
    sampler, true = NegativeSampler(types, view.graph.keys), sets_of(triples[60:])
    for negatives in hard_negatives(view, sampler, true, 1, seed=0):
        assert (types[negatives.members].reshape(-1, 3) == [0, 1, 2]).all()
        assert (negatives.keys() != true.keys()).mean() > 0.8


def test_a_hyperedge_of_a_third_of_all_nodes_has_random_negatives():
    view, true = view_of([[*range(100)], [5, 200]], 300), sets_of([[*range(50, 150)]])
    drawn = hard_negatives(view, NegativeSampler(view.types, view.graph.keys), true, 5, seed=0)[1]
    assert all(len(each) == 100 and len(each - {*range(50, 150)}) > 40 for each in lists_of(drawn))


def test_a_hidden_hyperedge_and_its_copies_leave_no_trace_in_the_evidence():
    hub = [[0, node] for node in range(48, 140)]
    hidden, rest = HYPEREDGES[:10] + hub[:20], HYPEREDGES[10:] + hub[20:]
    masked, candidates = view_of(hidden * 3 + rest, 140), sets_of(HYPEREDGES[:30] + hub)
    masked = replace(masked, hidden=sets_of(hidden))
    expected = evidence_of(view_of(rest, 140), candidates)
    np.testing.assert_allclose(evidence_of(masked, candidates), expected, atol=1e-5)
    assert lists_of(masked.hyperedges) == lists_of(view_of(rest, 140).hyperedges)


def test_with_times_a_step_sees_only_what_came_before_its_targets(tmp_path):
    order = np.random.RandomState(0).permutation(200)
    pd.DataFrame({"members": HYPEREDGES, "time": order}).to_csv(file := tmp_path / "data")
    run = hypergraph_run(file, tmp_path, "train.steps=2")
    task, model = new_model(run)
    times = dict(zip(map(frozenset, HYPEREDGES), order, strict=True))

    def times_of(sets):
        return [times[frozenset(int(task.spec["names"][n]) for n in s)] for s in lists_of(sets)]

    rows = run.open_split("train").take(np.arange(16))
    for targets in (StepTargets(model.view, seed) for seed in range(5)):
        coming, _ = targets.of(rows)
        assert max(times_of(targets.view(coming).hyperedges)) < min(times_of(coming))
    said, stored = [], trained(run)
    graph = stored.task.read_graph(str(write_lines(tmp_path / "today", HYPEREDGES)))
    (row,) = Predictor(stored, graph=graph, warn=said.append).predict_rows([{"members": "0 1 2"}])
    assert 0 < row["prediction"] < 1 and "its order is taken" in said[0]


def test_a_run_scores_each_kind_and_completion_beside_the_baselines(result):
    metrics = result.metrics
    each = [metrics[f"test_{kind}_auc"] for kind in KINDS]
    assert metrics["test_mean_auc"] == pytest.approx(np.mean(each)) and min(each[:2]) > 0.8
    assert metrics["test_size_mean_auc"] == pytest.approx(0.5)
    assert metrics["test_cosine_random_auc"] > 0.9 and metrics["test_pair_counts_motif_auc"] >= 0.5
    assert min(metrics["test_hits_at_10"], metrics["test_pair_counts_hits_at_10"]) > 0.9
    assert 0.2 < metrics["test_mrr"] < 0.7


def test_micro_batches_change_no_loss_and_an_empty_one_reaches_every_weight(tmp_path):
    file = write_lines(tmp_path / "data", HYPEREDGES + HYPEREDGES[:50])
    common = [f"model.hyperedges.{part}_dropout=0" for part in ("input", "scoring")]
    common += ["train.steps=2", "train.log_every=1", "train.optimizer=adamw"]
    runs = [hypergraph_run(file, tmp_path, *common, f"train.micro_batch_size={n}") for n in (16, 3)]
    whole, parts = ([*train_plainly(run)[2].records.values()] for run in runs)
    for key in ("loss", "valid_mean_auc"):
        assert parts[-1][key] == pytest.approx(whole[-1][key], abs=2e-3)
    task, model = new_model(runs[0])
    empty = (rows := runs[0].open_split("train").tables[0])[:0]
    batches = task.collate_step([empty], model, Step(0, lambda: rows[:4], False))
    for batch in (*batches, task.collate(empty, model)):
        model(batch).sum().backward()
        assert all(p.grad is not None and not p.grad.any() for p in model.parameters())
    with torch.no_grad():
        batch = task.collate(runs[0].open_split("valid").tables[0][:0], model)
        assert task.outputs(model(batch), batch)["hard"].shape == (0, 21)


def test_completion_ranks_the_group_first_and_names_each_querys_error(result, tmp_path):
    (file := tmp_path / "partial.csv").write_text("Query,Members\n007,8 9\nb,nobody\nc,\nd,40\n")
    done = hot("predict", result.model_uri, file, "--complete", 10, f"workdir={result._job.local}")
    found = pd.read_csv(io.StringIO(done.stdout), dtype={"query": str})
    assert [*found] == ["query", "rank", "node", "prediction", "error"]
    assert found["query"].value_counts().to_dict() == {"007": 10, "d": 10, "b": 1, "c": 1}
    first = found[found["query"] == "007"]
    assert [*first["rank"]] == [*range(1, 11)] and first["prediction"].is_monotonic_decreasing
    assert {*first["node"][:6]} == {*range(10, 16)}
    assert [*found["error"].dropna().str[:14]] == ["unknown node '", "has 0 distinct"]
    same = result.model(pd.Series([[9, 8]], index=[7]), complete=10)
    assert [*same["prediction"]] == within_rounding([*first["prediction"]])
    assert [*same["query"]] == [7] * 10


def test_a_typed_query_names_the_missing_role(typed):
    model, ((user, movie, tag), *_) = typed
    predict = Predictor(model, complete=3).predict_frame
    ways = [
        {"user": user, "movie": "", "tag": tag},
        {"user": user, "movie": "?", "tag": tag},
        {"Tag": tag, "user": user},
        {"members": f"{user} {tag}", "role": "Movie"},
        {"members": f"{user} ? {tag}"},
        {"members": f"{user};{tag}"},
    ]
    first, *others = (predict(pd.DataFrame([{"query": 1} | way])) for way in ways)
    assert first["node"].str.startswith("m").all() and len(first) == 3
    assert all(other.equals(first) for other in others)
    for way, cause in [
        ({"user": user, "movie": movie, "tag": tag}, "0 blank roles"),
        ({"members": f"{user} {tag}", "role": "film"}, "none of user, movie, tag"),
        ({"members": user}, "all but one of"),
    ]:
        assert cause in predict(pd.DataFrame([{"query": 1} | way]))["error"][0]
    with pytest.raises(UserError, match="`query` and `members`"):
        predict(pd.DataFrame({"members": [user]}))


def test_a_query_may_be_one_name_with_a_space_and_may_ask_for_a_type(tmp_path):
    names = [f"Ann {number}x" for number in range(48)]
    write_lines(tmp_path / "data/lists.txt", HYPEREDGES, ";", names.__getitem__)
    pd.DataFrame({"node": names, "type": [*"ab"] * 24}).to_csv(
        tmp_path / "data/nodes.csv", index=False
    )
    model = trained(hypergraph_run(tmp_path / "data", tmp_path, "train.steps=1"))
    graph = model.task.read_graph(str(tmp_path / "data/lists.txt"))
    query = pd.DataFrame({"query": [1], "members": names[0], "role": "b"})
    found = Predictor(model, complete=30, graph=graph).predict_frame(query)
    assert {*found["node"]} == {*names[1::2]}


def test_a_newer_hypergraph_brings_new_nodes_without_training(result, tmp_path):
    candidates = [[48, 49, 55], [48, 49, 3], [0, 1, 2]]
    assert result.model(candidates)["error"][0] == "unknown node '48'"
    today = {"hyperedges": HYPEREDGES + NEWCOMERS, "nodes": NODES}
    inside, across, _ = scores = result.model(candidates, graph=today)["prediction"]
    assert inside > across
    only_new = result.model(candidates, graph=today | {"nodes": NODES[48:]})
    assert [*only_new["prediction"]] == within_rounding([*scores])
    completed = result.model([[48, 49]], complete=6, graph=today)
    assert {*completed["node"]} == {*map(str, range(50, 56))}

    write_lines(tmp_path / "today/hyperedges.txt", today["hyperedges"][::-1])
    NODES[::-1].to_parquet(tmp_path / "today/nodes.parquet", index=False)
    file = write_lines(tmp_path / "candidates.csv", [["members"], *candidates])
    workdir = f"workdir={result._job.local}"
    done = hot("predict", result.model_uri, file, "--graph", tmp_path / "today", workdir)
    assert [*pd.read_csv(io.StringIO(done.stdout))["prediction"]] == within_rounding([*scores])
    with pytest.raises(UserError, match="reads the node features 'group_1'"):
        result.model(candidates, graph=today | {"nodes": NODES[["node"]]})


def test_the_training_hypergraph_as_a_newer_one_changes_nothing(tmp_path):
    rows = [[f"u{a}", f"m{b}", f"t{c}"] for a, b, c in clustered(80, [3])]
    table = pd.DataFrame(rows, columns=["user", "movie", "tag"])
    table.assign(split=["train"] * 70 + ["valid", "test"] * 5).to_csv(file := tmp_path / "a.csv")
    stored = trained(hypergraph_run(file, tmp_path, "train.steps=3"))
    model = stored.build()
    model.shares.fill_(0.5)
    stored = replace(stored, weights=model.state_dict())
    graph = stored.task.read_graph({"hyperedges": table[69::-1][["tag", "user", "movie"]]})
    own, given = (Predictor(stored, graph=g).predict_frame(table[:9]) for g in (None, graph))
    assert [*given["prediction"]] == within_rounding([*own["prediction"]])


def test_mlflow_completes_and_takes_a_hypergraph_with_the_request(result, tmp_path, monkeypatch):
    registry.pull(result._job, result.model_uri, tmp_path / "model")
    served = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    rows = [{"table": "hyperedges", "members": each} for each in HYPEREDGES + NEWCOMERS]
    rows += [{"table": "nodes", "node": n, "group": [*g]} for n, g in NODES.to_numpy()]
    query = {"table": "candidates", "query": "q", "members": "48 49"}
    with monkeypatch.context() as not_installed:
        for name in [
            n for n in sys.modules if n.split(".")[0] in ("hot", "pipeline", "preprocess")
        ]:
            not_installed.setitem(sys.modules, name, None)
        found = served.predict(pd.DataFrame([*rows, query]), params={"complete": 6})
    assert {*found["node"]} == {*map(str, range(50, 56))}
    assert served.predict(pd.DataFrame([query]))["error"][0] == "unknown node '48'"


def test_an_ensemble_of_other_numberings_is_scored_on_its_leaders_negatives(tmp_path):
    models = []
    for name, order in [("a", 1), ("b", -1)]:
        write_lines(tmp_path / name / "train.txt", HYPEREDGES[:150][::order])
        write_lines(tmp_path / name / "valid.txt", HYPEREDGES[150:160])
        settings = ["train.steps=40", "data.test_share=0"]
        run = hypergraph_run(tmp_path / name, tmp_path, *settings)
        models.append(trained(run))
        models[-1].task.spec["reports_completion"] = True
    file = str(write_lines(tmp_path / "new", HYPEREDGES[160:]))
    alone, both = (
        evaluate(m, file, "test", run.job, QUIET)["metrics"] for m in (models[:1], models)
    )
    assert both["test_pair_counts_clique_auc"] == alone["test_pair_counts_clique_auc"]
    for key in ("test_random_auc", "test_hits_at_10"):
        assert both[key] == pytest.approx(alone[key], abs=0.1) and both[key] > 0.7
    ranked = Predictor(*models, complete=4).predict_frame(
        pd.DataFrame({"query": [1], "members": "0"})
    )
    assert {*ranked["node"]} < {*map(str, range(1, 8))}


def test_the_papers_model_completes_and_refuses_another_hypergraph(tmp_path):
    file = write_lines(tmp_path / "data", HYPEREDGES)
    model = trained(hypergraph_run(file, tmp_path, "model.kind=encoder", "train.steps=2"))
    query = pd.DataFrame({"query": [1], "members": "0 1"})
    assert len(Predictor(model, complete=5).predict_frame(query)) == 5
    with pytest.raises(UserError, match="tied to its training hypergraph"):
        Predictor(model, graph=model.task.read_graph(str(file)))
    with pytest.raises(UserError, match=r"hyperedges\.evidence is not for model\.kind=incidence"):
        load_job("hypergraph", ["model.hyperedges.evidence=false"])
