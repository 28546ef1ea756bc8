"""Answers for the session's own models."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

import orjson

from continuum.calls import Delta, Reply
from continuum.concurrency import Cancellation
from continuum.pipeline.call import OWN_OPTIONS
from continuum.pipeline.streams import AsyncStream, in_thread
from continuum.server.answers import JSON, Answer
from continuum.server.embeddings import Embedder
from continuum.server.kept import KeptResponses
from continuum.server.settings import Settings
from continuum.session import Session
from continuum.wire.api import Api, Json, Refusal, Translation
from continuum.wire.chat import Chat
from continuum.wire.embeddings import OpenAIEmbeddings
from continuum.wire.messages import MESSAGES
from continuum.wire.responses import RESPONSES
from continuum.wrap.exchange import reuse_headers, step_headers

COUNTING: dict[str, Api] = {
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses/input_tokens": RESPONSES,
}
_NOT_FROM_A_BODY = OWN_OPTIONS | {"self", "extra_body", "messages", "prompt"}


def is_served(api: Api, settings: Settings) -> bool:
    return bool(settings.embedding_models) if isinstance(api, OpenAIEmbeddings) else api.translates


class Served:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._kept = settings, KeptResponses()
        self._embedders = {name: Embedder(each) for name, each in settings.embedding_models.items()}
        self.names = [*settings.models, *self._embedders]
        self._created = time.time()

    def cards(self, provider: str) -> list[Json]:
        """As that provider lists its models."""
        if provider == "anthropic":
            created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created))
            card: Json = {"type": "model", "created_at": created}
            return [{"id": name, "display_name": name, **card} for name in self.names]
        card = {"object": "model", "created": int(self._created), "owned_by": "continuum"}
        return [{"id": name, **card} for name in self.names]

    async def serve(self, session: Session, api: Api, path: str, body: Json) -> Answer:
        """The body names one of `names`."""
        if isinstance(api, OpenAIEmbeddings):
            if not (embedder := self._embedders.get(body["model"])):
                message = (
                    f"{body['model']!r} is no embedding model; give one with --embedding-model"
                )
                raise Refusal(400, message, "model")
            return await embedder.serve(session, body)
        if not (model := self._settings.models.get(body["model"])):
            raise Refusal(400, f"{body['model']!r} is served only at /v1/embeddings", "model")
        namespace = session.cache_namespace()
        if api is RESPONSES:
            body = self._kept.spelled_out(namespace, body, self._settings.max_body_bytes)
        call = api.translate(body, model)
        if name := min(call.options.keys() & _NOT_FROM_A_BODY, default=""):
            raise Refusal(400, f"{name} is not an option; Cache-Control governs caching", name)
        if "n" in call.options and not isinstance(api, Chat):
            raise Refusal(400, "n is an option only of chat and text completions", "n")
        if path in COUNTING:
            count = partial(session.count_tokens, call.prompt, model=model, **call.options)
            kind = {"object": "response.input_tokens"} if api is RESPONSES else {}
            total = await in_thread(count, Cancellation())
            return Answer(200, [JSON], orjson.dumps({**kind, "input_tokens": total}))

        def keep(reply: Reply) -> None:
            if api is RESPONSES:
                self._kept.keep(namespace, body["input"], call.whole(reply))

        is_chat = api.kind == "messages"
        if api.streams(path, body):
            start = session.stream if is_chat else session.stream_generate
            stream = AsyncStream(start(call.prompt, model=model, **call.options))
            return await _streamed(stream, call, api, keep)
        ask = session.achat if is_chat else session.agenerate
        keep(reply := await ask(call.prompt, model=model, **call.options))
        return Answer(200, [JSON, *step_headers(reply.step)], api.render_reply(call.whole(reply)))


async def _streamed(
    stream: AsyncStream, call: Translation, api: Api, on_reply: Callable[[Reply], None]
) -> Answer:
    async def chunks(delta: Delta | None) -> AsyncGenerator[bytes, None]:
        async with stream:
            yield b""
            yield api.encode(call.opening())
            while delta is not None:
                yield api.encode(call.events(delta))
                delta = await anext(stream, None)
        ending = api.encode(call.closing(stream.reply))
        on_reply(stream.reply)
        yield ending

    first = await anext(stream, None)  # so that a call that fails at once gets its status
    if first is None:
        headers = step_headers(stream.reply.step)
    else:
        headers = reuse_headers(*first.reuse) if first.reuse else reuse_headers("backend", None)
    await anext(body := chunks(first))  # once begun, closing it closes the stream
    media_type = (b"content-type", api.framing.media_type.encode())
    return Answer(200, [media_type, (b"cache-control", b"no-cache"), *headers], body)
