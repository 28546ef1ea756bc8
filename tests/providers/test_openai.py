import json

import pytest

from continuum import Session
from continuum.backends import OpenAIBackend
from continuum.wire.chat import CHAT, ChunkAssembler
from tests.support.providers import RICH, WEATHER, Turn
from tests.support.sessions import registry, user

MODEL = "openai:m"


def test_options_reach_the_server_as_given(session, provider):
    schema = {"type": "object", "properties": {"why": {}, "answer": {}}}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    options = {"response_format": shape, "tools": [WEATHER], "top_k": 4, "reasoning_effort": "low"}
    session.chat(user("hi"), model=MODEL, name="ours", ttl=5, **options)
    body = provider.seen[0].body
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert body == {"model": "m", "messages": user("hi"), "temperature": 0, **options, **streaming}
    assert list(body["response_format"]["json_schema"]["schema"]["properties"]) == ["why", "answer"]


def test_a_stream_is_assembled_into_what_a_plain_call_gives(provider):
    provider.script, replies = [Turn(**RICH)] * 2, []
    for streams in (True, False):
        provider.seen.clear()
        backends = registry(openai=OpenAIBackend(provider.url, streams=streams))
        replies.append(Session("s", backends).chat(user("hi"), model=MODEL))
        assert provider.seen[0].body.get("stream", False) is streams
    assert replies[0] == replies[1] and replies[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("prompt", ["Once upon", [5, 6, 7]])
def test_generate_is_a_text_completion(session, provider, prompt):
    assert session.generate(prompt, model=MODEL).text == "reply 1"
    assert (provider.seen[0].path, provider.seen[0].body["prompt"]) == ("/v1/completions", prompt)


def test_draws_with_one_seed_are_sent_different_seeds(session, provider):
    for draw in (0, 1, 2, 0):
        session.chat(user("vote"), model=MODEL, temperature=1, seed=7, draw=draw)
    assert len(provider.seen) == len({seen.body["seed"] for seen in provider.seen}) == 3


def test_a_model_that_wants_the_newer_name_of_the_limit_gets_it(session, provider):
    error = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    provider.script = [Turn(status=400, error=error)]
    assert session.chat(user("hi"), model=MODEL, max_tokens=9).text == "reply 2"
    assert provider.seen[1].body["max_completion_tokens"] == 9
    assert "max_tokens" not in provider.seen[1].body


def assembled(*deltas, **last):
    assembler = ChunkAssembler()
    for delta in deltas:
        assembler.push(json.dumps({"choices": [{"index": 0, "delta": delta}]}))
    assembler.push(json.dumps({"choices": [{"delta": {}, "finish_reason": "stop"}], **last}))
    assembler.push("[DONE]")
    return CHAT.read_reply(assembler.response)


def test_labels_that_a_server_repeats_are_not_joined():
    def piece(id, text):
        call = {
            "index": 0,
            "id": id,
            "type": "function",
            "function": {"name": "f", "arguments": text},
        }
        return {"role": "assistant", "tool_calls": [call]}

    reply = assembled(piece("a", "{"), piece("a", "}"), piece("b", "[]"))
    calls = [(call["id"], call["type"], *call["function"].values()) for call in reply.tool_calls]
    assert calls == [("a", "function", "f", "{}"), ("b", "function", "f", "[]")]
    assert reply.raw["choices"][0]["message"]["role"] == "assistant"


def test_whole_calls_in_the_first_chunk_stay_apart_with_no_ids_to_tell_them_by():
    calls = [{"index": 0, "id": "", "function": {"name": n, "arguments": "{}"}} for n in "fg"]
    reply = assembled({"tool_calls": calls})
    assert [call["function"] for call in reply.tool_calls] == [call["function"] for call in calls]


def test_chunks_that_repeat_are_all_added_and_a_late_change_is_kept():
    assembler, token = ChunkAssembler(), {"token": "ha", "logprob": -1.0}
    for index, tier in [(0, "a"), (0, "a"), (1, "a"), (1, "b"), (0, "b"), (0, "a")]:
        choice = {"index": index, "delta": {"content": "ha"}, "logprobs": {"content": [token]}}
        chunk = {"service_tier": tier, "choices": [choice | {"finish_reason": "length"}]}
        assert assembler.push(json.dumps(chunk)).text == ("" if index else "ha")
    assembler.push("[DONE]")
    assert assembler.response["service_tier"] == "a"
    assert assembler.response["choices"] == [
        {
            "index": index,
            "message": {"role": "assistant", "content": "ha" * count},
            "logprobs": {"content": [token] * count},
            "finish_reason": "length",
        }
        for index, count in enumerate((4, 2))
    ]


def test_a_chat_chunk_that_also_has_a_text_field_makes_a_message():
    assembler = ChunkAssembler()
    choice = {"index": 0, "text": "hi", "delta": {"content": "hi"}, "finish_reason": "stop"}
    assert assembler.push(json.dumps({"choices": [choice]})).text == "hi"
    assembler.push("[DONE]")
    assert assembler.response["choices"][0]["message"] == {"role": "assistant", "content": "hi"}


def test_other_servers_names_for_reasoning_and_cached_tokens_are_read():
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    reply = assembled({"reasoning": "h"}, {"reasoning": "m"}, usage=usage, timings={"cache_n": 8})
    assert (reply.reasoning, reply.usage["prompt_tokens_details"]) == ("hm", {"cached_tokens": 8})
