"""Bedrock's runtime, for the scripted provider."""

import base64
import json
import struct
import zlib

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.providers import KEY, Handler, halves, messages

ACCESS_KEY = "AKIDEXAMPLE"
METRICS = {"inputTokenCount": 40, "outputTokenCount": 5, "invocationLatency": 9}


def is_signed(seen):
    """Whether the signature is the one for the request as it arrived."""
    fields = dict(f.split("=") for f in seen.headers["authorization"].partition(" ")[2].split(", "))
    headers = {name: seen.headers[name] for name in fields["SignedHeaders"].split(";")}
    request = AWSRequest(seen.method, f"http://{headers['host']}{seen.path}", headers, seen.content)
    request.context["timestamp"] = headers["x-amz-date"]
    auth = SigV4Auth(Credentials(ACCESS_KEY, KEY), "bedrock", "us-east-1")
    text = auth.string_to_sign(request, auth.canonical_request(request))
    return auth.signature(text, request) == fields["Signature"]


def converse(turn, number, request):
    blocks = []
    if turn.reasoning:
        pieces = [*({"text": piece} for piece in halves(turn.reasoning)), {"signature": "signed"}]
        thought = {"reasoningText": {"text": turn.reasoning, "signature": "signed"}}
        blocks.append(
            ({"reasoningContent": thought}, None, [{"reasoningContent": p} for p in pieces])
        )
    if turn.text:
        blocks.append(({"text": turn.text}, None, [{"text": p} for p in halves(turn.text)]))
    for index, (name, given) in enumerate(turn.calls):
        call = {"toolUseId": f"tooluse_{number}_{index}", "name": name}
        pieces = [{"toolUse": {"input": piece}} for piece in halves(json.dumps(given))]
        blocks.append(({"toolUse": call | {"input": given}}, {"toolUse": call}, pieces))
    events = [("messageStart", {"role": "assistant"})]
    for index, (_, start, pieces) in enumerate(blocks):
        where = {"contentBlockIndex": index}
        events += [("contentBlockStart", where | {"start": start})] if start else []
        events += [("contentBlockDelta", where | {"delta": piece}) for piece in pieces]
        events.append(("contentBlockStop", where))
    stop = {"stopReason": "tool_use" if turn.calls else "end_turn"}
    usage = {"inputTokens": 50, "outputTokens": 5, "totalTokens": 55}
    rest = {"usage": usage, "metrics": {"latencyMs": 9}}
    message = {"role": "assistant", "content": [block[0] for block in blocks]}
    whole = {"output": {"message": message}} | stop | rest
    return whole, [*events, ("messageStop", stop), ("metadata", rest)]


def invoke(turn, number, request):
    if "anthropic_version" in request:
        whole, events = messages(turn, number, request)
    else:
        whole = {"generation": turn.text, "stop_reason": "stop"}
        whole |= {"prompt_token_count": 50, "generation_token_count": 5}
        events = [{"generation": piece, "stop_reason": None} for piece in halves(turn.text)]
        events.append(whole | {"generation": ""})
    events[-1]["amazon-bedrock-invocationMetrics"] = METRICS
    encoded = (base64.b64encode(json.dumps(event).encode()).decode() for event in events)
    return whole, [("chunk", {"bytes": text}) for text in encoded]


def frame(kind, payload):
    sort = "exception" if kind.endswith("Exception") else "event"
    headers = b"\x04when\x08" + bytes(8)
    for name, value in {f":{sort}-type": kind, ":message-type": sort}.items():
        headers += bytes([len(name)]) + name.encode() + bytes([7, 0, len(value)]) + value.encode()
    content = json.dumps(payload | {"p": "abcdef"}).encode()
    made = struct.pack("!II", 16 + len(headers) + len(content), len(headers))
    made += struct.pack("!I", zlib.crc32(made)) + headers + content
    return made + struct.pack("!I", zlib.crc32(made))


class Bedrock(Handler):
    media_type = "application/vnd.amazon.eventstream"
    failure = ("throttlingException", {"message": "busy"})

    def frame(self, event):
        return frame(*event)

    def writer(self, path):
        return converse if "/converse" in path else invoke if "/invoke" in path else None

    def streams(self):
        return self.path.endswith("-stream")
