"""The forms of one molecule share a split, and its spellings have the same features."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rdkit import Chem
from rdkit.Chem import rdDistGeom

from preprocess.settings import DataSettings, FeaturiserSettings
from preprocess.sources import open_source
from preprocess.sources.molecules.featuriser import featurise
from preprocess.sources.molecules.table.parents import parent_of
from preprocess.tables.open import open_table
from tests.support.molecule_tables import STEREOISOMERS

# The forms of one parent structure each. A tail takes the place of `{}`.
FORMS = [
    ["{}C(=O)O", "{}C(=O)[O-]", "[Na+].{}C(=O)[O-]", "{}C(=O)O[K]", "{}C(=O)O.C1CCCCC1NC1CCCCC1"],
    ["{}N", "{}[NH3+].[Cl-]", "{}N.Cc1ccc(S(=O)(=O)O)cc1", "{}[15NH2]", "{}N.{}N.OS(=O)(=O)O"],
    ["{}c1cccc(O)n1", "{}c1cccc(=O)[nH]1", "{}c1cccc([O-])n1", "{}c1cccc(O)[nH+]1.[Br-]"],
    ["{}c1cnc[nH]1", "{}c1c[nH]cn1", "{}c1c[nH]c[nH+]1"],
    ["{}C1CCCCC1=O", "{}C1=C(O)CCCC1", "{}C1CCCC=C1O", "{}[C@H]1CCCCC1=O"],
    ["{}[C@H](N)C(=O)O", "{}[C@@H]([NH3+])C(=O)[O-]", "{}C(N)C(=O)O.O"],
    ["{}C(=S)N", "{}C(S)=N", "{}/C([S-])=N/[H]"],
    ["{}P(=O)(O)O", "{}P(=O)([O-])[O-].[Ca+2]"],
]
TAILS = ["CC", "CCC", "C1CC1C", "C1COC1C"]
ROWS = [
    (form.replace("{}", tail), f"{number} {tail}")
    for number, forms in enumerate(FORMS)
    for tail in TAILS
    for form in forms
]


def splits_of(file, **settings):
    source = open_source(DataSettings(source="table", path=str(file), targets="y", **settings))
    return source, {
        s: split for split, piece in source.pieces() for s in piece["smiles"].to_pylist()
    }


def test_forms_have_one_key_and_other_parents_another():
    keys = {(parent_of(Chem.MolFromSmiles(smiles), smiles)[1], parent) for smiles, parent in ROWS}
    assert len(keys) == len(dict(keys)) == len(FORMS) * len(TAILS)


@settings(max_examples=10)
@given(
    seed=st.integers(0, 2**32 - 1),
    split=st.sampled_from(["random", "scaffold"]),
    fold=st.sampled_from([None, (0, 3), (2, 3)]),
    is_class=st.booleans(),
)
def test_no_parent_structure_lies_in_two_splits(tmp_path_factory, seed, split, fold, is_class):
    rows = pd.DataFrame(ROWS, columns=["smiles", "parent"]).sample(frac=0.9, random_state=seed)
    rows["y"] = rows.index % 2 if is_class else rows.index / 7
    rows.to_csv(file := tmp_path_factory.mktemp("forms") / "t.csv", index=False)

    _, found = splits_of(file, seed=seed, split=split, fold=fold)

    splits = rows["smiles"].map(found)
    assert {*splits} == {"train", "valid", "test"}
    assert splits.groupby(rows["parent"]).nunique().max() == 1


def test_a_given_split_is_kept_and_its_overlap_is_reported(tmp_path):
    rows = pd.DataFrame(ROWS, columns=["smiles", "parent"]).drop_duplicates("smiles")
    rows = rows.assign(y=rows.index / 7, split="train")
    rows.loc[[2, 7], "split"] = "test"
    rows.to_csv(tmp_path / "t.csv", index=False)

    source, found = splits_of(tmp_path / "t.csv", valid_share=0.3)

    splits, summary = rows["smiles"].map(found), source.summary()
    assert [*splits.index[splits == "test"]] == [2, 7]
    assert splits[splits != "test"].groupby(rows["parent"]).nunique().max() == 1
    assert summary["counts"]["parents_in_training"] == len(
        [row for row in (2, 7) if splits[row - 1] == "train"]
    )
    assert "tautomer of a training row, first t.csv, row" in summary["remarks"][-1]


def features_of(spellings, **settings):
    every = dict.fromkeys(["canonical", "descriptors", "chemistry", "huckel"], True)
    table = featurise(spellings, FeaturiserSettings(**every, **settings)).table
    assert len(table) == len(spellings)
    return {*map(str, table.to_pylist())}


@pytest.mark.parametrize("settings", [{}, {"hydrogens": True}, {"stereo": False}])
def test_drawings_and_atom_maps_give_the_features_of_the_smiles(tmp_path, settings):
    smiles = "C/C=C/[C@H](N)C(=O)O"
    flat, solid = Chem.MolFromSmiles(smiles), Chem.AddHs(Chem.MolFromSmiles(smiles))
    rdDistGeom.EmbedMolecule(solid, randomSeed=1)
    with Chem.SDWriter(tmp_path / "t.sdf") as writer:
        for molecule in (flat, solid):
            writer.write(Chem.RenumberAtoms(molecule, [*range(molecule.GetNumAtoms())][::-1]))
    with open_table(tmp_path / "t.sdf", ["smiles"]) as table:
        drawn = [cells[table.columns["smiles"]] for _, cells in table.rows]
    assert len(features_of([smiles, "[CH3:9]/C=C/[C@H]([NH2:1])C(=O)O", *drawn], **settings)) == 1


def test_chirality_is_r_or_s_whatever_the_substituents():
    """L-alanine, L-serine and L-phenylalanine are S, and L-cysteine is R."""
    acids = [f"N[C@@H]({side})C(=O)O" for side in ("C", "CO", "Cc1ccccc1", "CS")]
    rows = featurise(acids, FeaturiserSettings(canonical=True)).table["nodes"].to_pylist()
    assert [max(atom[1] for atom in atoms) for atoms in rows] == [2, 2, 2, 1]


def test_without_stereo_all_stereoisomers_are_one():
    assert all(len(features_of(isomers, stereo=False)) == 1 for isomers in STEREOISOMERS)
