# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Paged attention. For each KV head, a page holds keys and then values, as [token][head_size].

A query attends to each window of 256 absolute positions by itself, and folds the results in order.
A large batch does both in one program. A small one gives each window a program of its own, to fill
the GPU, and folds afterwards. The arithmetic is the same, and so are the bits: the tile has one
shape, what is masked changes nothing, and the compiler may not fuse what is not written as fused.
A model's sliding window is called its reach here; what is wholly out of reach is skipped.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from continuum.backends.local.kernels.interface import AttentionShape
from continuum.backends.local.kernels.triton.matmul import dot
from continuum.backends.local.kernels.triton.sizes import blocks, power_of_two
from continuum.backends.local.kernels.triton.tables import WINDOW_TOKENS, Layout, tile_lanes
from continuum.context import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_WINDOW = tl.constexpr(WINDOW_TOKENS)
_UNSEEN = tl.constexpr(-1e30)  # the highest score of no keys; with -inf, differences would be NaN
_LOG2_E = tl.constexpr(math.log2(math.e))
_FOLDS_AT_ONCE = tl.constexpr(4)

_MAX_VALUE_COLUMNS = 128  # two sums of this width fit the registers
_MAX_SPLIT_ROWS = 128
_MAX_SPLIT_FLOATS = 1 << 25


def page_elements(shape: AttentionShape) -> int:
    return 2 * shape.kv_heads * PAGE_TOKENS * shape.head_size


@triton.jit
def _rotated(heads, cos, sin, angles, column, inside, HALF: tl.constexpr):
    values = tl.load(heads + column, inside, 0.0).to(tl.float32)
    is_first, turns = column < HALF, inside & (column < 2 * HALF)
    partner = tl.load(heads + tl.where(is_first, column + HALF, column - HALF), turns, 0.0)
    angle = angles + tl.where(is_first, column, column - HALF)
    across = partner.to(tl.float32) * tl.load(sin + angle, turns, 0.0)
    return tl.fma(values, tl.load(cos + angle, turns, 1.0), tl.where(is_first, -across, across))


@triton.jit(do_not_specialize=["rows"])
def rope_kernel(
    q, k, v, cos, sin, places, table, queries, cache, rows,
    q_stride, k_stride, v_stride, angle_stride, page_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rotates `q` into `queries`, and puts the rotated `k`, and `v`, in their pages."""
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    row, head = lane // HEADS, lane % HEADS
    inside = (row < rows) & (column < SIZE)
    angles = row * angle_stride
    query = _rotated(q + row * q_stride + head * SIZE, cos, sin, angles, column, inside, HALF)
    tl.store(queries + lane * SIZE + column, query, inside)

    if k is not None and tl.program_id(0) * LANES < rows * KV_HEADS:
        row, head = lane // KV_HEADS, lane % KV_HEADS
        position = tl.load(places + 2 * row, row < rows, -1)
        entry = tl.load(places + 2 * row + 1, row < rows, 0)
        page = tl.load(table + entry, position >= 0, 0).to(tl.int64)
        inside = (position >= 0) & (column < SIZE)
        angles = row * angle_stride
        key = _rotated(k + row * k_stride + head * SIZE, cos, sin, angles, column, inside, HALF)
        value = tl.load(v + row * v_stride + head * SIZE + column, inside).to(tl.float32)
        slot = cache + page * page_stride + (2 * head * _PAGE + position % _PAGE) * SIZE + column
        tl.store(slot, key, inside)
        tl.store(slot + _PAGE * SIZE, value, inside)


@triton.jit
def _first_seen(position, REACH: tl.constexpr):
    return tl.maximum(position + 1 - REACH, 0) if REACH else 0


@triton.jit
def _window(
    query, position, keys, pages, page_stride, start, lowest, end, value_column, scale,
    SIZE: tl.constexpr, KEYS: tl.constexpr, REACH: tl.constexpr,
):  # fmt: skip
    """Each lane's highest score, sum of weights, and weighted sum of values, from `start` on."""
    column = tl.arange(0, query.shape[1])[None, :]
    peak = tl.full((query.shape[0],), _UNSEEN, tl.float32)
    mass = tl.zeros((query.shape[0],), tl.float32)
    mixed = tl.zeros((query.shape[0], value_column.shape[1]), tl.float32)
    stop = tl.minimum(start + _WINDOW, end)
    if REACH:
        start = tl.maximum(start, lowest // KEYS * KEYS)
    for first in range(start, stop, KEYS):
        seen = first + tl.arange(0, KEYS)
        page = tl.load(pages + seen // _PAGE, seen < end, 0).to(tl.int64)
        slot = keys + (page * page_stride + seen % _PAGE * SIZE)[:, None]
        is_written = (seen < end)[:, None]  # the rest of a page may hold anything
        key = tl.load(slot + column, is_written & (column < SIZE), 0.0)
        value = tl.load(slot + _PAGE * SIZE + value_column, is_written & (value_column < SIZE), 0.0)
        score = dot(query, tl.trans(key), tl.zeros((query.shape[0], KEYS), tl.float32)) * scale
        score = tl.where(seen[None, :] <= position[:, None], score, float("-inf"))
        if REACH:
            score = tl.where(seen[None, :] > position[:, None] - REACH, score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        kept = tl.exp2(peak - new_peak)
        weight = tl.exp2(score - new_peak[:, None])
        mass = tl.fma(mass, kept, tl.sum(weight, 1))
        mixed = dot(weight.to(value.dtype), value, mixed * kept[:, None])
        peak = new_peak
    return peak, mass, mixed


@triton.jit
def _fold(peak, mass, mixed, next_peak, next_mass, next_mixed):
    new_peak = tl.maximum(peak, next_peak)
    kept, taken = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    mixed = tl.fma(mixed, kept[:, None], next_mixed * taken[:, None])
    return new_peak, tl.fma(mass, kept, next_mass * taken), mixed


@triton.jit
def _with_sinks(peak, mass, sinks, head, is_live):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head, is_live, 0.0) * _LOG2_E - peak)
    return mass


@triton.jit(do_not_specialize=["windows"])
def attend_kernel(
    queries, cache, tiles, table, out, totals, sinks, windows, page_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr, REACH: tl.constexpr,
):  # fmt: skip
    """With `totals`, it attends to one window, and `out` is [row][head][window][head_size]."""
    tile = tiles + 4 * tl.program_id(0)
    first_row, rows, start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    pages, end, window = table + tl.load(tile + 3), start + rows, tl.program_id(2)
    lowest = _first_seen(start, REACH)
    has_work = (rows > 0) & (window * _WINDOW < end)
    if totals is not None:
        has_work &= window >= lowest // _WINDOW
    if has_work:
        kv_head = tl.program_id(1) // (COLUMNS // VALUE_COLUMNS)
        part = tl.program_id(1) % (COLUMNS // VALUE_COLUMNS)
        value_column = (part * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS))[None, :]
        column = tl.arange(0, COLUMNS)[None, :]
        token, head = tl.arange(0, LANES) // GROUP, kv_head * GROUP + tl.arange(0, LANES) % GROUP
        lane = (first_row + token).to(tl.int64) * HEADS + head
        is_live, position = token < rows, start + token
        query = tl.load(
            queries + lane[:, None] * SIZE + column, is_live[:, None] & (column < SIZE), 0.0
        )
        keys = cache + kv_head * (2 * _PAGE * SIZE)
        inside = is_live[:, None] & (value_column < SIZE)
        if totals is None:
            peak = tl.full((LANES,), _UNSEEN, tl.float32)
            mass = tl.zeros((LANES,), tl.float32)
            mixed = tl.zeros((LANES, VALUE_COLUMNS), tl.float32)
            for first in range(lowest // _WINDOW * _WINDOW, end, _WINDOW):
                next_peak, next_mass, next_mixed = _window(
                    query, position, keys, pages, page_stride, first, lowest, end, value_column,
                    scale, SIZE, KEYS, REACH,
                )  # fmt: skip
                peak, mass, mixed = _fold(peak, mass, mixed, next_peak, next_mass, next_mixed)
            mixed *= tl.div_rn(1.0, _with_sinks(peak, mass, sinks, head, is_live))[:, None]
            tl.store(out + lane[:, None] * SIZE + value_column, mixed, inside)
        else:
            peak, mass, mixed = _window(
                query, position, keys, pages, page_stride, window * _WINDOW, lowest, end,
                value_column, scale, SIZE, KEYS, REACH,
            )  # fmt: skip
            at = lane * windows + window
            tl.store(out + at[:, None] * SIZE + value_column, mixed, inside)
            tl.store(totals + 2 * at, peak, is_live & (part == 0))
            tl.store(totals + 2 * at + 1, mass, is_live & (part == 0))


@triton.jit(do_not_specialize=["rows", "windows"])
def fold_kernel(
    parts, totals, places, out, sinks, rows, windows,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
    REACH: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    column = tl.arange(0, COLUMNS)[None, :]
    position = tl.load(places + 2 * (lane // HEADS), lane // HEADS < rows, -1)
    count = (position + _WINDOW) // _WINDOW
    peak = tl.full((LANES,), _UNSEEN, tl.float32)
    mass = tl.zeros((LANES,), tl.float32)
    mixed = tl.zeros((LANES, COLUMNS), tl.float32)
    for first in range(0, tl.max(count), _FOLDS_AT_ONCE):
        for step in tl.static_range(_FOLDS_AT_ONCE):  # unrolled, so that the loads overlap
            at, is_there = lane * windows + first + step, first + step < count
            if REACH:
                is_there &= first + step >= _first_seen(position, REACH) // _WINDOW
            peak, mass, mixed = _fold(
                peak,
                mass,
                mixed,
                tl.load(totals + 2 * at, is_there, _UNSEEN),
                tl.load(totals + 2 * at + 1, is_there, 0.0),
                tl.load(
                    parts + at[:, None] * SIZE + column, is_there[:, None] & (column < SIZE), 0.0
                ),
            )
    mass = _with_sinks(peak, mass, sinks, lane % HEADS, count > 0)
    mixed *= tl.div_rn(1.0, tl.where(count > 0, mass, 1.0))[:, None]
    tl.store(out + lane[:, None] * SIZE + column, mixed, (count > 0)[:, None] & (column < SIZE))


def rope(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: Tensor, layout: Layout,
    shape: AttentionShape, queries: Tensor,
) -> None:  # fmt: skip
    rows, columns = q.shape[0], power_of_two(shape.head_size)
    lanes = blocks(2048, columns)
    rope_kernel[(blocks(rows * shape.heads, lanes),)](
        q, k, v, layout.cos, layout.sin, layout.places, layout.table, queries, cache, rows,
        *(0 if x is None else x.stride(0) for x in (q, k, v)), layout.cos.stride(0),
        cache.stride(0), *shape[:3], layout.cos.shape[1], lanes, columns,
        num_warps=8,
    )  # fmt: skip


def gains_by_splitting(rows: int, layout: Layout, shape: AttentionShape) -> bool:
    floats = rows * shape.heads * layout.windows * shape.head_size
    return layout.windows > 1 and rows <= _MAX_SPLIT_ROWS and floats <= _MAX_SPLIT_FLOATS


def attend(
    queries: Tensor, cache: Tensor, layout: Layout, shape: AttentionShape, sinks: Tensor | None,
    split: bool, out: Tensor,
) -> None:  # fmt: skip
    rows, (heads, kv_heads, size) = queries.shape[0], shape[:3]
    columns = max(16, power_of_two(size))
    value_columns = min(columns, _MAX_VALUE_COLUMNS)
    scale = math.log2(math.e) * shape.scale or math.log2(math.e) / math.sqrt(size)
    # The queries, and the keys of each stage, must fit in shared memory.
    keys, stages = (64, 5) if columns <= 128 else (32, 5) if columns <= 256 else (16, 2)
    windows, parts, totals = 1, out, None
    if split:
        windows = layout.windows
        parts = out.new_empty((rows * heads * windows, size), dtype=torch.float32)
        totals = parts.new_empty((rows * heads * windows, 2))
    attend_kernel[layout.tiles.shape[0], kv_heads * columns // value_columns, windows](
        queries, cache, layout.tiles, layout.table, parts, totals, sinks, windows, cache.stride(0),
        scale, heads, heads // kv_heads, size, tile_lanes(shape),
        keys, columns, value_columns, shape.window,
        num_warps=4, num_stages=stages, enable_fp_fusion=False,
    )  # fmt: skip
    if split:
        lanes = blocks(512, columns)
        fold_kernel[(blocks(rows * heads, lanes),)](
            parts, totals, layout.places, out, sinks, rows, windows, heads, size, lanes, columns,
            shape.window, enable_fp_fusion=False,
        )  # fmt: skip
