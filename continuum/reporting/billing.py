"""What a run of prompts would cost under the rules of each provider's cache."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from continuum.prices import Prices, Usage
from continuum.reporting.logs import Logged
from continuum.reporting.prefixes import PrefixTree

_MINUTE, _HOUR = 60.0, 3600.0


class CacheRules(NamedTuple):
    min_tokens: int = 1
    """A shorter prefix is neither written nor read."""
    step_tokens: int = 1
    """A read is a multiple of this."""
    lifetime_seconds: float = math.inf
    """From the last use, unless a request asks for another."""


_RULES = {
    r"claude-(opus-4[-.][56]|haiku-4[-.]5)(?!\d)": CacheRules(4096, 1, 5 * _MINUTE),
    r"claude-(opus-4[-.]7(?!\d)|mythos-preview|3.*haiku|haiku-3)": CacheRules(2048, 1, 5 * _MINUTE),
    r"claude-((opus|fable|mythos|haiku)-5|sonnet-5[-.]5(?!\d))": CacheRules(512, 1, 5 * _MINUTE),
    r"claude": CacheRules(1024, 1, 5 * _MINUTE),
    r"gpt-(5\.([6-9]|\d\d)|[6-9])": CacheRules(1024, 1, 30 * _MINUTE),
    r"gpt-(5|4\.1)(?![\d.]*-(mini|nano))": CacheRules(1024, 128, 30 * _MINUTE),
    r"gpt-[45]|(^|[/:])(o[134]|codex)\b": CacheRules(1024, 128, 5 * _MINUTE),
    r"gemini-2": CacheRules(2048),
    r"gemini": CacheRules(4096),
}
"""The first that is found in a model's name holds."""


@lru_cache(1024)
def rules_for(model: str) -> CacheRules | None:
    found = (rules for pattern, rules in _RULES.items() if re.search(pattern, model.lower()))
    return next(found, None)


class Charge(NamedTuple):
    computed_tokens: int
    """With a cache that keeps everything for ever."""
    cost: float | None = None
    uncached_cost: float = 0.0
    expiry_cost: float = 0.0
    """How much of `cost` a cache with no lifetime would have spared."""


class Meter:
    """Charges for each of a run of prompts, as if its marks for the cache were well placed."""

    def __init__(self, prices: Prices, scales: Mapping[str, float]) -> None:
        """`scales` has, by model, how many of the provider's tokens one of ours is."""
        self._prices, self._scales = prices, scales
        self._ever, self._alive = PrefixTree(), PrefixTree()

    def charge(self, request: Logged, tokens: array[int]) -> Charge:
        model, rules = request.model, rules_for(request.model) or CacheRules()
        shared = alive = self._ever.add(model, tokens)
        if not (price := self._prices.find(model, request.time or None)):
            return Charge(len(tokens) - shared)
        lifetime = request.lifetime_seconds or rules.lifetime_seconds
        if request.time and rules.lifetime_seconds < math.inf:
            alive = self._alive.add(model, tokens, request.time, lifetime)
        scale = self._scales.get(model, 1.0)
        total = round(len(tokens) * scale)
        # What the log leaves out is not charged for, but helps a prefix to reach the least length.
        unlogged = max(0, request.prompt_tokens - total) if request.is_partial else 0
        rates = price.at(total + unlogged)._replace(tiers=())

        def cost(num_shared: int) -> float:
            read = round(num_shared * scale) // rules.step_tokens * rules.step_tokens
            read *= read + unlogged >= rules.min_tokens
            if total + unlogged < rules.min_tokens:
                return rates.cost(Usage(total))
            if lifetime >= _HOUR:
                return rates.cost(Usage(cache_read=read, cache_write_1h=total - read))
            return rates.cost(Usage(cache_read=read, cache_write=total - read))

        expiry_cost = cost(alive) - cost(shared)
        return Charge(len(tokens) - shared, cost(alive), rates.cost(Usage(total)), expiry_cost)
