"""SMILES to graphs with OGB's 9 atom and 3 bond features."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import rdkit
from rdkit import Chem, rdBase

from preprocess.errors import RowError
from preprocess.graphs import Graphs
from preprocess.offline_ogb import import_ogb
from preprocess.settings import FeaturiserSettings

MAX_SMILES_LENGTH = 5000
FEATURISER_VERSION = 1  # Raise it when a molecule's features change.

_OGB_LISTS = import_ogb("utils.features").allowable_features


@dataclass(frozen=True)
class _Feature:
    read: Callable[[Any], Any]
    position: dict[Any, int]
    size: int

    @classmethod
    def of(cls, ogb_list: str, read: Callable[[Any], Any], enum: Any = None) -> "_Feature":
        values = _OGB_LISTS[f"possible_{ogb_list}_list"]
        keys = values if enum is None else [enum.names.get(name, name) for name in values]
        return cls(read, {key: position for position, key in enumerate(keys)}, len(values))


_ATOM_FEATURES = [
    _Feature.of("atomic_num", Chem.Atom.GetAtomicNum),
    _Feature.of("chirality", Chem.Atom.GetChiralTag, Chem.ChiralType),
    _Feature.of("degree", Chem.Atom.GetTotalDegree),
    _Feature.of("formal_charge", Chem.Atom.GetFormalCharge),
    _Feature.of("numH", Chem.Atom.GetTotalNumHs),
    _Feature.of("number_radical_e", Chem.Atom.GetNumRadicalElectrons),
    _Feature.of("hybridization", Chem.Atom.GetHybridization, Chem.HybridizationType),
    _Feature.of("is_aromatic", Chem.Atom.GetIsAromatic),
    _Feature.of("is_in_ring", Chem.Atom.IsInRing),
]
_BOND_FEATURES = [
    _Feature.of("bond_type", Chem.Bond.GetBondType, Chem.BondType),
    _Feature.of("bond_stereo", Chem.Bond.GetStereo, Chem.BondStereo),
    _Feature.of("is_conjugated", Chem.Bond.GetIsConjugated),
]

_PARSER = Chem.SmilesParserParams()
_PARSER.parseName = False  # Or `CC O` would be ethane, named "O".
_UNCHECKED_PARSER = Chem.SmilesParserParams()
_UNCHECKED_PARSER.parseName = _UNCHECKED_PARSER.sanitize = _UNCHECKED_PARSER.removeHs = False


@dataclass(frozen=True)
class Featurised:
    table: pa.Table  # one row for each molecule that could be read
    kept: list[int]  # their positions in the input
    errors: dict[int, str]  # position -> why that molecule could not be read
    excused: dict[int, str]  # position -> the fault that was overlooked


def describe_features(settings: FeaturiserSettings) -> dict[str, Any]:
    """What a model must know of its input."""
    return {
        "featuriser": settings.model_dump(),
        "featuriser_version": FEATURISER_VERSION,
        "rdkit": rdkit.__version__,
        "atom_feature_sizes": [feature.size for feature in _ATOM_FEATURES],
        "bond_feature_sizes": [feature.size for feature in _BOND_FEATURES],
    }


def featurise(
    smiles: Iterable[str | None], settings: FeaturiserSettings, lenient: bool = False
) -> Featurised:
    """With `lenient`, a molecule that breaks RDKit's rules of valence is kept."""
    kept, errors, excused = [], {}, {}
    atom_counts, bond_counts = [], []
    atom_features: list[int] = []
    bond_features: list[int] = []
    members: list[int] = []
    with rdBase.BlockLogs():
        for position, text in enumerate(smiles):
            try:
                molecule, fault = _parse(text, lenient)
            except RowError as error:
                errors[position] = str(error)
                continue
            if fault:
                excused[position] = fault
            if not settings.stereo:
                Chem.RemoveStereochemistry(molecule)
            if settings.hydrogens:
                molecule = Chem.AddHs(molecule)
            # RDKit's own iterators are several times slower than indexing.
            atoms = [molecule.GetAtomWithIdx(i) for i in range(molecule.GetNumAtoms())]
            bonds = [molecule.GetBondWithIdx(i) for i in range(molecule.GetNumBonds())]
            kept.append(position)
            atom_counts.append(len(atoms))
            bond_counts.append(len(bonds))
            atom_features += _positions(atoms, _ATOM_FEATURES)
            bond_features += _positions(bonds, _BOND_FEATURES)
            for bond in bonds:
                members += bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
    graphs = Graphs(
        node_counts=np.array(atom_counts, np.int32),
        nodes=np.array(atom_features, np.uint8).reshape(-1, len(_ATOM_FEATURES)),
        hyperedge_counts=np.array(bond_counts, np.int32),
        member_counts=np.full(len(members) // 2, 2),
        members=np.array(members, np.int32),
        hyperedge_features=np.array(bond_features, np.uint8).reshape(-1, len(_BOND_FEATURES)),
    )
    return Featurised(pa.table(graphs.to_columns()), kept, errors, excused)


def _positions(items: Sequence[Any], features: list[_Feature]) -> list[int]:
    """A value outside a list takes the list's last place: "misc", or STEREOANY for a bond."""
    return [f.position.get(f.read(item), f.size - 1) for item in items for f in features]


def _parse(text: str | None, lenient: bool) -> tuple[Chem.Mol, str | None]:
    smiles = (text or "").strip()
    if not smiles:
        raise RowError("the SMILES is empty")
    if len(smiles) > MAX_SMILES_LENGTH:
        raise RowError(f"the SMILES has {len(smiles)} characters; the limit is {MAX_SMILES_LENGTH}")
    if stray := re.search(r"[^ -~]", smiles):  # RDKit would drop some of these unannounced.
        raise RowError(f"the SMILES holds the character {stray[0]!a}")
    if (molecule := Chem.MolFromSmiles(smiles, _PARSER)) is not None:
        return molecule, None

    with rdBase.CaptureErrorLog() as log:
        molecule = Chem.MolFromSmiles(smiles, _UNCHECKED_PARSER)
    if molecule is None:
        raise RowError(f"not a SMILES: {_syntax_fault(smiles, log.messages)}")
    problems = Chem.DetectChemistryProblems(molecule)
    fault = "; ".join(problem.Message().strip() for problem in problems) or "RDKit refuses it"
    if not lenient or {problem.GetType() for problem in problems} != {"AtomValenceException"}:
        raise RowError(f"not a valid molecule: {fault}")
    molecule = Chem.RemoveHs(molecule, sanitize=False)
    molecule.UpdatePropertyCache(strict=False)
    Chem.SanitizeMol(molecule, Chem.SANITIZE_ALL ^ Chem.SANITIZE_PROPERTIES)
    Chem.AssignStereochemistry(molecule, cleanIt=True)
    return molecule, fault


def _syntax_fault(smiles: str, log: str) -> str:
    if found := re.search(r"Parse Error: (.+?) (for input|while parsing)", log):
        return found[1]
    return "it holds a space" if " " in smiles else "RDKit cannot parse it"
