"""The request that will follow a history, and having a local model read it while idle."""

from __future__ import annotations

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from continuum.calls import Message, Reply, Request
from continuum.concurrency import Cancellation
from continuum.context import PAGE_TOKENS
from continuum.errors import InvalidRequest, advise
from continuum.pipeline.runtime import Runtime
from continuum.protocols import UNKNOWN, Backend, Context, EngineBackend


def following(messages: list[Message]) -> list[Message]:
    """What the next request will add, with UNKNOWN for its texts: results, or a user's message."""
    answered = set()
    for message in reversed(messages):
        if message["role"] != "tool":
            break
        answered.add(message.get("tool_call_id"))
    ids = [call.get("id") for call in message.get("tool_calls") or ()]
    if waiting := [each for each in ids if each not in answered]:
        return [{"role": "tool", "tool_call_id": each, "content": UNKNOWN} for each in waiting]
    is_whole = messages[-1]["role"] in ("user", "tool")
    return [] if is_whole else [{"role": "user", "content": UNKNOWN}]


def prefill(
    runtime: Runtime, backend: EngineBackend, history: Request, context: Context, min_tokens: int
) -> Future[int]:
    options = {name: value for name, value in history.options.items() if name != "n"}
    messages = [*history.messages, *following(history.messages)]
    request = replace(history, messages=messages, options=options)
    context = context._replace(cancellation=Cancellation(), forecast=tuple)
    done = backend.prefetch(request, context, runtime.metrics.count_prefetch, min_tokens)
    runtime.active[done] = context.cancellation  # so that closing the session ends it
    done.add_done_callback(lambda _: runtime.active.pop(done, None))
    return done


def after_reply(
    runtime: Runtime, backend: Backend | None, request: Request, reply: Reply, context: Context
) -> None:
    """For `prefetch=True`. Where the template changes nothing, too little is left to do."""
    if request.prompt is not None or reply.tool_calls:
        return
    if isinstance(backend, EngineBackend):
        history = replace(request, messages=[*request.messages, reply.message])
        with suppress(InvalidRequest):  # the next turn will not fit, and will say so
            prefill(runtime, backend, history, context, PAGE_TOKENS)
    elif reply.reasoning:
        advise(
            f"{reply.step.model} does not run in this process, so it is not prefetched after each "
            "reply; session.prefetch does that with a call of its own"
        )
