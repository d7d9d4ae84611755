import json
import re
import runpy
import sys

import pytest
import torch

import hot
from tests.support import ROOT

PAGE = (ROOT / "docs/guides/library.md").read_text()
REFERENCE = (ROOT / "docs/reference/python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_an_example_runs_and_meets_its_own_assertion(number):
    assert "\nassert " in EXAMPLES[number]
    torch.manual_seed(0)
    exec(EXAMPLES[number], {})


def test_the_page_has_examples_and_names_every_export():
    assert len(EXAMPLES) >= 3
    assert [name for name in hot.__all__ if f"`{name}" not in REFERENCE] == []


def test_the_scaling_benchmark_finds_linear_memory(monkeypatch, capsys, tmp_path):
    sizes = ["--kernel", "100", "1000", "--softmax", "50", "--seconds", "0"]
    sizes += ["--composition", "600", "1200"]
    monkeypatch.setattr(sys, "argv", ["", *sizes, "--json", "--plot", str(tmp_path / "plot.png")])
    runpy.run_path(str(ROOT / "benchmarks/scaling.py"), run_name="__main__")
    memory = [point["mebibytes"] for point in json.loads(capsys.readouterr().out)]
    assert 5 < memory[1] / memory[0] <= 11 and 5 < memory[3] / memory[2] <= 11
    assert 1.5 < memory[7] / memory[6] <= 2.4 and 1.5 < memory[9] / memory[8] <= 2.4
    assert (tmp_path / "plot.png").stat().st_size
