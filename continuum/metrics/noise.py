"""Finds the masks that would have made a miss a hit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Protocol

import orjson

from continuum.calls import Reason, ReuseStepRecord, Tier, has_seed
from continuum.keys import common_prefix_len
from continuum.masks import (
    BUILT_IN,
    helpful_masks,
    mask_request,
    masked_body,
    masks_of,
    without_replies,
)
from continuum.stored import LoggedStep

MAX_EARLIER_STEPS, MAX_EARLIER_BYTES = 4096, 64 << 20
_NOT_STORED = (Reason.SAMPLED, Reason.NOT_APPLICABLE)
_NEAR_BYTES = 160


class Archive(Protocol):
    """The steps of earlier runs."""

    def find(self, step_id: str) -> LoggedStep | None: ...

    def before(
        self, step: ReuseStepRecord, count: int, is_wanted: Callable[[ReuseStepRecord], bool] = ...
    ) -> Iterable[LoggedStep]: ...


def candidates(archive: Archive, misses: Sequence[LoggedStep]) -> Iterator[LoggedStep]:
    """The newest steps before the last miss whose prompts are about as long as one of theirs."""
    steps, size_bytes = [own.step for own in misses], 0

    def is_alike(other: ReuseStepRecord) -> bool:
        return any(
            abs(s.total_tokens - other.total_tokens) < 64 + s.total_tokens / 4 for s in steps
        )

    last = max(steps, key=attrgetter("started_at"))
    for logged in archive.before(last, MAX_EARLIER_STEPS, is_alike):
        yield logged
        if (size_bytes := size_bytes + len(logged.request)) > MAX_EARLIER_BYTES:
            return


def _memo_reason(step: ReuseStepRecord) -> Reason | None:
    return next((lookup.reason for lookup in step.lookups if lookup.tier is Tier.MEMO), None)


def may_be_for_noise(own: LoggedStep) -> bool:
    """Whether it is a new request, and has something that a further mask would cover."""
    is_new = own.step.served_by == "backend" and _memo_reason(own.step) is Reason.FIRST_SEEN
    masks = masks_of([name for name in BUILT_IN if name not in (own.step.masked or ())])
    return bool(is_new and own.request and masks and mask_request(masks, own.request))


def missing_masks(own: LoggedStep, other: LoggedStep) -> list[str]:
    """Those under which the earlier step's reply would have served this one."""
    step, earlier = own.step, other.step
    is_stored = earlier.served_by == "backend" and _memo_reason(earlier) not in _NOT_STORED
    if not is_stored or (other.model, earlier.namespace) != (own.model, step.namespace):
        return []
    in_use = tuple(step.masked or ())
    if not _first_differ_in_noise(own.request, other.request, in_use):
        return []
    # Samples are numbered within a session's run, where each has a reply of its own.
    is_same_run = step.run == earlier.run or _session(step) == _session(earlier)
    if is_same_run and not _is_repeatable(own.request):
        return []
    return helpful_masks(own.request, other.request, in_use)


def _session(step: ReuseStepRecord) -> str:
    return step.id.partition("-")[0]


def _is_repeatable(request: bytes) -> bool:
    options = orjson.loads(request)["options"]
    return options.get("temperature") == 0 or has_seed(options)


def _first_differ_in_noise(request: bytes, other: bytes, in_use: Sequence[str]) -> bool:
    """Rules out nearly every other request at little cost."""
    if abs(len(request) - len(other)) > len(request) // 8 + _NEAR_BYTES:
        return False
    start = max(0, (at := common_prefix_len(request, other)) - _NEAR_BYTES)
    place = len(request[start:at].decode(errors="replace"))
    masks = masks_of(BUILT_IN)
    assert masks
    spans = masks.spans(request[start : at + _NEAR_BYTES].decode(errors="replace"))
    # A user's own pattern may not match within JSON.
    return any(s.start <= place <= s.end for s in spans) or not set(in_use) <= set(BUILT_IN)


def masks_for_run(archive: Archive, step_ids: Iterable[str]) -> list[str]:
    """Those that would have made hits of some of one run's misses."""
    if not (misses := [*filter(None, map(archive.find, step_ids))]):
        return []
    names, runs, unexplained = set[str](), set[str](), {own.step.id: own for own in misses}
    for other in candidates(archive, misses):
        for own in list(unexplained.values()):
            if other.step.started_at < own.step.started_at and (found := missing_masks(own, other)):
                names.update(found)
                runs |= {other.step.run} - {own.step.run}
                del unexplained[own.step.id]
        if not unexplained:
            break
    if runs and unexplained:  # later turns, which differ in the replies that they quote too
        alike = (other for other in candidates(archive, misses) if other.step.run in runs)
        asked = {masked_body(BUILT_IN, b): b for b in (without_replies(o.request) for o in alike)}
        for own in unexplained.values():
            if theirs := asked.get(masked_body(BUILT_IN, ours := without_replies(own.request))):
                names.update(helpful_masks(ours, theirs, tuple(own.step.masked or ())))
    return [name for name in BUILT_IN if name in names]


def as_options(names: Sequence[str]) -> str:
    return f"mask={list(names)} (--mask {','.join(names)})"
