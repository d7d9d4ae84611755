"""PCQM4M, versions 1 and 2, from the official folder or zip, with the official splits."""

import gzip
import io
import pickle
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from csv import DictReader
from csv import Error as CsvError
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from preprocess.common.errors import UserError
from preprocess.common.retry import is_storage_outage
from preprocess.common.storage import Location, stream_checksum
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array
from preprocess.shards.reader import Split
from preprocess.sources import Converted, Source
from preprocess.sources.molecules.featuriser import describe_features
from preprocess.sources.molecules.labelled import convert_text_labels
from preprocess.sources.overview import FIRST_ROWS, Column, Overview
from preprocess.splits import describe_sample, sample_rows

TABLE, SPLITS = "raw/data.csv.gz", "split_dict.pt"
OFFICIAL_URL = "https://dgl-data.s3-accelerate.amazonaws.com/dataset/OGB-LSC/"
ARCHIVES = {  # version -> the name of its zip and of the folder inside, and the zip's MD5
    "v1": ("pcqm4m_kddcup2021", "5144ebaa7c67d24da1a2acbe41f57f6a"),
    "v2": ("pcqm4m-v2", "65b742bafca5670be4497499db7d361b"),
}
FOLDERS = [name for name, _ in ARCHIVES.values()]
ZIPS = [f"{name}.zip" for name in FOLDERS]
SPLIT_NAMES = [("train", "valid", "test"), ("train", "valid", "test-dev", "test-challenge")]
T = TypeVar("T")


class Pcqm4m(Source):
    checked_rows = 2000

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        if not settings.path:
            raise UserError(
                "set data.path to PCQM4M's official folder or zip; "
                "or add data.download=v2 (or v1) to fetch it"
            )
        self.location = Location.of(settings.path)
        if settings.download:
            name, md5 = ARCHIVES[settings.download]
            self.location = download(f"{OFFICIAL_URL}{name}.zip", md5, self.location)
        else:
            location = self.location.ensure_reachable()
            self.location = _downloaded_zip(location) or location

    @property
    def targets(self) -> list[str]:
        return self.settings.targets or ["homolumogap"]

    def describe(self) -> dict[str, Any]:
        splits = self._split_dict() if self.settings.max_rows else {}
        return {
            "dataset": "PCQM4M, with DFT HOMO–LUMO gaps in eV",
            "sha256": {name: self._read(name, stream_checksum) for name in (TABLE, SPLITS)},
            **describe_features(self.settings.featuriser),
            **describe_sample(map(len, splits.values()), self.settings),
        }

    def overview(self) -> Overview:
        first = self._read(TABLE, _first_rows)
        roles = {"idx": ("row", "id"), "smiles": ("molecule", "SMILES")}
        roles |= dict.fromkeys(self.targets, ("target", "number"))
        return Overview(
            f"OGB's table {TABLE}, with the official splits of {SPLITS}",
            [Column(name, *role) for name, role in roles.items()],
            [{name: row.get(name) or None for name in roles} for row in first],
        )

    def pieces(self) -> Iterator[tuple[str, pa.Table]]:
        # Splits name rows in any order, so the table is unpacked to disk, and mapped.
        with NamedTemporaryFile(prefix="hot-") as unpacked:
            with pa.ipc.new_stream(unpacked.name, self._schema) as writer:
                for block in self._blocks():
                    writer.write(block)
            blocks = pa.ipc.open_stream(pa.memory_map(unpacked.name))
            table = Split([pa.table(block) for block in blocks])
        splits = self._splits(len(table))
        return self.cut(table, {name: sample_rows(splits[name], self.settings) for name in splits})

    def convert(self, piece: pa.Table) -> Converted:
        # Some official rows, with six-valent Si or P, break the rules of today's RDKit.
        return convert_text_labels(piece, self.targets, self.settings.featuriser, lenient=True)

    @property
    def _schema(self) -> pa.Schema:
        texts = dict.fromkeys(["smiles", *self.targets], pa.string())
        return pa.schema({"row": pa.int64()} | texts)

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        """A file of the data set, which may lie one folder down, as the official zip has it."""
        location = self.location
        if location.is_file():
            try:
                with location.open() as file, zipfile.ZipFile(file) as archive:
                    paths = [p for p in archive.namelist() if PurePosixPath(p).match(name)]
                    yield archive.open(_only(paths, location, name))
            except (zipfile.BadZipFile, zlib.error) as error:
                if (cause := error.__context__) and is_storage_outage(cause):
                    raise cause from None  # zipfile takes a failed read for a bad archive.
                raise UserError(f"{location} is not PCQM4M's folder or zip: {error}") from error
            return
        if not location.is_folder():
            raise UserError(f"data.path: {location} does not exist")
        paths = [name, *(f"{folder}/{name}" for folder in FOLDERS)]
        path = _only([p for p in paths if (location / p).is_file()], location, name)
        with (location / path).open() as file:
            yield file

    def _read(self, name: str, consume: Callable[[IO[bytes]], T]) -> T:
        """After an outage, `consume` gets the file again from its start."""

        def attempt() -> T:
            with self._open(name) as file:
                return consume(file)

        return self.location.with_retries(attempt)

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        columns, start = ["idx", *self._schema.names[1:]], 0
        options = csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string()))
        with NamedTemporaryFile(prefix="hot-") as copy:
            # Arrow's reading threads must not call into Python.
            self._read(TABLE, lambda file: _copy(file, Path(copy.name)))
            try:
                blocks = csv.open_csv(pa.input_stream(copy.name, "gzip"), convert_options=options)
                header, where = blocks.schema.names, f"{self.location}: {TABLE}"
                if bad := [column for column in columns if header.count(column) != 1]:
                    raise UserError(f"{where} needs one column {bad[0]!r}; it has {header}")
                for block in blocks:
                    numbers, *cells = (pc.utf8_trim_whitespace(block[name]) for name in columns)
                    rows = pa.array(np.arange(start, start := start + len(block)))
                    if not numbers.equals(rows.cast(pa.string())):
                        raise UserError(
                            f"{self.location}: the column 'idx' of {TABLE} must count the rows "
                            "from 0, since the splits name rows by it; were rows sorted or removed?"
                        )
                    yield pa.record_batch([rows, *cells], schema=self._schema)
            except (pa.ArrowInvalid, OSError) as error:
                raise UserError(f"{self.location}: cannot read {TABLE}: {error}") from error

    def _split_dict(self) -> dict[str, Array]:
        where = f"{self.location}: {SPLITS}"
        loaded = _load_arrays(self._read(SPLITS, lambda file: file.read()), where)
        names = next((n for n in SPLIT_NAMES if set(n) == set(loaded)), None)
        if names is None:
            raise UserError(f"{where} has the splits {list(loaded)}, those of neither version")
        return {name: loaded[name].astype(np.int64, copy=False) for name in names}

    def _splits(self, num_rows: int) -> dict[str, Array]:
        where, splits = f"{self.location}: {SPLITS}", self._split_dict()
        rows = np.concatenate(list(splits.values()))
        if len(outside := rows[(rows < 0) | (rows >= num_rows)]):
            raise UserError(f"{where} names row {outside[0]}, but {TABLE} has {num_rows} rows")
        uses = np.bincount(rows, minlength=num_rows)
        if len(faulty := np.flatnonzero(uses != 1)):
            raise UserError(f"{where} names row {faulty[0]} {uses[faulty[0]]} times, not once")
        return splits


def is_pcqm4m(location: Location) -> bool:
    """Whether this is PCQM4M, as opposed to a user's table or a folder of tables."""
    if location.is_folder():
        return bool({SPLITS, *FOLDERS, *ZIPS} & {*location.sizes()})
    if not location.is_file():
        return False
    with location.open() as file:
        entries = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
    return any(entry.endswith(SPLITS) for entry in entries)


def download(url: str, md5: str, folder: Location) -> Location:
    """Fetches the archive into `folder`, unless a copy with that checksum is there."""
    import pooch

    if not folder.is_local or folder.is_file():
        raise UserError(f"data.download needs a local folder as data.path, not {folder}")
    name = url.rpartition("/")[2]
    try:
        pooch.retrieve(url, f"md5:{md5}", fname=name, path=folder.path, progressbar=True)
    except (OSError, ValueError) as error:
        raise UserError(f"could not download {url}: {error}") from error
    return folder / name


def _downloaded_zip(folder: Location) -> Location | None:
    """The official zip in a folder that has no unpacked data."""
    if not folder.is_folder() or {"raw", *FOLDERS} & set(entries := folder.sizes()):
        return None
    zips = [name for name in ZIPS if name in entries]
    return folder / _only(zips, folder, TABLE) if zips else None


def _first_rows(file: IO[bytes]) -> list[dict[str, str]]:
    """Unpacks only the start. What is wrong with the table is reported when all of it is read."""
    with suppress(OSError, EOFError, zlib.error, CsvError), gzip.open(file) as table:
        lines = table.read(2**14).decode("utf-8-sig", "replace").splitlines()
        return list(DictReader(lines[: 1 + FIRST_ROWS]))
    return []


def _copy(file: IO[bytes], destination: Path) -> None:
    with destination.open("wb") as copy:
        shutil.copyfileobj(file, copy, 2**21)


def _only(paths: list[str], location: Location, name: str) -> str:
    if len(paths) > 1:
        raise UserError(f"{location} holds {' and '.join(paths)}; point data.path at one of them")
    if not paths:
        raise UserError(f"{location} is not PCQM4M's folder or zip: it has no {name}")
    return paths[0]


def _load_arrays(data: bytes, where: str) -> dict[str, Array]:
    """Reads a torch file of integer arrays with torch's restricted loader, which runs no code."""
    import torch

    reconstruct = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [
        bytes,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in np.typecodes["AllInteger"]},
        *((reconstruct, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    ]
    try:
        with torch.serialization.safe_globals(allowed):
            loaded = torch.load(io.BytesIO(data), weights_only=True)
        arrays = {name: np.asarray(rows) for name, rows in loaded.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, AttributeError) as error:
        raise UserError(f"{where} is damaged, or holds more than arrays of row numbers") from error
    for name, rows in arrays.items():
        if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
            raise UserError(f"{where}: the split {name!r} is not a list of row numbers")
    return arrays
