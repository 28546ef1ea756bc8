"""A provider that answers at once with the last message, in a process of its own."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import orjson
import uvicorn

USAGE = {"prompt_tokens": 500, "completion_tokens": 20, "total_tokens": 520}


async def app(scope, receive, send):
    content, has_more = b"", True
    while has_more:
        message = await receive()
        content, has_more = content + message.get("body", b""), message.get("more_body")
    if message["type"] != "http.request":
        return
    request = orjson.loads(content)
    text, head = request["messages"][-1]["content"], {"id": "echo", "created": 1, "model": "echo"}
    if request.get("stream"):
        deltas = [{"role": "assistant"}, *({"content": w} for w in text.splitlines(True))]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
        chunks = [{"choices": [choice]} for choice in choices]
        chunks += [{"choices": [], "usage": USAGE}] * ("stream_options" in request)
        head["object"] = "chat.completion.chunk"
        events = [*(orjson.dumps(head | chunk) for chunk in chunks), b"[DONE]"]
        kind, body = b"text/event-stream", b"".join(b"data: %s\n\n" % event for event in events)
    else:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}}
        whole = {"choices": [choice | {"finish_reason": "stop"}], "usage": USAGE}
        kind, body = b"application/json", orjson.dumps(head | whole | {"object": "chat.completion"})
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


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
