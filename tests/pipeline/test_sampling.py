import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.tasks.sampling import sample
from preprocess.shards.csr import Csr, Values
from preprocess.sources.hypergraphs.index import index_tables

ROWS = st.lists(st.lists(st.integers(0, 999), max_size=12, unique=True), min_size=1, max_size=9)


def in_chunks(values, kind, cut):
    whole = pa.array(values, kind)
    return pa.chunked_array([whole[:cut], whole[cut:cut], whole[cut:]])


def lists_of(found):
    return [part.tolist() for part in np.split(found.items, found.counts.cumsum())[:-1]]


@given(ROWS, st.integers(0, 9), st.integers(1, 6), st.integers(0, 9))
def test_a_sample_is_capped_and_depends_on_its_row_alone(rows, cut, cap, seed):
    lists = Csr(in_chunks(rows, pa.list_(pa.uint32()), cut))
    together = lists_of(sample(lists, np.arange(len(rows)), cap, seed))
    for number, (row, taken) in enumerate(zip(rows, together, strict=True)):
        assert len({*taken} & {*row}) == len(taken) == min(cap, len(row))
        assert [taken] == lists_of(sample(lists, np.array([number]), cap, seed))


def test_a_rescaled_sum_is_unbiased():
    lists = Csr(pa.array([[1, 2, 4, 8, 16, 32, 64]] * 20_000))
    found = sample(lists, np.arange(len(lists)), 3, seed=0)
    assert found.sums(found.items).mean() == pytest.approx(127, rel=0.01)


@given(st.sets(st.integers(0, 30)), st.integers(0, 9))
def test_sorted_values_are_found_in_any_chunk(values, cut):
    values = sorted(values)
    found = Values(in_chunks(values, pa.int64(), cut)).find(np.arange(32)[::-1])
    assert found.tolist() == [values.index(v) if v in values else -1 for v in range(32)[::-1]]


def test_a_row_outside_the_column_is_refused():
    with pytest.raises(IndexError):
        Csr(pa.array([[1]])).sizes(np.array([1]))


def test_the_index_lists_a_nodes_hyperedges_by_their_first_time():
    train = pa.table({"members": [[0, 1], [1, 2], [1, 0], [1, 3]], "time": [2, 1, 0, 1]})
    hyperedges, incidences = (table.to_pydict() for table in index_tables(train, 5).values())
    of_nodes = [[hyperedges["members"][e] for e in row] for row in incidences["hyperedges"]]
    assert of_nodes[1] == [[0, 1], [1, 2], [1, 3]]
    assert of_nodes[4] == []
    assert hyperedges["places"][incidences["hyperedges"][0][0]] == [0, 3]
