"""Two replicas on a private Ray. The tests that cost a replica come last."""

import os
import runpy
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

from continuum import BackendError, InvalidRequest, Session
from continuum.backends import ReplicaBackend
from tests.support.sessions import EXACT, ROOT, cold, registry, same_bits, tokens, user
from tests.support.sockets import beyond_loopback

LONG = {"max_tokens": 3000, "ignore_eos": True}


@pytest.fixture(scope="module")
def ray_processes():
    earlier = set(psutil.Process().children(recursive=True))
    yield lambda: set(psutil.Process().children(recursive=True)) - earlier
    ray.shutdown()


@pytest.fixture(scope="module")
def backend(ray_processes):
    with ReplicaBackend(2, threads=1, timeout=120) as backend:
        yield backend


@pytest.fixture
def session(backend, request):
    backend.start()
    return Session("test", registry(hf=backend)).using(namespace=request.node.name)


def served(backend):
    return [replica.served for replica in backend.stats()]


def running_pid(backend):
    [pid] = [replica.pid for replica in backend.stats() if replica.running]
    return pid


def test_ray_stays_on_loopback_with_no_dashboard(session, ray_processes):
    processes = ray_processes()
    assert not beyond_loopback(processes)
    commands = [" ".join(p.cmdline()) for p in processes if p.is_running()]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_conversations_spread_and_each_stays_with_its_prefix(session, backend, model):
    before, histories = served(backend), [tokens(40, seed) for seed in range(4)]
    for turn in range(3):
        for history in histories if turn % 2 else histories[1:] + histories[:1]:
            reply = session.generate(history, model=model, **EXACT)
            assert same_bits(reply, cold(history, model, **EXACT))
            assert reply.step.tokens_saved == (len(history) - 11 if turn else 0)
            history += reply.tokens + tokens(10, turn)
    assert [now - then for now, then in zip(served(backend), before, strict=True)] == [6, 6]


def test_round_robin_loses_the_prefix(session, backend, dense, monkeypatch):
    monkeypatch.setattr(backend, "routing", "round_robin")
    saved = [session.generate(tokens(40), model=dense, **EXACT).step.tokens_saved for _ in range(3)]
    assert saved == [0, 0, 39]


def test_an_overloaded_replica_is_passed_over(session, backend, dense, monkeypatch):
    with session.stream_generate(tokens(40), model=dense, **LONG) as stream:
        next(stream)
        assert session.generate(tokens(40), model=dense, **EXACT).step.tokens_saved == 39
        monkeypatch.setattr(backend, "max_lead", 1)
        assert session.generate(tokens(40), model=dense, **EXACT).step.tokens_saved == 0
    assert not any(replica.running for replica in backend.stats())


def test_namespaces_are_apart_and_forgetting_reaches_the_replicas(session, dense):
    def saved(view):
        return view.generate(tokens(40), model=dense, **EXACT).step.tokens_saved

    other = session.using(namespace="other")
    assert [saved(session), saved(other), saved(session.using(cache="off"))] == [0, 0, 0]
    session.forget(namespace="other")
    assert [saved(session), saved(other)] == [39, 0]


def test_bad_input_is_reported_and_costs_no_replica(session, backend, dense):
    pids = [replica.pid for replica in backend.stats()]
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        session.generate([10**6], model=dense)
    with pytest.raises(InvalidRequest, match="does not implement the option 'best_of'"):
        session.chat(user("hi"), model=dense, best_of=2)
    assert [replica.pid for replica in backend.stats()] == pids


def test_unseeded_samples_still_differ(session, dense):
    replies = [session.generate([1], model=dense, temperature=2, **EXACT) for _ in range(2)]
    assert replies[0].tokens != replies[1].tokens


def test_a_killed_replica_loses_no_call_and_is_replaced(session, backend, dense):
    prompts = [tokens(40, seed) for seed in range(6)]
    options = {**LONG, "max_tokens": 400}
    with session.stream_generate(tokens(40, 9), model=dense, temperature=1, **LONG) as stream:
        text = next(stream).text
        victim = running_pid(backend)
        os.kill(victim, signal.SIGSTOP)  # so that the calls are sure to be there when it dies
        backend.routing = "round_robin"
        with ThreadPoolExecutor(6) as threads:
            calls = [threads.submit(session.generate, p, model=dense, **options) for p in prompts]
            while next(r.running for r in backend.stats() if r.pid == victim) < 4:
                time.sleep(0.01)
            os.kill(victim, signal.SIGKILL)
        backend.routing = "prefix"
        text += "".join(delta.text for delta in stream)
    assert text == stream.reply.text and len(stream.reply.tokens) == 3000
    for prompt, call in zip(prompts, calls, strict=True):
        assert call.result().tokens == cold(prompt, dense, **options).tokens
    backend.start()
    assert len({replica.pid for replica in backend.stats()} - {victim, None}) == 2


@pytest.mark.soak
def test_a_stalled_replica_times_out_and_its_call_goes_on(session, backend, dense, monkeypatch):
    for seed in range(2):  # both have loaded the model
        session.generate(tokens(20, seed), model=dense, **EXACT)
    monkeypatch.setattr(backend._fleet, "_timeout", 5)
    with session.stream_generate(tokens(40, 9), model=dense, **LONG) as stream:
        text = next(stream).text
        os.kill(victim := running_pid(backend), signal.SIGSTOP)
        text += "".join(delta.text for delta in stream)
    assert text == stream.reply.text and len(stream.reply.tokens) == 3000
    assert victim not in [replica.pid for replica in backend.stats()]


def test_replicas_that_cannot_start_say_why(ray_processes, dense):
    with ReplicaBackend(1, kernels="none") as backend:
        session = Session("test", registry(hf=backend))
        with pytest.raises(BackendError, match=r"do not start: .*kernels must be one of"):
            session.generate([1], model=dense)


@pytest.mark.soak
def test_the_example(ray_processes, dense, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["replicas.py", dense.removeprefix("hf:")])
    runpy.run_path(str(ROOT / "examples" / "replicas.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("turn 2: prefix_kv") == 2 and "calls by replica: [2, 2]" in printed


def test_once_ray_is_shut_down_nothing_starts_it_again(backend, dense):
    ray.shutdown()
    session = Session("test", registry(hf=backend))
    with pytest.raises(BackendError, match="closed"):
        session.generate([1], model=dense)
    session.forget(namespace="")
    backend.close()
    assert not ray.is_initialized()
