"""Any order of admit, step, cancel, compact and evict keeps every page accounted for, and right."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.ledger import DENSE, HYBRID, LedgerPool, admit, compute, new_cache, prefill_step

SPECS = [
    DENSE,
    HYBRID,
    replace(HYBRID, gdn_restore="direct"),
    replace(HYBRID, gdn_policy="fine32", gdn_restore="direct"),
]
# Mostly zeros, so that prompts share prefixes and part anywhere in a page.
prompts = st.builds(
    lambda shared, own: [0] * shared + own,
    st.integers(1, 70),
    st.lists(st.integers(0, 1), max_size=20),
)
picks = st.integers(0, 99)
has_requests = precondition(lambda machine: machine.live)


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        spec=st.sampled_from(SPECS),
        memory=st.sampled_from([150, 400, 3000]),
        max_entries=st.sampled_from([3, 12, 200]),
    )
    def start(self, spec, memory, max_entries):
        self.index, cache = new_cache(spec, memory, max_entries)
        self.caches = [cache, self.index.coordinator(replace(DENSE, model="other"), LedgerPool)]
        self.live, self.prefilling, self.leases = [], set(), []

    @rule(
        prompts=st.lists(prompts, min_size=1, max_size=3),
        namespace=st.sampled_from("aab"),
        wish=picks,
        which=st.sampled_from([0, 0, 0, 1]),
    )
    def admit(self, prompts, namespace, wish, which):
        before = (self.index.size(), self.index.budget.used_bytes)
        request, context = admit(
            self.caches[which], *prompts, namespace=namespace, resume_points=[[wish]] * len(prompts)
        )
        if request is None:
            assert (self.index.size(), self.index.budget.used_bytes) == before
            return
        request.prepare_prefill()
        request.enqueue_prefill_captures()
        self.live.append((request, context))
        self.prefilling.add(request)

    @has_requests
    @rule(
        pick=picks,
        token=st.integers(0, 1),
        ends=st.sets(st.integers(0, 5)),
        repeats=st.integers(1, 6),
    )
    def step(self, pick, token, ends, repeats):
        request, context = self.live[pick % len(self.live)]
        for _ in range(repeats):
            running = [(s, h) for s, h in enumerate(context.histories) if s not in context.finished]
            if request in self.prefilling:
                behind = [(s, h) for s, h in running if request.computed_length(s) < len(h)]
                for slot, history in behind:
                    prefill_step(request, slot, history)
                if not behind:
                    for history in context.histories:
                        history.append(token)
                    request.complete_prefill(context)
                    self.prefilling.remove(request)
            elif request.prepare_decode_step(context, 1):
                for slot, history in running:
                    compute(request, slot, history, len(history), request.decode_plan(slot))
                    history.append(token)
                    context.finished |= {slot} if len(history) % 7 in ends else set()
                request.complete_decode_step(context)

    @has_requests
    @rule(pick=picks, how=st.sampled_from(["cancel", "mid-step", "preempt", "hold"]))
    def end(self, pick, how):
        request, context = self.live.pop(pick % len(self.live))
        with request:
            if how == "hold" and context.histories:
                self.leases.append(request.lease_prefix(0))
            elif how == "mid-step" and request not in self.prefilling:
                request.prepare_decode_step(context, 1)
            elif how == "preempt" and request not in self.prefilling:
                request.preempt()
        request.finish()

    @has_requests
    @rule(pick=picks)
    def compact(self, pick):
        request, context = self.live[pick % len(self.live)]
        if request not in self.prefilling:
            kept = [s for s in range(len(context.histories)) if s not in context.finished]
            old_to_new = [kept.index(s) if s in kept else -1 for s in range(len(context.histories))]
            request.begin_batch_compaction(old_to_new, len(kept))
            request.complete_batch_compaction()
            context.histories, context.finished = [context.histories[s] for s in kept], set()

    @rule(num_pages=st.integers(1, 40), forgets=st.sampled_from([False] * 4 + [True]))
    def evict(self, num_pages, forgets):
        self.caches[1].release(self.caches[1].allocate(num_pages, 0) or [])
        if self.leases:
            self.leases.pop().release()
        if forgets:
            self.index.clear(namespace="a")

    @invariant()
    def every_lease_has_an_owner(self):
        self.index.audit()
        owned = Counter(block for request, _ in self.live for block in request.leases())
        owned.update(item.block for lease in self.leases for item in lease.items)
        assert owned == Counter(
            {block: block.leases for cache in self.caches for block in cache.audit()}
        )

    def teardown(self):
        for request, _ in self.live:
            request.abort()
        for lease in self.leases:
            lease.release()
        self.index.clear()
        assert self.index.budget.used_bytes == 0
        assert not any(cache.pool.blocks for cache in self.caches)


@pytest.mark.parametrize("examples", [50, pytest.param(150, marks=pytest.mark.soak)])
def test_any_order_of_calls_keeps_the_books(examples):
    campaign = settings(max_examples=examples, stateful_step_count=50)
    run_state_machine_as_test(CacheMachine, settings=campaign)


@pytest.mark.xfail(strict=True, reason="a page under a leased checkpoint counts as evictable")
def test_a_refusal_evicts_nothing_after_a_leased_page_was_lengthened():
    machine = CacheMachine()
    machine.start(HYBRID, memory=150, max_entries=12)
    machine.admit([[0, 0, 0]], "a", wish=2, which=0)
    machine.step(0, 0, set(), repeats=1)
    machine.end(0, "hold")
    machine.admit([[0, 0, 0, 1], [0] * 68 + [1] * 4], "a", wish=25, which=0)
    machine.step(0, 0, set(), repeats=2)
    machine.end(0, "cancel")
    machine.admit([[0] * 16 + [1] * 10, [0, 0], [0]], "a", wish=62, which=0)
