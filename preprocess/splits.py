"""Train, valid and test splits: read from names, or seeded and keeping groups of rows together.

Shape letters: R rows, G groups, C targets that are classes.
"""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from preprocess.common.errors import UserError
from preprocess.settings import SPLITS, DataSettings, no_folds
from preprocess.shards.columns import Array
from preprocess.tables.text import text_lines

Group = str | int  # Rows of one group always lie in one split.


def sample_rows(rows: Array, settings: DataSettings) -> Array:
    """The rows of a split that `data.max_rows` keeps, in their order. They are drawn at random,
    because a file may be sorted."""
    if not settings.max_rows or len(rows) <= settings.max_rows:
        return rows
    drawn = np.random.RandomState(settings.seed).permutation(len(rows))[: settings.max_rows]
    return rows[np.sort(drawn)]


def describe_sample(sizes: Iterable[int], settings: DataSettings) -> dict[str, bool]:
    """Renames the shards only if `sample_rows` cuts a split, whose first rows 0.1.0 kept."""
    is_cut = settings.max_rows and max(sizes) > settings.max_rows
    return {"sampled": True} if is_cut else {}


def ogb_splits(folder: Path, rows: int) -> list[str]:
    """Reads each row's split from an OGB folder. It is blank for a row in no split."""
    found = sorted(file.parent for file in folder.glob("split/*/train.csv.gz"))
    if len(found) != 1:
        raise UserError(
            f"{folder / 'split'} needs one folder of splits, and has {len(found)}; "
            "or set data.split=random"
        )
    splits = [""] * rows
    for split in SPLITS:
        with text_lines(file := found[0] / f"{split}.csv.gz") as lines:
            for text in filter(None, map(str.strip, lines)):
                if not text.isdecimal() or len(text) > 12 or int(text) >= rows:
                    raise UserError(f"{file} names row {text[:20]!r}; there are {rows} graphs")
                if splits[int(text)]:
                    raise UserError(f"{found[0]} names row {text} twice")
                splits[int(text)] = split
    return splits


def assign_groups(
    given: Sequence[str | None] | None,
    groups: Mapping[int, str] | Sequence[str],
    faults: dict[int, str],
    settings: DataSettings,
    repeat_of: Callable[[int, str], str],
    count: int,
    classes: Array | None = None,
    wider_groups: Mapping[int, str] | None = None,
) -> tuple[dict[str, Array], dict[int, str]]:
    """Returns each split's rows, out of `count`, and why every other row is rejected.

    No group lies in two splits. If the `given` splits put it in two, the later row is rejected,
    with the reason `repeat_of(first row, its split)`. What is drawn is stratified by `classes`
    [R, C], the labels of the binary and multiclass targets, with NaN for a missing one.
    It also keeps each of the `wider_groups` together, which the `given` splits need not do.
    """
    classes = np.zeros((count, 0)) if classes is None else classes
    if given:
        require_no_fold(settings)
    splits = np.array(given or ["train"] * count, object)  # [R]
    faults = dict.fromkeys(np.flatnonzero(splits == "").tolist(), "it has no split") | faults
    splits[[*faults]] = ""
    first_copy: dict[str, int] = {}
    for split in SPLITS:
        for row in np.flatnonzero(splits == split).tolist():
            if splits[first := first_copy.setdefault(groups[row], row)] != split:
                faults[row], splits[row] = repeat_of(first, splits[first]), ""
    groups = wider_groups or groups
    if settings.fold:
        rows = np.flatnonzero(splits == "train")
        splits[rows] = assign_fold([groups[row] for row in rows.tolist()], settings, classes[rows])
    else:
        fractions = {"test": 0 if given else settings.test_share, "valid": settings.valid_share}
        for split, fraction in fractions.items():
            if fraction and split not in splits:
                rows = np.flatnonzero(splits == "train")
                left, spare = [groups[row] for row in rows.tolist()], 2 if split == "test" else 1
                is_held = hold_out(left, fraction, settings.seed, classes[rows], spare)
                splits[rows[is_held]] = split
    return {split: np.flatnonzero(splits == split) for split in SPLITS}, faults


def require_no_fold(settings: DataSettings) -> None:
    """For data that give their own split."""
    if settings.fold:
        instead = " in place of data.split_column" if settings.split_column else ""
        way_out = f"set data.split=random{instead} to ignore it, or use --repeat to keep it"
        raise UserError(no_folds("the data give their own split", way_out))


def assign_fold(
    groups: Sequence[Group], settings: DataSettings, classes: Array | None = None
) -> Array:
    """[R] Each row's split: test is the fold `data.fold`, and valid is drawn from the other folds.

    What any fold would refuse, every fold refuses, so that an error comes before the first shard.
    """
    assert settings.fold is not None
    index, count = settings.fold
    classes = np.zeros((len(groups), 0)) if classes is None else classes
    group_of = _shuffled_indices(groups, settings.seed)
    fold_of = _deal_groups(group_of, classes, min(count, len(groups)))  # [G]
    # Training and validation each need a group outside the test fold.
    if len(fold_of) < count or len(fold_of) - np.bincount(fold_of).max() < 2:
        raise UserError(
            f"the {len(groups):,} usable rows form {len(fold_of):,} group(s) that must each stay "
            f"in one split, which is too few for {count} folds with training and validation; "
            + ("use fewer folds, or more data" if count > 2 else "use more data")
        )
    folds = fold_of[group_of]  # [R]
    if settings.max_rows and (largest := np.bincount(folds).max()) > settings.max_rows:
        cause = f"data.max_rows={settings.max_rows} would cut a fold of {largest:,} rows short"
        raise UserError(no_folds(cause, "set data.max_rows=null, or use --repeat"))
    splits = np.where(folds == index, "test", "train").astype(object)
    rest = np.flatnonzero(folds != index)
    # With one seed for all folds, the same rows would be in valid each time, and never in train.
    seed = settings.seed + 2**32 * (index + 1)
    left = [groups[row] for row in rest.tolist()]
    splits[rest[hold_out(left, settings.valid_share, seed, classes[rest])]] = "valid"
    return splits


def hold_out(
    groups: Sequence[Group],
    fraction: float,
    seed: int,
    classes: Array | None = None,
    spare: int = 1,
) -> Array:
    """[R] Whether each row is held out, with all of its group.

    Groups are taken in the order of their hashes. So the order of the rows plays no part, and new
    rows move few old ones. A group that would fill over half of the quota stays in training.
    Each class gets its share, from the rarest up, and leaves `spare` groups for the other splits.
    """
    group_of, wanted = _shuffled_indices(groups, seed), max(1, round(fraction * len(groups)))
    sizes = np.bincount(group_of)  # [G]
    is_held, is_kept = np.zeros((2, len(sizes)), bool)
    rarest = np.full(len(sizes), np.inf)  # [G] the size of each group's rarest class so far
    for counts, is_class in _strata(group_of, classes):
        # A class gets at least one row, unless there are so many that they would swell the split.
        quota = max(int(sizes[is_held].sum() <= 2 * wanted), round(fraction * counts.sum()))
        due, left = quota - counts[is_held].sum(), np.flatnonzero((counts > 0) & ~is_held)
        is_large = (2 * sizes[left] > wanted) | (2 * counts[left] > max(2, quota))
        order = np.lexsort([sizes[left] * is_large, is_large, -rarest[left], is_kept[left]])
        left, is_large = left[order], is_large[order]
        is_kept[left[-(spare if is_class else 1) :]] = True
        free = left[~is_kept[left] & (~is_large | is_large.all())]
        is_held[free[counts[free].cumsum() - counts[free] < due]] = True
        rarest[counts > 0] = rarest[counts > 0].clip(max=counts.sum())
    return is_held[group_of]


def _deal_groups(group_of: Array, classes: Array, count: int) -> Array:
    """[G] Each group's fold. From the rarest class up and the largest group down, a group joins
    the fold with the fewest rows of its class, and then with the fewest rows."""
    sizes = np.bincount(group_of)
    fold_of = np.full(len(sizes), -1)
    for counts, _ in _strata(group_of, classes):
        is_dealt = fold_of >= 0
        held = (np.bincount(fold_of[is_dealt], rows[is_dealt], count) for rows in (counts, sizes))
        folds = sorted(zip(*map(np.ndarray.tolist, held), range(count), strict=True))
        left = np.flatnonzero((counts > 0) & ~is_dealt)
        for group in left[np.argsort(-counts[left], kind="stable")].tolist():
            own, rows, fold_of[group] = least = folds[0]
            heapq.heapreplace(folds, (own + int(counts[group]), rows + int(sizes[group]), least[2]))
    return fold_of


def _strata(group_of: Array, classes: Array | None) -> Iterator[tuple[Array, bool]]:
    """[G] each group's rows of a class, from the rarest class up, and at last all its rows."""
    columns, sizes = [] if classes is None else [*classes.T], np.bincount(group_of)
    found = [
        (size, target, label)
        for target, labels in enumerate(columns)
        for label, size in Counter(labels[~np.isnan(labels)].tolist()).items()
    ]
    for _, target, label in sorted(found):
        yield np.bincount(group_of[columns[target] == label], minlength=len(sizes)), True
    yield sizes, False


def _shuffled_indices(groups: Sequence[Group], seed: int) -> Array:
    """[R] Each row's group, numbered in the order of the groups' hashes."""
    order = sorted({*groups}, key=lambda group: hashlib.sha256(f"{seed} {group}".encode()).digest())
    index_of = {group: index for index, group in enumerate(order)}
    return np.array([index_of[group] for group in groups], int)
