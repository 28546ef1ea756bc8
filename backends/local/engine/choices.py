"""Several replies to one prompt. They enter the engine together, and so share its prefill."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from continuum.calls import Request, usage_of
from continuum.concurrency import Cancellation
from continuum.errors import InvalidRequest
from continuum.protocols import Context, Events, Finished
from continuum.sizes import check_count

MAX_CHOICES = 128


def submit_choices(
    submit: Callable[[Request, Context], Events], request: Request, context: Context
) -> Events:
    """Only the first is streamed. It is the reply that the same call without `n` would give."""
    options = dict(request.options)
    if (count := check_count(options.pop("n", 1), "n")) > MAX_CHOICES:
        raise InvalidRequest(f"n must be at most {MAX_CHOICES}, not {count}")
    if count == 1:
        return submit(request, context)
    request, shared = replace(request, options=options), Cancellation()
    context.cancellation.on_request(shared.request)
    context = context._replace(cancellation=shared)
    try:
        started = [submit(request, context)]
        for number in range(1, count if options["temperature"] else 1):  # greedy ones are equal
            drawn = replace(request, draw=ascii((request.draw, number)))
            started.append(submit(drawn, context._replace(streams=False)))
    except BaseException:
        shared.request()
        raise
    return _joined(started, count, shared)


def _joined(started: list[Events], count: int, shared: Cancellation) -> Events:
    ended: list[Finished] = []
    try:
        for events in started:
            with closing(events):
                for event in events:
                    if isinstance(event, Finished):
                        ended.append(event)
                    else:
                        yield event
    finally:
        shared.request()
    first, replies = ended[0], [each.reply for each in ended] * (count // len(ended))
    num_generated = sum(reply.usage["completion_tokens"] for reply in replies)
    usage = usage_of(first.reply.usage["prompt_tokens"], num_generated, first.prefix_hit_len)
    raw = {"choices": [reply.as_choice(index) for index, reply in enumerate(replies)]}
    yield replace(
        first,
        reply=replace(first.reply, usage=usage, raw=raw),
        compute_steps=max(each.compute_steps for each in ended),
        seconds=first.seconds + sum(each.seconds - each.seconds_saved for each in ended[1:]),
        drafted_tokens=sum(each.drafted_tokens for each in ended),
        accepted_tokens=sum(each.accepted_tokens for each in ended),
    )
