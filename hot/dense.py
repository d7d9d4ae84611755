"""Between packed tables and a padded tensor [G, n, …, n, C] with a mask [G, n].

Shape letters: G graphs, n places of a graph, E entries of one table, C channels.
"""

from itertools import product

import torch
from torch import Tensor

from hot.checks import checked_features
from hot.classes import MAX_ORDER, NODE, arities_of
from hot.structure import Structure
from hot.tuples import expand


def pack(dense: Tensor, mask: Tensor | None) -> tuple[dict[int, Tensor], Structure]:
    order = dense.ndim - 2
    if not 1 <= order <= MAX_ORDER or len(set(dense.shape[1:-1])) != 1:
        raise ValueError(
            f"a dense tensor has shape [graphs, n, …, n, channels], with n from 1 to {MAX_ORDER} "
            f"times, not {list(dense.shape)}"
        )
    if mask is None:
        mask = dense.new_ones(dense.shape[:2], dtype=torch.bool)
    if mask.dtype != torch.bool or mask.shape != dense.shape[:2]:
        raise ValueError(
            f"mask must be torch.bool of shape {list(dense.shape[:2])}, "
            f"not {mask.dtype} of shape {list(mask.shape)}"
        )
    batch, place = mask.nonzero().unbind(1)
    structure = Structure.from_tables(batch, len(dense), {}).with_all_tuples(order)
    tables = {}
    for arity in arities_of(order):
        cells = [dense[index] for index in _cells(structure, place, arity, order)]
        tables[arity] = torch.stack([checked_features("dense", cell) for cell in cells]).mean(0)
    return tables, structure


def unpack(tables: dict[int, Tensor], structure: Structure) -> tuple[Tensor, Tensor]:
    if NODE not in tables:
        raise ValueError("only a tensor of order 1 or more has a dense form")
    batch, order = structure.batch, max(tables)
    sizes = batch.bincount(minlength=structure.num_graphs)
    place = torch.empty_like(batch)
    place[batch.argsort(stable=True)] = expand(sizes)[1]
    longest = max(sizes.tolist(), default=0)
    dense = tables[NODE].new_zeros(len(sizes), *[longest] * order, tables[NODE].shape[1])
    for arity, table in tables.items():
        for index in _cells(structure, place, arity, order):
            dense[index] = table
    return dense, torch.arange(longest, device=sizes.device) < sizes[:, None]


def _cells(structure: Structure, place: Tensor, arity: int, order: int) -> list[tuple[Tensor, ...]]:
    """Indices, each [E], of a table's entries. At order 3, (i, j) is at iij, iji and ijj."""
    places = place[structure.nodes_of[arity]]
    return [
        (structure.graph_of[arity], *places[list(slots)])
        for slots in product(range(arity), repeat=order)
        if list(dict.fromkeys(slots)) == list(range(arity))
    ]
