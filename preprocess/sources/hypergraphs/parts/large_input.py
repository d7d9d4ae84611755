"""An input that tasks read: it has a folder of parts, or is too large for the driver."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.common.storage import fingerprint
from preprocess.settings import DataSettings
from preprocess.shards.columns import column_matrix
from preprocess.shards.stages import Stages
from preprocess.sources.hypergraphs.listing import FEATURE, Listing
from preprocess.sources.hypergraphs.parts.folders import InputTable, input_tables
from preprocess.sources.hypergraphs.parts.plan import Plan, make_plan
from preprocess.sources.hypergraphs.stages import Sizes
from preprocess.sources.hypergraphs.stages.blocks import Blocks
from preprocess.sources.hypergraphs.stages.reading import read_blocks

MAX_BYTES_IN_MEMORY = 2**28  # of parts, for a command that needs the whole hypergraph at once


@dataclass(frozen=True)
class LargeInput:
    tables: list[InputTable]  # at `data.path`
    nodes: InputTable | None  # at `data.nodes`
    settings: DataSettings
    sizes: Sizes
    is_sample: bool = False

    @classmethod
    def find(cls, settings: DataSettings, sizes: Sizes) -> Self | None:
        tables, nodes = input_tables(settings.path, settings.nodes), input_tables(settings.nodes)
        if not tables or (settings.nodes and len(nodes) != 1):
            return None  # The reader of whole files names the fault.
        found = cls(tables, nodes[0] if nodes else None, settings, sizes)
        return None if found.can_be_read_whole and found.size <= sizes.task_bytes else found

    @property
    def _all_tables(self) -> list[InputTable]:
        return [*self.tables, *filter(None, [self.nodes])]

    @property
    def size(self) -> int:
        return sum(table.size for table in self._all_tables)

    @property
    def can_be_read_whole(self) -> bool:
        return not any(table.is_folder for table in self._all_tables)

    @cached_property
    def checksums(self) -> tuple[str, str | None]:
        named = len(self.tables) > 1  # Only then can a name determine a role.
        content = [[table.name.lower() * named, table.checksum()] for table in self.tables]
        return fingerprint(["in tasks", content]), self.nodes.checksum() if self.nodes else None

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.tables, self.nodes, self.settings, self.sizes)

    def blocks(self, stages: Stages) -> Blocks:
        return read_blocks(self.plan, self.settings, stages, self.sizes, self.is_sample)

    def sample(self) -> Self:
        return replace(self, is_sample=self.size > self.sizes.task_bytes)

    def require_fits_in_memory(self) -> None:
        if self.size > MAX_BYTES_IN_MEMORY and not (self.can_be_read_whole or self.is_sample):
            raise UserError(
                f"{self.settings.path} has {self.size:,} bytes, and this command holds at most "
                f"{MAX_BYTES_IN_MEMORY:,} bytes of parts in memory; give it shards instead"
            )

    def listing(self) -> Listing:
        """All its pieces, joined in this process."""
        self.require_fits_in_memory()
        blocks = self.blocks(stages := Stages())
        rows, nodes = (
            pa.concat_tables(block.read(stages.store) for block in each)
            for each in (blocks.hyperedges, blocks.nodes)
        )
        declared = nodes.select(["name", "alias", "type"]).to_pandas()
        declared = declared[
            [key for key in declared if key == "name" or declared[key].ne("").any()]
        ]
        if features := [FEATURE + name for name in blocks.about["features"]]:
            values = column_matrix(nodes["features"]).astype(np.float64)
            declared = declared.join(pd.DataFrame(values, columns=features))
        about, nothing = blocks.about, pd.DataFrame()
        listing = Listing(about["layout"], nothing, nothing, about["roles"], declared)
        return listing.with_rows(rows).noting(*about["remarks"])
