from dataclasses import replace

from pipeline import registry
from pipeline.model_files import StoredModel
from pipeline.tracking import open_run
from tests.pipeline.test_inference import untrained
from tests.support import small_run


def test_a_checkpoint_does_not_take_the_final_versions_place(pcqm, tmp_path):
    run = small_run(pcqm, tmp_path)
    checkpoint = untrained(run)
    checkpoint.write(run.model)
    run_id = open_run(run.job, checkpoint.origin)

    def register(model, **metrics):
        return registry.register(run.job, model, "m", run_id, metrics)

    assert register(checkpoint) == "models:/m/1"
    assert register(StoredModel.read(run.model), valid_mae=0.5) == "models:/m/1"
    changed = replace(checkpoint, weights={k: v + 1 for k, v in checkpoint.weights.items()})
    assert register(changed, valid_mae=0.25) == "models:/m/2"
    assert register(checkpoint) == "models:/m/1"
    metrics = [version["metrics"] for version in registry.list_versions(run.job)]
    assert metrics == [{"valid_mae": 0.5}, {"valid_mae": 0.25}]
