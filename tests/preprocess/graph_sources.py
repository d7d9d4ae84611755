"""What a source of graphs makes of a folder."""

import gzip

from preprocess.settings import DataSettings
from preprocess.sources import open_source


def source_of(path, **settings):
    return open_source(DataSettings(source="graphs", path=str(path), **settings))


def rows_of(source):
    """The graphs of each split."""
    pieces = {}
    for split, piece in source.pieces():
        pieces.setdefault(split, []).extend(source.convert(piece).table.to_pylist())
    return pieces


def rejected_by(source):
    return [note for _, piece in source.pieces() for note in source.convert(piece).rejected]


def schema_of(source):
    schema = source.describe()["schema"]
    fields = [*schema["targets"], *(f for fields in schema["features"].values() for f in fields)]
    return {field["name"]: field["kind"] for field in fields}


def write(folder, **files):
    for name, text in files.items():
        (file := folder / name.replace("__", ".")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    return folder
