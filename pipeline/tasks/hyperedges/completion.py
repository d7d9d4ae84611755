"""`hot predict --complete`: the likeliest missing members of each partial hyperedge.

Shape letters: Q queries.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.tasks import Columns, Prediction, shortest_float
from pipeline.tasks.hyperedges import retrieval
from pipeline.tasks.hyperedges.queries import QUERY, Query, QueryReader
from preprocess.common.errors import UserError
from preprocess.shards.columns import cut_by_cost
from preprocess.sources.hypergraphs.node_sets import NodeSets
from preprocess.tables.open import open_table

COLUMNS = {QUERY: str, "rank": int, "node": str, "prediction": float, "error": str}
MAX_COMPLETIONS, QUERIES_AT_ONCE, MEMBERS_AT_ONCE = 1000, 1024, 2**17


class _Completer:
    def __init__(self, task: Any, model: Any, count: int) -> None:
        self._task, self._model, self._count = task, model, max(count, retrieval.RETRIEVED)
        self.reader = QueryReader(task.spec, task.names, model.stored.node_types)

    def chances(self, columns: Columns) -> list[dict[str, float] | str]:
        """For each query, the chance of each retrieved node, or else its error."""
        rows = self.reader.read_queries(columns)
        queries = [row for row in rows if isinstance(row, Query)]
        costs = np.array([self._count * (len(query.members) + 1) for query in queries], int)
        parts = (queries[start:stop] for start, stop in cut_by_cost(costs, MEMBERS_AT_ONCE))
        found = (chances for part in parts for chances in self._ranked(part))
        return [next(found) if isinstance(row, Query) else row for row in rows]

    @torch.inference_mode()
    def _ranked(self, queries: list[Query]) -> Iterator[dict[str, float] | str]:
        stored, added = self._model.stored, np.array([query.place for query in queries])
        lists = [[*q.members[: q.place], 0, *q.members[q.place :]] for q in queries]
        sets = NodeSets(np.concatenate(lists), np.array([*map(len, lists)]))
        asked = retrieval.queries_for(stored, sets, added)
        asked = asked._replace(types=np.array([query.kind for query in queries]))
        nodes = retrieval.retrieve(self._model.view, asked, self._count)  # [Q, count]
        is_found = nodes >= 0
        completed = retrieval.with_place(sets, added, nodes).take(np.flatnonzero(is_found))
        logits = torch.full(nodes.shape, -torch.inf)
        scores = self._task.logits(self._model, completed, added[is_found.nonzero()[0]])
        logits[torch.from_numpy(is_found)] = scores
        chances = self._task.completion_chances(logits).tolist()
        for its_nodes, its_chances in zip(nodes.tolist(), chances, strict=True):
            pairs = zip(its_nodes, its_chances, strict=True)
            named = {self.reader.name_of(node): chance for node, chance in pairs if node >= 0}
            yield named or "every node is a member already"


def completion(members: Sequence[tuple[Any, Any]], count: int) -> Prediction:
    """`members` are tasks with their models. An ensemble ranks by the mean chance."""
    if not 1 <= count <= MAX_COMPLETIONS:
        raise UserError(f"the number of completions should be from 1 to {MAX_COMPLETIONS:,}")
    completers = [_Completer(task, model, count) for task, model in members]
    columns_in = completers[0].reader.query_columns_in

    def predict(columns: Columns) -> Columns:
        rows: list[tuple[Any, ...]] = []
        each = (completer.chances(columns) for completer in completers)
        for query, *answers in zip(next(iter(columns.values())), *each, strict=True):
            if errors := [answer for answer in answers if isinstance(answer, str)]:
                rows.append((query, None, None, None, errors[0]))
                continue
            totals = Counter[str]()
            for answer in answers:
                totals.update(answer)
            for rank, (node, total) in enumerate(totals.most_common(count), 1):
                chance = shortest_float(np.float32(total / len(answers)))
                rows.append((query, rank, node, chance, None))
        return {name: [row[index] for row in rows] for index, name in enumerate(COLUMNS)}

    def predict_file(path: Path, warn: Callable[[str], None]) -> Iterator[Columns]:
        with open_table(path, columns_in, ragged=True, streams=True) as table:
            for chunk in table.chunks(QUERIES_AT_ONCE):
                yield predict(table.named_cells(chunk))
            for remark in table.remarks:
                warn(remark)

    return Prediction(columns_in, predict, predict_file)
