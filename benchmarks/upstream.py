"""A provider that answers at once with the last message, in a process of its own."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import orjson
import uvicorn

USAGE = {"prompt_tokens": 500, "completion_tokens": 20, "total_tokens": 520}


def chat(request, text):
    head = {"id": "echo", "created": 1, "model": "echo"}
    if not request.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": text}}
        whole = {"choices": [choice | {"finish_reason": "stop"}], "usage": USAGE}
        return orjson.dumps(head | whole | {"object": "chat.completion"})
    deltas = [{"role": "assistant"}, *({"content": line} for line in text.splitlines(True))]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    chunks = [{"choices": [choice]} for choice in choices]
    chunks += [{"choices": [], "usage": USAGE}] * ("stream_options" in request)
    head["object"] = "chat.completion.chunk"
    events = [*(orjson.dumps(head | chunk) for chunk in chunks), b"[DONE]"]
    return [b"data: %s\n\n" % event for event in events]


def messages(request, text):
    usage, stop = {"input_tokens": 500, "output_tokens": 20}, {"stop_reason": "end_turn"}
    head = {"id": "echo", "type": "message", "role": "assistant", "model": "echo", "usage": usage}
    if not request.get("stream"):
        return orjson.dumps(head | stop | {"content": [{"type": "text", "text": text}]})
    deltas = [{"type": "text_delta", "text": line} for line in text.splitlines(True)]
    events = [
        {"type": "message_start", "message": head | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]
    return [b"event: %s\ndata: %s\n\n" % (e["type"].encode(), orjson.dumps(e)) for e in events]


async def app(scope, receive, send):
    content, has_more = b"", True
    while has_more:
        message = await receive()
        content, has_more = content + message.get("body", b""), message.get("more_body")
    if message["type"] != "http.request":
        return
    request, answer = orjson.loads(content), messages if "/messages" in scope["path"] else chat
    body = answer(request, request["messages"][-1]["content"])
    if request.get("stream"):  # each event in a chunk of its own, as providers send them
        headers, chunks = [(b"content-type", b"text/event-stream")], body
    else:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        chunks = [body]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for number, chunk in enumerate(chunks, 1):
        await send({"type": "http.response.body", "body": chunk, "more_body": number < len(chunks)})


@contextmanager
def process(*arguments, **options):
    """Python with these arguments, until the block ends."""
    with subprocess.Popen([sys.executable, *arguments], text=True, **options) as running:
        try:
            yield running
        finally:
            running.terminate()


@contextmanager
def upstream():
    """Its base URL."""
    with process(
        "-m", "benchmarks.upstream", stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    ) as running:
        yield running.stdout.readline().strip()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    config = uvicorn.Config(app, lifespan="off", log_level="error", timeout_keep_alive=75)
    uvicorn.Server(config).run([listener])
