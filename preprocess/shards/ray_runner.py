"""Runs stages as Ray Data operators. It needs a running Ray.

What a sender has for one group travels as one row, an encoded table. So Ray Data's group-by moves,
spills and recovers a few large cells, and never hashes or sorts the hyperedges one by one.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from preprocess.common.errors import UserError
from preprocess.common.release import require_release, this_host
from preprocess.shards.format import encode_shard
from preprocess.shards.stages import Facts, Receive, Send, Task, parcels
from preprocess.shards.store import FolderStore

SHUFFLED_AT_ONCE = 2**28  # bytes in one task; Ray's default is four times that
_PARCEL = pa.schema(
    {"group": pa.int64(), "sender": pa.int64(), "rows": pa.large_binary(), "error": pa.string()}
)
_OUTCOME = pa.schema({"index": pa.int64(), "facts": pa.string(), "error": pa.string()})
_WHOLE_BLOCKS: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}


@dataclass(frozen=True)
class RayRunner:
    store: FolderStore
    release: str  # of the driver

    def map(self, task: Task, count: int) -> list[Facts]:
        def run(indices: pa.Table) -> pa.Table:
            outcomes = [self._outcome(task, index) for index in indices["id"].to_pylist()]
            return pa.Table.from_pylist(outcomes, _OUTCOME)

        return _collect(_indices(count).map_batches(run, **_WHOLE_BLOCKS))

    def group_by(self, send: Send, senders: int, receive: Receive, groups: int) -> list[Facts]:
        def pack(indices: pa.Table) -> pa.Table:
            packed: list[dict[str, Any]] = []
            for sender in indices["id"].to_pylist():
                with self._reporting(failure := {"group": 0, "sender": sender}):
                    for group, rows in parcels(send, sender, groups):
                        packed += [{"group": group, "sender": sender, "rows": encode_shard(rows)}]
                packed += [failure] * ("error" in failure)
            return pa.Table.from_pylist(packed, _PARCEL)

        def unpack(packed: pa.Table) -> pa.Table:
            if len(errors := packed["error"].drop_null()):
                return pa.Table.from_pylist([{"error": errors[0].as_py()}], _OUTCOME)
            cells = (packed["rows"][i] for i in packed["sender"].to_numpy().argsort())
            rows = pa.concat_tables(pa.ipc.open_file(c.as_buffer()).read_all() for c in cells)
            outcome = self._outcome(lambda group: receive(group, rows), packed["group"][0].as_py())
            return pa.Table.from_pylist([outcome], _OUTCOME)

        sent = _indices(senders).map_batches(pack, **_WHOLE_BLOCKS)
        # The rows of one sender are about what one task should hold.
        grouped = sent.groupby("group", num_partitions=min(groups, senders))
        return _collect(grouped.map_groups(unpack, batch_format="pyarrow"))

    def on_each_host(self, action: Callable[[], None]) -> None:
        task = ray.remote(num_cpus=0)(lambda: action())
        hosts = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        places = (NodeAffinitySchedulingStrategy(host, soft=True) for host in hosts)
        ray.get([task.options(scheduling_strategy=place).remote() for place in places])

    def _outcome(self, task: Task, index: int) -> dict[str, Any]:
        outcome: dict[str, Any] = {"index": index}
        with self._reporting(outcome):
            require_release(self.release, this_host())
            self.store.require_shared()
            outcome["facts"] = json.dumps(task(index))
        return outcome

    @contextmanager
    def _reporting(self, outcome: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:  # Ray Data would bury the message in tracebacks.
            outcome["error"] = str(error)


def _indices(count: int) -> ray.data.Dataset:
    indices = ray.data.range(count, override_num_blocks=count)
    indices.context.shuffle_input_batch_bytes = SHUFFLED_AT_ONCE
    return indices


def _collect(outcomes: ray.data.Dataset) -> list[Facts]:
    facts = {}
    for batch in outcomes.iter_batches(prefetch_batches=0, **_WHOLE_BLOCKS):
        for outcome in batch.to_pylist():  # type: ignore[union-attr]
            if outcome["error"]:
                raise UserError(outcome["error"])
            facts[outcome["index"]] = json.loads(outcome["facts"])
    return [facts[index] for index in sorted(facts)]
