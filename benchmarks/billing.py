"""A Messages server that bills its input by Anthropic's documented cache rules.

It shares no code with Continuum. A token is four characters of a block's text or JSON.
"""

import json
import math
import threading
import time
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WRITE, READ = 1.25, 0.1
LIFETIME_SECONDS, LOOK_BACK, MAX_BREAKPOINTS = 300, 20, 4


class Refused(Exception):
    pass


def _positions(request):
    """For each block: a hash of the prompt so far, its tokens, and whether it is marked."""
    groups = [("tools", request.get("tools", [])), ("system", request.get("system", []))]
    groups += [(turn["role"], turn["content"]) for turn in request["messages"]]
    state, chars = sha256(request["model"].encode()), 0
    for number, (role, blocks) in enumerate(groups):
        if number == 2:
            state.update(json.dumps([request.get("tool_choice"), request.get("thinking")]).encode())
        for block in [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks:
            bare = {name: value for name, value in block.items() if name != "cache_control"}
            is_marked = "cache_control" in block
            if not bare.get("text", "-").strip() or (is_marked and "thinking" in bare):
                raise Refused("an empty text, or a marked thinking block")
            state.update(json.dumps([number, role, bare]).encode())
            chars += len(bare.get("text") or json.dumps(bare))
            yield state.digest(), math.ceil(chars / 4), is_marked


class Cache:
    def __init__(self, least_tokens=1024, clock=time.monotonic):
        self.least_tokens, self.clock, self.expiries = least_tokens, clock, {}

    def read(self, request):
        """The usage, and the entries that there will be once the response has begun."""
        positions, now = list(_positions(request)), self.clock()
        marks = [n for n, (_, _, is_marked) in enumerate(positions) if is_marked]
        if len(marks) > MAX_BREAKPOINTS:
            raise Refused(f"{len(marks)} blocks have cache_control")
        looked_at = [p for n in marks for p in positions[max(0, n + 1 - LOOK_BACK) : n + 1]]
        found = [(tokens, key) for key, tokens, _ in looked_at if self.expiries.get(key, 0) > now]
        long_enough = [positions[n] for n in marks if positions[n][1] >= self.least_tokens]
        read, key = max(found, default=(0, None))
        cached = max((tokens for _, tokens, _ in long_enough), default=0)
        usage = {
            "input_tokens": positions[-1][1] - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
        }
        return usage, [key, *(key for key, _, _ in long_enough)]

    def write(self, keys):
        self.expiries |= dict.fromkeys(filter(None, keys), self.clock() + LIFETIME_SECONDS)


def cost(usage):
    """In tokens at the plain price."""
    written, read = usage["cache_creation_input_tokens"], usage["cache_read_input_tokens"]
    return usage["input_tokens"] + WRITE * written + READ * read


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            usage, keys = self.server.cache.read(request)
        except Refused as refusal:
            self.server.refusals.append(str(refusal))
            return self.answer(400, {"type": "error", "error": {"message": str(refusal)}})
        time.sleep(self.server.prefill_seconds)
        self.server.cache.write(keys)
        self.server.usages.append(usage)
        message = {"id": "msg", "type": "message", "role": "assistant", "model": request["model"]}
        message |= {"content": [{"type": "text", "text": "Noted."}], "stop_reason": "end_turn"}
        return self.answer(200, message | {"usage": usage | {"output_tokens": 2}})

    def answer(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


class BillingServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, least_tokens=1024, prefill_seconds=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache, self.prefill_seconds = Cache(least_tokens), prefill_seconds
        self.usages, self.refusals = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
