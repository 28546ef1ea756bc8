"""`session.memo`: stores what a plain or async function returns."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from continuum import ambient
from continuum.concurrency import Cancellation, ForkSafe
from continuum.errors import InvalidRequest, warn
from continuum.graph import values
from continuum.graph.fingerprints import Opaque, fingerprint, stand_for
from continuum.keys import digest
from continuum.pipeline.call import check_own_options
from continuum.pipeline.streams import in_thread
from continuum.pipeline.tool_results import ToolCall, ToolResults

F = TypeVar("F", bound=Callable[..., Any])
Source = Callable[[Mapping[str, Any]], ToolResults | None]
"""Gives, for a call with these options, the place of its result, if there is one."""

_MISSING: Any = object()
_MAX_ALIASES = 4096
_aliases: OrderedDict[bytes, bytes] = OrderedDict()
"""By the fingerprint that a function left itself with, the one that it had before. It is the
process's, as a function may be decorated again for another session."""


class Recorder(Protocol):
    def tool_results(self) -> ToolResults | None: ...


class Settings(NamedTuple):
    ttl: float | None = None
    version: str | None = None
    ignore: Iterable[str] = ()


def memoise(function: F | None, source: Source, settings: Settings) -> Any:
    """The decorator if there is no function, and else what it makes of it."""
    check_own_options({"ttl": settings.ttl})
    if not isinstance(settings.version, str | int | None):
        raise InvalidRequest(f"version must be text, not {settings.version!r:.80}")
    if function is None:
        return partial(memoise, source=source, settings=settings)
    memoised = _Memoised(function, source, settings)

    def plain(*arguments: Any, **named: Any) -> Any:
        with memoised.call(arguments, named) as call:
            if (value := call.look_up(Cancellation())) is _MISSING:
                with call.running():
                    value = function(*arguments, **named)
            call.commit(value)
            return value

    async def awaited(*arguments: Any, **named: Any) -> Any:
        with memoised.call(arguments, named) as call:
            value, cancellation = _MISSING, Cancellation()
            if call.places:
                value = await in_thread(partial(call.look_up, cancellation), cancellation)
            if value is _MISSING:
                with call.running():
                    value = await function(*arguments, **named)
            if call.missed:
                await in_thread(partial(call.commit, value), Cancellation(), "commit")
            return value

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    wrapper = wraps(function)(awaited if is_async else plain)
    stand_for(wrapper, memoised.subject)
    return wrapper


class _Fingerprint(ForkSafe):
    """A function's, less what it does itself: one that counts its calls stays the same function."""

    def __init__(self, subject: object, is_portable: bool) -> None:
        super().__init__()
        self._take = partial(fingerprint, subject, portable=is_portable)
        self._value, self._num_running = b"", 0

    def value(self) -> bytes:
        with self.lock:
            if not self._num_running:
                self._value = _aliases.get(now := self._take(), now)
            return self._value

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.lock:
            self._num_running += 1
        try:
            yield
        finally:
            with self.lock, suppress(Opaque):
                self._num_running -= 1
                if not self._num_running and (now := self._take()) != self._value:
                    _aliases[now] = self._value
                    if len(_aliases) > _MAX_ALIASES:
                        _aliases.popitem(last=False)


class _Place(NamedTuple):
    results: ToolResults
    call: ToolCall
    fingerprint: _Fingerprint


class _Call:
    """A session has the first say, and then the pytest plugin."""

    def __init__(self, name: str, places: list[_Place]) -> None:
        self._name, self.places, self.missed = name, places, list[_Place]()

    def look_up(self, cancellation: Cancellation) -> Any:
        for place in self.places:
            if (stored := place.results.look_up(place.call, cancellation)) is not None:
                with suppress(values.Unstorable):  # as when a class has other fields now
                    return values.load(stored)
            place.results.begin(place.call)
            self.missed.append(place)
        return _MISSING

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for place in self.places:
                stack.enter_context(place.fingerprint.running())
            yield

    def commit(self, value: Any) -> None:
        try:
            stored = values.dump(value) if self.missed else b""
        except values.Unstorable as error:
            warn(f"the result of {self._name} is not memoised: {error}")
            return
        for place in self.missed:
            place.results.commit(place.call, stored)


class _Memoised:
    def __init__(self, function: Any, source: Source, settings: Settings) -> None:
        if not callable(function):
            raise InvalidRequest(f"memo takes a function, and ttl by name, not {function!r:.80}")
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidRequest(f"{self._name} is a generator; to be memoised, return a list")
        self._source, self._signature = source, inspect.signature(function)
        self._options = {} if settings.ttl is None else {"ttl": settings.ttl}
        ignore = settings.ignore
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        if unknown := self._ignored - self._signature.parameters.keys():
            raise InvalidRequest(f"{self._name} has no parameter {unknown.pop()!r} to ignore")
        self.subject: object = function
        if settings.version is not None:
            code = getattr(inspect.unwrap(function), "__code__", None)
            self.subject = self._name, code, str(settings.version)
        self._fingerprints = [_Fingerprint(self.subject, portable) for portable in (False, True)]

    @contextmanager
    def call(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Iterator[_Call]:
        recorder = cast("Recorder | None", ambient.recorder)
        found = (self._source(self._options), recorder.tool_results() if recorder else None)
        used = [results for results in found if results and results.is_used]
        try:
            yield _Call(self._name, self._places(used, arguments, named) if used else [])
        finally:
            for results in used:
                results.end()

    def _places(
        self, used: list[ToolResults], arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> list[_Place]:
        bound = self._signature.bind(*arguments, **dict(sorted(named.items())))
        bound.apply_defaults()
        given = {n: value for n, value in bound.arguments.items() if n not in self._ignored}
        places, remedy = [], ""
        try:
            for results in used:
                remedy = "to leave an argument out of the key, name it in ignore="
                theirs = fingerprint(given, portable=results.is_portable)
                remedy = "to leave out all but its own code, give it a version="
                own = self._fingerprints[results.is_portable]
                key = digest("memo", own.value(), theirs)
                places.append(_Place(results, ToolCall(self._name, given, key), own))
        except Opaque as error:
            warn(f"{self._name} is not memoised: {error}; {remedy}")
            return []
        return places
