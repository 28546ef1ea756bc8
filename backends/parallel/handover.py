"""The decoding group's side: has another prefill a prompt, then takes the state over.

The caller's thread waits for the prefill, so the engine decodes on. The engine's own thread only
receives, once the sequence has its pages. Whatever fails, the prompt is computed here.
"""

from __future__ import annotations

import socket
import threading
import time
from collections import abc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

from continuum.backends.local.engine.sequence import Sequence
from continuum.backends.parallel.executor import GroupExecutor, GroupPool
from continuum.backends.parallel.rpc import VERSION, Connection, block_keys, parse_address
from continuum.backends.parallel.stats import GroupStats
from continuum.calls import Delta, Reason, Tier, usage_of
from continuum.context import PAGE_TOKENS, ContextCacheRequest, Lease, StateSpec
from continuum.errors import warn
from continuum.protocols import Finished, Probe, StateStore
from continuum.transfer import CacheState, TransferError


class Prefiller:
    """The group at `address`."""

    def __init__(self, address: str, timeout: float, min_tokens: int, stats: GroupStats) -> None:
        self.address, self.timeout, self.min_tokens = address, timeout, min_tokens
        self.host, self._port = parse_address(address)
        self.stats = stats
        self.link: str | None = None
        self.receiving = threading.Lock()
        self._last_error: str | None = None
        self._resumes_at = 0.0

    @property
    def is_backing_off(self) -> bool:
        return time.monotonic() < self._resumes_at

    @contextmanager
    def calling(self, method: str, **details: Any) -> Iterator[Connection]:
        sock = socket.create_connection((self.host, self._port), self.timeout)
        with closing(Connection(sock, self.timeout)) as connection:
            connection.send(version=VERSION, matter=method, timeout=self.timeout, **details)
            yield connection

    @contextmanager
    def falling_back(self) -> Iterator[None]:
        """A failure costs a warning. After a time-out, the group is left alone for another."""
        began = time.monotonic()
        try:
            yield
        except (TransferError, OSError) as error:
            self.stats.add(failed_handovers=1)
            if time.monotonic() - began >= self.timeout:
                self._resumes_at = time.monotonic() + self.timeout
            if str(error) != self._last_error:
                self._last_error = str(error)
                warn(f"prefilling here, since the group at {self.address} failed: {error}")

    def succeeded(self, num_tokens: int, size_bytes: int) -> None:
        self._last_error = None
        self.stats.add(tokens_received=num_tokens, bytes_received=size_bytes)

    def clear(self, namespace: str | None, model: str | None) -> None:
        try:
            with self.calling("clear", namespace=namespace, identity=model) as connection:
                connection.receive()
        except (TransferError, OSError) as error:
            warn(f"the group at {self.address} could not be told to forget: {error}")


class Handover(StateStore):
    """One sequence's layer tier: the session's own, and beyond it the prefilling group."""

    def __init__(self, peer: Prefiller, seq: Sequence, executor: GroupExecutor, model: str) -> None:
        self._peer, self._executor, self._layers = peer, executor, seq.context.layers
        self._about: dict[str, Any] = {
            "model": model,
            "identity": seq.context.identity,
            "namespace": seq.context.namespace,
            "layout": asdict(executor.layout),
            "tokens": seq.prompt,
        }
        self._prefill: dict[str, Any] = {}
        self._has_received = False

    def prefill(self, seq: Sequence) -> bool:
        points = sorted(seq.resume_points)
        with (
            self._peer.falling_back(),
            self._peer.calling("prefill", resume_points=points, **self._about) as connection,
        ):
            self._prefill = connection.receive(on_heartbeat=seq.context.cancellation.check)
        return bool(self._prefill)

    def restore(self, request: ContextCacheRequest, slot: int) -> bool:
        is_sound = self._layers.restore(request, slot) if self._layers else True
        lacking_tokens = len(self._about["tokens"]) - 1 - request.computed_length(slot)
        if lacking_tokens > 0 and not self._peer.is_backing_off:
            with self._peer.receiving, self._peer.falling_back():
                self._receive(request, slot)
        return is_sound

    def _receive(self, request: ContextCacheRequest, slot: int) -> None:
        peer, pool, had = self._peer, request.coordinator.pool, request.computed_length(slot)
        assert isinstance(pool, GroupPool)
        link, peer.link = peer.link, None  # only a transfer that ends well leaves it sound
        with peer.calling("send", link=link, **self._about) as connection:
            offer = connection.receive()
            name, first = offer["link"]["name"], had // PAGE_TOKENS

            def fill(pages: list[int], state_handle: int | None) -> bool:
                state = {
                    "model": self._about["model"],
                    "namespace": self._about["namespace"],
                    "keys": block_keys(self._about["tokens"][: offer["length"]]),
                    "blocks": [0] * first + pages,
                    "state": state_handle,
                    "num_cached": first,
                }
                connection.send(accepts=True)
                size_bytes = pool.transfer(
                    False,
                    offer["link"] | {"host": peer.host, "living": [name]},
                    CacheState.from_dict(offer["layout"]),
                    state,
                )
                peer.succeeded(offer["length"] - had, size_bytes)
                return True

            is_exact = offer["arithmetic"] == self._executor.arithmetic
            if request.receive(slot, offer["length"], fill, is_exact):
                peer.link, self._has_received = name, True
            else:
                connection.send(accepts=False)

    def corrected(self, event: Delta | Finished, is_hybrid: bool) -> Delta | Finished:
        """What the other group computed for this call was moved, not saved."""
        if not self._has_received:
            return event
        theirs = self._prefill
        if isinstance(event, Delta):
            saved = min(theirs["prefix_hit_len"], event.reuse[1] if event.reuse else 0)
            tier = (Tier.GDN_STATE if is_hybrid else Tier.PREFIX_KV).value if saved else "backend"
            return replace(event, reuse=(tier, saved))
        saved, usage = min(theirs["prefix_hit_len"], event.prefix_hit_len), event.reply.usage
        usage = usage | usage_of(usage["prompt_tokens"], usage["completion_tokens"], saved)
        found = Probe(**theirs["state"])
        return replace(
            event,
            reply=replace(event.reply, usage=usage),
            state=replace(found, miss=Reason(found.miss)),
            prefix_hit_len=saved,
            compute_steps=event.compute_steps + theirs["compute_steps"],
            seconds=event.seconds - event.seconds_saved + theirs["seconds"],
            seconds_saved=theirs["seconds_saved"],
        )

    def probe(self, spec: StateSpec, namespace: str, tokens: abc.Sequence[int]) -> tuple[int, int]:
        return self._layers.probe(spec, namespace, tokens) if self._layers else (0, 0)

    def save(self, lease: Lease) -> None:
        if self._layers:
            self._layers.save(lease)
        else:
            lease.release()

    def flush(self) -> None:
        if self._layers:
            self._layers.flush()
