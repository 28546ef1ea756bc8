"""The integer products against their definition, and that against the dequantised weights."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from continuum.backends.local.kernels import _native, instruction_sets
from continuum.backends.local.kernels.cpu import CpuKernels
from continuum.backends.local.kernels.quantised import TUNED_TYPES, BlockType, Quantised

each_type = pytest.mark.parametrize("type", TUNED_TYPES, ids=lambda type: type.name)


def kernels(dot_product=None, threads=1):
    made = CpuKernels(instruction_sets()[0], dot_product)
    made.threads, made.empty = threads, lambda *shape: np.full(shape, np.nan, np.float32)
    return made


def any_bits(type, outputs, runs, rng, fill=None):
    """Every code and scale can occur, unlike in the work of a quantiser. Only steps are sane."""
    size = gguf.GGML_QUANT_SIZES[type][1]
    blocks = rng.choice(fill or 256, (outputs, runs, size)).astype(np.uint8)
    if type is BlockType.MXFP4:
        blocks[..., 0] = rng.integers(118, 124, (outputs, runs))
    else:
        count = 2 if type in (BlockType.Q4_K, BlockType.Q5_K) else 1
        steps = (rng.standard_normal((outputs, runs, count)) * 1e-3).astype(np.float16)
        first = 208 if type is BlockType.Q6_K else 0
        blocks[..., first : first + 2 * count] = steps.view(np.uint8)
    return Quantised(blocks.reshape(outputs, -1), type)


def rounded(x, type):
    runs = x.reshape(len(x), -1, gguf.GGML_QUANT_SIZES[type][0])
    largest = np.abs(runs).max(axis=2, keepdims=True)
    return (np.rint(runs * (127 / largest)) * (largest / 127)).reshape(x.shape).astype(np.float64)


def check_product(weight, x, threads, bias=None, residual=None):
    definition = kernels("portable")
    packed, plain = definition.matrix(weight), weight.float().numpy()
    expected = definition.linear(x, packed, bias, residual)
    exact = rounded(x, weight.type) @ plain.T + (0 if bias is None else bias + residual)
    np.testing.assert_allclose(
        expected, exact, rtol=1e-5, atol=1e-6 * (np.abs(x) @ np.abs(plain.T)).max()
    )
    for name in _native.dot_products():
        cpu = kernels(name, threads)
        assert np.array_equal(cpu.linear(x, packed, bias, residual), expected), name
        last = cpu.linear(x[-1:], packed, bias, None if bias is None else residual[-1:])
        assert np.array_equal(last, expected[-1:]), name


@each_type
@settings(max_examples=25)
@given(
    st.integers(1, 12) | st.integers(120, 140),
    st.integers(1, 140),
    st.integers(1, 19),
    st.integers(1, 3),
    st.integers(0, 999),
)
def test_every_product_gives_the_bits_of_the_definition(type, rows, outputs, runs, threads, seed):
    rng = np.random.default_rng(seed)
    weight = any_bits(type, outputs, 1 + runs % 3 if "_K" in type.name else runs, rng)
    shapes = (rows, weight.shape[1]), outputs, (rows, outputs)
    x, bias, residual = (rng.standard_normal(shape, np.float32) for shape in shapes)
    check_product(weight, x, threads, bias, residual)


@each_type
@pytest.mark.parametrize("fill", [[0x00], [0xFF], [0x80], [0x77], [0x7F, 0x80]])
def test_the_largest_codes_by_the_largest_inputs_do_not_overflow(type, fill):
    rng = np.random.default_rng(0)
    weight = any_bits(type, 16, 8, rng, fill)
    x = np.ones((12, weight.shape[1]), np.float32)
    x[1::3], x[2::3] = -1, rng.choice([-1, 1], x[2::3].shape)
    check_product(weight, x, 1)
    check_product(weight, x[:3], 1)


@each_type
def test_packing_loses_nothing_and_takes_no_more_room(type):
    weight, cpu = any_bits(type, 128, 3, np.random.default_rng(0)), kernels()
    packed = cpu.matrix(weight)
    assert packed.panels.nbytes == weight.blocks.nbytes
    assert np.array_equal(cpu.embed(packed, np.arange(128, dtype=np.int32)), weight.float())


@pytest.mark.parametrize("rows", [1, 20])
def test_zeros_stay_zeros_and_a_nan_is_not_hidden(rows):
    weight, cpu = any_bits(BlockType.Q4_K, 5, 2, np.random.default_rng(0)), kernels()
    x = np.zeros((rows, 512), np.float32)
    assert not cpu.linear(x, cpu.matrix(weight)).any()
    x[0, 300] = np.nan
    assert np.isnan(cpu.linear(x, cpu.matrix(weight))).sum(axis=1).tolist() == [5] + [0] * (
        rows - 1
    )


def test_parts_of_several_types_and_input_orders_make_one_matrix():
    rng, cpu = np.random.default_rng(0), kernels()
    parts = [any_bits(type, 7, 1, rng) for type in (BlockType.Q4_K, BlockType.Q4_K, BlockType.Q6_K)]
    parts += [torch.ones(3, 256) / 50, replace(parts[2], input_order=rng.permutation(256))]
    x, bias, residual = (rng.standard_normal(s, np.float32) for s in [(2, 256), 31, (2, 31)])
    x = rounded(x, BlockType.Q4_K).astype(np.float32)
    plain = torch.cat([part.float() for part in parts]).numpy()
    out = cpu.linear(x, cpu.matrix(*parts), bias, residual)
    np.testing.assert_allclose(out, x @ plain.T + bias + residual, rtol=1e-4, atol=1e-3)


def test_a_row_that_is_not_whole_runs_is_refused():
    cpu = kernels()
    packed = cpu.matrix(any_bits(BlockType.Q4_K, 4, 1, np.random.default_rng(0)))
    with pytest.raises(ValueError, match="bad weight type or shape"):
        cpu.linear(np.ones((1, 288), np.float32), packed._replace(inputs=288))
    with pytest.raises(ValueError, match="do not have the size"):
        cpu.linear(np.ones((1, 256), np.float32), packed._replace(dtype=packed.dtype + 1))
