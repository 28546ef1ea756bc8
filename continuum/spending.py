"""A limit on what calls may cost."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from continuum.concurrency import ForkSafe
from continuum.errors import CostLimitReached, InvalidRequest, advise

if TYPE_CHECKING:
    from continuum.calls import ReuseStepRecord

_MAX_WARNINGS = 64


def format_dollars(dollars: float) -> str:
    """To the cent, or with as many more places as two digits need."""
    size = round(abs(dollars), 9)
    places = max(2, 1 - math.floor(math.log10(size))) if size else 2
    whole, _, part = f"{size:,.{places}f}".partition(".")
    return f"{'-' * (dollars < 0 < size)}${whole}.{part.rstrip('0'):0<2}"


def format_costs(*figures: float | None) -> str:
    shown = (format_dollars(dollars or 0) for dollars in figures)
    return "{} spent, {} saved, {} provider's cache discount".format(*shown)


class CostLimit(ForkSafe):
    def __init__(self, max_cost: float) -> None:
        is_number = isinstance(max_cost, int | float) and not isinstance(max_cost, bool)
        if not (is_number and 0 <= max_cost < math.inf):
            raise InvalidRequest(f"max_cost must be US dollars, 0 or more, not {max_cost!r:.80}")
        super().__init__()
        self.max_cost, self._spent = max_cost, 0.0
        self._warned: set[str] = set()

    def spent(self) -> float:
        return self._spent

    def check(self) -> None:
        """Before a call goes to a model."""
        if (spent := self.spent()) >= self.max_cost - 1e-12:
            raise CostLimitReached(
                f"{format_dollars(spent)} is spent, and max_cost is "
                f"{format_dollars(self.max_cost)}: only stored replies are served now"
            )

    def count(self, step: ReuseStepRecord) -> None:
        if step.cost:
            with self.lock:
                self._spent += step.cost
        elif step.cost is None and step.served_by == "backend":
            has_tokens = step.total_tokens or step.output_tokens
            why = "it has no price; give one with prices= or --price"
            self.cannot_count(
                f"calls to {step.model!r:.200}", why if has_tokens else "it reports no usage"
            )

    def cannot_count(self, calls: str, why: str) -> None:
        with self.lock:
            if calls in self._warned or len(self._warned) >= _MAX_WARNINGS:
                return
            self._warned.add(calls)
        advise(f"max_cost cannot hold for {calls}: {why}")
