"""A group that prefills for others, and sends them the state."""

from __future__ import annotations

import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import TYPE_CHECKING, Any

from continuum.backends.parallel.executor import GroupPool
from continuum.backends.parallel.rpc import (
    HEARTBEAT_SECONDS,
    VERSION,
    Connection,
    block_keys,
    parse_address,
)
from continuum.backends.standalone import Standalone
from continuum.calls import Request
from continuum.context.spec import StateSpec, pages_for
from continuum.errors import ContinuumError, InvalidRequest, describe
from continuum.protocols import Context, Finished
from continuum.transfer import CacheState, TransferError, create_cache_formatter
from continuum.transfer.distributed import host_store

if TYPE_CHECKING:
    from continuum.backends.parallel.backend import ParallelBackend
    from continuum.backends.parallel.model import GroupModel

MAX_LINKS = 64
MAX_TIMEOUT = 600.0


class PrefillServer(ThreadingTCPServer):
    """Serves `models` (hub names or folders) from a cache of `memory`, on rank 0.

    It serves on threads of its own until it is closed, and trusts whoever connects.
    """

    allow_reuse_address = True
    request_queue_size = 128

    def __init__(
        self,
        backend: ParallelBackend,
        models: Sequence[str],
        address: str = "127.0.0.1:0",
        memory: int | str = "2GB",
    ) -> None:
        self._backend, self._standalone = backend, Standalone(backend, memory)
        self._names = {}
        for name in [models] if isinstance(models, str) else models:
            self._names[fingerprint := self._standalone.identify(name)] = name
            backend.open(name, self._standalone.context(name, fingerprint, ""))
        self._links: dict[str, None] = {}  # the last used comes last
        self._sending = threading.Lock()
        host, port = parse_address(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), BaseRequestHandler)
        except OSError as error:
            raise InvalidRequest(f"cannot listen on {address}: {error}") from error
        self.address = f"{address.rpartition(':')[0]}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[HEARTBEAT_SECONDS], daemon=True).start()

    def close(self) -> None:
        """Finishes the calls in progress."""
        self.shutdown()
        self.server_close()

    def __exit__(self, *error: object) -> None:
        self.close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with closing(Connection(request, timeout=10)) as connection, suppress(OSError):
            try:
                asked = connection.receive()
                if asked.get("version") != VERSION:
                    raise TransferError(f"it speaks version {VERSION}, not {asked.get('version')}")
                request.settimeout(timeout := min(asked["timeout"], MAX_TIMEOUT))
                methods = {"prefill": self._prefill, "send": self._send, "clear": self._clear}
                methods[asked["matter"]](connection, {**asked, "timeout": timeout})
            except Exception as error:
                connection.send(
                    error=str(error) if isinstance(error, ContinuumError) else describe(error)
                )

    def _admit(self, asked: dict[str, Any]) -> tuple[GroupModel, StateSpec, Context]:
        """Refuses another model or a layout that does not fit, before any work is done."""
        if (name := self._names.get(asked["model"])) is None:
            served = ", ".join(self._names.values())
            raise TransferError(f"it does not have this model; it has {served}")
        context = self._standalone.context(name, asked["identity"], asked["namespace"])
        model, spec = self._backend.open(name, context)
        theirs = CacheState.from_dict(asked["layout"])
        if reason := create_cache_formatter().why_unsupported(model.executor.layout, theirs):
            raise TransferError(reason)
        return model, spec, context

    def _prefill(self, connection: Connection, asked: dict[str, Any]) -> None:
        model, spec, context = self._admit(asked)
        name = self._names[asked["model"]]
        request = Request(name, [], {"max_tokens": 1, "temperature": 0}, asked["tokens"])
        seq = model.prepare(request, context, self._backend.threads)
        seq.resume_points = set(map(int, asked["resume_points"]))
        with _heartbeats(connection, context.cancellation.request):
            *_, end = model.start(seq, spec)
        assert isinstance(end, Finished) and end.state
        connection.send(
            state=asdict(end.state),
            **{name: getattr(end, name) for name in ("prefix_hit_len", "compute_steps")},
            **{name: getattr(end, name) for name in ("seconds", "seconds_saved")},
        )

    def _send(self, connection: Connection, asked: dict[str, Any]) -> None:
        """Offers what is cached of the prompt. Nothing was kept for it since its prefill."""
        model, spec, context = self._admit(asked)
        cache, namespace, tokens = model.cache(context, spec), context.namespace, asked["tokens"]
        with cache.lock:
            match, plan = cache.match(namespace, tokens), cache.plan(namespace, tokens)
            length, checkpoint = cache.resume_point(tokens, match, plan)
            lease = cache.lease_prefix(namespace, tokens[:length])
        try:
            state = {
                "model": asked["model"],
                "namespace": namespace,
                "keys": block_keys(tokens[:length]),
                "blocks": [page.block.handle for page in lease.items[: pages_for(length)]],
                "state": checkpoint and checkpoint.block.handle,
            }
            with self._linked(connection, asked) as link:
                executor = model.executor
                offer = {"layout": asdict(executor.layout), "arithmetic": executor.arithmetic}
                connection.send(length=length, link=link, **offer)
                if connection.receive()["accepts"]:
                    assert isinstance(cache.pool, GroupPool)
                    cache.pool.transfer(True, link, CacheState.from_dict(asked["layout"]), state)
                    self._links[link["name"]] = None
        finally:
            lease.release()

    @contextmanager
    def _linked(self, connection: Connection, asked: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The caller's link if it is still sound, else a place to make one. One sends at a time."""
        if not self._sending.acquire(timeout=asked["timeout"]):
            raise TransferError("it is busy sending to another group")
        try:
            link = {"name": asked["link"], "timeout": asked["timeout"]}
            if self._links.pop(link["name"], False) is False:
                store = host_store(connection.socket.getsockname()[0], timeout=asked["timeout"])
                link |= {"name": secrets.token_hex(8), "host": store.host, "port": store.port}
            self._links = dict.fromkeys(list(self._links)[1 - MAX_LINKS :])
            yield link | {"living": [*self._links, link["name"]]}
        finally:
            self._sending.release()

    def _clear(self, connection: Connection, asked: dict[str, Any]) -> None:
        self._standalone.cache.clear(namespace=asked["namespace"], model=asked["identity"])
        connection.send()


@contextmanager
def _heartbeats(connection: Connection, on_hang_up: Callable[[], object]) -> Iterator[None]:
    has_ended = threading.Event()

    def beat() -> None:
        try:
            while not has_ended.wait(HEARTBEAT_SECONDS):
                connection.heartbeat()
        except OSError:
            on_hang_up()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
