"""A molecule's parent structure, which its salts, charge states, tautomers and stereoisomers share.

RDKit's tautomer enumeration is too slow for a large table, so the key is an invariant instead.
"""

import re
from functools import cache

from rdkit import Chem
from rdkit.Chem import rdMolDescriptors, rdMolHash

# Organic counter-ions and solvents, which may be larger than the compound itself.
_COUNTER_IONS = {
    "acetate": "CC(=O)O",
    "trifluoroacetate": "OC(=O)C(F)(F)F",
    "lactate": "CC(O)C(=O)O",
    "oxalate": "OC(=O)C(=O)O",
    "malonate": "OC(=O)CC(=O)O",
    "succinate": "OC(=O)CCC(=O)O",
    "fumarate and maleate": "OC(=O)C=CC(=O)O",
    "malate": "OC(=O)CC(O)C(=O)O",
    "tartrate": "OC(=O)C(O)C(O)C(=O)O",
    "citrate": "OC(=O)CC(O)(CC(=O)O)C(=O)O",
    "gluconate": "OCC(O)C(O)C(O)C(O)C(=O)O",
    "stearate": "CCCCCCCCCCCCCCCCCC(=O)O",
    "benzoate": "OC(=O)c1ccccc1",
    "salicylate": "OC(=O)c1ccccc1O",
    "xinafoate": "OC(=O)c1ccc2ccccc2c1O",
    "pamoate": "OC(=O)c1cc2ccccc2c(Cc2c(O)c(C(=O)O)cc3ccccc23)c1O",
    "picrate": "Oc1c([N+](=O)[O-])cc([N+](=O)[O-])cc1[N+](=O)[O-]",
    "mesylate": "CS(=O)(=O)O",
    "methyl sulfate": "COS(=O)(=O)O",
    "triflate": "OS(=O)(=O)C(F)(F)F",
    "isethionate": "OCCS(=O)(=O)O",
    "besylate": "OS(=O)(=O)c1ccccc1",
    "tosylate": "Cc1ccc(S(=O)(=O)O)cc1",
    "napsylate": "OS(=O)(=O)c1ccc2ccccc2c1",
    "camsylate": "CC1(C)C2CCC1(CS(=O)(=O)O)C(=O)C2",
    "tetraphenylborate": "c1ccccc1[B-](c1ccccc1)(c1ccccc1)c1ccccc1",
    "triethylamine": "CCN(CC)CC",
    "dicyclohexylamine": "C1CCCCC1NC1CCCCC1",
    "tetrabutylammonium": "CCCC[N+](CCCC)(CCCC)CCCC",
    "choline": "C[N+](C)(C)CCO",
    "tromethamine": "NC(CO)(CO)CO",
    "meglumine": "CNCC(O)C(O)C(O)C(O)CO",
    "benzathine": "c1ccccc1CNCCNCc1ccccc1",
    "ethanol": "CCO",
    "dimethyl sulfoxide": "CS(C)=O",
}
_METAL = re.compile(r"\[\d*(Li|Na|K|Rb|Cs|Mg|Ca|Sr|Ba|Al|Zn|Ag)(?![a-z])")
_SALT_BOND = Chem.MolFromSmarts("[Li,Na,K,Rb,Cs,Mg,Ca,Sr,Ba,Al,Zn,Ag]-[#7,#8,#16]")
_CARBON = Chem.MolFromSmarts("[#6]")


def parent_of(molecule: Chem.Mol, smiles: str) -> tuple[Chem.Mol, str]:
    """The largest organic fragment that is no usual counter-ion, if there is one, and its key.
    `smiles` is any spelling of the molecule."""
    if re.search(r"\[\d", smiles):
        molecule = Chem.Mol(molecule)
        for atom in molecule.GetAtoms():
            atom.SetIsotope(0)
    if _METAL.search(smiles):
        molecule = _ionised(molecule)
    elif "." not in smiles:
        return molecule, _key_of(molecule)

    def rank(parent: tuple[Chem.Mol, str]) -> tuple[bool, bool, int, str]:
        fragment, key = parent
        is_organic = fragment.HasSubstructMatch(_CARBON)
        return is_organic, key not in _counter_ion_keys(), fragment.GetNumHeavyAtoms(), key

    fragments = Chem.GetMolFrags(molecule, asMols=True, sanitizeFrags=False)
    parent, key = max(((fragment, _key_of(fragment)) for fragment in fragments), key=rank)
    Chem.GetSymmSSSR(parent)
    return parent, key


def _key_of(fragment: Chem.Mol) -> str:
    """The graph of heavy atoms without bond orders, and the hydrogens of the neutral form.
    Moving, adding or removing a proton changes neither."""
    found = re.search(r"H(\d*)(?![a-z])", rdMolDescriptors.CalcMolFormula(fragment))
    hydrogens = int(found[1] or 1) if found else 0
    skeleton = Chem.RemoveAllHs(fragment, sanitize=False)
    Chem.RemoveStereochemistry(skeleton)
    graph = rdMolHash.MolHash(skeleton, rdMolHash.HashFunction.ElementGraph)
    return f"{graph} H{hydrogens - Chem.GetFormalCharge(fragment)}"


def _ionised(molecule: Chem.Mol) -> Chem.Mol:
    """Breaks the bonds of a salt that is drawn as covalent, such as `CC(=O)O[Na]`."""
    salt = Chem.RWMol(molecule)
    for pair in molecule.GetSubstructMatches(_SALT_BOND):
        salt.RemoveBond(*pair)
        for atom, change in zip(map(salt.GetAtomWithIdx, pair), (1, -1), strict=True):
            atom.SetFormalCharge(atom.GetFormalCharge() + change)
    Chem.SanitizeMol(salt, catchErrors=True)
    return salt


@cache
def _counter_ion_keys() -> set[str]:
    return {_key_of(Chem.MolFromSmiles(smiles)) for smiles in _COUNTER_IONS.values()}
