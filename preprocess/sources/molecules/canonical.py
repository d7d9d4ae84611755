"""One form for all spellings of a molecule, with chirality by the Cahn-Ingold-Prelog rules."""

from contextlib import suppress

from rdkit import Chem
from rdkit.Chem import rdCIPLabeler

MAX_CIP_STEPS = 200_000  # The rules take exponential time in symmetric cages.
_TAG_OF_LABEL = {"R": Chem.ChiralType.CHI_TETRAHEDRAL_CW, "S": Chem.ChiralType.CHI_TETRAHEDRAL_CCW}


def without_atom_maps(molecule: Chem.Mol, smiles: str) -> Chem.Mol:
    """Changes the molecule in place. `smiles` is what it was read from."""
    for atom in molecule.GetAtoms() if ":" in smiles else []:
        atom.SetAtomMapNum(0)
    return molecule


def canonical_form(molecule: Chem.Mol, smiles: str) -> Chem.Mol:
    """The molecule as read from its canonical SMILES, so that no feature depends on the order in
    which its atoms were written. One whose SMILES RDKit cannot read again keeps its order."""
    written = Chem.MolToSmiles(without_atom_maps(molecule, smiles))
    return Chem.MolFromSmiles(written) or molecule


def chiral_tags(molecule: Chem.Mol) -> dict[int, Chem.ChiralType]:
    """Maps R and r to clockwise, and S and s to anticlockwise, for each atom with such a label.
    RDKit's own tags refer to the order of an atom's bonds, which a model does not see."""
    labelled = Chem.Mol(molecule)  # Labelling rewrites the stereochemistry of bonds.
    with suppress(RuntimeError):
        rdCIPLabeler.AssignCIPLabels(labelled, maxRecursiveIterations=MAX_CIP_STEPS)
        atoms = map(labelled.GetAtomWithIdx, range(labelled.GetNumAtoms()))
        labels = {a.GetIdx(): a.GetProp("_CIPCode").upper() for a in atoms if a.HasProp("_CIPCode")}
        return {i: _TAG_OF_LABEL[label] for i, label in labels.items() if label in _TAG_OF_LABEL}
    return {}
