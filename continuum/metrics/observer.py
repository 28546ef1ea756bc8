"""A hook for watching a session at work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from continuum.calls import Reply, Request, ReuseStepRecord, TierLookup


@dataclass(frozen=True, slots=True)
class NodeEvent:
    """A node, or a single call, that ran or failed."""

    name: str
    kind: str
    started_at: float
    seconds: float
    step: ReuseStepRecord | None = None
    error: BaseException | None = None
    needs: tuple[str, ...] = ()
    """The names of the nodes that it waited for."""


@dataclass(frozen=True, slots=True)
class FailureEvent:
    """An LLM call that ended with an error, and so has no record."""

    name: str
    model: str
    is_chat: bool
    started_at: float
    seconds: float
    error: Exception


@dataclass(frozen=True, slots=True)
class RunEvent:
    """A run of a graph."""

    id: str
    run_id: str | None
    namespace: str
    started_at: float
    seconds: float = 0.0
    nodes: tuple[NodeEvent, ...] = ()
    error: BaseException | None = None

    def to_dict(self) -> dict[str, Any]:
        """Its shape and times. Of an error only the type: the message may quote a prompt."""
        nodes = [
            {
                name: getattr(node, name)
                for name in ("name", "kind", "started_at", "seconds", "needs")
            }
            | {
                "step": node.step and node.step.id,
                "error": node.error and type(node.error).__name__,
            }
            for node in self.nodes
        ]
        own = {
            name: getattr(self, name)
            for name in ("id", "run_id", "namespace", "started_at", "seconds")
        }
        return {**own, "nodes": nodes}


class ReuseObserver:
    """Override what you need. It is called from several threads; its errors never fail a run."""

    def on_lookup(self, step: ReuseStepRecord, lookup: TierLookup) -> None:
        """Once for each tier that a step checked, in order, when the step has ended."""

    def on_reply(self, request: Request, reply: Reply) -> None:
        """A call has its reply, from whichever tier; `reply.step` is its record."""

    def on_failure(self, event: FailureEvent) -> None:
        """A call has no reply, alone or in a graph."""

    def on_node(self, event: NodeEvent) -> None:
        """A node, or a single call, has ended."""

    def on_run_start(self, event: RunEvent) -> None:
        """On the graph's own thread. Context variables set here reach its nodes."""

    def on_run_end(self, event: RunEvent) -> None:
        """On the same thread, also after a failure."""
