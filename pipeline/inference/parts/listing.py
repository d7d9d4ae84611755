"""Lists an input's files, and picks the part files of a table from them, as Spark writes it."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.tables.open import SUFFIXES, is_data_name
from preprocess.tables.text import format_of

# These keep deleted and replaced rows in their folders, and only their logs tell which.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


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
        pairs = (folder.split("=", 1) for folder in self.folders if "=" in folder)
        return {unquote(k): None if v == _NULL_PARTITION else unquote(v) for k, v in pairs}


def list_files(location: Location) -> list[InputFile]:
    """The file itself, or all that a folder holds at any depth, but for markers and hidden ones."""
    system, root = location.filesystem, location.path
    info = location.with_retries(lambda: system.get_file_info(root))
    if info.is_file:
        return [InputFile(location.name, location, info.size, info.mtime_ns)]
    if info.type != fs.FileType.Directory:
        raise UserError(f"{location} does not exist")
    files, everything = [], fs.FileSelector(root, recursive=True)
    for info in location.with_retries(lambda: system.get_file_info(everything)):
        path = PurePosixPath(info.path).relative_to(root)
        if logs := _TABLE_LOGS.keys() & {*path.parts}:
            raise UserError(
                f"{location} holds a table of {_TABLE_LOGS[logs.pop()]}, whose files may have "
                "deleted rows; export it as plain Parquet"
            )
        if info.is_file and not any(map(_is_marker, path.parts)):
            files.append(InputFile(str(path), location / str(path), info.size, info.mtime_ns))
    return sorted(files, key=lambda file: file.name)


def part_files(files: list[InputFile], depth: int = 0) -> list[InputFile]:
    """Of a table whose own folder is `depth` below the input. Its folders are its partitions."""
    found = []
    for file in files:
        if all("=" in folder for folder in file.folders[depth:]):
            is_part = PurePosixPath(file.name).name.startswith("part-")
            if file.format in SUFFIXES or (is_part and not file.format):
                found.append(file)
            elif is_part:
                raise UserError(f"{file.location}: {file.format} is not read; write Parquet or CSV")
    found = [file for file in found if file.format != ".txt"] or found  # Often mere notes.
    return [file for file in found if file.size]  # Spark writes no header for no rows.


def _is_marker(name: str) -> bool:
    return not is_data_name(name) or (name.startswith("_") and "=" not in name)
