"""A scripted provider on loopback. Its responses and streams are written out here, not derived."""

import json
import select
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-5ecret-0123456789"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@dataclass
class Turn:
    """What the provider does with one request."""

    text: str | None = None
    """By default "reply N" for the N-th request."""
    reasoning: str = ""
    calls: tuple = ()
    """Pairs of a tool's name and its arguments."""
    cached: int = 0
    status: int = 200
    error: str = "it failed"
    headers: dict = field(default_factory=dict)
    body: bytes | None = None
    breaks: str | None = None
    """After two events: "reset", "end" (cleanly) or "error" (an error event)."""
    hold: threading.Event | None = None
    hold_after: int = 0
    """How many events go out before `hold` is waited for."""


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict
    content: bytes
    at: float
    has_left: bool = False
    method: str = "POST"


RICH = {
    "text": "Let me look, café ☕.",
    "reasoning": "Two cities, so two calls.",
    "calls": (("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})),
}


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def chat(turn, number, request):
    head = {"id": f"chatcmpl-{number}", "created": 7, "model": "m-1", "system_fingerprint": "fp"}
    usage = {"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 55}
    usage["prompt_tokens_details"] = {"cached_tokens": turn.cached}
    message = {"role": "assistant", "content": turn.text or None, "refusal": None}
    deltas = [{"role": "assistant", "content": "" if turn.text else None, "refusal": None}]
    deltas += [{"reasoning_content": piece} for piece in halves(turn.reasoning)]
    deltas += [{"content": piece} for piece in halves(turn.text)]
    message |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
    for index, (name, arguments) in enumerate(turn.calls):
        call, text = {"id": f"call_{number}_{index}", "type": "function"}, json.dumps(arguments)
        whole = call | {"function": {"name": name, "arguments": text}}
        message.setdefault("tool_calls", []).append(whole)
        pieces = [call | {"function": {"name": name, "arguments": ""}}]
        pieces += [{"function": {"arguments": piece}} for piece in halves(text)]
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
    going = {"index": 0, "logprobs": None, "finish_reason": None}
    ended = going | {"finish_reason": "tool_calls" if turn.calls else "stop"}
    if "prompt" in request:
        kind = chunk_kind = "text_completion"
        choice = ended | {"text": turn.text}
        choices = [*(going | {"text": piece} for piece in halves(turn.text)), ended | {"text": ""}]
    else:
        kind, chunk_kind = "chat.completion", "chat.completion.chunk"
        choice = ended | {"message": message}
        choices = [*(going | {"delta": delta} for delta in deltas), ended | {"delta": {}}]
    events = [head | {"object": chunk_kind, "choices": [one]} for one in choices]
    if request.get("stream_options", {}).get("include_usage"):
        events.append(head | {"object": chunk_kind, "choices": [], "usage": usage})
    return head | {"object": kind, "choices": [choice], "usage": usage}, [*events, "[DONE]"]


def messages(turn, number, request):
    blocks = []
    if turn.reasoning:
        pieces = [{"type": "thinking_delta", "thinking": p} for p in halves(turn.reasoning)]
        pieces.append({"type": "signature_delta", "signature": "signed"})
        empty = {"type": "thinking", "thinking": "", "signature": ""}
        blocks.append((empty, pieces, empty | {"thinking": turn.reasoning, "signature": "signed"}))
    if turn.text:
        pieces = [{"type": "text_delta", "text": piece} for piece in halves(turn.text)]
        blocks.append(({"type": "text", "text": ""}, pieces, {"type": "text", "text": turn.text}))
    for index, (name, given) in enumerate(turn.calls):
        empty = {"type": "tool_use", "id": f"toolu_{number}_{index}", "name": name, "input": {}}
        pieces = [
            {"type": "input_json_delta", "partial_json": p} for p in halves(json.dumps(given))
        ]
        blocks.append((empty, pieces, empty | {"input": given}))
    usage = {"input_tokens": 40 - turn.cached, "cache_read_input_tokens": turn.cached}
    usage |= {"cache_creation_input_tokens": 10, "output_tokens": 1}
    begun = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "m-1"}
    begun |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
    for index, (empty, pieces, _) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": p} for p in pieces]
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": "tool_use" if turn.calls else "end_turn", "stop_sequence": None}
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}})
    whole = (
        begun | stop | {"content": [b[2] for b in blocks], "usage": usage | {"output_tokens": 5}}
    )
    return whole, [*events, {"type": "message_stop"}]


def responses(turn, number, request):
    items = []
    if turn.reasoning:
        summary = [{"type": "summary_text", "text": turn.reasoning}]
        items.append(
            {"type": "reasoning", "id": "rs", "summary": summary, "encrypted_content": "e"}
        )
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        said = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content}
        items.append(said | {"status": "completed"})
    for index, (name, given) in enumerate(turn.calls):
        call = {"type": "function_call", "id": f"fc_{index}", "call_id": f"call_{number}_{index}"}
        items.append(call | {"name": name, "arguments": json.dumps(given), "status": "completed"})
    usage = {"input_tokens": 50, "output_tokens": 5, "total_tokens": 55}
    usage["input_tokens_details"] = {"cached_tokens": turn.cached}
    begun = {"id": f"resp_{number}", "object": "response", "created_at": 7, "model": "m-1"}
    begun |= {"status": "in_progress", "output": [], "error": None}
    whole = begun | {"status": "completed", "output": items, "usage": usage}
    events = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            empty, at = {"content": []}, at | {"content_index": 0}
            part = {"type": "response.content_part.added", "part": content[0] | {"text": ""}}
            kind, pieces, inner = "output_text", halves(turn.text), [at | part]
        elif item["type"] == "reasoning":
            empty, at = {"summary": []}, at | {"summary_index": 0}
            part = {
                "type": "response.reasoning_summary_part.added",
                "part": summary[0] | {"text": ""},
            }
            kind, pieces, inner = "reasoning_summary_text", halves(turn.reasoning), [at | part]
        else:
            empty, inner = {"arguments": ""}, []
            kind, pieces = "function_call_arguments", halves(item["arguments"])
        events.append(
            {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        )
        events += inner + [at | {"type": f"response.{kind}.delta", "delta": p} for p in pieces]
        field = "arguments" if item["type"] == "function_call" else "text"
        events.append(at | {"type": f"response.{kind}.done", field: "".join(pieces)})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": whole})
    return whole, [event | {"sequence_number": n} for n, event in enumerate(events)]


_ROUTES = {"completions": chat, "messages": messages, "responses": responses}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    media_type = "text/event-stream"
    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}  # noqa: RUF012

    def frame(self, event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()

    def writer(self, path):
        return _ROUTES.get(path.rpartition("/")[2])

    def streams(self):
        return self.seen.body.get("stream")

    def log_message(self, *arguments):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.loads(content) if content.startswith(b"{") else {}
        self.seen = Seen(self.path, headers, body, content, time.time(), method=self.command)
        self.answer(*self.server.take(self.seen))

    do_GET = do_DELETE = do_PUT = do_POST

    def answer(self, number, turn):
        write = self.writer(self.path.partition("?")[0])
        whole, events = write(turn, number, self.seen.body) if write else (self.server.OTHER, [])
        if turn.status != 200:
            whole = {"type": "error", "error": {"message": turn.error, "type": "scripted"}}
        if self.streams() and turn.status == 200 and turn.body is None:
            self._stream(turn, events)
        else:
            self._wait(turn)
            payload = json.dumps(whole).encode() if turn.body is None else turn.body
            self._begin(turn, {"content-type": "application/json", "content-length": len(payload)})
            self.wfile.write(payload)

    def _begin(self, turn, headers):
        self.send_response(turn.status)
        for name, value in (headers | turn.headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _wait(self, turn):
        while turn.hold and not turn.hold.wait(0.005):
            if select.select([self.connection], [], [], 0)[0] or self.server.is_closing:
                self.seen.has_left = True
                raise ConnectionError

    def _stream(self, turn, events):
        self._begin(turn, {"content-type": self.media_type, "transfer-encoding": "chunked"})
        if turn.breaks:
            events = events[:2] + [self.failure] * (turn.breaks == "error")
        for count, data in enumerate(map(self.frame, events)):
            if count == turn.hold_after:
                self._wait(turn)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if turn.breaks == "reset":
            raise ConnectionError
        self.wfile.write(b"0\r\n\r\n")


class Provider(ThreadingHTTPServer):
    """Plays the turns in `script`, and then `rule(seen)` if there is one."""

    request_queue_size = 256
    OTHER = {"object": "list", "data": [{"id": "m-1", "object": "model"}], "input_tokens": 3}  # noqa: RUF012

    def __init__(self, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.seen, self.script, self.rule = [], [], lambda seen: Turn()
        self.is_closing, self._lock = False, threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def take(self, seen):
        with self._lock:
            self.seen.append(seen)
            turn = self.script.pop(0) if self.script else self.rule(seen)
            text = f"reply {len(self.seen)}" if turn.text is None else turn.text
            return len(self.seen), Turn(**{**vars(turn), "text": text})

    def __exit__(self, *error):
        self.is_closing = True
        self.shutdown()
        self.server_close()
