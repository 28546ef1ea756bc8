"""A local model behind Chat Completions, Responses and Messages, asked by the real SDKs."""

import json

import anthropic
import httpx2
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from continuum import BackendError, Session
from continuum.backends import LocalBackend
from continuum.backends.local.chat.template import ChatTemplate
from continuum.backends.local.engine.sampler import Sampler
from continuum.server import kept
from tests.support.models import byte_tokenizer
from tests.support.providers import RICH, Turn
from tests.support.serving import serving
from tests.support.sessions import cold, registry, user

pytestmark = pytest.mark.filterwarnings("ignore:.*rendered inline", "ignore:deprecated")

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"name": "weather", "description": "Now."}
FUNCTION = {"type": "function", **WEATHER, "parameters": CITY}
TOOL = {**WEATHER, "input_schema": CITY, "cache_control": {"type": "ephemeral"}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
CALLS = f"<think>Hm.</think>I will look.\n{CALL % 'Oslo'}\n{CALL % 'Lima'}"
THINKING = {"type": "enabled", "budget_tokens": 1024}
GREEDY = {"extra_body": {"temperature": 0}}


class Noting(LocalBackend):
    def submit(self, request, context):
        self.last = request
        return super().submit(request, context)


class Local:
    def __init__(self, session, url, backend):
        self.session, self.url, self.backend = session, url, backend
        self.openai = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
        root = url.removesuffix("/v1")
        self.anthropic = anthropic.Anthropic(base_url=root, api_key="k", max_retries=0)


@pytest.fixture(scope="module")
def running(dense):
    backend = Noting()
    with (
        Session.open(":memory:", backends=registry(hf=backend)) as session,
        serving(session, models={"m": dense}) as url,
    ):
        yield Local(session, url, backend)


@pytest.fixture
def local(running, request):
    """Each test is a tenant of its own."""
    running.openai.api_key = running.anthropic.api_key = request.node.name
    return running


@pytest.fixture
def say(monkeypatch):
    """Has the model write this text."""

    def script(text):
        ids = byte_tokenizer().encode(f"{text}<|im_end|>")
        monkeypatch.setattr(Sampler, "draw", lambda self, logits, position: ids[position])

    return script


def respond(local, stream, **request):
    if not stream:
        create = local.openai.responses.with_raw_response.create
        raw = create(model="m", **request)
        return openai.types.responses.Response.model_validate(raw.http_response.json())
    with local.openai.responses.stream(model="m", **request) as events:
        list(events)
        return events.get_final_response()


def message(local, stream, **request):
    request = {"model": "m", "max_tokens": 300, **GREEDY, **request}
    if not stream:
        raw = local.anthropic.messages.with_raw_response.create(**request)
        return anthropic.types.Message.model_validate(raw.http_response.json())
    with local.anthropic.messages.stream(**request) as events:
        return events.get_final_message()


streams = pytest.mark.parametrize("stream", [False, True])


@streams
def test_chat_gives_n_choices_with_their_logprobs(local, dense, stream):
    options = {"n": 3, "seed": 1, "temperature": 1, "max_tokens": 12, "top_logprobs": 2}
    options |= {"logprobs": True, "frequency_penalty": 0.5, "logit_bias": {"65": 2}}
    more = {"min_p": 0.05, "repeat_penalty": 1.1}
    expected = cold(user("Hi"), dense, **options, **more).choices
    for cached, hint in ((0, "cache_prompt"), (21, "keep_alive")):
        request = {"model": "m", "messages": user("Hi"), "extra_body": more | {hint: 1}, **options}
        if stream:
            usage = {"stream_options": {"include_usage": True}}
            with local.openai.chat.completions.stream(**request, **usage) as events:
                list(events)
                whole = events.current_completion_snapshot
        else:
            whole = local.openai.chat.completions.create(**request)
        assert [choice.index for choice in whole.choices] == [0, 1, 2]
        for choice, reply in zip(whole.choices, expected, strict=True):
            assert choice.message.content == reply.text
            assert [each.model_dump() for each in choice.logprobs.content] == reply.token_logprobs
        assert whole.usage.completion_tokens == sum(len(reply.tokens) for reply in expected)
        assert whole.usage.prompt_tokens_details.cached_tokens == cached


def test_text_completions_give_logprobs_in_their_own_form(local, say):
    say("abc")
    request = {"model": "m", "prompt": "Hi", "logprobs": 2}
    scored = local.openai.completions.create(**request).choices[0].logprobs
    assert (scored.tokens, scored.text_offset) == (["a", "b", "c"], [0, 1, 2])
    assert [
        top[t] for top, t in zip(scored.top_logprobs, "abc", strict=True)
    ] == scored.token_logprobs
    chunks = [
        c.choices[0].logprobs for c in local.openai.completions.create(**request, stream=True)
    ]
    assert [offset for each in chunks if each for offset in each.text_offset] == [0, 1, 2]


@streams
@pytest.mark.parametrize("history", ["whole", "previous", "references"])
def test_a_tool_loop_over_responses(local, say, stream, history):
    request = {"instructions": "Be brief.", "tools": [FUNCTION], "temperature": 0}
    request |= {"include": ["reasoning.encrypted_content"], "parallel_tool_calls": True}
    say(CALLS)
    first = respond(local, stream, input="Rain?", metadata={"run": "1"}, **request)
    thought, said, *calls = first.output
    assert (thought.content[0].text, said.content[0].text) == ("Hm.", "I will look.")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    again = respond(local, not stream, input="Rain?", store=False, **request)
    assert [call.call_id for call in again.output[2:]] == [call.call_id for call in calls]
    assert again.usage.input_tokens_details.cached_tokens == first.usage.input_tokens > 0

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "No."} for c in calls
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    request |= {
        "whole": {"input": [*user("Rain?"), *first.output, *results]},
        "previous": {"input": results, "previous_response_id": first.id},
        "references": {"input": [*user("Rain?"), *references, *results]},
    }[history]
    say("Dry.")
    second = respond(local, stream, **request)
    assert (second.output_text, second.status) == ("Dry.", "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert_history(local, [call.call_id for call in calls])


def assert_history(local, ids):
    system, asked, turn, *results = local.backend.last.messages
    assert [system, asked] == [{"role": "system", "content": "Be brief."}, *user("Rain?")]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm.", "I will look.")
    assert [call["id"] for call in turn["tool_calls"]] == ids
    assert results == [{"role": "tool", "tool_call_id": id, "content": "No."} for id in ids]


def test_each_event_of_a_response_is_one_of_the_sdks_and_they_add_up(local, say):
    say(CALLS)
    request = {"model": "m", "input": "Rain?", "tools": [FUNCTION], "top_logprobs": 1}
    lines = httpx2.post(f"{local.url}/responses", json=request | {"stream": True}).text.split("\n")
    read = TypeAdapter(ResponseStreamEvent).validate_json
    events = [read(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output and len(done) == 4
    texts = [event for event in events if event.type == "response.output_text.delta"]
    assert len(texts) > 5 and "".join(event.delta for event in texts) == "I will look."
    assert texts[-1].logprobs[-1].token == "." and done[1].content[0].logprobs


def test_a_response_is_kept_only_for_its_tenant_if_asked_and_within_a_limit(local, monkeypatch):
    def follow(response, client=local.openai):
        request = {"model": "m", "input": "And?", "max_output_tokens": 1}
        return client.responses.create(**request, previous_response_id=response.id)

    first, unkept = (
        respond(local, False, input="Hi", max_output_tokens=1, store=store)
        for store in (True, False)
    )
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for arguments in ([unkept], [first, local.openai.with_options(api_key="other")]):
        with pytest.raises(openai.BadRequestError) as raised:
            follow(*arguments)
        assert raised.value.code == "previous_response_not_found"
    monkeypatch.setattr(kept, "MAX_BYTES", 1000)
    assert follow(first).previous_response_id == first.id
    with pytest.raises(openai.BadRequestError, match="whole history"):
        follow(first)


def test_a_custom_tool_takes_free_text(local, say):
    say('<tool_call>\n{"name": "sh", "arguments": {"input": "ls -l"}}\n</tool_call>')
    tools = [{"type": "custom", "name": "sh"}]
    [call] = respond(local, True, input="Look.", tools=tools).output
    assert (call.type, call.input) == ("custom_tool_call", "ls -l")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "a"}
    respond(local, False, input=[*user("Look."), call, result], tools=tools)
    [sent] = local.backend.last.messages[1]["tool_calls"]
    assert json.loads(sent["function"]["arguments"]) == {"input": "ls -l"}


@streams
def test_a_tool_loop_over_messages(local, say, stream):
    def system(stamp):
        header = f"x-anthropic-billing-header: cc_version=2.1.1; cc_entrypoint=cli; cch={stamp};"
        return [{"type": "text", "text": text} for text in (header, "Be brief.")]

    request = {"tools": [TOOL], "thinking": THINKING, "messages": user("Rain?")}
    counted = local.anthropic.messages.count_tokens(model="m", system="Be brief.", **request)
    say(CALLS)
    first = message(local, stream, system=system("a1"), metadata={"user_id": "1"}, **request)
    thought, said, *calls = first.content
    assert (thought.thinking, said.text, first.stop_reason) == ("Hm.", "I will look.", "tool_use")
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (
        counted.input_tokens,
        0,
    )
    again = message(local, not stream, system=system("b2"), **request)
    assert [call.id for call in again.content[2:]] == [call.id for call in calls]
    assert (again.usage.input_tokens, again.usage.cache_read_input_tokens) == (
        0,
        counted.input_tokens,
    )

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "No."} for call in calls]
    request["messages"] += [{"role": "assistant", "content": first.content}, *user(results)]
    say("Dry.")
    second = message(local, stream, system=system("c3"), **request)
    assert (second.content[0].text, second.stop_reason) == ("Dry.", "end_turn")
    assert second.usage.cache_read_input_tokens >= counted.input_tokens
    assert_history(local, [call.id for call in calls])


@streams
def test_the_sdks_tool_runner_and_threads_send_their_history_again(local, say, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Now."""
        say("Dry.")
        return "No."

    say(CALLS)
    request = {"model": "m", "max_tokens": 300, "system": "Be brief.", "thinking": THINKING}
    messages = local.anthropic.beta.messages
    runner = messages.tool_runner(**request, tools=[weather], messages=user("Rain?"), stream=stream)
    assert runner.until_done().content[0].text == "Dry."
    assert_history(local, [call["id"] for call in local.backend.last.messages[2]["tool_calls"]])
    thread = messages.thread(**request)
    assert [thread.send(*user(text)).content[0].text for text in "abc"] == ["Dry."] * 3
    assert len(local.backend.last.messages) == 6


@streams
def test_a_message_says_why_it_stopped_and_thinks_only_when_asked(local, say, stream):
    say("<think>Hm.</think>one, two; three")
    stopped = message(local, stream, messages=user("Count."), stop_sequences=["three", ";"])
    assert [block.text for block in stopped.content] == ["one, two"]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ";")
    say("one")
    assert message(local, stream, messages=user("Go."), max_tokens=2).stop_reason == "max_tokens"
    say("")
    assert [block.text for block in message(local, stream, messages=user("Hush.")).content] == [""]


class Choice(BaseModel):
    is_wet: bool


def test_schemas_and_forced_calls_constrain_the_reply(local):
    request = {"model": "m", "temperature": 0, "input": "Rain?"}
    assert type(local.openai.responses.parse(**request, text_format=Choice).output_parsed) is Choice
    parsed = local.anthropic.messages.parse(
        model="m", max_tokens=99, messages=user("Rain?"), output_format=Choice, **GREEDY
    )
    assert type(parsed.parsed_output) is Choice
    schema = Choice.model_json_schema() | {"additionalProperties": False}
    tool, named = {"name": "note", "strict": True}, {"name": "note"}
    [call] = local.openai.responses.create(
        **request,
        tools=[FUNCTION, {"type": "function", **tool, "parameters": schema}],
        tool_choice={"type": "function", **named},
    ).output
    forced = {
        "tools": [TOOL, {**tool, "input_schema": schema}],
        "tool_choice": {"type": "tool", **named},
    }
    [block] = message(local, False, messages=user("Rain?"), **forced).content
    assert Choice.model_validate_json(call.arguments) == Choice(**block.input)


def test_effort_and_a_begun_reply_are_passed_on(local, say):
    def sent(name):
        return local.backend.last.options.get(name)

    say("a")
    respond(local, False, input="Hi", reasoning={"effort": "low", "summary": "auto"})
    assert sent("reasoning_effort") == "low"
    for effort, given in {
        "none": {},
        "low": {"thinking": THINKING},
        "medium": {"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}},
        "high": {"thinking": {"type": "adaptive"}},
    }.items():
        message(local, False, messages=user("Hi"), **given)
        assert (sent("reasoning_effort"), sent("continue_final_message")) == (effort, None)
    message(local, False, messages=[*user("Hi"), {"role": "assistant", "content": "Well,"}])
    assert sent("continue_final_message") is True


def test_each_sdk_lists_the_models_and_counts_tokens(local):
    assert [(m.id, m.display_name) for m in local.anthropic.models.list()] == [("m", "m")]
    counted = local.openai.responses.input_tokens.count(model="m", input="Hi")
    assert (
        counted.input_tokens
        == respond(local, False, input="Hi", max_output_tokens=1).usage.input_tokens
    )


def test_a_prompt_that_is_too_long_is_counted_but_refused(local):
    request = {"model": "m", "messages": user("x" * 5000)}
    assert local.anthropic.messages.count_tokens(**request).input_tokens == 5019
    with pytest.raises(anthropic.BadRequestError, match="context"):
        message(local, True, **request)


RESPONSE = {"model": "m", "input": "Hi", "max_output_tokens": 1}
MESSAGE = {"model": "m", "messages": user("Hi"), "max_tokens": 1}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"role": "cat", "content": ""}]}, "input[0]"),
        ({"input": user([{"type": "input_file", "file_id": "f"}])}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
        ({"unheard_of": 1, "stream": True}, "unheard_of"),
    ],
    ids=str,
)
def test_responses_names_the_field_that_it_refuses(local, change, field):
    answer = httpx2.post(f"{local.url}/responses", json=RESPONSE | change)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"model": "claude"}, "not_found_error", "there are: m"),
        ({"messages": [{"role": "user"}]}, "invalid_request_error", "messages[0] lacks 'content'"),
        ({"tools": [{"type": "web_search_1", "name": "w"}]}, "invalid_request_error", "tools[0]"),
        ({"mcp_servers": [{}]}, "invalid_request_error", "mcp_servers"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_messages_refuses_in_anthropics_form(local, change, kind, words):
    for path in ("messages", "messages/count_tokens"):
        body = httpx2.post(f"{local.url}/{path}", json=MESSAGE | change).json()
        assert (body["type"], body["error"]["type"]) == ("error", kind)
        assert words in body["error"]["message"]


@pytest.mark.parametrize("path", ["responses", "messages"])
def test_no_value_of_another_shape_fails_the_server(local, path):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
    used = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    good = {
        "responses": RESPONSE
        | {"input": [*user([{"type": "input_text", "text": "Hi"}]), call], "instructions": "A"}
        | {"tools": [{"type": "custom", "name": "a"}], "tool_choice": "auto", "include": []}
        | {"reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}},
        "messages": MESSAGE
        | {"messages": [*user("Hi"), {"role": "assistant", "content": [used]}], "system": "A"}
        | {"tools": [{"name": "a", "input_schema": {}}], "tool_choice": {"type": "auto"}}
        | {"thinking": THINKING, "output_config": {"effort": "low"}, "stop_sequences": ["a"]},
    }[path]

    def changed(value):
        yield from (7, [[]])
        if isinstance(value, dict):
            yield from (value | {name: new} for name in value for new in changed(value[name]))
        elif isinstance(value, list):
            for at, each in enumerate(value):
                yield from ([*value[:at], new, *value[at + 1 :]] for new in changed(each))

    with httpx2.Client(base_url=local.url) as client:
        assert {client.post(path, json=body).status_code for body in changed(good)} == {200, 400}


def test_a_stream_that_fails_midway_raises_in_each_sdk(local, monkeypatch):
    def draw(self, logits, position):
        if position == 3:
            raise BackendError("it broke")
        return 65

    monkeypatch.setattr(Sampler, "draw", draw)
    with pytest.raises(openai.APIError, match="it broke"):
        respond(local, True, input="Hi")
    with pytest.raises(anthropic.APIStatusError, match="it broke"):
        message(local, True, messages=user("Hi"))


@streams
def test_a_hosted_model_is_served_behind_the_other_providers_api(session, provider, stream):
    with serving(session, models={"m": "openai:m", "claude": "anthropic:m"}) as url:
        hosted = Local(session, url, None)
        refusal = Turn(status=429, body=b'{"error": {"message": "slow down", "type": "tokens"}}')
        provider.script = [Turn(**RICH), refusal, Turn(**RICH)]
        reply = message(hosted, stream, messages=user("Rain?"), tools=[TOOL])
        assert [block.type for block in reply.content] == ["text", "tool_use", "tool_use"]
        assert "reasoning_effort" not in provider.seen[0].body
        with pytest.raises(anthropic.RateLimitError) as raised:
            message(hosted, stream, messages=user("Snow?"))
        assert raised.value.body["error"]["type"] == "rate_limit_error"
        response = hosted.openai.responses.create(model="claude", input="Rain?", tools=[FUNCTION])
        assert (response.output_text, len(response.output)) == (RICH["text"], 4)
        with pytest.raises(anthropic.BadRequestError, match="tokenizer"):
            hosted.anthropic.messages.count_tokens(model="m", messages=user("Hi"))


def test_a_begun_message_is_continued_and_a_plain_one_warns_of_nothing(local, dense, recwarn):
    begun = [*user("Hi"), {"role": "assistant", "content": "Well,"}]
    expected = cold(
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell,", dense, max_tokens=8
    )
    assert message(local, True, messages=begun, max_tokens=8).content[0].text == expected.text
    with Session("new").using(model=dense, max_tokens=1) as session:
        session.chat(user("Hi"), reasoning_effort="none")
    assert not [each for each in recwarn if "reasoning_effort" in str(each.message)]


def test_a_turns_inline_results_end_with_one_request_for_the_reply(local, say):
    say(CALLS)
    first = respond(local, False, input="Rain?", tools=[FUNCTION])
    outputs = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "No."}
        for c in first.output[2:]
    ]
    respond(local, False, input=outputs, previous_response_id=first.id, tools=[FUNCTION])
    asked = local.backend.last
    prompt = ChatTemplate(byte_tokenizer(), "m").render(asked.messages, asked.options)
    assert prompt.count("The function returned:\nNo.") == 2 and prompt.count("Now reply") == 1
    assert "No.\nNow reply to the user.<|im_end|>" in prompt
