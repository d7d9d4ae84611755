"""Splits that files name, and seeded ones that keep groups of rows together.

Shape letters: R rows.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from preprocess.errors import UserError
from preprocess.graphs import Array
from preprocess.settings import SPLIT_NAMES


def splits_of_files(names: Sequence[str]) -> list[str | None]:
    """What each name says. Either all name a split, or none does."""
    splits = list(map(_named_split, names))
    if any(splits) and None in splits:
        raise UserError(
            f"{names[splits.index(None)]} is not named for one split, as other files beside it "
            "are; put train, valid or test in its name, or train with data.split=random"
        )
    return splits


def hold_out(groups: Sequence[str], share: float, seed: int) -> Array:
    """[R] whether each row is held out, with all of its group.

    Groups are taken in the order of their hashes. So the order of the rows plays no part, and new
    rows move few old ones. A group that would fill over half of the room stays in training.
    """
    sizes, wanted = Counter(groups), max(1, round(share * len(groups)))
    order = sorted(sizes, key=lambda group: hashlib.sha256(f"{seed} {group}".encode()).digest())
    small = [group for group in order if 2 * sizes[group] <= wanted]
    held, count = set[str](), 0
    for group in small or sorted(order, key=sizes.__getitem__):
        if count >= wanted or len(held) + 1 == len(order):
            break
        held.add(group)
        count += sizes[group]
    return np.array([group in held for group in groups], bool)


def _named_split(name: str) -> str | None:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)  # As in TrainData and trainset.
    stems = [re.sub(r"(set|data)$", "", word.lower()) for word in words]
    splits = {SPLIT_NAMES[stem] for stem in stems if stem in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None
