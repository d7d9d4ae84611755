"""Four kinds of negative, each of its positive's size (Patil et al. 2020).

- `member`: the positive with one member replaced at random.
- `random`: all members drawn at random.
- `motif`: a set grown along hyperedges from a random node.
- `clique`: a hyperedge in which one member is replaced by a neighbour of all the others.

A negative depends only on its positive, the seed and the hypergraph. Where none is found, as for a
clique in a sparse hypergraph, the positive itself stands in its place, and is not scored.

Shape letters: R negatives, K members of the largest.
"""

import numpy as np

from pipeline.tasks.hyperedges.view import View
from preprocess.shards.columns import Array, positions_in_runs
from preprocess.sources.hypergraphs.negatives import NegativeSampler
from preprocess.sources.hypergraphs.node_sets import NodeSets, below, find, seeded, splitmix64

KINDS = ["member", "random", "motif", "clique"]
KIND_SHARES = np.array([2, 2, 3, 4]) / 11  # in the mix of negatives; the harder ones weigh more
MAX_GROWN = 32  # A larger hyperedge gets no motif, no clique and no completion.
_ROUNDS_PER_MEMBER, _PATIENCE = 10, 10
_CLIQUE_ROUNDS, _CLIQUES_AT_ONCE = 4, 16


class _Draws:
    """An independent stream of random numbers for each row."""

    def __init__(self, states: Array) -> None:
        self._states = states

    def below(self, rows: Array, limits: Array | int) -> Array:
        self._states[rows] = states = splitmix64(self._states[rows])
        return below(states, limits)

    def item(self, rows: Array, lists: NodeSets, chosen: Array) -> Array:
        return lists.members[lists.starts[chosen] + self.below(rows, lists.sizes[chosen])]

    def neighbour(self, rows: Array, view: View, nodes: Array) -> Array:
        return view.neighbours_of(nodes, lambda limits: self.below(rows, limits))


def hard_negatives(
    view: View, sampler: NegativeSampler, positives: NodeSets, count: int, seed: int
) -> list[NodeSets]:
    """For each of `KINDS`, `count` negatives of each positive."""
    keys = positives.keys()
    found = [
        sampler.draw(positives, keys, seed, count, one_member_fraction=1),
        sampler.draw_whole(positives, keys, seed + 1, count),
    ]
    for kind, grow in [(2, _motifs), (3, _cliques)]:
        sets = positives.take(np.arange(len(positives)).repeat(count))
        states = (seeded(keys, seed + kind)[:, None] + np.arange(count, dtype=np.uint64)).ravel()
        small = np.flatnonzero(sets.sizes <= MAX_GROWN)
        if len(small) and len(view.hyperedges):
            grown = grow(view, sampler, sets.take(small), splitmix64(states[small]))
            sets.members[sets.positions(small)] = grown
        found.append(sets)
    return found


def _motifs(view: View, sampler: NegativeSampler, sets: NodeSets, states: Array) -> Array:
    """Each place of a positive is filled by a node of its member's type. Gives the members."""
    is_place = np.arange(sets.sizes.max()) < sets.sizes[:, None]  # [R, K]
    types, grown, arrived = (np.full(is_place.shape, -1) for _ in range(3))
    types[is_place] = sampler.types[sets.members]
    draws, everyone = _Draws(states), view.hyperedges.members
    filled, failures = np.zeros((2, len(sets)), np.int64)
    rows, rounds = np.arange(len(sets)), 0
    while len(rows := rows[_ROUNDS_PER_MEMBER * (1 + sets.sizes[rows]) > rounds]):
        start = everyone[draws.below(rows, len(everyone))]
        last = arrived[rows, draws.below(rows, filled[rows].clip(1))]
        nodes = draws.neighbour(rows, view, np.where(filled[rows], last, start))
        is_open = (types[rows] == view.types[nodes, None]) & (grown[rows] < 0)
        fits = is_open.any(1) & (grown[rows] != nodes[:, None]).all(1)
        grows, places = rows[fits], is_open[fits].argmax(1)
        grown[grows, places] = arrived[grows, filled[grows]] = nodes[fits]
        filled[grows] += 1
        failures[rows] = np.where(fits, 0, failures[rows] + 1)
        whole = rows[filled[rows] == sets.sizes[rows]]
        keys = (splitmix64(grown[whole]) * is_place[whole]).sum(1)
        again = np.r_[whole[find(sampler.forbidden, keys) >= 0], rows[failures[rows] > _PATIENCE]]
        grown[again], filled[again], failures[again] = -1, 0, 0
        rows, rounds = rows[filled[rows] < sets.sizes[rows]], rounds + 1
    return np.where((filled == sets.sizes)[sets.owners], grown[is_place], sets.members)


def _cliques(view: View, sampler: NegativeSampler, sets: NodeSets, states: Array) -> Array:
    sizes, members = view.hyperedges.sizes, sets.members.copy()
    by_size = NodeSets(sizes.argsort(kind="stable"), np.bincount(sizes, minlength=MAX_GROWN + 1))
    pending = np.flatnonzero(by_size.sizes[sets.sizes])
    for attempt in range(_CLIQUE_ROUNDS):
        tries = pending.repeat(_CLIQUES_AT_ONCE)
        rows, sizes = np.arange(len(tries)), sets.sizes[tries]
        offsets = attempt * _CLIQUES_AT_ONCE + rows % _CLIQUES_AT_ONCE
        draws = _Draws(states[tries] + offsets.astype(np.uint64))
        drawn = view.hyperedges.take(draws.item(rows, by_size, sizes))
        place = draws.below(rows, sizes)
        kept = (place + 1 + draws.below(rows, sizes - 1)) % sizes
        new = draws.neighbour(rows, view, drawn.members[drawn.starts + kept])
        fits = view.types[new] == view.types[drawn.members[drawn.starts + place]]
        drawn.members[drawn.starts + place] = new
        fits &= ~drawn.repeats_a_node() & (find(sampler.forbidden, drawn.keys()) < 0)
        places = positions_in_runs(sizes)
        others = np.flatnonzero((places != place[drawn.owners]) & (places != kept[drawn.owners]))
        # Most tries fail at any member, so one of each is asked first.
        is_first = np.diff(drawn.owners[others], prepend=-1) > 0
        for asked in (others[is_first], others[~is_first]):
            asked = asked[fits[drawn.owners[asked]]]
            has_met = view.have_met(new[drawn.owners[asked]], drawn.members[asked])
            fits[drawn.owners[asked[~has_met]]] = False
        done, first = np.unique(tries[fits], return_index=True)
        members[sets.positions(done)] = drawn.take(rows[fits][first]).members
        pending = np.setdiff1d(pending, done)
    return members
