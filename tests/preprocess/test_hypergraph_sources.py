"""Every layout of a hypergraph, and its splits."""

import gzip
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.sources import open_source
from tests.support.hypergraphs import clustered, write_lines

HYPEREDGES = clustered(40)
TRIPLES = [(i % 5, i % 7, i % 3) for i in range(40)]


def source(path, **settings):
    return open_source(DataSettings(source="hypergraph", path=str(path), **settings))


def read(path, **settings):
    return source(path, **settings).hypergraph


def numbered(graph):
    return {split: sets.to_column().to_pylist() for split, sets in graph.sets.items()}


def named(graph, split):
    names = graph.nodes["name"].to_pylist()
    return [[names[node] for node in members] for members in numbered(graph)[split]]


def incidences():
    return [{"edge": f"e{i}", "node": n} for i, members in enumerate(HYPEREDGES) for n in members]


def write_benson(folder):
    write_lines(folder / "b", [[len(members)] for members in HYPEREDGES])
    write_lines(folder / "c", [[node] for members in HYPEREDGES for node in members])
    write_lines(folder / "a", [[10**12 - i] for i in range(len(HYPEREDGES))])


def padded(file):
    rows = [members + [""] * (4 - len(members)) for members in HYPEREDGES]
    write_lines(file, [["Node 1", "Node 2", "Node 3", "Node 4"], *rows], ",")


def ragged():
    return pd.DataFrame([dict(enumerate(members)) for members in HYPEREDGES])


def as_text(separator):
    return "".join(separator.join(map(str, members)) + "\r\n" for members in HYPEREDGES)


LAYOUTS = {
    "ids from 1": lambda file: write_lines(file, HYPEREDGES, ",", lambda n: str(n + 1)),
    "ids with gaps": lambda file: write_lines(file, HYPEREDGES, "\t", lambda n: str(999 - 7 * n)),
    "names": lambda file: write_lines(file, HYPEREDGES, ";", lambda n: f"Zoë {n}"),
    "from Windows": lambda file: file.write_text(f"# mine\r\n\r\n{as_text(', ')}", "utf-8-sig"),
    "gzip": lambda file: file.write_bytes(gzip.compress(as_text("  ").encode())),
    "benson": write_benson,
    "hif": lambda file: file.write_text(json.dumps({"incidences": incidences()})),
    "edge,node": lambda file: pd.DataFrame(incidences()).to_csv(file, sep=";"),
    "edge,node in parquet": lambda file: pd.DataFrame(incidences()).to_parquet(file),
    "members": lambda file: file.write_text(f"My title\n\nMembers\n{as_text(' ')}"),
    "lists in parquet": lambda file: pd.DataFrame({"members": HYPEREDGES}).to_parquet(file),
    "numbered columns": padded,
    "columns of one stem": lambda file: ragged().add_prefix("author").to_csv(file),
    "pandas's own columns": lambda file: ragged().to_csv(file),
    "lists in CSV": lambda file: pd.DataFrame({"members": HYPEREDGES}).to_csv(file),
    "printed lists": lambda file: file.write_text(
        "".join(f"{[*map(str, h)]}\n" for h in HYPEREDGES)
    ),
    "comments": lambda file: file.write_text("# edge, node\n" + as_text(" ").replace("\r", " # a")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_naming_is_the_same_hypergraph(layout, tmp_path):
    suffix = ".parquet" if "parquet" in layout else ".gz" if layout == "gzip" else ""
    LAYOUTS[layout](file := tmp_path / f"data{suffix}")
    clean = read(write_lines(tmp_path / "clean", HYPEREDGES))
    assert numbered(read(file, split="random")) == numbered(clean)  # Benson's has times.
    assert [len(sets) for sets in clean.sets.values()] == [29, 3, 8]


@pytest.mark.parametrize("title", ["", "Ratings of March\n\n", "Ratings,,\n"])
def test_one_name_in_two_roles_is_two_nodes(tmp_path, title):
    file = write_lines(tmp_path / "data", [["User", "Movie", "Tag"], *TRIPLES], ",")
    file.write_text(title + file.read_text())
    graph = read(file)
    assert graph.summary["roles"] == ["user", "movie", "tag"]
    assert len(graph.nodes) == 5 + 7 + 3 and graph.summary["counts"]["repeated_members"] == 0
    assert len(read(file, columns=["tag", "user"]).nodes) == 3 + 5


def test_the_user_can_say_whether_there_is_a_header(tmp_path):
    file = write_lines(tmp_path / "data", [["ann", "bo"], *(f"c{c}" for c in "defgh")], ",")
    with pytest.raises(UserError, match=r"line 1 may be a header.*data\.header"):
        read(file)
    assert "typed members in ann, bo" in source(file, header=True).overview().layout
    assert sum(map(len, read(file, header=False).sets.values())) == 6


def test_dhne_is_read_without_its_pickle(tmp_path):
    class Trap:
        def __reduce__(self):
            return pytest.fail, ("unpickled",)

    counts = np.array([6, 7, 3])
    train = {"train_data": np.array(TRIPLES[:30], float), "labels": np.array([Trap()])}
    np.savez(tmp_path / "one", nums_type=counts, **train)
    np.savez(tmp_path / "other", nums_type=counts, test_data=TRIPLES[30:])
    graph = read(tmp_path)
    assert named(graph, "test") == [list(map(str, triple)) for triple in TRIPLES[30:]]
    assert len(graph.nodes) == graph.summary["known_nodes"] == 16
    for arrays, message in [
        ({"test_data": [Trap()]}, "plain numbers"),
        ({"test_data": [[0, 7, 0]]}, "row 0: 7 is not an integer"),
        ({"test_data": [[0, 0.5, 0]]}, "0.5 is not an integer"),
    ]:
        np.savez(tmp_path / "other", nums_type=counts, **arrays)
        with pytest.raises(UserError, match=message):
            read(tmp_path)


def test_repeats_and_single_nodes_are_counted_and_no_row_is_lost(tmp_path):
    first = HYPEREDGES[0]
    odd = [first[::-1], [*first, first[0]], [5], [6, 6]]
    graph = read(write_lines(tmp_path / "data", HYPEREDGES + odd))
    counts = graph.summary["counts"]
    assert [counts[k] for k in ("repeated_hyperedges", "repeated_members", "single_nodes")] == [
        2
    ] * 3
    rows = [*np.concatenate([*graph.rows.values()]), *(note.row for note in graph.rejected)]
    assert sorted(rows) == list(range(1, 45))


@pytest.mark.parametrize("seed", [0, 1])
def test_copies_stay_together(tmp_path, seed):
    graph = read(
        write_lines(tmp_path / "data", HYPEREDGES + [h[::-1] for h in HYPEREDGES]), seed=seed
    )
    for split in graph.sets:
        assert set(Counter(map(frozenset, named(graph, split))).values()) == {2}


@pytest.mark.parametrize("split", ["auto", "time"])
def test_a_split_by_time_keeps_the_future_out_of_training(tmp_path, split):
    rows = [HYPEREDGES[0], *HYPEREDGES, HYPEREDGES[-1], HYPEREDGES[0]]
    table = pd.DataFrame({"members": rows, "date": pd.date_range("2024-01-01", periods=43)})
    table[::-1].to_csv(tmp_path / "data", index=False)
    graph = read(tmp_path / "data", split=split)
    days = {split: sorted(44 - lines) for split, lines in graph.rows.items()}
    assert days == {"train": [*range(30)], "valid": [30, 31, 32], "test": [*range(33, 42)]}
    assert [(note.row, "later split" in note.reason) for note in graph.rejected] == [(2, True)]


def timed(file, times, hyperedges=HYPEREDGES, name="time", **columns):
    pd.DataFrame({"members": hyperedges, name: times, **columns}).to_csv(file, index=False)
    return file


@pytest.mark.parametrize("seed", range(5))
def test_no_time_lies_in_two_splits(tmp_path, seed):
    random = np.random.RandomState(seed)
    rows = [HYPEREDGES[index] for index in random.randint(40, size=70)]
    times = random.randint(3 + 2 * seed, size=70)
    graph = read(timed(tmp_path / "data", times, rows))
    train, valid, test = (times[lines - 2] for lines in graph.rows.values())
    assert train.max() < valid.min() and valid.max() < test.min()
    assert graph.summary["counts"]["test_rows_in_training"] == 0


@pytest.mark.parametrize(
    ("header", "time"),
    [
        ("src,dst,year", "20{:02d}"),
        ("src,dst,Order Date", "20{:02d}-01-01"),
        ("src,dst,start_date,end_date", "20{:02d}-01-01,2050-01-01"),
        ("", "16000000{:02d}"),
        ("", "20{:02d}-01-01"),
    ],
)
def test_times_are_found_under_other_names_and_at_the_ends_of_lines(tmp_path, header, time):
    rows = [[*pair, time.format(40 - i)] for i, pair in enumerate(clustered(40, [2]))]
    graph = read(write_lines(tmp_path / "data", [[header]] * bool(header) + rows, ","))
    assert (graph.rows["test"] - bool(header)).tolist() == [*range(1, 9)]


def test_a_column_of_dates_gives_the_times_under_any_name(tmp_path):
    dates = pd.date_range("2020-01-01", periods=40)[::-1]
    pd.DataFrame({"members": HYPEREDGES, "published": dates}).to_csv(tmp_path / "data")
    assert (read(tmp_path / "data").rows["test"] - 1).tolist() == [*range(1, 9)]


def test_a_missing_validation_split_is_the_end_of_the_given_training_split(tmp_path):
    file = timed(tmp_path / "data", range(40), split=["train"] * 30 + ["test"] * 10)
    assert (read(file).rows["valid"] - 2).tolist() == [27, 28, 29]


def test_repeats_keep_a_split_by_time_and_folds_are_refused(tmp_path):
    file = timed(tmp_path / "data", range(40))
    assert not source(file).draws_split and source(file, split="random").draws_split
    with pytest.raises(UserError, match="would see the future; use --repeat"):
        read(file, fold=(0, 2))
    assert len(read(file, fold=(0, 2), split="random").rows["test"]) == 20


def test_what_is_no_time_orders_nothing(tmp_path):
    assert source(timed(tmp_path / "same", 7)).draws_split
    with pytest.raises(UserError, match=r"at 2 distinct time.*data\.split=random"):
        read(timed(tmp_path / "two", [1, 2] * 20))
    hours = timed(tmp_path / "hours", ["early", "late"] * 20, [f"u{n}" for n in range(40)])
    assert source(hours, columns=["members", "time"]).draws_split
    write_benson(folder := tmp_path / "benson")
    assert not source(folder).draws_split
    (folder / "a").rename(folder / "labels")
    assert source(folder).draws_split


def test_a_type_of_the_test_split_alone_is_not_among_the_models(tmp_path):
    table = pd.DataFrame(incidences()).assign(type="person", split="train")
    table.loc[table["edge"] == "e0", ["type", "split"]] = "robot", "test"
    table.to_csv(tmp_path / "data")
    assert read(tmp_path / "data").summary["types"] == ["person", ""]


def test_a_files_own_split_is_kept_unless_another_is_asked_for(tmp_path):
    splits = ["Train"] * 30 + ["val"] * 4 + ["test"] * 6
    file = tmp_path / "data.parquet"
    pd.DataFrame({"members": HYPEREDGES, "split": splits}).to_parquet(file)
    assert read(file).rows["valid"].tolist() == [30, 31, 32, 33]
    assert len(read(file, split="random").rows["test"]) == 8


def test_a_node_feature_with_two_readings_needs_the_decimal_mark(tmp_path):
    write_lines(tmp_path / "edges", [[1, 2], [2, 3], [1, 3]])
    (tmp_path / "people").write_text("node;pay\n1;1.437\n2;700\n3;2.500\n")
    with pytest.raises(UserError, match=r"data\.decimal"):
        read(tmp_path)
    found = read(tmp_path, decimal="comma").nodes["features"].to_pylist()
    assert sorted(found) == [[700], [1437], [2500]]


def test_nodes_have_names_types_and_features(tmp_path):
    write_lines(tmp_path / "edges", [[1, 2], [2, 3], [1, 3]])
    (tmp_path / "people").write_text("node,name,type,age\n3,Cy,b,30\n1,Al,a,\n9,Di,a,9.5\n")
    graph = read(tmp_path)
    nodes = {node.pop("name"): node for node in graph.nodes.to_pylist()}
    assert (nodes["9"]["alias"], nodes["9"]["features"]) == ("Di", [9.5])
    assert [graph.summary["types"][nodes[name]["type"]] for name in "1239"] == ["a", "", "b", "a"]
    assert (
        read(tmp_path / "edges", nodes=str(tmp_path / "people")).nodes["alias"]
        == graph.nodes["alias"]
    )


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"a": ""}, {}, "holds no hyperedge"),
        ({"a": "1\n2\n"}, {}, "cannot tell nverts and simplices"),
        ({"a": "2\n2\n", "b": "1\n2\n3\n"}, {}, "cannot tell nverts and simplices"),
        ({"a": "1 2\n", "b": "3 4\n"}, {}, "name one file"),
        ({"a": "1,2\n3,4\n5 6\n"}, {}, "row 3: '5 6' stands for one node"),
        ({"a": "src,dst\n1,2\n1.2E+11,2\n"}, {}, "row 3: '1.2E.11' .* no plain id"),
        ({"a": "1 2\n\uff11 3\n"}, {}, "row 2: .* no plain id"),
        ({"a": "name,nodes\nx,1 2\n"}, {}, "column of lists in data.columns"),
        ({"a": "0,1,2\n4,5,\n4,6,7.0\n"}, {}, "line 1 may be a header"),
        ({"a": "members,label\n1 2,1\n1 3,0\n"}, {}, "has negatives"),
        ({"a": "user,item,set\n1,2,train\n1,3,test\n"}, {}, "'set' holds splits"),
        ({"a": "my best data\n1 2\n3 4\n1 2 3 4\n"}, {}, "line 1 may be a header"),
        ({"a": "a,b\n1,2\n3,4\n1,2,3\n"}, {}, "line 4: 3 cells under a header of 2"),
        ({"a": 'x,y\n"1,2\n'}, {}, "check its quotes"),
        ({"a": "a,b\n1,2\n"}, {"columns": ["a", "c"]}, "has no 'c'"),
        ({"a": "edge,node,split\n1,2,train\n1,3,test\n"}, {}, "'1' lies in two splits"),
        ({"a": "members,split\n1 2,later\n"}, {}, "row 2 has the split 'later'"),
        ({"a": "members,time\n1 2,01/02/2024\n"}, {"split": "time"}, "row 2 has the time"),
        ({"a": "1 2\n"}, {"split": "time"}, "needs times"),
        ({"a": "1 2\n", "b": "node,age\n1,old\n"}, {}, "row 2: the feature 'age' is 'old'"),
        ({"a": "1 2\n", "b": "node,age\n1,2\n1,3\n"}, {}, "'1' is declared twice"),
        ({"a": '{"incidences": [{"edge": 1}]}'}, {}, "incidences.0.node: Field required"),
        ({"a": '{"metadata": ' + "[" * 5000}, {}, "not valid HIF"),
        ({"a.parquet": "PAR1 and no more"}, {}, "not valid Parquet"),
        ({"a": "1 \udce9\n"}, {}, "not UTF-8"),
    ],
)
def test_a_fault_is_named(tmp_path, files, settings, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text, errors="surrogateescape")
    with pytest.raises(UserError, match=message):
        read(tmp_path, **settings)


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("path", "hyperedges", "roles"),
    [
        ("GPS", 1436, 3),
        ("MovieLens", 46_412, 3),
        ("email-Enron", 10_883, 0),
        ("house-committees", 341, 0),
        ("contact-high-school-classes", 7818, 0),
        ("cora-cit", 1579, 0),
        ("hif/diseasome.json", 938, 0),
        ("hif/e-coli.json", 141, 0),
        ("hif/lesmis.hif.json", 402, 0),
    ],
)
def test_real_hypergraphs(real_data, path, hyperedges, roles):
    graph = read(real_data / "hypergraphs" / path)
    assert sum(map(len, graph.sets.values())) + len(graph.rejected) == hyperedges
    assert len(graph.summary["roles"] or []) == roles


@pytest.mark.realdata
def test_the_examples_of_the_interchange_format(real_data):
    folder = real_data / "hypergraphs/hif"
    valid, invalid = (sorted(folder.glob(f"HIF-{kind}compliant/*")) for kind in ("", "non-"))
    assert (len(valid), len(invalid)) == (15, 16)
    for file in valid:
        reader = source(file)
        assert [len(reader.convert(piece).table) for _, piece in reader.pieces()]
    for file in invalid:
        with pytest.raises(UserError, match=r"is not valid HIF: [\w.-]+: \w"):
            read(file)
