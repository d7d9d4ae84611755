"""A user's true hyperedges for `hot evaluate`, as rows that hold their negatives."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.tasks.hyperedges.candidates import Directory
from pipeline.tasks.hyperedges.stored import StoredGraph
from preprocess.errors import UserError
from preprocess.hypergraph.held_out import HeldOut
from preprocess.hypergraph.negatives import NegativeSampler
from preprocess.hypergraph.pairs import count_pairs
from preprocess.settings import DataSettings
from preprocess.shards import RowNote
from preprocess.sources import Converted
from preprocess.sources.hypergraph import HypergraphSource, numbered_rows


def read_labelled(
    path: str, split: str, spec: dict[str, Any], stored: StoredGraph
) -> Iterator[Converted]:
    """A split of the files that the model was trained on, or every hyperedge of others."""
    settings = DataSettings(source="hypergraph", path=path, **spec["data"]["settings"])
    source = HypergraphSource(settings)
    if source.describe()["content"] == spec["data"]["content"]:
        if not (pieces := [piece for name, piece in source.pieces() if name == split]):
            raise UserError(f"{path} has no split {split!r}")
        yield from map(source.convert, pieces)
        return
    listing, types = source.listing(), stored.node_types
    names: list[list[str]] = [[] for _ in range(len(listing.hyperedges))]
    members = listing.members
    is_prefixed = "type" in members and not listing.roles and len(spec["types"]) > 1
    spellings = members["type"] + ":" + members["name"] if is_prefixed else members["name"]
    for hyperedge, name in zip(members["hyperedge"], spellings, strict=True):
        names[hyperedge].append(name)
    if listing.roles and spec["roles"] and sorted(listing.roles) == sorted(spec["roles"]):
        names = [[row[listing.roles.index(role)] for role in spec["roles"]] for row in names]
    sets, errors = Directory(spec, types).look_up(names)
    rows, graph = listing.hyperedges["row"].to_numpy(), stored.graph
    sampler = NegativeSampler(types, np.union1d(graph.keys, sets.keys()))
    counts = count_pairs(graph.hyperedges, graph.copies, len(types))
    table = numbered_rows(sets, rows[np.array([not error for error in errors], bool)])
    yield Converted(
        HeldOut(sampler, settings.seed, counts, graph.keys).complete(table) if len(sets) else table,
        [RowNote(row=row, reason=error) for row, error in zip(rows, errors, strict=True) if error],
        [],
    )
