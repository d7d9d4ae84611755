"""What a command that may start Ray runs in: a log for the libraries' chatter, and a cluster."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.cluster import Cluster
from pipeline.console import Console, chatter_to
from pipeline.settings import Places


@contextmanager
def session(places: Places, min_cpus: int) -> Iterator[tuple[Console, Cluster]]:
    log = places.local / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    with chatter_to(log) as console, Cluster(min_cpus).session() as cluster:
        console.say(f"Log: {log}")
        yield console, cluster
