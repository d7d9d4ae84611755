"""Negatives, pair counts and baselines, against plain loops."""

from itertools import chain, combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preprocess.common.errors import UserError
from preprocess.shards.columns import matrix_column
from preprocess.shards.csr import Values
from preprocess.sources.hypergraphs.names import split_column, split_members
from preprocess.sources.hypergraphs.negatives import NEGATIVES, NegativeSampler
from preprocess.sources.hypergraphs.node_sets import MAX_PARTNERS, NodeSets
from preprocess.sources.hypergraphs.pairs import baseline_scores, count_pairs
from preprocess.sources.hypergraphs.sketches import SketchedBaselines, node_sketches, sketch
from tests.support.hypergraphs import clustered

NODES = 30
hypergraphs = st.lists(
    st.lists(st.integers(0, NODES - 1), min_size=2, max_size=5, unique=True), min_size=1, max_size=9
)


def sets_of(lists):
    return NodeSets(np.array([*chain(*lists)]), np.array([*map(len, lists)]))


def draw(lists, types, seed=0, first=0):
    sampler = NegativeSampler(types, np.unique(sets_of(lists).keys()))
    drawn = sampler.draw(sets_of(lists[first:]), np.arange(first, len(lists)), seed)
    return drawn.to_column().to_pylist()


@given(hypergraphs)
def test_a_negative_keeps_the_types_and_is_no_hyperedge(lists):
    types = np.arange(NODES) % 3
    for place, negative in enumerate(negatives := draw(lists, types)):
        assert types[negative].tolist() == types[lists[place // NEGATIVES]].tolist()
        assert len(set(negative)) == len(negative) and set(negative) not in map(set, lists)
    assert draw(lists, types, first=len(lists) - 1) == negatives[-NEGATIVES:]


def test_nine_negatives_in_ten_have_one_new_member_at_any_place():
    types = np.zeros(10_000, int)
    negatives = np.array(draw([[0, 1, 2]] * 2000, types))
    is_new = negatives != [0, 1, 2]
    assert np.bincount(is_new.sum(1)) / 10_000 == pytest.approx([0, 0.9, 0, 0.1], abs=0.01)
    assert is_new.mean(0) == pytest.approx([0.4] * 3, abs=0.02)
    assert negatives[is_new].mean() == pytest.approx(5000, rel=0.02)
    assert draw([[0, 1, 2]], types, seed=1) != negatives[:NEGATIVES].tolist()


def test_a_matched_negative_keeps_type_and_status_unless_its_pools_hold_none():
    nodes = np.arange(NODES)
    types, status = nodes % 2, np.digitize(nodes, [20, 28])  # trained, known, one unknown of a type
    lists = [[0, 1], [2, 21], [22, 23], [4, 29], [28, 29]]
    sampler = NegativeSampler(types, np.unique(sets_of(lists).keys())).matched(nodes < 20, 28)
    drawn = sampler.draw(sets_of(lists), np.arange(5), 0).members.reshape(5, NEGATIVES, 2)
    positives = np.array(lists)[:, None]
    assert (types[drawn] == types[positives]).all() and (drawn != positives).any(2).all()
    assert (status[drawn] == status[positives])[:4].all()
    alone = sampler.draw(sets_of(lists[4:]), np.array([4]), 0)
    assert alone.members.tolist() == drawn[4].ravel().tolist()


def test_the_one_free_set_is_found_and_none_is_an_error():
    triples, types = [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]], np.zeros(4, int)
    assert {frozenset(negative) for negative in draw(triples[:3], types)} == {frozenset([1, 2, 3])}
    with pytest.raises(UserError, match="no negative exists"):
        draw(triples, types)


@given(hypergraphs, hypergraphs)
def test_the_baselines(train, candidates):
    def count(a, b):
        return sum(a in members and b in members for members in train) * (a != b)

    def shared(a, b):
        return sum(bool(count(a, c) and count(b, c)) for c in range(NODES))

    counts = count_pairs(sets_of(train), np.ones(len(train)), NODES)
    scores = baseline_scores(counts, sets_of(candidates))
    for name, of_pair in [("pair_counts", count), ("shared_neighbours", shared)]:
        expected = [
            min(np.mean([np.log1p(of_pair(a, b)) for b in members if b != a]) for a in members)
            for members in candidates
        ]
        assert scores[name] == pytest.approx(expected, rel=1e-5)


def test_a_member_of_a_large_hyperedge_has_a_bounded_number_of_partners():
    partners = sets_of([range(500)]).partners().to_column().to_pylist()
    assert all(len({*others} - {node}) == MAX_PARTNERS for node, others in enumerate(partners))


def sketched(train, nodes):
    sets = sets_of(train)
    order = sets.members.argsort(kind="stable")
    of_nodes = NodeSets(sets.owners[order], np.bincount(sets.members, minlength=nodes))
    found = node_sketches(of_nodes, np.ones_like(order), sketch(sets)[of_nodes.members])
    return SketchedBaselines(Values(matrix_column(found)))


def test_estimated_baselines_are_near_the_exact_ones():
    train, pairs = clustered(150), sets_of([*combinations(range(24), 2)])
    exact = baseline_scores(count_pairs(sets_of(train), np.ones(len(train)), 48), pairs)
    for name, estimates in sketched(train, 48)(pairs).items():
        assert not estimates[exact[name] == 0].any()
        assert np.corrcoef(estimates, exact[name])[0, 1] > 0.9
        assert estimates.mean() == pytest.approx(exact[name].mean(), rel=0.15)


def test_two_hubs_are_estimated_from_sketches_of_one_size():
    baselines = sketched([[0, 1, leaf] for leaf in range(2, 20_002)], 20_002)
    for estimates in baselines(sets_of([[0, 1]])).values():
        assert estimates == pytest.approx([np.log1p(20_000)], abs=0.4)


@given(
    st.lists(st.lists(st.text('a7.-"\\{[, ;é', max_size=3), max_size=3), max_size=3),
    st.sampled_from(" ,;|"),
    st.sampled_from(["{}", '"{}"']),
)
@settings(max_examples=300)
def test_a_column_is_cut_as_each_of_its_cells_is(lists, mark, spelling):
    cells = [mark.join(map(spelling.format, names)) for names in lists]
    sizes, names = split_column(pd.Series(cells, dtype=str), mark)
    expected = [split_members(cell, mark) for cell in cells]
    assert (sizes.tolist(), names.tolist()) == ([*map(len, expected)], [*chain(*expected)])
