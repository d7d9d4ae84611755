import re

from tests.support import ROOT


def test_the_examples_in_the_layers_page_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layers.md").read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})
