"""Reads a user's hyperedges as training did. For `hot evaluate`, it samples their negatives."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from pipeline.tasks.hyperedges.candidates import NodeLookup
from pipeline.tasks.hyperedges.names import NodeNames
from pipeline.tasks.hyperedges.nodes import EitherKeys
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.settings import SPLITS, DataSettings
from preprocess.shards.format import RowNote
from preprocess.sources import ALL_ROWS_SCORED, Converted
from preprocess.sources.hypergraphs.held_out import Baselines, HeldOut, first_occurrences
from preprocess.sources.hypergraphs.listing import Listing
from preprocess.sources.hypergraphs.names import column_name
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.node_sets import find
from preprocess.sources.hypergraphs.parts.folders import input_tables
from preprocess.sources.hypergraphs.parts.large_input import LargeInput
from preprocess.sources.hypergraphs.source import HypergraphSource, numbered_rows
from preprocess.sources.hypergraphs.splits import given_splits
from preprocess.tables.csv_table import as_text


def source_like_training(path: str, trained: dict[str, Any]) -> HypergraphSource:
    """A model of release 0.1.0 knows its files by the fingerprint that that release gave them."""
    source = HypergraphSource(DataSettings(source="hypergraph", path=path, **trained["settings"]))
    if source.checksums()[0] == trained["content"]:
        return source
    if trained["node_table"]:  # With its table of nodes, the file may have counted as large.
        large = HypergraphSource(source.settings)
        large.large = LargeInput(input_tables(path), None, source.settings, source.sizes)
        if large.checksums()[0] == trained["content"]:
            return large
    timeless = source.without_times()
    return timeless if timeless.checksums()[0] == trained["content"] else source


def listing_like_training(graph: str | Mapping[str, Any], spec: dict[str, Any]) -> Listing:
    """Reads a path as training read its own, or the DataFrames `hyperedges` and `nodes`."""
    settings = {"typed": bool(spec["roles"])} | spec["data"]["settings"]
    if isinstance(graph, str):
        if not ((place := Location.of(graph)).is_file() or place.is_folder()):
            raise UserError(f"the hypergraph {graph} does not exist")
        return HypergraphSource(DataSettings(source="hypergraph", path=graph, **settings)).listing
    if {*graph} - {"nodes"} != {"hyperedges"}:
        raise UserError("a hypergraph is the table `hyperedges`, with or without `nodes`")
    with TemporaryDirectory(prefix="hot-") as folder:
        for name, frame in graph.items():
            cells = frame.astype(object).where(frame.notna(), None)
            texts = {str(key): [*map(as_text, column)] for key, column in cells.items()}
            parquet.write_table(pa.table(texts), f"{folder}/{name}.parquet")
        header = {column_name(str(name)) for name in graph["hyperedges"]}
        if not {*map(column_name, settings.get("columns") or [])} <= header:
            del settings["columns"]
        kept = {key: settings[key] for key in settings.keys() & {"typed", "columns"}}
        if mark := settings.get("member_separator"):  # Lists from Python do not have it.
            has_mark = any(
                mark in str(cell) for cell in graph["hyperedges"].astype(str).to_numpy().flat
            )
            kept |= {"member_separator": mark} if has_mark else {}
        return HypergraphSource(DataSettings(source="hypergraph", path=folder, **kept)).listing


def read_labelled(
    path: str,
    split: str,
    spec: dict[str, Any],
    names: NodeNames,
    model: Any,
    baselines: Callable[[], Baselines],
) -> Iterator[Converted]:
    """Splits the training files as training did. Other files give their own split, or every row."""
    trained = spec["data"]
    source = source_like_training(path, trained)
    settings = source.settings
    if source.checksums()[0] != trained["content"]:
        remark = None if "split" in source.listing.hyperedges else ALL_ROWS_SCORED.format(path)
        lookup = NodeLookup(spec, names, model.stored.node_types)
        found = _by_name(source.listing, split, spec, lookup, model, baselines())
        yield replace(found, remark=remark)
        return
    if settings.split == "time" and "time" not in source.listing.hyperedges:
        raise UserError(f"{path} is now split by time in another way; evaluate on its shards")
    if trained["node_table"]:
        raise UserError(f"{path} was split together with data.nodes; evaluate on its shards")
    if split not in SPLITS or not len(source.hypergraph.sets[split]):
        raise UserError(f"{path} has no split {split!r}")
    yield from (source.convert(piece) for name, piece in source.pieces() if name == split)


def _by_name(
    listing: Listing,
    split: str,
    spec: dict[str, Any],
    lookup: NodeLookup,
    model: Any,
    baselines: Baselines,
) -> Converted:
    members, roles = listing.members, listing.roles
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
    rows, stored, keys = listing.hyperedges["row"].to_numpy()[chosen], model.stored, sets.keys()
    sampler = NegativeSampler(stored.node_types, EitherKeys(model.view.keys, np.unique(keys)))
    held_out = HeldOut(
        sampler,
        spec["data"]["settings"].get("seed", 0),
        baselines,
        first_occurrences(keys, keys[find(model.view.keys, keys) >= 0]),
        None if stored.all_are_trained else sampler.matched(stored.is_trained, stored.known_nodes),
    )
    table = numbered_rows(sets, rows[np.array([not error for error in errors], bool)])
    notes = [RowNote(row=row, reason=why) for row, why in zip(rows, errors, strict=True) if why]
    return Converted(held_out.complete(table) if len(sets) else table, notes, [])
