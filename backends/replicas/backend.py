"""The backend: names models here, and runs each call on the replica that suits it."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from secrets import randbits
from typing import TYPE_CHECKING, Any, Literal, Self

from continuum.backends.local import LocalBackend
from continuum.backends.replicas.replica import Task
from continuum.backends.standalone import portable_name
from continuum.calls import Delta, Request, has_seed
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, InvalidRequest
from continuum.extras import require
from continuum.protocols import Backend, Context, Events, Facts
from continuum.sizes import check_count, parse_size

if TYPE_CHECKING:
    from continuum.backends.replicas.fleet import Fleet, ReplicaStats

MAX_ATTEMPTS = 3
"""So that a call which kills its replica does not go on for ever."""
MAX_FORESEEN = 16


class ReplicaBackend(Backend):
    """Local models on `replicas` Ray actors, each with a cache of `memory`.

    A call goes to the replica that holds its longest prefix, unless that one runs `max_lead` calls
    more than the idlest. One that dies, or is silent for `timeout` seconds, is replaced, and its
    calls go on elsewhere. `actor_options` are Ray's; other `settings` are `LocalBackend`'s.
    """

    reads_ollama = True

    def __init__(
        self,
        replicas: int = 2,
        *,
        memory: int | str = "2GB",
        routing: Literal["prefix", "round_robin"] = "prefix",
        max_lead: int = 8,
        timeout: float = 60.0,
        actor_options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if routing not in ("prefix", "round_robin"):
            raise InvalidRequest(f"routing must be 'prefix' or 'round_robin', not {routing!r}")
        if not isinstance(timeout, int | float) or not 1 <= timeout < 1e9:
            raise InvalidRequest(f"timeout must be a second at least, not {timeout!r}")
        self.routing, self.max_lead = routing, check_count(max_lead, "max_lead")
        self._size = check_count(replicas, "replicas")
        self._plan = (parse_size(memory, "memory"), settings, dict(actor_options or {}), timeout)
        # It only names models and checks the settings; the replicas' device need not be here.
        self._names = LocalBackend(**{**settings, "device": "cpu", "kernels": "auto"})
        self._fleet: Fleet | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def start(self) -> None:
        """Waits until every replica is up. Otherwise they start with the first call to compute."""
        self._started().wait_for(self._size, Cancellation())

    def stats(self) -> list[ReplicaStats]:
        return self._fleet.stats() if self._fleet else []

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._fleet:
                self._fleet.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        return self._names.identify(model, facts, offline)

    def prints_date(self, model: str, body: bytes) -> bool:
        return self._names.prints_date(model, body)

    def submit(self, request: Request, context: Context) -> Events:
        fleet = self._started()
        from continuum.backends.replicas.fleet import ReplicaLost

        context.cache.add_mirror(self)
        # With a seed, another replica writes the same reply, so that a stream can be taken up.
        options = request.options | ({} if has_seed(request.options) else {"seed": randbits(63)})
        task = Task(
            replace(request, model=portable_name(request.model), options=options),
            context.identity,
            context.namespace,
            context.policy,
            list(context.forecast()[:MAX_FORESEEN]),
            context.streams,
            keeps_reply=context.stored_replies is not None,
        )
        max_lead = self.max_lead if self.routing == "prefix" else None
        given: list[Delta] = []
        for _ in range(MAX_ATTEMPTS):
            try:
                yield from _resumed(fleet.run(task, max_lead, context.cancellation), given)
                return
            except ReplicaLost as error:
                cause = error
        raise BackendError(f"{MAX_ATTEMPTS} replicas in turn were lost during the call: {cause}")

    def clear(self, *, namespace: str | None = None, model: str | None = None) -> None:
        """Drops the replicas' state. A session's `forget` calls it."""
        if self._fleet:
            self._fleet.clear(namespace, model)

    def _started(self) -> Fleet:
        with self._lock:
            if self._is_closed:
                raise BackendError("the replicas have been closed")
            if self._fleet is None:
                require("a fleet of replicas", "ray")
                from continuum.backends.replicas.fleet import Fleet

                self._fleet = Fleet(self._size, *self._plan)
            return self._fleet


def _resumed(events: Events, given: list[Delta]) -> Events:
    """Leaves out the deltas that an earlier attempt gave, and notes the new ones."""
    with closing(events):
        for number, event in enumerate(events):
            if number >= len(given):
                if isinstance(event, Delta):
                    given.append(event)
                yield event
            elif event != given[number]:
                raise BackendError(
                    "a replica was lost mid-stream, and the next wrote another reply"
                )
