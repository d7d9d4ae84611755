"""The driver's CPU time to read and split a table of molecules, alone and with Ray tasks.

python benchmarks/table_split.py --data TABLE [--rows 100000] [--json]

TABLE has a column `smiles`, and its labels are made up. Only 100 rows of each split are featurised,
since tasks do that in any case.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from commands import run_hot

from pipeline.cli.common import AsJson, print_report


def main(
    data: Annotated[Path, typer.Option(help="A CSV file of molecules.")],
    rows: Annotated[int, typer.Option(min=1)] = 100_000,
    as_json: AsJson = False,
) -> None:
    table = pd.read_csv(data, usecols=["smiles"], nrows=rows)
    table["label"] = np.random.default_rng(0).normal(size=len(table))
    report, manifests = {"rows": len(table)}, set()
    with TemporaryDirectory(prefix="hot-") as scratch:
        table.to_csv(file := Path(scratch, "table.csv"), index=False)
        for executor in ("local", "ray"):
            settings = [f"data.path={file}", "data.max_rows=100", f"workdir={scratch}/{executor}"]
            done = run_hot("preprocess", "molecules", *settings, f"executor={executor}", "--json")
            manifests.add(Path(json.loads(done.output)["shards"], "manifest.json").read_text())
            report[executor] = {"driver_cpu_seconds": done.cpu_seconds, "driver_mib": done.peak_mib}
    print_report(report | {"same_shards": len(manifests) == 1}, as_json)


if __name__ == "__main__":
    typer.run(main)
