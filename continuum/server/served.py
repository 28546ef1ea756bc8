"""Answers for the session's own models."""

from __future__ import annotations

from collections.abc import AsyncGenerator

from continuum.calls import Delta
from continuum.pipeline.call import OWN_OPTIONS
from continuum.pipeline.streams import AsyncStream
from continuum.server.answers import JSON, Answer
from continuum.session import Session
from continuum.wire.api import Api, Json, Refusal, Translation
from continuum.wrap.exchange import reuse_headers, step_headers

_NOT_FROM_A_BODY = OWN_OPTIONS | {"self", "extra_body", "messages", "prompt"}


async def serve(session: Session, model: str, api: Api, path: str, body: Json) -> Answer:
    call, is_chat = api.translate(body), api.kind == "messages"
    if name := min(call.options.keys() & _NOT_FROM_A_BODY, default=""):
        raise Refusal(400, f"{name} is not an option; Cache-Control governs caching", name)
    if not api.streams(path, body):
        ask = session.achat if is_chat else session.agenerate
        reply = await ask(call.prompt, model=model, **call.options)
        return Answer(200, [JSON, *step_headers(reply.step)], api.render_reply(call.whole(reply)))

    start = session.stream if is_chat else session.stream_generate
    stream = AsyncStream(start(call.prompt, model=model, **call.options))
    first = await anext(stream, None)  # so that a call that fails at once gets its status
    if first is None:
        headers = step_headers(stream.reply.step)
    else:
        headers = reuse_headers(*first.reuse) if first.reuse else reuse_headers("backend", None)
    chunks = _chunks(stream, first, call, api)
    await anext(chunks)  # once begun, closing it closes the stream
    media_type = (b"content-type", api.framing.media_type.encode())
    return Answer(200, [media_type, (b"cache-control", b"no-cache"), *headers], chunks)


async def _chunks(
    stream: AsyncStream, delta: Delta | None, call: Translation, api: Api
) -> AsyncGenerator[bytes, None]:
    async with stream:
        yield b""
        yield api.encode(call.opening())
        while delta is not None:
            yield api.encode(call.events(delta))
            delta = await anext(stream, None)
    yield api.encode(call.closing(stream.reply))
