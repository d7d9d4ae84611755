"""Reads partial hyperedges, for completion, from a user's table."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.tasks import Columns
from pipeline.tasks.hyperedges.candidates import NodeLookup
from pipeline.tasks.hyperedges.retrieval import ANY_TYPE
from preprocess.common.errors import RowError, UserError
from preprocess.sources.hypergraphs.names import MEMBERS, column_name
from preprocess.sources.hypergraphs.node_sets import MAX_SIZE
from preprocess.tables.numbers import is_blank

QUERY, ROLE, GAP = "query", "role", "?"


class Query(NamedTuple):
    members: list[int]
    place: int  # of the missing member, which is its role if there are roles
    kind: int  # its type, or `ANY_TYPE`


class QueryReader(NodeLookup):
    def query_columns_in(self, headers: list[list[str]]) -> list[str]:
        """`query`, and then `members` with any `role`, or else the columns of the roles."""
        roles = [role for role in self.roles or [] if role != QUERY]
        for header in ({column_name(cell): cell for cell in header} for header in headers):
            wanted = [MEMBERS, *[ROLE] * any(self.type_names)] if MEMBERS in header else roles
            found = [header[name] for name in wanted or self._columns if name in header]
            is_enough = MEMBERS in header or len(found) >= max(1, len(self.roles or []) - 1)
            if QUERY in header and is_enough:
                return [header[QUERY], *found]
        others = f", or all but one of {', '.join(roles)}" if roles else ""
        raise UserError(f"the queries need a header line with `{QUERY}` and `{MEMBERS}`{others}")

    def read_queries(self, columns: Columns) -> list[Query | str]:
        """Each row's query, or its error."""
        _, *names = map(column_name, columns)
        found: list[Query | str] = []
        for _, *cells in zip(*columns.values(), strict=True):
            row = dict(zip(names, map(str.strip, cells), strict=True))
            try:
                found.append(self._typed(row, self.roles) if self.roles else self._untyped(row))
            except RowError as error:
                found.append(str(error))
        return found

    def _untyped(self, row: dict[str, str]) -> Query:
        if (kind := row.pop(ROLE, "") if MEMBERS in row else "") not in ("", *self.type_names):
            raise RowError(f"no node has the type {kind[:60]!r}")
        cells = [*row.values()]
        names = self._names_in(cells[0], [None]) if len(cells) == 1 else [*filter(None, cells)]
        nodes = sorted({self._node(n) for n in names if n != GAP or self._called(n)})
        if not 1 <= len(nodes) < MAX_SIZE:
            raise RowError(f"has {len(nodes)} distinct member(s), and needs 1 to {MAX_SIZE - 1:,}")
        return Query(nodes, len(nodes), self.type_names.index(kind) if kind else ANY_TYPE)

    def _typed(self, row: dict[str, str], roles: list[str]) -> Query:
        if MEMBERS not in row:
            return self._with_gap([row.get(role, "") for role in roles], roles)
        if (missing := column_name(row.get(ROLE, ""))) not in ("", *roles):
            raise RowError(f"the {ROLE} {missing[:60]!r} is none of {', '.join(roles)}")
        readings, fault = [], RowError(f"needs a member for all but one of {', '.join(roles)}")
        for place in [roles.index(missing)] if missing else range(len(roles)):
            others = roles[:place] + roles[place + 1 :]
            names = self._names_in(row[MEMBERS], others)
            if len(names) == len(roles) and self._is_gap(names[place], roles[place]):
                del names[place]
            if len(names) == len(others):
                try:
                    readings.append(Query([*map(self._node, names, others)], place, place))
                except RowError as error:
                    fault = error
        if len(readings) > 1:
            raise RowError(f"several roles may be missing; name one in a column `{ROLE}`")
        if not readings:
            raise fault
        return readings[0]

    def _with_gap(self, names: list[str], roles: list[str]) -> Query:
        gaps = [i for i, pair in enumerate(zip(names, roles, strict=True)) if self._is_gap(*pair)]
        if len(gaps) != 1:
            raise RowError(f"has {len(gaps)} blank roles, and needs exactly one")
        pairs = (pair for i, pair in enumerate(zip(names, roles, strict=True)) if i not in gaps)
        return Query([self._node(*pair) for pair in pairs], gaps[0], gaps[0])

    def _names_in(self, cell: str, roles: Sequence[str | None]) -> list[str]:
        """A query may have one member, so a cell that is a name as a whole is not cut."""
        is_one_name = len(roles) == 1 and self._called(cell, roles[0])
        return [cell] if is_one_name else self._split(cell, roles if self.roles else ())

    def _is_gap(self, name: str, role: str) -> bool:
        return not name or ((name == GAP or is_blank(name)) and not self._called(name, role))
