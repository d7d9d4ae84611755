"""Assigns hyperedges to splits. Random and time splits keep duplicates of a hyperedge together.

Shape letters: E hyperedges.
"""

from typing import Any

import numpy as np
import pandas as pd

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings, no_folds
from preprocess.shards.columns import Array
from preprocess.splits import assign_fold, require_no_fold
from preprocess.tables.split_names import standard_split_names

TIME = "time"  # In a shard, this column holds the rank of a training row's time.
LATE_DUPLICATE = "a copy of an earlier hyperedge, from the time of a later split"


def gives_split(hyperedges: pd.DataFrame, settings: DataSettings) -> bool:
    return "split" in hyperedges and settings.split == "auto"


def splits_by_time(hyperedges: pd.DataFrame, settings: DataSettings) -> bool:
    """`auto` does if the times differ, and the data leave it a split to make."""
    if settings.split != "auto" or "time" not in hyperedges:
        return settings.split == "time"
    given = {*given_splits(hyperedges)} if "split" in hyperedges else set()
    has_times = len({*hyperedges["time"].dropna().astype(str)} - {""}) > 1
    return has_times and not given >= _shares(settings).keys()


def assign_splits(hyperedges: pd.DataFrame, keys: Array, settings: DataSettings) -> Array:
    """[E] Splits, or `LATE_DUPLICATE`. If the file has no test or valid, it is taken from train."""
    if is_given := gives_split(hyperedges, settings):
        require_no_fold(settings)
    times = _times(hyperedges) if splits_by_time(hyperedges, settings) else None
    if settings.fold and times is not None:
        cause = "the hyperedges have times, and training would see the future"
        raise UserError(no_folds(cause, "use --repeat, or set data.split=random"))
    if settings.fold:
        return assign_fold(pd.factorize(keys)[0].tolist(), settings)
    splits = given_splits(hyperedges) if is_given else np.full(len(keys), "train", object)
    for held, share in _shares(settings).items():
        if (splits == held).any():
            continue
        rows = np.flatnonzero(splits == "train")
        # Numbered by first appearance, so that the split does not depend on node names.
        distinct, found = pd.factorize(keys[rows])
        kept = max(1, len(found) - max(1, round(share * len(found))))
        if times is None or not len(rows):
            is_held = np.random.RandomState(settings.seed).permutation(len(found))[distinct] >= kept
        else:
            first_times = pd.Series(times[rows]).groupby(distinct).min().to_numpy()
            start = _start_of(held, first_times, kept)
            splits[rows[times[rows] >= start]] = LATE_DUPLICATE  # Training must not see the future.
            is_held = first_times[distinct] >= start
        splits[rows[is_held]] = held
    return splits


def _shares(settings: DataSettings) -> dict[str, float]:
    shares = {"test": settings.test_share, "valid": settings.valid_share}
    return {split: share for split, share in shares.items() if share}


def _start_of(split: str, first_times: Array, kept: int) -> Any:
    """The time before which nearest to `kept` hyperedges first appear. So no tie is cut."""
    times, earlier = np.unique(np.sort(first_times), return_index=True)
    first = 2 if split == "test" else 1  # Training and validation each need an earlier time.
    if len(times) <= first:
        raise UserError(
            f"the hyperedges first appear at {len(times)} distinct time(s), too few to split by "
            "time; give a column `split`, or set data.split=random"
        )
    return times[first + np.abs(earlier[first:] - kept).argmin()]


def given_splits(hyperedges: pd.DataFrame) -> Array:
    cells = hyperedges["split"].fillna("").astype(str).tolist()
    splits = np.array(
        standard_split_names(cells, lambda i: f"row {hyperedges['row'].iloc[i]}"), object
    )
    _refuse(hyperedges, splits == "", "split", "train, valid or test")
    return splits


def time_ranks(hyperedges: pd.DataFrame) -> Array:
    return np.unique(_times(hyperedges), return_inverse=True)[1].astype(np.uint32)


def _times(hyperedges: pd.DataFrame) -> Array:
    if "time" not in hyperedges:
        raise UserError("data.split=time needs times, and this hypergraph has none")
    times = pd.to_numeric(hyperedges["time"], errors="coerce")
    if times.isna().all():
        dates = pd.to_datetime(hyperedges["time"], format="ISO8601", errors="coerce", utc=True)
        times = dates.dt.tz_localize(None)
    wanted = "all numbers, or all dates such as 2024-03-01, or data.split=random to ignore times"
    _refuse(hyperedges, times.isna(), "time", wanted)
    return times.to_numpy()


def _refuse(
    hyperedges: pd.DataFrame, is_faulty: pd.Series | Array, column: str, wanted: str
) -> None:
    if is_faulty.any():
        first = hyperedges[is_faulty].iloc[0]
        raise UserError(f"row {first['row']} has the {column} {first[column]!r}; use {wanted}")
