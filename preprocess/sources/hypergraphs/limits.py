"""Limits on the size of a hypergraph."""

from preprocess.common.errors import UserError

MAX_NODES = 2**31 - 1
MAX_ROWS = 2**32 - 1  # Shards hold the number of a row in 32 bits.
MAX_NODES_IN_MEMORY = 2**24  # that a file only counts, and its reader then lists
MAX_ROLES = 16
MAX_TYPES = 1024


def require_at_most(limit: int, found: float, what: str) -> None:
    if found > limit:
        raise UserError(f"there are {int(found):,} {what}, and the limit is {limit:,}")
