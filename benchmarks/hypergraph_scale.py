"""Where `hot preprocess hypergraph` spends its CPU time and memory, on generated Parquet parts.

python benchmarks/hypergraph_scale.py FOLDER [--incidences 10000000] [KEY=VALUE]...
"""

import json
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import typer
from commands import HOT, MIB
from generated import generate

from pipeline.cli.common import Overrides

INCIDENCES_OF_A_NODE, INCIDENCES_OF_A_HYPEREDGE, INCIDENCES_OF_A_PART = 10, 5, 100_000
SAMPLE_SECONDS, SAMPLES_OF_ALL_MEMORY = 0.25, 12  # The memory of all processes is slow to read.


def measure(*arguments: str) -> dict[str, object]:
    """The report, with sampled CPU seconds by kind of process, and peak memory. That of the driver
    is resident, and that of all is the proportional set size, so that shared pages count once."""
    start, seconds, kinds, peaks = time.monotonic(), {}, {}, Counter()
    with psutil.Popen([HOT, *arguments, "--json"], stdout=subprocess.PIPE) as driver:
        family, samples = [], 0
        while driver.poll() is None:
            with suppress(psutil.Error):
                family = [driver, *driver.children(recursive=True)]
            sizes = Counter()
            for process in family:
                with suppress(psutil.Error):
                    seconds[process.pid] = sum(process.cpu_times()[:2])
                    kinds[process.pid] = _kind(process, driver, kinds.get(process.pid))
                    sizes["driver"] += process.memory_info().rss * (process is driver)
                    if not samples % SAMPLES_OF_ALL_MEMORY:
                        sizes["all"] += process.memory_full_info().pss
            peaks, samples = peaks | sizes, samples + 1
            time.sleep(SAMPLE_SECONDS)
        if driver.returncode:
            raise SystemExit(f"hot {arguments[0]} ended with status {driver.returncode}")
        report = json.load(driver.stdout)
    spent = Counter()
    for process, kind in kinds.items():
        spent[kind] += seconds[process]
    return report | {
        "seconds": round(time.monotonic() - start),
        "cpu_seconds": {kind: round(each, 1) for kind, each in spent.items()},
        "share_in_tasks": round(spent["tasks"] / spent.total(), 3),
        "peak_mib": {kind: size // MIB for kind, size in peaks.items()},
    }


def _kind(process: psutil.Process, driver: psutil.Process, earlier: str | None) -> str:
    """A worker is named for what it runs. One that has never run a task counts as Ray's own."""
    if process is driver:
        return "driver"
    title = " ".join(process.cmdline())
    runs_task = title.startswith("ray::") and "Map" in title
    return "tasks" if runs_task or earlier == "tasks" else "ray"


def main(folder: Path, overrides: Overrides = None, incidences: int = 10_000_000) -> None:
    """FOLDER must be new. The numbers of incidences, nodes and hyperedges are approximate."""
    nodes, hyperedges = incidences // INCIDENCES_OF_A_NODE, incidences // INCIDENCES_OF_A_HYPEREDGE
    written = generate(folder / "parts", nodes, hyperedges, -(-incidences // INCIDENCES_OF_A_PART))
    job = ["hypergraph", f"data.path={folder / 'parts'}", f"workdir={folder}", "executor=ray"]
    report = measure("preprocess", *job, *(overrides or []))
    size = sum(file.stat().st_size for file in Path(report["shards"]).glob("*.arrow"))
    print(json.dumps({"incidences": written, "shard_mib": size // MIB} | report))


if __name__ == "__main__":
    typer.run(main)
