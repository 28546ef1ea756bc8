"""One conversation, written in each format of log. A writer gives a file's text."""

import json
from datetime import UTC, datetime
from email.utils import formatdate
from typing import NamedTuple

import yaml

MODEL, START = "claude-sonnet-4-5", 1_790_000_000
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "The next high tide.", "parameters": SCHEMA}
CALLS = [("c1", {"port": "Hull", "days": 2}), ("c2", {"port": "Köln"})]
TURNS = [
    ("user", "When is high tide in Hull and Köln?"),
    ("calls", "I will look."),
    ("results", ["06:00", '{"error": "inland"}']),
    ("assistant", "At six in Hull."),
    ("user", "Is the café open then?"),
    ("assistant", "No."),
    ("user", "Thanks"),
    ("assistant", "Goodbye."),
]
ENDS = (1, 3, 5, 7)
"""How many turns each request has."""


class Chat(NamedTuple):
    system: str = "Answer questions about the harbour, briefly and politely.\n" * 4
    tools: tuple = (FUNCTION,)


def lines(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


def iso(n):
    return datetime.fromtimestamp(START + n, UTC).isoformat().replace("+00:00", "Z")


def present(**fields):
    return {name: value for name, value in fields.items() if value}


def chat_turn(kind, said):
    if kind == "results":
        pairs = zip(CALLS, said, strict=True)
        return [{"role": "tool", "tool_call_id": id, "content": text} for (id, _), text in pairs]
    if kind == "calls":
        calls = [
            {"id": id, "type": "function", "function": {"name": "tide", "arguments": json.dumps(a)}}
            for id, a in CALLS
        ]
        return [{"role": "assistant", "content": said, "tool_calls": calls}]
    return [{"role": kind, "content": said}]


def chat_body(chat, end):
    system = [{"role": "system", "content": chat.system}] if chat.system else []
    tools = [{"type": "function", "function": function} for function in chat.tools]
    messages = system + [message for turn in TURNS[:end] for message in chat_turn(*turn)]
    return present(model=MODEL, messages=messages, tools=tools)


def anthropic_turn(kind, said):
    if kind == "results":
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": text}]}
            for (id, _), text in zip(CALLS, said, strict=True)
        ]
        return {"role": "user", "content": blocks}
    blocks = [{"type": "text", "text": said}]
    if kind == "calls":
        blocks += [{"type": "tool_use", "id": id, "name": "tide", "input": a} for id, a in CALLS]
    return {"role": "user" if kind == "user" else "assistant", "content": blocks}


def anthropic_body(chat, end):
    mark = {"cache_control": {"type": "ephemeral"}}
    messages = [anthropic_turn(*turn) for turn in TURNS[:end]]
    messages[-1]["content"][-1] |= mark
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in chat.tools
    ]
    system = chat.system and [{"type": "text", "text": chat.system, **mark}]
    return present(model=MODEL, max_tokens=9, system=system, messages=messages, tools=tools)


def items(kind, said):
    if kind == "results":
        pairs = zip(CALLS, said, strict=True)
        return [{"type": "function_call_output", "call_id": c[0], "output": t} for c, t in pairs]
    role, part = ("user", "input_text") if kind == "user" else ("assistant", "output_text")
    message = {"type": "message", "role": role, "content": [{"type": part, "text": said}]}
    if kind != "calls":
        return [message]
    calls = [
        {"type": "function_call", "call_id": id, "name": "tide", "arguments": json.dumps(a)}
        for id, a in CALLS
    ]
    return [{"type": "reasoning", "summary": [], "encrypted_content": "e"}, message, *calls]


def responses_body(chat, end, start=0):
    return present(
        model=MODEL,
        instructions=chat.system,
        input=[item for turn in TURNS[start:end] for item in items(*turn)],
        tools=[{"type": "function", **function} for function in chat.tools],
        previous_response_id=start and f"resp_{start - 1}",
    )


def chain(chat):
    for end in ENDS:
        response = {"id": f"resp_{end}", "object": "response", "output": items(*TURNS[end])}
        yield responses_body(chat, end, end - 1), response | {"status": "completed"}


def gemini_body(chat, end):
    def content(kind, said):
        if kind == "results":
            parts = [{"functionResponse": {"name": "tide", "response": text}} for text in said]
            return {"role": "user", "parts": parts}
        calls = [{"functionCall": {"name": "tide", "args": a}} for _, a in CALLS]
        parts = [{"text": said}, *calls * (kind == "calls")]
        return {"role": "user" if kind == "user" else "model", "parts": parts}

    return present(
        model=MODEL,
        system_instruction=chat.system and {"parts": [{"text": chat.system}]},
        contents=[content(*turn) for turn in TURNS[:end]],
        tools=chat.tools and [{"functionDeclarations": chat.tools}],
    )


def converse_body(chat, end):
    def message(kind, said):
        if kind == "results":
            results = [{"toolUseId": "c", "content": [{"text": text}]} for text in said]
            return {"role": "user", "content": [{"toolResult": each} for each in results]}
        calls = [{"toolUse": {"toolUseId": id, "name": "tide", "input": a}} for id, a in CALLS]
        content = [{"text": said}, *calls * (kind == "calls")]
        return {"role": "user" if kind == "user" else "assistant", "content": content}

    specs = [{"toolSpec": f | {"inputSchema": {"json": f["parameters"]}}} for f in chat.tools]
    return present(
        modelId=MODEL,
        system=chat.system and [{"text": chat.system}, {"cachePoint": {"type": "default"}}],
        messages=[message(*turn) for turn in TURNS[:end]],
        toolConfig=specs and {"tools": specs},
    )


def litellm(chat):
    for end in ENDS:
        body = chat_body(chat, end)
        yield {
            "id": f"chatcmpl-{end}",
            "call_type": "acompletion",
            "status": "success",
            "model": MODEL,
            "messages": body["messages"],
            "startTime": START + end + 0.5,
            "model_parameters": present(tools=body.get("tools")),
            "prompt_tokens": 150,
        }


def sharegpt(chat):
    turns = []
    for kind, said in TURNS:
        speaker = {"user": "human", "results": "observation"}.get(kind, "gpt")
        turns += [{"from": speaker, "value": v} for v in (said if kind == "results" else [said])]
        if kind == "calls":
            calls = [{"name": "tide", "arguments": arguments} for _, arguments in CALLS]
            turns.append({"from": "function_call", "value": json.dumps(calls)})
    tools = chat.tools and json.dumps(chat.tools)
    return [present(id="a", conversations=turns, system=chat.system, tools=tools)]


def cassette(path, exchanges):
    interactions = [
        {
            "request": {"method": "POST", "uri": f"http://127.0.0.1{path}", "body": json.dumps(b)},
            "response": {
                "status": {"code": 200, "message": "OK"},
                "headers": {"Date": [formatdate(START + n, usegmt=True)]},
                "body": {"string": response},
            },
        }
        for n, (b, response) in enumerate(exchanges)
    ]
    return {"version": 1, "interactions": interactions}


def as_stream(response):
    event = {"type": "response.completed", "response": response}
    return f"event: response.completed\ndata: {json.dumps(event)}\n\n"


def current_attributes(chat, end):
    def message(kind, said):
        if kind == "results":
            parts = [{"type": "tool_call_response", "id": "c", "response": text} for text in said]
            return {"role": "tool", "parts": parts}
        calls = [{"type": "tool_call", "id": id, "name": "tide", "arguments": a} for id, a in CALLS]
        parts = [{"type": "text", "content": said}, *calls * (kind == "calls")]
        return {"role": "user" if kind == "user" else "assistant", "parts": parts}

    fields = {
        "gen_ai.input.messages": [message(*turn) for turn in TURNS[:end]],
        "gen_ai.system_instructions": chat.system and [{"type": "text", "content": chat.system}],
        "gen_ai.tool.definitions": [{"type": "function", **function} for function in chat.tools],
    }
    named = {"gen_ai.operation.name": "chat", "gen_ai.request.model": MODEL}
    return named | {name: json.dumps(value) for name, value in fields.items() if value}


def indexed_attributes(chat, end):
    attributes = {"llm.request.type": "chat", "gen_ai.request.model": MODEL}
    for n, message in enumerate(chat_body(chat, end)["messages"]):
        for k, call in enumerate(message.pop("tool_calls", ())):
            fields = {"id": call["id"], **call["function"]}
            message |= {f"tool_calls.{k}.{name}": value for name, value in fields.items()}
        attributes |= {f"gen_ai.prompt.{n}.{name}": value for name, value in message.items()}
    for n, function in enumerate(chat.tools):
        fields = function | {"parameters": json.dumps(function["parameters"])}
        attributes |= {f"llm.request.functions.{n}.{name}": v for name, v in fields.items()}
    return attributes


def spans(make, chat):
    """With the span of the agent around them, which ends last and repeats the messages."""
    agent = make(chat, ENDS[-1]) | {"gen_ai.operation.name": "invoke_agent"}
    return [*((end, make(chat, end)) for end in ENDS), (0, agent)]


def otlp(make, chat):
    listed = [
        {
            "spanId": f"{n:016x}",
            "name": "chat",
            "startTimeUnixNano": f"{START + n}000000000",
            "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
        }
        for n, attributes in spans(make, chat)
    ]
    scope = {"scope": {"name": "test"}, "spans": listed}
    return json.dumps({"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [scope]}]})


def console(make, chat):
    from opentelemetry.sdk.trace import TracerProvider

    tracer, text = TracerProvider(shutdown_on_exit=False).get_tracer("test"), ""
    for n, attributes in spans(make, chat):
        span = tracer.start_span("chat", attributes=attributes, start_time=(START + n) * 10**9)
        span.end()
        text += span.to_json() + "\n"
    return text


def claude_code(chat):
    """A block to an entry, and each result a child of its own call."""
    yield {"type": "file-history-snapshot", "messageId": "0", "snapshot": {}}
    last = None
    for n, turn in enumerate(TURNS):
        message = anthropic_turn(*turn)
        own = {"id": f"msg_{n}", "model": MODEL} if message["role"] == "assistant" else {}
        for k, block in enumerate(message["content"]):
            parent, last = block.get("tool_use_id", last), block.get("id", f"{n}-{k}")
            yield {
                "parentUuid": parent,
                "uuid": last,
                "sessionId": "s",
                "timestamp": iso(n),
                "type": message["role"],
                "message": message | own | {"content": [block]},
            }


def codex(chat):
    meta = present(id="s", base_instructions=chat.system and {"text": chat.system})
    yield {"timestamp": iso(0), "type": "session_meta", "payload": meta}
    yield {"timestamp": iso(0), "type": "turn_context", "payload": {"model": MODEL}}
    for n, turn in enumerate(TURNS):
        for item in items(*turn):
            yield {"timestamp": iso(n), "type": "response_item", "payload": item}
        event = {"type": "token_count", "info": None}
        yield {"timestamp": iso(n), "type": "event_msg", "payload": event}


def each(body, wrap=lambda body: body):
    return lambda chat: lines(wrap(body(chat, end)) for end in ENDS)


def batch_line(url):
    return lambda body: {"custom_id": "a", "method": "POST", "url": url, "body": body}


WRITERS = {
    "chat": each(chat_body),
    "messages": each(anthropic_body),
    "responses": each(responses_body),
    "gemini": each(gemini_body),
    "converse": each(converse_body),
    "chain in pairs": lambda c: lines({"request": a, "response": b} for a, b in chain(c)),
    "chain in turns": lambda c: lines(entry for pair in chain(c) for entry in pair),
    "openai batch": each(chat_body, batch_line("/v1/chat/completions")),
    "responses batch": each(responses_body, batch_line("/v1/responses")),
    "anthropic batch": each(anthropic_body, lambda body: {"custom_id": "a", "params": body}),
    "anthropic batch whole": lambda c: json.dumps(
        {"requests": [{"custom_id": "a", "params": anthropic_body(c, end)} for end in ENDS]},
        indent=2,
    ),
    "litellm": lambda c: lines(litellm(c)),
    "sharegpt": lambda c: json.dumps(sharegpt(c), indent=2),
    "cassette": lambda c: yaml.dump(
        cassette("/v1/messages", [(anthropic_body(c, end), b"\xff") for end in ENDS])
    ),
    "cassette of a streamed chain": lambda c: yaml.dump(
        cassette("/v1/responses", [(body, as_stream(response)) for body, response in chain(c)])
    ),
    "cassette in json": lambda c: json.dumps(
        cassette("/v1/chat/completions", [(chat_body(c, end), "{}") for end in ENDS]), indent=4
    ),
    "otlp": lambda c: otlp(current_attributes, c),
    "otlp indexed": lambda c: otlp(indexed_attributes, c),
    "console": lambda c: console(current_attributes, c),
    "console indexed": lambda c: console(indexed_attributes, c),
    "claude code": lambda c: lines(claude_code(c)),
    "codex": lambda c: lines(codex(c)),
}
CARRIED = {"claude code": Chat("", ()), "codex": Chat(tools=())}
"""What is left of the conversation in the formats that cannot hold all of it."""
