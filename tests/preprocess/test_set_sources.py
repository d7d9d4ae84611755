"""Generated point sets, ROOT files of jets, and the pairs of a set."""

from itertools import combinations

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest
import uproot
from hypothesis import given
from hypothesis import strategies as st

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import Graphs
from preprocess.sources import open_source
from preprocess.sources.sets.pairs import Pairs
from preprocess.sources.sets.tracks import FEATURES
from preprocess.tables.numbers import finite_numbers
from tests.support.sets import made_up_jets, write_jets

JETS = made_up_jets(60)


def converted(**settings):
    source, tables, rejected = open_source(DataSettings(**settings)), {}, {}
    for split, piece in source.pieces():
        done = source.convert(piece)
        tables.setdefault(split, []).append(done.table)
        rejected |= {note.row: note.reason for note in done.rejected}
    joined = {s: pa.concat_tables(t, promote_options="permissive") for s, t in tables.items()}
    return joined, rejected


def jets_in(path, **settings):
    return converted(source="jets", path=str(path), **settings)


def points(**settings):
    sets = {"train": 30, "valid": 5, "test": 5}
    return converted(**{"source": "delaunay", "points": "4-8", "sets": sets} | settings)[0]


def numbers(tables):
    return {split: table["row"].to_pylist() for split, table in tables.items()}


def labels(table):
    graphs = Graphs.from_table(table)
    return Pairs(graphs.node_counts).joined_in(graphs).tolist()


@given(st.lists(st.integers(0, 6), max_size=6))
def test_pairs_are_each_sets_combinations(sizes):
    pairs = Pairs(np.array(sizes, int))
    found = zip(pairs.set_of_pair, *pairs.index_in_set[pairs.ends], strict=True)
    assert [*found] == [(g, *p) for g, n in enumerate(sizes) for p in combinations(range(n), 2)]


def test_an_edge_is_a_side_of_a_triangle_whose_circle_is_empty():
    table, expected = points()["train"], []
    for nodes in map(np.array, table["nodes"].to_pylist()):
        lifted, edges = np.c_[nodes, np.ones(len(nodes))], set()
        squares = np.square(nodes).sum(1)
        for corners in map(list, combinations(range(len(nodes)), 3)):
            if (
                squares - lifted @ np.linalg.solve(lifted[corners], squares[corners]) > -1e-9
            ).all():
                edges |= {*combinations(corners, 2)}
        expected += [pair in edges for pair in combinations(range(len(nodes)), 2)]
    assert labels(table) == expected
    assert {*map(len, table["nodes"].to_pylist())} == {4, 5, 6, 7, 8}


def test_a_point_set_follows_from_the_seed_its_split_and_its_number_alone():
    usual, other = points(), points(shard_rows=3, sets={"train": 7, "valid": 5, "test": 9})
    assert other["train"] == usual["train"][:7] and other["test"][:5] == usual["test"]
    tables = [*usual.values(), *points(seed=1).values()]
    firsts = [tuple(nodes[0]) for table in tables for nodes in table["nodes"].to_pylist()]
    assert len(set(firsts)) == len(firsts) == 80


def test_jets_of_any_size_keep_their_tracks_vertices_and_flavour(tmp_path):
    tables, rejected = jets_in(write_jets(tmp_path / "a: b", JETS), shard_rows=16)
    assert not rejected and set(tables) == {"train", "valid", "test"}
    table = pa.concat_tables(tables.values(), promote_options="permissive").sort_by("row")
    assert table["flavour"].to_pylist() == [jet["jet_flav"] for jet in JETS]
    assert labels(table) == [a == b for j in JETS for a, b in combinations(j["trk_vtx_index"], 2)]
    last_track = [np.ravel(JETS[6][name])[-1] for name in FEATURES]
    assert table["nodes"][6].as_py()[-1] == pytest.approx(last_track)


def test_the_split_of_jets_depends_on_neither_files_nor_pieces_nor_the_kind_of_tree(tmp_path):
    whole = numbers(jets_in(write_jets(tmp_path / "all.root", JETS))[0])
    write_jets(tmp_path / "parts/a.root", JETS[:25], tree="events")
    with uproot.recreate(tmp_path / "parts/b.root") as root:
        root.mkrntuple("tree", ak.Array(JETS[25:]))
    (tmp_path / "parts/README").write_text("root files\n")
    assert numbers(jets_in(tmp_path / "parts", shard_rows=7)[0]) == whole
    cut = numbers(jets_in(tmp_path / "parts", shard_rows=7, max_rows=5)[0])
    assert cut == numbers(jets_in(tmp_path / "all.root", max_rows=5)[0])
    for split, rows in whole.items():
        assert len(cut[split]) == min(5, len(rows)) and {*cut[split]} <= {*rows}


@pytest.mark.parametrize("names", [("TrainData", "TestData"), ("trainset", "TEST_2024")])
def test_a_splits_name_may_be_joined_to_another_word(tmp_path, names):
    for name in names:
        write_jets(tmp_path / f"{name}.root", JETS)
    for split, said in [("auto", "1 file(s) for test"), ("random", "2 file(s) for splitting at")]:
        source = open_source(DataSettings(source="jets", path=str(tmp_path), split=split))
        assert said in " ".join(source.summary()["remarks"])


def test_names_of_files_or_folders_give_the_split(tmp_path):
    write_jets(tmp_path / "test/data.root", JETS[:10])
    write_jets(tmp_path / "training_data.root", JETS[10:])
    found = numbers(jets_in(tmp_path)[0])
    assert found["test"] == [*range(10)] and found["valid"]
    write_jets(tmp_path / "validation/valid_data.root", made_up_jets(5, seed=1))
    assert numbers(jets_in(tmp_path)[0])["valid"] == [*range(60, 65)]
    write_jets(tmp_path / "more.root", made_up_jets(5, seed=2))
    with pytest.raises(UserError, match=r"more\.root is not named for one split"):
        jets_in(tmp_path)
    assert sum(map(len, jets_in(tmp_path, split="random")[0].values())) == 70


def test_no_jet_lies_in_two_splits(tmp_path):
    write_jets(tmp_path / "test.root", JETS[:10])
    write_jets(tmp_path / "train.root", JETS)
    tables, rejected = jets_in(tmp_path)
    assert numbers(tables)["test"] == [*range(10)]
    assert rejected == {10 + n: f"it repeats jet {n} of another split" for n in range(10)}
    write_jets(tmp_path / "test.root", JETS)
    kept = numbers(jets_in(tmp_path, split="random", shard_rows=60)[0]).values()
    assert sum(len({row % 60 for row in rows}) for rows in kept) == 60


def test_a_faulty_jet_is_rejected_by_cause(tmp_path):
    jets = [*JETS]
    jets[2] = JETS[2] | {"trk_z0": [0, np.nan]}
    jets[3] = JETS[3] | {"jet_M": 1e300}
    jets[4] = JETS[4] | {"trk_pt": [1.0]}
    jets[8] = {key: value * 513 if "trk" in key else value for key, value in JETS[8].items()}
    tables, rejected = jets_in(write_jets(tmp_path / "jets.root", jets))
    assert rejected == {
        2: "trk_z0 is not a finite number",
        3: "jet_M is not a finite number",
        4: "1 values of trk_pt for 4 tracks",
        8: "513 tracks, and the limit is 512",
    }
    assert sum(map(len, tables.values())) == len(jets) - 4


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "holds no ROOT file"),
        (lambda file: file.write_text("jet,trk_d0\n"), "is not a ROOT file"),
        (lambda file: file.write_bytes(write_jets(file, JETS).read_bytes()[:3000]), "is damaged"),
        (lambda file: write_jets(file, JETS, without=["trk_z0"]), "has no branch trk_z0"),
        (lambda file: write_jets(file, [JETS[1] | {"jet_pt": [1.0]}]), "jet_pt should hold one"),
        (lambda file: uproot.recreate(file).close(), "needs one tree"),
    ],
)
def test_a_faulty_root_file_is_refused_by_cause(tmp_path, write, message):
    write(tmp_path / "jets.root")
    with pytest.raises(UserError, match=message):
        jets_in(tmp_path)


@pytest.mark.realdata
def test_real_jets(real_data):
    tables, rejected = jets_in(real_data / "jets")
    assert {split: len(table) for split, table in tables.items()} == {"train": 14274, "valid": 2860}
    assert not rejected and set(tables["valid"]["flavour"].to_pylist()) == {0, 4, 5}


@pytest.mark.parametrize("cells", [["0.5", " -1.25e3"], ["0,5", "\N{MINUS SIGN}1250,000"]])
def test_numbers_may_have_decimal_commas(cells):
    assert finite_numbers({"x": cells}, str).tolist() == [[0.5], [-1250]]


@pytest.mark.parametrize("cells", [["7", "1,234"], ["0.5", "0,5"], ["1", "inf"], ["1", ""]])
def test_a_doubtful_number_is_refused(cells):
    with pytest.raises(UserError, match=f"^1: x is '{cells[1]}'"):
        finite_numbers({"x": cells}, str)
