"""When the steps of hyperedge prediction read samples, and not the whole hypergraph."""

from collections.abc import Mapping
from typing import Any

from pipeline.config.job import Job
from preprocess.common.errors import UserError

# Of the pairs of members in the distinct hyperedges, which a full step counts.
SAMPLED_FROM, MAX_PAIRS = 2**20, 2**28


def turns_to_samples(job: Job, summary: Mapping[str, Any]) -> bool:
    """Whether `train.sampling=auto` samples the shards of this summary."""
    if job.task != "hyperedges" or job.train.sampling != "auto" or job.obstacle_to_sampling:
        return False
    return bool(_pairs(summary) + summary["known_nodes"] > SAMPLED_FROM)


def require_fits_full_steps(job: Job, summary: Mapping[str, Any]) -> None:
    require_few_pairs(_pairs(summary), job.obstacle_to_sampling or "set train.sampling=sampled")


def require_few_pairs(pairs: int, remedy: str) -> None:
    if pairs > MAX_PAIRS:
        raise UserError(
            f"the hyperedges have {pairs:,} pairs of members, and full steps take at most "
            f"{MAX_PAIRS:,}; {remedy}"
        )


def _pairs(summary: Mapping[str, Any]) -> int:
    return int(summary.get("their_pairs", 2 * summary["their_members"]))  # Older shards lack them.
