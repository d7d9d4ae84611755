"""From hyperedges with named members to the tables of the shards, one block at a time.

In order: `reading`, `splitting`, `numbering`, `indexing` and `tables`. A small hypergraph is one
block in memory, and goes through the same stages. The result does not depend on the blocks.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """They bound a task's memory, and do not change the shards."""

    block: int = 2**21  # members of a block of hyperedges, or cells of a block of nodes
    task_bytes: int = 2**24  # of files. An input above it is not read by the driver.
    piece_bytes: int = 2**23  # of text that is parsed at once
    sample_bytes: int = 2**20  # from which the layout is guessed
