"""The length of a prompt, with no call made."""

from __future__ import annotations

from continuum.concurrency import Cancellation
from continuum.errors import InvalidRequest
from continuum.pipeline.call import Call
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.step import make_context


def count_tokens(runtime: Runtime, call: Call) -> int:
    runtime.catch_up()
    backend, identity = runtime.models.resolve(call.model, runtime.replays_only)
    request, context = call.request(), make_context(runtime, call, identity, Cancellation())
    if backend is None or (found := backend.probe(request.model, request, context)) is None:
        raise InvalidRequest(f"the tokenizer of {call.model!r} is not here to count with")
    return found.total_tokens
