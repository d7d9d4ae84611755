"""Labelled molecules for `hot evaluate`, featurised with a model's own settings."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from preprocess.errors import UserError
from preprocess.graphs import column_matrix
from preprocess.settings import DataSettings, FeaturiserSettings
from preprocess.sources import Converted, open_source
from preprocess.sources.labelled import convert_molecules, convert_text_labels
from preprocess.storage import Location
from preprocess.tables import open_table

CHUNK_ROWS = 4096


def read_labelled(
    path: str, split: str, targets: list[str], featuriser: FeaturiserSettings
) -> Iterator[Converted]:
    """A split of PCQM4M's folder or zip, or all of a CSV file, whose rows are numbered by line."""
    if Location.of(path).is_folder() or path.lower().endswith(".zip"):
        source = open_source(DataSettings(path=path, targets=targets, featuriser=featuriser))
        pieces = list(source.pieces())
        if split not in (splits := dict(pieces)):
            raise UserError(f"{path} has no split {split!r}, only {', '.join(splits)}")
        yield from (source.convert(piece) for name, piece in pieces if name == split)
        return
    with open_table(Path(path), ["smiles", *targets]) as table:
        for chunk in table.chunks(CHUNK_ROWS):
            lines = [line for line, _ in chunk]
            piece = pa.table({"row": lines, **table.named_cells(chunk)})
            yield convert_text_labels(piece, targets, featuriser)


def featurise_again(rows: pa.Table, featuriser: FeaturiserSettings) -> Converted:
    labels = column_matrix(rows["targets"])
    # Lenient, because each of these rows has been accepted by its source.
    return convert_molecules(rows, labels.__getitem__, labels.shape[1], featuriser, lenient=True)
