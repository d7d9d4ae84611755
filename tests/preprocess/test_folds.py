"""The folds of cross-validation, in the one rule and in each source."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from preprocess.common.errors import UserError
from preprocess.settings import SPLITS, DataSettings
from preprocess.sources import open_source
from preprocess.splits import assign_fold
from tests.support import MOLECULES
from tests.support.graph_tables import communities, one_graph, write_tables
from tests.support.hypergraphs import clustered, write_lines
from tests.support.sets import made_up_jets, write_jets

GROUP_SIZES = st.lists(st.integers(1, 9), min_size=12, max_size=40)
COUNTS, SEEDS = st.integers(3, 6), st.integers(0, 2**32 - 1)


def groups_of(sizes):
    return [f"group {number}" for number, size in enumerate(sizes) for _ in range(size)]


def folds_of(groups, count, **settings):
    """[count, rows] splits"""
    each = [DataSettings(source="table", fold=(index, count), **settings) for index in range(count)]
    return np.array([assign_fold(groups, settings) for settings in each])


def source_of(**settings):
    return open_source(DataSettings(**settings | {"path": str(settings["path"])}))


def split_of_row(**settings):
    """The split of each of the user's rows, by its number."""
    source, found = source_of(**settings), {}
    for split, piece in source.pieces():
        if split in SPLITS:
            table = source.convert(piece).table
            rows = (
                table["rows"].combine_chunks().flatten()
                if "asked" in table.schema.names
                else table["row"]
            )
            assert not found.keys() & {*rows.to_pylist()}
            found |= dict.fromkeys(rows.to_pylist(), split)
    return found


def assert_cross_validates(group_of_row, **settings):
    folds = [split_of_row(**settings, fold=(index, 3)) for index in range(3)]
    tested = [[row for row, split in fold.items() if split == "test"] for fold in folds]
    assert Counter(row for rows in tested for row in rows) == Counter(group_of_row.keys())
    assert np.ptp([*map(len, tested)]) <= max(Counter(group_of_row.values()).values())
    for fold in folds:
        assert fold.keys() == group_of_row.keys() and {*fold.values()} == {*SPLITS}
        assert len({(group_of_row[row], fold[row]) for row in fold}) == len(
            {*group_of_row.values()}
        )
    assert split_of_row(**settings, fold=(0, 3), seed=1) != folds[0]
    assert source_of(**settings).draws_split
    plain, first, second = (
        source_of(**settings, fold=f).describe() for f in [None, (0, 3), (1, 3)]
    )
    assert "fold" not in plain["settings"] and plain != first != second
    assert first["settings"]["fold"] == [0, 3]  # as a stored manifest has it


def assert_keeps_its_split(**settings):
    assert not source_of(**settings).draws_split
    with pytest.raises(UserError, match=r"give their own split; set data.split=random.*--repeat"):
        split_of_row(**settings, fold=(0, 3))
    assert {*split_of_row(**settings, fold=(0, 3), split="random").values()} == {*SPLITS}


@given(GROUP_SIZES, COUNTS, SEEDS)
def test_each_row_is_tested_once_with_its_group_in_folds_of_near_equal_size(sizes, count, seed):
    folds = folds_of(groups := groups_of(sizes), count, seed=seed)
    assert ((folds == "test").sum(0) == 1).all()
    assert np.ptp((folds == "test").sum(1)) <= max(sizes)
    for splits in folds:
        assert {*splits} == {*SPLITS}
        assert len({*zip(groups, splits, strict=True)}) == len(sizes)


@given(GROUP_SIZES, COUNTS, SEEDS)
def test_folds_do_not_depend_on_the_order_of_the_rows(sizes, count, seed):
    groups = np.array(groups_of(sizes))
    order = np.random.RandomState(seed).permutation(len(groups))
    shuffled = folds_of(groups[order].tolist(), count, seed=seed)
    assert (shuffled == folds_of(groups.tolist(), count, seed=seed)[:, order]).all()


def test_validation_is_its_share_of_the_rest_and_differs_between_folds():
    folds = folds_of(range(1000), 5, valid_share=0.25)
    assert Counter(folds[0]) == {"test": 200, "valid": 200, "train": 600}
    assert (folds == "train").any(0).mean() > 0.98


@pytest.mark.parametrize(("sizes", "count"), [([], 2), ([5, 5], 3), ([1, 1], 2), ([9, 1, 1], 2)])
def test_every_fold_refuses_too_few_groups(sizes, count):
    for index in range(count):
        with pytest.raises(UserError, match=f"{len(sizes)} group.*too few for {count} folds"):
            assign_fold(groups_of(sizes), DataSettings(source="table", fold=(index, count)))


def test_max_rows_is_refused_only_if_it_would_cut_a_fold():
    assert ((folds_of(range(10), 3, max_rows=4) == "test").sum(0) == 1).all()
    with pytest.raises(
        UserError, match=r"would cut a fold of 4 rows short; set data.max_rows=null"
    ):
        assign_fold(range(10), DataSettings(source="table", fold=(2, 3), max_rows=3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"fold": f}, r"should be \[INDEX, COUNT\]") for f in [(3, 3), (-1, 3), (0, 1), 2, [1]]),
        *(
            ({"source": s}, "has a fixed split; use --repeat")
            for s in ["pcqm4m", "nci", "delaunay"]
        ),
        ({"source": "hypergraph", "split": "time"}, "would see the future"),
    ],
)
def test_settings_without_honest_folds_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        DataSettings(**{"source": "table", "fold": (0, 3)} | settings)


def test_repeats_and_stereoisomers_of_a_molecule_share_a_fold(tmp_path):
    isomers = ["C[C@H](N)O", "C[C@@H](N)O", "NC(C)O"]
    smiles = [*MOLECULES[:20], *MOLECULES[:5], *isomers, "not a molecule"]
    pd.DataFrame({"smiles": smiles, "y": np.arange(29) / 2}).to_csv(tmp_path / "a.csv", index=False)
    groups = [*MOLECULES[:20], *MOLECULES[:5], *["isomer"] * 3]
    assert_cross_validates(dict(enumerate(groups, 2)), source="table", path=tmp_path / "a.csv")


def test_a_scaffold_shares_a_fold(tmp_path):
    rows = [(f"{side}C1{'C' * size}C1", size) for size in range(1, 13) for side in ("C", "N", "O")]
    pd.DataFrame(rows, columns=["smiles", "y"]).to_csv(file := tmp_path / "a.csv", index=False)
    groups = dict(enumerate((size for _, size in rows), 2))
    assert_cross_validates(groups, source="table", path=file, split="scaffold", numbers="y")


def test_whole_graphs_share_a_fold(tmp_path):
    folder = write_tables(tmp_path, tables := communities(12))
    groups = dict(enumerate(tables["nodes"]["graph_id"], 2))
    assert_cross_validates(groups, source="graphs", path=folder, targets="side", inputs="*")


def test_copies_of_an_edge_share_a_fold(tmp_path):
    edges = (tables := communities(1, (30, 31)))["edges"]
    groups = dict(enumerate(map(frozenset, edges[["source", "target"]].to_numpy()), 2))
    assert len({*groups.values()}) < len(groups)
    folder = write_tables(tmp_path, tables)
    assert_cross_validates(groups, source="graphs", path=folder, targets="inside")


def test_copies_of_a_hyperedge_share_a_fold(tmp_path):
    hyperedges = clustered(40) + [members[::-1] for members in clustered(10)]
    file = write_lines(tmp_path / "a.txt", hyperedges)
    groups = dict(enumerate(map(frozenset, hyperedges), 1))
    assert_cross_validates(groups, source="hypergraph", path=file)


def test_folds_of_jets_span_the_files_whatever_the_size_of_a_shard(tmp_path):
    for seed, name in enumerate(["a.root", "b.root"]):
        write_jets(tmp_path / name, made_up_jets(20, seed))
    assert_cross_validates({jet: jet for jet in range(40)}, source="jets", path=tmp_path)
    settings = {"source": "jets", "path": tmp_path, "fold": (1, 3)}
    assert split_of_row(**settings, shard_rows=7) == split_of_row(**settings)


def test_a_table_with_only_train_and_test_keeps_its_split(tmp_path):
    table = {"smiles": MOLECULES, "y": np.arange(60) / 2, "split": ["train", "test"] * 30}
    pd.DataFrame(table).to_csv(file := tmp_path / "a.csv", index=False)
    assert_keeps_its_split(source="table", path=file, targets="y")


def test_graphs_keep_their_split(tmp_path):
    tables = one_graph(30)
    tables["nodes"] = tables["nodes"].assign(split=np.repeat(SPLITS, 10))
    assert_keeps_its_split(source="graphs", path=write_tables(tmp_path, tables), targets="side")


def test_a_hypergraph_keeps_its_split_and_its_times(tmp_path):
    members = [" ".join(map(str, hyperedge)) for hyperedge in clustered(30)]
    table = pd.DataFrame({"members": members, "split": SPLITS * 10, "time": range(30)})
    table.to_csv(file := tmp_path / "a.csv", index=False)
    assert_keeps_its_split(source="hypergraph", path=file)
    assert not source_of(source="hypergraph", path=file, split="time").draws_split


def test_jets_keep_their_split(tmp_path):
    for name in ("train.root", "test.root"):
        write_jets(tmp_path / name, made_up_jets(20))
    assert_keeps_its_split(source="jets", path=tmp_path)


@pytest.mark.parametrize("source", ["pcqm4m", "nci", "delaunay"])
def test_official_and_generated_splits_are_not_drawn(source, pcqm):
    path = str(pcqm) if source == "pcqm4m" else None
    assert not open_source(DataSettings(source=source, path=path)).draws_split
