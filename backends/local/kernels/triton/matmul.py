# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The matrix product. An output is one chain of tensor-core steps along the inputs, never split.

Tiles differ only in which outputs a program computes, so a row's bits do not depend on its batch.
That rests on the GPU's instructions of all sizes rounding alike, which the self-check tests.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from continuum.backends.local.kernels.triton.sizes import blocks, power_of_two


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int

    def programs(self, rows: int, outputs: int) -> int:
        return blocks(rows, self.rows) * blocks(outputs, self.outputs)


TILES = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 32, 256, 4, 4),
    Tile(16, 16, 256, 2, 4),
)
"""Largest first. The narrow ones keep all processors reading weights while there are few rows."""


def choose_tile(tiles: Sequence[Tile], rows: int, outputs: int, processors: int) -> Tile:
    """The largest that the rows fill, and that leaves few processors idle."""
    filled = max(power_of_two(rows), tiles[-1].rows)
    for tile in tiles:
        if tile.rows <= filled and tile.programs(rows, outputs) >= 0.9 * processors:
            return tile
    return tiles[-1]


@triton.jit
def dot(left, right, total):
    """Only the interpreter multiplies fp32, and its `tl.dot` rounds by an output's place."""
    if left.dtype == tl.float32:
        total += tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x, weight, bias, residual, out, rows, outputs, inputs, x_stride, residual_stride,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, IS_EVEN: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their weights, which are thus read from memory once.
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    first_output = tl.program_id(1).to(tl.int64) * OUTPUTS
    row, output = tl.arange(0, ROWS)[None, :], tl.arange(0, OUTPUTS)[:, None]
    is_row = row < rows - tl.program_id(0) * ROWS
    is_output = output < outputs - tl.program_id(1) * OUTPUTS
    step = tl.arange(0, INPUTS)
    weights = weight + first_output * inputs + (output * inputs + step[None, :])
    xs = x + first_row * x_stride + (row * x_stride + step[:, None])
    # Transposed: tensor cores want many rows on their left, and take few columns on their right.
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for done in range(0, inputs, INPUTS):
        if IS_EVEN:
            left, right = tl.load(weights, is_output, 0.0), tl.load(xs, is_row, 0.0)
        else:
            left = tl.load(weights, is_output & (step[None, :] < inputs - done), 0.0)
            right = tl.load(xs, is_row & (step[:, None] < inputs - done), 0.0)
        total = dot(left, right, total)
        weights += INPUTS
        xs += INPUTS
    if bias is not None:
        total += tl.load(bias + first_output + output, is_output)
    if residual is not None:
        corner = residual + first_row * residual_stride + first_output
        total += tl.load(corner + (row * residual_stride + output), is_row & is_output)
    corner = out + first_row * outputs + first_output
    tl.store(corner + (row * outputs + output), total, is_row & is_output)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor, tile: Tile
) -> None:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    linear_kernel[blocks(rows, tile.rows), blocks(outputs, tile.outputs)](
        x, weight, bias, residual, out, rows, outputs, inputs,
        x.stride(0), 0 if residual is None else residual.stride(0),
        tile.rows, tile.outputs, tile.inputs, inputs % tile.inputs == 0,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
