"""Reads candidate hyperedges from a user's table, which gives their nodes by name."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from pipeline.tasks import Columns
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


class NodeLookup:
    """Finds a node by its name, or else by its alias. `TYPE:NAME` resolves a shared name."""

    def __init__(self, spec: dict[str, Any], types: Array) -> None:
        self.roles: list[str] | None = spec["roles"]
        settings = spec["data"]["settings"]
        self._columns = [*map(column_name, settings.get("columns") or [])]
        self._separator: str | None = settings.get("member_separator")
        self._names, self.type_names = spec["names"], spec["types"]
        self._types = [spec["types"][number] for number in types]
        # In a typed hyperedge a name is looked up within its role.
        self._nodes: dict[tuple[str | None, str], list[int]] = {}
        typed = [f"{kind}:{name}" for kind, name in zip(self._types, spec["names"], strict=True)]
        for spellings in (typed, spec["aliases"], spec["names"]):  # Later ones take precedence.
            found = defaultdict(list)
            for node, spelling in enumerate(spellings):
                found[self._types[node] if self.roles else None, spelling].append(node)
            self._nodes |= found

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
        cells = {cell.strip() for cell in columns}
        is_data = any(spelling in cells for _, spelling in self._nodes)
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
        name, kind = self._names[node], self._types[node]
        return str(name) if self.roles or self._called(name) == [node] else f"{kind}:{name}"

    def _members(self, names: list[str]) -> list[int]:
        if self.roles:
            if len(names) != len(self.roles):
                raise RowError(f"has {len(names)} members, not one each of {', '.join(self.roles)}")
            return list(map(self._node, names, self.roles))
        nodes = sorted(set(map(self._node, names)))
        if not 2 <= len(nodes) <= MAX_SIZE:
            raise RowError(f"has {len(nodes)} distinct member(s), and needs 2 to {MAX_SIZE:,}")
        return nodes

    def _called(self, name: str, role: str | None = None) -> list[int] | None:
        exact = self._nodes.get((role, unicodedata.normalize("NFC", name)))
        return exact or self._nodes.get((role, plain_id(name)))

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
