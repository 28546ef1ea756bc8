"""A request for embeddings: a step for each input, and one call for those that miss."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, cast

import orjson

from continuum.calls import Reply
from continuum.concurrency import Cancellation
from continuum.pipeline.call import Foreign
from continuum.pipeline.lookup import Hit, Miss
from continuum.sites import call_site
from continuum.tiers.memo import PendingReplies
from continuum.wire.api import MALFORMED, Json
from continuum.wire.embeddings import Embeddings
from continuum.wire.endpoints import finished
from continuum.wrap.exchange import Host, NotAReply, let_pass, reuse_headers


class Batch:
    """`look_up`; unless it is whole, send `body` and `commit`; then `result`. Always `close`."""

    def __init__(self, api: Embeddings, url: str, headers: Mapping[str, str], body: Json) -> None:
        self._api, self._body, self._is_signed = api, body, "x-amz-date" in headers
        self._foreign = Foreign(*api.read_request(url, headers.items(), body), site=call_site())
        inputs = cast("list[Any]", self._foreign.content)
        self._order = [orjson.dumps(one) for one in inputs]
        self._inputs = dict(zip(self._order, inputs, strict=True))
        self._replies: dict[bytes, Reply] = {}
        self._misses: dict[bytes, Miss] = {}
        self.cancellation = Cancellation()
        self.is_looked_up = False
        self.body: bytes | None = None
        """None is the caller's own."""

    @classmethod
    def of(
        cls, api: Embeddings, url: str, headers: Mapping[str, str], content: bytes, host: Host
    ) -> Self | None:
        """None for a request that is to pass through."""
        with suppress(*MALFORMED, RecursionError):
            if not api.rests_on_state(body := orjson.loads(content)):
                return cls(api, url, headers, body)
        let_pass(api, host)
        return None

    def look_up(self, host: Host) -> None:
        """Only its first miss takes a turn: enough for equal batches, and none can deadlock."""
        for key, one in self._inputs.items():
            self.cancellation.check()
            foreign = self._foreign._replace(content=one, waits=not self._misses)
            if isinstance(found := host.lookup(foreign, self.cancellation), Hit):
                self._replies[key] = found.reply
            else:
                self._misses[key] = found
                found.resume()
                self.cancellation.on_request(found.abandon)
        if self._replies:  # one that cannot be read fails here, before anything is sent
            self._api.join([cast("Json", reply.raw) for reply in self._replies.values()])
            if self._misses and not self._is_signed:
                new = [self._inputs[key] for key in self._misses]
                self.body = orjson.dumps(self._body | {self._api.prompt_field: new})
        self._sent_at = time.perf_counter()
        self.is_looked_up = True

    @property
    def is_whole(self) -> bool:
        return self.is_looked_up and not self._misses

    def commit(self, status: int, content: bytes) -> None:
        sent, parts = list(self._misses) if self.body else self._order, None
        with suppress(*MALFORMED):
            if status == 200:
                split = self._api.split(orjson.loads(content), [self._inputs[key] for key in sent])
                parts = dict(zip(sent, map(self._api.read_reply, split), strict=True))
        if parts is None:
            raise NotAReply("the provider failed, or sent no vector for an input")
        seconds = (time.perf_counter() - self._sent_at) / len(sent)
        (first, awaited), *others = self._misses.items()
        pending = PendingReplies()
        try:
            for key, miss in reversed(others):
                miss.write_with(pending)
                self._replies[key] = miss.commit(replace(finished(parts[key]), seconds=seconds))
        finally:
            pending.write()
        # Last, as equal batches wait for it.
        self._replies[first] = awaited.commit(replace(finished(parts[first]), seconds=seconds))
        self._misses = {}

    def result(self) -> tuple[list[tuple[bytes, bytes]], bytes]:
        """The headers and content, which are the same whichever inputs were stored."""
        api, replies = self._api, [self._replies[key] for key in self._order]
        steps = [reply.step for reply in self._replies.values()]
        last = next((step for step in steps if not step.memo_hit), steps[0])
        own = {"content-type": "application/json", **api.hit_headers(replies[0])}
        headers = [(n.encode(), v.encode()) for n, v in own.items() if last.memo_hit]
        headers += reuse_headers(last.tier, sum(step.tokens_saved for step in steps), last.id)
        return headers, api.render_reply(api.join([cast("Json", reply.raw) for reply in replies]))

    def close(self) -> None:
        self.cancellation.request()
