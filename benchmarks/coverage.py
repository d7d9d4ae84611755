"""The coverage of the job `molecules`' 90% intervals, over random splits of ESOL.

    python benchmarks/coverage.py --data ESOL_delaney-processed.csv --workdir FOLDER [KEY=VALUE]...

Each split is a line of JSON, and the last line has the means. The same command resumes.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from commands import run_hot

METRICS = ["test_coverage", "test_rmse"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=20, help="data.seed counts up to this from 0")
    parser.add_argument("settings", nargs="*", help="further settings, such as train.steps=100")
    given = parser.parse_args()
    settings = [f"data.path={given.data}", "data.targets=[measured*]", f"workdir={given.workdir}"]
    found = []
    for seed in range(given.splits):
        done = run_hot(
            "run", "molecules", *settings, *given.settings, f"data.seed={seed}", "--json"
        )
        metrics = json.loads(done.output)["metrics"]
        found.append({name: metrics[name] for name in METRICS})
        print(json.dumps({"data.seed": seed} | found[-1]), flush=True)
    summary: dict[str, float] = {"splits": len(found)}
    for name in METRICS:
        values = [each[name] for each in found]
        summary[f"mean_{name}"] = round(float(np.mean(values)), 4)
        if len(values) > 1:
            summary[f"sd_{name}"] = round(float(np.std(values, ddof=1)), 4)
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
