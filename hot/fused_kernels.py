"""The Triton kernel behind `hot.fused`.

A program takes one head and a run of groups. It packs as many whole groups as fit into a tile and
weighs them pair by pair, so that tiny groups share their matrix products. A group larger than a
tile is summarised, which is linear in its rows. Everything is fp32 once it is loaded.

`fixed` is a `hot.fused.Fixed`, and a name that starts with `d_` is a gradient.

Shape letters: S rows of a tile, C channels of a head with padding, F features of a block.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor as Tile

from hot.fused_tiles import (
    Slice,
    View,
    dot,
    earlier,
    feature_block,
    head_view,
    load,
    phi,
    reciprocal,
    store,
    through_phi,
    tile_rows,
)


class Views(NamedTuple):
    query: View
    key: View
    value: View
    projection: View
    out: View
    weight: View  # the sum of a query's weights; only summarised groups need it


class Gradients(NamedTuple):
    query: View
    key: View
    value: View
    out: View


class Span(NamedTuple):
    """The rows of consecutive groups."""

    queries: Slice
    members: Slice
    keys: Slice


@triton.jit
def _pairs(views: Views, grads: Gradients, span: Span, is_pair: Tile, fixed: tl.constexpr) -> None:
    """Whole groups in one tile. `is_pair` [S, S] says which query attends to which member."""
    queries = tile_rows(span.queries, span.queries.start, fixed)
    members = tile_rows(span.members, span.members.start, fixed)
    keys = tile_rows(span.keys, span.keys.start, fixed)
    query, key, value = (
        load(views.query, queries),
        load(views.key, keys),
        load(views.value, members),
    )
    weights = tl.zeros((fixed.tile, fixed.tile), tl.float32)
    for first in range(0, fixed.features, fixed.block):
        block = feature_block(views.projection, first, fixed)
        weights += dot(phi(query, block, fixed), tl.trans(phi(key, block, fixed)), fixed)
    weights = tl.where(is_pair, weights, 0.0)
    inverse = reciprocal(tl.sum(weights, 1, keep_dims=True))
    shares = weights * inverse
    if grads is None:
        store(views.out, queries, dot(shares, value, fixed))
    else:
        d_out = load(grads.out, queries)
        store(grads.value, members, dot(tl.trans(shares), d_out, fixed))
        d_shares = dot(d_out, tl.trans(value), fixed)
        d_shares -= tl.sum(d_shares * shares, 1, keep_dims=True)
        d_weights = tl.where(is_pair, d_shares * inverse, 0.0)
        d_query, d_key = tl.zeros_like(query), tl.zeros_like(key)
        for first in range(0, fixed.features, fixed.block):
            block = feature_block(views.projection, first, fixed)
            phi_q, phi_k = phi(query, block, fixed), phi(key, block, fixed)
            d_query += through_phi(dot(d_weights, phi_k, fixed), phi_q, block, fixed)
            d_key += through_phi(dot(tl.trans(d_weights), phi_q, fixed), phi_k, block, fixed)
        store(grads.query, queries, d_query)
        store(grads.key, keys, d_key, is_shared=True)


@triton.jit
def _summarised(views: Views, grads: Gradients, span: Span, fixed: tl.constexpr) -> None:
    """One group of any size. A wide head's summary fits the registers only block by block."""
    for first in range(0, fixed.features, fixed.block):
        block = feature_block(views.projection, first, fixed)
        summary = tl.zeros((fixed.block, fixed.channels), tl.float32)  # Σ φ(k) valueᵀ
        key_sum = tl.zeros((1, fixed.block), tl.float32)  # Σ φ(k)
        for start in range(span.members.start, span.members.stop, fixed.tile):
            members = tile_rows(span.members, start, fixed)
            key = load(views.key, tile_rows(span.keys, start, fixed))
            phi_k = phi(key, block, fixed) * (members[:, None] >= 0)
            summary += dot(tl.trans(phi_k), load(views.value, members), fixed)
            key_sum += tl.sum(phi_k, 0, keep_dims=True)
        if grads is None:
            _read_summary(views, span, (first, block, summary, key_sum), fixed)
        else:
            _through_summary(views, grads, span, (first, block, summary, key_sum), fixed)
        tl.debug_barrier()  # The next block reads what this one stored.


@triton.jit
def _read_summary(views: Views, span: Span, part: tl.tuple, fixed: tl.constexpr) -> None:
    first, block, summary, key_sum = part
    for start in range(span.queries.start, span.queries.stop, fixed.tile):
        queries = tile_rows(span.queries, start, fixed)
        phi_q = phi(load(views.query, queries), block, fixed)
        out = dot(phi_q, summary, fixed)
        weight = tl.sum(phi_q * key_sum, 1, keep_dims=True)
        if fixed.features > fixed.block:
            out += earlier(views.out, queries, first)
            weight += earlier(views.weight, queries, first)
        is_last = first + fixed.block >= fixed.features
        store(views.out, queries, out * tl.where(is_last, reciprocal(weight), 1.0))
        store(views.weight, queries, weight)


@triton.jit
def _through_summary(
    views: Views, grads: Gradients, span: Span, part: tl.tuple, fixed: tl.constexpr
) -> None:
    first, block, summary, key_sum = part
    d_summary, d_key_sum = tl.zeros_like(summary), tl.zeros_like(key_sum)
    for start in range(span.queries.start, span.queries.stop, fixed.tile):
        queries = tile_rows(span.queries, start, fixed)
        phi_q = phi(load(views.query, queries), block, fixed)
        d_total = load(grads.out, queries) * reciprocal(load(views.weight, queries))
        d_weight = -tl.sum(d_total * load(views.out, queries), 1, keep_dims=True)
        d_summary += dot(tl.trans(phi_q), d_total, fixed)
        d_key_sum += tl.sum(phi_q * d_weight, 0, keep_dims=True)
        d_phi = dot(d_total, tl.trans(summary), fixed) + d_weight * key_sum
        d_query = through_phi(d_phi, phi_q, block, fixed)
        if fixed.features > fixed.block:
            d_query += earlier(grads.query, queries, first)
        store(grads.query, queries, d_query)
    for start in range(span.members.start, span.members.stop, fixed.tile):
        members, keys = tile_rows(span.members, start, fixed), tile_rows(span.keys, start, fixed)
        phi_k = phi(load(views.key, keys), block, fixed)
        d_phi = dot(load(views.value, members), tl.trans(d_summary), fixed) + d_key_sum
        store(grads.key, keys, through_phi(d_phi, phi_k, block, fixed), is_shared=True)
        d_value = dot(phi_k, d_summary, fixed)
        if fixed.features > fixed.block:
            d_value += earlier(grads.value, members, first)
        store(grads.value, members, d_value)


@triton.jit
def _slots(ends: Tile, start: Tile, fixed: tl.constexpr) -> Tile:
    """[S] which of the groups ahead each row of the tile at `start` belongs to."""
    places = start + tl.arange(0, fixed.tile)
    return tl.sum((ends[None, :] <= places[:, None]).to(tl.int32), 1)


# The sizes of a batch change at every step, and must not cause a new compilation.
@triton.jit(do_not_specialize=["num_groups", "run"])
def attend(
    tables: tl.tuple,
    d_tables: tl.tuple,
    indices: tl.tuple,
    num_groups: Tile,
    run: Tile,
    fixed: tl.constexpr,
) -> None:
    """The forward pass if `d_tables` is None, and else the backward pass.

    `tables` are in the order of `Views`, and `d_tables` in that of `Gradients`.
    """
    query_rows, query_ptr, member_rows, member_ptr, member_keys = indices
    head = tl.program_id(0) % fixed.heads
    views = Views(
        head_view(tables[0], head, fixed.width, fixed.channels),
        head_view(tables[1], head, fixed.width, fixed.channels),
        head_view(tables[2], head, fixed.width, fixed.channels),
        head_view(tables[3], head, fixed.width, fixed.channels),
        head_view(tables[4], head, fixed.width, fixed.channels),
        head_view(tables[5], head, 1, 1),
    )
    if d_tables is None:
        grads: tl.constexpr = None
    else:
        grads = Gradients(
            head_view(d_tables[0], head, fixed.width, fixed.channels),
            head_view(d_tables[1], head, fixed.width, fixed.channels),
            head_view(d_tables[2], head, fixed.width, fixed.channels),
            head_view(d_tables[3], head, fixed.width, fixed.channels),
        )
    group = tl.program_id(0) // fixed.heads * run
    stop = tl.minimum(group + run, num_groups)
    while group < stop:
        ahead = group + tl.arange(0, fixed.longest_run)
        query_ends = tl.load(query_ptr + tl.minimum(ahead + 1, stop))
        member_ends = tl.load(member_ptr + tl.minimum(ahead + 1, stop))
        q_start, m_start = tl.load(query_ptr + group), tl.load(member_ptr + group)
        fits = tl.maximum(query_ends - q_start, member_ends - m_start) <= fixed.tile
        fitting = tl.sum((fits & (ahead < stop)).to(tl.int32))
        group += tl.maximum(fitting, 1)
        q_stop, m_stop = tl.load(query_ptr + group), tl.load(member_ptr + group)
        span = Span(
            Slice(query_rows, q_start, q_stop),
            Slice(member_rows, m_start, m_stop),
            Slice(member_keys, m_start, m_stop),
        )
        if fitting == 0:
            _summarised(views, grads, span, fixed)
        else:
            slot = _slots(query_ends, q_start, fixed)[:, None]
            is_pair = (slot == _slots(member_ends, m_start, fixed)[None, :]) & (slot < fitting)
            _pairs(views, grads, span, is_pair, fixed)
