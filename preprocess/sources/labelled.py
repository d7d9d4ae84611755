"""What sources of labelled molecules share: shard rows from SMILES and labels."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from preprocess.errors import RowError
from preprocess.graphs import matrix_column
from preprocess.molecules import featurise
from preprocess.settings import FeaturiserSettings
from preprocess.shards import RowNote
from preprocess.sources import Converted

_LARGEST_LABEL = float(np.finfo(np.float32).max)


def convert_molecules(
    piece: pa.Table,
    labels_of: Callable[[int], Sequence[float]],
    num_targets: int,
    settings: FeaturiserSettings,
    lenient: bool = False,
) -> Converted:
    """`piece` has the columns `row` and `smiles`. `labels_of(position)` may raise `RowError`."""
    molecules = featurise(piece["smiles"].to_pylist(), settings, lenient)
    errors, labels = dict(molecules.errors), {}
    for position in molecules.kept:
        try:
            labels[position] = labels_of(position)
        except RowError as error:
            errors[position] = str(error)
    graphs = molecules.table.filter(np.array([p in labels for p in molecules.kept], bool))
    kept = piece.take(np.array(list(labels), np.int64))
    targets = np.array(list(labels.values()), np.float32).reshape(-1, num_targets)
    table = pa.table(
        {
            "row": kept["row"].cast(pa.uint32()),
            "smiles": kept["smiles"].cast(pa.string()),
            **{name: graphs[name] for name in graphs.column_names},
            "targets": matrix_column(targets),
        }
    )

    def notes(reasons: dict[int, str]) -> list[RowNote]:
        return [RowNote(row=piece["row"][p].as_py(), reason=reasons[p]) for p in sorted(reasons)]

    excused = {p: fault for p, fault in molecules.excused.items() if p in labels}
    return Converted(table, notes(errors), notes(excused))


def convert_text_labels(
    piece: pa.Table, targets: list[str], settings: FeaturiserSettings, lenient: bool = False
) -> Converted:
    """`piece` also has a text column for each target."""
    cells = {target: piece[target].to_pylist() for target in targets}
    return convert_molecules(
        piece,
        lambda position: [_parse_label(cells[target][position], target) for target in targets],
        len(targets),
        settings,
        lenient,
    )


def _parse_label(text: str | None, column: str) -> float:
    """An empty cell is a missing label, which is stored as NaN."""
    cell = (text or "").strip()
    try:
        label = float(cell) if cell else math.nan
    except ValueError:
        label = math.inf
    if abs(label) > _LARGEST_LABEL or "_" in cell:
        raise RowError(f"{column} is {cell[:40]!r}, which is not a finite number")
    return label
