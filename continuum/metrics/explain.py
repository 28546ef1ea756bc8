"""Works out, when asked, how a step's request differs from the nearest earlier one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain

import orjson

from continuum.calls import REWRITTEN, ReuseStepRecord
from continuum.concurrency import ForkSafe
from continuum.masks import masked_body
from continuum.metrics import noise
from continuum.metrics.differences import distance, first_difference
from continuum.metrics.noise import Archive
from continuum.scope import Scope
from continuum.stored import LoggedStep

MAX_CANDIDATES = 256
MAX_HELD_BYTES = 4 << 20


class Explainer(ForkSafe):
    """It holds the newest requests that missed, so that it also works with no store."""

    def __init__(self, archive: Archive | None = None) -> None:
        super().__init__()
        self.open_archive: Callable[[], AbstractContextManager[Archive | None]]
        self.open_archive = partial(nullcontext, archive)
        self._recent: deque[LoggedStep] = deque()
        self._held_bytes = 0

    def __deepcopy__(self, memo: object) -> Explainer:
        return self  # copies of a record share it

    def __reduce__(self) -> tuple[type[Explainer], tuple[()]]:
        return Explainer, ()  # a record that leaves the process leaves the prompts behind

    def add(self, logged: LoggedStep) -> None:
        if logged.request:
            with self.lock:
                self._recent.append(logged)
                self._held_bytes += _size(logged)
                while self._recent and self._held_bytes > MAX_HELD_BYTES:
                    self._held_bytes -= _size(self._recent.popleft())

    def drop(self, scope: Scope) -> None:
        with self.lock:
            self._recent = deque(
                logged
                for logged in self._recent
                if not scope.covers(
                    bytes.fromhex(logged.step.key), logged.step.namespace, logged.model
                )
            )
            self._held_bytes = sum(map(_size, self._recent))

    def may_be_for_noise(self, step: ReuseStepRecord) -> bool:
        """Of a step that has just been added."""
        if step.served_by != "backend":
            return False
        with self.lock:
            own = next((logged for logged in reversed(self._recent) if logged.step is step), None)
        return own is not None and noise.may_be_for_noise(own)

    def __call__(self, step: ReuseStepRecord) -> list[str]:
        if step.memo_hit:
            return []
        with self.open_archive() as archive:
            return [*self._compare(step, archive), *_cost(step)]

    def _compare(self, step: ReuseStepRecord, archive: Archive | None) -> list[str]:
        with self.lock:
            recent = list(self._recent)
        own = next((logged for logged in recent if logged.step.id == step.id), None)
        own = own or (archive.find(step.id) if archive else None)
        if own is None or not own.request:
            return []
        archived = archive.before(step, MAX_CANDIDATES) if archive else ()
        held = [
            logged
            for logged in reversed(recent)
            if logged.step.namespace == step.namespace
            and logged.step.started_at <= step.started_at
            and logged.step.id != step.id
        ]
        lines = _comparison(own, chain(held[:MAX_CANDIDATES], archived))
        if noise.may_be_for_noise(own):
            archived = noise.candidates(archive, [own]) if archive else ()
            lines += _masks_to_add(own, chain(held, archived))
        return lines


def _masks_to_add(own: LoggedStep, earlier: Iterable[LoggedStep]) -> list[str]:
    for other in earlier:
        if names := noise.missing_masks(own, other):
            return [f"{noise.as_options(names)} would have made it a hit on step {other.step.id}"]
    return []


def _size(logged: LoggedStep) -> int:
    return len(logged.request) + 1000


def _comparison(own: LoggedStep, earlier: Iterable[LoggedStep]) -> list[str]:
    """`earlier` has the newest first, and so does a tie. What was masked is no difference."""
    if names := own.step.masked:
        own = own._replace(request=masked_body(names, own.request))
        earlier = (other._replace(request=masked_body(names, other.request)) for other in earlier)

    def remoteness(other: LoggedStep) -> tuple[bool, bool, int]:
        is_source = own.step.semantic_hit and other.step.id == own.step.semantic_source
        is_comparable = other.model == own.model or other.request == own.request
        return not is_source, not is_comparable, distance(own.request, other.request)

    if (nearest := min(earlier, key=remoteness, default=None)) is None:
        return ["no earlier request of this namespace is on record"]
    lines = [f"nearest earlier request: {nearest.step.node_name!r}, step {nearest.step.id}"]
    if nearest.model != own.model:
        is_same_name = nearest.step.model == own.step.model
        lines.append(f"its model was {'another version of ' * is_same_name}{nearest.step.model}")
    for lookup in own.step.lookups:
        if (at := lookup.detail.find(REWRITTEN)) >= 0:  # the messages are not to blame
            return [*lines, f"cause: {lookup.detail[at:]}; prefetch=True does that work while idle"]
    difference = first_difference(orjson.loads(own.request), orjson.loads(nearest.request))
    return [
        *lines,
        f"first difference: {difference}" if difference else "the requests are the same",
    ]


def _cost(step: ReuseStepRecord) -> list[str]:
    if step.served_by != "backend":
        return []
    computed = step.total_tokens - step.tokens_saved - step.prefetched_tokens
    where = f", from token {step.prefix_hit_len} on," if step.prefix_hit_len else ""
    return [f"cost: {computed} prompt tokens{where} and {step.output_tokens} output tokens"]
