"""What a step cost and saved, and the sums of that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from continuum.calls import Reply, ReuseStepRecord
from continuum.prices import Price, Prices
from continuum.spending import format_costs, format_dollars


def find_price(prices: Prices, step: ReuseStepRecord, reply: Reply, listed: bool) -> Price | None:
    """By the name that was asked for, or else, as for a deployment, by the one that answered."""
    price = prices.find(step.model, step.started_at, listed=listed and reply.tokens is None)
    if price is None and listed and isinstance(reply.raw, dict):
        name = reply.raw.get("model") or reply.raw.get("modelVersion")
        if isinstance(name, str):
            return prices.find(f"{step.model.partition(':')[0]}:{name}", step.started_at)
    return price


def set_costs(step: ReuseStepRecord, price: Price | None) -> None:
    """From its usage. A reply that counted no token was not free, so it has no cost either."""
    if price is None or not (usage := step.usage) or not any(usage):
        step.cost = step.cost_saved = step.cache_discount = None
    elif step.served_by != "backend":
        step.cost, step.cost_saved, step.cache_discount = 0.0, price.cost(usage), 0.0
    elif step.tokens_sent < step.total_tokens:  # the prefix cache was Continuum's own
        price = price._replace(cached=price.cached or 0.0)
        step.cost, step.cost_saved = price.cost(usage), price.cache_discount(usage)
        step.cache_discount = 0.0
    else:
        step.cost, step.cost_saved = price.cost(usage), 0.0
        step.cache_discount = price.cache_discount(usage)


class Costs(Protocol):
    @property
    def cost(self) -> float | None: ...

    @property
    def cost_saved(self) -> float | None: ...

    @property
    def cache_discount(self) -> float | None: ...


@dataclass(slots=True)
class Money:
    """In US dollars. Each sum is None until a call has had a price."""

    cost: float | None = None
    cost_saved: float | None = None
    cache_discount: float | None = None
    unpriced_calls: int = 0

    def add(self, call: Costs) -> None:
        if (cost := call.cost) is None:
            self.unpriced_calls += 1
        else:
            self.cost = (self.cost or 0.0) + cost
            self.cost_saved = (self.cost_saved or 0.0) + (call.cost_saved or 0.0)
            self.cache_discount = (self.cache_discount or 0.0) + (call.cache_discount or 0.0)

    def figures(self) -> list[str]:
        sums = self.cost, self.cost_saved, self.cache_discount
        return ["-" if dollars is None else format_dollars(dollars) for dollars in sums]

    def __str__(self) -> str:
        count = self.unpriced_calls
        unpriced = f"{count:,} call{'s' * (count != 1)} had no price"
        if self.cost is None:
            return unpriced
        line = format_costs(self.cost, self.cost_saved, self.cache_discount)
        return f"{line}; {unpriced}" if count else line
