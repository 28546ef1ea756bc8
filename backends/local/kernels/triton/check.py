"""The self-check at first use: each kernel against the reference, and against itself when cut.

What only makes the kernels faster is given up if it changes their bits. Any other fault is raised.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from continuum.backends.local.kernels.gpu import Gpu
from continuum.backends.local.kernels.interface import AttentionShape, GdnShape, Positions
from continuum.backends.local.kernels.reference import ReferenceKernels
from continuum.backends.local.kernels.triton import IS_INTERPRETED, TritonKernels
from continuum.backends.local.kernels.triton.matmul import TILES, Tile
from continuum.backends.local.kernels.triton.tables import WINDOW_TOKENS
from continuum.context.spec import pages_for

ROUNDED = 1e-2
"""The relative error allowed where values pass through bf16, which rounds by up to 2 ** -8."""
UNROUNDED = 1e-4
_REFERENCE = ReferenceKernels()


class KernelFault(Exception):
    pass


def relative_error(ours: Tensor, expected: Tensor) -> float:
    """Of the worst row."""
    difference = ours.to(expected.device, expected.dtype) - expected
    return float((difference.norm(dim=-1) / expected.norm(dim=-1)).max())


def self_check(gpu: Gpu) -> TritonKernels:
    if IS_INTERPRETED and gpu.device.type != "cpu":
        raise KernelFault("TRITON_INTERPRET is set, and the interpreter has no bf16")
    check = Check(gpu)
    kernels = TritonKernels(gpu, check.tiles())
    check.pointwise(kernels)
    check.recurrence(kernels)
    kernels.splits_attention = check.attention(kernels)
    return kernels


def _expect_close(what: str, ours: Tensor, expected: Tensor, limit: float) -> None:
    if not (error := relative_error(ours, expected)) <= limit:
        raise KernelFault(f"{what} is off by {error:.2g} of the reference, over {limit:g}")


def _expect_equal(what: str, ours: Tensor, expected: Tensor) -> None:
    if not torch.equal(ours, expected):
        raise KernelFault(f"{what} changes the bits")


class Check:
    """The reference runs on the host, in fp32."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._generator = gpu, torch.Generator().manual_seed(0)

    def _random(self, *shape: int) -> Tensor:
        """Values that the GPU's dtype holds exactly."""
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self._gpu.dtype).float()

    def _there(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self._gpu.device, copy=True) for tensor in tensors]

    def tiles(self) -> list[Tile]:
        """Those that fit this GPU, and give the bits of the first that does."""
        x, weight, residual = self._random(35, 512), self._random(80, 512), self._random(35, 80)
        expected = _REFERENCE.linear(x, weight, None, residual)
        x, weight, residual = self._there(x, weight.to(self._gpu.dtype), residual)
        results: dict[Tile, Tensor] = {}
        for tile in TILES:
            try:
                results[tile] = TritonKernels(self._gpu, [tile]).linear(x, weight, None, residual)
            except OutOfResources:
                continue
            _expect_close(f"the product in {tile}", results[tile], expected, UNROUNDED)
        if not results:
            raise KernelFault("no tile of the product fits this GPU")
        first = next(iter(results.values()))
        return [tile for tile, result in results.items() if torch.equal(result, first)]

    def pointwise(self, kernels: TritonKernels) -> None:
        x, gate, weight = self._random(5, 1024), self._random(5, 1024), self._random(128)
        expected = _REFERENCE.rms_norm(x, weight, 1e-6), _REFERENCE.gate(x, gate, "silu")
        x, gate, weight = self._there(x, gate, weight)
        normed = kernels.rms_norm(x, weight, 1e-6)
        _expect_close("the norm", normed, expected[0], ROUNDED)
        _expect_equal("a norm's batch", kernels.rms_norm(x[3:4], weight, 1e-6), normed[3:4])
        _expect_close("the gate", kernels.gate(x, gate, "silu"), expected[1], ROUNDED)
        rows = kernels.embed(x.to(self._gpu.dtype), np.array([4, 1], np.int32))
        _expect_equal("embedding", rows, x[[4, 1]])
        words, pairs = gate.view(torch.int32), np.array([[4, 0], [-1, 1]], np.int32)
        kernels.copy_blocks(x.view(torch.int32), words, self._gpu.upload(pairs))
        _expect_equal("copying blocks", gate[:2], torch.stack([x[4], 0 * x[0]]))

    def recurrence(self, kernels: TritonKernels) -> None:
        shape, rows = GdnShape(1, 2, 128, 16, 4), 5
        inputs = [self._random(rows, size) for size in (shape.channels, 2, 2)]
        constants = [self._random(4, shape.channels), self._random(2) - 2, self._random(2)]
        start = self._random(shape.state_floats)

        def run(on: ReferenceKernels | TritonKernels, *cuts: slice) -> tuple[Tensor, Tensor]:
            given = [*inputs, *constants, start.clone()]
            x, a, b, taps, a_log, dt_bias, state = self._there(*given) if on is kernels else given
            memory = state[: shape.recurrent_floats].view(2, -1)
            last = state[shape.recurrent_floats :].view(3, -1)
            out = on.empty(rows, 2 * shape.value_size)
            for cut in cuts:
                convolved = on.causal_conv(x[cut], taps, last)
                on.gdn(convolved, a[cut], b[cut], a_log, dt_bias, memory, shape, out[cut])
            return out, state

        whole, cut = run(kernels, slice(rows)), run(kernels, slice(1), slice(1, rows))
        for part, ours, again, expected in zip(
            ("output", "state"), whole, cut, run(_REFERENCE, slice(rows)), strict=True
        ):
            _expect_close(f"the recurrence's {part}", ours, expected, UNROUNDED)
            _expect_equal("cutting the recurrence", again, ours)

    def attention(self, kernels: TritonKernels) -> bool:
        """Says whether a program for each window gives the bits of one for all."""
        shape, rows = AttentionShape(2, 1, 128), WINDOW_TOKENS + 21
        table = np.arange(pages_for(rows), dtype=np.int32)[::-1].copy()
        q, k, v, angles = (self._random(rows, size) for size in (256, 128, 128, 64))
        given = [q, k, v, angles.cos(), angles.sin()]
        cache = q.new_full((len(table), shape.page_floats), torch.nan)

        def run(on: ReferenceKernels | TritonKernels, start: int) -> Tensor:
            q, k, v, cos, sin = (each[start:] for each in given)
            spans = np.array([[0, rows - start, start, 0]], np.int32)
            return on.attention(q, k, v, cache, Positions(spans, table, cos, sin), shape)

        expected = run(_REFERENCE, 0)
        *given, cache = self._there(
            *given, torch.full_like(cache, torch.nan, dtype=kernels.page_dtype)
        )
        whole, start = run(kernels, 0), WINDOW_TOKENS - 3
        _expect_close("attention", whole, expected, ROUNDED)
        unsplit = TritonKernels(self._gpu, splits_attention=False)
        _expect_equal("cutting a prompt", run(unsplit, start), whole[start:])
        return torch.equal(run(kernels, start), whole[start:])
