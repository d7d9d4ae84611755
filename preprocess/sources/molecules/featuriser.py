"""SMILES to graphs with OGB's 9 atom and 3 bond features."""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import rdkit
from rdkit import Chem, rdBase

from preprocess.common.errors import RowError
from preprocess.settings import FeaturiserSettings
from preprocess.shards.columns import NUMBER_COLUMNS, Array, Graphs, list_column, matrix_column
from preprocess.sources.molecules.canonical import canonical_form, chiral_tags
from preprocess.sources.molecules.chemistry import number_counts, numbers_of
from preprocess.sources.molecules.descriptors import DESCRIPTOR_COUNT, describe
from preprocess.sources.molecules.offline_ogb import import_ogb
from preprocess.tables.sdf import UNREADABLE

MAX_SMILES_LENGTH = 5000
FEATURISER_VERSION = 1  # Raise it when a molecule's features change.

_OGB_LISTS = import_ogb("utils.features").allowable_features


@dataclass(frozen=True)
class _Feature:
    read: Callable[[Any], int]
    position: Array  # [2^16] in OGB's list, of each int16 that RDKit may give
    size: int
    marks: re.Pattern[str] | None  # If a SMILES has none of these, all its values are 0.

    @classmethod
    def of(
        cls, ogb_list: str, read: Callable[[Any], int], enum: Any = None, marks: str | None = None
    ) -> "_Feature":
        """A value outside the list maps to its last item: "misc", or STEREOANY for a bond."""
        values = _OGB_LISTS[f"possible_{ogb_list}_list"]
        position = np.full(2**16, len(values) - 1, np.uint8)
        for index, value in enumerate(values):
            if isinstance(number := enum.names.get(value) if enum else value, int):
                position[int(number)] = index
        return cls(read, position, len(values), re.compile(marks) if marks else None)


class _Columns:
    """Features of atoms or of bonds. No Python runs between RDKit's calls for one feature."""

    def __init__(self, features: list[_Feature]) -> None:
        self.counts: list[int] = []
        self._columns = [(feature, array("h")) for feature in features]

    def add(self, items: Sequence[Any], smiles: str) -> None:
        self.counts.append(len(items))
        for feature, values in self._columns:
            if feature.marks is None or feature.marks.search(smiles):
                values.fromlist([*map(feature.read, items)])
            else:  # Skip RDKit, which is five times slower to return an enum than a number.
                values.frombytes(bytes(len(items) * values.itemsize))

    def positions(self) -> Array:
        """[items, features]"""
        return np.column_stack([f.position[np.asarray(values)] for f, values in self._columns])


_ATOM_FEATURES = [
    _Feature.of("atomic_num", Chem.Atom.GetAtomicNum),
    _Feature.of("chirality", Chem.Atom.GetChiralTag, Chem.ChiralType, marks=r"[@|]"),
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
    _Feature.of("bond_stereo", Chem.Bond.GetStereo, Chem.BondStereo, marks=r"[/\\|]"),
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
    """Describes the features, for the manifest and the model."""
    # A later key is left out while it is off, so that it renames no shards.
    unused = {key for key in ("chemistry", "huckel", "canonical") if not getattr(settings, key)}
    return {
        "featuriser": settings.model_dump(exclude=unused),
        **({"number_counts": [*counts]} if any(counts := number_counts(settings)) else {}),
        "featuriser_version": FEATURISER_VERSION,
        "rdkit": rdkit.__version__,
        "atom_feature_sizes": [feature.size for feature in _ATOM_FEATURES],
        "bond_feature_sizes": [feature.size for feature in _BOND_FEATURES],
        "descriptor_count": DESCRIPTOR_COUNT * settings.descriptors,
    }


def featurise(
    smiles: Iterable[str | None], settings: FeaturiserSettings, lenient: bool = False
) -> Featurised:
    """With `lenient`, a molecule that breaks RDKit's rules of valence is kept."""
    kept, errors, excused = [], {}, {}
    nodes, edges = _Columns(_ATOM_FEATURES), _Columns(_BOND_FEATURES)
    begins: list[int] = []
    ends: list[int] = []
    descriptors, numbers, counts = [], [], number_counts(settings)
    with rdBase.BlockLogs():
        for position, text in enumerate(smiles):
            text = (text or "").strip()
            try:
                molecule, fault = parse_smiles(text, lenient)
            except RowError as error:
                errors[position] = str(error)
                continue
            if fault:
                excused[position] = fault
            if not settings.stereo:
                Chem.RemoveStereochemistry(molecule)
            if settings.canonical:
                molecule = canonical_form(molecule, text)
            if settings.descriptors:
                descriptors.append(describe(molecule))
            if settings.hydrogens:
                molecule = Chem.AddHs(molecule)
            # RDKit's own iterators are several times slower than indexing.
            atoms = [*map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))]
            bonds = [*map(molecule.GetBondWithIdx, range(molecule.GetNumBonds()))]
            if settings.canonical and "@" in text:
                for index, tag in chiral_tags(molecule).items():
                    atoms[index].SetChiralTag(tag)
            kept.append(position)
            nodes.add(atoms, text)
            edges.add(bonds, text)
            begins += map(Chem.Bond.GetBeginAtomIdx, bonds)
            ends += map(Chem.Bond.GetEndAtomIdx, bonds)
            if any(counts):
                own = slice(len(ends) - len(bonds), None)
                pairs = np.array([begins[own], ends[own]], int).T
                numbers.append(numbers_of(molecule, atoms, bonds, pairs, settings))
    graphs = Graphs(
        node_counts=np.array(nodes.counts, np.int32),
        nodes=nodes.positions(),
        hyperedge_counts=np.array(edges.counts, np.int32),
        member_counts=np.full(len(ends), 2),
        members=np.array([begins, ends], np.int32).T.ravel(),
        hyperedge_features=edges.positions(),
    )
    columns = graphs.to_columns()
    if settings.descriptors:
        matrix = np.array(descriptors, np.float32).reshape(-1, DESCRIPTOR_COUNT)
        columns["descriptors"] = matrix_column(matrix)
    for side, name in enumerate(NUMBER_COLUMNS if any(counts) else []):
        matrix = np.vstack([np.zeros((0, counts[side]), np.float16), *(n[side] for n in numbers)])
        columns[name] = list_column(np.array((nodes, edges)[side].counts), matrix_column(matrix))
    return Featurised(pa.table(columns), kept, errors, excused)


def parse_smiles(smiles: str, lenient: bool = False) -> tuple[Chem.Mol, str | None]:
    """The molecule, and the fault that was overlooked. Raises `RowError`."""
    try:
        return _parse(smiles, lenient)
    except RuntimeError as error:  # One of RDKit's own assertions, as for a valence over 127.
        raise RowError("not a valid molecule: RDKit fails on it") from error


def _parse(smiles: str, lenient: bool) -> tuple[Chem.Mol, str | None]:
    if not smiles:
        raise RowError("the SMILES is empty")
    if smiles == UNREADABLE:
        raise RowError("RDKit cannot read this record's structure")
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
