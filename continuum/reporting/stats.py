"""Totals over a store's history of steps."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from continuum.calls import Reason, ReuseStepRecord, Tier
from continuum.errors import InvalidRequest
from continuum.metrics.money import Money
from continuum.reporting.repricing import PricedHistory
from continuum.store import schema
from continuum.store.rows.history import History

_TABLES = {
    "memo": schema.replies,
    "semantic": schema.questions,
    "layer_kv": schema.segments,
    "memory_graph": schema.memories,
    "journal": schema.journal,
    "history": schema.steps,
    "requests": schema.pieces,
}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*([smhdw])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_time(text: str, now: float) -> float:
    """A time ago ("90m", "7d"), or an ISO 8601 date, in local time unless it has an offset."""
    if ago := _DURATION.fullmatch(text.strip()):
        return now - float(ago[1]) * _UNIT_SECONDS[ago[2]]
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise InvalidRequest(
            f"a time is like '24h', '7d' or '2026-01-31T09:00', not {text!r}"
        ) from None


@dataclass(slots=True)
class Totals:
    calls: int = 0
    hits: int = 0
    total_tokens: int = 0
    tokens_saved: int = 0
    output_tokens_saved: int = 0
    seconds: float = 0.0
    seconds_saved: float = 0.0
    money: Money = field(default_factory=Money)

    def add(self, step: ReuseStepRecord) -> None:
        is_stored_reply = step.served_by != "backend"
        self.calls += 1
        self.hits += step.hit
        self.total_tokens += step.total_tokens
        self.tokens_saved += step.tokens_saved
        self.output_tokens_saved += step.output_tokens * is_stored_reply
        self.seconds += step.seconds
        self.seconds_saved += step.seconds_saved
        self.money.add(step)

    @property
    def weight(self) -> tuple[float, int]:
        """What groups are ranked by."""
        return self.money.cost or 0, self.total_tokens

    @property
    def token_reduction_ratio(self) -> float:
        return self.tokens_saved / self.total_tokens if self.total_tokens else 0.0

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        money: dict[str, Any] = values.pop("money")
        money["money_spent"], money["money_saved"] = money.pop("cost"), money.pop("cost_saved")
        return (
            values
            | money
            | {
                "hit_rate": self.hits / self.calls if self.calls else 0.0,
                "token_reduction_ratio": self.token_reduction_ratio,
            }
        )


def miss_reason(step: ReuseStepRecord) -> str | None:
    """Why the backend was called: the first reason of a reply tier that says more than "new"."""
    if step.served_by != "backend":
        return None
    dull = (Reason.FIRST_SEEN, Reason.NOT_APPLICABLE, Reason.HIT)
    # Keeping a call out of the semantic tier is a choice, not a cause.
    lookups = (each for each in step.lookups if each[:2] != (Tier.SEMANTIC, Reason.POLICY))
    replies_first = sorted(
        lookups, key=lambda lookup: lookup.tier not in (Tier.MEMO, Tier.SEMANTIC)
    )
    return next(
        (each.reason for each in replies_first if each.reason not in dull), Reason.FIRST_SEEN
    ).value


GROUPINGS: dict[str, Callable[[ReuseStepRecord], str | None]] = {
    "tier": lambda step: step.tier,
    "model": lambda step: step.model,
    "name": lambda step: re.sub(r"\[\d+\]/", "[]/", step.node_name),
    "site": lambda step: step.call_site,
    "namespace": lambda step: step.namespace,
    "reason": miss_reason,
    "run": lambda step: step.run,
}


@dataclass
class Stored:
    tier: str
    entries: int
    bytes: int


@dataclass
class Stats:
    totals: Totals
    groups: dict[str, dict[str, Totals]]
    evictions: Counter[str]
    stored: list[Stored]

    def to_dict(self) -> dict[str, Any]:
        """Its groups keep their `Totals`, which are many and small, until they are printed."""
        groups = {f"by_{grouping}": group for grouping, group in self.groups.items()}
        return {
            **self.totals.to_dict(),
            **groups,
            "evictions": self.evictions,
            "stored": self.stored,
        }


def collect(steps: PricedHistory, groupings: Iterable[str]) -> Stats:
    groups = {grouping: defaultdict[str, Totals](Totals) for grouping in groupings}
    if unknown := groups.keys() - GROUPINGS.keys():
        raise InvalidRequest(f"stats can be by {', '.join(GROUPINGS)}, not by {min(unknown)!r}")
    store, totals = steps.store, Totals()
    for step in steps:
        totals.add(step)
        for grouping, group in groups.items():
            if (label := GROUPINGS[grouping](step)) is not None:
                group[label].add(step)
    steps.prices.warn_of_unmatched()
    plain = {grouping: dict(group) for grouping, group in groups.items()}
    tables = store.tables()
    held = {tier: store.totals(table) for tier, table in _TABLES.items() if table in tables}
    stored = [Stored(tier, count, size) for tier, (count, size) in held.items()]
    return Stats(totals, plain, History(store).evictions(*steps.window), stored)
