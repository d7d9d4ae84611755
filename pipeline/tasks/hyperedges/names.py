"""The names of a model's nodes. They stay in Arrow, since there may be many millions.

Shape letters: N nodes.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from preprocess.shards.columns import Array
from preprocess.shards.reader import Split

_NAMES_AT_ONCE = 2**16


class Spellings:
    """A text for each node, which may be empty."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.column = column

    def __getitem__(self, node: int) -> str:
        return str(self.column[node].as_py())

    def take(self, nodes: Array) -> list[str]:
        distinct, index = np.unique(nodes, return_inverse=True)
        texts = Split([pa.table({"text": self.column})]).take(distinct)["text"]
        return list(texts.take(index).to_pylist())

    def find(self, text: str) -> list[int]:
        (hashes, nodes), key = self._index, hash(text)
        alike = nodes[hashes.searchsorted(key) : hashes.searchsorted(key, "right")]
        return [node for node in sorted(alike.tolist()) if self[node] == text]

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        """The sorted hashes of the texts that are not empty, and the node of each."""
        hashes = np.zeros(len(self.column), np.int64)
        for start in range(0, len(hashes), _NAMES_AT_ONCE):
            texts = self.column[start : start + _NAMES_AT_ONCE].to_pylist()
            hashes[start : start + len(texts)] = np.fromiter(map(hash, texts), np.int64)
        nodes = np.flatnonzero(hashes != hash(""))
        nodes = nodes[hashes[nodes].argsort()]
        return hashes[nodes], nodes.astype(np.uint32)


class NodeNames(NamedTuple):
    names: Spellings
    aliases: Spellings

    @classmethod
    def of(cls, nodes: pa.Table) -> "NodeNames":
        return cls(Spellings(nodes["name"]), Spellings(nodes["alias"]))

    @classmethod
    def of_lists(cls, names: list[str], aliases: list[str]) -> "NodeNames":
        columns = {"name": names, "alias": aliases or [""] * len(names)}
        return cls.of(pa.table({k: pa.array(texts, pa.string()) for k, texts in columns.items()}))
