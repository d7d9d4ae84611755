"""Numbers the nodes by first appearance in train, valid, the declared nodes, and test. So the
numbers do not depend on the names, and a test hyperedge changes nothing that training sees.

A position orders all appearances: it holds that part, a block, and an index in the block. A node's
number is the rank of its least position. The stages leave these tables:
- `NODES` and `TYPES`, in the order of the numbers, with each type still as its name.
- Each split, with `row` and `members`; training perhaps with `time` and `place`.
- `REJECTED`, with `row` and `fate`.

Shape letters: N nodes.
"""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from preprocess.settings import SPLITS
from preprocess.shards.columns import Array, cut_by_cost
from preprocess.shards.csr import Values
from preprocess.shards.format import NODES, REJECTED
from preprocess.shards.stages import Facts, Stages, by_range, each
from preprocess.shards.store import Store
from preprocess.sources.hypergraphs import limits
from preprocess.sources.hypergraphs.index import wide_lists
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.sources.hypergraphs.numbering import hashes, join_declared, type_names
from preprocess.sources.hypergraphs.splits import Fate
from preprocess.sources.hypergraphs.stages import Sizes
from preprocess.sources.hypergraphs.stages.blocks import DECLARED, Block, Blocks
from preprocess.sources.hypergraphs.stages.splitting import FATES, NAMES, SETS, TIMES, Splitting

TYPES = "types"
_GROUPED, _UNSORTED, _ANSWERS, _POSITIONS = "grouped", "unsorted", "answers", "positions"
_TRAIN, _VALID, _DECLARED, _TEST, _NOWHERE = range(5)  # the parts of a position
_PART_OF_FATE = np.array([_TRAIN, _VALID, _TEST, *[_NOWHERE] * (len(Fate) - 3)])
_PART_BIT, _BLOCK_BIT = 60, 32
_COST_OF_A_NODE = 4  # in members


@dataclass(frozen=True)
class Numbering:
    lengths: list[int]  # of the blocks of `NODES`
    trained: int  # The nodes in a training hyperedge come first,
    known: int  # and these are all but those of the test split alone.
    types: list[str]
    starts: Array  # cuts the nodes into ranges of about a block's training members; ends with N
    largest: dict[str, int]  # node number in each split
    facts: dict[str, int]  # sums over the nodes


def number_nodes(blocks: Blocks, splitting: Splitting, stages: Stages, sizes: Sizes) -> Numbering:
    store, count = stages.store, len(blocks.hyperedges)
    groups = max(count, len(blocks.nodes))
    send, receive = partial(_declared, store, blocks.nodes, groups), partial(_keep, store)
    stages.group_by("grouping the declared nodes", send, len(blocks.nodes), receive, groups)
    store.delete(DECLARED)
    send, receive = partial(_mentions, store, groups), partial(_identify, store)
    found = stages.group_by("identifying the nodes", send, count, receive, groups)
    store.delete(NAMES, _GROUPED)
    sums = {key: sum(each(found, key)) for key in found[0]}
    limits.require_at_most(limits.MAX_NODES, sums["nodes"], "nodes")
    send = partial(_by_position, store, groups)
    receive = partial(_sort, store, sums["trained"], sizes.block)
    ranges = stages.group_by("sorting the nodes", send, groups, receive, _NOWHERE * groups)
    store.delete(_UNSORTED)
    lengths = each(ranges, "rows")
    types = type_names(chain(*each(ranges[: _TEST * groups], "types")), blocks.about["roles"])
    send = partial(_answers, store)
    receive = partial(_renumber, store, len(ranges), splitting.is_by_time)
    renumbered = stages.group_by("numbering the members", send, groups, receive, count)
    store.delete(_ANSWERS, _POSITIONS, SETS, FATES, TIMES)
    runs = np.array([[0, 0], *chain(*each(ranges, "runs"))])  # of nodes: their count and cost
    ends = runs[:, 0].cumsum()
    return Numbering(
        lengths,
        sums["trained"],
        sum(lengths[: _TEST * groups]),
        types,
        np.array([0, *(ends[stop - 1] for _, stop in cut_by_cost(runs[:, 1], sizes.block))]),
        {split: max(each(renumbered, split)) for split in SPLITS},
        sums | {"visits": sum(each(ranges, "visits"))},
    )


def _declared(store: Store, blocks: list[Block], groups: int, index: int) -> tuple[pa.Table, Array]:
    nodes = blocks[index].read(store)
    positions = _DECLARED << _PART_BIT | index << _BLOCK_BIT | np.arange(len(nodes))
    return nodes.append_column("position", [positions]), by_range(hashes(nodes["name"]), groups)


def _keep(store: Store, group: int, nodes: pa.Table) -> Facts:
    store.write(_GROUPED, group, nodes)
    return {}


def _mentions(store: Store, groups: int, block: int) -> tuple[pa.Table, Array]:
    """A row for each of the block's names, so a hub travels once from each block."""
    names, sets = store.read(NAMES, block), NodeSets.from_column(store.read(SETS, block)["members"])
    parts = _PART_OF_FATE[store.read(FATES, block)["fate"].to_numpy()][sets.owners]
    positions = np.full(len(names), _NOWHERE << _PART_BIT)
    own = parts << _PART_BIT | block << _BLOCK_BIT | np.arange(len(parts))
    np.minimum.at(positions, sets.members, own)
    trained, sizes = sets.members[parts == _TRAIN], sets.sizes[sets.owners[parts == _TRAIN]]
    columns = {
        "position": positions,
        "degree": np.bincount(trained, minlength=len(names)).astype(np.uint32),
        "pairs": np.bincount(trained, sizes, len(names)).astype(np.uint64),
        "is_tested": np.bincount(sets.members[parts == _TEST], minlength=len(names)) > 0,
        "block": np.full(len(names), block, np.uint32),
        "code": np.arange(len(names), dtype=np.uint32),
    }
    columns |= {name: names[name] for name in names.column_names if name != "hash"}
    return pa.table(columns), by_range(names["hash"].to_numpy(), groups)


def _identify(store: Store, group: int, mentions: pa.Table) -> Facts:
    declared = store.read(_GROUPED, group)
    names = mentions.select([name for name in ("name", "type") if name in mentions.column_names])
    nodes, node_of = join_declared(declared.drop_columns("position"), names)
    positions = np.full(len(nodes), _NOWHERE << _PART_BIT)  # [N]
    given = np.concatenate([table["position"].to_numpy() for table in (declared, mentions)])
    np.minimum.at(positions, node_of, given)
    count, node_of = int(node_of[: len(declared)].max(initial=-1)) + 1, node_of[len(declared) :]
    sums = {
        name: np.bincount(node_of, mentions[name].to_numpy(), len(nodes)).astype(np.int64)
        for name in ("degree", "pairs", "is_tested")
    }
    answers = mentions.select(["block", "code"]).append_column("position", [positions[node_of]])
    store.write(_ANSWERS, group, answers)
    for name, values in (
        ("position", positions),
        ("degree", sums["degree"]),
        ("pairs", sums["pairs"]),
    ):
        nodes = nodes.append_column(name, [values])
    parts = positions >> _PART_BIT
    store.write(_UNSORTED, group, nodes.filter(parts < _NOWHERE))
    return {
        "nodes": int((parts < _NOWHERE).sum()),
        "trained": int((parts == _TRAIN).sum()),
        "test_only": int(((parts > _VALID) & (sums["is_tested"] > 0)).sum()),
        "declared": count,
        "isolated": int((np.bincount(node_of, minlength=count)[:count] == 0).sum()),
        "pairs": int(sums["pairs"].sum()),
    }


def _by_position(store: Store, blocks: int, index: int) -> tuple[pa.Table, Array]:
    """A group for each part and block, which has at most the names of that block."""
    nodes = store.read(_UNSORTED, index)
    part, block = np.divmod(
        nodes["position"].to_numpy() >> _BLOCK_BIT, 2 ** (_PART_BIT - _BLOCK_BIT)
    )
    return nodes, part * blocks + block


def _sort(store: Store, trained: int, size: int, group: int, nodes: pa.Table) -> Facts:
    nodes = nodes.take(nodes["position"].to_numpy().argsort())
    store.write(NODES, group, nodes.drop_columns(["position", "degree", "pairs"]))
    store.write(_POSITIONS, group, nodes.select(["position"]))
    store.write(TYPES, group, nodes.select(["type"]))
    costs = nodes["degree"].to_numpy() + _COST_OF_A_NODE
    runs = cut_by_cost(costs, size // 4 + 1)
    neighbours = nodes["pairs"].to_numpy().clip(max=trained)  # at most
    return {
        "rows": len(nodes),
        "types": nodes["type"].unique()[: limits.MAX_TYPES + 1].to_pylist(),
        "runs": [[int(stop - start), int(costs[start:stop].sum())] for start, stop in runs],
        "visits": int((neighbours**2).clip(max=2**40).sum(dtype=np.float64)),
    }


def _answers(store: Store, index: int) -> tuple[pa.Table, Array]:
    answers = store.read(_ANSWERS, index)
    return answers.drop_columns("block"), answers["block"].to_numpy()


def _renumber(store: Store, ranges: int, is_by_time: bool, block: int, answers: pa.Table) -> Facts:
    positions, numbers = (
        Values(store.mapped(_POSITIONS, ranges)["position"]),
        np.zeros(len(answers), int),
    )
    numbers[answers["code"].to_numpy()] = positions.find(answers["position"].to_numpy())
    rows, fates = store.read(SETS, block), store.read(FATES, block)["fate"].to_numpy()
    coded, facts = NodeSets.from_column(rows["members"]), {}
    for fate, split in enumerate(SPLITS):
        sets = coded.take(chosen := np.flatnonzero(fates == fate))
        sets = NodeSets(numbers[sets.members], sets.sizes)
        columns = {"row": rows["row"].take(chosen).cast(pa.uint32()), "members": wide_lists(sets)}
        if is_by_time and fate == Fate.TRAIN:
            times = store.read(TIMES, block)
            columns |= {name: times[name] for name in times.column_names}
        store.write(split, block, pa.table(columns))
        facts[split] = int(sets.members.max(initial=0))
    faults = pa.table({"row": rows["row"], "fate": fates})
    store.write(REJECTED, block, faults.filter(fates > Fate.NOT_SAMPLED))
    return facts
