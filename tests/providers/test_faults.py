"""Ways in which a cache can be unfaithful to a provider, each with its right outcome."""

import json

import anthropic
import openai
import pydantic
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from continuum import BackendError, CacheMiss, Graph, Reason
from continuum.metrics.otel import OpenTelemetryObserver
from continuum.wire.chat import Chat
from continuum.wire.messages import Messages
from tests.support import providers
from tests.support.providers import WEATHER, Turn, stored_bytes
from tests.support.sdks import Api
from tests.support.serving import serving
from tests.support.sessions import user

TOKEN = "mcp-t0ken-of-the-user"


def plain(body):
    return Turn(body=json.dumps(body).encode())


def streamed(events):
    content = b"".join(providers.Handler.frame(None, event) for event in events)
    return Turn(body=content, headers={"content-type": "text/event-stream"})


def scripted(name):
    """A whole response, and its events."""
    return getattr(providers, name)(Turn(text="half an ans"), 1, {})


def ending_with(name, reason):
    whole, events = scripted(name)
    if name == "chat":
        whole["choices"][0]["finish_reason"] = events[-2]["choices"][0]["finish_reason"] = reason
    elif name == "messages":
        whole["stop_reason"] = events[-2]["delta"]["stop_reason"] = reason
    else:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        events[-1] |= {"type": "response.incomplete", "response": whole}
    return lambda seen: streamed(events) if seen.body.get("stream") else plain(whole)


def message_with(*blocks):
    return plain(scripted("messages")[0] | {"content": blocks})


FAILURES = [("chat", why) for why in (None, "aborted", "insufficient_system_resource", "newer")]
FAILURES += [("messages", why) for why in (None, "server_timeout", "schema_enforcement_failed")]
MODELS = {"chat": "openai:m", "messages": "anthropic:m"}


@pytest.mark.parametrize(
    ("name", "reason"), [*FAILURES, ("responses", "reasoning_deadline_exceeded")]
)
def test_a_failure_with_status_200_is_returned_and_not_stored(session, provider, name, reason):
    api, provider.rule = Api(name, provider), ending_with(name, reason)
    client = session.wrap(api.client())
    for _ in range(2):
        assert api.ask(client).to_dict() == api.ask(api.client()).to_dict()
        assert list(api.ask(client, stream=True))
    assert len(provider.seen) == 6


@pytest.mark.parametrize(("name", "reason"), FAILURES)
def test_a_backend_returns_such_a_failure_and_does_not_store_it(session, provider, name, reason):
    provider.rule = ending_with(name, reason)
    reply = session.chat(user("hi"), model=MODELS[name])
    assert (reply.text, reply.finish_reason) == ("half an ans", reason or "unknown")
    provider.rule = lambda seen: Turn()
    assert [session.chat(user("hi"), model=MODELS[name]).text for _ in "ab"] == ["reply 2"] * 2


@pytest.mark.parametrize(("name", "kind"), [("chat", Chat), ("messages", Messages)])
def test_a_failure_that_is_already_stored_is_made_again(session, provider, monkeypatch, name, kind):
    api, provider.rule = Api(name, provider), ending_with(name, "aborted")
    client = session.wrap(api.client())

    def ask():
        return [api.text(api.ask(client)), session.chat(user("hi"), model=MODELS[name]).text]

    with monkeypatch.context() as patch:
        patch.setattr(kind, "is_finished", lambda *arguments: True)
        assert ask() == ask() == ["half an ans"] * 2 and len(provider.seen) == 2
    provider.rule = lambda seen: Turn()
    with session.step() as block:
        assert ask() == ask() == ["reply 3", "reply 4"]
    reasons = [step.lookups[-1].reason for step in block.records]
    assert reasons == [Reason.UNFINISHED] * 2 + [Reason.HIT] * 2


MCP = {"type": "mcp", "server_label": "docs", "authorization": TOKEN}
SERVERS = [{"type": "url", "name": "docs", "authorization_token": TOKEN}]
ADDITION = {"type": "tool_definition", "definition": {"type": "web_search_20260318"}}


@pytest.mark.parametrize(
    ("name", "history", "body"),
    [
        ("responses", [{"type": "additional_tools", "role": "developer", "tools": [MCP]}], {}),
        ("responses", [{"type": "tool_search_output", "tools": [MCP]}], {}),
        ("responses", [{"type": "configuration_update", "tools": {"add": [MCP]}}], {}),
        ("responses", "hi", {"tools": [{"type": "newer", "access": {"api_key": TOKEN}}]}),
        ("chat", "hi", {"plugins": [{"id": "web"}]}),
        ("messages", "hi", {"max_tokens": 0}),
        ("messages", user([{"type": "tool_addition", "tool": ADDITION}]), {}),
    ],
)
def test_a_stateful_request_goes_out_every_time(session, provider, tmp_path, name, history, body):
    api = Api(name, provider)
    client = session.wrap(api.client())
    assert [api.text(api.ask(client, history, body=body)) for _ in "ab"] == ["reply 1", "reply 2"]
    session.close()
    assert TOKEN.encode() not in stored_bytes(tmp_path)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("openai:m", {"plugins": [{"id": "web"}]}),
        ("openai:m:online", {}),
        ("openai:m", {"tools": [MCP]}),
        ("anthropic:m", {"max_tokens": 0}),
        ("anthropic:m", {"mcp_servers": SERVERS}),
        ("anthropic:m", {"tools": [WEATHER, {"type": "web_search_20260318"}]}),
    ],
)
def test_a_backend_sends_a_stateful_request_every_time(session, provider, tmp_path, model, options):
    graph = Graph()
    graph.output(graph.llm("ask", "hi", model=model, **options))
    replies = [session.chat(user("hi"), model=model, **options) for _ in "ab"]
    replies += session.run(graph, run_id="journalled")
    assert [reply.text for reply in replies] == ["reply 1", "reply 2", "reply 3"]
    assert "rests on state" in replies[1].step.explain()
    assert provider.seen[0].body["stream"] is ("max_tokens" not in options)
    assert (TOKEN.encode() in provider.seen[0].content) == (TOKEN in str(options))
    with pytest.raises(CacheMiss, match="rests on state"):
        session.chat(user("hi"), model=model, cache="only", **options)
    session.close()
    assert TOKEN.encode() not in stored_bytes(tmp_path)


def thought(text):
    return {"type": "thinking", "thinking": text, "signature": f"signed {text}"}


def said(text):
    return {"type": "text", "text": text}


def test_interleaved_thinking_goes_back_in_its_order(session, provider):
    blocks = [thought("a"), said("One. "), thought("b"), said("Two.")]
    provider.script = [message_with(*blocks)]
    for number in "12":  # a miss, then a hit
        message = session.chat(user("hi"), model="anthropic:m").message
        session.chat([*user("hi"), message, *user(number)], model="anthropic:m")
        assert provider.seen[-1].body["messages"][1]["content"] == blocks
    session.chat([*user("hi"), message | {"content": "Edited."}, *user("3")], model="anthropic:m")
    assert provider.seen[-1].body["messages"][1]["content"] == [*blocks[::2], said("Edited.")]
    session.chat([*user("hi"), message, *user("4")], model="openai:m")
    assert b"signed" not in provider.seen[-1].content


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_the_name_that_it_came_by(session, provider, name):
    whole, _ = scripted("chat")
    whole["choices"][0]["message"][name] = "hm"
    provider.script, expected = [plain(whole)], {"role": "assistant", "content": "half an ans"}
    reply = session.chat(user("hi"), model="openai:m")
    session.chat([*user("hi"), reply.message, *user("and?")], model="openai:m")
    assert (reply.reasoning, provider.seen[1].body["messages"][1]) == (
        "hm",
        expected | {name: "hm"},
    )


def test_tool_call_deltas_with_no_index_make_whole_calls(session, provider):
    signed = {"extra_content": {"google": {"thought_signature": "s"}}}
    pieces = [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": ""}},
        {"id": "", "function": {"arguments": '{"x":'}},
        {"function": {"name": "f", "arguments": "1}"}},
        signed,
        {"id": "b", "type": "function", "function": {"name": "f", "arguments": "{}"}},
    ]
    choices = [{"index": 0, "delta": {"tool_calls": [piece]}} for piece in pieces]
    choices.append({"index": 0, "delta": {}, "finish_reason": "tool_calls"})
    provider.rule = lambda seen: streamed([*({"choices": [one]} for one in choices), "[DONE]"])
    first = pieces[0] | {"function": {"name": "f", "arguments": '{"x":1}'}} | signed
    deltas = list(stream := session.stream(user("hi"), model="openai:m"))
    assert stream.reply.tool_calls == [first, pieces[-1]]
    assert [call["index"] for delta in deltas for call in delta.tool_calls] == [0, 0, 0, 0, 1]
    api = Api("chat", provider)
    list(api.ask(client := session.wrap(api.client()), stream=True))
    assert api.ask(client).choices[0].message.to_dict()["tool_calls"] == [first, pieces[-1]]
    assert len(provider.seen) == 2


CALL = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
CUT_OFF = {"type": "input_json_delta", "partial_json": '{"city": "Oslo", "note": "ra'}
SUMMARY = {"type": "compaction_delta", "content": "So far.", "encrypted_content": "e"}


@pytest.mark.parametrize(
    ("block", "delta", "stop", "reason"),
    [
        (CALL, CUT_OFF, {}, "max_tokens"),
        (CALL, CUT_OFF, None, "max_tokens"),
        ({"type": "compaction", "content": None}, SUMMARY, {}, "compaction"),
        (said(""), {"type": "text_delta", "text": "Hi"}, {"incomplete": False}, "end_turn"),
    ],
)
def test_an_anthropic_stream_hits_as_the_sdk_gave_it(session, provider, block, delta, stop, reason):
    start, *_, ending, last = scripted("messages")[1]
    ending["delta"]["stop_reason"] = reason
    events = [
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        *([] if stop is None else [{"type": "content_block_stop", "index": 0, **stop}]),
    ]
    provider.rule = lambda seen: streamed([start, *events, ending, last])
    api = Api("messages", provider)

    def read(client):
        with client.beta.messages.stream(**api.arguments()) as stream:
            inner = [event.to_dict() for event in stream if event.type.startswith("content_block")]
            return inner, stream.get_final_message().to_dict(exclude_none=True)

    alone, client = read(api.client()), session.wrap(api.client())
    assert read(client) == read(client) == alone
    hit = client.beta.messages.create(**api.arguments()).to_dict(exclude_none=True)
    assert hit == alone[1]
    miss, again = (session.chat(user("hi"), model="anthropic:m") for _ in "ab")
    assert (miss, miss.raw["content"], len(provider.seen)) == (again, hit["content"], 3)


class Line(pydantic.BaseModel):
    count: int = pydantic.Field(ge=1)
    note: str | None = None


class Order(pydantic.BaseModel):
    lines: list[Line] = pydantic.Field(max_length=3)


def test_each_provider_gets_the_schema_that_its_sdk_would_send(session, provider):
    provider.rule = lambda seen: Turn(text='{"lines": []}')
    asked = {"model": "m", "messages": user("hi")}
    Api("chat", provider).client().chat.completions.parse(**asked, response_format=Order)
    Api("messages", provider).client().messages.parse(**asked, max_tokens=9, output_format=Order)
    for model in MODELS.values():
        session.chat(user("hi"), model=model, response_format=Order)
    openais, anthropics, ours_to_openai, ours_to_anthropic = (seen.body for seen in provider.seen)
    assert ours_to_openai["response_format"] == openais["response_format"]
    assert openais["response_format"]["json_schema"]["strict"] is True
    assert ours_to_anthropic["output_config"] == anthropics["output_config"]
    session.chat(user("hi"), model="anthropic:m", response_format=openais["response_format"])
    assert b'"minimum"' not in provider.seen[-1].content


def test_white_space_and_late_instructions_go_in_a_form_that_anthropic_takes(session, provider):
    call = {"id": "t", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "system", "content": " "},
        *user([said("a"), said(" "), said("b")]),
        {"role": "assistant", "content": "\n\n", "tool_calls": [call]},
        {"role": "system", "content": "Be brief."},
        {"role": "tool", "tool_call_id": "t", "content": "\n"},
        {"role": "assistant", "content": "Done."},
        *user("\n"),
        {"role": "assistant", "content": "Well, "},
    ]
    session.chat(history, model="anthropic:m")
    body = provider.seen[0].body
    assert "system" not in body and [turn["content"] for turn in body["messages"]] == [
        [said("a "), said("b")],
        [CALL],
        [{"type": "tool_result", "tool_use_id": "t", "content": []}, said("Be brief.")],
        [said("Done.")],
        [said("(empty)")],
        [said("Well,")],
    ]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("messages", "wait_20261101"), ("messages", "kettle_20310101"), ("responses", "kettle")],
)
def test_a_clients_tool_of_a_newer_type_is_stored(session, provider, name, kind):
    api = Api(name, provider)
    client, body = session.wrap(api.client()), {"tools": [{"type": kind}]}
    assert [api.text(api.ask(client, body=body)) for _ in "ab"] == ["reply 1"] * 2


@pytest.mark.parametrize("name", ["messages", "responses"])
def test_a_reply_that_shows_the_provider_ran_a_newer_tool_is_not_stored(session, provider, name):
    api, (whole, _) = Api(name, provider), scripted(name)
    if name == "messages":
        whole["content"].append(CALL | {"type": "server_tool_use"})
    else:
        whole["output"].append({"type": "kettle_call", "id": "k"})
    provider.script, client = [plain(whole)], session.wrap(api.client())
    texts = [api.text(api.ask(client, body={"tools": [{"type": "kettle"}]})) for _ in "ab"]
    assert texts == ["half an ans", "reply 2"]


def test_a_failed_call_has_a_span_with_its_error(session, provider):
    spans, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    session.set_observer(OpenTelemetryObserver(tracers, MeterProvider([reader])))
    provider.rule, graph = lambda seen: Turn(status=500, error="a private word"), Graph()
    graph.output(graph.llm("ask", "hi", model="openai:m"))
    chat, messages = Api("chat", provider), Api("messages", provider)
    with pytest.raises(BackendError):
        session.chat(user("hi"), model="openai:m")
    with pytest.raises(BackendError):
        session.run(graph)
    with pytest.raises(anthropic.InternalServerError):
        messages.ask(session.wrap(messages.client()))
    with serving(session, upstream=provider.url) as url, pytest.raises(openai.InternalServerError):
        chat.ask(chat.client(base_url=url))
    calls = [span for span in spans.get_finished_spans() if span.name != "invoke_workflow"]
    shown = [(s.name, s.kind.name, s.status.is_ok, s.attributes["error.type"]) for s in calls]
    assert shown == [("chat m", "CLIENT", False, "500")] * 4
    assert not any("private" in span.to_json() for span in calls)
    [metric] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert metric.name == "gen_ai.client.inference.duration"
    assert {(p.attributes["error.type"], p.count) for p in metric.data.data_points} == {
        ("500", 3),
        ("500", 1),
    }


@pytest.mark.parametrize("name", ["messages", "responses"])
def test_explain_says_why_the_providers_cache_missed(session, provider, name):
    api, (whole, _) = Api(name, provider), scripted(name)
    if name == "messages":
        asking = {"diagnostics": {"previous_message_id": "msg_0"}}
        why = {"type": "tools_changed", "cache_missed_input_tokens": 4100}
        whole["diagnostics"] = {"cache_miss_reason": why}
    else:
        asking = {"prompt_cache_options": {"comparison_response_id": "resp_0"}}
        why = {"type": "cache_miss", "reason": "tools_changed", "cache_missed_tokens": 4100}
        whole["prompt_cache_diagnostics"] = why
    provider.script = [plain(whole)]
    with session.step() as block:
        api.ask(session.wrap(api.client()), body=asking)
    assert "says 'tools_changed', which cost about 4100 cached" in block.records[0].explain()
