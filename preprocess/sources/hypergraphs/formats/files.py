"""The files at `data.path`, each with its format."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.settings import DataSettings
from preprocess.sources.hypergraphs.limits import require_at_most
from preprocess.tables.open import PARQUET, parquet_batches
from preprocess.tables.text import format_of, read_text, text_lines

T = TypeVar("T")
HEADER_LINES = "header lines"  # The guess of how many lines stand above the rows.
MAX_FILES = 64  # beside each other, each with a role of its own; parts are not counted
NOT_DATA = re.compile(
    r"(?i)\.|_success$|readme|licen[cs]e|citation|thumbs\.db|desktop\.ini|~\$|.*\.(png|jpe?g|svg|pdf|md|py|ipynb)$"
)
_BINARY = {".npz": "dhne", ".parquet": "table", ".pq": "table", ".xlsx": "table", ".xls": "table"}
_SUFFIXES = {".mtx": "matrix-market", ".hgr": "hmetis", ".gmt": "gmt", **_BINARY}
_CONTENTS = {
    "matrix-market": r"(?i)%+MatrixMarket",
    "konect": r"% *(sym|asym|bip)\b",
    "xgi": r'(?s)\{(?!.*"incidences").*"edge-dict"\s*:',
    "hif": r'\{\s*("[^"]*"\s*:|\})',
    "json": r"\[\s*[\[({]",
    "benson": r"(?:[-+\d.e]++[ \t]*+(?:[\r\n]\s*+|$))++\Z",  # one number a line
}


@dataclass(frozen=True)
class File:
    path: Path
    settings: DataSettings
    # What a first reading has guessed. A piece of a large table is given those of its sample.
    guesses: dict[str, Any] = field(default_factory=dict, compare=False)
    is_piece: bool = False
    partition: dict[str, str] = field(default_factory=dict)  # cells that its folders' names give
    rows: pa.Table | None = field(default=None, compare=False)  # of a piece of Parquet

    def guess(self, key: str, find: Callable[[], T]) -> T:
        if key not in self.guesses:
            self.guesses[key] = find()
        return self.guesses[key]

    @property
    def is_parquet(self) -> bool:
        return format_of(self.path) in PARQUET

    @cached_property
    def parquet(self) -> pa.Table:
        return pa.Table.from_batches(parquet_batches(self.path)) if self.rows is None else self.rows

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_text(self) -> bool:
        return format_of(self.path) not in _BINARY

    @cached_property
    def text(self) -> str:
        if format_of(self.path) in (".csv", ".tsv", ".txt"):
            return "\n".join(self.lines)
        return read_text(self.path, self.settings)  # JSON may be one long line.

    @cached_property
    def lines(self) -> list[str]:
        with text_lines(self.path, self.settings) as lines:
            return [line.rstrip("\r\n") for line in lines]

    @property
    def format(self) -> str:
        return self.settings.format or self.own_format

    @property
    def own_format(self) -> str:
        """By the suffix, or else by the content. `text` is a table or one hyperedge a line."""
        return self.guess("format", self._find_format)

    def _find_format(self) -> str:
        if named := _SUFFIXES.get(format_of(self.path)):
            return named
        text = self.text.lstrip()
        return next((name for name, start in _CONTENTS.items() if re.match(start, text)), "text")


def list_files(path: Path, settings: DataSettings) -> list[File]:
    if path.is_file():
        return [File(path, settings)]
    if not path.is_dir():
        raise UserError(f"data.path: {path} does not exist")
    paths = [p for p in sorted(path.iterdir()) if p.is_file() and not NOT_DATA.match(p.name)]
    if not paths:
        raise UserError(f"data.path: {path} holds no file; name the folder of one hypergraph")
    require_at_most(MAX_FILES, len(paths), f"files in {path}")
    return [File(path, settings) for path in paths]
