"""The bodies in which a miss is sent, until the provider takes one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress

from continuum.concurrency import Cancellation
from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.pipeline.call import Foreign
from continuum.pipeline.documents import MENTION
from continuum.pipeline.lookup import Miss
from continuum.pipeline.masking import Masking, without_thinking
from continuum.pipeline.streams import in_thread
from continuum.prompt_cache import Plan
from continuum.wire.api import MALFORMED, Api, Json


class Sending:
    """What it adds to a request, the provider may refuse: marks, and the asking for usage."""

    def __init__(
        self, api: Api, headers: Mapping[str, str], body: Json, content: bytes, asks_usage: bool
    ) -> None:
        self._api, self._body, self._content = api, body, content
        self._is_signed = "x-amz-date" in headers  # so it cannot be changed
        self.asks_usage = asks_usage and not self._is_signed
        """The record and a later plain hit need the usage."""
        self._plan: Plan | None = None
        self._is_marked = self._is_arranged = False
        self._masking: Masking | None = None

    def _given(self) -> Json:
        """Not by orjson, which would round a very large integer."""
        body: Json = json.loads(self._content)
        return body

    def _make_plan(self, miss: Miss, foreign: Foreign) -> None:
        if MENTION in self._content and (
            body := miss.arranged(self._given(), self._api.prompt_field)
        ):
            if self._is_signed:
                raise InvalidRequest("a signed request cannot be changed, so it takes no Unordered")
            self._content, self._is_arranged = _dumped(body), True
            self._body = body
        if found := miss.prompt_cache:
            cache, namespace = found
            model, owner = foreign.model.partition(":")[2], digest(namespace, str(foreign.backend))
            with suppress(*MALFORMED, RecursionError):  # it is for the provider to judge
                self._plan = cache.plan(
                    self._api, model, self._given(), owner, is_signed=self._is_signed
                )

    def prepare(self, miss: Miss, foreign: Foreign) -> None:
        """With `prompt_cache`, places the marks, and waits until its prefix is warm."""
        self._masking = miss.masking
        self._make_plan(miss, foreign)
        if self._plan:
            self._plan.wait(miss.cancellation)

    async def aprepare(self, miss: Miss, foreign: Foreign) -> None:
        self._masking = miss.masking
        if miss.prompt_cache or MENTION in self._content:
            await in_thread(lambda: self._make_plan(miss, foreign), Cancellation(), "commit")
        if self._plan:
            await self._plan.await_turn()
            miss.cancellation.check()

    def body(self) -> bytes | None:
        """None is the caller's own."""
        changes = self._plan.changes if self._plan else {}
        asking = self._api.with_usage(self._body) if self.asks_usage else None
        self._is_marked, self.asks_usage = bool(changes), asking is not None
        if asking:
            changes = changes | {n: v for n, v in asking.items() if v is not self._body.get(n)}
        if self._masking and self._masking.has_dropped_thinking:
            messages = (self._given() | changes)["messages"]
            changes = changes | {"messages": without_thinking(messages)}
        return _dumped(self._given() | changes) if changes or self._is_arranged else None

    def tries_again(self, status: int, content: bytes) -> bool:
        """Of a response that was read whole."""
        if self.asks_usage and self._api.refuses_usage(status, content):
            self.asks_usage = False
            return True
        masking = self._masking if "messages" in self._body and not self._is_signed else None
        if masking and masking.drops_thinking(status, content.decode(errors="replace")):
            return True
        if self._plan and self._is_marked and self._plan.drops_marks(status):
            return True
        self.end(has_written=status == 200)
        return False

    def set_unread(self, is_unread: bool) -> None:
        if self._plan:
            self._plan.set_unread(is_unread)

    def saw(self, chunk: bytes) -> None:
        if self._plan and chunk and self._api.has_read_prompt(chunk):
            self._plan.end(has_written=True)

    def end(self, has_written: bool = False) -> None:
        if self._plan:
            self._plan.end(has_written)


def _dumped(body: Json) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
