"""When two rows are the same molecule: its spellings, salts, charge states and tautomers are."""

from collections.abc import Iterable

from rdkit import rdBase

from preprocess.common.errors import RowError
from preprocess.sources.molecules.canonical import without_atom_maps
from preprocess.sources.molecules.featuriser import parse_smiles
from preprocess.sources.molecules.table.parents import parent_of
from preprocess.sources.molecules.table.scaffolds import scaffold_of


def parent_keys(smiles: Iterable[str], by_scaffold: bool = False) -> list[str]:
    """Each row's parent structure, or its scaffold. Text that RDKit refuses is its own key."""
    keys, scaffolds = [], dict[str, str]()
    with rdBase.BlockLogs():
        for text in smiles:
            try:
                molecule, _ = parse_smiles(text, lenient=True)
            except RowError:
                keys.append(text)
                continue
            parent, key = parent_of(without_atom_maps(molecule, text), text)
            # Tautomers may differ in their scaffolds, so they all take the first one's.
            keys.append(scaffolds.setdefault(key, scaffold_of(parent)) if by_scaffold else key)
    return keys
