"""The memo, as it keeps what functions return: a graph's pure tools, and memoised ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from continuum.concurrency import Cancellation
from continuum.errors import CacheMiss
from continuum.keys import digest
from continuum.pipeline.runtime import Runtime
from continuum.policy import CacheMode, ReusePolicyKind
from continuum.scope import Scope
from continuum.stored import StoredReply
from continuum.tiers.inflight import Claim


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    key: bytes


class ToolResults:
    """Made when the work begins, so that it stores nothing which is forgotten meanwhile."""

    is_portable = False
    """Whether its keys must hold on other machines."""

    def __init__(self, runtime: Runtime, namespace: str, options: Mapping[str, Any]) -> None:
        self._runtime, self._namespace, self._ttl = runtime, namespace, options.get("ttl")
        self._origin = runtime.origin(namespace)
        is_never = runtime.policy.kind is ReusePolicyKind.NEVER
        self._mode = CacheMode.OFF if is_never else CacheMode(options.get("cache") or "use")
        if runtime.replays_only:
            self._mode = CacheMode.ONLY
        self._claim = Claim()

    @property
    def is_used(self) -> bool:
        return self._runtime.memo is not None and self._mode is not CacheMode.OFF

    def _key(self, key: bytes) -> bytes:
        return digest("tool", self._namespace, key)

    def recall(self, key: bytes) -> bytes | None:
        runtime = self._runtime
        if runtime.memo is None or not self._mode.reads_replies:
            return None
        runtime.catch_up()
        entry = runtime.memo.find(key := self._key(key))
        if not isinstance(entry, StoredReply):
            return None
        if not runtime.replays_only and entry.has_expired(runtime.clock(), self._ttl):
            return None
        runtime.memo.count_use(key)
        return entry.reply

    def remember(self, key: bytes, value: bytes) -> None:
        if (memo := self._runtime.memo) is not None and self._mode.writes_replies:
            now, key = float(self._runtime.clock()), self._key(key)
            expires_at = None if self._ttl is None else now + self._ttl
            entry = StoredReply(key, self._namespace, "tool", "", now, expires_at, value)
            (origin := replace(self._origin)).run(partial(memo.put, entry))
            if origin.forgotten():
                memo.drop(Scope("key", key.hex()))

    # For one call of a memoised function: `look_up`, if that fails `begin` and `commit`, and `end`

    def look_up(self, call: ToolCall, cancellation: Cancellation) -> bytes | None:
        """Waits while an identical call is running."""
        found = self.recall(call.key)
        if found is None and self._mode.reads_replies and self._mode.writes_replies:
            self._runtime.in_flight.take(self._claim, self._key(call.key), cancellation.check)
            cancellation.on_request(self.end)
            found = self.recall(call.key)
        return found

    def begin(self, call: ToolCall) -> None:
        """Raises if the function must not run."""
        if self._mode is CacheMode.ONLY:
            raise CacheMiss(
                f"no stored result for {call.name} with these arguments; if the function or what "
                "it reads has changed, its results have gone with it"
            )

    def commit(self, call: ToolCall, value: bytes) -> None:
        if not self._runtime.is_closed:
            self.remember(call.key, value)

    def end(self) -> None:
        if self._claim.key:
            self._runtime.in_flight.release(self._claim)
