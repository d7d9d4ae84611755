"""Finds the usable hyperedges and their copies, and gives each row its fate.

It leaves these tables, with a block for each block that was read:
- `NAMES`: the block's distinct names, each with a `hash`.
- `SETS`: `row`, and `members` as rows of `NAMES`.
- `FATES`: `fate`.
- `TIMES`, if the split is by time: of each training row, the rank of its `time`, and its `place`.

Shape letters: E hyperedges.
"""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.common.errors import UserError
from preprocess.settings import SPLITS, DataSettings
from preprocess.shards.columns import Array, first_rows, whole_column
from preprocess.shards.stages import Facts, Stages, by_range, each
from preprocess.shards.store import Store
from preprocess.sources.hypergraphs import limits, splits
from preprocess.sources.hypergraphs.index import time_places, wide_lists
from preprocess.sources.hypergraphs.node_sets import NodeSets, splitmix64
from preprocess.sources.hypergraphs.numbering import hashes, identify, usable_sets
from preprocess.sources.hypergraphs.splits import TIME, Fate
from preprocess.sources.hypergraphs.stages.blocks import NAMED, Block, Blocks
from preprocess.sources.hypergraphs.stages.edges import ORDERED
from preprocess.splits import sample_rows

NAMES, SETS, FATES, TIMES = "names", "sets", "fates", "times"
_KEYS, _GIVEN_TIMES, _COPIES = "keys", "given-times", "copies"


@dataclass(frozen=True)
class Splitting:
    fates: Array  # [blocks, fates] the number of rows
    is_by_time: bool
    is_given: bool
    counts: dict[str, int]

    def lengths(self, split: str) -> list[int]:
        return self.fates[:, SPLITS.index(split)].tolist()


def split_blocks(
    blocks: Blocks, settings: DataSettings, samples: bool, stages: Stages
) -> Splitting:
    """Without `samples`, `data.max_rows` keeps the first rows of each split."""
    store, count = stages.store, len(blocks.hyperedges)
    check = partial(_check, store, blocks.hyperedges, settings)
    facts = stages.map("checking the hyperedges", check, count)
    store.delete(NAMED, ORDERED)
    starts = np.cumsum([0, *each(facts, "rows")])
    limits.require_at_most(limits.MAX_ROWS, max(starts[-1], *each(facts, "last_row")), "rows")
    is_given = splits.gives_split(blocks.about["columns"], settings)
    given, times = ({*chain(*each(facts, key))} for key in ("given", "times"))
    is_by_time = splits.splits_by_time(given, times, settings)
    splits.require_foldable(is_given, is_by_time, settings)
    if is_by_time:
        _require_times(facts)
    send, receive = partial(_by_key, store, starts), partial(_find_copies, store)
    copies = stages.group_by("finding copies", send, count, receive, count)
    assign = partial(_assign, store, starts, settings, is_by_time, samples)
    (assigned,) = stages.map("splitting", assign)
    store.delete(_KEYS, _GIVEN_TIMES, _COPIES)
    counts = {"repeated_hyperedges": sum(each(copies, "repeats"))}
    counts |= {key: sum(each(facts, key)) for key in ("repeated_members", "single_nodes")}
    return Splitting(np.array(assigned["fates"]), is_by_time, is_given, counts)


def _check(store: Store, blocks: list[Block], settings: DataSettings, index: int) -> Facts:
    rows = blocks[index].read(store)
    lists = {
        key[:-1]: whole_column(rows[key]) for key in ("names", "types") if key in rows.column_names
    }
    members = pa.table({key: column.flatten() for key, column in lists.items()})
    codes = identify(members)
    names = members.take(first_rows(codes))
    named = NodeSets(codes, lists["name"].value_lengths().to_numpy().astype(np.int64))
    sets, fates = usable_sets(named, pc.equal(names["name"], "").to_numpy()[codes])
    # Sets are told apart by these. Nodes are not, and only travel by the hash of their name.
    name_hashes = node_hashes = hashes(names["name"])
    if "type" in lists:
        node_hashes = splitmix64(name_hashes) ^ hashes(names["type"])
    usable = np.flatnonzero(fates == Fate.TRAIN)
    keys, kept = np.zeros(len(sets), np.uint64), sets.take(usable)
    keys[usable] = NodeSets(node_hashes[kept.members], kept.sizes).keys()
    about = [name for name in ("row", "split", TIME) if name in rows.column_names]
    hyperedges, given = rows.select(about).take(usable).to_pandas(), []
    if splits.gives_split(about, settings):
        fates[usable] = splits.given_fates(hyperedges)
        given = [SPLITS[fate] for fate in np.unique(fates[usable])]
    store.write(NAMES, index, names.append_column("hash", pa.array(name_hashes)))
    store.write(SETS, index, pa.table({"row": rows["row"], "members": wide_lists(sets)}))
    store.write(_KEYS, index, pa.table({"key": keys, "fate": fates}))
    return _store_times(store, index, hyperedges, settings) | {
        "rows": len(rows),
        "last_row": int(rows["row"].to_numpy().max(initial=0)),
        "given": given,
        "repeated_members": len(codes) - len(sets.members),
        "single_nodes": int((sets.sizes == 1).sum()),
    }


def _store_times(
    store: Store, index: int, hyperedges: pd.DataFrame, settings: DataSettings
) -> Facts:
    """Those of the usable rows. A fault matters only if the split turns out to be by time."""
    facts: Facts = {"times": splits.two_times(hyperedges)}
    try:
        times = np.zeros(0) if settings.split == "random" else splits.times_of(hyperedges)
    except UserError as error:
        return facts | {"time_fault": str(error)}
    store.write(_GIVEN_TIMES, index, pa.table({TIME: times}))
    if len(times) and times.dtype.kind == "M":
        return facts | {"dates": splits.unlike_other_times(hyperedges)}
    return facts | {"has_numbers": len(times) > 0}


def _require_times(facts: list[Facts]) -> None:
    has_numbers = any(block.get("has_numbers") for block in facts)
    for block in facts:
        if fault := block.get("time_fault") or (has_numbers and block.get("dates")):
            raise UserError(fault)


def _by_key(store: Store, starts: Array, index: int) -> tuple[pa.Table, Array]:
    rows = store.read(_KEYS, index)
    indices = np.arange(starts[index], starts[index + 1], dtype=np.uint32)
    rows = rows.append_column("index", pa.array(indices))
    rows = rows.filter(rows["fate"].to_numpy() <= Fate.TEST)
    return rows, by_range(rows["key"].to_numpy(), len(starts) - 1)


def _find_copies(store: Store, group: int, rows: pa.Table) -> Facts:
    """Lists the training rows that repeat an earlier one."""
    keys, indices = rows["key"].to_numpy(), rows["index"].to_numpy()
    is_open = rows["fate"].to_numpy() == Fate.TRAIN
    codes, indices = pd.factorize(keys[is_open])[0], indices[is_open]
    firsts = indices[first_rows(codes)][codes]
    store.write(
        _COPIES, group, pa.table({"index": indices, "first": firsts}).filter(indices != firsts)
    )
    return {"repeats": len(keys) - len(pd.unique(keys))}


def _assign(
    store: Store, starts: Array, settings: DataSettings, is_by_time: bool, samples: bool, _: int
) -> Facts:
    """One task sees a few numbers of every row, since a random split permutes them all."""
    blocks = range(len(starts) - 1)
    fates = np.concatenate([store.read(_KEYS, block)["fate"].to_numpy() for block in blocks])  # [E]
    first_copies, times = np.arange(len(fates), dtype=np.uint32), None
    for copies in (store.read(_COPIES, block) for block in blocks):
        first_copies[copies["index"].to_numpy()] = copies["first"].to_numpy()
    if is_by_time:
        parts = [store.read(_GIVEN_TIMES, block)[TIME].to_numpy() for block in blocks]
        usable = np.concatenate([part for part in parts if len(part)] or [np.zeros(0)])
        times = np.zeros(len(fates), usable.dtype)
        times[fates <= Fate.TEST] = usable
    splits.assign_splits(fates, first_copies, times, settings)
    for fate in range(len(SPLITS)) if settings.max_rows else []:
        rows = np.flatnonzero(fates == fate)
        fates[rows] = Fate.NOT_SAMPLED
        fates[sample_rows(rows, settings) if samples else rows[: settings.max_rows]] = fate
    counts = []
    for block, own in enumerate(np.split(fates, starts[1:-1])):
        store.write(FATES, block, pa.table({"fate": own}))
        counts.append(np.bincount(own, minlength=len(Fate)).tolist())
    if times is not None:
        ranks = splits.time_ranks(times[fates == Fate.TRAIN])
        table, start = pa.table({TIME: ranks, "place": time_places(ranks)}), 0
        for block, count in enumerate(counts):
            store.write(TIMES, block, table.slice(start, count[Fate.TRAIN]))
            start += count[Fate.TRAIN]
    return {"fates": counts}
