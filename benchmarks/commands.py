"""Runs the `hot` command as a user would, and measures it from outside."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

HOT = str(Path(sys.executable).with_name("hot"))
MIB = 2**20
SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float  # from start to exit
    peak_mib: int  # sampled resident memory, without that of the command's children
    cpu_seconds: float  # sampled, and without its children's too


def run_hot(*arguments: str | Path) -> Finished:
    # The kernel's own peak, `ru_maxrss`, would include the memory of this process at the fork.
    start, peak, cpu_seconds = time.monotonic(), 0, 0.0
    with psutil.Popen([HOT, *arguments], stdout=subprocess.PIPE, text=True) as command:
        output = None
        while output is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, command.memory_info().rss)
                cpu_seconds = sum(command.cpu_times()[:2])
            with suppress(subprocess.TimeoutExpired):
                output, _ = command.communicate(timeout=SAMPLE_SECONDS)
    if command.returncode:
        raise SystemExit(f"hot {arguments[0]} ended with status {command.returncode}")
    return Finished(output, time.monotonic() - start, peak // MIB, cpu_seconds)


def run_with_children(*arguments: str) -> dict[str, Any]:
    """The report, with the time and the peak memory of all its processes.

    Memory is the proportional set size, so that shared pages count once.
    """
    start, peak, driver_peak, driver_cpu = time.monotonic(), 0, 0, 0.0
    with psutil.Popen([HOT, *arguments, "--json"], stdout=subprocess.PIPE) as driver:
        while driver.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [driver, *driver.children(recursive=True)]
                sizes = [process.memory_full_info().pss for process in family]
                peak, driver_peak = max(peak, sum(sizes)), max(driver_peak, sizes[0])
                driver_cpu = sum(driver.cpu_times()[:2])
            time.sleep(1)
        report = json.load(driver.stdout)
    return report | {
        "seconds": round(time.monotonic() - start),
        "peak_mib": peak // MIB,
        "driver_peak_mib": driver_peak // MIB,
        "driver_cpu_seconds": round(driver_cpu, 1),
    }
