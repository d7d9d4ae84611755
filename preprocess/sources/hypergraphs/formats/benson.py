"""Benson's layout: a file of sizes, a file of members and a file of times, a number a line."""

import re
from itertools import permutations

import numpy as np
import pandas as pd

from preprocess.common.errors import UserError
from preprocess.sources.hypergraphs.formats.files import File
from preprocess.sources.hypergraphs.listing import Listing


def read_benson(files: list[File]) -> Listing:
    """The sizes are the file whose numbers add up to the length of another."""
    columns = {file.name: pd.Series(file.text.split(), dtype=str) for file in files}
    totals = {
        name: column.astype(np.int64).sum()
        for name, column in columns.items()
        if column.str.fullmatch(r"\d{1,6}").all()
    }
    fits = [(a, b) for a, b in permutations(columns, 2) if totals.get(a) == len(columns[b])]
    if len(fits) != 1:
        lengths = ", ".join(f"{name} ({len(column):,} lines)" for name, column in columns.items())
        raise UserError(
            f"cannot tell nverts and simplices among {lengths}: give a folder in which the numbers "
            "of just one file add up to the length of another"
        )
    sizes, names = columns.pop(fits[0][0]).astype(np.int64), columns.pop(fits[0][1])
    hyperedges = pd.DataFrame({"row": np.arange(len(sizes)) + 1})
    members = pd.DataFrame({"hyperedge": np.arange(len(sizes)).repeat(sizes), "name": names})
    times = [name for name, column in columns.items() if len(column) == len(sizes)]
    times = [name for name in times if "time" in name.lower()] or [
        name for name in times if not re.search("label|weight", name.lower())
    ]
    if len(times) == 1:
        hyperedges["time"] = columns.pop(times[0])
    remarks = tuple(f"{name} was not read." for name in columns)
    return Listing("Benson's nverts and simplices", hyperedges, members, remarks=remarks)
