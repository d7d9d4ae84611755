"""The cells that a job needs, from a file, a folder of files, or an OGB folder."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from preprocess.errors import UserError
from preprocess.settings import SPLIT_NAMES, DataSettings
from preprocess.smiles_column import smiles_column
from preprocess.sources.table.ogb_folder import OGB_IDS, OGB_TABLE, ogb_splits
from preprocess.splits import splits_of_files
from preprocess.table_files import open_table, passed_over, tables_in
from preprocess.tables import listed, places_of, plain_name

SPLIT_COLUMN = "split"
MAX_TARGETS = 1024


@dataclass
class Cells:
    """Each list has an item for every row."""

    smiles_column: str
    targets: list[str]
    files: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    smiles: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)  # the targets and the inputs
    splits: list[str | None] = field(default_factory=list)  # None where the data name none
    remarks: list[str] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{self.files[row]}, row {self.lines[row]}"


def read_cells(path: Path, settings: DataSettings, usual_smiles: str = "smiles") -> Cells:
    is_ogb = (path / OGB_TABLE).is_file()
    files = [path / OGB_TABLE] if is_ogb else tables_in(path)
    takes_splits = settings.split == "auto"
    by_name = takes_splits and not settings.split_column and len(files) > 1
    named = splits_of_files([file.name for file in files]) if by_name else [None] * len(files)
    cells = Cells("", [], remarks=[] if is_ogb else passed_over(path))

    def first_column(candidates: list[list[str]]) -> list[str]:
        return [settings.smiles or smiles_column(candidates, usual_smiles)]

    for file, split_of_file in zip(files, named, strict=True):
        with open_table(file, first_column) as table:
            (smiles,), header = table.columns, table.header
        has_splits = takes_splits and places_of(SPLIT_COLUMN, header)
        split_column = settings.split_column or (SPLIT_COLUMN if has_splits else None)
        others = [smiles, *settings.inputs, *filter(None, [split_column])]
        if not cells.targets:
            cells.smiles_column = smiles
            cells.targets = _targets(file, header, settings.targets, others, is_ogb)
        names = [*others, *cells.targets]
        with open_table(file, names) as table:
            if len({*table.columns.values()}) < len(names):
                raise UserError(f"{listed(names)} name one column twice; each has one use")
            numbers: dict[str, list[str]] = {n: [] for n in [*cells.targets, *settings.inputs]}
            for chunk in table.chunks(4096):
                found = table.named_cells(chunk)
                cells.files += [file.name] * len(chunk)
                cells.lines += [line for line, _ in chunk]
                cells.smiles += map(str.strip, found[smiles])
                for name, column in numbers.items():
                    column += found[name]
                cells.splits += (
                    found[split_column] if split_column else [split_of_file] * len(chunk)
                )
        for name, column in numbers.items():  # Each file has its own way with commas.
            cells.columns.setdefault(name, []).extend(table.as_numbers(column))
    if not cells.lines:
        raise UserError(f"{path} has a header, but no row")
    if is_ogb and takes_splits and not any(cells.splits):
        cells.splits = [*ogb_splits(path, len(cells.lines))]
    _name_splits(cells)
    return cells


def _targets(
    file: Path, header: list[str], asked: list[str] | None, others: list[str], is_ogb: bool
) -> list[str]:
    taken = {*map(plain_name, [*others, "", *(OGB_IDS if is_ogb else [])])}
    free = [name.strip() for name in header if plain_name(name) not in taken]
    if asked is None and not (free and (is_ogb or len(free) == 1)):
        found = f"besides the SMILES it has {listed(free)}" if free else "it has only SMILES"
        raise UserError(f"set data.targets=[…] to the columns of {file} to learn; {found}")
    targets: list[str] = []
    for name in asked or free:
        pattern = plain_name(name).replace("[", "[[]")  # Brackets hold units.
        matches = [column for column in free if fnmatchcase(plain_name(column), pattern)]
        targets += [name.strip()] if places_of(name, header) or not matches else matches
    if len(targets) > MAX_TARGETS:
        raise UserError(f"{file} has {len(targets):,} targets; the limit is {MAX_TARGETS:,}")
    return [*dict.fromkeys(targets)]


def _name_splits(cells: Cells) -> None:
    """A blank stays blank, and costs its row."""
    if all(split is None for split in cells.splits):
        return
    for row, split in enumerate(cells.splits):
        cells.splits[row] = SPLIT_NAMES.get(name := plain_name(split or ""), "")
        if name and not cells.splits[row]:
            raise UserError(
                f"{cells.where(row)} has the split {name[:40]!r}; "
                "use train, valid or test, or train with data.split=random"
            )
