"""The layers of a higher-order Transformer as plain loops, to be read from top to bottom.

The method is that of Kim, Oh and Hong, "Transformers Generalize DeepSets and Can be Extended to
Graphs and Hypergraphs" (NeurIPS 2021, arXiv:2110.14416), and the symbols follow the paper. The
pointers to its sections and equations have not been checked against its text.

The tests compare every fast layer with this file, in outputs and gradients. It shares no code with
them, handles one graph at a time, and leaves out dropout.

An entry is a tuple of distinct nodes, and its length is its arity: () is the graph, (3,) a node,
(3, 5) a directed edge and (3, 5, 4) a triple. A sparse tensor of order k maps entries of arity 1
to k to feature vectors. The paper's dense tensor is the case in which every tuple is present.
Throughout, i is an input entry and j an output entry. Matrices are [input, output].

Shape letters: C channels, H heads, D channels of a head, M random features, V members of a class.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import combinations, permutations
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Entry = tuple[int, ...]
Features = dict[Entry, Tensor]  # a sparse tensor, with a vector [C] for each entry
Pointwise = Callable[[Tensor], Tensor]  # a map of one vector, such as a LayerNorm or an nn.Linear


def pointwise(function: Pointwise, x: Features) -> Features:
    return {i: function(vector) for i, vector in x.items()}


def mean(vectors: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(vectors)).mean(0)


# 1. Equivalence classes (Section 2)
#
# Two pairs (i, j) are equivalent if relabelling the nodes turns one into the other. A layer is
# permutation equivariant if equivalent pairs share their weights.


class EquivalenceClass(NamedTuple):
    """The class μ of the pairs with i[in_slots[n]] = j[out_slots[n]], and no other shared node.

    For example, (2, 1, (1,), (0,)) joins each node j to the edges i that point into it.
    """

    in_arity: int
    out_arity: int
    in_slots: tuple[int, ...]
    out_slots: tuple[int, ...]

    @property
    def is_light(self) -> bool:
        """Whether every node of i is in j, so that j has at most one member."""
        return len(self.in_slots) == self.in_arity


def equivalence_classes(in_arity: int, out_arity: int) -> list[EquivalenceClass]:
    """Every way to match some slots of i with slots of j.

    Order 2 to order 2 has 15, the Bell number b(4): 2 from nodes to nodes, 3 from nodes to edges,
    3 from edges to nodes and 7 from edges to edges.
    """
    classes = []
    for matched in range(min(in_arity, out_arity) + 1):
        for in_slots in combinations(range(in_arity), matched):
            for out_slots in permutations(range(out_arity), matched):
                classes.append(EquivalenceClass(in_arity, out_arity, in_slots, out_slots))
    return classes


def class_of(i: Entry, j: Entry) -> EquivalenceClass:
    """The one class μ with (i, j) ∈ μ."""
    in_slots = tuple(slot for slot, node in enumerate(i) if node in j)
    out_slots = tuple(j.index(i[slot]) for slot in in_slots)
    return EquivalenceClass(len(i), len(j), in_slots, out_slots)


def members_by_class(x: Features, j: Entry) -> dict[EquivalenceClass, list[Entry]]:
    """The members of μ at the output j are the inputs {i : (i, j) ∈ μ}."""
    members = defaultdict(list)
    for i in x:
        members[class_of(i, j)].append(i)
    return members


# 2. Linear layers


class LinearWeights(NamedTuple):
    weight: dict[EquivalenceClass, Tensor]  # W_μ
    bias: dict[int, Tensor]  # b, for each arity of the output


def linear(x: Features, j: Entry, w: LinearWeights) -> Tensor:
    """The equivariant linear layer L(k→l) (Section 2, Equation 1), with a mean for its sum over i.

        L(x)_j = b + Σ_μ mean{x_i : (i, j) ∈ μ} W_μ

    From order 1 to order 1 this is a DeepSets layer: one map of j, and one of the other nodes.
    """
    y = w.bias[len(j)]
    for mu, members in members_by_class(x, j).items():
        y = y + mean(x[i] for i in members) @ w.weight[mu]
    return y


def light_linear(x: Features, j: Entry, w: LinearWeights) -> Tensor:
    """The lightweight linear layer (Section 4.1), which reads only the entries within j.

        light L(x)_j = b + Σ_{light μ} Σ_{(i, j) ∈ μ} x_i W_μ

    An edge thus reads itself, its reverse and its two nodes. No entry lies within the graph (), so
    that output takes the full layer.
    """
    if j == ():
        return linear(x, j, w)
    y = w.bias[len(j)]
    for i in x:
        if all(node in j for node in i):
            y = y + x[i] @ w.weight[class_of(i, j)]
    return y


# 3. Attention of one query over the members of one class
#
# Shapes: query [H, D], keys [V, H, D] and values [V, H, D] give a result [H, D].


def softmax_attention(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Scaled dot-product attention (Section 3.2).

        y_j = Σ_i α_ij v_i,  α_ij = exp(q_j · k_i / √D) / Σ_i' exp(q_j · k_i' / √D)

    Every query needs its own weights, so the cost over all outputs is quadratic.
    """
    logits = (query * keys).sum(-1) / math.sqrt(query.shape[-1])  # [V, H]
    alpha = logits.softmax(dim=0)
    return (alpha[:, :, None] * values).sum(0)


def feature_map(u: Tensor, projection: Tensor) -> Tensor:
    """The ReLU feature map of the Performer (Choromanski et al. 2021). [..., D] -> [..., M]

        φ(u) = relu(Ω u / D^¼) + 0.001

    The projection Ω [M, D] is random. The constant keeps every attention weight positive.
    """
    return F.relu(u @ projection.T / u.shape[-1] ** 0.25) + 0.001


def kernel_attention(query: Tensor, keys: Tensor, values: Tensor, phi: Pointwise) -> Tensor:
    """Kernel attention (Section 4.3), which replaces exp(q · k / √D) with φ(q) · φ(k).

        y_j = φ(q_j)ᵀ (Σ_i φ(k_i) v_iᵀ) / φ(q_j)ᵀ (Σ_i φ(k_i))

    Neither sum depends on the query. Queries with the same members share them, at linear cost.
    """
    summary = torch.einsum("vhm,vhd->hmd", phi(keys), values)
    key_sum = phi(keys).sum(0)  # [H, M]
    numerator = torch.einsum("hm,hmd->hd", phi(query), summary)
    return numerator / (phi(query) * key_sum).sum(-1, keepdim=True)


def multi_head_attention(
    query: Tensor, keys: list[Tensor], values: list[Tensor], heads: int, phi: Pointwise | None
) -> Tensor:
    """Splits each vector [H D] into heads. It is kernel attention if there is a feature map φ."""
    q = query.unflatten(0, (heads, -1))
    k = torch.stack(keys).unflatten(1, (heads, -1))
    v = torch.stack(values).unflatten(1, (heads, -1))
    y = softmax_attention(q, k, v) if phi is None else kernel_attention(q, k, v, phi)
    return y.flatten()


# 4. The encoder layer


class AttentionWeights(NamedTuple):
    """The weights of one class μ."""

    query: LinearWeights  # a light layer
    key: LinearWeights  # a light layer
    value: Pointwise  # x_i W_V + b_V
    out: Tensor  # W_O [H D, C]


class EncoderWeights(NamedTuple):
    norm1: Pointwise
    skip: LinearWeights  # a light L(k→l)
    attention: dict[EquivalenceClass, AttentionWeights]  # for each class that is not light
    out_bias: Tensor
    norm2: Pointwise
    mlp1: LinearWeights  # a light L(l→l)
    mlp2: LinearWeights  # a light L(l→l)
    heads: int


def attended_members(
    x: Features, j: Entry, mu: EquivalenceClass, kernel: bool
) -> dict[Entry, Entry]:
    """The inputs that j attends to in class μ, each with the entry at which its key is read.

    Softmax attends to the members of μ. Kernel attention drops the condition that i and j share no
    other node, so that all outputs with the same matched nodes have the same group of inputs.
    """
    matched = tuple(j[slot] for slot in mu.out_slots)
    group = [i for i in x if len(i) == mu.in_arity and tuple(i[s] for s in mu.in_slots) == matched]
    if not kernel:
        group = [i for i in group if class_of(i, j) == mu]
    if mu.in_arity != 2 or len(matched) != 1:
        return {i: i for i in group}
    # Among the edges into or out of one node, an edge has the key of its other node.
    other_slot = 1 - mu.in_slots[0]
    key_at: dict[Entry, Entry] = {i: (i[other_slot],) for i in group}
    if kernel:  # The group also holds the matched node n, which is the diagonal entry (n, n).
        key_at[matched] = matched
    return key_at


def attention(
    x: Features, outputs: list[Entry], w: EncoderWeights, phi: Pointwise | None
) -> Features:
    """Higher-order attention Attn(k→l) (Section 3.2), over the entries present (Section 4.2).

        Attn(x)_j = skip(x)_j + b + Σ_{μ not light} (Σ_i α_ij^μ v_i^μ) W_O^μ

    It is the linear layer with a learned α in place of the mean. A light class has one member and
    needs no α, so these classes form the skip map. A class with no member adds nothing.
    """
    y = {j: light_linear(x, j, w.skip) + w.out_bias for j in outputs}
    for mu, weights in w.attention.items():
        key_entries = [i for i in x if len(i) in weights.key.bias]  # the arity that `key` outputs
        keys = {i: light_linear(x, i, weights.key) for i in key_entries}
        values = pointwise(weights.value, x)
        for j in outputs:
            if len(j) != mu.out_arity:
                continue
            if members := attended_members(x, j, mu, kernel=phi is not None):
                attended = multi_head_attention(
                    light_linear(x, j, weights.query),
                    [keys[key_at] for key_at in members.values()],
                    [values[i] for i in members],
                    w.heads,
                    phi,
                )
                y[j] = y[j] + attended @ weights.out
    return y


def encoder_layer(
    x: Features, outputs: list[Entry], w: EncoderWeights, phi: Pointwise | None
) -> Features:
    """The higher-order Transformer layer Enc(k→l) (Section 3.2), with pre-norm.

        h = Attn(norm1(x))
        Enc(x) = h + mlp2(GELU(mlp1(norm2(h))))

    There is no residual around the attention, whose input and output may differ in order. The
    readout Enc(k→0) has the one output () and always uses softmax.
    """
    h = attention(pointwise(w.norm1, x), outputs, w, phi)
    normed = pointwise(w.norm2, h)
    hidden = {j: F.gelu(light_linear(normed, j, w.mlp1)) for j in outputs}
    return {j: h[j] + light_linear(hidden, j, w.mlp2) for j in outputs}


# 5. From a set to hyperedges, 1→k
#
# These are the layers above with nodes as the inputs and one hyperedge j as the output. The light
# classes are the slots of j, and the one other class holds the nodes outside j.


class HyperedgeLinearWeights(NamedTuple):
    slots: list[Tensor]  # W_s for each slot, or one matrix for an unordered hyperedge of any size
    bias: Tensor
    others: Tensor | None = None  # for the nodes outside j; a light layer has none


def hyperedge_linear(x: Features, j: Entry, w: HyperedgeLinearWeights) -> Tensor:
    """L(1→k), a special case of Equation 1.

        L(x)_j = b + Σ_s x_j[s] W_s + mean{x_n : n ∉ j} W_others

    In an unordered hyperedge, the sum over the slots s is a mean with one matrix.
    """
    y = w.bias
    if len(w.slots) == 1:
        y = y + mean(x[(node,)] for node in j) @ w.slots[0]
    else:
        for node, weight in zip(j, w.slots, strict=True):
            y = y + x[(node,)] @ weight
    others = [i for i in x if i[0] not in j]
    if w.others is not None and others:
        y = y + mean(x[i] for i in others) @ w.others
    return y


class HyperedgeWeights(NamedTuple):
    norm1: Pointwise
    skip: HyperedgeLinearWeights
    query: HyperedgeLinearWeights
    key: Pointwise
    value: Pointwise
    out: Tensor  # W_O [H D, C]
    out_bias: Tensor
    norm2: Pointwise
    mlp1: Pointwise
    mlp2: Pointwise
    heads: int


def hyperedge_layer(x: Features, j: Entry, w: HyperedgeWeights, phi: Pointwise | None) -> Tensor:
    """Enc(1→k), with which the paper predicts hyperedges. Kernel attention also sees n ∈ j.

        h_j = skip(x)_j + b + (Σ_{n ∉ j} α_nj v_n) W_O,  on x = norm1(input)
        Enc(x)_j = h_j + mlp2(GELU(mlp1(norm2(h_j))))

    The MLP reads h_j alone, so a hyperedge's score does not depend on the other candidates.
    """
    x = pointwise(w.norm1, x)
    h = hyperedge_linear(x, j, w.skip) + w.out_bias
    if members := [i for i in x if phi is not None or i[0] not in j]:
        query = hyperedge_linear(x, j, w.query)
        keys, values = [w.key(x[i]) for i in members], [w.value(x[i]) for i in members]
        h = h + multi_head_attention(query, keys, values, w.heads, phi) @ w.out
    return h + w.mlp2(F.gelu(w.mlp1(w.norm2(h))))


# 6. The lean encoder, which is not in the paper
#
# It keeps one class of kernel attention, from the edges into a node to that node. Its other maps
# are pointwise, and each update has a residual.


class LeanWeights(NamedTuple):
    node_norm: Pointwise
    edge_norm: Pointwise
    edge: Pointwise  # W
    source: Pointwise  # A
    target: Pointwise  # B
    query: Pointwise
    key: Pointwise
    own_value: Pointwise
    out: Pointwise  # W_O
    mlp_norm: Pointwise
    gate: Pointwise
    up: Pointwise
    down: Pointwise
    heads: int


def lean_layer(x: Features, w: LeanWeights, phi: Pointwise) -> Features:
    """A 2→2 layer. With n and e the normalised features of the nodes and the edges:

        h_st = SiLU(e_st W + n_s A + n_t B)                        y_st = x_st + h_st
        a_t = 0.4 (1 + in-degree) Attention(t; t and its in-edges)  z_t = x_t + a_t W_O
        y_t = z_t + SwiGLU(norm(z_t))

    The edge (s, t) has the key of s and the value h_st. The feature map is φ + 1, because φ is
    often near zero. The factor restores the degree, which a weighted mean loses.
    """
    nodes = {i: w.node_norm(x[i]) for i in x if len(i) == 1}
    edges = [i for i in x if len(i) == 2]
    y: Features = {}
    messages: Features = {}
    for s, t in edges:
        from_nodes = w.source(nodes[(s,)]) + w.target(nodes[(t,)])
        messages[s, t] = F.silu(w.edge(w.edge_norm(x[s, t])) + from_nodes)
        y[s, t] = x[s, t] + messages[s, t]
    for j, node in nodes.items():
        keys, values = [w.key(node)], [w.own_value(node)]
        for s, t in edges:
            if (t,) == j:
                keys.append(w.key(nodes[(s,)]))
                values.append(messages[s, t])
        attended = multi_head_attention(w.query(node), keys, values, w.heads, lambda u: phi(u) + 1)
        z = x[j] + w.out(0.4 * len(values) * attended)
        normed = w.mlp_norm(z)
        y[j] = z + w.down(F.silu(w.gate(normed)) * w.up(normed))
    return y


def lean_readout(x: Features, node_map: Pointwise, mlp: Pointwise) -> Tensor:
    """The lean 1→0 readout: log-sum-exp pooling over the nodes, and a residual MLP.

        g = log Σ_n exp(node_map(x_n)),  y = g + mlp(g)

    The pooling is a soft maximum of each channel.
    """
    pooled = torch.stack([node_map(x[i]) for i in x if len(i) == 1]).logsumexp(0)
    return pooled + mlp(pooled)


# 7. The composition encoder, which is not in the paper
#
# No layer above multiplies the pair (i, k) with the pair (k, j), so none can count triangles. This
# one does, on the unordered pairs within a few hops. Its graphs have every edge in both directions.

Pair = frozenset[int]  # {i, j}, or {i} on the diagonal


def balls(x: Features, hops: int, max_paths: int) -> dict[int, dict[int, int]]:
    """For each node i, the nodes j that it composes with, and their distances.

    A node's radius is the largest, up to `hops`, within which the degrees sum to at most
    `max_paths`. Node j must be within i's radius and, unless it is a neighbour, i within j's.
    """
    nodes = [i[0] for i in x if len(i) == 1]
    neighbours = {i: [e[1] for e in x if len(e) == 2 and e[0] == i] for i in nodes}
    within, radius = {i: {i: 0} for i in nodes}, dict.fromkeys(nodes, 0)
    for i in nodes:
        for hop in range(1, hops + 1):
            grown = {j: hop for k in within[i] for j in neighbours[k]} | within[i]
            if sum(len(neighbours[j]) for j in grown) > max_paths:
                break
            within[i], radius[i] = grown, hop
    return {i: {j: d for j, d in within[i].items() if d <= max(radius[j], 1)} for i in nodes}


class CompositionWeights(NamedTuple):
    own: Pointwise  # W
    left: Pointwise  # A
    right: Pointwise  # B
    from_paths: Pointwise  # M
    end: Pointwise  # U
    to_edge: Pointwise  # E
    source: Pointwise  # S
    target: Pointwise  # T
    value: Pointwise  # V
    out: Pointwise  # W_O
    gate: Pointwise
    up: Pointwise
    down: Pointwise


def composition_layer(
    x: Features, pairs: dict[Pair, Tensor], ball: dict[int, dict[int, int]], w: CompositionWeights
) -> tuple[Features, dict[Pair, Tensor]]:
    """With n and p the normalised features of the nodes and the pairs, and e the edges' own:

        m_ij = Σ_k (p_ik A) ⊙ (p_kj B) over the edges kj in i's ball, plus the same with i ↔ j
        h_ij = SiLU(p_ij W + 0.5 m_ij M + n_i U + n_j U)              pair_ij += h_ij
        g_st = SiLU(e_st + p_st E + n_s S + n_t T)                    e_st += g_st
        a_t = Σ_s g_st ⊙ (n_s V)                                      over the edges st
        z_t = x_t + [0.4 a_t, 0.15 Σ_j h_tj, h_tt] W_O                y_t = z_t + SwiGLU(norm(z_t))

    The diagonal has one sum in m, and counts twice in Σ_j.
    """

    def norm(vector: Tensor) -> Tensor:
        return F.layer_norm(vector, vector.shape)

    n, edges = {i: norm(x[(i,)]) for i in ball}, [e for e in x if len(e) == 2]
    p = {pair: norm(vector) for pair, vector in pairs.items()}
    m = {pair: torch.zeros_like(vector) for pair, vector in p.items()}
    for i in ball:
        for k, j in edges:
            if k in ball[i] and j in ball[i]:
                product = w.left(p[Pair((i, k))]) * w.right(p[Pair((k, j))])
                m[Pair((i, j))] = m[Pair((i, j))] + product
    h = {}
    for pair in p:
        from_ends = w.end(n[min(pair)]) + w.end(n[max(pair)])
        h[pair] = F.silu(w.own(p[pair]) + w.from_paths(0.5 * m[pair]) + from_ends)
    y = dict(x)
    for t in ball:
        a, diagonal = torch.zeros_like(n[t]), h[Pair((t,))]
        for s in (s for s, target in edges if target == t):
            gate = x[s, t] + w.to_edge(p[Pair((s, t))]) + w.source(n[s]) + w.target(n[t])
            a, y[s, t] = a + F.silu(gate) * w.value(n[s]), x[s, t] + F.silu(gate)
        row = sum((h[pair] for pair in h if t in pair), diagonal)
        z = x[(t,)] + w.out(torch.cat([0.4 * a, 0.15 * row, diagonal]))
        y[(t,)] = z + w.down(F.silu(w.gate(norm(z))) * w.up(norm(z)))
    return y, {pair: pairs[pair] + h[pair] for pair in pairs}


class IncidenceWeights(NamedTuple):
    receiver: Pointwise  # R
    value: Pointwise  # V
    size: Tensor  # u
    mlp: Pointwise


def incidence_layer(
    x: list[Tensor], edges: list[tuple[int, int]], hyperedges: list[list[int]], w: IncidenceWeights
) -> list[Tensor]:
    """With n the normalised features of the nodes:

    s_e = n_j V for an edge j → i          s_e = mean_{j in e} n_j V + u log |e| for a hyperedge
    a_i = mean_e SiLU(n_i R + s_e)         over the edges into i, and the hyperedges that hold it
    y_i = x_i + MLP([n_i, a_i])
    """
    n, y = [F.layer_norm(vector, vector.shape) for vector in x], []
    for i, vector in enumerate(x):
        sent = [w.value(n[source]) for source, target in edges if target == i]
        for e in (e for e in hyperedges if i in e):
            sent.append(sum(w.value(n[j]) for j in e) / len(e) + w.size * math.log(len(e)))
        messages = (F.silu(w.receiver(n[i]) + s) / len(sent) for s in sent)
        y.append(vector + w.mlp(torch.cat([n[i], sum(messages, torch.zeros_like(vector))])))
    return y
