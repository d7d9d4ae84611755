"""An OGB graph-property folder of molecules: its table, and its official splits."""

from pathlib import Path

from preprocess.errors import UserError
from preprocess.settings import SPLITS
from preprocess.table_files.text import text_lines

OGB_TABLE = "mapping/mol.csv.gz"
OGB_IDS = ["mol_id"]


def ogb_splits(folder: Path, rows: int) -> list[str]:
    """Each row's split; blank for one in none."""
    found = sorted(file.parent for file in folder.glob("split/*/train.csv.gz"))
    if len(found) != 1:
        raise UserError(
            f"{folder / 'split'} needs one folder of splits, and has {len(found)}; "
            "or set data.split to random or scaffold"
        )
    splits = [""] * rows
    for split in SPLITS:
        with text_lines(file := found[0] / f"{split}.csv.gz") as lines:
            for text in filter(None, map(str.strip, lines)):
                if not text.isdecimal() or len(text) > 12 or int(text) >= rows:
                    raise UserError(f"{file} names row {text[:20]!r}; {OGB_TABLE} has {rows} rows")
                if splits[int(text)]:
                    raise UserError(f"{found[0]} names row {text} twice")
                splits[int(text)] = split
    return splits
