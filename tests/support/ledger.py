"""A stand-in for a model whose state is the tokens that it has seen, so that a mix-up shows."""

from continuum.context import (
    CacheDemand,
    ContextCacheRequest,
    DecodeContext,
    KVCacheIndex,
    StateSpec,
)

DENSE = StateSpec("dense", "", 1, 10)
HYBRID = StateSpec("hybrid", "", 1, 10, 1, 25, step_tokens=32)


class LedgerPool:
    def __init__(self, spec, max_bytes):
        self.blocks, self.is_broken = {}, False
        self.block_bytes = (spec.page_bytes, spec.checkpoint_bytes)

    def copy(self, is_state, source, destination):
        self.blocks[is_state, destination] = dict(self.blocks[is_state, source])

    def discard(self, is_state, handle):
        self.blocks.pop((is_state, handle), None)

    def synchronize(self):
        if self.is_broken:
            raise OSError("the device is gone")


def new_cache(spec, memory=10**6, max_entries=1000):
    index = KVCacheIndex(max_entries, memory)
    return index, index.coordinator(spec, LedgerPool)


def compute(request, slot, history, end, plan):
    """Checks that the slot holds exactly its history so far, then runs up to `end`."""
    pool, start = request.coordinator.pool, request.computed_length(slot)
    pages, state = request.page_table(slot), request.state_handle(slot)
    prompt = request.keyed_prompt(slot)
    seen = [(request.demand.namespace, token) for token in prompt + history[len(prompt) :]]
    facts = [hash(tuple(seen[: position + 1])) for position in range(end)]
    assert [pool.blocks[False, pages[at // 16]][at % 16] for at in range(start)] == facts[:start]
    for at in range(start, end):
        pool.blocks.setdefault((False, pages[at // 16]), {})[at % 16] = facts[at]
    if state is not None:
        for handle in plan.evict_keys:
            pool.discard(True, handle)
        if plan.restore_key is not None:
            pool.copy(True, plan.restore_key, state)
        assert start == 0 or pool.blocks[True, state] == {0: facts[start - 1]}
        for offset, handle in (*plan.capture_points, (end - start, state)):
            pool.blocks[True, handle] = {0: facts[start + offset - 1]}


def prefill_step(request, slot, history):
    compute(request, slot, history, *request.next_prefill_step(slot))
    request.commit_prefill_step(slot)


def admit(cache, *prompts, speculative=False, media_token_ids=(), **demand):
    context = DecodeContext([list(prompt) for prompt in prompts])
    request = ContextCacheRequest.begin(
        cache, CacheDemand(**demand), context, speculative, 1, media_token_ids
    )
    return request, context


def prefill(request, context, common_state_lengths=None):
    request.prepare_prefill()
    request.enqueue_prefill_captures()
    for slot, history in enumerate(context.histories):
        while request.computed_length(slot) < len(history):
            prefill_step(request, slot, history)
        history.append(0)
    request.complete_prefill(context, common_state_lengths)


def run(cache, prompt, **options):
    """Prefills one prompt, and says how much of it was reused."""
    request, context = admit(cache, prompt, **options)
    with request:
        prefill(request, context)
        return request.reuse_token_length(0)
