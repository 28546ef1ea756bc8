"""Drives node evaluations: each starts when first needed, and ready work runs side by side."""

from __future__ import annotations

import contextvars
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from continuum.calls import Reply
from continuum.concurrency import start_thread
from continuum.errors import ContinuumError, InvalidRequest, NodeError, describe
from continuum.graph.host import Host
from continuum.graph.nodes import Node
from continuum.metrics.observer import NodeEvent

MAX_PARALLEL = 32


class Need(NamedTuple):
    """Resume once these nodes have values. Unless `tolerant`, their failure is this node's too."""

    nodes: list[Node]
    tolerant: bool = False


class Work(NamedTuple):
    """Resume with the result of this, run on another thread."""

    run: Callable[[Callable[[], object]], Any]
    """It is given a function to call once it has its place in a backend's line."""
    is_in_order: bool = False


Evaluation = Generator[Need | Work, Any, Any]


@dataclass(eq=False, slots=True)
class _Task:
    node: Node
    evaluation: Evaluation
    missing: set[Node] = field(default_factory=set)
    needs: list[str] = field(default_factory=list)
    tolerant: bool = False
    started_at: float = 0.0


_Outcome = tuple[_Task, Any, BaseException | None]


class Scheduler:
    """All bookkeeping happens on the thread that calls `run`."""

    def __init__(
        self, evaluate: Callable[[Node], Evaluation], host: Host, on_idle: Callable[[], object]
    ) -> None:
        self.values: dict[Node, Any] = {}
        self.errors: dict[Node, BaseException] = {}
        self._evaluate, self._host, self._on_idle = evaluate, host, on_idle
        self._tasks: dict[Node, _Task] = {}
        self._waiters: defaultdict[Node, list[_Task]] = defaultdict(list)
        self._ready: deque[_Outcome] = deque()
        self._work: dict[bool, deque[tuple[_Task, Work]]] = {False: deque(), True: deque()}
        self._news: queue.SimpleQueue[_Task | _Outcome] = queue.SimpleQueue()
        self._taking_place: _Task | None = None
        self._num_running = 0

    def run(self, outputs: list[Node]) -> None:
        """After a failure nothing new starts, but what is running may finish and be kept."""
        for node in outputs:
            self._start(node)
        try:
            while True:
                while self._ready:
                    self._advance(*self._ready.popleft())
                failure = next((self.errors[node] for node in outputs if node in self.errors), None)
                self._host.cancellation.check()
                if not self._news.empty():
                    self._hear(self._news.get())
                elif not failure and (work := self._next_work()):
                    self._dispatch(*work)
                elif self._num_running:
                    if self._taking_place is None:
                        self._on_idle()
                    self._hear(self._news.get())
                else:
                    break
        except BaseException:
            self._host.cancellation.request()
            raise
        if failure := failure or self._cycle():
            if isinstance(failure, ContinuumError):
                failure.partial = {node.name: value for node, value in self.values.items()}
            raise failure

    def blame(self, node: Node, error: BaseException) -> BaseException:
        """The error as a run reports it. Interrupts and exits stay what they are."""
        if isinstance(error, Exception) and not isinstance(error, ContinuumError):
            cause, error = error, NodeError(describe(error))
            error.__cause__ = cause
        if isinstance(error, ContinuumError) and error.node is None:
            error.node = node.name
        return error

    def _start(self, node: Node) -> None:
        if node not in self._tasks and node not in self.values and node not in self.errors:
            self._tasks[node] = _Task(node, self._evaluate(node))
            self._ready.append((self._tasks[node], None, None))

    def _advance(self, task: _Task, result: Any, error: BaseException | None) -> None:
        task.started_at = task.started_at or time.time()
        try:
            step = task.evaluation.throw(error) if error else task.evaluation.send(result)
        except StopIteration as stop:
            self.values[task.node] = stop.value
            self._end(task, stop.value, None)
        except Exception as raised:
            self.errors[task.node] = self.blame(task.node, raised)
            self._end(task, None, self.errors[task.node])
        else:
            if isinstance(step, Work):
                self._work[step.is_in_order].append((task, step))
            else:
                self._wait(task, step)

    def _wait(self, task: _Task, need: Need) -> None:
        task.needs += [node.name for node in need.nodes]
        failure = next((self.errors[node] for node in need.nodes if node in self.errors), None)
        if failure and not need.tolerant:
            self._ready.append((task, None, failure))
            return
        missing = [
            n for n in dict.fromkeys(need.nodes) if n not in self.values and n not in self.errors
        ]
        task.missing, task.tolerant = set(missing), need.tolerant
        for node in missing:
            self._waiters[node].append(task)
            self._start(node)
        if not missing:
            self._ready.append((task, None, None))

    def _end(self, task: _Task, value: Any, error: BaseException | None) -> None:
        node = task.node
        del self._tasks[node]
        if error is None or getattr(error, "node", None) == node.name:
            step = value.step if node.kind == "llm" and isinstance(value, Reply) else None
            seconds = time.time() - task.started_at
            self._host.report(
                NodeEvent(
                    node.name, node.kind, task.started_at, seconds, step, error, tuple(task.needs)
                )
            )
        for waiter in self._waiters.pop(node, ()):
            if node in waiter.missing:
                waiter.missing.remove(node)
                is_fatal = error is not None and not waiter.tolerant
                if is_fatal or not waiter.missing:
                    waiter.missing.clear()
                    self._ready.append((waiter, None, error if is_fatal else None))

    def _next_work(self) -> tuple[_Task, Work] | None:
        """Only work that is in order waits for the last such to take its place."""
        if self._num_running < MAX_PARALLEL:
            if self._work[False]:
                return self._work[False].popleft()
            if self._work[True] and self._taking_place is None:
                return self._work[True].popleft()
        return None

    def _dispatch(self, task: _Task, work: Work) -> None:
        def run() -> None:
            task.started_at = time.time()
            try:
                self._news.put((task, work.run(lambda: self._news.put(task)), None))
            except BaseException as error:
                self._news.put((task, None, self.blame(task.node, error)))

        self._num_running += 1
        if work.is_in_order:
            self._taking_place = task
        in_context = contextvars.copy_context().run
        start_thread(threading.Thread(target=in_context, args=[run], name="continuum-node"))

    def _hear(self, news: _Task | _Outcome) -> None:
        """A task by itself has taken its place. With an outcome, it has ended."""
        task = news if isinstance(news, _Task) else news[0]
        if self._taking_place is task:
            self._taking_place = None
        if not isinstance(news, _Task):
            self._ready.append(news)
            self._num_running -= 1

    def _cycle(self) -> InvalidRequest | None:
        """With nothing running, a task that still waits is waiting, in the end, for itself."""
        path: list[Node] = []
        node = next(iter(self._tasks), None)
        while node is not None and node not in path:
            path.append(node)
            node = min(self._tasks[node].missing, key=lambda waited_for: waited_for.name)
        if node is None:
            return None
        names = " -> ".join(member.name for member in [*path[path.index(node) :], node])
        error = InvalidRequest(f"the graph has a cycle: {names}")
        error.node = node.name
        return error
