"""The layers' definition as plain loops over entries. Slow, and free of indices and tricks.

A tensor is a dict from (graph, nodes) to a feature vector.
"""

import torch
import torch.nn.functional as F


def entries_of(x):
    s = x.structure
    return {
        (int(s.graph_of[a][row]), tuple(s.nodes_of[a][:, row].tolist())): table[row]
        for a, table in x.tables.items()
        for row in range(len(table))
    }


def members(c, output, inputs, whole_group=False):
    graph, nodes = output
    return [
        (g, member)
        for g, member in inputs
        if g == graph
        and len(member) == c.in_arity
        and all(member[i] == nodes[o] for i, o in zip(c.in_slots, c.out_slots, strict=True))
        and (whole_group or len(set(member) & set(nodes)) == len(c.in_slots))
    ]


def linear(layer, x, outputs):
    blocks = layer.weight.split([layer.out_widths[c.out_arity] for c in layer.classes])
    biases, y = layer.biases(), {}
    for output in (o for o in outputs if len(o[1]) in biases):
        y[output] = biases[len(output[1])]
        for c, block in zip(layer.classes, blocks, strict=True):
            if c.out_arity == len(output[1]) and (found := members(c, output, x)):
                y[output] = y[output] + block @ torch.stack([x[m] for m in found]).mean(0)
    return y


def attention(layer, x, outputs, projection):
    wiring, (heads, d) = layer.wiring, layer.head_shape
    mapped = linear(layer.light, x, {*x, *outputs})

    def part(entry, which, classes=None, c=None):
        arity = len(entry[1])
        vector = mapped[entry].split(layer.parts[arity])[which]
        return vector if c is None else vector.view(-1, heads, d)[classes[arity].index(c)]

    def weigh(query, key):
        if not wiring.kernel:
            return ((query * key).sum(-1) / d**0.5).exp()
        query, key = (F.relu(u @ projection.T * d**-0.25) + 1e-3 for u in (query, key))
        return (query * key).sum(-1)

    h = {}
    for output in outputs:
        graph, nodes = output
        h[output] = part(output, 0) + layer.out_bias
        for i, c in enumerate(wiring.classes):
            if c.out_arity != len(nodes):
                continue
            keyed_at = {m: m for m in members(c, output, x, whole_group=wiring.kernel)}
            if c.in_arity == 2 and len(c.in_slots) == 1:
                keyed_at = {m: (graph, (m[1][1 - c.in_slots[0]],)) for m in keyed_at}
                if wiring.kernel:
                    matched = (graph, (nodes[c.out_slots[0]],))
                    keyed_at[matched] = matched
            if not keyed_at:
                continue
            query = part(output, 1, wiring.queries, c)
            w = torch.stack([weigh(query, part(k, 2, wiring.keys, c)) for k in keyed_at.values()])
            v = torch.stack([layer.value_weight[i] @ x[m] + layer.value_bias[i] for m in keyed_at])
            attended = (w[..., None] * v.view(-1, heads, d)).sum(0) / w.sum(0)[:, None]
            h[output] = h[output] + attended.flatten() @ layer.out_weight[i]
    return h


def encoder_layer(layer, x, outputs):
    def each(function, tensor):
        return {entry: function(vector) for entry, vector in tensor.items()}

    projection = layer.projection.fixed if layer.projection else None
    h = attention(layer.attention, each(layer.norm1, x), outputs, projection)
    hidden = each(F.gelu, linear(layer.mlp1, each(layer.norm2, h), outputs))
    update = linear(layer.mlp2, hidden, outputs)
    return {output: h[output] + update[output] for output in outputs}
