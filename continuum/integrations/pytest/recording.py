"""The calls of one test or fixture: a session that is filled from a file, and written back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import orjson

from continuum.calls import Reply
from continuum.concurrency import Cancellation
from continuum.errors import CacheMiss, InvalidRequest
from continuum.integrations.hook.sessions import LABELS
from continuum.integrations.pytest import files
from continuum.integrations.pytest.credentials import without_fields, without_variables
from continuum.integrations.pytest.files import RecordedCall, RecordedRequest
from continuum.integrations.pytest.results import RecordedResults
from continuum.keys import canonical_request
from continuum.masks import Conflict, helpful_masks, masked_body
from continuum.metrics.differences import distance, first_difference
from continuum.pipeline.call import Foreign
from continuum.pipeline.ignoring import Ignored
from continuum.pipeline.lookup import Hit, Miss
from continuum.protocols import Finished
from continuum.session import Session
from continuum.tiers.memo import MemoTable

_LABELS = Ignored(LABELS)
_FOREVER = 1e11
"""As a `ttl`. Without one, a request that links to an image is not stored."""
_OF_THE_MOMENT = ("id", "created", "created_at", "createTime", "responseId", "system_fingerprint")
"""Fields in which two responses differ though the model said the same."""


class Recording:
    def __init__(self, path: Path, mode: str, masks: tuple[str, ...] = ()) -> None:
        """Raises OSError or ValueError for a file that cannot be read, unless it is to refresh."""
        self._path, self._mode, self._masks = path, mode, masks
        self._new: dict[int, RecordedCall] = {}
        self._misses = itertools.count()
        try:
            self._old, old_results = files.read(path)
        except ValueError:
            if mode != "refresh":
                raise
            self._old, old_results = [], []
        session = _session_with([] if mode == "refresh" else self._old, masks)
        self.results = RecordedResults(path, mode, old_results, session._runtime)
        self._session = session.using(cache="only") if mode == "replay" else session

    def lookup(self, foreign: Foreign, cancellation: Cancellation | None) -> Hit | Miss:
        request = _as_recorded(foreign)
        try:
            found = self._session.lookup(Foreign(*request, waits=foreign.waits), cancellation)
        except CacheMiss as error:
            raise CacheMiss(self._why_missing(request, error.__cause__)) from None
        if isinstance(found, Hit):
            return found
        return _NotedMiss(found, partial(self._add, next(self._misses), request))

    def _add(self, place: int, request: RecordedRequest, reply: Reply) -> None:
        self._new[place] = RecordedCall(request, without_variables(orjson.loads(reply.to_json())))

    def _why_missing(self, request: RecordedRequest, cause: BaseException | None) -> str:
        start = f"this call to {request.model} is not recorded"
        if not self._old:
            return f"{start}: there is no {'model call in ' * self._path.exists()}{self._path}"
        if isinstance(cause, Conflict):
            return f"{start} in {self._path}\nA reply matches under the masks, but {cause}."
        numbered = reversed([*enumerate(self._old, 1)])
        known = {_comparable(call.request, self._masks): number for number, call in numbered}
        asked = _comparable(request, self._masks)
        nearest = min(known, key=partial(distance, asked))
        if difference := first_difference(orjson.loads(asked), orjson.loads(nearest)):
            why = f"Against the nearest request, call {known[nearest]}, {difference}"
        elif any(
            (_comparable(old, self._masks), old.endpoint) == (asked, request.endpoint)
            for old, _ in self._old
        ):
            why = f"It is the same as call {known[nearest]}, but is made more often than it was"
        else:
            why = f"It is the same as call {known[nearest]}, but goes to another base URL"
        alike = (old for old, _ in self._old if old.endpoint == request.endpoint)
        helpful = (helpful_masks(_body(request), _body(old), self._masks) for old in alike)
        if difference and (names := next(filter(None, helpful), None)):
            why += f".\nIt would replay with --continuum-mask={','.join(names)}"
        return f"{start} in {self._path}\n{why}."

    def save(self, has_passed: bool) -> int:
        """Counts the new calls. A refresh drops those not made again, unless something failed."""
        num_misses, made = next(self._misses), self._new.copy()
        new = [made[place] for place in sorted(made)]
        if self._mode != "refresh":
            calls = self._old + new
        elif has_passed and num_misses == len(new):
            calls = new
        else:
            rest = list(self._old)
            for call in new:
                if same := next((old for old in rest if old.request == call.request), None):
                    rest.remove(same)
            calls = new + rest
        results = self.results.to_save(has_passed)
        if (new and _gist(calls) != _gist(self._old)) or results != self.results.old:
            files.write(self._path, calls, results)
        return len(new)


class _NotedMiss(Miss):
    def __init__(self, miss: Miss, note: Callable[[Reply], None]) -> None:
        super().__init__(miss._step)
        self._miss, self._note = miss, note  # a miss that is dropped abandons its step

    def commit(self, outcome: Reply | Finished) -> Reply:
        self._note(reply := super().commit(outcome))
        return reply


def _session_with(calls: Iterable[RecordedCall], masks: tuple[str, ...]) -> Session:
    """The file holds no keys: its calls take the way of any other, and are keyed there."""
    session = Session().using(ttl=_FOREVER, mask=masks)
    session._runtime.memo = MemoTable(memory="1TB")
    session._runtime.sampled, session._runtime.prices.warns = "replay", False
    for number, (request, reply) in enumerate(calls, start=1):
        try:
            if isinstance(found := session.lookup(Foreign(*request)), Miss):
                found.commit(Reply.from_json(orjson.dumps(reply)))
        except (InvalidRequest, LookupError, TypeError) as error:
            raise ValueError(f"call {number} is malformed: {error}") from None
    session.rewind()
    return session


def _as_recorded(foreign: Foreign) -> RecordedRequest:
    options = {
        name: value for name, value in _LABELS.without(foreign.options).items() if value is not None
    }
    canonical = canonical_request(foreign.kind, foreign.content, options)
    body = orjson.loads(_LABELS.without_call_ids(canonical))
    content, options = without_variables([body[foreign.kind], without_fields(body["options"])])
    return RecordedRequest(foreign.model, foreign.kind, content, options, str(foreign.backend))


def _body(request: RecordedRequest) -> bytes:
    return canonical_request(request.kind, request.content, request.options)


def _comparable(request: RecordedRequest, masks: tuple[str, ...] = ()) -> bytes:
    body = masked_body(masks, _body(request))
    return orjson.dumps({"model": request.model, **orjson.loads(body)})


def _gist(calls: Iterable[RecordedCall]) -> list[tuple[bytes, str, bytes]]:
    """Equal for two recordings that replay alike, in whatever order their threads ran."""
    gist = []
    for request, reply in calls:
        said = {n: v for n, v in (reply.get("raw") or reply).items() if n not in _OF_THE_MOMENT}
        gist.append((_comparable(request), request.endpoint, orjson.dumps(said)))
    return sorted(gist, key=lambda call: call[:2])
