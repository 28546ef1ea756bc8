"""A hook for watching a session at work."""

from __future__ import annotations

from dataclasses import dataclass

from continuum.calls import ReuseStepRecord, TierLookup


@dataclass(frozen=True, slots=True)
class NodeEvent:
    """A node, or a single call, that ran or failed."""

    name: str
    kind: str
    started_at: float
    seconds: float
    step: ReuseStepRecord | None = None
    error: BaseException | None = None


class ReuseObserver:
    """Override what you need. It is called from several threads; its errors never fail a run."""

    def on_lookup(self, step: ReuseStepRecord, lookup: TierLookup) -> None:
        """Once for each tier that a step checked, in order, when the step has ended."""

    def on_node(self, event: NodeEvent) -> None: ...
