"""One group prefills and another decodes, and whatever goes wrong the decoder computes instead.

Here both have one rank, in this process, so that faults can be placed; test_groups has real jobs.
"""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from continuum import Cancelled, ContinuumWarning, InvalidRequest, KVCacheIndex, Session
from continuum.backends import ParallelBackend
from continuum.backends.parallel.group import Group
from continuum.backends.parallel.rpc import Connection, parse_address
from continuum.concurrency import Cancellation
from continuum.transfer import TransferError
from continuum.transfer.distributed import DistributedConnection
from tests.support.sessions import EXACT, cold, registry, same_bits, tokens, user

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def prefiller():
    with ParallelBackend() as backend:
        yield backend


@pytest.fixture
def server(prefiller, dense, hybrid):
    with prefiller.serve_prefill([dense.removeprefix("hf:"), hybrid.removeprefix("hf:")]) as server:
        yield server


@pytest.fixture
def skip_time(monkeypatch):
    skipped = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr("continuum.backends.parallel.handover.time", clock)
    return skipped.append


def decoder(address, memory="2GB", **settings):
    settings = {"min_prefill_tokens": 16, "prefill_timeout": 60, **settings}
    backend = ParallelBackend(prefill=address, **settings)
    return Session("test", registry(hf=backend), KVCacheIndex(memory=memory)), backend.stats


def test_only_the_blocks_that_are_lacking_move(server, prefiller, model):
    (session, stats), prompt = decoder(server.address), tokens(161)
    first = session.generate(prompt, model=model, **EXACT)
    assert (stats.tokens_received, stats.tokens_computed) == (160, 6)
    ten_pages = stats.bytes_received

    prompt += first.tokens + tokens(26, seed=1)  # the decoder has 166 tokens of it
    second = session.generate(prompt, model=model, **EXACT)
    assert same_bits(second, cold(prompt, model, **EXACT))
    assert (stats.tokens_received, stats.tokens_computed) == (160 + 26, 12)
    [cache] = session.cache().coordinators()
    assert ten_pages == 10 * cache.spec.page_bytes + cache.spec.checkpoint_bytes
    assert stats.bytes_received - ten_pages == ten_pages - 8 * cache.spec.page_bytes
    session.cache().audit()
    server._standalone.cache.audit()
    assert server._standalone.cache.budget.num_leased == 0


def test_what_the_other_group_computed_is_not_counted_as_saved(server, prefiller, model):
    messages = [{"role": "system", "content": "Be brief. " * 10}, *user("Who?")]
    first = decoder(server.address)[0].chat(messages, model=model, **EXACT)
    assert (first.step.tokens_saved, first.step.tier) == (0, "backend")
    assert first.usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert prefiller.stats.tokens_computed == first.step.total_tokens

    session, stats = decoder(server.address)
    with session.stream([messages[0], *user("Then why?")], model=model, **EXACT) as stream:
        claims = {delta.reuse for delta in stream}
    step = stream.reply.step
    assert claims == {(step.tier, step.tokens_saved)} and step.tokens_saved > 100
    assert prefiller.stats.tokens_computed - first.step.total_tokens == step.tokens_sent
    assert stats.tokens_received == step.total_tokens - 1


def test_short_cached_and_uncached_calls_stay_with_the_decoder(server, prefiller, dense):
    session, stats = decoder(server.address)
    session.generate(tokens(16), model=dense, **EXACT)
    session.generate(tokens(31), model=dense, **EXACT)
    session.generate(tokens(90, seed=1), model=dense, cache="off", **EXACT)
    assert (prefiller.stats.tokens_computed, stats.tokens_received) == (0, 0)


def test_state_of_other_kernels_is_never_published(server, model, tmp_path):
    backend = ParallelBackend(prefill=server.address, prefill_timeout=60, kernels="reference")
    with Session.open(tmp_path / "store.db", backends=registry(hf=backend)) as session:
        reply = session.generate(tokens(100), model=model, **EXACT)
        assert reply.tokens == cold(tokens(100), model, **EXACT).tokens
        assert backend.stats.tokens_received == 99
        assert session.cache_size() == session.layer_cache().size() == 0


def test_many_calls_at_once_in_little_memory(server, model):
    (session, stats), prompts = decoder(server.address, "600kB"), [tokens(70, s) for s in range(8)]
    options = {**EXACT, "max_tokens": 40}
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda p: session.generate(p, model=model, **options), prompts))
    assert all(
        same_bits(r, cold(p, model, **options)) for r, p in zip(replies, prompts, strict=True)
    )
    assert stats.tokens_received >= 69 and not stats.failed_handovers
    session.cache().audit()


def test_namespaces_are_apart_and_forgetting_reaches_the_other_group(server, prefiller, dense):
    session, _ = decoder(server.address)
    for namespace in "ab":
        session.using(namespace).generate(tokens(40), model=dense, **EXACT)
    assert prefiller.stats.tokens_computed == 80
    session.forget(namespace="a")
    [cache] = server._standalone.cache.coordinators()
    assert [namespace for namespace, _ in cache.prefixes()] == ["b"]


def test_another_model_is_refused_before_any_work(server, prefiller, seeded):
    (session, stats), other = decoder(server.address), seeded("llama", seed=1)
    with pytest.warns(ContinuumWarning, match="does not have this model") as warnings:
        replies = [session.generate(tokens(40, n), model=other, **EXACT) for n in range(2)]
    assert same_bits(replies[0], cold(tokens(40), other, **EXACT)) and len(warnings) == 1
    assert (prefiller.stats.tokens_computed, stats.bytes_received) == (0, 0)


@pytest.mark.parametrize(
    ("family", "fault"),
    [("llama", "damaged"), ("qwen3_5", "damaged"), ("qwen3_5", "hangs up"), ("llama", "stalls")],
)
def test_a_broken_transfer_spoils_nothing_and_the_next_works(
    server, seeded, family, fault, monkeypatch, caplog, skip_time
):
    model = seeded(family)
    session, stats = decoder(server.address, prefill_timeout=3 if fault == "stalls" else 60)
    session.generate(tokens(10), model=model, max_tokens=1)  # a page in part, and a checkpoint
    decoder(server.address)[0].generate(tokens(10, 1) * 2, model=model, max_tokens=1)  # warms it
    send, over = DistributedConnection.send, threading.Event()

    def faulty(self, data):
        if len(data) > 2000:  # state, not a header or a message
            if fault == "stalls":
                over.wait(60)
            if fault != "damaged":
                raise TransferError("gone")
            data = data.clone()
            data[::7] ^= 0xFF
        send(self, data)

    with monkeypatch.context() as patched:
        patched.setattr(DistributedConnection, "send", faulty)
        began, reply = time.monotonic(), session.generate(tokens(100), model=model, **EXACT)
        over.set()
    assert time.monotonic() - began < 50, "only a stall is to be waited out"
    assert same_bits(reply, cold(tokens(100), model, **EXACT))
    assert (reply.step.tokens_saved, stats.tokens_received, stats.failed_handovers) == (10, 0, 1)
    assert {"hangs up": "failed", "stalls": "Timed out"}.get(fault, fault) in caplog.text
    session.cache().audit()

    skip_time(3)  # for so long after a stall, the other group is left alone
    reply = session.generate(tokens(100, seed=2), model=model, **EXACT)
    assert same_bits(reply, cold(tokens(100, seed=2), model, **EXACT))
    assert stats.tokens_received == 99


def test_a_silent_group_costs_one_time_out_and_a_restarted_one_is_found(
    prefiller, dense, skip_time
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        session, stats = decoder(address, prefill_timeout=2)
        cold(tokens(1), dense, max_tokens=1)
        with pytest.warns(ContinuumWarning, match="timed out"):
            session.generate(tokens(40), model=dense, max_tokens=1)
        session.generate(tokens(40, seed=1), model=dense, max_tokens=1)
    assert stats.failed_handovers == 1
    skip_time(2)
    for seed in (2, 3):
        with prefiller.serve_prefill([dense.removeprefix("hf:")], address):
            session.generate(tokens(40, seed), model=dense, max_tokens=1)
    assert stats.tokens_received == 2 * 39


def test_the_decoder_goes_on_during_a_prefill_which_can_be_cancelled(
    server, prefiller, dense, monkeypatch
):
    session, _ = decoder(server.address)
    has_begun, may_end, step = threading.Event(), threading.Event(), Group.step

    def slow(*arguments):
        has_begun.set()
        may_end.wait(60)
        return step(prefiller._group, *arguments)

    monkeypatch.setattr(prefiller._group, "step", slow)
    cancellations = []
    monkeypatch.setattr(
        "continuum.session.Cancellation", lambda: cancellations.append(c := Cancellation()) or c
    )
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(session.generate, tokens(2000), model=dense)
        assert has_begun.wait(60)
        assert len(session.generate(tokens(5), model=dense, **EXACT).tokens) == 6
        cancellations[0].request()
        with pytest.raises(Cancelled):
            waiting.result(60)
    may_end.set()


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        (b"GET / HTTP/1.1\n", "is no message"),
        (b'{"version": 0}\n', "speaks version 1, not 0"),
        (b'{"version": 1, "timeout": 5, "matter": "prefill"}\n', "KeyError"),
    ],
)
def test_the_server_answers_nonsense_with_an_error(server, line, answer):
    with closing(
        Connection(socket.create_connection(parse_address(server.address)), 60)
    ) as connection:
        connection.socket.sendall(line)
        with pytest.raises(TransferError, match=answer):
            connection.receive()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tp": 3}, "power of two"),
        ({"pp": 0}, "pp must be"),
        ({"tp": 2}, "torchrun --nproc-per-node 2"),
        ({"prefill": "localhost"}, "host:port"),
        ({"prefill_timeout": 0}, "prefill_timeout"),
        ({"device": "cuda"}, "runs on the CPU"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, cause):
    with pytest.raises(InvalidRequest, match=cause):
        ParallelBackend(**settings)
