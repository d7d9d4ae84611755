"""Folders of part files as Spark writes them, and `hot predict` on them in this process."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from typer.testing import CliRunner

from pipeline.cli import app
from tests.support.tolerance import FORWARD


def write_parts(folder, frame, parts=3, kind="parquet", shuffled=False):
    """Gives the rows in the order of the files."""
    folder.mkdir(parents=True)
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), parts)):
        name = f"part-{index:05d}-5f0c-c000.{'snappy.parquet' if kind == 'parquet' else kind}"
        if kind == "parquet":
            table = pa.Table.from_pandas(frame.iloc[rows], preserve_index=False)
            parquet.write_table(table, folder / name, row_group_size=25)
        else:
            frame.iloc[rows].to_csv(folder / name, index=False)
        (folder / f".{name}.crc").write_bytes(b"crc")
    (folder / "_SUCCESS").touch()
    return frame.reset_index(drop=True)


def predict(*arguments):
    """The report. The current folder gets the logs."""
    command = ["predict", *map(str, arguments), "--json"]
    done = CliRunner().invoke(app, command, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def predicted_file(folder, *arguments):
    """What `hot predict` writes to one file."""
    predict(*arguments, "-o", file := folder / "one-file.parquet")
    return pd.read_parquet(file)


def assert_same_rows(found, expected, keys):
    """In any order, and within rounding, in the columns that are expected."""
    found, expected = (f.sort_values(keys, ignore_index=True) for f in (found, expected))
    assert len(expected)
    tolerances = {"rtol": FORWARD, "atol": FORWARD}
    pd.testing.assert_frame_equal(found[[*expected]], expected, check_dtype=False, **tolerances)
