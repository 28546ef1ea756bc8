"""Replies of the scripted provider with a usage of the test's choosing."""

import json

from tests.support.providers import Turn, chat, messages

GPT, CLAUDE = "gpt-4.1", "claude-sonnet-4-5"
GPT_USAGE = {"prompt_tokens": 100_000, "completion_tokens": 10_000, "total_tokens": 110_000}
GPT_USAGE |= {"prompt_tokens_details": {"cached_tokens": 80_000}}
GPT_USAGE |= {"completion_tokens_details": {"reasoning_tokens": 4_000}}
CLAUDE_USAGE = {"input_tokens": 10_000, "cache_creation_input_tokens": 40_000}
CLAUDE_USAGE |= {"cache_read_input_tokens": 100_000, "output_tokens": 2_000}


def billing(seen, usage=None):
    """A provider's rule. By default a call costs 0.16 at OpenAI's API and 0.24 at Anthropic's."""
    write, usual = (messages, CLAUDE_USAGE) if "messages" in seen.path else (chat, GPT_USAGE)
    whole, events = write(Turn("Hello."), 1, seen.body)
    whole["usage"] = usage = usage or usual
    if not seen.body.get("stream"):
        return Turn(body=json.dumps(whole).encode())
    if write is chat:
        events[-2]["usage"] = usage
    else:
        events[0]["message"]["usage"] = usage | {"output_tokens": 1}
        events[-2]["usage"] = {"output_tokens": usage["output_tokens"]}
    lines = (
        (f"event: {event['type']}\n" if "type" in event else "")
        + f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n"
        for event in events
    )
    return Turn(body="".join(lines).encode(), headers={"content-type": "text/event-stream"})


def costs(step):
    figures = step.cost, step.cost_saved, step.cache_discount
    return tuple(figure and round(figure, 9) for figure in figures)


def billed(cache, seen):
    """The usage of a request at `benchmarks.billing.Cache`, which it then writes to."""
    usage, keys = cache.read(seen.body)
    cache.write(keys)
    return usage
