"""Turns a list of hyperedges into the tables of an order-3 tensor.

Shape letters: N nodes, T hyperedges, E entries of one table, A their arity, C channels.
"""

from functools import partial
from itertools import permutations

import torch
from torch import Tensor

from hot.checks import hyperedge_name, refuse
from hot.classes import EDGE, NODE, TRIPLE
from hot.tuples import Members, has_copy


def hyperedge_entries(
    members: Members, num_nodes: int, ordered: bool
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """arity -> [A, E] tuples, and arity -> [E] the hyperedge that each entry stands for.

    A hyperedge of 2 or 3 nodes is an entry for each ordering, or for the given one alone. Any other
    is a new node with an edge from each member, so the cost is linear in its size.
    """
    name = partial(hyperedge_name, members)
    tuples, origins = {}, {}
    for arity in (EDGE, TRIPLE):
        fits = members.sizes == arity
        nodes = torch.stack([members.at(slot)[fits] for slot in range(arity)])
        is_repeated = torch.zeros_like(fits)
        is_repeated[fits] = has_copy(nodes if ordered else nodes.sort(dim=0).values, num_nodes)
        refuse(is_repeated, name, "is repeated; merge the copies")
        orderings = [range(arity)] if ordered else list(permutations(range(arity)))
        tuples[arity] = torch.cat([nodes[list(ordering)] for ordering in orderings], dim=1)
        origins[arity] = fits.nonzero()[:, 0].repeat(len(orderings))

    if ordered:
        refuse(members.sizes > TRIPLE, name, "is too long to keep its order; the limit is 3 nodes")
    is_node = (members.sizes < EDGE) | (members.sizes > TRIPLE)
    new_node = num_nodes + is_node.cumsum(0) - 1
    joins = is_node[members.hyperedge]
    incidences = torch.stack([members.nodes[joins], new_node[members.hyperedge[joins]]])
    tuples[EDGE] = torch.cat([tuples[EDGE], incidences], dim=1)
    origins[EDGE] = torch.cat([origins[EDGE], members.hyperedge[joins]])
    origins[NODE] = is_node.nonzero()[:, 0]
    return tuples, origins
