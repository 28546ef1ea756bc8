"""`session.prefetch`: idle work for a local model, and a short call for a hosted one."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from contextvars import copy_context

import orjson

from continuum.concurrency import Cancellation, start_thread
from continuum.errors import Cancelled, InvalidRequest, advise, describe
from continuum.pipeline.arranging import arrange
from continuum.pipeline.call import Call
from continuum.pipeline.lookup import complete
from continuum.pipeline.next_turn import following, prefill
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.step import cache_mode, make_context
from continuum.policy import CacheMode
from continuum.protocols import EngineBackend, HostedBackend


def prefetch(runtime: Runtime, call: Call) -> Future[int]:
    """The future gives the number of prompt tokens that were computed."""
    runtime.catch_up()
    call.request()  # what is malformed is refused now
    if not cache_mode(runtime, call).uses_state:  # a replay, or a call that would reuse nothing
        (done := Future[int]()).set_result(0)
        return done
    backend, identity = runtime.models.resolve(call.model, False)
    if not isinstance(backend, EngineBackend | HostedBackend):
        raise InvalidRequest(f"the backend of {call.model!r} has no prefix cache to prefetch into")
    context = make_context(runtime, call, identity, Cancellation())
    if call.documents:
        arrange(runtime, call, backend, context).is_running = False
    if isinstance(backend, EngineBackend):
        done = prefill(runtime, backend, call.request(), context, 1)
    else:
        done = _send(runtime, _shortest_call(call, backend.least_reply_tokens))
    done.add_done_callback(_tell_of_failure)
    return done


def _shortest_call(call: Call, reply_tokens: int) -> Call:
    request = call.request()
    limit = "max_completion_tokens" if "max_completion_tokens" in request.options else "max_tokens"
    call.prefetches = orjson.dumps({"messages": request.messages})[:-2]
    messages = [*request.messages, *following(request.messages)]
    options = request.options | {limit: reply_tokens}
    call.body = call.keyed_body = orjson.dumps({"messages": messages, "options": options})
    call.name, call.cache, call.accept, call.documents = "prefetch", CacheMode.STATE, None, None
    return call


def _send(runtime: Runtime, call: Call) -> Future[int]:
    def run() -> None:
        try:
            step = complete(runtime, call, Cancellation()).step
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(step.total_tokens - step.prefix_hit_len)

    (done := Future[int]()).set_running_or_notify_cancel()
    start_thread(threading.Thread(target=copy_context().run, args=[run], name="continuum-prefetch"))
    return done


def _tell_of_failure(done: Future[int]) -> None:
    """Most callers never look at the future."""
    error = None if done.cancelled() else done.exception()
    if error and not isinstance(error, Cancelled):
        advise(f"a prefetch failed: {describe(error)}")
