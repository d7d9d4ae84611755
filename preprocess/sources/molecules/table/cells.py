"""Reads the cells that a job needs, from a file, a folder of files, or an OGB folder."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.sources.molecules.smiles_column import smiles_column
from preprocess.sources.molecules.table.neighbours import Neighbour, NeighbourSearch
from preprocess.sources.overview import Guess
from preprocess.splits import ogb_splits
from preprocess.tables.csv_table import (
    MissingColumn,
    column_indices,
    columns_matching,
    listed,
    plain_name,
)
from preprocess.tables.labels import require_few_targets
from preprocess.tables.open import open_table, tables_in, unread_files_remark
from preprocess.tables.quantities import plain_quantities
from preprocess.tables.split_names import (
    flag_columns,
    splits_of_files,
    splits_of_flags,
    standard_split_names,
)

SPLIT_COLUMN = "split"
OGB_TABLE, OGB_IDS = "mapping/mol.csv.gz", ["mol_id"]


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
    neighbours: list[Neighbour] = field(default_factory=list)
    header: list[str] = field(default_factory=list)  # of the first file
    split_columns: list[str] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)

    @property
    def gives_splits(self) -> bool:
        return self.splits[0] is not None

    def where(self, row: int, start: int = 0) -> str:
        return f"{self.files[start + row]}, row {self.lines[start + row]}"


def read_cells(path: Path, settings: DataSettings, usual_smiles: str = "smiles") -> Cells:
    is_ogb = (path / OGB_TABLE).is_file()
    files = [path / OGB_TABLE] if is_ogb else tables_in(path)
    takes_splits = settings.split == "auto"
    by_name = takes_splits and not settings.split_column and len(files) > 1
    named = splits_of_files([file.name for file in files]) if by_name else [None] * len(files)
    cells = Cells("", [], remarks=[] if is_ogb else unread_files_remark(path))
    in_use = [*(settings.targets or []), *settings.inputs]

    def first_column(candidates: list[list[str]]) -> list[str]:
        return [settings.smiles or smiles_column(candidates, usual_smiles)]

    for file, split_of_file in zip(files, named, strict=True):
        try:
            with open_table(file, first_column, settings) as table:
                (smiles,), header = table.columns, table.header
        except MissingColumn as error:
            raise MissingColumn(f"{error}; data.smiles names the column of molecules") from None
        has_splits = takes_splits and column_indices(SPLIT_COLUMN, header)
        split_column = settings.split_column or (SPLIT_COLUMN if has_splits else None)
        flags = flag_columns(header) if takes_splits and not (split_column or split_of_file) else []
        flags = [name for name in flags if not column_indices(name, in_use)]
        others = [smiles, *settings.inputs, *filter(None, [split_column]), *flags]
        if not cells.targets:
            cells.smiles_column, cells.header = smiles, header
            cells.split_columns = others[1 + len(settings.inputs) :]
            cells.targets = _targets(file, header, settings.targets, others, is_ogb)
        names = [*others, *cells.targets]
        search = NeighbourSearch(header, cells.targets, others, settings)
        with open_table(file, names, settings, ragged=True) as table:
            if len({*table.columns.values()}) < len(names):
                raise UserError(f"{listed(names)} name one column twice; each has one use")
            start, found = len(cells.lines), {name: list[str]() for name in names}
            for chunk in table.chunks(4096):
                search.add(chunk, len(cells.lines))
                cells.lines += [line for line, _ in chunk]
                for name, column in table.named_cells(chunk).items():
                    found[name] += column
        count = len(cells.lines) - start
        cells.files += [file.name] * count
        cells.smiles += map(str.strip, found[smiles])
        cells.remarks += [*table.remarks, *search.remarks()]
        cells.neighbours += search.found()
        if table.delimiter:
            cells.guesses.append(Guess("separator", repr(table.delimiter), "data.separator"))
        if flags:
            flagged = {name: found[name] for name in flags}
            cells.splits += splits_of_flags(flagged, partial(cells.where, start=start))
        else:
            cells.splits += found[split_column] if split_column else [split_of_file] * count
        for name in [*cells.targets, *settings.inputs]:  # Each file may have its own decimal mark.
            cells.columns.setdefault(name, []).extend(
                plain_quantities(found[name], table.as_numbers)
            )
    if not cells.lines:
        raise UserError(f"{path} has a header, but no row")
    if is_ogb and takes_splits and not any(cells.splits):
        cells.splits = [*ogb_splits(path, len(cells.lines))]
    if any(split is not None for split in cells.splits):
        cells.splits = [*standard_split_names(cells.splits, cells.where)]
    return cells


def whole_names(asked: list[str], columns: list[str]) -> list[str]:
    """The command line cuts `[logD, pH 7.4]` in two, though it may be one column."""
    for column in columns:
        parts = [part.strip() for part in column.split(",")]
        if {*parts} <= {*asked} and not any(column_indices(part, columns) for part in parts):
            asked = [*dict.fromkeys(column if name in parts else name for name in asked)]
    return asked


def _targets(
    file: Path, header: list[str], asked: list[str] | None, others: list[str], is_ogb: bool
) -> list[str]:
    taken = {*map(plain_name, [*others, "", *(OGB_IDS if is_ogb else [])])}
    free = [name.strip() for name in header if plain_name(name) not in taken]
    if asked is None and not (free and (is_ogb or len(free) == 1)):
        found = f"besides the SMILES it has {listed(free)}" if free else "it has only SMILES"
        raise UserError(f"set data.targets=[…] to the columns of {file} to learn; {found}")
    targets: list[str] = []
    for name in whole_names(asked, header) if asked else free:
        matches = [] if column_indices(name, header) else columns_matching(name, header, free)
        targets += matches or [name.strip()]
    return require_few_targets(targets, file)
