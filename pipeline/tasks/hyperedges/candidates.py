"""Reads candidate hyperedges from a user's table, which gives their nodes by name."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from pipeline.tasks import Columns
from pipeline.tasks.hyperedges.names import NodeNames
from preprocess.common.errors import RowError, UserError
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.names import (
    MEASURE,
    MEMBERS,
    column_name,
    member_columns,
    split_members,
)
from preprocess.sources.hypergraphs.node_sets import MAX_SIZE, NodeSets
from preprocess.tables.cells import plain_id
from preprocess.tables.numbers import is_blank

_REMEMBERED_NAMES = 2**18


class NodeLookup:
    """Finds a node by its name, or else by its alias. `TYPE:NAME` resolves a shared name."""

    def __init__(self, spec: dict[str, Any], names: NodeNames, types: Array) -> None:
        self.roles: list[str] | None = spec["roles"]
        settings = spec["data"]["settings"]
        self._columns = [*map(column_name, settings.get("columns") or [])]
        self._separator: str | None = settings.get("member_separator")
        self.type_names: list[str] = spec["types"]
        self._names, self._aliases = names
        self._types = types
        self._called = lru_cache(_REMEMBERED_NAMES)(self._look_for)

    def columns_in(self, headers: list[list[str]]) -> list[str]:
        """Chooses the column `members`, or else training's columns, or else one for each member."""
        roles = self.roles or []
        named = [{column_name(cell): cell for cell in header if cell.strip()} for header in headers]
        for header in named:
            for wanted in ([MEMBERS], roles, self._columns):
                if wanted and {*wanted} <= header.keys():
                    return [header[name] for name in wanted]
        header = next((header for header in named if len(header) > 1), {})
        columns = [
            header[name] for name in member_columns([*header])[0] if not MEASURE.fullmatch(name)
        ]
        is_data = any(self._spelt(cell.strip(), None) for cell in columns)
        if len(columns) < 2 or is_data or "node" in header or not self.is_positional(len(columns)):
            each = f"the columns {', '.join(roles)}" if roles else "a column for each member"
            raise UserError(f"the candidates need a header line with `{MEMBERS}`, or with {each}")
        return columns

    def is_positional(self, columns: int) -> bool:
        """Whether these columns can be matched to roles by position. Named roles need names."""
        return not self.roles or (columns == len(self.roles) and not member_columns(self.roles)[1])

    def read(self, columns: Columns) -> tuple[NodeSets, list[str | None]]:
        """The rows that can be scored, and each row's error."""
        rows = [[cell.strip() for cell in row] for row in zip(*columns.values(), strict=True)]
        if len(columns) == 1:
            return self.look_up([self._split(cell) for (cell,) in rows])
        if not self.roles:
            rows = [[c for c in row if c and (self._called(c) or not is_blank(c))] for row in rows]
        return self.look_up(rows)

    def look_up(self, hyperedges: list[list[str]]) -> tuple[NodeSets, list[str | None]]:
        found, errors = [], list[str | None]()
        for names in hyperedges:
            try:
                found.append(self._members(names))
                errors.append(None)
            except RowError as error:
                errors.append(str(error))
        members = np.fromiter(chain.from_iterable(found), np.int64)
        return NodeSets(members, np.fromiter(map(len, found), np.int64)), errors

    def name_of(self, node: int) -> str:
        """A spelling that finds this node again."""
        name, kind = self._names[node], self._type_of(node)
        return name if self.roles or self._called(name) == [node] else f"{kind}:{name}"

    def _members(self, names: list[str]) -> list[int]:
        if self.roles:
            if len(names) != len(self.roles):
                raise RowError(f"has {len(names)} members, not one each of {', '.join(self.roles)}")
            return list(map(self._node, names, self.roles))
        nodes = sorted(set(map(self._node, names)))
        if not 2 <= len(nodes) <= MAX_SIZE:
            raise RowError(f"has {len(nodes)} distinct member(s), and needs 2 to {MAX_SIZE:,}")
        return nodes

    def _type_of(self, node: int) -> str:
        return self.type_names[self._types[node]]

    def _look_for(self, name: str, role: str | None = None) -> list[int]:
        exact = self._spelt(unicodedata.normalize("NFC", name), role)
        return exact or self._spelt(plain_id(name), role)

    def _spelt(self, text: str, role: str | None) -> list[int]:
        """In a typed hyperedge a name is looked up within its role."""
        for spellings in (self._names, self._aliases):
            if nodes := [n for n in spellings.find(text) if role in (None, self._type_of(n))]:
                return nodes
        return [
            node
            for kind in ([role] if role else self.type_names)
            if text.startswith(f"{kind}:")
            for node in self._names.find(text[len(kind) + 1 :])
            if self._type_of(node) == kind
        ]

    def _split(self, cell: str, roles: Sequence[str | None] = ()) -> list[str]:
        """Cuts a list as in training, or else at the first mark that leaves only known names.
        So no row's answer depends on another row."""
        marks = [self._separator] if self._separator else [" ", *(m for m in "\t;|," if m in cell)]
        readings = [split_members(cell, mark) for mark in marks]
        roles = roles or self.roles or [None] * len(cell)
        known = (r for r in readings if all(map(self._called, r, roles)))
        return next(known, readings[min(1, len(readings) - 1)])

    def _node(self, name: str, role: str | None = None) -> int:
        if not (name and (nodes := self._called(name, role))):
            raise RowError(f"unknown {role or 'node'} {name[:60]!r}")
        if len(nodes) > 1:
            raise RowError(f"{len(nodes)} nodes are called {name[:60]!r}; use the id, or TYPE:NAME")
        return nodes[0]
