"""Assigns hyperedges to splits. Random and time splits keep duplicates of a hyperedge together.

Shape letters: E hyperedges, D distinct ones among those that may be held out.
"""

from collections.abc import Collection
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd

from preprocess.common.errors import UserError
from preprocess.settings import SPLITS, DataSettings, no_folds
from preprocess.shards.columns import Array, first_rows
from preprocess.sources.hypergraphs.node_sets import MAX_SIZE
from preprocess.splits import assign_fold, require_no_fold
from preprocess.tables.split_names import standard_split_names

TIME = "time"  # In a shard, this column holds the rank of a training row's time.
NO_TIMES = "data.split=time needs times, and this hypergraph has none"
_TIMES = "all numbers, or all dates such as 2024-03-01, or data.split=random to ignore times"


class Fate(IntEnum):
    """What becomes of a row. The first three are in the order of `SPLITS`."""

    TRAIN, VALID, TEST, NOT_SAMPLED = range(4)
    TOO_LARGE, SINGLE_NODE, NO_MEMBER, NAMELESS_MEMBER, LATE_DUPLICATE = range(4, 9)


REASONS = {
    Fate.TOO_LARGE: f"more than {MAX_SIZE:,} members",
    Fate.SINGLE_NODE: "a single node",
    Fate.NO_MEMBER: "no member",
    Fate.NAMELESS_MEMBER: "a member has no name",
    Fate.LATE_DUPLICATE: "a copy of an earlier hyperedge, from the time of a later split",
}


def gives_split(columns: Collection[str], settings: DataSettings) -> bool:
    return "split" in columns and settings.split == "auto"


def splits_by_time(given: Collection[str], times: Collection[str], settings: DataSettings) -> bool:
    """`auto` does if the times differ, and the `given` splits leave it one to make."""
    if settings.split != "auto":
        return settings.split == "time"
    return len({*times}) > 1 and not {*given} >= _shares(settings).keys()


def two_times(hyperedges: pd.DataFrame) -> list[str]:
    """As many distinct times as `splits_by_time` needs."""
    times = hyperedges[TIME].dropna() if TIME in hyperedges else pd.Series(dtype=str)
    return [*map(str, times[times != ""].unique()[:2])]


def require_foldable(is_given: bool, is_by_time: bool, settings: DataSettings) -> None:
    if is_given:
        require_no_fold(settings)
    if settings.fold and is_by_time:
        cause = "the hyperedges have times, and training would see the future"
        raise UserError(no_folds(cause, "use --repeat, or set data.split=random"))


def assign_splits(
    fates: Array, first_copies: Array, times: Array | None, settings: DataSettings
) -> None:
    """Holds out, in `fates` [E], the splits that no row has yet. They are taken from training.
    `first_copies` [E] has, for each training row, the first one with the same members."""
    is_open = fates == Fate.TRAIN
    is_first = is_open & (first_copies == np.arange(len(fates), dtype=first_copies.dtype))
    # Numbered by first appearance, so that the split does not depend on node names.
    distinct = is_first.cumsum(dtype=np.uint32)[first_copies[is_open]] - 1
    if settings.fold:
        fates[is_open] = _as_fates(assign_fold(distinct.tolist(), settings))
        return
    of_distinct = np.full(is_first.sum(), Fate.TRAIN, np.uint8)  # [D]
    is_late = np.zeros(len(distinct), bool)
    if times is not None:
        times = times[is_open]
        first_times = times[is_first[is_open]]  # [D]
        np.minimum.at(first_times, distinct, times)
    for split, share in _shares(settings).items():
        is_left, held = of_distinct == Fate.TRAIN, SPLITS.index(split)
        if (fates == held).any() or not (left := int(is_left.sum())):
            continue
        kept = max(1, left - max(1, round(share * left)))
        if times is None:
            np.random.RandomState(settings.seed).shuffle(order := np.arange(left, dtype=np.uint32))
            of_distinct[is_left] = np.where(order >= kept, np.uint8(held), np.uint8(Fate.TRAIN))
        else:
            start = _start_of(split, first_times[is_left], kept)
            of_distinct[is_left & (first_times >= start)] = held
            # Training must not see the future.
            is_late |= (times >= start) & (of_distinct[distinct] == Fate.TRAIN)
    fates[is_open] = np.where(is_late, np.uint8(Fate.LATE_DUPLICATE), of_distinct[distinct])


def _shares(settings: DataSettings) -> dict[str, float]:
    shares = {"test": settings.test_share, "valid": settings.valid_share}
    return {split: share for split, share in shares.items() if share}


def _start_of(split: str, first_times: Array, kept: int) -> Any:
    """The time before which nearest to `kept` hyperedges first appear. So no tie is cut."""
    times, copies = np.unique(first_times, return_counts=True)
    earlier = copies.cumsum() - copies
    first = 2 if split == "test" else 1  # Training and validation each need an earlier time.
    if len(times) <= first:
        raise UserError(
            f"the hyperedges first appear at {len(times)} distinct time(s), too few to split by "
            "time; give a column `split`, or set data.split=random"
        )
    return times[first + np.abs(earlier[first:] - kept).argmin()]


def given_fates(hyperedges: pd.DataFrame) -> Array:
    """[E] By the column `split`."""
    codes, cells = hyperedges["split"].fillna("").astype(str).factorize()
    rows = hyperedges["row"].to_numpy()[first_rows(codes)]
    splits = np.array(standard_split_names([*cells], lambda i: f"row {rows[i]}"), object)
    _refuse(hyperedges, (splits == "")[codes], "split", "train, valid or test")
    return _as_fates(splits)[codes]


def given_splits(hyperedges: pd.DataFrame) -> Array:
    return np.array(SPLITS, object)[given_fates(hyperedges)]


def _as_fates(splits: Array) -> Array:
    return pd.Index(SPLITS).get_indexer(splits).astype(np.uint8)


def time_ranks(times: Array) -> Array:
    return np.unique(times, return_inverse=True)[1].astype(np.uint32)


def times_of(hyperedges: pd.DataFrame) -> Array:
    """[E] Numbers, or dates."""
    if TIME not in hyperedges:
        raise UserError(NO_TIMES)
    times = pd.to_numeric(hyperedges[TIME], errors="coerce")
    if times.isna().all():
        dates = pd.to_datetime(hyperedges[TIME], format="ISO8601", errors="coerce", utc=True)
        times = dates.dt.tz_localize(None)
    _refuse(hyperedges, times.isna(), TIME, _TIMES)
    return times.to_numpy()


def unlike_other_times(hyperedges: pd.DataFrame) -> str:
    """The message for these dates, if other hyperedges have numbers."""
    return _fault(hyperedges.iloc[0], TIME, _TIMES)


def _refuse(
    hyperedges: pd.DataFrame, is_faulty: pd.Series | Array, column: str, wanted: str
) -> None:
    if is_faulty.any():
        raise UserError(_fault(hyperedges[is_faulty].iloc[0], column, wanted))


def _fault(hyperedge: pd.Series, column: str, wanted: str) -> str:
    return f"row {hyperedge['row']} has the {column} {hyperedge[column]!r}; use {wanted}"
