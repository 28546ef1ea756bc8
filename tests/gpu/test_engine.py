"""Whole models on the Triton kernels: close to `transformers`, and warm equal to cold."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from continuum import BackendError, ContinuumWarning, KVCacheIndex, Session
from continuum.backends import LocalBackend
from continuum.backends.local.engine.loop import Engine
from continuum.backends.local.kernels.gpu import GpuArrays
from continuum.backends.local.kernels.triton import TritonKernels
from continuum.backends.local.runners.gpu import passes, placement
from continuum.backends.local.runners.gpu.runner import DeviceRunner
from tests.gpu.support import assert_as_close_as_bf16_allows
from tests.local.test_accuracy import TOLERANCE, as_array, expected_logprobs
from tests.local.test_images import ask, square
from tests.support.sessions import EXACT, local_session, registry, same_bits, tokens

SHORT = {**EXACT, "max_tokens": 2}


class OnGpu:
    """A backend on the GPU, and sessions of it."""

    def __init__(self, **settings):
        self.backend = LocalBackend("cuda", **{"kernels": "triton", "draft": None, **settings})
        self.backends = registry(hf=self.backend)

    def session(self, memory="8MB"):
        return Session("test", self.backends, external_cache=KVCacheIndex(memory=memory))

    def cold(self, prompt, model, **options):
        """With no graph and no padding either."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(passes, "MAX_GRAPH_ROWS", 0)
            return self.session().generate(prompt, model=model, cache="off", **options)

    def counts(self, session):
        return self.backend.device.passes[session.cache().coordinators()[0].pool].counts


@pytest.fixture
def on_gpu(gpu):
    return OnGpu()


@pytest.mark.parametrize("family", [pytest.param("qwen2", marks=pytest.mark.soak), "qwen3_5"])
def test_the_interpreter_matches_transformers_in_prefill_and_decode(host, seeded, family):
    model, session = seeded(family), local_session("8MB", device="cpu", kernels="triton")
    prompt, lengths = tokens(19), [1, 14]
    rows = [
        as_array(session.generate(prompt[:n], model=model, **{**EXACT, "max_tokens": 1}))[0]
        for n in lengths
    ]
    reply = session.generate(prompt, model=model, **SHORT)
    assert reply.step.prefix_hit_len == 14
    expected = expected_logprobs(model, prompt + reply.tokens[:-1])[[0, 13, 18, 19]]
    assert np.abs(np.concatenate([rows, as_array(reply)]) - expected).max() < TOLERANCE


def test_the_interpreter_gives_warm_the_bits_of_cold(host, small_hybrid):
    session = local_session("8MB", device="cpu", kernels="triton").using(model=small_hybrid)
    session.generate(tokens(9), max_tokens=1)
    warm, cold = (session.generate(tokens(12), cache=how, **SHORT) for how in ("use", "off"))
    assert same_bits(warm, cold) and (warm.step.prefix_hit_len, cold.step.prefix_hit_len) == (9, 0)


def test_drafts_change_no_bit(gpu, small_dense):
    plain, drafting = (OnGpu(draft=draft).session() for draft in (None, "auto"))
    options = {**EXACT, "model": small_dense, "max_tokens": 8}
    expected = plain.generate(tokens(9), **options)
    reply = [drafting.generate(tokens(9), **options) for _ in range(2)][-1]
    assert same_bits(reply, expected) and reply.step.accepted_tokens > 0


def test_experts_and_images_run_as_on_the_host(host, seeded):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = seeded("qwen3_5_moe", images=True, linear_value_head_dim=8, **layers)
    options = {"model": model, **SHORT, "logprobs": 264}
    ours, theirs = (
        local_session("8MB", device="cpu", kernels=kernels).chat(ask(square("red")), **options)
        for kernels in ("triton", "cpu")
    )
    assert np.abs(as_array(ours) - as_array(theirs)).max() < TOLERANCE


@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_bf16_stays_close_to_transformers(gpu, small, kernels):
    session, prompt = OnGpu(kernels=kernels).session(), tokens(20)
    session.generate(prompt[:17], model=small, max_tokens=1)
    reply = session.generate(prompt, model=small, **SHORT)
    assert reply.step.prefix_hit_len == 17
    assert_as_close_as_bf16_allows(small, prompt, reply)


def test_any_split_gives_the_same_bits(on_gpu, small):
    prompt = tokens(18)
    cold = on_gpu.cold(prompt, small, **SHORT)
    for split in (1, 16, 17):
        session = on_gpu.session()
        session.generate(prompt[:split], model=small, max_tokens=1)
        warm = session.generate(prompt, model=small, **SHORT)
        assert same_bits(warm, cold) and warm.step.prefix_hit_len == split


def test_decoding_into_a_new_window_gives_the_bits_of_a_prefill(on_gpu, small_dense):
    model, session, prompt = small_dense, on_gpu.session(), tokens(254)
    reply = session.generate(prompt, model=model, **EXACT)
    longer = prompt + reply.tokens[:-1]
    cold = OnGpu(step_tokens=96).cold(longer, model, **{**EXACT, "max_tokens": 1})
    assert cold.logprobs[0] == reply.logprobs[-1] and cold.step.compute_steps == 3


@pytest.mark.soak
def test_graphs_outlive_the_engine_and_serve_other_tokens_pages_and_states(on_gpu, small_hybrid):
    session, prompts = on_gpu.session(), [tokens(size, seed=size) for size in (5, 7, 6)]
    replies = [session.generate(prompt, model=small_hybrid, **SHORT) for prompt in prompts]
    assert on_gpu.counts(session) == {"launched": 2, "captured": 2, "replayed": 4}
    assert same_bits(replies[-1], on_gpu.cold(prompts[-1], small_hybrid, **SHORT))


def test_the_least_recently_used_graph_makes_way(on_gpu, small_dense, monkeypatch):
    monkeypatch.setattr(passes, "MAX_GRAPHS", 2)
    session = on_gpu.session().using(model=small_dense, cache="off", max_tokens=1)
    for size in (1, 2, 1, 4, 1, 2):
        session.generate(tokens(size))
    assert on_gpu.counts(session) == {"launched": 4, "captured": 1, "replayed": 2}


def test_a_failed_capture_costs_only_speed(gpu, on_gpu, small_hybrid, monkeypatch):
    def refuse(work, beside):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(gpu, "capture", refuse)
    options = {**EXACT, "max_tokens": 4}
    with pytest.warns(ContinuumWarning, match="no CUDA graph") as heard:
        reply = on_gpu.session().generate(tokens(3), model=small_hybrid, **options)
    assert len(heard) == 1 and same_bits(reply, on_gpu.cold(tokens(3), small_hybrid, **options))


def test_three_at_once_give_the_bits_of_each_alone(on_gpu, small_hybrid, monkeypatch):
    session, prompts = on_gpu.session(), [tokens(3 + 5 * n, seed=n + 1) for n in range(3)]
    model, run, widths = small_hybrid, DeviceRunner.run, []

    def run_when_all_have_come(runner, chunks, threads):
        all_have_come.wait(60)
        widths.append(len(chunks))
        return run(runner, chunks, threads)

    post, posted, all_have_come = Engine.post, [], threading.Event()

    def count(engine, item):
        post(engine, item)
        posted.append(item)
        if len(posted) == 3:
            all_have_come.set()

    monkeypatch.setattr(DeviceRunner, "run", run_when_all_have_come)
    monkeypatch.setattr(Engine, "post", count)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda p: session.generate(p, model=model, **SHORT), prompts))
    assert 3 in widths  # which is padded to four
    for reply, prompt in zip(replies, prompts, strict=True):
        assert same_bits(reply, on_gpu.cold(prompt, model, **SHORT))


def test_state_that_was_moved_to_make_room_is_still_exact(on_gpu, small_hybrid, monkeypatch):
    moves, fill_hole = [], placement.Side.fill_hole
    monkeypatch.setattr(
        placement.Side, "fill_hole", lambda side: moves.append(1) or fill_hole(side)
    )
    session = on_gpu.session(memory=27 << 10).using(model=small_hybrid)  # 6 states and 3 pages
    for seed in (1, 2):
        session.using(namespace="gone").generate(tokens(2, seed), max_tokens=1)
    session.generate(tokens(5), max_tokens=1)
    session.forget(namespace="gone")
    warm = session.generate(tokens(49), **SHORT)
    assert moves and warm.step.prefix_hit_len == 5
    assert same_bits(warm, on_gpu.cold(tokens(49), small_hybrid, **SHORT))
    session.cache().audit()


@pytest.mark.soak
def test_state_returns_to_the_gpu_from_a_store_and_from_a_snapshot(on_gpu, small, tmp_path):
    prompt, settings = tokens(19), {"backends": on_gpu.backends, "memory": "8MB"}
    with Session.open(tmp_path / "a.db", **settings) as first:
        first.generate(prompt[:17], model=small, max_tokens=1)
        assert first.save_cache_metadata(tmp_path / "saved.db")
    loaded, cold = on_gpu.session(), on_gpu.cold(prompt, small, **SHORT)
    assert loaded.load_cache_metadata(tmp_path / "saved.db")
    with Session.open(tmp_path / "a.db", **settings) as restarted:
        for session in (restarted, loaded):
            warm = session.generate(prompt, model=small, **SHORT)
            assert same_bits(warm, cold) and warm.step.prefix_hit_len == 17
    with Session.open(tmp_path / "a.db", backends=registry(hf=LocalBackend("cpu"))) as on_host:
        assert on_host.generate(prompt, model=small, max_tokens=1).step.matched_len == 0


def test_a_dropped_cache_gives_its_memory_back(on_gpu, small_dense):
    session = on_gpu.session()
    session.generate(tokens(3), model=small_dense, **SHORT)
    pages = weakref.ref(session.cache().coordinators()[0].pool.slab.by_layer(False))
    wait_for_engines()
    del session
    gc.collect()
    assert pages() is None and not on_gpu.backend.device.passes


def wait_for_engines():
    for thread in threading.enumerate():
        if thread.name == "continuum-engine":
            thread.join(10)


@pytest.mark.parametrize(("owner", "name"), [(GpuArrays, "matrix"), (TritonKernels, "linear")])
def test_running_out_of_memory_is_a_clear_error_that_leaks_nothing(
    gpu, on_gpu, small_hybrid, owner, name
):
    session, made, real = on_gpu.session(), [], getattr(owner, name)
    on_gpu.backend.device.load_kernels()

    def scarce(*arguments):
        with gpu.working():
            if len(made) == 4:  # in a pass, after the recurrent state has changed
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
            made.append(weakref.ref(tensor := real(*arguments)))
            return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, scarce)
        with pytest.raises(BackendError, match=r"out of memory.*`memory`.*2 GiB") as kept:
            session.generate(tokens(5), model=small_hybrid, **SHORT)
    wait_for_engines()
    gc.collect()
    assert kept.value and [tensor() for tensor in made] == [None] * 4
    assert session.cache().budget.used_bytes == 0
    reply = session.generate(tokens(5), model=small_hybrid, **SHORT)
    assert same_bits(reply, on_gpu.cold(tokens(5), small_hybrid, **SHORT))
