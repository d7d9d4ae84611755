"""Unpacks a fast layer's stacked weights into those of `hot.reference`, and runs the reference."""

from functools import partial

import torch
import torch.nn.functional as F

from hot import Linear, reference
from hot.classes import HYPEREDGE, NODE
from tests.hot.graphs import entries_in, entries_of

ALL = slice(None)


def light_weights(light, channels=None):
    """`channels` maps each output arity to a slice of its channels. By default it takes all."""
    channels = channels or dict.fromkeys(light.out_widths, ALL)
    blocks = light.weight.split([light.out_widths[c.out_arity] for c in light.classes])
    weight = {
        c: block[channels[c.out_arity]].T
        for c, block in zip(light.classes, blocks, strict=True)
        if c.out_arity in channels
    }
    return reference.LinearWeights(weight, {a: light.biases()[a][s] for a, s in channels.items()})


def linear_weights(layer):
    light = light_weights(layer.light)
    others = {c: layer.weight[n].T for n, c in enumerate(layer.classes)}
    return light._replace(weight=light.weight | others)


def attention_weights(attention):
    """-> the skip map, and each class's weights. A table's channels are skip, queries, keys."""
    wiring, width = attention.wiring, attention.attention_width

    def light_map(c, classes_by_arity, part):
        ((arity, classes),) = ((a, held) for a, held in classes_by_arity.items() if c in held)
        start = sum(attention.parts[arity][:part]) + classes.index(c) * width
        return light_weights(attention.light, {arity: slice(start, start + width)})

    skip = light_weights(attention.light, {a: slice(attention.parts[a][0]) for a in wiring.queries})
    return skip, {
        c: reference.AttentionWeights(
            light_map(c, wiring.queries, 1),
            light_map(c, wiring.keys, 2),
            partial(F.linear, weight=attention.value_weight[n], bias=attention.value_bias[n]),
            attention.out_weight[n],
        )
        for n, c in enumerate(wiring.classes)
    }


def encoder_weights(layer):
    skip, by_class = attention_weights(layer.attention)
    mlp1, mlp2 = light_weights(layer.mlp1), light_weights(layer.mlp2)
    bias, heads = layer.attention.out_bias, layer.attention.head_shape[0]
    return reference.EncoderWeights(
        layer.norm1, skip, by_class, bias, layer.norm2, mlp1, mlp2, heads
    )


def hyperedge_linear_weights(w):
    slots = [weight for c, weight in w.weight.items() if c.is_light]
    others = next((weight for c, weight in w.weight.items() if not c.is_light), None)
    return reference.HyperedgeLinearWeights(slots, w.bias[HYPEREDGE], others)


def hyperedge_weights(w):
    def affine(light, arity):
        (weight,) = light.weight.values()
        return lambda vector: vector @ weight + light.bias[arity]

    (nodes,) = w.attention.values()
    return reference.HyperedgeWeights(
        norm1=w.norm1,
        skip=hyperedge_linear_weights(w.skip),
        query=hyperedge_linear_weights(nodes.query),
        key=affine(nodes.key, NODE),
        value=nodes.value,
        out=nodes.out,
        out_bias=w.out_bias,
        norm2=w.norm2,
        mlp1=affine(w.mlp1, HYPEREDGE),
        mlp2=affine(w.mlp2, HYPEREDGE),
        heads=w.heads,
    )


def lean_weights(layer):
    def parts(linear, widths):
        pairs = zip(linear.weight.split(widths), linear.bias.split(widths), strict=True)
        return [partial(F.linear, weight=weight, bias=bias) for weight, bias in pairs]

    *widths, queries_and_keys = layer.parts
    own, source, target, query, key = parts(layer.from_nodes, widths + [queries_and_keys // 2] * 2)
    gate, up = parts(layer.mlp_in, layer.mlp_out.in_features)
    return reference.LeanWeights(
        node_norm=layer.node_norm,
        edge_norm=layer.edge_norm,
        edge=layer.from_edges,
        source=source,
        target=target,
        query=query,
        key=key,
        own_value=own,
        out=layer.to_nodes,
        mlp_norm=layer.mlp_norm,
        gate=gate,
        up=up,
        down=layer.mlp_out,
        heads=layer.heads,
    )


def graphs_of(x):
    """The reference's input for each graph of the batch."""
    graphs = [{} for _ in range(x.structure.num_graphs)]
    for entry, vector in entries_of(x).items():
        graphs[entry.graph][entry.nodes] = vector
    return graphs


def reference_layer(layer, x, outputs):
    """The vector of each output of one graph."""
    to_hyperedges = layer.signature.out_arities == (HYPEREDGE,)
    if isinstance(layer, Linear):
        w = linear_weights(layer)
        if to_hyperedges:
            return {
                j: reference.hyperedge_linear(x, j, hyperedge_linear_weights(w)) for j in outputs
            }
        linear = reference.linear if layer.classes else reference.light_linear
        return {j: linear(x, j, w) for j in outputs}
    w = encoder_weights(layer)
    phi = layer.projection and partial(reference.feature_map, projection=layer.projection.fixed)
    if to_hyperedges:
        return {j: reference.hyperedge_layer(x, j, hyperedge_weights(w), phi) for j in outputs}
    return reference.encoder_layer(x, outputs, w, phi)


def reference_tables(layer, x):
    """arity -> the reference's vector for each row of the layer's output table."""
    rows = {arity: entries_in(x.structure.target, arity) for arity in layer.signature.out_arities}
    y = []
    for number, graph in enumerate(graphs_of(x)):
        outputs = [e.nodes for entries in rows.values() for e in entries if e.graph == number]
        y.append(reference_layer(layer, graph, outputs))
    return {arity: [y[e.graph][e.nodes] for e in entries] for arity, entries in rows.items()}


def reference_lean_encoder(model, x):
    """-> [graphs, channels]"""
    phi, rows = partial(reference.feature_map, projection=model.projection), []
    for graph in graphs_of(x):
        for layer in model.layers:
            graph = reference.lean_layer(graph, lean_weights(layer), phi)
        rows.append(reference.lean_readout(graph, model.readout.of_nodes, model.readout.mlp))
    return torch.stack(rows)


def composition_weights(layer):
    source, target, value, end = (
        partial(F.linear, weight=weight) for weight in layer.from_nodes.weight.split(layer.parts)
    )
    halves = zip(layer.mlp_in.weight.chunk(2), layer.mlp_in.bias.chunk(2), strict=True)
    gate, up = (partial(F.linear, weight=weight, bias=bias) for weight, bias in halves)
    of_pairs = layer.own, layer.left, layer.right, layer.from_paths, end, layer.to_edges
    return reference.CompositionWeights(
        *of_pairs, source, target, value, layer.to_nodes, gate, up, layer.mlp_out
    )
