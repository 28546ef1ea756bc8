"""The tokens that a reply was billed for."""

from __future__ import annotations

from typing import Any

from continuum.calls import Reply
from continuum.prices import Usage

_EMPTY: dict[str, Any] = {}


def billed(reply: Reply) -> Usage:
    """`read_reply` has counted cached tokens into the prompt, and thoughts into the output.

    What else decides the price is read from the provider's own response, which every stored reply
    has, however old.
    """
    usage = reply.usage
    prompt, output = usage["prompt_tokens"], usage["completion_tokens"]
    try:
        details = usage.get("prompt_tokens_details") or _EMPTY
        if reply.raw is None and not any(details.values()):
            return Usage(prompt, output)
        own = (reply.raw or _EMPTY).get("usage") or _EMPTY
        read = int(details.get("cached_tokens") or own.get("cached_tokens") or 0)  # Moonshot
        written = int(
            details.get("cache_write_tokens")
            or own.get("cache_creation_input_tokens")  # LiteLLM, for Claude
            or (own.get("input_tokens_details") or _EMPTY).get("cache_write_tokens")  # Responses
            or 0
        )
        for_an_hour = min(written, _written_for_an_hour(own, details)) if written else 0
        if "prompt_tokens" in own:  # xAI and Gemini count reasoning only in a chat's total
            output = max(output, (own.get("total_tokens") or 0) - prompt)
        plain = max(0, prompt - read - written)
        counts = Usage(plain, output, read, written - for_an_hour, for_an_hour)
        for iteration in own.get("iterations") or ():
            counts = _with_compaction(counts, iteration)
        return counts
    except (AttributeError, LookupError, TypeError, ValueError):  # anyone may have made the reply
        return Usage(prompt, output)


def _written_for_an_hour(own: dict[str, Any], details: dict[str, Any]) -> int:
    if lifetimes := own.get("cache_creation") or details.get("cache_creation_token_details"):
        return int(lifetimes.get("ephemeral_1h_input_tokens") or 0)
    return sum(int(d["inputTokens"]) for d in own.get("cacheDetails") or () if d["ttl"] == "1h")


def _with_compaction(counts: Usage, iteration: dict[str, Any]) -> Usage:
    """Anthropic bills a compaction, but leaves it out of its totals."""
    if iteration["type"] != "compaction":
        return counts
    plain, output, read, written = (
        int(iteration.get(f"{kind}_tokens") or 0)
        for kind in ("input", "output", "cache_read_input", "cache_creation_input")
    )
    for_an_hour = _written_for_an_hour(iteration, _EMPTY)
    more = plain, output, read, written - for_an_hour, for_an_hour
    return Usage(*map(sum, zip(counts, more, strict=True)))
