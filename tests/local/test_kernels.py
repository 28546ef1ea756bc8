"""The C kernels against the reference, at ragged shapes, on memory full of NaN."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from continuum.backends.local.kernels import _native, instruction_sets
from continuum.backends.local.kernels.cpu import CpuKernels
from continuum.backends.local.kernels.interface import (
    AttentionShape,
    ClampedSilu,
    GdnShape,
    Positions,
)
from continuum.backends.local.kernels.reference import ReferenceKernels
from continuum.backends.local.kernels.reference_pages import Pages

REFERENCE = ReferenceKernels()
ACTIVATIONS = ["silu", "sigmoid", "gelu_tanh", ClampedSilu(1.702, 1.5)]
sizes, seeds = st.integers(1, 70), st.integers(0, 999)


class OnNan(CpuKernels):
    def empty(self, rows, columns):
        return np.full((rows, columns), np.nan, np.float32)


@st.composite
def kernels(draw):
    made = OnNan(draw(st.sampled_from(instruction_sets())))
    made.threads = draw(st.integers(1, 3))
    return made


def randoms(seed):
    generator = np.random.default_rng(seed)
    return lambda *shape: generator.standard_normal(shape, np.float32)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=False)


def twins(*arrays):
    return [torch.tensor(array) for array in arrays]


@given(
    kernels(),
    sizes,
    sizes,
    st.integers(1, 200),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    seeds,
)
def test_linear_matches_and_a_row_does_not_depend_on_its_batch(
    cpu, rows, inputs, outputs, dtype, seed
):
    new = randoms(seed)
    weight = torch.tensor(new(outputs, inputs) * np.logspace(-7, 0, inputs)).to(
        getattr(torch, dtype)
    )
    x, bias, residual, packed = (
        new(rows, inputs),
        new(outputs),
        new(rows, outputs),
        cpu.matrix(weight),
    )
    out = cpu.linear(x, packed, bias, residual)
    assert_close(out, REFERENCE.linear(torch.tensor(x), weight.float(), *twins(bias, residual)))
    assert np.array_equal(out[-1:], cpu.linear(x[-1:], packed, bias, residual[-1:]))
    assert np.array_equal(cpu.linear(np.eye(inputs, dtype=np.float32), packed), weight.float().T)
    assert np.array_equal(cpu.embed(packed, np.arange(outputs, dtype=np.int32)), weight.float())


@given(kernels(), sizes, sizes, st.integers(1, 3), st.sampled_from(ACTIVATIONS), seeds)
def test_norms_and_gates_match(cpu, rows, size, groups, activation, seed):
    new = randoms(seed)
    x, weight, gate = new(rows, size * groups), new(size), new(rows, size * groups) * 40
    assert_close(cpu.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(*twins(x, weight), 1e-5))
    assert_close(cpu.gate(x, gate, activation), REFERENCE.gate(*twins(x, gate), activation))
    assert_close(cpu.soft_cap(gate, 30), REFERENCE.soft_cap(*twins(gate), 30))


@given(
    kernels(),
    st.integers(1, 3),
    st.integers(1, 7),
    sizes,
    st.lists(st.integers(1, 300), min_size=1, max_size=3),
    st.sampled_from(["f32", "f16", "q8_0"]),
    seeds,
)
def test_attention_matches_and_writes_the_same_pages(cpu, kv_heads, group, size, chunks, kv, seed):
    new, shape = randoms(seed), AttentionShape(kv_heads * group, kv_heads, size, kv)
    cache = np.full((60, shape.page_floats), np.nan, np.float32)
    [their_cache], table = (
        twins(cache),
        np.random.default_rng(seed).permutation(60).astype(np.int32),
    )
    start = 0
    for rows in [*chunks, 1]:
        q, k, v = (new(rows, heads * size) for heads in (shape.heads, kv_heads, kv_heads))
        angles, spans = new(rows, size // 3), np.array([[0, rows, start, 0]], np.int32)
        ours = Positions(spans, table, np.cos(angles), np.sin(angles))
        theirs = Positions(spans, table, *twins(ours.cos, ours.sin))
        assert_close(
            cpu.attention(q, k, v, cache, ours, shape),
            REFERENCE.attention(*twins(q, k, v), their_cache, theirs, shape),
        )
        start += rows
    ours, theirs = (Pages(each, shape) for each in (torch.tensor(cache), their_cache))
    for own, expected in zip(ours.read(table), theirs.read(table), strict=True):
        assert torch.equal(own[:start], expected[:start])
    given = torch.tensor(v).unflatten(1, (kv_heads, size))
    error = {"f32": 0, "f16": 2**-11, "q8_0": 1 / 254 + 2**-11}[kv] * given.abs().max()
    assert (own[start - 1] - given).abs().max() <= error


@given(
    kernels(),
    st.integers(1, 7),
    st.sampled_from([1, 2, 16, 17, 128, 255, 256, 257, 300]),
    st.lists(st.integers(1, 599), max_size=4),
    st.sampled_from(["f32", "f16", "q8_0"]),
    st.booleans(),
    seeds,
)
def test_a_sliding_window_and_sinks_match_and_give_the_same_bits_for_any_split(
    cpu, group, window, cuts, kv, has_sinks, seed
):
    new, shape = randoms(seed), AttentionShape(2 * group, 2, 20, kv, window, scale=0.3)
    q, k, v, angles = new(600, 40 * group), new(600, 40), new(600, 40), new(600, 7)
    sinks, table = 3 * new(shape.heads) if has_sinks else None, np.arange(38, dtype=np.int32)

    def attend(kernels, cache, start, end, writes=True):
        given = [x[start:end] for x in (np.cos(angles), np.sin(angles), q, k, v)]
        cos, sin, *qkv = map(kernels.array, given)
        at = Positions(np.int32([[0, end - start, start, 0]]), table, cos, sin)
        arrays = qkv if writes else [qkv[0], None, None]
        own_sinks = kernels.array(sinks) if has_sinks else None
        return kernels.attention(*arrays, kernels.array(cache), at, shape, own_sinks)

    whole = attend(cpu, cpu.empty(38, shape.page_floats), 0, 600)
    assert_close(whole, attend(REFERENCE, cpu.empty(38, shape.page_floats), 0, 600))
    cache, ends = cpu.empty(38, shape.page_floats), sorted({0, *cuts, 599, 600})
    pieces = [attend(cpu, cache, *each) for each in pairwise(ends)]
    assert np.concatenate(pieces).tobytes() == whole.tobytes()
    assert attend(cpu, cache, 500, 600, writes=False).tobytes() == whole[500:].tobytes()
    cache[: (600 - window) // 16] = np.nan  # out of reach, and so never read
    assert attend(cpu, cache, 599, 600).tobytes() == whole[599:].tobytes()


@given(kernels(), sizes, st.integers(1, 600), st.integers(1, 5), seeds)
def test_the_convolution_matches_in_output_and_state(cpu, rows, channels, taps, seed):
    new = randoms(seed)
    arrays = new(rows, channels), new(taps, channels), new(taps - 1, channels)
    theirs = twins(*arrays)
    assert_close(cpu.causal_conv(*arrays), REFERENCE.causal_conv(*theirs))
    assert np.array_equal(arrays[2], theirs[2])


@given(kernels(), st.integers(1, 20), st.integers(1, 2), st.integers(1, 3), sizes, sizes, seeds)
def test_gdn_matches_in_output_and_final_state(
    cpu, rows, key_heads, group, key_size, value_size, seed
):
    new, heads = randoms(seed), key_heads * group
    shape = GdnShape(key_heads, heads, key_size, value_size, 4)
    state = new(heads, shape.recurrent_floats // heads // key_size // 32, key_size, 32)
    state[:, -1, :, (value_size - 1) % 32 + 1 :] = 0  # the padding
    arrays = [
        new(rows, shape.channels),
        new(rows, heads),
        new(rows, heads),
        new(heads) - 2,
        new(heads),
        state.reshape(heads, -1),
    ]
    theirs, out = twins(*arrays), cpu.empty(rows, heads * value_size)
    cpu.gdn(*arrays, shape, out)
    REFERENCE.gdn(*theirs, shape, expected := torch.empty(out.shape))
    assert_close(out, expected)
    assert_close(arrays[-1], theirs[-1])


def attend(spans=(0, 2, 0, 0), table=(0,), cache_floats=512, rotated=8, size=16, kv=0, more=()):
    x, angles = np.zeros((2, 16), np.float32), np.zeros((2, rotated), np.float32)
    cache, spans, table = np.zeros((1, cache_floats), np.float32), np.int32(spans), np.int32(table)
    _native.attention(0, 1, x, x, x, angles, angles, cache, spans, table, size, kv, x.copy(), *more)


CPU = CpuKernels(instruction_sets()[0])
ONES, PACKED = np.ones((2, 8), np.float32), CPU.matrix(torch.ones(4, 8))


@pytest.mark.parametrize(
    "call",
    [
        lambda: attend(table=[1]),
        lambda: attend(table=[-1]),
        lambda: attend(spans=(0, 2, 15, 0)),
        lambda: attend(spans=(0, 3, 0, 0)),
        lambda: attend(spans=(0, 2, 2**31 - 1, 0)),
        lambda: attend(cache_floats=511),
        lambda: attend(rotated=9),
        lambda: attend(size=0),
        lambda: attend(kv=2),
        lambda: attend(more=(-1,)),
        lambda: attend(more=(0, 0, ONES[0])),
        lambda: _native.gate(0, 1, ONES, ONES, 5, ONES.copy()),
        lambda: attend(kv=1, cache_floats=256),
        lambda: CPU.embed(PACKED, np.int32([4])),
        lambda: CPU.linear(ONES[:, :7], PACKED),
        lambda: CPU.linear(ONES.astype(np.float64), PACKED),
        lambda: CPU.linear(ONES[:, ::-1], PACKED),
        lambda: CPU.linear(ONES, PACKED._replace(outputs=400)),
        lambda: CPU.linear(ONES, PACKED, bias=ONES[0]),
        lambda: CPU.rms_norm(ONES, ONES[0, :3], 1e-5),
        lambda: CPU.gate(ONES, ONES[:1], "silu"),
        lambda: CPU.causal_conv(ONES, ONES, ONES),
        lambda: CPU.gdn(*[ONES] * 6, GdnShape(1, 2, 2, 2, 4), ONES),
        lambda: _native.gate(9, 1, ONES, ONES, False, ONES.copy()),
        lambda: _native.gate(0, 0, ONES, ONES, False, ONES.copy()),
    ],
)
def test_a_bad_shape_or_index_is_refused_before_any_kernel_runs(call):
    attend()
    with pytest.raises(ValueError, match=r"\w"):
        call()
