"""One HTTP request as one step: all of it but the I/O. On a miss it is its own backend."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import compress
from operator import itemgetter
from typing import Any, Protocol, Self

import httpx2
import orjson

from continuum.calls import Reply, ReuseStepRecord
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, CacheMiss, ContinuumError
from continuum.pipeline.call import Foreign
from continuum.pipeline.streams import Stream
from continuum.protocols import Backend, Facts, Finished
from continuum.wire import chat
from continuum.wire.chat import CHAT
from continuum.wire.dialect import MALFORMED, Dialect, Json
from continuum.wire.endpoints import endpoint_identity, finished, keyed_fields, matters
from continuum.wire.messages import MESSAGES
from continuum.wire.responses import RESPONSES
from continuum.wrap.tap import Tap

DIALECTS = (CHAT, RESPONSES, MESSAGES)
AS_IT_IS: dict[str, Any] = {"stream": True, "auth": None, "follow_redirects": False}
"""How the inner client sends: the outer one has applied its auth, and will follow redirects."""

READS_WHOLE = "continuum.reads_whole"
"""An extension of a request, true if its sender will not stream the response."""

_OURS = (b"x-continuum-",)
_FRAMING = (b"content-encoding", b"content-length")
_JSON, _EVENTS = "application/json", "text/event-stream"


class Host(Protocol):
    """The session, as a transport sees it."""

    def relay(self, foreign: Foreign, streams: bool, cancellation: Cancellation) -> Stream: ...

    def replays(self) -> bool: ...


class _NotAReply(BackendError):
    """Ends the step with nothing stored. The caller gets what the provider sent."""


class _Errors:
    """A block within which a step runs."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, ContinuumError) and not isinstance(error, _NotAReply):
            raise _for_sdks(error) from error.__cause__
        return isinstance(error, _NotAReply)


def is_stream(response: httpx2.Response) -> bool:
    return response.status_code == 200 and _EVENTS in response.headers.get("content-type", "")


def needs_no_decoder(response: httpx2.Response) -> bool:
    """Whether its `stream` gives the content as it is, which saves a decoder for each chunk."""
    return not response.is_stream_consumed and "content-encoding" not in response.headers


@lru_cache(maxsize=256)
def _sort_out(header_names: tuple[bytes, ...]) -> tuple[list[bool], bool]:
    """Which of them matter, and whether they sign the body. A client sends the same each time."""
    names = [name.decode("latin-1").lower() for name in header_names]
    return [matters(name) for name in names], "x-amz-date" in names


@lru_cache(maxsize=256)
def _digests(headers: tuple[tuple[bytes, bytes], ...]) -> Mapping[str, str]:
    return keyed_fields(httpx2.Headers(headers).items())


def reuse_headers(
    tier: str, tokens_saved: int | None, step_id: str = ""
) -> list[tuple[bytes, bytes]]:
    values = {"tier": tier, "tokens-saved": tokens_saved, "step": step_id or None}
    return [
        (f"x-continuum-{n}".encode(), str(v).encode()) for n, v in values.items() if v is not None
    ]


def step_headers(step: ReuseStepRecord) -> list[tuple[bytes, bytes]]:
    return reuse_headers(step.tier, step.tokens_saved, step.id)


def dialect_of(request: httpx2.Request, dialects: Sequence[Dialect]) -> Dialect | None:
    path = request.url.path if request.method == "POST" else ""
    for dialect in dialects:
        if path.endswith(dialect.route):
            return dialect
    return None


class Exchange(Backend):
    warns_of_waits = False

    def __init__(self, request: httpx2.Request, dialect: Dialect, body: Json, host: Host) -> None:
        self.request, self._dialect, self._body, self._host = request, dialect, body, host
        self.streams = body.get("stream") is True
        headers, url = request.headers.raw, request.url
        is_keyed, self._is_signed = _sort_out(tuple(map(itemgetter(0), headers)))
        self._keyed_headers = tuple(compress(headers, is_keyed))
        self._endpoint = (
            f"{url.scheme}://{url.netloc.decode()}{url.path.removesuffix(dialect.route)}"
        )

    @classmethod
    def of(cls, request: httpx2.Request, dialect: Dialect, host: Host) -> Self | None:
        """None for a request that is to pass through."""
        with suppress(*MALFORMED, RecursionError):
            body = orjson.loads(request.content)
            prompt = body[dialect.prompt_field]
            is_shaped = isinstance(prompt, str) or (
                isinstance(prompt, list)
                and (dialect.prompt_field == "prompt" or all(type(m) is dict for m in prompt))
            )
            is_shaped = is_shaped and isinstance(body.get("model", ""), str)
            if is_shaped and not dialect.rests_on_state(body):
                return cls(request, dialect, body, host)
        if host.replays():
            why = "it is malformed, or rests on state that the provider keeps"
            raise _for_sdks(CacheMiss(f"a call to {dialect.route} cannot be replayed: {why}"))
        return None

    def step(self, streams: bool, cancellation: Cancellation) -> Stream:
        return self._host.relay(self._foreign(), streams, cancellation)

    def hit(self, reply: Reply, restates_usage: bool = False) -> httpx2.Response:
        whole = reply.raw
        assert whole
        if restates_usage and whole.get("usage"):
            whole["usage"] = chat.as_hit(whole["usage"])
        if self.streams:
            kind, content = _EVENTS, b"".join(self._dialect.replay(whole, self._body))
        else:
            kind, content = _JSON, orjson.dumps(whole)
        headers = [(b"content-type", kind.encode()), *step_headers(reply.step)]
        return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(content))

    def errors(self) -> _Errors:
        return _Errors()

    def _foreign(self) -> Foreign:
        dialect, request, options = self._dialect, self.request, dict(self._body)
        content, model = options.pop(dialect.prompt_field), options.pop("model", "") or "default"
        options.pop("stream", None)
        options.pop("stream_options", None)
        options["<http>"] = {
            "route": dialect.route,
            "headers": _digests(self._keyed_headers),
            "query": keyed_fields(request.url.params.multi_items()) if request.url.query else {},
        }
        kind = "prompt" if dialect.prompt_field == "prompt" else "messages"
        if kind == "messages" and isinstance(content, str):
            options["<http>"]["text"], content = True, [{"role": "user", "content": content}]
        model = f"{dialect.provider}:{model}"
        return Foreign(model, kind, content, options, self, self.warns_of_waits)

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        return endpoint_identity(self._endpoint, model)

    def asking_for_usage(self) -> httpx2.Request | None:
        """The request to try first, if it is a stream that would count no tokens.

        The record and a later plain hit need them. A signed request cannot be changed.
        """
        request, body = self.request, self._body
        if not self.streams or not self._dialect.usage_is_optional or chat.wants_usage(body):
            return None
        given = body.get("stream_options") or {}
        if not isinstance(given, dict) or self._is_signed:
            return None
        content = orjson.dumps({**body, "stream_options": {**given, "include_usage": True}})
        asking = httpx2.Request(
            "POST",
            request.url,
            headers=request.headers,
            stream=httpx2.ByteStream(content),
            extensions=request.extensions,
        )
        asking.headers["content-length"] = str(len(asking.read()))
        return asking

    def tap(self, response: httpx2.Response, hides_usage: bool) -> Tap | None:
        """None for a response that is to be read whole."""
        return Tap(self._dialect, hides_usage) if self.streams and is_stream(response) else None

    def conclude(self, outcome: httpx2.Response | Tap | None) -> Finished:
        """From a response that has been read, or a stream that is over."""
        try:
            if isinstance(outcome, Tap) and outcome.is_whole:
                reply = self._dialect.reply(outcome.assembler.response)
            elif isinstance(outcome, httpx2.Response) and outcome.status_code == 200:
                reply = self._dialect.reply(orjson.loads(outcome.content))
            else:
                raise _NotAReply("the provider failed, or its stream broke off")
            reply.to_json()
        except MALFORMED as error:
            raise _NotAReply(f"the provider's response is no finished reply: {error!r}") from None
        return finished(reply)


def refuses_usage(response: httpx2.Response) -> bool:
    """Of a response that has been read, unless it is a stream."""
    return response.status_code in (400, 422) and b"stream_options" in response.content


def passed_on(
    upstream: httpx2.Response,
    body: httpx2.SyncByteStream | httpx2.AsyncByteStream | None,
    reply: Reply | None,
) -> httpx2.Response:
    """The provider's response, with its own content unless `body` streams it."""
    response = upstream
    outdated: tuple[bytes, ...] = _OURS
    if body or not upstream.request.extensions.get(READS_WHOLE):
        stream, outdated = body or httpx2.ByteStream(upstream.content), _OURS + _FRAMING
        response = httpx2.Response(
            upstream.status_code,
            headers=upstream.headers,
            stream=stream,
            extensions=upstream.extensions,
        )
    for name in {name.lower() for name, _ in response.headers.raw}:
        if name.startswith(outdated):
            del response.headers[name.decode()]
    ours = step_headers(reply.step) if reply else reuse_headers("backend", None) if body else []
    for name, value in ours:
        response.headers[name.decode()] = value.decode()
    return response


def _for_sdks(error: ContinuumError) -> ContinuumError:
    """An SDK reports an error that is not its own as a lost connection, and retries."""
    bases = [("openai", "OpenAIError"), ("anthropic", "AnthropicError")]
    loaded = tuple(filter(None, (getattr(sys.modules.get(sdk), name, None) for sdk, name in bases)))
    kind: type = type(error)
    own = _also(kind, loaded)(*error.args)
    vars(own).update(vars(error))
    return own


@cache
def _also(kind: type[ContinuumError], bases: tuple[type, ...]) -> type[ContinuumError]:
    bases = tuple(base for base in bases if not issubclass(kind, base))
    return type(kind.__name__, (kind, *bases), {"__module__": kind.__module__}) if bases else kind
