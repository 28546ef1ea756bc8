"""One call's dealings with its unordered parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from continuum.calls import Request
from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.pipeline.call import Call
from continuum.pipeline.documents import Documents, Order
from continuum.pipeline.orders import MAX_PROBES, Arrangement
from continuum.pipeline.runtime import Runtime
from continuum.policy import ReusePolicyKind
from continuum.protocols import Backend, Context, EngineBackend
from continuum.stored import StoredReply

MAX_CHECKPOINTS = 4
"""A hybrid model saves its state after each of a part's first texts, where others will part."""


def arrange(runtime: Runtime, call: Call, backend: Backend | None, context: Context) -> Arrangement:
    """Chooses the orders of a miss, and makes them the call's."""
    documents = call.documents
    assert documents
    request, num_probes = call.request(), Counter[int]()

    def start(orders: Sequence[Order]) -> Request:
        return replace(request, messages=documents.start(orders)["messages"])

    def is_cached(orders: list[Order]) -> bool:
        assert isinstance(backend, EngineBackend)
        num_probes[len(orders)] += 1
        try:
            is_allowed = num_probes[len(orders)] <= MAX_PROBES
            return is_allowed and backend.has_start(start(orders), context)
        except InvalidRequest:  # the call will fail by itself
            return False

    now, is_local = float(runtime.clock()), isinstance(backend, EngineBackend)
    if context.policy.kind is ReusePolicyKind.NEVER:
        chosen = Arrangement(now, documents.given)
    else:
        owner, coming = digest(context.identity, call.namespace), call.coming_documents()
        probe = is_cached if is_local else None
        chosen = runtime.orders.choose(owner, documents, now, probe, coming)
    call.body = documents.to_store(chosen.orders)
    if is_local:
        (*earlier, last), forecast = chosen.orders, call.forecast
        sizes = range(1, min(MAX_CHECKPOINTS, len(last)) + 1)
        call.forecast = lambda: [*forecast(), *(start([*earlier, last[:n]]) for n in sizes)]
    return chosen


def stored_arrangement(runtime: Runtime, documents: Documents, entry: StoredReply) -> Arrangement:
    """That of a stored reply. The next turn of its conversation will keep to it."""
    whole = runtime.memo.get(entry.key) if runtime.memo is not None else None
    request = whole.request if isinstance(whole, StoredReply) else b""
    sent = Arrangement(entry.created_at, documents.stored_orders(request))
    runtime.orders.note(digest(entry.model, entry.namespace), documents, sent)
    return sent


def likely_request(runtime: Runtime, call: Call) -> Request:
    """Of a call to come."""
    request, identity = call.request(), runtime.models.in_use().get(call.model)
    if call.documents is None or identity is None:
        return request
    owner, now = digest(identity, call.namespace), float(runtime.clock())
    orders = runtime.orders.foresee(owner, call.documents, now)
    return replace(request, messages=call.documents.request(orders)["messages"])
