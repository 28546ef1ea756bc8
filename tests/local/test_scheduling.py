"""Who goes first, and what a caller who leaves frees."""

import asyncio
import threading

import pytest

from continuum import Cancelled, Graph
from continuum.backends.local.engine import scheduler
from continuum.backends.local.runners.kernels import KernelRunner
from continuum.context import ContextCacheRequest
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens, user


def test_cached_prefixes_go_first_but_nobody_is_passed_over_for_ever(dense, monkeypatch):
    session, g, admitted = local_session(), Graph(), []
    session.chat(user("x" * 100), model=dense, max_tokens=1)
    texts = ["cold", *(f"{'x' * 100} {n}" for n in range(12))]
    expected = [cold(user(text), dense, **EXACT) for text in texts]
    g.output(*(g.llm(text, text, model=dense, **EXACT) for text in texts))
    admit = scheduler.Scheduler._admit

    def admit_once_all_have_come(self):
        if admitted or len(self.waiting) == len(texts):
            admit(self)
            admitted.extend(seq for seq in self.running if seq not in admitted)

    monkeypatch.setattr(scheduler, "MAX_RUNNING", 1)
    monkeypatch.setattr(scheduler.Scheduler, "_admit", admit_once_all_have_come)
    assert all(map(same_bits, session.run(g), expected))
    assert [seq.prefix_hit_len > 100 for seq in admitted] == [True] * 8 + [False] + [True] * 4


def test_calls_from_several_tasks_share_forward_passes(model, monkeypatch):
    session, widths, run = local_session(), [], KernelRunner.run
    monkeypatch.setattr(
        KernelRunner,
        "run",
        lambda self, chunks, *rest: widths.append(len(chunks)) or run(self, chunks, *rest),
    )

    async def one_beside_three_that_are_cancelled():
        endless = {"model": model, "max_tokens": 4000, "ignore_eos": True}
        tasks = [asyncio.create_task(session.agenerate(tokens(9, n), **endless)) for n in range(3)]
        while 3 not in widths:
            await asyncio.sleep(0.001)
        reply = await session.agenerate(tokens(9, 3), model=model, **EXACT)
        for task in tasks:
            task.cancel()
        return reply

    reply = asyncio.run(one_beside_three_that_are_cancelled())
    for thread in threading.enumerate():
        if thread.name == "continuum-engine":
            thread.join(20)
    assert (widths.count(4), session.cache().budget.num_leased) == (6, 0)
    assert len(widths) < 4000 and same_bits(reply, cold(tokens(9, 3), model, **EXACT))


def test_closing_a_session_cancels_its_calls(dense):
    session = local_session()
    stream = session.stream(user("Go on"), model=dense, max_tokens=4000, ignore_eos=True)
    next(stream)
    session.close()
    with pytest.raises(Cancelled):
        list(stream)
    assert session.cache().budget.num_leased == 0


def test_finished_and_cancelled_sequences_leave_the_batch_by_compaction(model, monkeypatch):
    session, compact, freed = local_session(), ContextCacheRequest.complete_batch_compaction, []

    def counted(request):
        before = len(request.leases())
        compact(request)
        freed.append((before > 0, len(request.leases())))

    monkeypatch.setattr(ContextCacheRequest, "complete_batch_compaction", counted)
    stream = session.stream(user("Go on"), model=model, max_tokens=4000, ignore_eos=True)
    next(stream)
    for count, max_tokens in enumerate((1, 6), start=1):  # it ends in its prefill, or in a step
        options = EXACT | {"max_tokens": max_tokens}
        reply = session.generate(tokens(20), model=model, **options)
        assert freed == [(True, 0)] * count
    stream.cancellation.request()
    with pytest.raises(Cancelled):
        list(stream)
    assert freed == [(True, 0)] * 3 and session.cache().budget.num_leased == 0
    assert same_bits(reply, cold(tokens(20), model, **EXACT)) and reply.step.prefix_hit_len == 19
