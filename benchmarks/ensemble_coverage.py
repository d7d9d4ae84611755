"""The coverage of an ensemble's 90% intervals, on rows of ESOL that no member was given.

    python benchmarks/ensemble_coverage.py --data ESOL.csv --workdir FOLDER [KEY=VALUE]...

Each draw sets 30% of the rows aside, trains `--repeat` on the others, and prints a line of JSON.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from commands import run_hot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("settings", nargs="*", help="further settings, such as train.steps=100")
    given = parser.parse_args()
    given.workdir.mkdir(parents=True, exist_ok=True)
    table, workdir = pd.read_csv(given.data), f"workdir={given.workdir}"
    known, new = given.workdir / "known.csv", given.workdir / "new.csv"
    for draw in range(given.draws):
        aside = table.sample(frac=0.3, random_state=draw)
        aside.to_csv(new, index=False)
        table.drop(aside.index).to_csv(known, index=False)
        settings = [f"data.path={known}", "data.targets=[measured*]", f"repeat={given.repeat}"]
        done = run_hot("run", "molecules", *settings, workdir, *given.settings, "--json")
        report = json.loads(done.output)
        done = run_hot("evaluate", report["model_uri"], str(new), "--split=test", workdir, "--json")
        found = {"ensemble": json.loads(done.output)["metrics"]["test_coverage"]}
        found["members, on their own test splits"] = report["mean"]["test_coverage"]
        print(json.dumps({"draw": draw} | found), flush=True)


if __name__ == "__main__":
    main()
