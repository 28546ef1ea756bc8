"""A DSPy language model whose calls are a session's steps."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import dspy
import orjson
from dspy import lm15

from continuum.calls import Delta, Reply, has_seed, usage_of
from continuum.errors import BackendError, InvalidRequest
from continuum.session import Session

_PROVIDER_ERRORS = {401: "AuthError", 403: "AuthError", 429: "RateLimitError"}


class _Rollout(NamedTuple):
    """What DSPy knows of a call, and does not tell an engine."""

    id: object
    is_cached: bool
    candidates: Iterator[int]


_rollout: ContextVar[_Rollout | None] = ContextVar("continuum_dspy_rollout", default=None)


class ContinuumLM(dspy.BaseLM):  # type: ignore[misc]
    """`dspy.configure(lm=ContinuumLM(session, "hf:..."))`. The session replaces DSPy's own cache.

    A sampled call's `rollout_id` is its draw. `cache=False` keeps replies out of the store.
    """

    def __init__(self, session: Session, model: str, **options: Any) -> None:
        if not isinstance(session, Session):
            raise InvalidRequest(f"the first argument must be a Session, not {session!r:.80}")
        engines = {"engine": _Engine(session), "async_engine": _AsyncEngine(session)}
        super().__init__(model, **{"num_retries": 0, **options}, **engines)

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        with self._noting(options):
            return super().__call__(prompt, **options)

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        with self._noting(options):
            return await super().acall(prompt, **options)

    @contextmanager
    def _noting(self, options: dict[str, Any]) -> Iterator[None]:
        cache, rollout_id = options.get("cache"), options.get("rollout_id")
        options["cache"] = False
        rollout_id = self.kwargs.get("rollout_id") if rollout_id is None else rollout_id
        is_cached = self.cache if cache is None else cache
        token = _rollout.set(_Rollout(rollout_id, is_cached, itertools.count()))
        try:
            yield
        finally:
            _rollout.reset(token)


class _Base:
    supports_function_calling = True

    def __init__(self, session: Session) -> None:
        self._session = session

    def __deepcopy__(self, memo: object) -> Self:
        """Optimisers copy whole programs, which must go on sharing the session."""
        return self


class _Engine(_Base):
    def complete(self, request: Any) -> Any:
        with _errors():
            return _response(self._session.chat(**_arguments(request)), request)

    def stream(self, request: Any) -> Iterator[Any]:
        parts: dict[object, int] = {}
        with _errors(), self._session.stream(**_arguments(request)) as stream:
            yield lm15.StreamStartEvent(model=request.model)
            for delta in stream:
                yield from _events(delta, parts)
        yield _end(stream.reply, request)


class _AsyncEngine(_Base):
    async def complete(self, request: Any) -> Any:
        with _errors():
            return _response(await self._session.achat(**_arguments(request)), request)

    async def stream(self, request: Any) -> AsyncIterator[Any]:
        parts: dict[object, int] = {}
        with _errors():
            async with self._session.astream(**_arguments(request)) as stream:
                yield lm15.StreamStartEvent(model=request.model)
                async for delta in stream:
                    for event in _events(delta, parts):
                        yield event
        yield _end(stream.reply, request)


def _arguments(request: Any) -> dict[str, Any]:
    compat = lm15.OpenAIChatCompat(max_tokens_field="max_tokens")
    writer = lm15.OpenAIChatLM(api_key="unused", transport=None, compat=compat)
    arguments: dict[str, Any] = orjson.loads(writer.build_request(request, stream=False).body)
    if request.config.top_k is not None:
        arguments["top_k"] = request.config.top_k
    if rollout := _rollout.get():
        if not rollout.is_cached:
            arguments["cache"] = "state"
        if arguments.get("temperature") and (rollout.id is not None or has_seed(arguments)):
            arguments["draw"] = f"{rollout.id!r}/{next(rollout.candidates)}"
    return arguments


def _response(reply: Reply, request: Any) -> Any:
    step = reply.step
    choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
    usage = usage_of(step.total_tokens, step.output_tokens, step.tokens_saved)
    body = {"id": step.id, "object": "chat.completion", "choices": [choice], "usage": usage}
    return lm15.response_from_openai_chat(body, model=request.model)


def _events(delta: Delta, parts: dict[object, int]) -> Iterator[Any]:
    def place(part: object) -> int:
        return parts.setdefault(part, len(parts))

    if delta.reasoning:
        yield lm15.StreamDeltaEvent(lm15.ThinkingDelta(delta.reasoning, place("reasoning")))
    if delta.text:
        yield lm15.StreamDeltaEvent(lm15.TextDelta(delta.text, place("text")))
    for call in delta.tool_calls:
        function = call.get("function") or {}
        names = call.get("id") or None, function.get("name") or None
        piece = lm15.ToolCallDelta(
            function.get("arguments") or "", place(call.get("index")), *names
        )
        yield lm15.StreamDeltaEvent(piece)


def _end(reply: Reply, request: Any) -> Any:
    whole = _response(reply, request)
    return lm15.StreamEndEvent(finish_reason=whole.finish_reason, usage=whole.usage)


@contextmanager
def _errors() -> Iterator[None]:
    """In DSPy's terms, on which its modules decide whether to try again."""
    try:
        yield
    except InvalidRequest as error:
        raise lm15.InvalidRequestError(str(error)) from error
    except BackendError as error:
        general = "InvalidRequestError" if (error.status or 500) < 500 else "ServerError"
        kind = getattr(lm15, _PROVIDER_ERRORS.get(error.status or 0, general))
        raise kind(str(error), status=error.status) from error
