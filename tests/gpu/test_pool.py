"""Pages and states share one allocation, and keep their content wherever they are moved."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from continuum import BackendError
from continuum.backends.local.kernels.reference import GpuReference
from continuum.backends.local.kernels.triton import TritonKernels
from continuum.backends.local.runners.gpu import pool as pool_module
from continuum.backends.local.runners.gpu.placement import Placement
from continuum.backends.local.runners.gpu.pool import DevicePool
from continuum.context import StateSpec
from continuum.tiers.host_pool import MovablePool, read_ahead

SPEC = StateSpec("model", "numerics", 2, 100, 3, 240)
SIZES = (SPEC.page_bytes, SPEC.checkpoint_bytes)


@given(st.integers(1, 5), st.integers(1, 20), st.integers(20, 90), st.integers(0, 999))
def test_whatever_fits_the_budget_gets_a_place_of_its_own(page_bytes, state_bytes, budget, seed):
    generator, sizes = random.Random(seed), (page_bytes, state_bytes)
    placement, content = Placement(budget, sizes), ({}, {})  # handles by slot
    for handle in range(0, 600, 3):
        is_state, count = generator.random() < 0.3, generator.randint(1, 3)
        live = [(kind, each) for kind in (0, 1) for each in content[kind].values()]
        generator.shuffle(live)
        while live and sum(sizes[kind] for kind, _ in live) + count * sizes[is_state] > budget:
            kind, victim = live.pop()
            del content[kind][placement.sides[kind].slots[victim]]
            placement.sides[kind].free(victim)
        handles = range(handle, handle + min(count, budget // sizes[is_state]))
        moves, fresh = placement.place(is_state, handles)

        assert len({slot for move in moves for slot in move}) == 2 * len(moves)
        for kind, arrivals in (
            (not is_state, {to: content[not is_state].pop(origin) for origin, to in moves}),
            (is_state, dict(zip(fresh, handles, strict=True))),
        ):
            assert not arrivals.keys() & content[kind].keys()
            content[kind].update(arrivals)
        for side, held in zip(placement.sides, content, strict=True):
            assert side.slots == {each: slot for slot, each in held.items()}
        assert sum((max(content[k], default=-1) + 1) * sizes[k] for k in (0, 1)) <= budget


@pytest.fixture(params=[TritonKernels, GpuReference])
def kernels(request, gpu):
    return request.param(gpu)


@pytest.mark.parametrize("starts_on_host", [False, True])
def test_blocks_keep_their_bytes_while_either_kind_takes_the_whole_budget(kernels, starts_on_host):
    generator, budget = random.Random(0), 40 << 10 if starts_on_host else 3000

    def make_pool(spec, max_bytes):
        return DevicePool(spec, max_bytes, kernels)

    pool, held = (MovablePool if starts_on_host else make_pool)(SPEC, budget), {}
    for step in range(90):
        if starts_on_host and step == 30:
            assert pool.move(make_pool) is pool.move(None)
        is_state = step // 15 % 2 == 1
        while sum(pool.block_bytes[kind] for kind, _ in [*held, (is_state, 0)]) > budget:
            pool.discard(*(victim := generator.choice(list(held))))
            del held[victim]
        peers = [handle for kind, handle in held if kind == is_state]
        handle = min(set(range(len(peers) + 1)) - set(peers))
        if peers and step % 3 == 0:
            pool.copy(is_state, peers[0], handle)
            held[is_state, handle] = held[is_state, peers[0]]
        else:
            held[is_state, handle] = generator.randbytes(SIZES[is_state])
            pool.write(is_state, handle, held[is_state, handle])
        if step % 8 == 0:
            assert {block: pool.read(*block) for block in held} == held
    pool.synchronize()


def test_a_new_page_holds_nothing_of_the_one_before_it(kernels):
    pool = DevicePool(SPEC, 256, kernels)
    pool.write(False, 0, b"s" * SIZES[0])
    pool.discard(False, 0)
    assert pool.read(False, 0) == bytes(SIZES[0])


def test_pages_are_read_many_to_a_copy_up_to_a_limit(kernels, monkeypatch):
    monkeypatch.setattr(pool_module, "READ_AHEAD_BYTES", 3 * 256)
    pool, pages = DevicePool(SPEC, 4096, kernels), [bytes([n]) * SIZES[0] for n in range(5)]
    for handle, page in enumerate(pages):
        pool.write(False, handle, page)
    assert read_ahead(pool, False, [4, 0, 2, 1]) == [pages[4], pages[0], pages[2]]


def test_a_pool_whose_move_broke_off_serves_nothing_more(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "copy_blocks", lambda *arguments: 1 / 0)
    pool = DevicePool(SPEC, 4096, kernels)
    with pytest.raises(ZeroDivisionError):
        pool.read(False, 0)
    for use in (pool.synchronize, lambda: pool.read(False, 0)):
        with pytest.raises(BackendError, match="lost in a move"):
            use()


def test_a_budget_beyond_the_gpu_is_a_clear_error(kernels, monkeypatch):
    def refuse(*shape, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    if kernels.gpu.device.type == "cpu":
        monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(BackendError, match=r"out of memory.*`memory` budget"):
        DevicePool(SPEC, 1 << 42, kernels)
