"""Ollama's own API, for the scripted provider."""

import json

from tests.support.providers import Handler, halves

_HEAD = {"model": "m", "created_at": "2026-01-01T00:00:00Z"}
_DONE = {"done": True, "done_reason": "stop", "prompt_eval_count": 50, "eval_count": 5}


def chat(turn, number, request):
    calls = [
        {"id": f"call_{index}", "function": {"index": index, "name": name, "arguments": given}}
        for index, (name, given) in enumerate(turn.calls)
    ]
    pieces = [{"thinking": piece} for piece in halves(turn.reasoning)]
    pieces += [{"content": piece} for piece in halves(turn.text)]
    pieces += [{"tool_calls": [call]} for call in calls]
    empty = {"role": "assistant", "content": ""}
    said = {"content": turn.text, "thinking": turn.reasoning, "tool_calls": calls}
    whole = _HEAD | _DONE | {"message": empty | {n: v for n, v in said.items() if v}}
    lines = [_HEAD | {"message": empty | piece, "done": False} for piece in pieces]
    return whole, [*lines, _HEAD | _DONE | {"message": empty}]


def generate(turn, number, request):
    pieces = [{"response": "", "thinking": piece} for piece in halves(turn.reasoning)]
    pieces += [{"response": piece} for piece in halves(turn.text)]
    last = _HEAD | _DONE | {"response": "", "context": [1, 2, 3]}
    whole = (
        last | {"response": turn.text} | ({"thinking": turn.reasoning} if turn.reasoning else {})
    )
    return whole, [*(_HEAD | piece | {"done": False} for piece in pieces), last]


class Ollama(Handler):
    media_type, failure = "application/x-ndjson", {"error": "busy"}

    def frame(self, event):
        return json.dumps(event).encode() + b"\n"

    def writer(self, path):
        return {
            "/api/chat": chat,
            "/api/generate": generate,
            "/api/tags": lambda *_: ({"models": [{"model": "m"}]}, []),
            "/api/show": lambda *_: ({"template": "t", "model_info": {}}, []),
        }.get(path)

    def streams(self):
        return self.path in ("/api/chat", "/api/generate") and self.seen.body.get("stream", True)
