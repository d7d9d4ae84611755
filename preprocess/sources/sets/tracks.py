"""A table with a row for each jet, as sets of tracks.

Shape letters: G jets, N tracks, F features.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from preprocess.shards.columns import Array, Graphs, whole_column
from preprocess.shards.format import RowNote
from preprocess.sources import Converted
from preprocess.sources.sets.pairs import Pairs, set_rows, size_error

TRACK_FEATURES = ["trk_d0", "trk_z0", "trk_phi", "trk_ctgtheta", "trk_pt", "trk_charge"]
FEATURES = [*TRACK_FEATURES, "jet_pt", "jet_eta", "jet_phi", "jet_M"]
VERTEX, FLAVOUR = "trk_vtx_index", "jet_flav"


class Jets(NamedTuple):
    usable: pa.Table
    rejected: list[RowNote]

    @property
    def sizes(self) -> Array:
        """[G] The number of tracks of each jet."""
        return track_counts(self.usable)

    @property
    def tracks(self) -> Array:
        """[N, F] A track's features, then its jet's."""
        columns = [_values(self.usable, name) for name in FEATURES]
        own, shared = columns[: len(TRACK_FEATURES)], columns[len(TRACK_FEATURES) :]
        return np.stack([*own, *(values.repeat(self.sizes) for values in shared)], 1)


def is_per_track(branch: str) -> bool:
    return branch.startswith("trk_")


def track_counts(piece: pa.Table, branch: str = FEATURES[0]) -> Array:
    return whole_column(piece[branch]).value_lengths().to_numpy()


def jet_keys(piece: pa.Table) -> list[int]:
    """[G] Hashes that copies of a jet share: of its own features, and of its tracks' sums."""
    columns = []
    for name in FEATURES:
        counts = track_counts(piece, name) if is_per_track(name) else np.ones(len(piece), int)
        columns.append(np.bincount(Pairs(counts).set_of_node, _values(piece, name), len(piece)))
    return [hash(jet.tobytes()) for jet in np.stack(columns, 1)]


def checked_jets(piece: pa.Table) -> Jets:
    """`piece` has the column `row`, and one for each branch."""
    sizes = track_counts(piece)
    faults = {jet: error for jet, size in enumerate(sizes) if (error := size_error(size, "tracks"))}
    for name in piece.column_names:
        counts = track_counts(piece, name) if is_per_track(name) else np.ones_like(sizes)
        for jet in Pairs(counts).set_of_node[~np.isfinite(_values(piece, name))]:
            faults.setdefault(jet, f"{name} is not a finite number")
        for jet in np.flatnonzero((counts != sizes) & is_per_track(name)).tolist():
            faults.setdefault(jet, f"{counts[jet]} values of {name} for {sizes[jet]} tracks")
    notes = [RowNote(row=piece["row"][jet].as_py(), reason=faults[jet]) for jet in sorted(faults)]
    return Jets(piece.filter(~np.isin(np.arange(len(piece)), [*faults])), notes)


def convert_jets(piece: pa.Table) -> Converted:
    """Each vertex becomes a hyperedge of its tracks."""
    jets = checked_jets(piece)
    pairs, vertex = Pairs(jets.sizes), _values(jets.usable, VERTEX)
    vertices, member_counts = np.unique(
        np.stack([pairs.set_of_node, vertex], 1), axis=0, return_counts=True
    )
    graphs = Graphs(
        node_counts=jets.sizes,
        nodes=jets.tracks,
        hyperedge_counts=np.bincount(vertices[:, 0].astype(int), minlength=len(jets.sizes)),
        member_counts=member_counts,
        members=pairs.index_in_set[np.lexsort([vertex, pairs.set_of_node])],
    )
    table = set_rows(jets.usable["row"].to_numpy(), graphs)
    flavours = pa.array(_values(jets.usable, FLAVOUR).astype(np.int32))
    return Converted(table.append_column("flavour", flavours), jets.rejected)


def _values(piece: pa.Table, name: str) -> Array:
    column = whole_column(piece[name])
    return (column.flatten() if is_per_track(name) else column).to_numpy()
