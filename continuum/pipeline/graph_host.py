"""Lends a session's tiers to one run of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from continuum.calls import Reply, Request, ReuseStepRecord
from continuum.concurrency import Cancellation
from continuum.errors import ContinuumError, InvalidRequest
from continuum.graph.host import LlmWork, Outline
from continuum.keys import digest
from continuum.metrics.observer import NodeEvent, RunEvent
from continuum.pipeline.arranging import likely_request
from continuum.pipeline.call import Call, make_call
from continuum.pipeline.documents import Documents
from continuum.pipeline.lookup import complete
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.step import make_context
from continuum.pipeline.tool_results import ToolResults
from continuum.policy import ReusePolicyKind
from continuum.protocols import Backend, Context

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Forecast = Callable[[], Sequence[Outline]]


class GraphHost:
    def __init__(
        self,
        runtime: Runtime,
        namespace: str,
        defaults: Mapping[str, Any],
        records: Sequence[list[ReuseStepRecord]],
        loop: AbstractEventLoop | None = None,
    ) -> None:
        self._origin = runtime.origin(namespace)
        self.cancellation = Cancellation()
        self._runtime, self._namespace, self._defaults = runtime, namespace, defaults
        self._records, self._loop = records, loop
        self._tools = ToolResults(runtime, namespace, defaults)
        self._run = runtime.next_step_id()
        self._events: list[NodeEvent] = []
        self._listeners: dict[str, tuple[Backend, Context] | None] = {}
        self._documents: dict[str, tuple[str, Documents | None]] = {}
        """By path, a waiting call's model and unordered parts."""

    def _make_call(self, messages: list[Any], options: Mapping[str, Any]) -> Call:
        options = {**self._defaults, **options}
        return make_call("messages", messages, options, self._namespace, self._runtime.ignored)

    def call(self, work: LlmWork) -> Reply:
        call = self._make_call(work.messages, work.options)
        call.name = call.path = work.path
        call.frame, call.sources, call.run_origin = work.frame, work.sources, self._origin
        call.forecast = partial(self._requests, call.model, work.forecast)
        call.run, call.on_dispatch, call.records = self._run, work.on_dispatch, self._records
        call.coming_documents = partial(self._coming_documents, call.model, work.waiting)
        self._documents.pop(work.path, None)
        return complete(self._runtime, call, self.cancellation)

    def _coming_documents(
        self, model: str, waiting: Callable[[], Mapping[str, Outline]]
    ) -> list[Documents]:
        found = []
        for path, outline in waiting().items():
            with suppress(ContinuumError):
                if (known := self._documents.get(path)) is None:
                    call = self._make_call(*outline)
                    known = self._documents[path] = call.model, call.documents
                if known[0] == model and known[1]:
                    found.append(known[1])
        return found

    def _calls(self, forecast: Forecast) -> Iterator[Call]:
        for outline in forecast():
            with suppress(ContinuumError):  # a faulty node fails in its turn
                call = self._make_call(*outline)
                if call.cache.uses_state:
                    yield call

    def _requests(self, model: str, forecast: Forecast) -> list[Request]:
        requests = []
        for call in self._calls(forecast):
            with suppress(ContinuumError):
                if call.model == model:
                    requests.append(likely_request(self._runtime, call))
        return requests

    def foresee(self, forecast: Forecast) -> None:
        # Only models that the session has already used: naming one may mean downloading it.
        for model, identity in self._runtime.models.in_use().items():
            if model not in self._listeners:
                backend = self._runtime.models.backends.find(model)
                call = self._make_call([], {"model": model})
                call.forecast = partial(self._requests, model, forecast)
                context = make_context(self._runtime, call, identity, self.cancellation)
                is_used = context.policy.kind is not ReusePolicyKind.NEVER
                self._listeners[model] = (backend, context) if backend and is_used else None
            if listener := self._listeners[model]:
                listener[0].foresee(model.partition(":")[2], listener[1])

    def recall_tool(self, key: bytes) -> bytes | None:
        return self._tools.recall(key)

    def remember_tool(self, key: bytes, value: bytes) -> None:
        self._tools.remember(key, value)

    def recall(self, query: str, k: int) -> list[Any]:
        graph, embedder = self._runtime.memory_graph, self._runtime.embedder
        if graph is None or embedder is None:
            raise InvalidRequest(
                "recall needs a memory graph and an embedding provider: open the session with "
                "semantic=True, or call set_memory_graph"
            )
        self._runtime.catch_up()
        return graph.recall(query, embedder, self._namespace, k)

    def read_journal(self, key: bytes) -> bytes | None:
        return self._runtime.journal().get(digest(self._namespace, key))

    def write_journal(self, key: bytes, value: bytes, reply: Reply | None) -> None:
        model = self._runtime.models.in_use().get(reply.step.model, "") if reply else ""
        step_id = reply.step.id if reply else ""
        origin = replace(
            self._origin, model=model, key=bytes.fromhex(reply.step.key if reply else "")
        )
        row = (digest(self._namespace, key), value, self._namespace, model, step_id)
        origin.run(partial(self._runtime.journal().put, *row))

    def resolve(self, awaitable: Any) -> Any:
        import asyncio

        async def wait() -> Any:
            return await awaitable

        if self._loop is None:
            return asyncio.run(wait())
        future = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        self.cancellation.on_request(future.cancel)
        return future.result()

    @contextmanager
    def running(self, run_id: str | None) -> Iterator[None]:
        runtime, started_at = self._runtime, self._runtime.clock()
        event = RunEvent(self._run, run_id, self._namespace, started_at)
        runtime.tell_observer("on_run_start", event)
        try:
            yield
        except BaseException as error:
            event = replace(event, error=error)
            raise
        finally:
            event = replace(event, seconds=runtime.clock() - started_at, nodes=tuple(self._events))
            if runtime.history:
                runtime.history.add_run(event.to_dict(), self._origin)
            runtime.tell_observer("on_run_end", event)

    def report(self, event: NodeEvent) -> None:
        self._events.append(event)
        self._runtime.tell_observer("on_node", event)
