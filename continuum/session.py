"""The session: runs calls and graphs through the tiers."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast, overload

from continuum.calls import Message, Reply
from continuum.concurrency import Cancellation
from continuum.context import KVCacheIndex
from continuum.errors import InvalidRequest
from continuum.graph import Graph
from continuum.graph.interpreter import run_graph
from continuum.masks import GivenMasks, masks_of
from continuum.pipeline.call import (
    Call,
    Foreign,
    check_namespace,
    check_own_options,
    make_call,
    make_foreign_call,
)
from continuum.pipeline.controls import Location, SessionControls, of_type
from continuum.pipeline.counting import count_tokens
from continuum.pipeline.fitting import trim
from continuum.pipeline.graph_host import GraphHost
from continuum.pipeline.ignoring import Ignored, names_of
from continuum.pipeline.lookup import Hit, Miss, alookup, complete, lookup, serve
from continuum.pipeline.memoising import F, Settings, memoise
from continuum.pipeline.prefetching import prefetch
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.streams import AsyncStream, Stream, in_thread
from continuum.pipeline.tool_results import ToolResults
from continuum.policy import CacheMode
from continuum.prices import GivenPrices
from continuum.registry import BackendRegistry
from continuum.sites import call_site
from continuum.sizes import parse_size
from continuum.wrap.blocks import StepBlock, Surroundings, surroundings

if TYPE_CHECKING:
    from concurrent.futures import Future

    import httpx2

T = TypeVar("T")
Inputs = Mapping[Any, Any]


class Session(SessionControls):
    """Safe across threads. Built directly, it has tiers 1 and 2 in memory; see also `open`."""

    def __init__(
        self,
        id: str = "default",
        backends: BackendRegistry | None = None,
        max_cache_entries: int | KVCacheIndex = 8192,
        *,
        external_cache: KVCacheIndex | None = None,
        prices: GivenPrices | None = None,
        max_cost: float | None = None,
    ) -> None:
        cache = of_type(KVCacheIndex, external_cache, "external_cache") or max_cache_entries
        runtime = Runtime(
            of_type(str, id, "id") or "",
            of_type(BackendRegistry, backends, "backends") or BackendRegistry(),
            cache,
        )
        runtime.set_money(prices, max_cost)
        super().__init__(runtime)
        self._defaults: Mapping[str, Any] = {}
        self._names_tenant = False

    @classmethod
    def open(
        cls,
        store: Location,
        *,
        id: str = "default",
        backends: BackendRegistry | None = None,
        namespace: str = "",
        semantic: bool | Literal["consensus", "shadow"] = False,
        sampled: Literal["fresh", "replay", "same"] = "fresh",
        ignore: Iterable[str] = (),
        mask: GivenMasks | None = None,
        memory: int | str = "2GB",
        disk: int | str = "20GB",
        blobs: Location | None = None,
        readonly: bool = False,
        clock: Callable[[], float] = time.time,
        prices: GivenPrices | None = None,
        max_cost: float | None = None,
        **call_defaults: Any,
    ) -> Self:
        """A session with the memo and layer tiers, kept in a SQLite file and a folder beside it.

        A `postgresql://` URL is a store for several hosts; its `blobs`, a folder or
        `s3://bucket/prefix`, need naming only once.

        With `cache="only"` and `readonly=True` it replays: no call can reach a backend.

        `ignore` names fields and headers to leave out of the keys. They are still sent.

        `mask` does the same for text: "timestamps", "uuids", "temp_paths" and patterns. Where a
        stored reply quotes such a value, that of the new request is put in its place.

        `prompt_cache=True` has wrapped calls use the provider's own cache, as the backends do.

        `prices` come before the listed ones. Once `max_cost` US dollars are spent, misses raise.
        """
        memory_bytes, disk_bytes = parse_size(memory, "memory"), parse_size(disk, "disk")
        if sampled not in ("fresh", "replay", "same"):
            raise InvalidRequest(f"sampled must be 'fresh', 'replay' or 'same', not {sampled!r}")
        if not isinstance(semantic, bool) and semantic not in ("consensus", "shadow"):
            raise InvalidRequest(
                f"semantic must be True, False, 'consensus' or 'shadow', not {semantic!r}"
            )
        check_own_options(call_defaults)
        if mask is not None and (masks := masks_of(mask)):
            call_defaults["mask"] = masks
        session = cls(id, backends)
        session._namespace, session._defaults = check_namespace(namespace), call_defaults
        runtime = session._runtime
        runtime.replays_only = readonly and call_defaults.get("cache") == CacheMode.ONLY
        runtime.sampled = sampled
        runtime.set_money(prices, max_cost)
        runtime.ignored = Ignored(names) if (names := names_of(ignore)) else None

        def attach() -> None:
            from continuum.store.store import Store

            opened = Store.open(
                store,
                disk_bytes,
                blobs=blobs,
                readonly=readonly,
                tolerates_outages=not runtime.replays_only,
                clock=clock,
            )
            runtime.attach_store(
                opened, memory_bytes, "verify" if semantic is True else semantic or None
            )

        session._open_store(attach)
        return session

    def _open_store(self, attach: Callable[[], None]) -> None:
        attach()

    def rewind(self) -> None:
        """Starts the numbering of draws again, so that sampled calls replay from the first."""
        self._runtime.draws.rewind()

    def using(self, namespace: str | None = None, **call_defaults: Any) -> Self:
        """An unchanging view with its own namespace and defaults, on the same tiers and metrics."""
        check_own_options(call_defaults)
        view = copy.copy(self)
        view._namespace = self._namespace if namespace is None else check_namespace(namespace)
        view._defaults, view._is_view = {**self._defaults, **call_defaults}, True
        view._names_tenant = self._names_tenant or namespace is not None
        return view

    def close(self) -> None:
        """Cancels what is running, finishes writing and frees memory. A view's does nothing."""
        if not self._is_view:
            self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await in_thread(self.close, Cancellation())

    def __repr__(self) -> str:
        return self._runtime.summary().text()

    def _repr_html_(self) -> str:
        return self._runtime.summary().html()

    # Running

    def run(
        self, graph: Graph, inputs: Inputs | None = None, run_id: str | None = None
    ) -> list[Any]:
        """The values of the graph's outputs. `inputs` may give any node's value, by node or name.

        With a `run_id`, every finished node is journalled, and the same id resumes.
        """
        return self._run(graph, inputs, run_id, GraphHost(self._runtime, *self._surroundings()))

    def chat(
        self, messages: Sequence[Message], *, model: str | None = None, **options: Any
    ) -> Reply:
        """The reply to OpenAI-style messages. The model may be left to the session's defaults."""
        return complete(
            self._runtime, self._call("messages", messages, model, options), Cancellation()
        )

    def generate(
        self, prompt: str | Sequence[int], *, model: str | None = None, **options: Any
    ) -> Reply:
        """Continues text or token ids, with no chat template."""
        return complete(self._runtime, self._call("prompt", prompt, model, options), Cancellation())

    def stream(
        self, messages: Sequence[Message], *, model: str | None = None, **options: Any
    ) -> Stream:
        call, cancellation = self._call("messages", messages, model, options), Cancellation()
        return Stream(serve(self._runtime, call, cancellation, True), cancellation)

    def stream_generate(
        self, prompt: str | Sequence[int], *, model: str | None = None, **options: Any
    ) -> Stream:
        call, cancellation = self._call("prompt", prompt, model, options), Cancellation()
        return Stream(serve(self._runtime, call, cancellation, True), cancellation)

    def count_tokens(
        self, messages: Sequence[Message], *, model: str | None = None, **options: Any
    ) -> int:
        """How many tokens the prompt of this chat has on a local model. No weights are loaded."""
        return count_tokens(self._runtime, self._call("messages", messages, model, options))

    async def arun(
        self, graph: Graph, inputs: Inputs | None = None, run_id: str | None = None
    ) -> list[Any]:
        import asyncio

        host = GraphHost(self._runtime, *self._surroundings(), asyncio.get_running_loop())
        return await in_thread(partial(self._run, graph, inputs, run_id, host), host.cancellation)

    async def achat(
        self, messages: Sequence[Message], *, model: str | None = None, **options: Any
    ) -> Reply:
        return await self._await(self._call("messages", messages, model, options))

    async def agenerate(
        self, prompt: str | Sequence[int], *, model: str | None = None, **options: Any
    ) -> Reply:
        return await self._await(self._call("prompt", prompt, model, options))

    def astream(
        self, messages: Sequence[Message], *, model: str | None = None, **options: Any
    ) -> AsyncStream:
        return AsyncStream(self.stream(messages, model=model, **options))

    def trim(
        self,
        messages: Sequence[T],
        *,
        max_tokens: int,
        model: str | None = None,
        count: Callable[[list[T]], int] | None = None,
        **options: Any,
    ) -> list[T]:
        """The messages that fit a prompt of `max_tokens`, cut rarely and at the same places.

        Give the call's `tools`, which take room too. A local model's tokens are counted, and
        others' are estimated unless `count(messages)` gives them.
        """
        model = model or self._surroundings().options.get("model") or "any"
        call = self._call("messages", [], model, options)
        return trim(self._runtime, messages, max_tokens, call, count)

    def prefetch(
        self, messages: Sequence[Message], *, model: str | None = None, **options: Any
    ) -> Future[int]:
        """Has the model read a history as the next call will send it, and returns at once.

        Give that call's `tools`. The future has the number of tokens computed. For a hosted model
        this is a call that is paid for. Callbacks run on the engine's thread, so must make no call.
        """
        return prefetch(self._runtime, self._call("messages", messages, model, options))

    def _call(
        self, kind: str, content: object, model: str | None, options: Mapping[str, Any]
    ) -> Call:
        namespace, defaults, records = self._surroundings()
        options = {**defaults, **options, "model": model or defaults.get("model")}
        call = make_call(kind, content, options, namespace, self._runtime.ignored)
        call.records, call.moment = records, self._runtime.moment
        return call

    def _surroundings(self) -> Surroundings:
        return surroundings(self._runtime, self._namespace, self._names_tenant, self._defaults)

    async def _await(self, call: Call) -> Reply:
        cancellation = Cancellation()
        return await in_thread(partial(complete, self._runtime, call, cancellation), cancellation)

    def _run(
        self, graph: Graph, inputs: Inputs | None, run_id: str | None, host: GraphHost
    ) -> list[Any]:
        outputs = run_graph(graph, inputs, run_id, host)
        self._runtime.metrics.count_run()
        return outputs

    # Other people's clients

    @overload
    def memo(self, function: F, /) -> F: ...
    @overload
    def memo(
        self, /, *, ttl: float | None = None, version: str | None = None, ignore: Iterable[str] = ()
    ) -> Callable[[F], F]: ...
    def memo(
        self,
        function: Any = None,
        /,
        *,
        ttl: float | None = None,
        version: str | None = None,
        ignore: Iterable[str] = (),
    ) -> Any:
        """Stores a plain or async function's results, by its arguments and all that it reads.

        With a `version`, that stands for all but its own code. `ignore` names parameters.
        """
        return memoise(function, self._tool_results, Settings(ttl, version, ignore))

    def _tool_results(self, options: Mapping[str, Any]) -> ToolResults:
        namespace, defaults, _ = self._surroundings()
        return ToolResults(self._runtime, namespace, {**defaults, **options})

    def wrap(self, client: T) -> T:
        """A copy of a provider's client, or of an httpx client, whose model calls are steps."""
        from continuum.wrap.clients import wrap_client

        return wrap_client(client, self)

    def http_client(self, inner: httpx2.Client | None = None) -> httpx2.Client:
        """What `wrap` puts in a client, to hand to a framework. `inner` sends the misses."""
        from continuum.wrap.clients import reusing_client

        return cast("httpx2.Client", reusing_client(self, inner, "Client"))

    def async_http_client(self, inner: httpx2.AsyncClient | None = None) -> httpx2.AsyncClient:
        from continuum.wrap.clients import reusing_client

        return cast("httpx2.AsyncClient", reusing_client(self, inner, "AsyncClient"))

    def step(self, name: str | None = None, **options: Any) -> StepBlock:
        """A block that names and configures the calls within it, and gives their `records`.

        On a view, it also gives them the view's namespace and defaults.
        """
        tenant = self._namespace if self._names_tenant else None
        defaults = self._defaults if self._is_view else {}
        return StepBlock(self._runtime, tenant, defaults, {"name": name, **options})

    def lookup(self, foreign: Foreign, cancellation: Cancellation | None = None) -> Hit | Miss:
        """For integrations: a stored reply, or else the turn to make the call and commit it."""
        return lookup(self._runtime, self._foreign_call(foreign), cancellation or Cancellation())

    async def alookup(self, foreign: Foreign) -> Hit | Miss:
        return await alookup(self._runtime, self._foreign_call(foreign))

    def relay(self, foreign: Foreign, streams: bool, cancellation: Cancellation) -> Stream:
        """`lookup`, for a call that brings its own backend."""
        return Stream(
            serve(self._runtime, self._foreign_call(foreign), cancellation, streams), cancellation
        )

    def _foreign_call(self, foreign: Foreign) -> Call:
        namespace, options, records = self._surroundings()
        call = make_foreign_call(foreign, options, namespace, self._runtime.ignored)
        call.records, call.moment = records, self._runtime.moment
        call.site = call_site() if foreign.site is None else foreign.site
        return call

    def admit_unrecorded(self) -> None:
        """For a model call that is to be sent with no step. Raises once `max_cost` is spent."""
        for limit in self._runtime.limits():
            limit.check()
            limit.cannot_count("calls that pass through", "their usage is not read")

    def replays(self) -> bool:
        """Whether a call made now must be served a stored reply."""
        mode = self._surroundings().options.get("cache")
        return self._runtime.replays_only or mode == CacheMode.ONLY
