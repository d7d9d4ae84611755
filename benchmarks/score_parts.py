"""The memory of a job that scores Parquet parts on Ray, and its driver's CPU time.

python benchmarks/score_parts.py --model FOLDER --data SAMPLE [--rows 50000 --rows 500000] [--json]
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer
from commands import run_with_children
from pyarrow import parquet
from tables import sample_rows

from pipeline.cli.common import AsJson, Overrides, print_report

FILES = 10


def score(model: str, sample: Path, rows: int, settings: list[str]) -> dict[str, Any]:
    table = sample_rows(sample, rows, np.random.default_rng(0))
    with TemporaryDirectory(prefix="hot-") as scratch:
        (data := Path(scratch, "molecules")).mkdir()
        for index, part in enumerate(np.array_split(np.arange(rows), FILES)):
            parquet.write_table(table.take(part), data / f"part-{index:05d}.parquet")
        output = f"{scratch}/scores/"
        report = run_with_children("predict", model, str(data), "-o", output, "--ray", *settings)
        if parquet.read_table(output, columns=["idx"])["idx"] != table["idx"]:
            raise SystemExit("the rows were not each answered once, in their order")
    return {key: value for key, value in report.items() if key != "output"}


def main(
    model: Annotated[str, typer.Option(help="A model of molecules.")],
    data: Annotated[Path, typer.Option(help="PCQM4M's folder, or a sample in its layout.")],
    overrides: Overrides = None,
    rows: Annotated[list[int] | None, typer.Option(min=FILES)] = None,
    as_json: AsJson = False,
) -> None:
    jobs = [score(model, data, count, overrides or []) for count in rows or [50_000, 500_000]]
    print_report({"jobs": jobs}, as_json)


if __name__ == "__main__":
    typer.run(main)
