"""Reads a user's true hyperedges for `hot evaluate`, and samples their negatives."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.tasks.hyperedges.candidates import NodeLookup
from pipeline.tasks.hyperedges.stored import StoredGraph
from preprocess.common.errors import UserError
from preprocess.settings import SPLITS, DataSettings
from preprocess.shards.format import RowNote
from preprocess.sources import ALL_ROWS_SCORED, Converted
from preprocess.sources.hypergraphs.held_out import HeldOut, first_occurrences
from preprocess.sources.hypergraphs.listing import Listing
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.pairs import count_pairs
from preprocess.sources.hypergraphs.source import HypergraphSource, numbered_rows
from preprocess.sources.hypergraphs.splits import given_splits


def source_like_training(path: str, trained: dict[str, Any]) -> HypergraphSource:
    """A model of release 0.1.0 knows its files by the fingerprint that that release gave them."""
    source = HypergraphSource(DataSettings(source="hypergraph", path=path, **trained["settings"]))
    if source.checksums()[0] == trained["content"]:
        return source
    timeless = source.without_times()
    return timeless if timeless.checksums()[0] == trained["content"] else source


def read_labelled(
    path: str, split: str, spec: dict[str, Any], stored: StoredGraph
) -> Iterator[Converted]:
    """Splits the training files as training did. Other files give their own split, or every row."""
    trained = spec["data"]
    source = source_like_training(path, trained)
    settings = source.settings
    if source.checksums()[0] != trained["content"]:
        remark = None if "split" in source.listing.hyperedges else ALL_ROWS_SCORED.format(path)
        yield replace(_by_name(source.listing, split, spec, stored, settings.seed), remark=remark)
        return
    if settings.split == "time" and "time" not in source.listing.hyperedges:
        raise UserError(f"{path} is now split by time in another way; evaluate on its shards")
    if trained["node_table"]:
        raise UserError(f"{path} was split together with data.nodes; evaluate on its shards")
    if split not in SPLITS or not len(source.hypergraph.sets[split]):
        raise UserError(f"{path} has no split {split!r}")
    yield from (source.convert(piece) for name, piece in source.pieces() if name == split)


def _by_name(
    listing: Listing, split: str, spec: dict[str, Any], stored: StoredGraph, seed: int
) -> Converted:
    types, members, roles = stored.node_types, listing.members, listing.roles
    lookup = NodeLookup(spec, types)
    is_prefixed = "type" in members and not roles and any(spec["types"])
    spellings = members["type"] + ":" + members["name"] if is_prefixed else members["name"]
    names: list[list[str]] = [[] for _ in range(len(listing.hyperedges))]
    for hyperedge, name in zip(members["hyperedge"], spellings, strict=True):
        names[hyperedge].append(name)
    if roles and sorted(roles) == sorted(spec["roles"] or []):
        names = [[row[roles.index(role)] for role in spec["roles"]] for row in names]
    elif roles and not lookup.is_positional(len(roles)):
        raise UserError(f"the model's roles are {', '.join(spec['roles'])}, not {', '.join(roles)}")
    chosen = np.arange(len(names))
    if "split" in listing.hyperedges:
        chosen = np.flatnonzero(given_splits(listing.hyperedges) == split)
    sets, errors = lookup.look_up([names[index] for index in chosen])
    rows, graph = listing.hyperedges["row"].to_numpy()[chosen], stored.graph
    sampler = NegativeSampler(types, np.union1d(graph.keys, sets.keys()))
    held_out = HeldOut(
        sampler,
        seed,
        count_pairs(graph.hyperedges, graph.copies, len(types)),
        first_occurrences(sets.keys(), graph.keys),
        None if stored.is_trained.all() else sampler.matched(stored.is_trained, stored.known_nodes),
    )
    table = numbered_rows(sets, rows[np.array([not error for error in errors], bool)])
    notes = [RowNote(row=row, reason=why) for row, why in zip(rows, errors, strict=True) if why]
    return Converted(held_out.complete(table) if len(sets) else table, notes, [])
