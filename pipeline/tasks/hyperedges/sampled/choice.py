"""Whether a job's steps read the whole hypergraph, or samples of it."""

from pipeline.config.job import Job
from preprocess.common.errors import UserError
from preprocess.shards.format import ShardManifest

# Of the pairs of members in the distinct training hyperedges, which a full step counts.
SAMPLED_FROM, MAX_PAIRS = 2**20, 2**28


def samples(job: Job, manifest: ShardManifest) -> bool:
    summary, sampling = manifest.summary, job.train.sampling
    pairs = summary.get("their_pairs", 2 * summary["their_members"])  # Older shards lack them.
    if sampling == "sampled":
        return True
    may_sample = sampling == "auto" and not job.obstacle_to_sampling
    if pairs > MAX_PAIRS and not may_sample:
        raise UserError(
            f"the training hyperedges have {pairs:,} pairs of members, and full steps take at most "
            f"{MAX_PAIRS:,}; {job.obstacle_to_sampling or 'set train.sampling=sampled'}"
        )
    return may_sample and pairs + summary["known_nodes"] > SAMPLED_FROM
