"""One HTTP request as one step: all of it but the I/O. On a miss it is its own backend."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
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
from continuum.wire.dialect import MALFORMED, Dialect, EventSplitter, Json, StreamError
from continuum.wire.endpoints import endpoint_identity, finished, keyed_fields
from continuum.wire.messages import MESSAGES
from continuum.wire.responses import RESPONSES

DIALECTS = (CHAT, RESPONSES, MESSAGES)
AS_IT_IS: dict[str, Any] = {"stream": True, "auth": None, "follow_redirects": False}
"""How the inner client sends: the outer one has applied its auth, and will follow redirects."""

_FRAMING = ("content-encoding", "content-length", "transfer-encoding", "x-continuum-")
_JSON, _EVENTS = "application/json", "text/event-stream"


class Host(Protocol):
    """The session, as a transport sees it."""

    def relay(self, foreign: Foreign, streams: bool, cancellation: Cancellation) -> Stream: ...

    def replays(self) -> bool: ...


class _NotAReply(BackendError):
    """Ends the step with nothing stored. The caller gets what the provider sent."""


def is_stream(response: httpx2.Response) -> bool:
    return response.status_code == 200 and _EVENTS in response.headers.get("content-type", "")


def _unframed(response: httpx2.Response) -> list[tuple[bytes, bytes]]:
    """The headers that still hold once the body has been decoded."""
    pairs = response.headers.raw
    return [(n, v) for n, v in pairs if not n.decode("latin-1").lower().startswith(_FRAMING)]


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
    return next((dialect for dialect in dialects if path.endswith(dialect.route)), None)


class Exchange(Backend):
    warns_of_waits = False

    def __init__(self, request: httpx2.Request, dialect: Dialect, body: Json, host: Host) -> None:
        self.request, self._dialect, self._body, self._host = request, dialect, body, host
        self.streams = body.get("stream") is True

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

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except _NotAReply:
            pass
        except ContinuumError as error:
            raise _for_sdks(error) from error.__cause__

    def _foreign(self) -> Foreign:
        dialect, request, options = self._dialect, self.request, dict(self._body)
        content, model = options.pop(dialect.prompt_field), options.pop("model", "") or "default"
        options.pop("stream", None)
        options.pop("stream_options", None)
        options["<http>"] = {
            "route": dialect.route,
            "headers": keyed_fields(request.headers.items()),
            "query": keyed_fields(request.url.params.multi_items()) if request.url.query else {},
        }
        kind = "prompt" if dialect.prompt_field == "prompt" else "messages"
        if kind == "messages" and isinstance(content, str):
            options["<http>"]["text"], content = True, [{"role": "user", "content": content}]
        model = f"{dialect.provider}:{model}"
        return Foreign(model, kind, content, options, self, self.warns_of_waits)

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        url = self.request.url
        base = url.path.removesuffix(self._dialect.route)
        return endpoint_identity(f"{url.scheme}://{url.netloc.decode()}{base}", model)

    def asking_for_usage(self) -> httpx2.Request | None:
        """The request to try first, if it is a stream that would count no tokens.

        The record and a later plain hit need them. A signed request cannot be changed.
        """
        request, body = self.request, self._body
        if not self.streams or not self._dialect.usage_is_optional or chat.wants_usage(body):
            return None
        given = body.get("stream_options") or {}
        if not isinstance(given, dict) or "x-amz-date" in request.headers:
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


class Tap:
    """Assembles a stream's reply while its bytes go by."""

    def __init__(self, dialect: Dialect, hides_usage: bool) -> None:
        self.assembler, self._splitter = dialect.assembler(), EventSplitter()
        self._hides_usage, self._is_sound = hides_usage, True
        self.tail = b""
        """The last events, held until the reply is stored: an SDK hangs up on them."""

    @property
    def is_whole(self) -> bool:
        return self._is_sound and self.assembler.has_ended

    def feed(self, chunk: bytes) -> bytes:
        """What may be passed on now. An empty chunk is the end."""
        passed, assembler = [], self.assembler
        for raw, data in self._splitter.feed(chunk):
            try:
                if data and self._is_sound and not assembler.has_ended:
                    assembler.add(text := data.decode())
                    if self._hides_usage and '"prompt_tokens"' in text and _is_usage_alone(text):
                        continue
            except (StreamError, *MALFORMED):
                self._is_sound = False
            passed.append(raw)
        if self.is_whole or not chunk:
            self.tail += b"".join(passed)
            return b""
        return b"".join(passed)

    def take_tail(self) -> bytes:
        tail, self.tail = self.tail, b""
        return tail


def refuses_usage(response: httpx2.Response) -> bool:
    """Of a response that has been read, unless it is a stream."""
    return response.status_code in (400, 422) and b"stream_options" in response.content


def passed_on(
    upstream: httpx2.Response,
    body: httpx2.SyncByteStream | httpx2.AsyncByteStream | None,
    reply: Reply | None,
) -> httpx2.Response:
    """The provider's response, with its own content unless `body` streams it."""
    ours = step_headers(reply.step) if reply else reuse_headers("backend", None) if body else []
    stream = body or httpx2.ByteStream(upstream.content)
    return httpx2.Response(upstream.status_code, headers=_unframed(upstream) + ours, stream=stream)


def _is_usage_alone(data: str) -> bool:
    chunk = orjson.loads(data)
    return bool(chunk.get("usage")) and not chunk.get("choices")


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
