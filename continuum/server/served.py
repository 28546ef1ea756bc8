"""Answers for the session's own models, in OpenAI's shapes."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.pipeline.call import OWN_OPTIONS
from continuum.pipeline.streams import AsyncStream
from continuum.server.answers import EVENTS, JSON, Answer, Refusal
from continuum.session import Session
from continuum.wire import chat
from continuum.wire.dialect import Dialect, Json, event
from continuum.wrap.exchange import reuse_headers, step_headers

COMPLETION_MAX_TOKENS = 16
_ONLY_AS: Json = {"n": 1, "best_of": 1, "echo": False, "suffix": ""}
_ONLY_AS |= {"logprobs": False, "top_logprobs": 0}
_NOT_FROM_A_BODY = OWN_OPTIONS | {"self", "extra_body", "messages", "prompt"}


async def serve(session: Session, model: str, dialect: Dialect, body: Json) -> Answer:
    is_chat = dialect is chat.CHAT
    prompt, options = _arguments(body, dialect)
    head = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": body["model"],
    }
    if not body.get("stream"):
        reply = await (session.achat if is_chat else session.agenerate)(
            prompt, model=model, **options
        )
        said: Json = {"message": reply.message} if is_chat else {"text": reply.text}
        whole = {**head, "choices": [_choice(said, reply.finish_reason)], "usage": _usage(reply)}
        return Answer(200, [JSON, *step_headers(reply.step)], orjson.dumps(whole))

    start = session.stream if is_chat else session.stream_generate
    stream = AsyncStream(start(prompt, model=model, **options))
    first = await anext(stream, None)  # so that a call that fails at once gets its status
    if first is None:
        headers = step_headers(stream.reply.step)
    else:
        headers = reuse_headers(*first.reuse) if first.reuse else reuse_headers("backend", None)
    head["object"] = "chat.completion.chunk" if is_chat else head["object"]
    chunks = _chunks(stream, first, head, is_chat, chat.wants_usage(body))
    await anext(chunks)  # once begun, closing it closes the stream
    return Answer(200, [*EVENTS, *headers], chunks)


def _arguments(body: Json, dialect: Dialect) -> tuple[Any, Json]:
    """With OpenAI's defaults, so a request with no temperature is sampled."""
    options = {name: value for name, value in body.items() if value is not None}
    prompt = options.pop(dialect.prompt_field)
    for name in ("model", "stream", "stream_options"):
        options.pop(name, None)
    for name, neutral in _ONLY_AS.items():
        if options.pop(name, neutral) != neutral:
            raise Refusal(
                400, f"this server takes {name} only as {orjson.dumps(neutral).decode()}", name
            )
    if name := min(options.keys() & _NOT_FROM_A_BODY, default=""):
        raise Refusal(400, f"{name} is not an option; Cache-Control governs caching", name)
    if dialect is chat.COMPLETIONS:
        options.setdefault("max_tokens", COMPLETION_MAX_TOKENS)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise Refusal(400, "this server takes one prompt in a request", "prompt")
            prompt = prompt[0]
    return prompt, {"temperature": 1, **options}


def _choice(said: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}


def _usage(reply: Reply) -> Json:
    step = reply.step
    return reply.usage | usage_of(step.total_tokens, step.output_tokens, step.tokens_saved)


async def _chunks(
    stream: AsyncStream, delta: Delta | None, head: Json, is_chat: bool, has_usage: bool
) -> AsyncGenerator[bytes, None]:
    def chunk(fields: Json, finish_reason: str | None = None) -> bytes:
        said = {"delta": fields} if is_chat else {"text": fields.get("content", "")}
        return event({**head, "choices": [_choice(said, finish_reason)]})

    async with stream:
        yield b""
        if is_chat:
            yield chunk({"role": "assistant"})
        while delta is not None:
            pieces = (delta.text, delta.reasoning, delta.tool_calls)
            named = zip(("content", "reasoning_content", "tool_calls"), pieces, strict=True)
            yield chunk({name: piece for name, piece in named if piece})
            delta = await anext(stream, None)
    reply = stream.reply
    empty = {} if reply.text or reply.tool_calls else {"content": ""}
    last = chunk(empty | (reply.message_fields or {}), reply.finish_reason)
    usage = event({**head, "choices": [], "usage": _usage(reply)}) if has_usage else b""
    yield last + usage + event(chat.DONE)
