# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The Gated DeltaNet's convolution and recurrence, for all sequences of a batch at once.

Prefill and decode run the same recurrence, token by token, so a state can be saved after any row,
and a run that starts from it has the bits of one that never stopped.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from continuum.backends.local.kernels.interface import STRIP, GdnShape
from continuum.backends.local.kernels.triton.sizes import blocks, power_of_two
from continuum.backends.local.kernels.triton.tables import Recurrences

_STRIP = tl.constexpr(STRIP)
_CONV_ROWS, _CONV_CHANNELS = 32, 64


@triton.jit
def _inputs(x, x_stride, state, token, rows, channel, channels, TAPS: tl.constexpr):
    """Those before the sequence's first row come from its state."""
    inside = (token < rows) & (channel < channels)
    old = tl.load(state + (token + TAPS - 1) * channels + channel, inside & (token < 0), 0.0)
    new = tl.load(x + token.to(tl.int64) * x_stride + channel, inside & (token >= 0), 0.0)
    return tl.where(token < 0, old, new.to(tl.float32))


@triton.jit
def conv_kernel(
    x, weight, states, sequences, saves, out, channels, x_stride, state_stride,
    TAPS: tl.constexpr, KEPT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    sequence = sequences + 3 * tl.program_id(1)
    first_row, rows = tl.load(sequence).to(tl.int64), tl.load(sequence + 1)
    if rows > 0:
        state = states + tl.load(sequence + 2).to(tl.int64) * state_stride
        channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
        own = x + first_row * x_stride
        for done in range(0, rows, ROWS):
            token = (done + tl.arange(0, ROWS))[:, None]
            inside = (token < rows) & (channel < channels)
            save = tl.load(saves + first_row + token, token < rows, -1).to(tl.int64)
            total = tl.zeros((ROWS, CHANNELS), tl.float32)
            for tap in tl.static_range(TAPS):
                earlier = token + tap - (TAPS - 1)
                values = _inputs(own, x_stride, state, earlier, rows, channel, channels, TAPS)
                gain = tl.load(weight + tap * channels + channel, channel < channels, 0.0)
                total = tl.fma(values, gain, total)
                if tap > 0:
                    saved = states + save * state_stride + (tap - 1) * channels + channel
                    tl.store(saved, values, inside & (save >= 0))
            at = (first_row + token) * channels + channel
            tl.store(out + at, total * tl.sigmoid(total), inside)
        kept = tl.arange(0, KEPT)[:, None]
        last = _inputs(
            own, x_stride, state, rows - (TAPS - 1) + kept, rows, channel, channels, TAPS
        )
        tl.debug_barrier()  # every thread has read the old state
        tl.store(state + kept * channels + channel, last, (kept < TAPS - 1) & (channel < channels))


def causal_conv(x: Tensor, weight: Tensor, states: Tensor, runs: Recurrences, out: Tensor) -> None:
    """`states` is [state][tap][channel], flat."""
    taps, channels = weight.shape
    conv_kernel[blocks(channels, _CONV_CHANNELS), runs.sequences.shape[0]](
        x, weight, states, *runs, out, channels, x.stride(0), states.stride(0),
        taps, power_of_two(taps - 1), _CONV_ROWS, _CONV_CHANNELS,
        num_warps=8,
    )  # fmt: skip


@triton.jit
def gdn_kernel(
    qkv, a, b, a_log, dt_bias, states, sequences, saves, out,
    qkv_stride, a_stride, b_stride, state_stride, out_stride, scale,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program keeps a few columns of one head's state in registers. Columns do not interact."""
    sequence = sequences + 3 * tl.program_id(2)
    first_row, rows = tl.load(sequence).to(tl.int64), tl.load(sequence + 1)
    if rows > 0:
        head, first = tl.program_id(1), tl.program_id(0) * COLUMNS
        key, offset = tl.arange(0, KEYS)[:, None], tl.arange(0, COLUMNS)[None, :]
        is_key, is_column = key < KEY_SIZE, first + offset < VALUE_SIZE
        strip = head * ((VALUE_SIZE + _STRIP - 1) // _STRIP) + first // _STRIP
        within = tl.program_id(0) % (_STRIP // COLUMNS) * COLUMNS
        cells = states + (strip * KEY_SIZE + key) * _STRIP + within + offset
        state = cells + tl.load(sequence + 2).to(tl.int64) * state_stride
        memory = tl.load(state, is_key & is_column, 0.0)

        queries = qkv + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + key
        column = head * VALUE_SIZE + first + offset
        values = qkv + 2 * KEY_HEADS * KEY_SIZE + column
        speed, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
        # Each token waits for the one before it, so its inputs are fetched ahead.
        for token in tl.range(0, rows, num_stages=4):
            row = first_row + token
            rate, beta = tl.load(a + row * a_stride + head), tl.load(b + row * b_stride + head)
            save = tl.load(saves + row)
            q = tl.load(queries + row * qkv_stride, is_key, 0.0)
            k = tl.load(queries + row * qkv_stride + KEY_HEADS * KEY_SIZE, is_key, 0.0)
            v = tl.load(values + row * qkv_stride, is_column, 0.0)
            q *= tl.rsqrt(tl.sum(q * q, 0, keep_dims=True) + 1e-6) * scale
            k *= tl.rsqrt(tl.sum(k * k, 0, keep_dims=True) + 1e-6)
            rate += bias
            softplus = tl.maximum(rate, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(rate)))
            memory *= tl.exp(speed * softplus)
            delta = (v - tl.sum(memory * k, 0, keep_dims=True)) * (1.0 / (1.0 + tl.exp(-beta)))
            memory = tl.fma(k, delta, memory)
            mixed = tl.sum(memory * q, 0, keep_dims=True)
            tl.store(out + row * out_stride + column, mixed, is_column)
            if save >= 0:
                tl.store(cells + save.to(tl.int64) * state_stride, memory, is_key & is_column)
        tl.store(state, memory, is_key & is_column)


def gdn(
    qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor,
    runs: Recurrences, shape: GdnShape, columns: int, out: Tensor,
) -> None:  # fmt: skip
    """`states` is [state][floats]. With one warp to a program, a sum needs no barrier."""
    gdn_kernel[blocks(shape.value_size, columns), shape.value_heads, runs.sequences.shape[0]](
        qkv, a, b, a_log, dt_bias, states, *runs, out,
        qkv.stride(0), a.stride(0), b.stride(0), states.stride(0), out.stride(0),
        shape.key_size**-0.5, *shape[:4], power_of_two(shape.key_size), columns,
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
