"""The length of a prompt, with no call made."""

from __future__ import annotations

from continuum.concurrency import Cancellation
from continuum.errors import InvalidRequest
from continuum.pipeline.call import Call
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.step import make_context
from continuum.protocols import EngineBackend


def count_tokens(runtime: Runtime, call: Call) -> int:
    runtime.catch_up()
    backend, identity = runtime.models.resolve(call.model, runtime.replays_only)
    if not isinstance(backend, EngineBackend):
        raise InvalidRequest(f"the tokenizer of {call.model!r} is not here to count with")
    context = make_context(runtime, call, identity, Cancellation())
    return backend.count_tokens(call.request(), context)
