"""Finds ROOT files of jets, and reads their branches a piece at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa
import uproot

from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.shards.columns import list_column
from preprocess.sources.sets.tracks import VERTEX, is_per_track

TREE = "tree"
FOLDER_DEPTH = 2  # A folder may have one for each split.


def is_root(file: Location) -> bool:
    with file.open() as content:
        return content.read(5) == b"root\0"


def root_files(location: Location) -> list[Location]:
    """The file itself, or those of a folder in the order of their names."""
    if not location.is_folder() and not location.is_file():
        raise UserError(f"{location} does not exist")
    if not (files := _search(location, FOLDER_DEPTH)):
        found = "holds no" if location.is_folder() else "is not a"
        raise UserError(f"{location} {found} ROOT file")
    return files


def count_jets(file: Location) -> int:
    with _as_user_error(file), file.open() as content, uproot.open(content) as folder:
        return int(_tree_in(folder, file).num_entries)


def read_jets(
    files: list[Location], branches: list[str], rows: int
) -> Iterator[tuple[Location, pa.Table]]:
    """Pieces of up to `rows` jets. Their column `row` counts through all the files."""
    done = 0
    for file in files:
        with _as_user_error(file), file.open() as content, uproot.open(content) as folder:
            tree = _tree_in(folder, file)
            if missing := [name for name in branches if name not in tree.keys()]:  # noqa: SIM118
                raise UserError(f"{file} has no branch {', '.join(missing)}")
            for start in range(0, tree.num_entries, rows):
                jets = tree.arrays(filter_name=branches, entry_start=start, entry_stop=start + rows)
                columns = {name: _column(jets[name], name, file) for name in branches}
                yield file, pa.table({"row": done + np.arange(len(jets)), **columns})
                done += len(jets)


def _search(location: Location, depth: int) -> list[Location]:
    if location.is_file():  # A damaged .root file must be reported, not skipped.
        return [location] if location.name.lower().endswith(".root") or is_root(location) else []
    return [file for child in location.children() if depth for file in _search(child, depth - 1)]


def _tree_in(folder: Any, file: Location) -> Any:
    names = folder.keys(filter_classname=["TTree", "ROOT::RNTuple"], cycle=False)
    if TREE not in names and len(names) != 1:
        raise UserError(f"{file} needs one tree, or one called {TREE!r}; it has {names or 'none'}")
    return folder[TREE if TREE in names else names[0]]


def _column(branch: Any, name: str, file: Location) -> pa.Array:
    if branch.ndim != 1 + is_per_track(name):
        wanted = "a list of numbers" if is_per_track(name) else "one number"
        raise UserError(f"{file}: {name} should hold {wanted} for each jet, not {branch.type}")
    with np.errstate(over="ignore"):  # That jet is rejected later, by name.
        kind = np.float64 if name == VERTEX else np.float32
        values = pa.array(ak.to_numpy(ak.ravel(branch)).astype(kind))
    return list_column(ak.to_numpy(ak.num(branch)), values) if is_per_track(name) else values


@contextmanager
def _as_user_error(file: Location) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # uproot and its codecs have no common class of error.
        reason = " ".join(str(error).split())[:160]
        raise UserError(f"{file} is damaged, or is not a ROOT file: {reason}") from error
