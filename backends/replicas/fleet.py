"""The living replicas, what each is running, and the replacing of those that fail."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from continuum.backends.replicas.private_ray import ensure_ray
from continuum.backends.replicas.replica import POLL_SECONDS, PROBE_SECONDS, Replica, Task
from continuum.backends.replicas.routing import Candidate, Prompt, choose
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, ContinuumError
from continuum.protocols import Events, Finished

START_SECONDS = 300.0
MAX_FAILED_STARTS = 3


class ReplicaLost(BackendError):
    """The call may be tried again."""


class ReplicaStats(NamedTuple):
    pid: int | None
    """On its own host; None while it starts."""
    running: int
    served: int


@dataclass(eq=False)
class _Member:
    actor: Any
    awaited: Any
    """An answer that it owes. Until that has come, it gets no calls."""
    deadline: float
    pid: int | None = None
    running: dict[int, Prompt] = field(default_factory=dict)
    served: int = 0
    last_turn: int = 0


class Fleet:
    def __init__(
        self,
        size: int,
        memory_bytes: int,
        settings: dict[str, Any],
        actor_options: dict[str, Any],
        timeout: float,
    ) -> None:
        ensure_ray()
        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **actor_options}
        per_host = -(-size // sum(node["Alive"] for node in ray.nodes()))
        self._class = ray.remote(Replica).options(**options)
        self._arguments, self._timeout = (memory_bytes, per_host, settings), timeout
        self._lock, self._turns = threading.RLock(), itertools.count(1)
        self._failed_starts: list[str] = []
        self._members = [self._spawn() for _ in range(size)]

    def stats(self) -> list[ReplicaStats]:
        with self._lock:
            self._check_health()
            return [ReplicaStats(m.pid, len(m.running), m.served) for m in self._members]

    def wait_for(self, count: int, cancellation: Cancellation) -> list[_Member]:
        """The replicas that take calls, once there are so many."""
        while True:
            with self._lock:
                self._check_health()
                if len(ready := [m for m in self._members if not m.awaited]) >= count:
                    return ready
                if not self._members:
                    raise BackendError("the replicas have been closed")
                if len(self._failed_starts) >= MAX_FAILED_STARTS:
                    cause, self._failed_starts = self._failed_starts[-1], []
                    raise BackendError(f"the replicas do not start: {cause}")
                awaited = [m.awaited for m in self._members if m.awaited]
            ray.wait(awaited, timeout=POLL_SECONDS)
            cancellation.check()

    def run(self, task: Task, max_lead: int | None, cancellation: Cancellation) -> Events:
        """One attempt. With no `max_lead`, replicas take turns whatever they hold."""
        member, call = self._place(task, max_lead, cancellation)
        try:
            first: Task | None = task
            while True:
                if member not in self._living():
                    raise ReplicaLost("it has been stopped")
                for event in self._answer(member, member.actor.poll.remote(call, first)):
                    if isinstance(event, ContinuumError):
                        raise event
                    yield event
                    if isinstance(event, Finished):
                        return
                first = None
                cancellation.check()
        finally:
            with self._lock:
                del member.running[call]
                if member in self._living():
                    member.actor.cancel.remote(call)

    def clear(self, namespace: str | None, model: str | None) -> None:
        """A replica that does not confirm it is replaced, which forgets as well."""
        with self._lock:
            asked = {m: m.actor.clear.remote(namespace, model) for m in self._living() if m.pid}
        for member, answer in asked.items():
            with suppress(ReplicaLost):
                self._answer(member, answer)

    def close(self) -> None:
        with self._lock:
            members, self._members = self._living(), []
        for member in members:
            ray.kill(member.actor)

    def _living(self) -> list[_Member]:
        """None once Ray has been shut down, when any call to it would start a default one."""
        if not ray.is_initialized():
            self._members = []
        return self._members

    def _place(
        self, task: Task, max_lead: int | None, cancellation: Cancellation
    ) -> tuple[_Member, int]:
        prompt, held = Prompt.of(task.request, task.namespace), dict[_Member, int]()
        while not held:
            ready = self.wait_for(1, cancellation)
            has_choice = max_lead is not None and len(ready) > 1
            held = self._probe(ready, task) if has_choice else dict.fromkeys(ready, 0)
        with self._lock:
            candidates = [Candidate(held[m], [*m.running.values()], m.last_turn) for m in held]
            member = list(held)[choose(prompt if max_lead else None, candidates, max_lead or 0)]
            member.last_turn = call = next(self._turns)
            member.running[call] = prompt
            member.served += 1
        return member, call

    def _probe(self, members: list[_Member], task: Task) -> dict[_Member, int]:
        """Replicas are asked, not tracked: only they know what they have evicted."""
        asked = {m.actor.probe.remote(task._replace(forecast=())): m for m in members}
        seconds = min(self._timeout, 2 * PROBE_SECONDS)
        answered, silent = ray.wait(list(asked), num_returns=len(asked), timeout=seconds)
        held = {}
        for answer in answered:
            with suppress(ReplicaLost):
                held[asked[answer]] = self._answer(asked[answer], answer)
        with self._lock:
            for answer in silent:
                asked[answer].awaited = answer
                asked[answer].deadline = time.monotonic() + self._timeout - seconds
        return held

    def _answer(self, member: _Member, answer: Any) -> Any:
        try:
            return ray.get(answer, timeout=self._timeout)
        except TimeoutError:
            cause = f"it gave no sign for {self._timeout:g} s"
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2].partition(" Worker exit")[0]
        self._replace(member, cause)
        raise ReplicaLost(cause)

    def _check_health(self) -> None:
        for member in [m for m in self._living() if m.awaited]:
            if ray.wait([member.awaited], timeout=0)[0]:
                with suppress(ReplicaLost):
                    answer = self._answer(member, member.awaited)
                    member.pid, member.awaited = member.pid or answer, None
                    self._failed_starts.clear()
            elif time.monotonic() > member.deadline:
                self._replace(member, "it did not answer in time")

    def _spawn(self) -> _Member:
        actor = self._class.remote(*self._arguments)
        return _Member(actor, actor.pid.remote(), time.monotonic() + START_SECONDS)

    def _replace(self, member: _Member, cause: str) -> None:
        with self._lock:
            if member in self._living():
                logging.getLogger("continuum").warning("a replica is being replaced: %s", cause)
                if member.pid is None:
                    self._failed_starts = [*self._failed_starts, cause][-MAX_FAILED_STARTS:]
                ray.kill(member.actor)
                self._members[self._members.index(member)] = self._spawn()
