"""The job `graphs` on labels of whole graphs, where it takes the composition encoder."""

from dataclasses import replace

import networkx as nx
import pandas as pd
import pytest

import pipeline
from pipeline.config.load import find_job, job_for_data, load_job
from pipeline.config.search import job_file, trial_job
from pipeline.driver.stages import prepare_runs
from pipeline.tasks.encoders import encoder_remarks
from pipeline.training.worker import new_model
from preprocess.common.errors import UserError
from tests.support import QUIET, local_executor, run_of, with_database
from tests.support.graph_tables import communities, write_tables


def settings_for(level, *overrides):
    return job_for_data(load_job("graphs", overrides), {"schema": {"level": level}})


def run_on(tables, folder, *overrides):
    data = write_tables(folder / "data", tables)
    return run_of(load_job("graphs", [f"data.path={data}", f"workdir={folder}", *overrides]))


def test_the_level_of_the_labels_chooses_the_encoder_and_the_optimizer():
    graphs, edges = settings_for("graphs"), settings_for("edges")
    assert (graphs.model.kind, graphs.train.optimizer) == ("composition", "muon")
    assert (edges.model.kind, edges.train.optimizer) == ("encoder", "adamw")


def test_an_override_wins_and_leaves_the_rest():
    job = settings_for("graphs", "model.width=24", "train.patience=3", "train.zero_stage=2")
    assert (job.model.kind, job.model.width, job.train.patience) == ("composition", 24, 3)
    assert (job.train.zero_stage, job.train.optimizer) == (2, "adamw")


@pytest.mark.parametrize(
    "override",
    ["model.kind=encoder", "model.attention=softmax", "model.graphs.order=2", "model.layers=0"],
)
def test_a_setting_of_the_papers_encoder_keeps_that_encoder_and_its_recipe(override):
    assert settings_for("graphs", override) == settings_for("nodes", override)


@pytest.mark.parametrize(
    ("edit", "kind", "keeps_rate"),
    [
        ("model:\n  kind: mlp\n", "mlp", True),
        ("tune: {space: {model.heads: [1, 2]}}\nmodel:\n", "encoder", True),
        ("tune: {space: {train.rate: [0.1, 0.2]}}\nmodel:\n", "composition", True),
        ("model:\n", "composition", False),
    ],
)
def test_a_copy_of_the_job_keeps_its_own_kind_and_search(edit, kind, keeps_rate, tmp_path):
    text = find_job("graphs").read_text().replace("\nmodel:\n", f"\n{edit}")
    (file := tmp_path / "mine.yaml").write_text(text)
    job = job_for_data(given := load_job(str(file)), {"schema": {"level": "graphs"}})
    assert (job.model.kind, job.train.rate == given.train.rate) == (kind, keeps_rate)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("whole_graphs.model.widht=8", "unknown setting 'model.widht'"),
        ("whole_graphs.data.seed=1", "should be 'model' or 'train'"),
        ("whole_graphs.model=3", "whole_graphs.model"),
    ],
)
def test_a_mistake_in_the_section_is_refused_before_the_data_are_read(override, cause):
    with pytest.raises(UserError, match=cause):
        load_job("graphs", [override])


def test_composition_is_refused_for_labels_of_nodes(tmp_path):
    settings = ["data.targets=[side]", "data.inputs=*", "model.kind=composition"]
    with pytest.raises(UserError, match="whole graphs, not of nodes"):
        new_model(run_on(communities(), tmp_path, *settings))


def test_the_printed_job_of_a_search_is_the_trials(tmp_path):
    base = run_on(communities(), tmp_path, "data.targets=[size]", "data.inputs=[lab]").job
    (file := tmp_path / "best.yaml").write_text(job_file(base, best := ["model.kind=encoder"]))
    assert load_job(str(file), [f"workdir={tmp_path}"]) == trial_job(base, best)


def test_the_mae_may_choose_the_weights_of_numbers_only(tmp_path):
    tables, chosen = communities(), "model.graphs.select_by_mae=true"
    task, _ = new_model(
        run_on(tables, tmp_path, "data.targets=[size]", "data.inputs=[lab]", chosen)
    )
    assert task.selection_metric == "mae"
    with pytest.raises(UserError, match="all numbers"):
        new_model(run_on(tables, tmp_path, "data.targets=[side]", "data.inputs=*", chosen))


def test_a_run_says_when_the_cap_bites(tmp_path):
    def remarks(*overrides):
        settings = ["data.targets=[size]", "data.inputs=[lab]", *overrides]
        task, _ = new_model(run_on(communities(), tmp_path, *settings))
        return encoder_remarks(task.spec, "valid")

    assert not remarks()
    assert "model.max_paths=20 capped the pairs of" in remarks("model.max_paths=20")[0]


def test_a_stopped_run_of_the_first_release_resumes_with_its_encoder(tmp_path):
    settings = ["data.targets=[size]", "data.inputs=[lab]"]
    run = run_on(communities(), tmp_path, *settings)
    stopped = replace(run, job=load_job("graphs", [f"workdir={tmp_path}"]))
    (stopped.checkpoints / "step-000000001" / "manifest.json").write_json({})
    manifest = (file := run.shards / "manifest.json").read_json()
    for shard in manifest["shards"]:
        del shard["nodes"]  # That release did not count them.
    file.write_json(manifest)

    resumed = run_on(communities(), tmp_path, *settings)
    assert (resumed.name, resumed.job.model.kind) == (stopped.name, "encoder")
    repeated = load_job("graphs", [f"data.path={run.shards}", f"workdir={tmp_path}", "repeat=2"])
    members, _ = prepare_runs(repeated, QUIET, local_executor())
    assert {member.job.model.kind for member in members} == {"composition"}
    search = load_job("graphs", [f"data.path={run.shards}", f"workdir={tmp_path}"])
    (base,), _ = prepare_runs(search, QUIET, local_executor(), is_search=True)
    assert base.job.model.kind == "composition"
    stopped.result_file.write_json({})
    assert run_on(communities(), tmp_path, *settings).job.model.kind == "composition"


def test_it_counts_the_triangles_of_regular_graphs_which_message_passing_cannot(tmp_path):
    graphs = [nx.random_regular_graph(3, 12, seed) for seed in range(120)]
    counts = [sum(nx.triangles(graph).values()) / 3 for graph in graphs]
    edges = [(number, *edge) for number, graph in enumerate(graphs) for edge in graph.edges]
    nodes = [(number, node) for number, graph in enumerate(graphs) for node in graph]
    tables = {
        "graphs": pd.DataFrame({"graph_id": range(len(graphs)), "triangles": counts}),
        "nodes": pd.DataFrame(nodes, columns=["graph_id", "node_id"]),
        "edges": pd.DataFrame(edges, columns=["graph_id", "source", "target"]),
    }
    settings = {"data.targets": ["triangles"], "data.numbers": ["triangles"], "train.steps": 120}
    settings |= {"model.layers": 1, "model.width": 16, "workdir": with_database(tmp_path)}

    result = pipeline.run("graphs", settings | {"train.rate": 1e-2}, tables)

    assert result.metrics["test_mae"] < 0.2 * result.metrics["test_trivial_mae"]
    assert result.model(tables)["prediction"].round().tolist() == counts
