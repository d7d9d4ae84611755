"""When labels of nodes, edges or hyperedges are trained on samples, and on how many seeds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline.config.job import Job
from preprocess.common.errors import UserError

if TYPE_CHECKING:
    from preprocess.shards.format import Shard, ShardManifest

# Above these sizes of one graph, a full step takes seconds and gigabytes. Labels of edges and
# hyperedges otherwise get the paper's encoder, in which an edge costs as much as a node.
MOST_NODES = 50_000
MOST_SETS = {"nodes": 1_000_000, "edges": 100_000, "hyperedges": 100_000}


def has_large_graphs(level: str | None, shards: Sequence["Shard"]) -> bool:
    """Shards of release 0.1.0 have no sizes, so what it began is never sampled."""
    return level in MOST_SETS and any(
        (shard.nodes or 0) > MOST_NODES * shard.rows
        or (shard.hyperedges or 0) > MOST_SETS[level] * shard.rows
        for shard in shards
    )


def require_sampling_fits(job: Job, level: str) -> None:
    if job.train.sampling != "sampled" and not job.train.fanout:
        return
    key = "train.sampling=sampled" if job.train.sampling == "sampled" else "train.fanout"
    if level == "graphs":
        raise UserError(
            f"{key} is for labels of nodes, edges or hyperedges; a label of a whole graph needs "
            "all of it, so lower train.micro_batch_size if a step is too large"
        )
    if job.train.sampling == "sampled" and job.model.kind != "incidence":
        raise UserError(
            f"{key} needs model.kind=incidence, since model.kind={job.model.kind} reads a whole "
            "graph for each label; leave out the settings of that model, or set train.sampling=full"
        )


def training_rows(job: Job, manifest: "ShardManifest") -> int:
    """What an epoch goes through: the shards' rows or, in a sample of graphs, the labelled ones."""
    if job.train.sampling == "sampled" and "schema" in manifest.description:
        return int(manifest.summary["counts"]["rows"]["train"])
    return manifest.rows["train"]
