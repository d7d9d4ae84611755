"""A hypergraph with its nodes still named as in the files. Every format's reader returns one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array, list_column, whole_column
from preprocess.sources.overview import Guess

FEATURE = "feature "  # begins the name of a feature's column


class Blanks(NamedTuple):
    """What decides whether names such as `NA` are blanks or nodes."""

    are_found: bool = False
    are_among_ids: bool = True  # All other names are integers.
    pad_a_row: bool = False

    @property
    def are_dropped(self) -> bool:
        return self.are_among_ids or self.pad_a_row


@dataclass(frozen=True)
class Listing:
    layout: str  # how the files were read, for the user
    # `row`, its line or number in the file; perhaps `split` and `time`
    hyperedges: pd.DataFrame
    members: pd.DataFrame  # `hyperedge`, its index above; `name`; perhaps `type`
    roles: list[str] | None = None  # if each hyperedge has one member of each type, in this order
    # Nodes that are declared: `name`; perhaps `type`, `alias` and features
    nodes: pd.DataFrame = field(default_factory=lambda: pd.DataFrame({"name": []}, dtype=str))
    attributes: tuple[pd.DataFrame, ...] = ()  # of HIF's nodes, by id, and of its hyperedges
    remarks: tuple[str, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)  # each column's role in a table
    guesses: dict[str, str] = field(default_factory=dict)  # by the `data.` key that overrides each
    # Whether release 0.1.0 may have read these files otherwise. It changes the fingerprint.
    is_revised: bool = False
    blanks: Blanks = field(default_factory=Blanks)

    @classmethod
    def of_lists(
        cls,
        layout: str,
        rows: Iterable[int],
        names: Sequence[Sequence[str]],
        roles: list[str] | None = None,
    ) -> "Listing":
        sizes = np.fromiter(map(len, names), np.int64)
        flat = pd.Series([*chain.from_iterable(names)], dtype=str)
        return cls.of_runs(layout, np.fromiter(rows, np.int64), sizes, flat, roles)

    @classmethod
    def of_runs(
        cls, layout: str, rows: Array, sizes: Array, names: pd.Series, roles: list[str] | None
    ) -> "Listing":
        """Each of the rows has the next `sizes` of the names."""
        members = names.to_frame("name")
        members["hyperedge"] = np.arange(len(sizes)).repeat(sizes)
        if roles:
            members["type"] = np.tile(roles, len(sizes))
        return cls(layout, pd.DataFrame({"row": rows}), members, roles)

    def noting(self, *remarks: str, is_revised: object = False, **guesses: str) -> "Listing":
        """Adds to the account of how the files were read."""
        remarks, guesses = self.remarks + remarks, guesses | self.guesses
        is_revised = bool(self.is_revised or is_revised)
        return replace(self, remarks=remarks, guesses=guesses, is_revised=is_revised)

    def open_guesses(self, settings: DataSettings) -> list[Guess]:
        unset = [key for key in self.guesses if getattr(settings, key) is None]
        return [Guess(key.replace("_", " "), self.guesses[key], f"data.{key}") for key in unset]

    def with_columns(self, **columns: object) -> "Listing":
        return replace(self, hyperedges=self.hyperedges.assign(**columns))

    def names(self) -> pa.Table:
        """Of the members: `name`, and perhaps `type`."""
        names = self.members.filter(["name", "type"])
        return pa.table({key: as_text_column(cells) for key, cells in names.items()})

    def member_order(self) -> tuple[Array, Array]:
        """The order that puts each hyperedge's members together, and the hyperedges' sizes."""
        owners = self.members["hyperedge"].to_numpy(np.int64)
        return owners.argsort(kind="stable"), np.bincount(owners, minlength=len(self.hyperedges))

    def to_table(self, columns: list[str] | None = None) -> pa.Table:
        """A row for each hyperedge: its `columns`, and the lists `names` and perhaps `types`."""
        frame = self.hyperedges.reindex(columns=columns)
        table = {key: as_text_column(cells) for key, cells in frame.drop(columns="row").items()}
        table["row"] = frame["row"].to_numpy(np.int64)
        order, sizes = self.member_order()
        names = self.names().take(order)
        lists = {f"{k}s": list_column(sizes, whole_column(names[k])) for k in names.column_names}
        return pa.table(table | lists)

    def with_rows(self, table: pa.Table) -> "Listing":
        """The inverse of `to_table`."""
        lists = {k: whole_column(table[k]) for k in ("names", "types") if k in table.column_names}
        members = pa.table({key[:-1]: each.flatten() for key, each in lists.items()}).to_pandas()
        members["hyperedge"] = np.arange(len(table)).repeat(lists["names"].value_lengths())
        return replace(self, hyperedges=table.drop_columns([*lists]).to_pandas(), members=members)


def as_text_column(cells: pd.Series) -> pa.Array:
    texts = cells.astype(object) if cells.dtype.kind == "f" else cells  # as when all are missing
    return whole_column(pa.array(texts, pa.large_string(), from_pandas=True)).fill_null("")


def join_splits(parts: Mapping[str | None, Listing]) -> Listing:
    """Joins the listings of files that each hold one split. One under None holds them all."""
    if None in parts:
        return parts[None]
    first, *others = listings = [part.with_columns(split=name) for name, part in parts.items()]
    for other in others:
        if (other.roles, "type" in other.members) != (first.roles, "type" in first.members):
            raise UserError(f"the splits' files differ: {first.layout}, and {other.layout}")
    starts = np.cumsum([0, *(len(part.hyperedges) for part in listings)])
    members = [
        part.members.assign(hyperedge=part.members["hyperedge"] + start)
        for part, start in zip(listings, starts, strict=False)
    ]
    nodes = pd.concat([part.nodes for part in listings])
    return replace(
        first,
        hyperedges=pd.concat([part.hyperedges for part in listings], ignore_index=True),
        members=pd.concat(members, ignore_index=True),
        nodes=nodes.drop_duplicates(),
        attributes=(),
        is_revised=any(part.is_revised for part in listings),
    )
