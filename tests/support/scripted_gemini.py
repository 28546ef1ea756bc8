"""Gemini's generateContent, and Vertex's rawPredict, for the scripted provider."""

import json

from tests.support.providers import Handler, chat, halves, messages


def generate(turn, number, request):
    pieces = [{"text": piece, "thought": True} for piece in halves(turn.reasoning)]
    pieces += [{"text": piece} for piece in halves(turn.text)]
    parts = [{"text": turn.reasoning, "thought": True}] if turn.reasoning else []
    parts += [{"text": turn.text}] if turn.text else []
    calls = [{"functionCall": {"name": name, "args": given}} for name, given in turn.calls]
    if calls:
        calls[0]["thoughtSignature"] = "c2lnbmVk"
    head = {"modelVersion": "m-1", "responseId": f"id-{number}"}
    usage = {"promptTokenCount": 50, "candidatesTokenCount": 3, "thoughtsTokenCount": 2}
    usage |= {"totalTokenCount": 55, "cachedContentTokenCount": turn.cached}

    def saying(parts, **more):
        candidate = {"content": {"parts": parts, "role": "model"}, "index": 0, **more}
        return head | {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 50}}

    events = [saying([part]) for part in pieces + calls]
    events += [saying([{"text": ""}], finishReason="STOP"), head | {"usageMetadata": usage}]
    return saying(parts + calls, finishReason="STOP") | {"usageMetadata": usage}, events


class Gemini(Handler):
    failure = {"error": {"code": 503, "message": "busy", "status": "UNAVAILABLE"}}  # noqa: RUF012

    def frame(self, event):
        if event is self.failure:
            return json.dumps(event, indent=2).encode() + b"\n"
        return f"data: {json.dumps(event)}\r\n\r\n".encode()

    def writer(self, path):
        return generate if path.endswith("enerateContent") else None

    def streams(self):
        return self.path.partition("?")[0].endswith(":streamGenerateContent")


class Vertex(Handler):
    def writer(self, path):
        if "count-tokens" not in path:
            return messages if "/anthropic/" in path else chat
        return None
