"""A column beside the target of a graph table is refused if it seems to be a label."""

import re

import numpy as np
import pandas as pd
import pytest

from preprocess.common.errors import UserError
from tests.preprocess.graph_sources import schema_of, source_of
from tests.support.graph_tables import write_tables

ROWS = np.arange(120)
CLASSES = ROWS // 40  # Sorted, as many files are.
AMOUNTS, NOISE = np.random.RandomState(0).normal(size=(2, len(ROWS)))
WITH_BLANKS = np.where(ROWS % 10, AMOUNTS, np.nan)


def nodes_in(folder, target, **columns):
    nodes = pd.DataFrame({"node_id": range(len(target)), "price": target, **columns})
    return write_tables(folder, {"nodes": nodes})


def as_words(classes):
    return np.array(["low", "high", "mid"])[classes]


@pytest.mark.parametrize(
    ("target", "name", "column", "cause"),
    [
        *[
            (AMOUNTS, name, NOISE, "is named like a label")
            for name in ["label", "trueLabel", "class_2", "y", "y_true", "Target", "log_price"]
        ],
        (WITH_BLANKS, "other", WITH_BLANKS * 0 + NOISE, "is blank wherever"),
        (WITH_BLANKS, "other", np.where(ROWS % 5, as_words(CLASSES), ""), "is blank wherever"),
        (as_words(CLASSES), "code", np.array([7, 3, 5])[CLASSES], "alone gives"),
        (as_words(CLASSES), "code", np.where(ROWS == 60, 0, CLASSES), "alone gives"),
        (as_words(CLASSES), "kind", [f"k{row // 10}" for row in ROWS], "alone gives"),
        (as_words(CLASSES), "serial", ROWS, "alone gives"),
        (AMOUNTS > 1, "measured", AMOUNTS, "alone gives"),
        (WITH_BLANKS, "cents", (100 * AMOUNTS).round(), "alone gives"),
        (AMOUNTS, "inverse", np.exp(-AMOUNTS), "alone gives"),
        (AMOUNTS.clip(min=1.2), "cents", 100 * AMOUNTS.clip(min=1.2), "alone gives"),
        (AMOUNTS[:20], "copy", AMOUNTS[:20], "alone gives"),
    ],
)
def test_a_suspect_column_is_used_only_if_named(tmp_path, target, name, column, cause):
    others = {"x_1": NOISE[::-1][: len(target)], "x_2": 1.5}
    folder = nodes_in(tmp_path, target, **others, **{name: column})
    with pytest.raises(UserError, match=f"'{name}' {cause}") as refusal:
        source_of(folder, targets="price").describe()

    advice = re.search(r"data\.inputs=\[(.*)\]", str(refusal.value))[1].split(", ")
    assert {*schema_of(source_of(folder, targets="price", inputs=advice))} == {"price", *others}
    assert name in schema_of(source_of(folder, targets="price", inputs=[*advice, name]))


@pytest.mark.parametrize(
    ("target", "columns"),
    [
        (as_words(CLASSES), {"constant": 1, "serial": NOISE.argsort(), "amount": AMOUNTS}),
        (as_words(CLASSES), {"strong": CLASSES + NOISE / 2, "only_high": CLASSES == 1}),
        (as_words(CLASSES), {"pair": [f"p{row // 2}" for row in NOISE.argsort()]}),
        (AMOUNTS, {"strong": AMOUNTS + NOISE / 5, "x": NOISE, "y": -NOISE, "classic": NOISE}),
        (
            WITH_BLANKS,
            {"full": NOISE, "empty": np.nan, "rare": np.where(ROWS % 40 == 1, 1, np.nan)},
        ),
        (np.where(ROWS, AMOUNTS, np.nan), {"one_blank": np.where(ROWS, NOISE, np.nan)}),
        (ROWS == 7, {f"is_{row}": row == ROWS for row in range(20)}),
        ([0.5, 1.5, 2.5, 3.5, 4.5, 5.5], {"tiny": range(6)}),
    ],
)
def test_ordinary_features_are_kept(tmp_path, target, columns):
    source = source_of(nodes_in(tmp_path, target, **columns), targets="price")
    assert {*schema_of(source)} == {"price", *columns}


@pytest.mark.parametrize("marks", [(0, 1), ("no", "yes"), ("", "x")])
@pytest.mark.parametrize("marked", [[0, 1, 2, 3], [1, 2, 3]])
def test_a_one_hot_encoding_of_the_target_is_refused(tmp_path, marks, marked):
    classes = NOISE.argsort() % 4
    columns = {f"is_{c}": np.array(marks)[(classes == c).astype(int)] for c in marked}
    folder = nodes_in(tmp_path, [f"c{c}" for c in classes], amount=AMOUNTS, **columns)
    with pytest.raises(UserError, match=r"'is_\d' is part of a one-hot .*inputs=\[amount\]"):
        source_of(folder, targets="price").describe()


def test_each_of_several_targets_is_checked_in_graphs_listed_in_any_order(tmp_path):
    folder = nodes_in(tmp_path, NOISE, graph_id=ROWS % 7, weight=AMOUNTS, pounds=2.2 * AMOUNTS)
    with pytest.raises(UserError, match=r"'pounds' alone gives .*'weight'.*inputs=\[price\]"):
        source_of(folder, targets=["price", "weight"]).describe()


@pytest.mark.realdata
@pytest.mark.parametrize(("name", "features"), [("minesweeper", 7), ("ENZYMES", 19)])
def test_public_benchmarks_keep_their_features(real_data, name, features):
    assert len(schema_of(source_of(real_data / "graphs" / name))) == 1 + features
