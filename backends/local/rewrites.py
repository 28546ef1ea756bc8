"""Finds where a chat template renders a turn otherwise once it is history."""

from __future__ import annotations

from continuum.backends.local.chat.prompts import Prompts
from continuum.calls import REWRITTEN, Request
from continuum.errors import InvalidRequest
from continuum.keys import common_prefix_len
from continuum.protocols import Probe

_MARK = "mark5c1e"
_SLACK_TOKENS = 2
"""Two texts that part at one character may part a little earlier or later in tokens."""


def template_rewrite(prompts: Prompts, request: Request, found: Probe) -> str:
    """In words, if that is why the cached prefix ended where it did; else nothing."""
    messages, template = request.messages, prompts.template
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or not template or messages[-1]["role"] != "user":
        return ""
    last = replies[-1]
    thought = {**messages[last], "reasoning_content": _MARK}
    try:
        encoded = prompts.encode(request)
        then = template.render(messages[:last], request.options, quiet=True)
        marked = [*messages[:last], thought, *messages[last + 1 :]]
        drops_reasoning = template.mentions("reasoning") or template.mentions("think")
        drops_reasoning &= _MARK not in template.render(marked, request.options, quiet=True)
    except InvalidRequest:
        return ""
    shared = common_prefix_len(then, encoded.text)
    is_where_it_ends = abs(encoded.tokens_within(shared) - found.matched_len) <= _SLACK_TOKENS
    if not is_where_it_ends or (shared == len(then) and not drops_reasoning):
        return ""
    how = "drops earlier reasoning" if drops_reasoning else "renders earlier turns differently"
    return f"{REWRITTEN} {how} once a new user message comes"
