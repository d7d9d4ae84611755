"""A chemist's labels: classes, bounds, units and logarithms, and the splits that they get."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rdkit import Chem, RDConfig, rdBase
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.shards.columns import column_matrix
from preprocess.sources import open_source
from preprocess.sources.molecules.table.cells import read_cells
from preprocess.sources.molecules.table.scaffolds import pruned_scaffold, scaffold_of
from preprocess.splits import assign_groups
from preprocess.tables.labels import infer_target
from preprocess.tables.quantities import read_quantities
from tests.support import MOLECULES

NAN = np.nan
FILLER = 8  # plain rows below those under test, so that there is enough to split


def source_of(tmp_path, header, *rows, separator=",", **settings):
    """Each row gets a molecule of its own."""
    lines = [f"{'C' * size}O{separator}{row}" for size, row in enumerate(rows, 1)]
    (file := tmp_path / "t.csv").write_text("\n".join([f"smiles{separator}{header}", *lines]))
    return open_source(DataSettings(source="table", path=str(file), **settings))


def labels_in(source):
    """Each row's labels as text, by its line in the file."""
    found = {}
    for _, piece in source.pieces():
        labels = column_matrix(piece["targets"])
        sides = column_matrix(piece["sides"]) if "sides" in piece.column_names else 0 * labels
        values = (
            np.fmax(labels, column_matrix(piece["bounds"]))
            if "sides" in piece.column_names
            else labels
        )
        for row, each, signs in zip(piece["row"].to_pylist(), values, sides, strict=True):
            signs = [{1: ">", -1: "<"}.get(side, "") for side in signs]
            found[row] = " ".join(f"{s}{v:g}" for s, v in zip(signs, each, strict=True))
    return [found[row] for row in sorted(found)]


@pytest.mark.parametrize(
    ("cells", "kind", "labels"),
    [
        (["0", "1.0", ""], "binary", [0, 1, NAN]),
        (["-1", "1", "n.d."], "binary", [0, 1, NAN]),
        (["Active", "inactive", "unsure"], "binary", [1, 0, NAN]),
        (["yes", "no", "not tested"] * 3, "binary", [1, 0, NAN] * 3),
        (["active", "inactive", "unsure"] * 2, "multiclass", [0, 2, 1] * 2),
        (["active"] * 30 + ["decoy"], "multiclass", [1] * 30 + [0]),
        (["very high", " Very  High", "low", "NA"], "multiclass", [1, 1, 0, NAN]),
        (["None", "Na", "1a", "3D"], "multiclass", [3, 2, 0, 1]),
        (["1,030.5", "2,000", "0.5"], "regression", [1030.5, 2000, 0.5]),
        (["1.030,5", "2.000", "0,5"], "regression", [1030.5, 2000, 0.5]),
        (["1\u202f030,5", "２，５", "10²"], "regression", [1030.5, 2.5, NAN]),
        (["0", "1", "2"], "regression", [0, 1, 2]),
        (["0,5", "−1,25E1", "n.d."], "regression", [0.5, -12.5, NAN]),
        (["3.5", "4", "7", "inactive", "active"], "regression", [3.5, 4, 7, NAN, NAN]),
        (["n.d.", "ND?", "N.D.", "2.5", "3"], "regression", [NAN, NAN, NAN, 2.5, 3]),
        (["5 nM", "7nM", "9"], "regression", [5, 7, 9]),
        (["5", "7", "9 µM"], "regression", [5, 7, NAN]),
        (["5 UM", "7 uM"] * 2, "regression", [5, 7] * 2),
        (["5 mg/kg/day", "7 mg/kg/day"] * 2, "regression", [5, 7] * 2),
        (["1.5", "ND", "-", "NT", "2.5"], "regression", [1.5, NAN, NAN, NAN, 2.5]),
        (["1", "ND", "ND", "ND", "0"], "binary", [1, NAN, NAN, NAN, 0]),
        (["yes", "no", "ND"] * 3, "binary", [1, 0, NAN] * 3),
        (["T", "NT", "+", "-"], "multiclass", [2, 3, 0, 1]),
    ],
)
def test_kinds_are_told_apart(cells, kind, labels):
    target = infer_target(cells, "y", str)
    assert target.kind == kind
    values, faults = target.read(cells)
    np.testing.assert_array_equal(values, labels)
    assert all(
        cells[row] in ("", "NA") or row in faults for row in np.flatnonzero(np.isnan(values))
    )


@pytest.mark.parametrize(
    ("cells", "values", "sides"),
    [
        (
            [">50", "<= 0.1", "≥ 3", "~4", "=-5", "< -2e1"],
            [50, 0.1, 3, 4, -5, -20],
            [1, -1, 1, 0, 0, -1],
        ),
        (["> 10,000", "2.5", ">1,000,000"], [1e4, 2.5, 1e6], [1, 0, 1]),
        (["<0,5", "2,5", ">10 000 "], [0.5, 2.5, 1e4], [-1, 0, 1]),
        (["0,5 µM", ">2,5 uM", "3 μM"], [0.5, 2.5, 3], [0, 1, 0]),
        ([">", "5-10", "><3", "<1,25", "2.5"], [NAN, NAN, NAN, NAN, 2.5], [0] * 5),
    ],
)
def test_bounds_are_read_as_they_are_written(cells, values, sides):
    found = read_quantities(cells, "y", str)
    np.testing.assert_array_equal(found.values, values)
    assert found.sides.tolist() == sides and [*found.faults] == [*np.flatnonzero(np.isnan(values))]


@pytest.mark.parametrize(
    ("header", "row", "settings", "labels"),
    [
        ("Standard Relation,Standard Value,Standard Units", "'>',{},nM", {}, ">1"),
        ("relation,value,standard_relation,standard_value", "<,7,>,{}", {}, ">1"),
        ("Standard Relation,Standard Value,pChEMBL Value", "'>',7,{}", {}, "1"),
        ("qualifier,IC50 (nM),year", "<=,{},2020", {}, "<1"),
        ("IC50,units,operator", "{},nM,>", {}, ">1"),
        ("IC50 (nM),Ki,Ki relation,IC50_Relation", "{},7,<,>", {}, ">1"),
        ("operator,IC50", "Ann,{}", {}, "1"),
        ("operator,IC50", "Ann GE,{}", {}, "1"),
        (",relation,IC50,", "0,>,{},", {}, ">1"),
        ("IC50_relation,IC50_nM", ">,{}", {}, ">1"),
        ("sign,IC50", ">,{}", {}, ">1"),
        ("Ki,Ki_op,logP", "{},<,2", {}, "<1"),
        ("Ki,Ki_op,logP", "2,<,{}", {}, "1"),
        ("standard_relation,type,note,IC50", ">,Ki,x,{}", {}, ">1"),
        ("IC50,relation,comment", "{},>,x", {}, ">1"),
        ("Ki relation,Ki,pKi relation,pKi", ">,7,<,{}", {}, "<1"),
        ("relation,IC50", ">,{}", {"relations": []}, "1"),
        ("IC50,note,sign", "{},x,<", {"relations": "sign"}, "<1"),
    ],
)
def test_a_column_of_relations_bounds_its_own_value(tmp_path, header, row, settings, labels):
    target = header.split(",")[row.split(",").index("{}")]
    exact = row.replace("<=", "=").replace(">", "=").replace("<", "")
    rows = [row.format(1), *map(exact.format, range(FILLER))]
    assert labels_in(source_of(tmp_path, header, *rows, targets=target, **settings))[0] == labels


@pytest.mark.parametrize(
    ("header", "rows", "settings", "message"),
    [
        ("y,Units", ["1,nM", "2,ug.mL-1"], {}, "row 3: .* mixes the units 'nM', 'ug.mL-1'"),
        ("y", ["5 nM", "2 µM"], {}, "mixes the units 'nM', 'µM'"),
        ("y (nM)", ["5", "6", "2 µM"], {}, "mixes the units 'nM', 'µM'"),
        ("y,relation,year", ["1,>,2020", "2,=,2021"], {}, r"data.relations=\[relation\], or"),
        ("y", ["0.5", "1.5", *["inactive"] * 3], {}, r"3 of the 5 .*data.categories=\[y\]"),
        ("y,dimension", ["1,nM", "2,uM"], {}, r"data.units=\[dimension\], or"),
        ("y,repeat unit", ["1,a", "2,b"], {}, r"may hold the units .* data.units=\[\]"),
        ("y,unit", ["1,a", "2,b"], {}, r"mixes the units .* data.units=\[\]"),
        ("y", ["5 nM", "6 nM", "7 ug.mL-1"], {}, "mixes the units 'nM', 'ug.mL-1'"),
        ("pIC50,IC50 relation,IC50", ["5,>,1e4", "6,=,1e3"], {}, "holds in reverse"),
        ("pKi,standard_relation", ["5,>", "6,="], {}, "holds in reverse"),
        ("y,Ki relation,Ki", ["5,>,1 ± 1", "6,=,2 ± 1"], {}, "may hold the relations of 'y'"),
        ("y", ["5 ± 1", "7 ± 2"] * 3, {}, r"6 of the 6 .*data.categories=\[y\]"),
        ("y", ["10", "30", *["weak"] * 3], {}, r"3 of the 5 .*data.categories=\[y\]"),
        ("y", [">10.000", '"1,5"', '"2,5"'], {}, "comma is ambiguous"),
        ("y", [">1", "<0.5"], {}, "no exact value"),
        ("y", ["1", "2"], {"log": "z"}, "data.log: 'z' is not one of 'y'"),
        ("y", ["1", "2"], {"log": "y", "categories": "y"}, "in data.categories, and in"),
        ("y", ["-1", "-2", "3"], {"log": "y"}, "2 of the 3 cells .* a number above 0"),
    ],
)
def test_labels_with_two_readings_are_refused(tmp_path, header, rows, settings, message):
    with pytest.raises(UserError, match=message):
        source_of(tmp_path, header, *rows, targets=header.split(",")[0], **settings).describe()


def test_a_column_of_numbers_holds_no_units(tmp_path):
    rows = [f"{n},{n + 90}" for n in range(FILLER)]
    assert labels_in(source_of(tmp_path, "y,unit cell volume", *rows, targets="y"))[1] == "1"


def test_a_relation_may_first_appear_late_in_a_file(tmp_path):
    rows = [f"CO,,{n}" for n in range(5000)]
    (file := tmp_path / "t.csv").write_text("\n".join(["smiles,y flag,y", *rows, "CN,>,9"]))
    cells = read_cells(file, DataSettings(source="table", targets="y"))
    assert cells.neighbours == [("relations", "y", "y flag", {5000: ">"}, True)]


def test_one_files_relations_do_not_settle_anothers(tmp_path):
    (tmp_path / "a.csv").write_text("smiles,relation,y\nCO,=,1\nCN,=,2")
    (tmp_path / "b.csv").write_text("smiles,y,relation,z\nCF,3,>,4")
    source = open_source(DataSettings(source="table", path=str(tmp_path), targets="y"))
    with pytest.raises(UserError, match="may hold the relations of 'y'"):
        source.describe()


def test_a_target_does_not_take_the_unit_of_another_name(tmp_path):
    rows = [*(f"{n},UO_65" for n in range(FILLER)), ",UO_274"]
    source = source_of(tmp_path, "pChEMBL Value,Uo Units", *rows, targets="pChEMBL Value")
    assert "measurements" not in source.describe()


def test_a_name_that_the_command_line_cut_at_its_comma_is_found(tmp_path):
    name = ["IC50", "nM"]
    source = source_of(tmp_path, '"IC50, nM"', *range(1, FILLER), targets=name, log=name)
    assert source.describe()["measurements"]["IC50, nM"]["log"]


def test_each_file_gives_its_bounds_its_own_decimal_mark(tmp_path):
    rows = [">1,250", "<0.1", *(f"{n},125" for n in range(FILLER))]
    assert labels_in(source_of(tmp_path, "y", *rows[::2], *rows[3:], separator=";"))[0] == ">1.25"
    assert labels_in(source_of(tmp_path, "y", *rows[1:], separator=";"))[:2] == ["<0.1", "0.125"]


def test_a_bad_cell_costs_that_cell_and_is_reported(tmp_path):
    rows = ["1,oops", "0,>9", "oops,oops", *(f"{n + 2},{n}" for n in range(FILLER))]
    source = source_of(tmp_path, "a,b", *rows, targets=["a", "b"], log="a")
    assert labels_in(source)[:3] == ["1 nan", "nan >9", "2 0"]
    summary = source.summary()
    assert [cell["row"] for cell in summary["bad_cells"]] == [2, 3]
    assert any("Row 2 is kept without one label: b is 'oops'" in r for r in summary["remarks"])
    assert [note.row for note in source.convert(next(source.pieces())[1]).rejected] == [4]


def test_declared_classes_and_numbers(tmp_path):
    rows = [f"{n % 3 * 5},{n % 2}" for n in range(12)]
    source = source_of(tmp_path, "a,b", *rows, targets=["a", "b"], categories="a", numbers="b")
    description = source.describe()
    assert description["kinds"] == {"a": "multiclass", "b": "regression"}
    assert description["classes"] == {"a": {"classes": ["0", "5", "10"], "counts": [2, 2, 2]}}


@pytest.mark.parametrize(
    ("labels", "is_remarked"), [(np.logspace(0, 4, 12), True), (np.linspace(0.01, 99, 12), False)]
)
def test_raw_concentrations_get_a_remark(tmp_path, labels, is_remarked):
    remarks = source_of(tmp_path, "y", *labels).summary()["remarks"]
    assert any("data.log=[y]" in remark for remark in remarks) == is_remarked


@pytest.mark.parametrize("second", ["IC50", "Ki"])
def test_mixed_kinds_of_measurement_get_a_remark(tmp_path, second):
    rows = [f"{kind},{value}" for value, kind in enumerate(["IC50", second] * 6, 2)]
    source = source_of(tmp_path, "Standard Type,Standard Value", *rows, targets="Standard Value")
    is_remarked = any("'IC50', 'Ki'" in remark for remark in source.summary()["remarks"])
    assert is_remarked == (second == "Ki")


def test_the_overview_shows_each_column_and_the_rows_as_understood(tmp_path):
    rows = [f"{'=>'[n % 2]},{n},nM,{'ab'[n % 2]},x" for n in range(FILLER)]
    shown = source_of(
        tmp_path, "relation,y,unit,kind,note", *rows, targets=["y", "kind"]
    ).overview()
    assert {column.name: column.role for column in shown.columns} == {
        "smiles": "molecule",
        "y": "target",
        "kind": "target",
        "relation": "relations of y",
        "unit": "units of y",
        "note": "unused",
    }
    assert shown.first_rows[1] == {"row": 3, "smiles": "CCO", "y": ">1", "kind": "b"}
    assert ("relations of y", "relation", "data.relations") in shown.guesses


def splits_of(groups, classes, **settings):
    data = DataSettings(source="table", **settings)
    return assign_groups(None, [*map(str, groups)], {}, data, None, len(groups), classes)[0]


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([1, 2, 5]))
def test_every_split_has_its_share_of_each_rare_class(seed, group_size):
    random = np.random.RandomState(seed)
    classes = np.column_stack([random.permutation(400) < count for count in (8, 20, 200)]) * 1.0
    classes[random.rand(400) < 0.5, 2] = NAN
    groups = np.arange(400) // group_size
    rows = splits_of(groups, classes, seed=seed)
    assert sum(len({*groups[own]}) for own in rows.values()) == len({*groups})
    assert all((classes[own] == label).any(0).all() for own in rows.values() for label in (0, 1))
    assert 70 <= len(rows["test"]) <= 100 and 3 <= classes[rows["test"], 1].sum() <= 7


def test_folds_share_out_each_class_and_every_row():
    classes = np.repeat([0.0, 1, 2], [5, 10, 88])[:, None]
    folds = [splits_of(range(103), classes, fold=(index, 5)) for index in range(5)]
    assert sorted(row for rows in folds for row in rows["test"]) == [*range(103)]
    for rows in folds:
        counts = np.bincount(classes[rows["test"], 0].astype(int)).tolist()
        assert counts in ([1, 2, 17], [1, 2, 18]) and {*classes[rows["valid"], 0]} == {0, 1, 2}


def test_a_pruned_scaffold_is_rdkits():
    lines = Path(RDConfig.RDDataDir, "NCI/first_5K.smi").read_text().splitlines()[::10]
    odd = ["Cn1cccc1", "C[C@H]1CC[C@@H](C)O1", "CC(C)=C1CC1.[Na+].CC", "C[N+]1(C)CC1", "C[c+]1cc1"]
    with rdBase.BlockLogs():
        molecules = [Chem.MolFromSmiles(line.split()[0]) for line in lines + odd]
    for molecule in filter(None, molecules):
        assert pruned_scaffold(molecule) == MurckoScaffoldSmiles(mol=molecule)


def test_a_large_peptide_has_the_scaffold_of_its_rings_and_linkers():
    peptide = Chem.MolFromSequence("FGF" + "AL" * 150)
    assert peptide.GetNumAtoms() > 1900
    assert scaffold_of(peptide) == scaffold_of(Chem.MolFromSequence("FGF"))


@pytest.mark.parametrize("source", ["table", "graphs"])
@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("y", [0, 1], "binary"),
        ("y", [0, 1, 2], None),
        ("y", [1, 2], None),
        ("y", ["0.0", "1.0", "4.0"], None),
        ("y", range(20), None),
        ("class_size", [1, 2, 3], None),
        ("label", [-1, 0, 1], None),
        ("label", [0, 1, 2], "multiclass"),
        ("Toxicity Class", [1, 2, 4], "multiclass"),
        ("classId", range(20), "multiclass"),
        ("label", ["0.00e+00", "1.00E+00", "2e0"], "multiclass"),
        ("label", [0, 1, 2, 99], None),
        ("class", [*range(7), *range(8, 20)], None),
        ("class", [2, 4], None),
        ("y", [*range(7), *range(8, 20)], "regression"),
        ("label", [0, 1, 2.5], "regression"),
        ("y", range(60), "regression"),
        ("y", [0, 1, 2, 5, 12, 40], "regression"),
        ("y", range(-3, 4), "regression"),
        ("y", range(20, 30), "regression"),
        ("y", ["1 nM", "2 nM", "3 nM"], "regression"),
    ],
)
def test_whole_numbers_follow_one_rule_in_every_task(tmp_path, source, name, values, kind):
    ids = {"smiles": MOLECULES} if source == "table" else {"node_id": range(len(MOLECULES))}
    column = np.resize([*map(str, values)], len(MOLECULES))
    pd.DataFrame(ids | {name: column}).to_csv(tmp_path / "nodes.csv", index=False)

    def kind_with(**keys):
        settings = DataSettings(source=source, path=str(tmp_path), targets=name, **keys)
        return open_source(settings).describe()["kinds"][name]

    if kind:
        assert kind_with() == kind
    else:
        with pytest.raises(UserError, match=rf"categories=\[{name}\] or data.numbers=\[{name}\]"):
            kind_with()
        assert kind_with(categories=name) == "multiclass"
        assert kind_with(numbers=name) == "regression"
