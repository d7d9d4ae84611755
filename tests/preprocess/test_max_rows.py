"""`data.max_rows` draws its rows from the whole file, which may be sorted."""

import pandas as pd
import pyarrow as pa
import pytest

from preprocess.settings import DataSettings
from preprocess.sources import open_source
from tests.support import MOLECULES, made_up_gap
from tests.support.graph_tables import communities, write_tables
from tests.support.hypergraphs import clustered, write_lines
from tests.support.sets import made_up_jets, write_jets


def settings_of(source, folder, pcqm):
    if source == "table":
        table = pd.DataFrame({"smiles": MOLECULES, "y": [*map(made_up_gap, MOLECULES)]})
        table.to_csv(folder / "in.csv", index=False)
        return {"path": str(folder / "in.csv")}
    if source == "graphs":
        tables = write_tables(folder / "in", communities(60, (4, 6)))
        return {"path": str(tables), "targets": ["size"], "inputs": ["*"]}
    if source == "jets":
        return {"path": str(write_jets(folder / "all.root", made_up_jets(60)))}
    if source == "hypergraph":
        return {"path": str(write_lines(folder / "in", clustered(60)))}
    return {"path": str(pcqm)}


@pytest.mark.parametrize("source", ["table", "graphs", "jets", "hypergraph", "pcqm4m"])
def test_the_rows_come_from_all_of_a_split_and_only_a_cut_renames_shards(source, tmp_path, pcqm):
    settings = settings_of(source, tmp_path, pcqm)

    def training_rows(max_rows):
        opened = open_source(DataSettings(source=source, max_rows=max_rows, **settings))
        pieces = [piece for split, piece in opened.pieces() if split == "train"]
        if source == "hypergraph":  # Its pieces only name their rows.
            pieces = [opened.convert(piece).table for piece in pieces]
        rows = pa.concat_tables(pieces)
        ids = rows["graph_id" if source == "graphs" else "row"].to_pylist()
        return ids, opened.describe().get("sampled") or getattr(opened, "samples_rows", False)

    (every, is_all_sampled), (kept, is_sampled) = training_rows(1000), training_rows(10)
    places = [every.index(row) for row in kept]
    assert len(places) == 10 and places == sorted({*places})
    assert places[0] < len(every) / 2 < places[-1]
    assert is_sampled and not is_all_sampled
    assert training_rows(10)[0] == kept
