"""What one request is to do about the provider's cache, for backends and transports alike."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from hashlib import sha256

import orjson

from continuum.concurrency import Cancellation
from continuum.prompt_cache.breakpoints import Breakpoints, Sent
from continuum.prompt_cache.layouts import has_own_marks, layout_of
from continuum.prompt_cache.warming import WARM_SECONDS, Turn, Warming
from continuum.wire.api import Api, Json

PREFIX_STEP_BYTES = 4096
"""About 1,024 tokens, the least that OpenAI caches."""
_CACHE_UNASKED = ("openai", "gemini")
_BEFORE_THE_PROMPT = ("tools", "instructions", "systemInstruction", "system_instruction")
_REFUSALS = (400, 403, 422)
"""Bedrock answers 403 for a model that has no cache."""
_MAX_REFUSERS = 1024


class PromptCache:
    """What has lately been sent. An `owner` stands for an endpoint, a model and a namespace."""

    def __init__(
        self, splits_text: bool = True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.breakpoints, self.warming = Breakpoints(splits_text, clock), Warming(clock)
        self._clock = clock
        self._refused_until: dict[bytes, float] = {}

    def plan(
        self,
        api: Api,
        model: str,
        body: Json,
        owner: bytes,
        *,
        coming: Sequence[Json] = (),
        goes_on: bool = False,
        is_signed: bool = False,
    ) -> Plan:
        """`body` is left as it is. One of an unexpected shape raises one of `MALFORMED`."""
        if has_own_marks(body):
            return Plan(self)
        if (layout := layout_of(api, model)) is None or is_signed or self.refuses(owner):
            return Plan(self, _steps(api, body, owner) if api.provider in _CACHE_UNASKED else ())
        marked = copy.deepcopy(body)
        sent = self.breakpoints.place(layout, marked, owner, coming, goes_on)
        is_changed = sent.marks or sent.cuts
        changes = {n: v for n, v in marked.items() if v != body[n]} if is_changed else {}
        return Plan(self, sent.prefixes(), changes, sent)

    def refuses(self, owner: bytes) -> bool:
        return self._clock() < self._refused_until.get(owner, 0)

    def note_refusal(self, owner: bytes) -> None:
        if len(self._refused_until) >= _MAX_REFUSERS:
            self._refused_until.clear()
        self._refused_until[owner] = self._clock() + WARM_SECONDS


class Plan:
    """`wait`, send the body with its `changes`, and in any case `end`."""

    def __init__(
        self,
        cache: PromptCache,
        prefixes: Sequence[bytes] = (),
        changes: Json | None = None,
        sent: Sent | None = None,
    ) -> None:
        self._cache, self._turn, self._sent = cache, Turn(prefixes), sent
        self._changes, self._was_refused = changes or {}, False

    @property
    def changes(self) -> Json:
        """The body's fields that have marks."""
        is_refused = self._was_refused or (self._sent and self._cache.refuses(self._sent.owner))
        return {} if is_refused else self._changes

    def wait(self, cancellation: Cancellation) -> None:
        self._cache.warming.enter(self._turn, cancellation)

    async def await_turn(self) -> None:
        await self._cache.warming.aenter(self._turn)

    def drops_marks(self, status: int | None) -> bool:
        """After a marked request has failed: whether to send it again without."""
        self._was_refused = status in _REFUSALS
        return self._was_refused

    def set_unread(self, is_unread: bool) -> None:
        self._cache.warming.set_unread(self._turn, is_unread)

    def end(self, has_written: bool) -> None:
        """When the reply has begun, or never will. Only the first time counts."""
        if self._turn.ended.is_set():
            return
        if self._sent and not has_written:
            self._cache.breakpoints.forget(self._sent)
        elif self._sent and self._was_refused:  # and taken without, so the marks were the cause
            self._cache.note_refusal(self._sent.owner)
        self._cache.warming.leave(self._turn, has_written)


def _steps(api: Api, body: Json, owner: bytes) -> list[bytes]:
    """A digest of the prompt up to each step, for a provider that caches with no marks."""
    prompt = body[api.prompt_field]
    is_chat = api.kind == "messages" and isinstance(prompt, list)
    turns = [(turn.get("role"), turn) for turn in prompt] if is_chat else prompt
    data = orjson.dumps([*map(body.get, (*_BEFORE_THE_PROMPT, "previous_response_id")), turns])
    state, prefixes = sha256(owner), []
    for end in range(PREFIX_STEP_BYTES, len(data) + 1, PREFIX_STEP_BYTES):
        state.update(data[end - PREFIX_STEP_BYTES : end])
        prefixes.append(state.digest())
    return prefixes
