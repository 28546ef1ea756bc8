"""The Triton kernels against the reference, at ragged shapes, on memory full of NaN."""

import numpy as np
import pytest
import torch

from continuum.backends.local.kernels.interface import (
    AttentionShape,
    ClampedSilu,
    GdnShape,
    Positions,
)
from continuum.backends.local.kernels.reference import ReferenceKernels
from continuum.backends.local.kernels.triton import TritonKernels
from continuum.backends.local.kernels.triton.check import ROUNDED, UNROUNDED, relative_error
from continuum.backends.local.kernels.triton.matmul import TILES, choose_tile
from continuum.backends.local.kernels.triton.tables import NOWHERE, Recurrences

REFERENCE = ReferenceKernels()


@pytest.fixture(params=["host", "gpu"])
def kernels(request):
    gpu = request.getfixturevalue(request.param)
    with gpu.working():
        yield (
            TritonKernels.for_interpreter(gpu) if request.param == "host" else TritonKernels(gpu)
        )


@pytest.fixture
def new(kernels):
    """Random values that the GPU's dtype holds exactly."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(kernels.gpu.dtype).float()


def there(kernels, *tensors):
    return [tensor.to(kernels.gpu.device, copy=True) for tensor in tensors]


def amid_nan(kernels, *tensors):
    """As columns of a wider array, like the parts of a fused projection."""
    wide = there(kernels, *(torch.nn.functional.pad(t, (3, 2), value=torch.nan) for t in tensors))
    return [array[:, 3:-2] for array in wide]


def assert_close(ours, expected):
    assert ours.shape == expected.shape
    limit = ROUNDED if ours.dtype == torch.bfloat16 else UNROUNDED
    assert relative_error(ours, expected) < limit


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 3), (17, 256, 33), (131, 75, 261)])
def test_linear_matches(kernels, new, rows, inputs, outputs):
    x, weight, bias = new(rows, inputs), new(outputs, inputs), new(outputs)
    residual, matrix = new(rows, outputs), kernels.matrix(weight)
    ours, our_residual = amid_nan(kernels, x, residual)
    assert_close(kernels.linear(ours, matrix), REFERENCE.linear(x, weight))
    assert_close(
        kernels.linear(ours, matrix, *there(kernels, bias), our_residual),
        REFERENCE.linear(x, weight, bias, residual),
    )
    ids = np.int32([outputs - 1, 0, 1])
    assert torch.equal(kernels.embed(matrix, ids).cpu(), weight[ids])


def test_a_row_of_a_product_has_the_same_bits_in_any_tile_and_batch(gpu):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 300, generator=generator) for rows in (37, 45))
    with gpu.working():
        kernels = TritonKernels(gpu)
        [x], matrix = there(kernels, x), kernels.matrix(weight)
        alone = kernels.linear(x[35:36], matrix)
        assert_close(alone, x[35:36].bfloat16().float() @ matrix.float().T)
        for tile in TILES:
            assert torch.equal(TritonKernels(gpu, [tile]).linear(x, matrix)[35:36], alone)


@pytest.mark.parametrize("outputs", [1024, 4096, 6144, 24576, 151936])
@pytest.mark.parametrize("rows", [1, 16, 17, 48, 256, 2048])
def test_the_chosen_tile_occupies_a_large_gpu_and_is_half_filled_at_least(rows, outputs):
    tile = choose_tile(TILES, rows, outputs, processors=132)
    assert tile.programs(rows, outputs) >= min(119, TILES[-1].programs(rows, outputs))
    assert tile.rows == 16 or tile.rows < 2 * rows


@pytest.mark.parametrize(("rows", "size", "runs"), [(1, 1, 1), (37, 24, 3), (3, 2100, 1)])
def test_norms_and_gates_match(kernels, new, rows, size, runs):
    x, gate, weight = new(rows, size * runs), new(rows, size * runs) * 4, new(size)
    ours, our_gate = amid_nan(kernels, x, gate)
    normed = kernels.rms_norm(ours, *there(kernels, weight), 1e-5)
    assert_close(normed, REFERENCE.rms_norm(x, weight, 1e-5))
    assert torch.equal(kernels.rms_norm(ours[-1:], *there(kernels, weight), 1e-5), normed[-1:])
    for activation in ("silu", "sigmoid", "gelu_tanh", ClampedSilu(1.702, 1.5)):
        assert_close(kernels.gate(ours, our_gate, activation), REFERENCE.gate(x, gate, activation))
    assert_close(kernels.soft_cap(our_gate, 3), REFERENCE.soft_cap(gate, 3))


def by_token(cache, shape, is_reference):
    """[page][KV head][keys, values][token][head_size], with zeros for what is not written."""
    size, heads = shape.head_size, cache.unflatten(1, (shape.kv_heads, -1)).nan_to_num()
    if not is_reference:
        return heads.unflatten(2, (2, 16, size))
    keys = heads[..., : 16 * size].unflatten(2, (size, 16)).transpose(2, 3)
    return torch.stack([keys, heads[..., 16 * size :].unflatten(2, (16, -1))[..., :size]], 2)


@pytest.mark.parametrize(
    ("shape", "rotated", "steps"),
    [
        (AttentionShape(6, 2, 20), 3, [(1, 23), (44, 1), (1, 1)]),
        (AttentionShape(1, 1, 7), 3, [(255, 250), (2, 67), (1, 1)]),
        (AttentionShape(2, 1, 160), 80, [(17, 33), (1, 1)]),
    ],
)
def test_attention_matches_and_writes_the_same_pages(kernels, new, shape, rotated, steps):
    table = np.random.default_rng(0).permutation(41).astype(np.int32)
    theirs = torch.full((41, shape.page_floats), torch.nan)
    cache = kernels.empty(41, kernels.page_elements(shape), kernels.page_dtype)
    starts = np.zeros(2, int)
    for first, second in steps:  # two sequences at once
        spans = np.int32([[0, first, starts[0], 0], [first, second, starts[1], 20]])
        q, k, v = (new(first + second, n * shape.head_size) for n in (*shape[:2], shape.kv_heads))
        angles = new(first + second, rotated)
        positions = Positions(spans, table, angles.cos(), angles.sin())
        moved = Positions(spans, table, *there(kernels, positions.cos, positions.sin))
        assert_close(
            kernels.attention(*amid_nan(kernels, q, k, v), cache, moved, shape),
            REFERENCE.attention(q, k, v, theirs, positions, shape),
        )
        starts += (first, second)
    assert_close(by_token(cache, shape, False).ravel(), by_token(theirs, shape, True).ravel())
    assert int((~cache.isnan()).sum()) == starts.sum() * 2 * shape.kv_heads * shape.head_size


@pytest.mark.parametrize("window", [5, 100])
def test_a_sliding_window_sinks_and_shared_pages_match(kernels, new, window):
    shape, table = AttentionShape(2, 1, 16, window=window, scale=0.2), np.arange(20, dtype=np.int32)
    theirs, sinks = torch.full((20, shape.page_floats), torch.nan), 3 * new(2)
    cache = kernels.empty(20, kernels.page_elements(shape), kernels.page_dtype)
    for start, rows in [(0, 250), (250, 20), (270, 1)]:
        spans, angles = np.int32([[0, rows, start, 0]]), new(rows, 8)
        q, k, v, cos, sin = new(rows, 32), new(rows, 16), new(rows, 16), angles.cos(), angles.sin()
        at, moved = (Positions(spans, table, *x) for x in [(cos, sin), there(kernels, cos, sin)])
        arguments = (cache, moved, shape, *there(kernels, sinks))
        ours = kernels.attention(*amid_nan(kernels, q, k, v), *arguments)
        assert_close(ours, REFERENCE.attention(q, k, v, theirs, at, shape, sinks))
    assert torch.equal(kernels.attention(*amid_nan(kernels, q), None, None, *arguments), ours)


@pytest.mark.parametrize("window", [0, 300])
def test_attention_has_the_same_bits_in_prefill_and_decode_over_many_windows(gpu, window):
    shape, rows = AttentionShape(1, 1, 16, window=window), 1290
    generator, table = torch.Generator().manual_seed(0), np.arange(81, dtype=np.int32)
    with gpu.working():
        kernels = TritonKernels(gpu)
        q, k, v, cos, sin = there(kernels, *torch.randn(5, rows, 16, generator=generator))
        cache = torch.randn(81, 512, generator=generator).to(gpu.device, gpu.dtype)

        def attend(start, end):
            at, spans = slice(start, end), np.int32([[0, end - start, start, 0]])
            positions = Positions(spans, table, cos[at, :4], sin[at, :4])
            sinks = q[0, :1] if window else None
            return kernels.attention(q[at], k[at], v[at], cache, positions, shape, sinks)

        whole = attend(1150, rows)  # too many rows to be split
        for start, end in [(1150, 1151), (1270, 1285), (1289, 1290)]:
            assert torch.equal(attend(start, end), whole[start - 1150 : end - 1150])


@pytest.mark.parametrize(
    ("rows", "channels", "taps"), [(1, 5, 4), (2, 70, 5), (67, 33, 4), (3, 9, 1)]
)
def test_the_convolution_matches_in_output_and_state(kernels, new, rows, channels, taps):
    x, weight, state = new(rows, channels), new(taps, channels), new(taps - 1, channels)
    our_weight, our_state = there(kernels, weight, state)
    ours = kernels.causal_conv(*amid_nan(kernels, x), our_weight, our_state)
    assert_close(ours, REFERENCE.causal_conv(x, weight, state))
    assert torch.equal(our_state.cpu(), state)


@pytest.mark.parametrize(
    ("rows", "shape"), [(1, GdnShape(2, 4, 20, 5, 4)), (7, GdnShape(1, 2, 9, 36, 4))]
)
def test_gdn_matches_in_output_and_final_state(kernels, new, rows, shape):
    heads = shape.value_heads
    inputs = new(rows, shape.channels), new(rows, heads) * 20, new(rows, heads)
    constants, state = (new(heads) - 2, new(heads)), new(heads, shape.recurrent_floats // heads)
    *our_constants, our_state = there(kernels, *constants, state)
    out, expected = (
        kernels.empty(rows, heads * shape.value_size),
        new(rows, heads * shape.value_size),
    )
    kernels.gdn(*amid_nan(kernels, *inputs), *our_constants, our_state, shape, out)
    REFERENCE.gdn(*inputs, *constants, state, shape, expected)
    assert_close(out, expected)
    assert_close(our_state, state)


def test_all_sequences_at_once_give_the_bits_and_checkpoints_of_each_by_itself(kernels, new):
    shape = GdnShape(1, 2, 16, 32, 4)
    x, a, b, states = there(
        kernels, *(new(9, n) for n in (shape.channels, 2, 2, shape.state_floats))
    )
    taps, *decay = there(kernels, new(4, shape.channels), new(2) - 2, new(2))
    expected, rows_alone = states.clone(), []
    for rows, state, save_to in [(slice(2), 4, 0), (slice(2, 6), 4, 7), (slice(6, 7), 2, None)]:
        memory, last = expected[state].tensor_split([shape.recurrent_floats])
        convolved = kernels.causal_conv(x[rows], taps, last.view(3, -1))
        rows_alone.append(kernels.empty(len(convolved), 64))
        kernels.gdn(convolved, a[rows], b[rows], *decay, memory.view(2, -1), shape, rows_alone[-1])
        if save_to is not None:
            expected[save_to] = expected[state]

    sequences = np.int32([[0, 6, 4], [6, 1, 2], [0, 0, 1]])  # the last pads, as do two rows
    saves = np.int32([NOWHERE, 0, NOWHERE, NOWHERE, NOWHERE, 7, *[NOWHERE] * 3])
    runs = Recurrences(*map(kernels.gpu.upload, (sequences, saves)))
    out = kernels.recur(runs, x, a, b, taps, *decay, states, shape)
    assert torch.equal(out[:7], torch.cat(rows_alone)) and torch.equal(states, expected)


def test_blocks_are_gathered_scattered_and_cleared(kernels):
    source = torch.arange(3 * 4100, dtype=torch.int32).view(3, -1)
    ours, destination = there(kernels, source, torch.full((4, 4100), 7, dtype=torch.int32))
    kernels.copy_blocks(ours, destination, kernels.gpu.upload(np.int32([[2, 0], [-1, 1], [0, 3]])))
    expected = [source[2], 0 * source[0], 0 * source[0] + 7, source[0]]
    assert torch.equal(destination.cpu(), torch.stack(expected))
