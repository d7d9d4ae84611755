"""The commands of the guide to own code, as they stand."""

import os
import re
import subprocess

import pandas as pd
import pytest

from tests.pipeline.test_own_code import PAGE, write_code
from tests.support import with_database
from tests.support.servers import ACTIVATED

pytestmark = pytest.mark.cluster


def test_the_example_of_the_page(tmp_path):
    write_code(tmp_path)  # Its pipeline.py must not hide ours from the workers.
    with_database(tmp_path / "hot-work")
    (script,) = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
    options = {"env": os.environ | ACTIVATED, "capture_output": True, "text": True}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, **options)
    assert done.returncode == 0 and "Starting 2 CPU worker(s)" in done.stderr, done.stderr
    assert [*pd.read_csv(tmp_path / "shapes.csv")["prediction"]] == ["ring", "star"] * 80
