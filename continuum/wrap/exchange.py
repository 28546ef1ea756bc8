"""One HTTP request as one step. On a miss it is its own backend, and passes on what comes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cache
from typing import NamedTuple, Protocol

import httpx2
import orjson

from continuum.calls import Delta, Reply, ReuseStepRecord
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, CacheMiss, ContinuumError
from continuum.pipeline.call import Foreign
from continuum.pipeline.streams import Stream
from continuum.protocols import Backend, Context, Events, Facts
from continuum.wire import chat
from continuum.wire.dialect import MALFORMED, Dialect, Json, StreamError, split_events
from continuum.wire.endpoints import endpoint_identity, finished, keyed_fields

Send = Callable[[httpx2.Request], httpx2.Response]
"""Gives a response whose body may still be to read."""

_FRAMING = ("content-encoding", "content-length", "transfer-encoding", "x-continuum-")
_JSON, _EVENTS = "application/json", "text/event-stream"


class Host(Protocol):
    """The session, as a transport sees it."""

    def relay(self, foreign: Foreign, streams: bool, cancellation: Cancellation) -> Stream: ...

    def replays(self) -> bool: ...


class Answer(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes | Stream
    """A stream's deltas have the bytes to pass on, and `Exchange.tail` follows them."""


class _NotAReply(BackendError):
    """Ends the step with nothing stored. The caller gets what the provider sent."""


def is_stream(response: httpx2.Response) -> bool:
    return response.status_code == 200 and _EVENTS in response.headers.get("content-type", "")


def unframed(response: httpx2.Response) -> list[tuple[bytes, bytes]]:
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
    def __init__(self, request: httpx2.Request, dialect: Dialect, body: Json, host: Host) -> None:
        self._request, self._dialect, self._body, self._host = request, dialect, body, host
        self._streams = body.get("stream") is True
        self._upstream: httpx2.Response | None = None
        self.tail = b""
        """A stream's last events, held until the reply is stored: an SDK hangs up on them."""

    @classmethod
    def of(cls, request: httpx2.Request, dialect: Dialect, host: Host) -> Exchange | None:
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

    def answer(self, send: Send, cancellation: Cancellation, restates_usage: bool) -> Answer:
        """Blocks until there is a whole response, or the provider's stream has begun."""
        self._send, reply = send, None
        with self.errors():
            stream = self._host.relay(self._foreign(), self._streams, cancellation)
            for _ in stream:
                if self._upstream is not None and is_stream(self._upstream):
                    headers = unframed(self._upstream) + reuse_headers("backend", None)
                    return Answer(200, headers, stream)
            reply = stream.reply
        ours = step_headers(reply.step) if reply else []
        if (upstream := self._upstream) is not None:
            return Answer(upstream.status_code, unframed(upstream) + ours, upstream.content)
        assert reply and reply.raw
        whole = reply.raw
        if restates_usage and whole.get("usage"):
            whole["usage"] = chat.as_hit(whole["usage"])
        if self._streams:
            kind, content = _EVENTS, b"".join(self._dialect.replay(whole, self._body))
        else:
            kind, content = _JSON, orjson.dumps(whole)
        return Answer(200, [(b"content-type", kind.encode()), *ours], content)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except _NotAReply:
            pass
        except ContinuumError as error:
            raise _for_sdks(error) from error.__cause__

    def _foreign(self) -> Foreign:
        dialect, request, options = self._dialect, self._request, dict(self._body)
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
        return Foreign(f"{dialect.provider}:{model}", kind, content, options, self)

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        url = self._request.url
        base = url.path.removesuffix(self._dialect.route)
        return endpoint_identity(f"{url.scheme}://{url.netloc.decode()}{base}", model)

    def submit(self, request: object, context: Context) -> Events:
        response, hides_usage = self._forward()
        self._upstream = response
        # One that an async client has read is closed already, and has no sync `close`.
        with nullcontext() if response.is_closed else closing(response):
            if self._streams and is_stream(response):
                yield Delta(raw=b"")
                whole = yield from self._pass_on(response.iter_bytes(), hides_usage)
                reply = self._reply(lambda: whole)
            else:
                content = response.read()
                if response.status_code != 200:
                    raise _NotAReply(f"the provider answered with status {response.status_code}")
                reply = self._reply(lambda: orjson.loads(content))
        yield finished(reply)

    def _reply(self, whole: Callable[[], Json]) -> Reply:
        try:
            reply = self._dialect.reply(whole())
            reply.to_json()
        except MALFORMED as error:
            raise _NotAReply(f"the provider's response is no finished reply: {error!r}") from None
        return reply

    def _forward(self) -> tuple[httpx2.Response, bool]:
        """Asks a stream for its usage, which the record and a later plain hit need."""
        request, body = self._request, self._body
        lacks_usage = (
            self._streams and self._dialect.usage_is_optional and not chat.wants_usage(body)
        )
        given = body.get("stream_options") or {}
        if lacks_usage and isinstance(given, dict) and "x-amz-date" not in request.headers:
            content = orjson.dumps({**body, "stream_options": {**given, "include_usage": True}})
            asking = httpx2.Request(
                "POST",
                request.url,
                headers=request.headers,
                stream=httpx2.ByteStream(content),
                extensions=request.extensions,
            )
            asking.headers["content-length"] = str(len(asking.read()))
            response = self._send(asking)
            if response.status_code not in (400, 422) or b"stream_options" not in response.read():
                return response, True
        return self._send(request), False

    def _pass_on(self, chunks: Iterator[bytes], hides_usage: bool) -> Generator[Delta, None, Json]:
        assembler, is_sound = self._dialect.assembler(), True
        for events in split_events(chunks):
            passed = []
            for raw, data in events:
                try:
                    if is_sound and data and not assembler.has_ended:
                        assembler.push(data.decode())
                        raw = b"" if hides_usage and _is_usage_alone(data) else raw
                except (StreamError, *MALFORMED):
                    is_sound = False
                passed.append(raw)
            if is_sound and assembler.has_ended:
                self.tail = b"".join(passed)
                with suppress(httpx2.TransportError):
                    for _ in chunks:  # to the very end, so that the connection can be kept
                        pass
                return assembler.response
            yield Delta(raw=b"".join(passed))
        raise _NotAReply("the provider's stream failed, or broke off before its end")


def _is_usage_alone(data: bytes) -> bool:
    if b'"prompt_tokens"' not in data:
        return False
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
