# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Norms, gates, embeddings and block copies: one pass over memory each.

A tile's shape depends on the width of a row alone, so a norm sums alike in every batch.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from continuum.backends.local.kernels.triton.sizes import blocks, power_of_two

_TILE_ELEMENTS = 2048
_COPY_WORDS = 4096


@triton.jit(do_not_specialize=["runs"])
def rms_norm_kernel(
    x, weight, out, runs, x_stride, eps,
    RUNS_PER_ROW: tl.constexpr, SIZE: tl.constexpr, RUNS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    run = (tl.program_id(0) * RUNS + tl.arange(0, RUNS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (run < runs) & (column < SIZE)
    start = run // RUNS_PER_ROW * x_stride + run % RUNS_PER_ROW * SIZE
    values = tl.load(x + start + column, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < SIZE, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
    tl.store(out + run * SIZE + column, values * scale * gain, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    size = weight.shape[0]
    runs_per_row, columns = x.shape[1] // size, power_of_two(size)
    runs, per_program = x.shape[0] * runs_per_row, blocks(_TILE_ELEMENTS, columns)
    rms_norm_kernel[(blocks(runs, per_program),)](
        x, weight, out, runs, x.stride(0), float(eps), runs_per_row, size, per_program, columns,
        num_warps=8,
    )  # fmt: skip


def _tiling(rows: int, columns: int) -> tuple[tuple[int, int], int, int]:
    """The grid, and the rows and columns of a tile."""
    width = min(power_of_two(columns), _TILE_ELEMENTS)
    height = _TILE_ELEMENTS // width
    return (blocks(rows, height), blocks(columns, width)), height, width


@triton.jit(do_not_specialize=["rows"])
def gate_kernel(
    x, gate, out, rows, columns, x_stride, gate_stride, alpha, limit,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    opening = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        values = values * opening * tl.sigmoid(opening)
    elif KIND == "sigmoid":
        values *= tl.sigmoid(opening)
    elif KIND == "gelu_tanh":  # tanh(z) is 2 * sigmoid(2 * z) - 1
        values *= opening * tl.sigmoid(1.59576912 * opening * (1 + 0.044715 * opening * opening))
    elif KIND == "clamped_silu":
        opening = tl.minimum(opening, limit)
        values = tl.minimum(tl.maximum(values, -limit), limit) + 1
        values *= opening * tl.sigmoid(alpha * opening)
    else:
        tl.static_assert(KIND == "soft_cap")
        values = 2 * limit * (tl.sigmoid(2 / limit * values) - 0.5)
    tl.store(out + row * columns + column, values, inside)


def gate(
    x: Tensor, opening: Tensor, kind: str, out: Tensor, alpha: float = 0, limit: float = 0
) -> None:
    grid, *tile = _tiling(*x.shape)
    gate_kernel[grid](
        x, opening, out, *x.shape, x.stride(0), opening.stride(0), float(alpha), float(limit), kind,
        *tile, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def embed_kernel(table, ids, out, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < columns)
    token = tl.load(ids + row, row < rows, 0).to(tl.int64)
    values = tl.load(table + token * columns + column, inside)
    tl.store(out + row * columns + column, values.to(tl.float32), inside)


def embed(table: Tensor, ids: Tensor, out: Tensor) -> None:
    grid, *tile = _tiling(*out.shape)
    embed_kernel[grid](table, ids, out, *out.shape, *tile, num_warps=8)


@triton.jit
def copy_blocks_kernel(source, destination, pairs, words, WORDS: tl.constexpr):
    pieces = (words + WORDS - 1) // WORDS
    pair = pairs + 2 * (tl.program_id(0) // pieces)
    origin, target = tl.load(pair).to(tl.int64), tl.load(pair + 1).to(tl.int64)
    word = tl.program_id(0) % pieces * WORDS + tl.arange(0, WORDS)
    values = tl.load(source + origin * words + word, (word < words) & (origin >= 0), 0)
    tl.store(destination + target * words + word, values, word < words)


def copy_blocks(source: Tensor, destination: Tensor, pairs: Tensor) -> None:
    words = source.shape[1]
    grid = (pairs.shape[0] * blocks(words, _COPY_WORDS),)
    copy_blocks_kernel[grid](source, destination, pairs, words, _COPY_WORDS, num_warps=8)
