"""The layers' definition as plain loops over entries. Slow, and free of indices and tricks.

A tensor is a dict from entries to feature vectors.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from hot.classes import ANY_SLOT, HYPEREDGE


class Entry(NamedTuple):
    table: int
    graph: int
    nodes: tuple[int, ...]


def entries_in(structure, table):
    graphs, slots = structure.graph_of[table].tolist(), structure.nodes_at(table).T.tolist()
    return [
        Entry(table, graph, tuple(node for node in nodes if node >= 0))
        for graph, nodes in zip(graphs, slots, strict=True)
    ]


def entries_of(x):
    return {
        entry: vector
        for arity, table in x.tables.items()
        for entry, vector in zip(entries_in(x.structure, arity), table.unbind(), strict=True)
    }


def members(c, output, inputs, whole_group=False):
    if c.in_arity == HYPEREDGE:
        return [output]

    def matches(node, slot):
        return node in output.nodes if slot == ANY_SLOT else node == output.nodes[slot]

    return [
        member
        for member in inputs
        if (member.table, member.graph) == (c.in_arity, output.graph)
        and all(matches(member.nodes[i], o) for i, o in zip(c.in_slots, c.out_slots, strict=True))
        and (whole_group or len(set(member.nodes) & set(output.nodes)) == len(c.in_slots))
    ]


def add_class_means(y, classes, weights, x):
    for output in y:
        for c, weight in zip(classes, weights, strict=True):
            if c.out_arity == output.table and (found := members(c, output, x)):
                y[output] = y[output] + weight @ torch.stack([x[m] for m in found]).mean(0)
    return y


def light(layer, x, outputs):
    weights = layer.weight.split([layer.out_widths[c.out_arity] for c in layer.classes])
    biases = layer.biases()
    y = {output: biases[output.table] for output in outputs if output.table in biases}
    return add_class_means(y, layer.classes, weights, x)


def linear(layer, x, outputs):
    weights = layer.weight.unbind() if layer.classes else []
    return add_class_means(light(layer.light, x, outputs), layer.classes, weights, x)


def attention(layer, x, outputs, projection):
    wiring, (heads, d) = layer.wiring, layer.head_shape
    mapped = light(layer.light, x, [*x, *outputs])
    parts = {entry: vector.split(layer.parts[entry.table]) for entry, vector in mapped.items()}

    def part(entry, which, classes, c):
        return parts[entry][which].view(-1, heads, d)[classes[entry.table].index(c)]

    def weigh(query, key):
        if not wiring.kernel:
            return ((query * key).sum(-1) / d**0.5).exp()
        query, key = (F.relu(u @ projection.T * d**-0.25) + 1e-3 for u in (query, key))
        return (query * key).sum(-1)

    h = {}
    for output in outputs:
        h[output] = parts[output][0] + layer.out_bias
        for i, c in enumerate(wiring.classes):
            if c.out_arity != output.table:
                continue
            keyed_at = {m: m for m in members(c, output, x, whole_group=wiring.kernel)}
            if c.in_arity == 2 and len(c.in_slots) == 1:
                keyed_at = {m: Entry(1, m.graph, (m.nodes[1 - c.in_slots[0]],)) for m in keyed_at}
                if wiring.kernel:
                    matched = Entry(1, output.graph, (output.nodes[c.out_slots[0]],))
                    keyed_at[matched] = matched
            if not keyed_at:
                continue
            keys = torch.stack([part(k, 2, wiring.keys, c) for k in keyed_at.values()])
            w = weigh(part(output, 1, wiring.queries, c), keys)
            v = (
                torch.stack([x[m] for m in keyed_at]) @ layer.value_weight[i].T
                + layer.value_bias[i]
            )
            attended = (w[..., None] * v.view(-1, heads, d)).sum(0) / w.sum(0)[:, None]
            h[output] = h[output] + attended.flatten() @ layer.out_weight[i]
    return h


def encoder_layer(layer, x, outputs):
    def each(function, tensor):
        return {entry: function(vector) for entry, vector in tensor.items()}

    projection = layer.projection.fixed if layer.projection else None
    h = attention(layer.attention, each(layer.norm1, x), outputs, projection)
    hidden = each(F.gelu, light(layer.mlp1, each(layer.norm2, h), outputs))
    update = light(layer.mlp2, hidden, outputs)
    return {output: h[output] + update[output] for output in outputs}
