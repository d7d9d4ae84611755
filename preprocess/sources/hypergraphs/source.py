"""One hypergraph, in any of the field's layouts, as rows of hyperedges beside a table of nodes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.common.storage import Location, checksum, fingerprint
from preprocess.shards.format import NODES
from preprocess.shards.reader import Split
from preprocess.sources import Converted, Source
from preprocess.sources.hypergraphs.formats.detect import read_listing
from preprocess.sources.hypergraphs.formats.files import File, list_files
from preprocess.sources.hypergraphs.held_out import HeldOut, first_occurrences
from preprocess.sources.hypergraphs.listing import Listing
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.numbering import Hypergraph, number_nodes
from preprocess.sources.hypergraphs.pairs import count_pairs
from preprocess.sources.hypergraphs.splits import TIME, splits_by_time
from preprocess.sources.overview import FIRST_ROWS, Column, Overview
from preprocess.splits import describe_sample
from preprocess.tables.text import read_bytes

READER_VERSION = 1
_LOCATION_KEYS = {"source", "path", "nodes"}


class HypergraphSource(Source):
    reads_fold = True

    @property
    def draws_split(self) -> bool:
        return self.hypergraph.is_split_drawn

    def describe(self) -> dict[str, Any]:
        content, node_table = self.checksums()
        return {
            "dataset": f"hypergraph {content[:8]}",
            "content": content,
            "node_table": node_table,
            "reader_version": READER_VERSION,
            "settings": self.settings.model_dump(exclude=_LOCATION_KEYS, exclude_defaults=True),
            **({"matched_negatives": True} if self.matches_negatives else {}),
            **({} if self.hypergraph.times is None else {"timed": True}),
        }

    @cached_property
    def matches_negatives(self) -> bool:
        """Matching changes the negatives only if some node is in no training hyperedge."""
        graph = self.hypergraph
        return not graph.sets["train"].covers(len(graph.nodes)).all()

    @cached_property
    def samples_rows(self) -> bool:
        """Whether `data.max_rows` may cut a split. This must not split the hyperedges, since a file
        that is only evaluated on may be too small for that."""
        return bool(describe_sample([len(self.listing.hyperedges)], self.settings))

    def checksums(self) -> tuple[str, str | None]:
        """Of the hypergraph's files, and of `data.nodes`."""
        # A model knows its training files by the first, so that is what a new reading changes.
        parts: list[Any] = ["revised"] * self.listing.is_revised + ["by time"] * self._is_resplit()
        parts += ["sampled"] * self.samples_rows
        with self._files() as (files, nodes):
            for file in files:  # In a folder, a file's name can determine its role.
                parts.append(
                    [file.name.lower() * (len(files) > 1), checksum(read_bytes(file.path))]
                )
            return fingerprint(parts), checksum(read_bytes(nodes.path)) if nodes else None

    def _is_resplit(self) -> bool:
        """Whether release 0.1.0 split otherwise: its `auto` ignored times, and `time` cut ties."""
        hyperedges = self.listing.hyperedges
        if "time" not in hyperedges or not splits_by_time(hyperedges, self.settings):
            return False
        return self.settings.split == "auto" or bool(hyperedges["time"].duplicated().any())

    def without_times(self) -> "HypergraphSource":
        """The source as release 0.1.0 read it, which also matched no negatives, and kept the first
        rows under `data.max_rows`."""
        other, hyperedges = HypergraphSource(self.settings), self.listing.hyperedges
        other.listing = replace(
            self.listing, hyperedges=hyperedges.drop(columns="time", errors="ignore")
        )
        other.matches_negatives = other.samples_rows = False
        return other

    def summary(self) -> dict[str, Any]:
        return self.hypergraph.summary

    def overview(self) -> Overview:
        listing, graph, first_rows = self.listing, self.hypergraph, []
        for row, members in zip(
            graph.rows["train"][:FIRST_ROWS], graph.sets["train"].to_column(), strict=False
        ):
            names = graph.nodes["name"].take(members.values).to_pylist()
            first_rows.append({"row": int(row), "members": names})
        columns = [Column(name, role) for name, role in listing.columns.items()]
        return Overview(listing.layout, columns, first_rows, listing.open_guesses(self.settings))

    @cached_property
    def listing(self) -> Listing:
        with self._files() as (files, nodes):
            return read_listing(files, nodes)

    def __getstate__(self) -> dict[str, Any]:
        """Ray's tasks need only the numbered hypergraph."""
        return {name: value for name, value in vars(self).items() if name != "listing"}

    @cached_property
    def hypergraph(self) -> Hypergraph:
        return number_nodes(self.listing, self.settings, self.samples_rows)

    def pieces(self) -> Iterator[tuple[str, pa.Table]]:
        graph = self.hypergraph
        yield NODES, graph.nodes
        for split, sets in graph.sets.items():
            table = numbered_rows(sets, graph.rows[split])
            if split == "train" and graph.times is not None:
                table = table.append_column(TIME, pa.array(graph.times))
            table = table.replace_schema_metadata({"split": split})
            yield from self.cut(Split([table]), {split: np.arange(len(sets))})

    def convert(self, piece: pa.Table) -> Converted:
        if "members" not in piece.column_names:  # A rejected hyperedge has no split.
            return Converted(piece, self.hypergraph.rejected)
        split, rows = piece.schema.metadata[b"split"].decode(), piece.replace_schema_metadata()
        return Converted(rows if split == "train" else self._held_out(split).complete(rows))

    def _held_out(self, split: str) -> HeldOut:
        """Validation knows nothing of the test split, not even its nodes."""
        graph = self.hypergraph
        old, types = graph.sets["train"], graph.nodes["type"].to_numpy().astype(np.int64)
        counts = count_pairs(old, np.ones(len(old)), len(types))
        if split == "test":
            old += graph.sets["valid"]
        else:
            types = types[: graph.summary["known_nodes"]]
        keys = graph.sets[split].keys()
        sampler = NegativeSampler(types, np.union1d(old.keys(), keys))
        seed = 2 * self.settings.seed + (split == "test")
        is_trained = graph.sets["train"].covers(len(types))
        matched = sampler.matched(is_trained, graph.summary["known_nodes"])
        is_new = first_occurrences(keys, old.keys())
        return HeldOut(sampler, seed, counts, is_new, matched if self.matches_negatives else None)

    @contextmanager
    def _files(self) -> Iterator[tuple[list[File], File | None]]:
        path, nodes = self.settings.path, self.settings.nodes
        if path is None:
            raise UserError("set data.path to a hypergraph's file or folder")
        if nodes is not None and not Location.of(nodes).is_file():
            raise UserError(f"data.nodes: {nodes} is not a file")
        with (
            Location.of(path).local_copy() as local,
            Location.of(nodes).local_copy() if nodes else nullcontext() as table,
        ):
            yield list_files(local, self.settings), File(table, self.settings) if table else None


def numbered_rows(sets: NodeSets, rows: Any) -> pa.Table:
    numbers = {"row": rows, "number": np.arange(len(sets))}
    columns = {name: pa.array(values, pa.uint32()) for name, values in numbers.items()}
    return pa.table(columns | {"members": sets.to_column()})
