"""Jets from ROOT files, with their vertices as hyperedges of tracks."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.common.storage import Location, fingerprint, stream_checksum
from preprocess.settings import SPLITS
from preprocess.shards.columns import Array
from preprocess.shards.format import RowNote
from preprocess.sources import Converted, Source
from preprocess.sources.overview import FIRST_ROWS, Column, Guess, Overview
from preprocess.sources.sets.root_files import count_jets, read_jets, root_files
from preprocess.sources.sets.tracks import FEATURES, FLAVOUR, VERTEX, convert_jets, jet_keys
from preprocess.splits import assign_fold, describe_sample, require_no_fold, sample_rows
from preprocess.tables.split_names import splits_of_files

READER_VERSION = 1
BRANCHES = [*FEATURES, VERTEX, FLAVOUR]
COPY_OF = "copy_of"  # In a piece: the row of the same jet in another split, or -1.


class JetSource(Source):
    reads_fold = True
    checked_rows = 50_000

    @property
    def draws_split(self) -> bool:
        return not any(self.files.values())

    def describe(self) -> dict[str, Any]:
        content = fingerprint([[split, _checksum(file)] for file, split in self.files.items()])
        keys = {"seed", "valid_share", "test_share", "fold"}
        splits = self._splits() if self.settings.max_rows else np.zeros(0, str)
        return {
            "dataset": f"jets {content[:8]}",
            "content": content,
            "reader_version": READER_VERSION,
            "settings": self.settings.model_dump(include=keys, exclude_defaults=True),
            **describe_sample(((splits == split).sum() for split in SPLITS), self.settings),
        }

    @cached_property
    def files(self) -> dict[Location, str | None]:
        """Maps each file to the split that its name or its folder's name states, if any."""
        if self.settings.path is None:
            raise UserError("set data.path to a ROOT file of jets, or to a folder of them")
        files = root_files(Location.of(self.settings.path).ensure_reachable())
        if self.settings.split == "random":
            return dict.fromkeys(files)
        if any(named := splits_of_files([file.below[1:] for file in files])):
            require_no_fold(self.settings)
        return dict(zip(files, named, strict=True))

    def pieces(self) -> Iterator[tuple[str, pa.Table]]:
        is_kept = np.zeros(len(splits := self._splits()), bool)
        for split in SPLITS:
            is_kept[sample_rows(np.flatnonzero(splits == split), self.settings)] = True
        firsts: dict[int, tuple[str, int]] = {}  # each jet's first split and row

        def with_copies(split: str, jets: pa.Table) -> pa.Table:
            rows = zip(jet_keys(jets), jets["row"].to_pylist(), strict=True)
            found = (firsts.setdefault(key, (split, row)) for key, row in rows)
            return jets.append_column(COPY_OF, [[-1 if s == split else row for s, row in found]])

        for _, piece in read_jets([*self.files], BRANCHES, self.settings.shard_rows):
            rows = piece["row"].to_numpy()
            for split in SPLITS:
                if (is_wanted := is_kept[rows] & (splits[rows] == split)).any():
                    yield split, with_copies(split, piece.filter(is_wanted))

    def convert(self, piece: pa.Table) -> Converted:
        is_copy = piece[COPY_OF].to_numpy() >= 0
        done = convert_jets(piece.filter(~is_copy).drop_columns(COPY_OF))
        notes = [
            RowNote(row=jet["row"], reason=f"it repeats jet {jet[COPY_OF]} of another split")
            for jet in piece.select(["row", COPY_OF]).filter(is_copy).to_pylist()
        ]
        return Converted(done.table, sorted(done.rejected + notes, key=lambda note: note.row))

    def summary(self) -> dict[str, Any]:
        files = Counter(split or "splitting at random" for split in self.files.values())
        remarks = [f"Read {count} file(s) for {split}." for split, count in files.items()]
        if max_rows := self.settings.max_rows:
            remarks.append(f"Each split keeps at most {max_rows:,} jets, drawn at random.")
        return {"remarks": remarks}

    def overview(self) -> Overview:
        columns = [Column(name, "feature", "number") for name in FEATURES]
        columns += [Column(VERTEX, "target", "id"), Column(FLAVOUR, "reported", "classes")]
        first = islice(read_jets([*self.files], [VERTEX, FLAVOUR], FIRST_ROWS), 1)
        is_named = any(self.files.values())
        return Overview(
            f"{len(self.files)} ROOT file(s) with a jet in each row",
            columns,
            [row for _, piece in first for row in piece.to_pylist()],
            [Guess("splits", "from the files' names", "data.split=random")] if is_named else [],
        )

    def _splits(self) -> Array:
        """[jets of all files] Each jet is a group of its own."""
        settings, given = self.settings, set(self.files.values())
        sizes = {file: count_jets(file) for file in self.files}
        if settings.fold:
            return assign_fold(range(sum(sizes.values())), settings)
        test = settings.test_share if None in given else 0
        valid = 0 if "valid" in given else settings.valid_share * (1 - test)
        random, shares = np.random.RandomState(settings.seed), [1 - valid - test, valid, test]
        of_files = [
            random.choice(SPLITS, sizes[file], p=shares)
            if split in (None, "train")
            else np.full(sizes[file], split)
            for file, split in self.files.items()
        ]
        return np.concatenate(of_files)


def _checksum(file: Location) -> str:
    with file.open() as content:
        return stream_checksum(content)
