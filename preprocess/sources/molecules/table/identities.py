"""What a split must know of each molecule. RDKit's work here is nearly all that splitting a table
costs, so it is cut into pieces, which may run as tasks."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

from rdkit import Chem, rdBase

from preprocess.common.errors import RowError
from preprocess.sources import MapPieces
from preprocess.sources.molecules.canonical import without_atom_maps
from preprocess.sources.molecules.featuriser import parse_smiles
from preprocess.sources.molecules.table.parents import parent_of
from preprocess.sources.molecules.table.scaffolds import scaffold_of

PIECE_ROWS = 4096  # a second or two of work
# The canonical SMILES; the group, which is the parent's scaffold or else all stereoisomers; and the
# key of the parent structure.
Identity = tuple[str, str, str]


def identify(
    smiles: list[str], by_scaffold: bool, map_pieces: MapPieces
) -> Iterator[Identity | str]:
    """Each row's identity, or else why it is no molecule."""
    pieces = [smiles[start : start + PIECE_ROWS] for start in range(0, len(smiles), PIECE_ROWS)]
    function = partial(_identify_piece, by_scaffold=by_scaffold)
    return chain.from_iterable((map_pieces if len(pieces) > 1 else map)(function, pieces))


def _identify_piece(piece: list[str], by_scaffold: bool) -> list[Identity | str]:
    found: list[Identity | str] = []
    with rdBase.BlockLogs():
        for smiles in piece:
            try:
                found.append(_identify(smiles, by_scaffold))
            except RowError as error:
                found.append(str(error))
    return found


def _identify(smiles: str, by_scaffold: bool) -> Identity:
    molecule = without_atom_maps(parse_smiles(smiles)[0], smiles)
    name = Chem.MolToSmiles(molecule)
    parent, key = parent_of(molecule, name)
    if by_scaffold:
        return name, scaffold_of(parent), key
    if not any(mark in name for mark in "@/\\"):
        return name, name, key
    Chem.RemoveStereochemistry(molecule)
    return name, Chem.MolToSmiles(Chem.RemoveHs(molecule)), key
