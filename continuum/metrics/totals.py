"""What a session has reused so far, and what its tiers hold."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from operator import attrgetter

from continuum.calls import Reason, ReuseStepRecord, Tier
from continuum.concurrency import ForkSafe
from continuum.errors import InvalidRequest
from continuum.metrics.money import Money
from continuum.metrics.summary import Summary
from continuum.sizes import format_size

MAX_STEPS = 4096


@dataclass(frozen=True, slots=True)
class CacheTierStats:
    tier: str
    entries: int
    capacity: int
    """In entries. Where only bytes limit a tier, as many of the smallest as they would admit."""
    bytes: int

    def row(self) -> tuple[str, str]:
        return self.tier, f"{self.entries:,} entries, {format_size(self.bytes)}"


class CacheStats(list[CacheTierStats]):
    """A list that prints as a table."""

    def summary(self) -> Summary:
        return Summary("What each tier holds", [tier.row() for tier in self])

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()


class ReuseMetrics(ForkSafe):
    """Totals over all of a session's calls, and the records of the newest."""

    def __init__(self, session_id: str = "", max_steps: int = MAX_STEPS) -> None:
        super().__init__()
        self.session_id = session_id
        self._steps: deque[ReuseStepRecord] = deque(maxlen=max_steps)
        self.reset()

    def reset(self) -> None:
        with self.lock:
            self._steps.clear()
            self.total_lookups = self.total_hits = self.run_count = 0
            self.total_tokens_saved = self.total_tokens_processed = 0
            self.total_tokens_prefetched = 0
            """They are among those processed."""
            self.money = Money()
            self.reasons: Counter[tuple[Tier, Reason]] = Counter()
            """How often each tier gave each reason."""

    def record(self, step: ReuseStepRecord) -> None:
        with self.lock:
            self._steps.append(step)
            self.total_lookups += 1
            self.total_hits += step.hit
            self.total_tokens_saved += step.tokens_saved
            self.total_tokens_processed += (
                step.total_tokens - step.tokens_saved - step.prefetched_tokens
            )
            self.money.add(step)
            for tier, reason, _ in step.lookups:
                self.reasons[tier, reason] += 1

    def count_prefetch(self, num_tokens: int, has_step: bool = False) -> None:
        """As work done, whether or not a call will use it. A step counts its own."""
        with self.lock:
            self.total_tokens_prefetched += num_tokens
            self.total_tokens_processed += 0 if has_step else num_tokens

    def count_run(self) -> None:
        with self.lock:
            self.run_count += 1

    @property
    def steps(self) -> list[ReuseStepRecord]:
        """In the order in which they started."""
        with self.lock:
            return sorted(self._steps, key=attrgetter("started_at"))

    @property
    def total_cost(self) -> float | None:
        """In US dollars, of the calls that had a price. None if none had, as are the next two."""
        return self.money.cost

    @property
    def total_cost_saved(self) -> float | None:
        return self.money.cost_saved

    @property
    def total_cache_discount(self) -> float | None:
        return self.money.cache_discount

    @property
    def unpriced_calls(self) -> int:
        return self.money.unpriced_calls

    def hit_rate(self, tier: str | None = None) -> float:
        """The share of calls that reused anything, or anything of one tier."""
        if tier is not None and tier not in list(Tier):
            raise InvalidRequest(f"tier must be one of {', '.join(Tier)}, not {tier!r}")
        hits = self.total_hits if tier is None else self.reasons[Tier(tier), Reason.HIT]
        return hits / self.total_lookups if self.total_lookups else 0.0

    def token_reduction_ratio(self) -> float:
        total = self.total_tokens_saved + self.total_tokens_processed
        return self.total_tokens_saved / total if total else 0.0

    def summary(self) -> Summary:
        by_tier = ", ".join(
            f"{tier} {n:,}" for tier in Tier if (n := self.reasons[tier, Reason.HIT])
        )
        saved = self.total_tokens_saved
        total = self.total_tokens_saved + self.total_tokens_processed
        rows = [
            ("calls", f"{self.total_lookups:,} in {self.run_count:,} runs"),
            (
                "reused work",
                f"{self.total_hits:,} ({self.hit_rate():.1%}){': ' * bool(by_tier)}{by_tier}",
            ),
            ("prompt tokens saved", f"{saved:,} of {total:,} ({self.token_reduction_ratio():.1%})"),
        ]
        if self.total_tokens_prefetched:
            rows.append(("prompt tokens prefetched", f"{self.total_tokens_prefetched:,}"))
        if self.money.cost is not None:
            rows.append(("money", str(self.money)))
        return Summary(f"ReuseMetrics of {self.session_id!r}", rows)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()
