"""Numbers that describe a whole molecule. They are those of RDKit that cost little."""

from rdkit import Chem
from rdkit.Chem import rdMolDescriptors as rdkit

_SINGLE = [
    rdkit.CalcExactMolWt,
    rdkit.CalcTPSA,
    rdkit.CalcLabuteASA,
    rdkit.CalcFractionCSP3,
    rdkit.CalcHallKierAlpha,
    rdkit.CalcChi0v,
    rdkit.CalcChi1v,
    rdkit.CalcNumHBA,
    rdkit.CalcNumHBD,
    rdkit.CalcNumHeteroatoms,
    rdkit.CalcNumRotatableBonds,
    rdkit.CalcNumAmideBonds,
    rdkit.CalcNumRings,
    rdkit.CalcNumAromaticCarbocycles,
    rdkit.CalcNumAromaticHeterocycles,
    rdkit.CalcNumAliphaticCarbocycles,
    rdkit.CalcNumAliphaticHeterocycles,
    Chem.GetFormalCharge,
    lambda molecule: len(Chem.GetMolFrags(molecule)),
]
_SEVERAL = [
    rdkit.CalcCrippenDescriptors,  # logP and molar refractivity
    rdkit.SlogP_VSA_,  # surface area by each atom's logP, refractivity and charge
    rdkit.SMR_VSA_,
    rdkit.PEOE_VSA_,
    rdkit.MQNs_,  # counts of atoms, bonds, polar groups and rings
]


def describe(molecule: Chem.Mol) -> list[float]:
    return [f(molecule) for f in _SINGLE] + [number for f in _SEVERAL for number in f(molecule)]


DESCRIPTOR_COUNT = len(describe(Chem.MolFromSmiles("C")))
