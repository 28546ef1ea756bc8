"""What is told of a step once it has ended: to the metrics, the history and the observers."""

from __future__ import annotations

import time

from continuum.calls import Reply, ReuseStepRecord
from continuum.errors import Rejected, warn
from continuum.metrics.observer import FailureEvent, NodeEvent
from continuum.pipeline.call import Call
from continuum.pipeline.runtime import Runtime
from continuum.protocols import Finished


def count_work(
    runtime: Runtime, call: Call, identity: str, step: ReuseStepRecord, ran: Finished
) -> None:
    """What a backend computed and skipped. A prefetch saves nothing, whatever it finds there."""
    skipped, owner = ran.prefix_hit_len, (identity, call.namespace)
    if call.prefetches:
        runtime.prefetched.add(owner, call.prefetches, range(skipped, step.total_tokens))
        runtime.metrics.count_prefetch(step.total_tokens - skipped, has_step=True)
    at_provider = skipped if call.prefetches else runtime.prefetched.use(owner, call.body, skipped)
    step.prefetched_tokens = ran.prefetched_tokens + at_provider
    step.prefix_hit_len, step.tokens_saved = skipped, skipped - step.prefetched_tokens
    step.tokens_sent = step.total_tokens - skipped * ran.sends_suffix_only
    step.compute_steps, step.seconds_saved = ran.compute_steps, ran.seconds_saved
    step.drafted_tokens, step.accepted_tokens = ran.drafted_tokens, ran.accepted_tokens


def report(runtime: Runtime, call: Call, began: float, end: ReuseStepRecord | Exception) -> None:
    """A single call is a run of one node. A graph reports its nodes itself."""
    step, error = (None, end) if isinstance(end, Exception) else (end, None)
    elapsed = time.perf_counter() - began
    started_at, seconds = time.time() - elapsed, step.seconds if step else elapsed
    if error and not isinstance(error, Rejected):
        is_chat = call.body.startswith(b'{"messages"')
        failure = FailureEvent(call.name, call.model, is_chat, started_at, seconds, error)
        runtime.tell_observer("on_failure", failure)
    if call.path is None:
        event = NodeEvent(call.name, "llm", started_at, seconds, step, error)
        runtime.tell_observer("on_node", event)


def warn_if_only_thought(model: str, reply: Reply) -> None:
    details = reply.usage.get("completion_tokens_details") or {}
    has_thought = reply.reasoning or details.get("reasoning_tokens")
    if has_thought and not reply.text.strip() and not reply.tool_calls:
        warn(f"{model} spent all its tokens thinking, so its reply has no text; raise max_tokens")
