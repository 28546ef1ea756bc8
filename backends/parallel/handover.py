"""The decoding group's side: has another prefill a prompt, then takes the state over.

The caller's thread waits for the prefill, so the engine decodes on. The engine's own thread only
receives, once the job has its pages. Whatever fails, the prompt is computed here.
"""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

from continuum.backends.local.job import Job
from continuum.backends.parallel.network import GroupNetwork, GroupPool
from continuum.backends.parallel.stats import GroupStats
from continuum.backends.parallel.talk import VERSION, Talk, block_keys, parse_address
from continuum.calls import Delta, Reason, Tier, usage_of
from continuum.context import PAGE_TOKENS, ContextCacheRequest, Hold, StateSpec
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
        self._trouble: str | None = None
        self._resumes_at = 0.0

    @property
    def is_shunned(self) -> bool:
        return time.monotonic() < self._resumes_at

    @contextmanager
    def asking(self, matter: str, **details: Any) -> Iterator[Talk]:
        with closing(
            Talk(socket.create_connection((self.host, self._port), self.timeout), self.timeout)
        ) as talk:
            talk.say(version=VERSION, matter=matter, timeout=self.timeout, **details)
            yield talk

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        """A failure costs a warning. After a time-out, the group is left alone for another."""
        began = time.monotonic()
        try:
            yield
        except (TransferError, OSError) as error:
            self.stats.add(failed_handovers=1)
            if time.monotonic() - began >= self.timeout:
                self._resumes_at = time.monotonic() + self.timeout
            if str(error) != self._trouble:
                self._trouble = str(error)
                warn(f"prefilling here, since the group at {self.address} failed: {error}")

    def succeeded(self, num_tokens: int, size_bytes: int) -> None:
        self._trouble = None
        self.stats.add(tokens_received=num_tokens, bytes_received=size_bytes)

    def clear(self, namespace: str | None, model: str | None) -> None:
        try:
            with self.asking("clear", namespace=namespace, identity=model) as talk:
                talk.hear()
        except (TransferError, OSError) as error:
            warn(f"the group at {self.address} could not be told to forget: {error}")


class Handover(StateStore):
    """One job's layer tier: the session's own, and beyond it the prefilling group."""

    def __init__(self, peer: Prefiller, job: Job, network: GroupNetwork, model: str) -> None:
        self._peer, self._network, self._layers = peer, network, job.context.layers
        self._about: dict[str, Any] = {
            "model": model,
            "identity": job.context.identity,
            "namespace": job.context.namespace,
            "layout": asdict(network.layout),
            "tokens": job.prompt,
        }
        self._prefill: dict[str, Any] = {}
        self._has_received = False

    def prefill(self, job: Job) -> bool:
        points = sorted(job.resume_points)
        with (
            self._peer.forgiving(),
            self._peer.asking("prefill", resume_points=points, **self._about) as talk,
        ):
            self._prefill = talk.hear(on_beat=job.context.cancellation.check)
        return bool(self._prefill)

    def restore(self, request: ContextCacheRequest, slot: int) -> bool:
        is_sound = self._layers.restore(request, slot) if self._layers else True
        lacking_tokens = len(self._about["tokens"]) - 1 - request.computed_length(slot)
        if lacking_tokens > 0 and not self._peer.is_shunned:
            with self._peer.receiving, self._peer.forgiving():
                self._receive(request, slot)
        return is_sound

    def _receive(self, request: ContextCacheRequest, slot: int) -> None:
        peer, pool, had = self._peer, request.coordinator.pool, request.computed_length(slot)
        assert isinstance(pool, GroupPool)
        link, peer.link = peer.link, None  # only a transfer that ends well leaves it sound
        with peer.asking("send", link=link, **self._about) as talk:
            offer = talk.hear()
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
                talk.say(accepts=True)
                size_bytes = pool.transfer(
                    False,
                    offer["link"] | {"host": peer.host, "living": [name]},
                    CacheState.from_dict(offer["layout"]),
                    state,
                )
                peer.succeeded(offer["length"] - had, size_bytes)
                return True

            is_exact = offer["arithmetic"] == self._network.arithmetic
            if request.receive(slot, offer["length"], fill, is_exact):
                peer.link, self._has_received = name, True
            else:
                talk.say(accepts=False)

    def honest(self, event: Delta | Finished, is_hybrid: bool) -> Delta | Finished:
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

    def probe(self, spec: StateSpec, namespace: str, tokens: Sequence[int]) -> tuple[int, int]:
        return self._layers.probe(spec, namespace, tokens) if self._layers else (0, 0)

    def save(self, hold: Hold) -> None:
        if self._layers:
            self._layers.save(hold)
        else:
            hold.release()

    def flush(self) -> None:
        if self._layers:
            self._layers.flush()
