"""Files on any pyarrow file system, written so that a reader never sees half of one."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import pyarrow as pa
from pyarrow import fs

from preprocess.errors import UserError


@dataclass(frozen=True)
class Location:
    """A file or folder."""

    uri: str
    path: str
    filesystem: fs.FileSystem = field(compare=False, repr=False)

    @classmethod
    def of(cls, uri: str | Path) -> Self:
        if "://" not in str(uri):
            path = str(Path(uri).expanduser().absolute())
            return cls(path, path, fs.LocalFileSystem())
        try:
            filesystem, path = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"cannot open {uri}: {error}") from error
        return cls(str(uri).rstrip("/"), path.rstrip("/"), filesystem)

    def __truediv__(self, name: str) -> Self:
        return replace(self, uri=f"{self.uri}/{name}", path=f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def is_file(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).is_file)

    def is_folder(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def children(self) -> list[Self]:
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        names = sorted(info.base_name for info in found)
        return [self / name for name in names if not name.startswith(".")]

    def open(self) -> IO[bytes]:
        file: IO[bytes] = self.filesystem.open_input_file(self.path)
        return file

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self} is damaged: {error}") from error

    def has_checksum(self, expected: str) -> bool:
        return self.is_file() and checksum(self.read()) == expected

    def write(self, data: bytes) -> None:
        if not self.is_local:  # An object appears whole or not at all.
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)
            return
        write_then_rename(Path(self.path), [data])

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=1).encode() + b"\n")

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)


def write_then_rename(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def fingerprint(description: Any) -> str:
    """A short name for anything that JSON can hold."""
    return checksum(json.dumps(description, sort_keys=True).encode())[:16]
