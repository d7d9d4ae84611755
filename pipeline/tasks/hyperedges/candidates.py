"""Candidate hyperedges as a user writes them: by the names of their nodes."""

from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np

from pipeline.tasks import Columns
from preprocess.errors import RowError, UserError
from preprocess.graphs import Array
from preprocess.hypergraph.names import MEMBERS, is_member_column, split_members
from preprocess.hypergraph.sets import MAX_SIZE, NodeSets
from preprocess.tables import plain_name


class Directory:
    """Finds a node by its name, or else by its alias. `TYPE:NAME` tells namesakes apart."""

    def __init__(self, spec: dict[str, Any], types: Array) -> None:
        self.roles: list[str] | None = spec["roles"]
        self._types = [spec["types"][number] for number in types]
        self._nodes: dict[str, list[int]] = {}
        typed = [f"{kind}:{name}" for kind, name in zip(self._types, spec["names"], strict=True)]
        for spellings in (typed * (len(spec["types"]) > 1), spec["aliases"], spec["names"]):
            found = defaultdict(list)
            for node, spelling in enumerate(spellings):
                found[spelling].append(node)
            for spelling, nodes in found.items():  # Later spellings come first.
                self._nodes[spelling] = nodes + self._nodes.get(spelling, []) * bool(self.roles)

    def columns_in(self, headers: list[list[str]]) -> list[str]:
        """`members`, or a column for each member."""
        for header in headers:
            names = list(map(plain_name, header))
            if MEMBERS in names:
                return [header[names.index(MEMBERS)]]
            if self.roles and set(self.roles) <= set(names):
                return [header[names.index(role)] for role in self.roles]
        roles = self.roles or []
        wide = [cells for header in headers if len(cells := [*filter(str.strip, header)]) > 1]
        header = next(iter(wide), [])
        columns = [cell for cell in header if is_member_column(plain_name(cell))] or header
        is_named = not all(map(is_member_column, roles))  # Then a column's place is not enough.
        is_data = any(cell.strip() in self._nodes for cell in columns)
        if len(columns) < 2 or is_named or is_data or len(roles) not in (0, len(columns)):
            each = f"the columns {', '.join(roles)}" if roles else "a column for each member"
            raise UserError(f"the candidates need a header line with `{MEMBERS}`, or with {each}")
        return columns

    def read(self, columns: Columns) -> tuple[NodeSets, list[str | None]]:
        """The rows that can be scored, and each row's error."""
        rows = [[cell.strip() for cell in row] for row in zip(*columns.values(), strict=True)]
        if len(columns) == 1:
            return self.look_up([split_members(cell) for (cell,) in rows])
        return self.look_up(rows if self.roles else [list(filter(None, row)) for row in rows])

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

    def _members(self, names: list[str]) -> list[int]:
        if self.roles:
            if len(names) != len(self.roles):
                raise RowError(f"has {len(names)} members, not one each of {', '.join(self.roles)}")
            return list(map(self._node, names, self.roles))
        nodes = sorted(set(map(self._node, names)))
        if not 2 <= len(nodes) <= MAX_SIZE:
            raise RowError(f"has {len(nodes)} distinct member(s), and needs 2 to {MAX_SIZE:,}")
        return nodes

    def _node(self, name: str, role: str | None = None) -> int:
        nodes = [n for n in self._nodes.get(name, []) if role in (None, self._types[n])]
        if not (name and nodes):
            raise RowError(f"unknown {role or 'node'} {name[:60]!r}")
        if len(nodes) > 1 and not role:
            raise RowError(f"{len(nodes)} nodes are called {name[:60]!r}; use the id, or TYPE:NAME")
        return nodes[0]
