"""DHNE's pair of `.npz` files: typed tuples whose ids start at 0 in each column."""

import io
import zipfile
import zlib
from dataclasses import replace

import numpy as np
import pandas as pd

from preprocess.common.errors import UserError
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.formats.files import File
from preprocess.sources.hypergraphs.limits import MAX_NODES_IN_MEMORY, require_at_most
from preprocess.sources.hypergraphs.listing import Listing, join_splits
from preprocess.tables.text import read_bytes, require_size

KEYS = {"train_data": "train", "valid_data": "valid", "test_data": "test"}


def read_dhne(files: list[File]) -> Listing:
    parts: dict[str, Listing] = {}
    for file in files:
        arrays = _arrays(file)
        for key in sorted(arrays.keys() & KEYS):
            if KEYS[key] in parts:
                raise UserError(f"{file.name} is the second file with {key}; keep one")
            parts[KEYS[key]] = _listing(f"{file.name}, {key}", arrays[key], arrays.get("nums_type"))
    if "train" not in parts:
        raise UserError(f"{files[0].name} has no array train_data; give the folder with both files")
    return join_splits({split: parts[split] for split in KEYS.values() if split in parts})


def _arrays(file: File) -> dict[str, Array]:
    """Other keys are never opened; one of MovieLens's is a pickle."""
    try:
        with np.load(io.BytesIO(read_bytes(file.path)), allow_pickle=False) as archive:
            require_size(file.path, sum(entry.file_size for entry in archive.zip.infolist()))
            arrays = {key: archive[key] for key in [*KEYS, "nums_type"] if key in archive}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file.name} is not an .npz file of plain numbers: {error}") from error
    if not arrays.keys() & KEYS:
        raise UserError(f"{file.name} is an archive without train_data or test_data")
    return arrays


def _listing(where: str, tuples: Array, counts: Array | None) -> Listing:
    if tuples.ndim != 2 or tuples.dtype.kind not in "iuf":
        raise UserError(f"{where} should be numbers of shape [hyperedges, types]")
    if counts is not None and (counts.size != tuples.shape[1] or counts.dtype.kind not in "iuf"):
        raise UserError(f"{where}: nums_type should count each of its {tuples.shape[1]} columns")
    bounds = 2**53 if counts is None else counts.ravel()
    is_id = (tuples >= 0) & (tuples < bounds) & (tuples == tuples.round())
    if not is_id.all():
        row, column = np.argwhere(~is_id)[0]
        value = tuples[row, column]
        raise UserError(f"{where}, row {row}: {value} is not an integer below nums_type")
    roles = [f"member{number}" for number in range(1, tuples.shape[1] + 1)]
    names = tuples.astype(np.int64).astype(str).tolist()
    listing = Listing.of_lists(f"DHNE's tuples of {len(roles)}", range(len(names)), names, roles)
    if counts is None:
        return listing
    require_at_most(MAX_NODES_IN_MEMORY, counts.sum(), "nodes")
    count_of_role = zip(roles, map(int, counts.flat), strict=True)
    nodes = [(str(node), role) for role, count in count_of_role for node in range(count)]
    return replace(listing, nodes=pd.DataFrame(nodes, columns=["name", "type"], dtype=str))
