import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support import small_pcqm, unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

# The tests must never reach a cluster or a server that the developer's shell points at.
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def real_data():
    if "HOT_TEST_DATA" not in os.environ:
        unavailable("HOT_TEST_DATA is not set")
    return Path(os.environ["HOT_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def pcqm(tmp_path_factory):
    return small_pcqm(tmp_path_factory.mktemp("data") / "pcqm4m-v2")
