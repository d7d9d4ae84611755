"""Lists an input's files, and picks the part files of a table from them, as Spark writes it."""

from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pyarrow import fs

from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.tables.open import SUFFIXES, is_data_name
from preprocess.tables.spark import partition_cell, require_fully_written, require_plain_parts
from preprocess.tables.text import format_of


class InputFile(NamedTuple):
    name: str  # its path below the input, or the input's own name
    location: Location
    size: int
    modified: int  # nanoseconds

    @property
    def folders(self) -> tuple[str, ...]:
        return PurePosixPath(self.name).parent.parts

    @property
    def format(self) -> str:
        return format_of(Path(self.name))

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that its folders hold, such as `day=2026-01-31`."""
        return {k: v or None for folder in self.folders for k, v in partition_cell(folder).items()}


def list_files(location: Location) -> list[InputFile]:
    """The file itself, or all that a folder holds at any depth, but for markers and hidden ones."""
    system, root = location.filesystem, location.path
    info = location.with_retries(lambda: system.get_file_info(root))
    if info.is_file:
        return [InputFile(location.name, location, info.size, info.mtime_ns)]
    if info.type != fs.FileType.Directory:
        raise UserError(f"{location} does not exist")
    files, everything = [], fs.FileSelector(root, recursive=True)
    entries = defaultdict[Location, set[str]](set)  # the names in each folder that is read
    for info in location.with_retries(lambda: system.get_file_info(everything)):
        path, place = PurePosixPath(info.path).relative_to(root), location
        for name in path.parts:
            entries[place].add(name)
            if _is_marker(name):
                break
            place /= name
        else:
            files += [InputFile(str(path), place, info.size, info.mtime_ns)] * info.is_file
    for folder, names in entries.items():
        require_plain_parts(folder, names)
        require_fully_written(folder, names)
    return sorted(files, key=lambda file: file.name)


def part_files(files: list[InputFile], depth: int = 0) -> list[InputFile]:
    """Of a table whose own folder is `depth` below the input. Its folders are its partitions."""
    found = []
    for file in files:
        if all(map(partition_cell, file.folders[depth:])):
            is_part = PurePosixPath(file.name).name.startswith("part-")
            if file.format in SUFFIXES or (is_part and not file.format):
                found.append(file)
            elif is_part:
                raise UserError(f"{file.location}: {file.format} is not read; write Parquet or CSV")
    found = [file for file in found if file.format != ".txt"] or found  # Often mere notes.
    return [file for file in found if file.size]  # Spark writes no header for no rows.


def _is_marker(name: str) -> bool:
    return not is_data_name(name) or (name.startswith("_") and "=" not in name)
